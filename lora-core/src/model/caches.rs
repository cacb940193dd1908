//! Keeps what one forward pass leaves in a model from reaching the next.

use super::LoraModel;
use super::before::Before;
use super::visit::{empty_caches, tensors_of};
use crate::error::Result;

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
