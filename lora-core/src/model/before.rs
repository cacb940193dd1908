//! Tells a model's caches by what a forward pass has changed.

use std::collections::HashMap;

use candle_core::TensorId;

/// The tensors that a model held before a forward pass, by path.
pub(super) struct Before {
    pub(super) tensors: HashMap<String, TensorId>,
    /// Whether the pass has gone on from a cache that an earlier one filled.
    pub(super) was_stale: bool,
}

impl Before {
    /// Whether an `Option` that now holds these tensors, and no layer, is a cache.
    pub(super) fn is_cache(&mut self, held: &[(String, TensorId)]) -> bool {
        if held.iter().all(|(path, _)| !self.tensors.contains_key(path)) {
            return !held.is_empty();
        }
        let is_replaced = |(path, id): &(String, TensorId)| self.tensors.get(path) != Some(id);
        let is_stale =
            matches!(held, [keys, values] if keys.0.ends_with(".0") && is_replaced(keys) && is_replaced(values));
        self.was_stale |= is_stale;
        is_stale
    }
}
