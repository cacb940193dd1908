//! The macros' output depends on no name in the user's scope, and drops nothing that the user wrote.

#![deny(unused_qualifications)]

use lora_tests::{assert_close, random};

use crate::{adapt_all, linear, output};

/// Stands for a crate that re-exports the framework.
mod facade {
    pub(crate) use lora_core as framework;
}

#[no_implicit_prelude]
#[expect(dead_code, reason = "these names exist only to be in the way")]
mod hostile {
    use ::candle_nn::Linear;
    use ::candle_nn::ops::softmax_last_dim;

    struct Result;
    struct Option;
    struct Ok;
    struct Err;
    struct Some;
    struct None;
    struct Vec;
    struct String;
    struct Box;
    struct Adapted;
    struct Visitor;
    struct Captured;
    trait LoraModel {}
    trait Clone {}
    trait Sized {}
    trait Into {}
    mod core {}
    mod std {}
    mod lora_core {}
    mod candle_nn {}

    #[::lora_core::replace_layer_fields]
    #[derive(::lora_core::LoraModel)]
    pub(super) struct Model<T> {
        pub(super) value: ::std::vec::Vec<::std::option::Option<Linear>>,
        pub(super) visitor: (T, Linear),
    }

    #[::lora_core::replace_layer_fields]
    #[::lora_core::capture]
    impl<T: ::std::clone::Clone> Model<T> {
        #[::lora_core::capture]
        pub(super) fn new(args: &Linear, value: T, own: &[&str]) -> ::candle_core::Result<Self> {
            let owner = ::std::clone::Clone::clone(args);
            let _ = own;
            ::candle_core::Result::Ok(Model { value: ::std::vec![], visitor: (value, owner) })
        }

        #[::lora_core::shapes(sizes = [error, 4], error = error)]
        pub(super) fn forward(
            sizes: &::candle_core::Tensor,
            error: usize,
        ) -> ::candle_core::Result<::candle_core::Tensor> {
            softmax_last_dim(sizes)
        }
    }
}

#[test]
fn shadowed_names_and_a_missing_prelude_do_no_harm() {
    let mut model = hostile::Model::new(&linear(0), 3u8, &["a"]).unwrap().reinit().unwrap();
    assert_eq!(adapt_all(&mut model), ["visitor.1"]);
    let x = random(&[2, 4], 0);
    assert_close(&hostile::Model::<u8>::forward(&x, 2).unwrap(), &candle_nn::ops::softmax(&x, 1).unwrap(), 1e-6);
}

#[test]
fn every_macro_takes_the_crates_path() {
    use facade::framework::{LoraModel, capture, replace_layer_fields, shapes};

    #[replace_layer_fields(crate = facade::framework)]
    #[derive(LoraModel)]
    struct Inner(candle_nn::Linear);

    #[replace_layer_fields]
    #[derive(LoraModel)]
    #[lora(crate = "facade::framework")]
    struct Outer(Inner, candle_nn::Linear);

    #[capture(crate = facade::framework)]
    #[shapes(crate = facade::framework, seed = 1)]
    #[replace_layer_fields(Inner, Outer, crate = "facade::framework")]
    fn build(seed: u64) -> candle_core::Result<Outer> {
        Ok(Outer(Inner(linear(seed)), linear(seed)))
    }

    struct Declared;

    #[lora_core::architecture(id = "declared", before = ["absent"], crate = facade::framework)]
    impl lora_core::Architecture for Declared {
        fn detect(_: &lora_core::checkpoint::Checkpoint) -> bool {
            false
        }

        fn load(_: &mut lora_core::Loader) -> lora_core::Result<lora_core::Model> {
            Err(lora_core::Error::invalid("never detected"))
        }
    }

    assert_eq!(adapt_all(&mut build(1).unwrap()), ["0.0", "1"]);
    assert!(lora_core::ArchRegistry::linked().unwrap().contains("declared"));
}

mod library {
    use candle_nn::Linear;
    use lora_core::prelude::*;

    /// A documented model.
    #[replace_layer_fields]
    #[derive(Debug, Clone, Default, LoraModel)]
    #[non_exhaustive]
    pub(super) struct Public {
        /// A documented field.
        pub(super) r#in: Option<Linear>,
        #[cfg(any())]
        absent: NoSuchType,
        #[cfg(any())]
        twice: candle_nn::Conv1d,
        #[cfg(test)]
        #[cfg_attr(test, lora(rename = "configured"))]
        twice: Vec<Linear>,
        private: Private,
    }

    #[derive(Debug, Clone, Default, LoraModel)]
    struct Private;

    #[replace_layer_fields]
    #[derive(LoraModel)]
    pub(super) enum Conditional {
        #[cfg(any())]
        Absent(NoSuchType),
        Present(Public),
    }

    #[replace_layer_fields]
    impl Public {
        pub(super) fn new(r#in: Option<Linear>, twice: Vec<Linear>) -> Self {
            Self {
                r#in,
                #[cfg(any())]
                absent: no_such_value,
                twice,
                private: Private,
            }
        }
    }
}

#[test]
fn visibility_cfg_other_derives_and_raw_identifiers_survive() {
    let model = library::Public::new(Some(linear(0)), vec![linear(1)]);
    assert_close(&output(model.r#in.as_ref().unwrap()), &output(&linear(0)), 1e-6);
    assert_eq!(adapt_all(&mut library::Conditional::Present(model.clone())), ["in", "configured.0"]);
    assert_eq!(format!("{:?}", library::Public::default()), "Public { in: None, twice: [], private: Private }");
}

#[test]
fn a_model_can_come_from_macro_rules() {
    use lora_core::prelude::*;

    macro_rules! model {
        ($name:ident { $($field:ident: $ty:ty),* }) => {
            #[replace_layer_fields]
            #[derive(LoraModel)]
            struct $name { $($field: $ty),* }

            #[replace_layer_fields]
            impl $name {
                fn new($($field: $ty),*) -> Self {
                    Self { $($field),* }
                }
            }
        };
    }
    model!(Made { one: candle_nn::Linear, many: Vec<candle_nn::Linear> });

    assert_eq!(adapt_all(&mut Made::new(linear(0), vec![linear(1)])), ["one", "many.0"]);
}

#[test]
fn an_unsized_last_field_is_left_alone() {
    use lora_core::prelude::*;

    #[replace_layer_fields]
    #[derive(LoraModel)]
    struct Open<T: ?Sized> {
        first: candle_nn::Linear,
        rest: T,
    }

    let mut model: Box<Open<[usize]>> = Box::new(Open { first: linear(0).into(), rest: [1, 2] });
    assert_eq!(adapt_all(&mut model), ["first"]);
}
