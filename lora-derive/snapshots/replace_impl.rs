impl Block {
    fn new(up: Linear, head: Linear) -> Self {
        trait __Unreplaced {
            fn __lora_0<T>(value: T) -> ::lora_core::__private::Field<Self, T> {
                ::lora_core::__private::Field::kept(value)
            }
            fn __lora_head<T>(value: T) -> ::lora_core::__private::Field<Self, T> {
                ::lora_core::__private::Field::kept(value)
            }
            fn __lora_up<T>(value: T) -> ::lora_core::__private::Field<Self, T> {
                ::lora_core::__private::Field::kept(value)
            }
        }
        impl<T: ?::core::marker::Sized> __Unreplaced for T {}
        Self {
            up: Self::__lora_up(up).finish(),
            head: Self::__lora_head({
                    let owner = ::lora_core::__private::Owner::unknown();
                    owner.is(Head(Head::__lora_0(head).of(owner).finish()))
                })
                .finish(),
        }
    }
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ::lora_core::__private::Differentiable(
                &::lora_core::ops::softmax_last_dim(
                    &::lora_core::__private::Op::new(
                            rope,
                            ::lora_core::__private::candle_nn::rotary_emb::rope,
                            ::lora_core::ops::rope,
                        )
                        .choose()(x, &self.cos, &self.sin)?,
                )?,
            )
            .max_pool2d(2)
    }
}
