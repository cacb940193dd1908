//! Keeps what one forward pass leaves in a model from reaching the next.

use std::collections::HashMap;

use candle_core::TensorId;

use super::LoraModel;
use super::visit::{empty_caches, tensors_of};
use crate::error::Result;

/// The tensors that a model held before a forward pass, by path.
pub(super) struct Before {
    tensors: HashMap<String, TensorId>,
    /// Whether the pass has gone on from a cache that an earlier one filled.
    was_stale: bool,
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

/// Runs `forward` on empty caches, and leaves them empty.
///
/// A cache is one of candle's, an `Option` of tensors that `forward` fills, or an `Option<(Tensor, Tensor)>` that it
/// replaces. The last shows only afterwards, and then `forward` runs again.
pub(crate) fn with_empty_caches<M: LoraModel + ?Sized, T>(
    model: &mut M,
    mut forward: impl FnMut(&mut M) -> Result<T>,
) -> Result<T> {
    let mut before = Before { tensors: tensors_of(model)?.into_iter().collect(), was_stale: false };
    empty_caches(model, &mut before)?;
    let mut outcome = forward(model);
    // A pass that a stale cache has failed did not reach the later ones.
    while empty_caches(model, &mut before).map(|()| std::mem::take(&mut before.was_stale))? {
        before.tensors = tensors_of(model)?.into_iter().collect();
        outcome = forward(model);
    }
    outcome
}
