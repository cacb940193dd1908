//! Gradient checkpointing that works under candle's ordinary `backward`.

use std::sync::{Arc, Mutex};

use candle_core::{DType, Error, Result, Tensor, TensorId, Var, bail};

use super::ending::{self, Ending};
use super::graph::{Frozen, Node, Output, grad_enabled, with_frozen};
use super::mutex::lock;
use super::tape::Fused;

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
    let frozen = Frozen::Only(params.iter().map(Tensor::id).collect());
    let (output, ending) = with_frozen(frozen, || ending::watch(&x.detach(), &forward))?;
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

    let (params, kept, expected) = (params.to_vec(), x.detach(), Expected::of(&output, ending)?);
    Fused::of_tensor("checkpoint", [x, &chain], output).record(move |[x, _], grad| {
        let found = Arc::<Slot>::default();
        let input = if x.is_tracked() { leaf(&kept, found.clone())? } else { kept.clone() };
        let replayed = with_frozen(Frozen::None, || expected.replay(|| forward(&input)))?;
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

/// Samples of a first run. The gradients of a second that differs from it would be those of another function.
struct Expected {
    output: Vec<f32>,
    /// The weight, input and residual of its ending.
    ending: Option<(TensorId, [Vec<f32>; 2])>,
}

impl Expected {
    fn of(output: &Tensor, ending: Option<Ending>) -> Result<Self> {
        let samples = |it: Ending| Ok::<_, Error>((it.weight, [sample(&it.input)?, sample(&it.residual)?]));
        Ok(Self { output: sample(output)?, ending: ending.map(samples).transpose()? })
    }

    /// The graph of the second run. Its result may lack the last product.
    fn replay(&self, forward: impl Fn() -> Result<Tensor>) -> Result<Tensor> {
        let (mut replayed, skipped) = ending::skipping(self.ending.as_ref().map(|it| it.0), &forward)?;
        if let Some((skipped, (_, [input, residual]))) = skipped.zip(self.ending.as_ref()) {
            if agrees(&skipped, input)? && agrees(&replayed, residual)? {
                return Ok(replayed);
            }
            // A layer may do more with its product once that is tracked.
            drop(replayed);
            (replayed, _) = ending::skipping(None, &forward)?;
        }
        if !agrees(&replayed, &self.output)? {
            bail!(
                "a checkpointed block gave another result when it ran again; turn off candle's own dropout and any \
                 cache in it, or use lora_core::ops::dropout with a fixed key"
            );
        }
        Ok(replayed)
    }
}

/// Up to about a thousand elements from all over `output`.
fn sample(output: &Tensor) -> Result<Vec<f32>> {
    let len = output.elem_count();
    let places = Tensor::from_iter((0..len).step_by((len / 1000) | 1).map(|at| at as u32), output.device())?;
    output.detach().flatten_all()?.contiguous()?.index_select(&places, 0)?.to_dtype(DType::F32)?.to_vec1()
}

fn agrees(again: &Tensor, first: &[f32]) -> Result<bool> {
    let tolerance = 1e-3 * first.iter().fold(0.0, |most: f32, value| most.max(value.abs()));
    Ok(!sample(again)?.iter().zip(first).any(|(again, first)| (again - first).abs() > tolerance))
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;
    use crate::ops::{add, linear, rms_norm};

    type Block = fn(&Tensor, &Tensor) -> Result<Tensor>;

    #[test]
    fn the_last_product_is_skipped_only_where_no_gradient_needs_it() -> Result<()> {
        let wavy = |rows| Tensor::arange(0f32, 4.0 * rows as f32, &Device::Cpu)?.sin()?.reshape((rows, 4));
        let blocks: [(Block, bool); 6] = [
            (|x, w| add(x, &linear(&x.sin()?, w, None)?), true),
            (|x, w| add(x, &x.cos()?).and_then(|x| add(&linear(&x.sin()?, w, None)?, &x)), true),
            (|x, w| add(x, &rms_norm(&linear(x, w, None)?, &w.get(0)?, 1e-5)?), false),
            (|x, w| add(x, &linear(x, w, None)?)?.sqr(), false),
            (|x, w| linear(x, w, None).and_then(|y| add(&add(x, &y.sqr()?)?, &y)), false),
            (|x, w| add(x, &linear(&linear(x, w, None)?.sin()?, w, None)?), false),
        ];
        for (block, is_skipped) in blocks {
            let (x, weight, runs) = (Var::from_tensor(&wavy(3)?)?, wavy(4)?, Arc::new(Mutex::new(Vec::new())));
            let (plain, seen) = (block(&x, &weight)?, runs.clone());
            let saving = recompute(&x, &[], move |x| {
                let y = block(x, &weight)?;
                lock(&seen).push(y.to_vec2::<f32>()?);
                Ok(y)
            })?;
            let [plain, saving] = [plain, saving].map(|y| y.sqr().unwrap().sum_all().unwrap().backward().unwrap());
            let gap = (plain.get(&x).unwrap() - saving.get(&x).unwrap())?.abs()?.max_all()?.to_scalar::<f32>()?;
            let runs = lock(&runs);
            assert!(gap < 1e-4, "{gap}");
            assert_eq!((runs.len(), runs[0] != runs[1]), (2, is_skipped));
        }
        Ok(())
    }

    #[test]
    fn a_skipped_product_does_not_hide_a_block_that_cannot_be_replayed() -> Result<()> {
        let weight = Tensor::ones((8, 8), DType::F32, &Device::Cpu)?;
        let x = Var::ones((16, 8), DType::F32, &Device::Cpu)?;
        let y = recompute(&x, &[], move |x| add(x, &linear(&candle_nn::ops::dropout(x, 0.5)?, &weight, None)?))?;
        assert!(y.sum_all()?.backward().unwrap_err().to_string().contains("another result"));
        Ok(())
    }
}
