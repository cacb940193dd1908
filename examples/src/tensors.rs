//! Recognises a checkpoint by its tensors' names and shapes.
//!
//! transformers saves a model with a head under a prefix, such as `bert.`, and one without a head under none.

use lora_core::checkpoint::Checkpoint;
use lora_core::shapes::{Sizes, Spec, Value};

/// Whether the config allows `model_type`, by stating it or by stating none.
pub(crate) fn may_be(checkpoint: &Checkpoint, model_type: &str) -> bool {
    checkpoint.model_type().is_none_or(|stated| stated == model_type)
}

/// The shape of the tensor `name`, with or without `prefix`.
pub(crate) fn shape<'a>(checkpoint: &'a Checkpoint, prefix: &str, name: &str) -> Option<&'a [usize]> {
    checkpoint.shape(&format!("{prefix}{name}")).or_else(|| checkpoint.shape(name))
}

/// Whether all the `tensors` are there, with each named dimension of one size throughout.
pub(crate) fn has_all(checkpoint: &Checkpoint, prefix: &str, tensors: &[(&str, &[&'static str])]) -> bool {
    let mut sizes = Sizes::new();
    tensors.iter().all(|&(name, dimensions)| {
        let spec = Spec::tensor(dimensions.iter().copied());
        shape(checkpoint, prefix, name).is_some_and(|shape| sizes.check(name, &spec, &Value::shape(shape)).is_ok())
    })
}

/// Puts `prefix` before a name that starts with one of the base model's `modules`.
pub(crate) fn with_prefix(name: &str, prefix: &str, modules: &[&str]) -> String {
    let is_bare = name.split_once('.').is_some_and(|(first, _)| modules.contains(&first));
    if is_bare { format!("{prefix}{name}") } else { name.to_owned() }
}
