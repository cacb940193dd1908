//! Checkpoints that also have a tower for images or audio.

use std::collections::BTreeSet;

use lora_core::checkpoint::Checkpoint;
use lora_core::{Conventions, Loader};

use crate::tensors::with_prefix;

pub(crate) const ALONE: &str = "model";
pub(crate) const BESIDE_TOWERS: &str = "model.language_model";
/// As transformers 4 named it, and as Gemma 3's files still do.
const OLDER: &str = "language_model.model";
const MODULES: [&str; 6] = [
    "embed_tokens",
    "layers",
    "norm",
    "embed_tokens_per_layer",
    "per_layer_model_projection",
    "per_layer_projection_norm",
];

/// Whether the config is of `model_type`, or of the text alone of such a model, and the weights have that text.
pub(crate) fn has_text_of(checkpoint: &Checkpoint, model_type: &str) -> bool {
    let is_stated = checkpoint.model_type().is_some_and(|stated| stated.trim_end_matches("_text") == model_type);
    is_stated && checkpoint.names().any(|name| name.ends_with("layers.0.input_layernorm.weight"))
}

pub(super) fn text_prefix(checkpoint: &Checkpoint) -> &'static str {
    let has_table = |prefix: &&str| checkpoint.shape(&format!("{prefix}.embed_tokens.weight")).is_some();
    [BESIDE_TOWERS, "model.text_model"].into_iter().find(has_table).unwrap_or(ALONE)
}

pub(crate) fn tensor_name(stored: &str) -> String {
    match stored.strip_prefix("language_model.") {
        Some(head @ "lm_head.weight") => head.to_owned(),
        Some(rest) => format!("{BESIDE_TOWERS}.{}", rest.strip_prefix("model.").unwrap_or(rest)),
        None => with_prefix(stored, "model.", &MODULES),
    }
}

/// An adapter fits whichever of the three prefixes it was saved with.
pub(crate) fn with_all_prefixes(conventions: Conventions) -> Conventions {
    [ALONE, BESIDE_TOWERS, OLDER].into_iter().fold(conventions, |conventions, prefix| {
        conventions.alias(move |path| {
            let rest = path.strip_prefix(BESIDE_TOWERS).or(path.strip_prefix(ALONE))?;
            MODULES.contains(&rest.split('.').nth(1)?).then(|| format!("{prefix}{rest}"))
        })
    })
}

/// A module that transformers holds at `path`, and that checkpoints and adapters may have under `earlier` names.
pub(crate) struct Moved {
    pub(crate) path: &'static str,
    pub(crate) earlier: &'static [&'static str],
}

impl Moved {
    /// The name under which the checkpoint has the module's `tensor`.
    pub(crate) fn stored(&self, checkpoint: &Checkpoint, tensor: &str) -> Option<&'static str> {
        let mut names = self.earlier.iter().copied().chain([self.path]);
        names.find(|name| checkpoint.shape(&format!("{name}.{tensor}")).is_some())
    }

    pub(crate) fn aliased(&self, conventions: Conventions) -> Conventions {
        let own = self.path;
        self.earlier.iter().fold(conventions, |conventions, &earlier| {
            conventions.alias(move |path| Some(format!("{earlier}{}", path.strip_prefix(own)?)))
        })
    }
}

pub(crate) fn declare(loader: &mut Loader) {
    let checkpoint = loader.checkpoint().clone();
    let modules = checkpoint.names().filter_map(|name| name.strip_prefix("model.").unwrap_or(name).split('.').next());
    let is_text = |module: &&str| {
        MODULES.contains(module) || ["language_model", "text_model", "lm_head", "score"].contains(module)
    };
    // transformers holds Gemma 4's `vision_embedder` within its connector.
    loader.towers(BTreeSet::from_iter(modules.filter(|module| !is_text(module) && *module != "vision_embedder")));
    loader.keep_stored_names();
}
