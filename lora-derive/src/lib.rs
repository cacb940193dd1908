//! The macros of [`lora-core`](https://docs.rs/lora-core). Depend on that crate, which re-exports them.
//!
//! Each macro parses, validates and expands. What runs is all in `lora-core`.

mod attr;
mod capture;
mod declaration;
mod errors;
mod model;
mod replace;
mod shapes;
mod syntax;
#[cfg(test)]
mod tests;

use proc_macro::TokenStream;

use crate::declaration::Kind;

/// Makes a model's layers adaptable and its forward pass differentiable.
///
/// **On a struct or an enum**, each `Linear`, `Conv1d`, `Conv2d` and `Embedding` becomes an `Adapted<_>`, and each
/// `LayerNorm` and `RmsNorm` a version with a backward pass. That holds inside `Option`, `Vec`, `VecDeque`, `Box`,
/// `Arc`, arrays, tuples, `HashMap` and `BTreeMap`. Layers are recognised by the last word of their type; see
/// [`LoraModel`] for `#[lora(layer)]`, `#[lora(nested)]` and `#[lora(skip)]`, which overrule that.
///
/// **On an `impl` or a function**, literals of the type take candle's layers as before, and calls of candle's ops
/// whose gradient is missing or wrong (`softmax_last_dim`, `rope`, `max_pool2d`, a cache's `append` and others) go to ones whose
/// gradient is right. To build other annotated types there, name them: `#[replace_layer_fields(Block, Head)]`.
///
/// `crate = path` says where `lora-core` is, if it is not a direct dependency.
#[proc_macro_attribute]
pub fn replace_layer_fields(arguments: TokenStream, item: TokenStream) -> TokenStream {
    replace::expand(arguments.into(), item.into()).into()
}

/// The ops that `#[replace_layer_fields]` redirects, so that `lora annotate` needs no list of its own.
#[doc(hidden)]
#[proc_macro]
pub fn __redirected_names(_: TokenStream) -> TokenStream {
    replace::redirected_names().into()
}

/// Implements `LoraModel`, which lets `inject`, `save_adapter` and the rest find a model's layers.
///
/// Every field must be a `LoraModel` or be skipped. A layer's path is made of the field names and indices that lead
/// to it, and is its module name in PEFT. Variants add nothing to it.
///
/// | `#[lora(..)]` | On | Effect |
/// |---|---|---|
/// | `rename = "a.b"` | field, variant | adds this to the path instead |
/// | `flatten` | field | adds nothing to the path |
/// | `skip` | field, variant | neither replaced nor walked |
/// | `layer` | field | the type is a layer, whatever its name |
/// | `nested` | field | the type is a model, though named like a layer |
/// | `bound = "T: Trait"` | type, field | replaces the inferred bounds |
/// | `conventions = path` | type | a `fn(&Self) -> Conventions`, for what paths do not tell, such as the head |
/// | `crate = path` | type | where `lora-core` is, if it is not a direct dependency |
#[proc_macro_derive(LoraModel, attributes(lora))]
pub fn derive_lora_model(input: TokenStream) -> TokenStream {
    model::expand(input.into()).into()
}

/// Makes a constructor return a `Captured` value, which remembers the arguments and can be built again.
///
/// It goes on a function, or on an associated function and also its `impl`. A `Result<T>` becomes a
/// `Result<Captured<T, _>>`, and any other `T` a `Captured<T, _>`. The arguments are the public fields of a generated
/// struct: `BuildArgs` for `build`, `NetNewArgs` for `Net::new`.
///
/// Each argument is cloned, and a borrowed one is kept as an owned copy. A shared handle stays shared: a `VarBuilder`
/// over a `VarMap` gives the same variables again. `crate = path` says where `lora-core` is, if it is not a direct
/// dependency.
#[proc_macro_attribute]
pub fn capture(arguments: TokenStream, item: TokenStream) -> TokenStream {
    capture::expand(arguments.into(), item.into()).into()
}

/// Registers an `impl Architecture` at link time, for `ArchRegistry::linked()` and the command.
///
/// `#[architecture(id = "qwen2", before = ["llama"])]` gives the entry its id, and has it tried before the
/// architectures that would also match its checkpoints. `crate = path` says where `lora-core` is, if it is not a
/// direct dependency.
#[proc_macro_attribute]
pub fn architecture(arguments: TokenStream, item: TokenStream) -> TokenStream {
    Kind::Architecture.expand(arguments.into(), item.into()).into()
}

/// Registers an `impl TrainingTask` at link time, for `RunSpec` and the command's `--task`.
///
/// `#[task(id = "qa", before = ["embed"])]` gives the task its id, and has it win over the tasks that would also recognise
/// its records. `crate = path` says where `lora-core` is, if it is not a direct dependency.
#[proc_macro_attribute]
pub fn task(arguments: TokenStream, item: TokenStream) -> TokenStream {
    Kind::Task.expand(arguments.into(), item.into()).into()
}

/// Registers an `impl TrainingObjective` at link time, for `RunSpec` and the command's `--objective`.
///
/// `#[objective(id = "simpo")]` gives it its id. `crate = path` says where `lora-core` is, if it is not a direct dependency.
#[proc_macro_attribute]
pub fn objective(arguments: TokenStream, item: TokenStream) -> TokenStream {
    Kind::Objective.expand(arguments.into(), item.into()).into()
}

/// Checks the shapes of a function's arguments, and returns an error before the body runs if one is wrong.
///
/// In `#[shapes(ids = [batch, seq], x = [batch, _, self.width], beams = batch)]`, a list describes a tensor and
/// anything else an integer. A size is a name that must agree everywhere, a number, `_` for any, or an expression;
/// write a constant or a variable in braces. A spec applies to every element of an `Option`, slice or `Vec`, and
/// `batch.ids`, `xs[0]` or `inputs["ids"]` picks one part. A passing call allocates nothing.
///
/// The function must return a `Result` whose error converts from `lora_core::Error`. `crate = path` says where
/// `lora-core` is, if it is not a direct dependency.
#[proc_macro_attribute]
pub fn shapes(arguments: TokenStream, item: TokenStream) -> TokenStream {
    shapes::expand(arguments.into(), item.into()).into()
}
