///The arguments of `build`.
pub struct BuildArgs {
    ///The argument `width`.
    pub width: usize,
    ///The argument `name`.
    pub name: ::std::string::String,
}
#[automatically_derived]
impl ::core::clone::Clone for BuildArgs {
    fn clone(&self) -> Self {
        BuildArgs {
            width: <usize as ::lora_core::__private::Keep>::keep(&self.width),
            name: <::std::string::String as ::lora_core::__private::Keep>::keep(
                &self.name,
            ),
        }
    }
}
#[automatically_derived]
impl ::core::fmt::Debug for BuildArgs {
    fn fmt(&self, formatter: &mut ::core::fmt::Formatter<'_>) -> ::core::fmt::Result {
        formatter
            .debug_struct("BuildArgs")
            .field("width", ::lora_core::__private::Shown::new(&self.width).debug())
            .field("name", ::lora_core::__private::Shown::new(&self.name).debug())
            .finish()
    }
}
/// Builds it.
pub fn build(width: usize, name: &str) -> ::lora_core::Captured<Net, BuildArgs> {
    fn __captured_build(width: usize, name: &str) -> Net {
        Net::named(width, name)
    }
    let args = BuildArgs {
        width: <usize as ::lora_core::__private::Keep>::keep(&width),
        name: <str as ::std::borrow::ToOwned>::to_owned(name),
    };
    let value = __captured_build(width, name);
    let own = ::lora_core::__private::OwnWay::of(&value).reinit();
    ::lora_core::__private::captured(
        value,
        args,
        |args| ::core::result::Result::Ok(
            __captured_build(
                <usize as ::lora_core::__private::Keep>::keep(&args.width),
                ::core::borrow::Borrow::<str>::borrow(&args.name),
            ),
        ),
        own,
    )
}
///The arguments of `Net::load`.
#[allow(private_interfaces, private_bounds)]
struct NetLoadArgs<'__0> {
    ///The argument `vb`.
    vb: VarBuilder<'__0>,
    __marker: ::core::marker::PhantomData<fn() -> (&'__0 (),)>,
}
#[automatically_derived]
impl<'__0> ::core::clone::Clone for NetLoadArgs<'__0> {
    fn clone(&self) -> Self {
        NetLoadArgs {
            vb: <VarBuilder<'__0> as ::lora_core::__private::Keep>::keep(&self.vb),
            __marker: ::core::marker::PhantomData,
        }
    }
}
#[automatically_derived]
impl<'__0> ::core::fmt::Debug for NetLoadArgs<'__0> {
    fn fmt(&self, formatter: &mut ::core::fmt::Formatter<'_>) -> ::core::fmt::Result {
        formatter
            .debug_struct("NetLoadArgs")
            .field("vb", ::lora_core::__private::Shown::new(&self.vb).debug())
            .finish()
    }
}
impl Net {
    fn load<'__0>(
        vb: VarBuilder<'__0>,
    ) -> Result<::lora_core::Captured<Self, NetLoadArgs<'__0>>> {
        let args = NetLoadArgs {
            vb: <VarBuilder<'__0> as ::lora_core::__private::Keep>::keep(&vb),
            __marker: ::core::marker::PhantomData,
        };
        let value = Self::__captured_load(vb)?;
        let own = ::lora_core::__private::OwnWay::of(&value).reinit();
        ::core::result::Result::Ok(
            ::lora_core::__private::captured(
                value,
                args,
                |args| {
                    Self::__captured_load(
                            <VarBuilder<
                                '__0,
                            > as ::lora_core::__private::Keep>::keep(&args.vb),
                        )
                        .map_err(|error| {
                            ::lora_core::__private::Failure::new(error).error()
                        })
                },
                own,
            ),
        )
    }
    fn __captured_load<'__0>(vb: VarBuilder<'__0>) -> Result<Self> {
        Self::from_builder(vb)
    }
}
