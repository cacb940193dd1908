//! Training on from a saved adapter, with some parts made afresh.

use crate::config::{LoraConfig, TokenPlace, names_module};
use crate::layers::Slot;
use crate::model::heads::is_in_head;
use crate::model::{NamedLayer, Snapshot};

/// What is made afresh.
#[derive(Default)]
pub(crate) struct Renewal<'a> {
    /// Whether the adapter's head is left out, and the model's own is trained in its place.
    pub(crate) head: bool,
    /// The tokens whose rows are to be trained, in an adapter that has none such.
    pub(crate) tokens: &'a [u32],
    pub(crate) seed: u64,
}

/// Only the layers outside the numbered blocks, such as a pooler, differ between the tasks of one checkpoint.
fn is_outside_blocks(path: &str) -> bool {
    is_in_head(path) || path.split('.').all(|part| part.parse::<usize>().is_err())
}

/// Whether a saved tensor served only the adapter's earlier task. `layer` is the model's of that path.
pub(super) fn is_of_old_head(path: &str, layer: Option<&NamedLayer>) -> bool {
    is_in_head(path) || layer.map_or_else(|| is_outside_blocks(path), |named| named.head)
}

impl Renewal<'_> {
    pub(super) fn makes(&self, path: &str, slot: Slot) -> bool {
        if slot == Slot::Tokens { !self.tokens.is_empty() } else { self.head && is_outside_blocks(path) }
    }

    pub(super) fn applied_to(&self, mut config: LoraConfig, snapshot: &Snapshot) -> LoraConfig {
        if self.head {
            let holds_a_layer = |name: &str| snapshot.layers.iter().any(|named| names_module(name, &named.path));
            config.modules_to_save.retain(|name| !is_in_head(name) && holds_a_layer(name));
            config.trainable_tokens.retain(|(place, _)| !matches!(place, TokenPlace::Layer(name) if is_in_head(name)));
            (config.task_type, config.labels, config.seed) = (None, Vec::new(), self.seed);
        }
        if !self.tokens.is_empty() {
            config = config.trainable_tokens(self.tokens.iter().copied());
        }
        snapshot.completed(&config)
    }
}
