//! Where the gradients of a fused operation's result wait for its backward function.

use std::sync::Mutex;

use candle_core::{DType, Result, Tensor, TensorId, bail};

use super::backend::Backend;
use super::cpu::{Floats, pool, tensor};
use super::mutex::lock;

#[derive(Default)]
pub(super) struct Inbox(Mutex<Contents>);

#[derive(Default)]
struct Contents {
    /// Of the gradients delivered so far.
    sum: Option<Tensor>,
    count: f32,
    /// A tensor that nothing else refers to.
    unshared: Option<TensorId>,
}

impl Inbox {
    /// Returns the count of one that stands for the gradient in candle's graph.
    pub(super) fn deliver(&self, gradient: Tensor) -> Result<Tensor> {
        let (mut contents, one) = (lock(&self.0), Tensor::ones((), DType::F32, gradient.device()));
        contents.sum = Some(match contents.sum.take() {
            Some(sum) => sum_of(&sum, &gradient)?,
            None => gradient,
        });
        contents.count += 1.0;
        one
    }

    pub(super) fn collect(&self, deliveries: &Tensor) -> Result<Tensor> {
        let Contents { sum, count, .. } = std::mem::take(&mut *lock(&self.0));
        match sum {
            // Reading the count back would make a GPU wait, so there a wrong one makes the gradient infinite.
            Some(sum) if !sum.device().is_cpu() => match count > 1.0 {
                true => sum.broadcast_div(&deliveries.eq(count)?.to_dtype(sum.dtype())?),
                false => Ok(sum),
            },
            Some(sum) if count == deliveries.to_scalar::<f32>()? => Ok(sum),
            _ => bail!("a backward pass through this graph failed or is still running; run the forward pass again"),
        }
    }

    /// The sum so far, for an operation that delivers it again with its own gradient added.
    pub(super) fn take(&self) -> Option<Tensor> {
        lock(&self.0).sum.take()
    }

    /// The same, if it may be written into.
    pub(super) fn take_unshared(&self) -> Option<Tensor> {
        let Contents { sum, unshared, .. } = &mut *lock(&self.0);
        sum.take_if(|sum| Some(sum.id()) == *unshared)
    }

    /// Says that `gradient` is about to be delivered here and nowhere else.
    pub(super) fn expect_unshared(&self, gradient: &Tensor) {
        lock(&self.0).unshared = Some(gradient.id());
    }
}

/// `left + right`, outside the graph and on this crate's threads.
fn sum_of(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    if Backend::of(&[left, right]) != Backend::Cpu || left.shape() != right.shape() {
        return left + right;
    }
    let (shape, left, right) = (left.shape(), Floats::of(left)?, Floats::of(right)?);
    let [sum] = pool::map_elements([left.as_slice(), right.as_slice()], |_, [left, right]| [left + right]);
    tensor(sum, shape)
}
