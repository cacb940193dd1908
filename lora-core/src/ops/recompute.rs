//! Gradient checkpointing that works under candle's ordinary `backward`.

use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{DType, Error, Result, Tensor, Var};

use super::graph::{Node, Output, grad_enabled, no_grad, with_grad};

/// `forward(x)`, keeping none of its activations: the backward pass runs it again.
///
/// `params` are the variables that `forward` uses, and leaves out of the graph under [`no_grad`]. If it uses any
/// other tracked tensor, whose gradient would be lost here, it runs as an ordinary part of the graph instead.
pub(crate) fn recompute(
    x: &Tensor,
    params: &[Tensor],
    forward: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    if !grad_enabled() || (params.is_empty() && !x.track_op()) {
        return forward(x);
    }
    let output = no_grad(|| forward(&x.detach()))?;
    if output.track_op() {
        return forward(x);
    }

    // A custom operation has at most three inputs, so the parameters hang on a chain of scalars. The backward
    // pass reaches the chain after the block, and each link hands over the gradient that the block left for it.
    let zero = Tensor::zeros((), DType::F32, x.device())?;
    let slots: Arc<[Mutex<Option<Tensor>>]> = params.iter().map(|_| Mutex::default()).collect();
    let mut chain = zero.clone();
    for (index, param) in params.iter().enumerate() {
        let slots = slots.clone();
        let link = Node::new("checkpoint-parameter", Output::copy_of(&zero)?, move |[_, _], grad| {
            Ok([Some(grad.clone()), slots[index].lock().unwrap_or_else(PoisonError::into_inner).take()])
        });
        chain = chain.apply_op2(param, link)?;
    }

    let params = params.to_vec();
    let block = Node::new("checkpoint", Output::copy_of(&output)?, move |[x, _], grad| {
        let input = if x.track_op() { Var::from_tensor(&x.detach())?.into_inner() } else { x.clone() };
        let grad = grad.clone();
        let seed = Node::new("checkpoint-seed", Output::copy_of(&zero)?, move |[_], _| Ok([Some(grad.clone())]));
        let mut grads = with_grad(true, || forward(&input))?.apply_op1(seed)?.backward()?;
        for (slot, param) in slots.iter().zip(&params) {
            *slot.lock().unwrap_or_else(PoisonError::into_inner) = grads.remove(param).map(|grad| grad.detach());
        }
        let lost = || Error::msg("no gradient reaches the input of a checkpointed block; run check_gradients on it");
        let input_grad = x.track_op().then(|| grads.remove(&input).ok_or_else(lost)).transpose()?;
        Ok([input_grad.map(|grad| grad.detach()), Some(zero.clone())])
    });
    x.apply_op2(&chain, block)
}
