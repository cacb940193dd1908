//! Gradient checkpointing for a block of one's own model.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::Tensor;

use super::LoraModel;
use super::visit::walk;
use crate::error::Result;
use crate::ops;

/// Runs `forward(block, x)` without keeping its activations, and runs it again in the backward pass.
///
/// This trades one more forward pass for memory. The gradients are the same, with the adapters' dropout too.
/// `forward` may capture constants, such as a mask. If it uses another tensor that needs a gradient, nothing is saved.
/// It must give the same result twice, so candle's own dropout in it is an error.
pub fn checkpointed<B>(
    block: &B,
    x: &Tensor,
    forward: impl Fn(&B, &Tensor) -> candle_core::Result<Tensor> + Send + Sync + 'static,
) -> candle_core::Result<Tensor>
where
    B: LoraModel + Clone + Send + Sync + 'static,
{
    let (mut seen, mut params) = (HashSet::new(), Vec::new());
    walk(block, |_, layer| {
        params.extend(layer.vars().filter(|var| seen.insert(var.id())).map(|var| var.as_tensor().clone()));
    })?;
    if !ops::grad_enabled() || (params.is_empty() && !x.track_op()) {
        return forward(block, x);
    }

    // The first run moves the block's dropout on, as a plain call would. The second starts from the same place, and
    // leaves no trace: layers behind an `Arc` are the block's own.
    let start = MaskPositions::of(block)?;
    let replica = Arc::new(block.clone());
    let first_run = AtomicBool::new(true);
    let y = ops::recompute(x, &params, {
        let replica = Arc::clone(&replica);
        move |x: &Tensor| {
            if first_run.swap(false, Ordering::Relaxed) {
                return forward(&replica, x);
            }
            let present = MaskPositions::of(&*replica)?;
            start.restore(&*replica)?;
            let y = forward(&replica, x);
            present.restore(&*replica)?;
            y
        }
    })?;
    MaskPositions::of(&*replica)?.restore(block)?;
    Ok(y)
}

/// Where each layer of a model stands in its sequence of dropout masks.
pub(super) struct MaskPositions(Vec<u64>);

impl MaskPositions {
    pub(super) fn of<M: LoraModel + ?Sized>(model: &M) -> Result<Self> {
        let mut positions = Vec::new();
        walk(model, |_, layer| positions.push(layer.masks.position()))?;
        Ok(Self(positions))
    }

    pub(super) fn restore<M: LoraModel + ?Sized>(&self, model: &M) -> Result<()> {
        let mut positions = self.0.iter();
        walk(model, |_, layer| positions.next().into_iter().for_each(|&position| layer.masks.seek(position)))
    }
}
