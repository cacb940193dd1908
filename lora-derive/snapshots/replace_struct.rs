#[derive(Debug, LoraModel)]
pub struct Block {
    /// Kept.
    pub norm: ::lora_core::RmsNorm,
    #[lora(rename = "up_proj")]
    up: ::lora_core::Adapted<Linear>,
    #[cfg(feature = "experts")]
    experts: Vec<Option<Arc<::lora_core::Adapted<Conv1d>>>>,
    width: usize,
}
#[doc(hidden)]
impl Block {
    pub fn __lora_norm<__L0>(
        value: __L0,
    ) -> ::lora_core::__private::Field<Self, __L0, nn::RmsNorm, ::lora_core::RmsNorm> {
        ::lora_core::__private::Field::new(
            value,
            |value| ::lora_core::__private::norm(value),
        )
    }
    fn __lora_up<__L0>(
        value: __L0,
    ) -> ::lora_core::__private::Field<
        Self,
        __L0,
        Linear,
        ::lora_core::Adapted<Linear>,
    > {
        ::lora_core::__private::Field::new(
            value,
            |value| ::lora_core::Adapted::new(value),
        )
    }
    #[cfg(feature = "experts")]
    fn __lora_experts<__L0>(
        value: Vec<Option<Arc<__L0>>>,
    ) -> ::lora_core::__private::Field<
        Self,
        Vec<Option<Arc<__L0>>>,
        Vec<Option<Arc<Conv1d>>>,
        Vec<Option<Arc<::lora_core::Adapted<Conv1d>>>>,
    > {
        ::lora_core::__private::Field::new(
            value,
            |value| ::lora_core::__private::each(
                value,
                |value| {
                    value
                        .map(|value| ::lora_core::__private::shared(
                            value,
                            |value| ::lora_core::Adapted::new(value),
                        ))
                },
            ),
        )
    }
    fn __lora_width(value: usize) -> ::lora_core::__private::Field<Self, usize> {
        ::lora_core::__private::Field::kept(value)
    }
}
