//! Gradient checkpointing that works under candle's ordinary `backward`.

use std::sync::{Arc, Mutex};

use candle_core::{DType, Error, Result, Tensor, Var, bail};

use super::graph::{Frozen, Node, Output, grad_enabled, with_frozen};
use super::tape::{Fused, lock};

/// Where a gradient waits.
type Slot = Mutex<Option<Tensor>>;

/// `forward(x)`, keeping none of its activations: the backward pass runs it again.
///
/// `params` are the variables that `forward` uses, and leaves out of the graph while they are frozen. If it uses any
/// other tracked tensor, whose gradient would be lost here, it runs as an ordinary part of the graph instead.
pub(crate) fn recompute(
    x: &Tensor,
    params: &[Tensor],
    forward: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    if !grad_enabled() || (params.is_empty() && !x.track_op()) {
        return forward(x);
    }
    let output = with_frozen(Frozen::Only(params.iter().map(Tensor::id).collect()), || forward(&x.detach()))?;
    if output.track_op() {
        return forward(x);
    }

    // A custom operation has at most three inputs, so the parameters hang on a chain of scalars. The backward
    // pass reaches the chain after the block, and each link hands over the gradient that the block left for it.
    let zero = Tensor::zeros((), DType::F32, x.device())?;
    let slots: Arc<[Slot]> = params.iter().map(|_| Mutex::default()).collect();
    let mut chain = zero.clone();
    for (index, param) in params.iter().enumerate() {
        let slots = slots.clone();
        let link = Node::new("checkpoint-parameter", Output::copy_of(&zero)?, move |[_, _], grad| {
            Ok([Some(grad.clone()), lock(&slots[index]).take()])
        });
        chain = chain.apply_op2(param, link)?;
    }

    let (params, kept, expected) = (params.to_vec(), x.detach(), sample(&output)?);
    Fused::of_tensor("checkpoint", [x, &chain], output).record(move |[x, _], grad| {
        let found = Arc::<Slot>::default();
        let input = if x.is_tracked() { leaf(&kept, found.clone())? } else { kept.clone() };
        let replayed = with_frozen(Frozen::None, || forward(&input))?;
        check_replay(&replayed, &expected)?;
        let grad = grad.clone();
        let seed = Fused::of_tensor("checkpoint-seed", [&replayed], zero.clone());
        let seed = seed.record(move |[_], _| Ok([Some(grad.clone())]))?;
        drop((input, replayed));
        let mut grads = seed.backward()?;
        for (slot, param) in slots.iter().zip(&params) {
            *lock(slot) = grads.remove(param).map(|grad| grad.detach());
        }
        let lost = || Error::msg("no gradient reaches the input of a checkpointed block; run check_gradients on it");
        Ok([x.is_tracked().then(|| lock(&found).take().ok_or_else(lost)).transpose()?, Some(zero.clone())])
    })
}

/// A tracked `value` whose gradient is left in `slot`. That of a variable would be added to zeros first.
fn leaf(value: &Tensor, slot: Arc<Slot>) -> Result<Tensor> {
    let anchor = Var::zeros((), DType::F32, value.device())?;
    Fused::of_tensor("checkpoint-input", [&anchor], value.clone()).record(move |[_], grad| {
        *lock(&slot) = Some(grad.detach());
        Ok([None])
    })
}

/// Up to about a thousand elements from all over `output`.
fn sample(output: &Tensor) -> Result<Vec<f32>> {
    let len = output.elem_count();
    let places = Tensor::from_iter((0..len).step_by((len / 1000) | 1).map(|at| at as u32), output.device())?;
    output.detach().flatten_all()?.contiguous()?.index_select(&places, 0)?.to_dtype(DType::F32)?.to_vec1()
}

/// The gradients of a second run that differs from the first would be those of another function.
fn check_replay(replayed: &Tensor, expected: &[f32]) -> Result<()> {
    let tolerance = 1e-3 * expected.iter().fold(0.0, |most: f32, value| most.max(value.abs()));
    if sample(replayed)?.iter().zip(expected).any(|(again, first)| (again - first).abs() > tolerance) {
        bail!(
            "a checkpointed block gave another result when it ran again; turn off candle's own dropout and any cache \
             in it, or use lora_core::ops::dropout with a fixed key"
        );
    }
    Ok(())
}
