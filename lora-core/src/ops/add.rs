//! The residual connection.

use candle_core::{Result, Tensor};

use super::backend::Backend;
use super::cpu::{Floats, pool};
use super::ending;
use super::tape::Fused;

/// `left + right`, for tensors of one shape. candle's `+` gives the same, but keeps both until the backward pass.
pub fn add(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    let op = if Backend::of(&[left, right]) == Backend::Cpu && left.shape() == right.shape() {
        let values = (Floats::of(left)?, Floats::of(right)?);
        let [sum] = pool::map_elements([values.0.as_slice(), values.1.as_slice()], |_, [left, right]| [left + right]);
        Fused::new("add", [left, right], sum, left.shape())
    } else {
        Fused::of_tensor("add", [left, right], (left.detach() + right.detach())?)
    };
    let sum = op.record(|inputs, grad| Ok(inputs.each_ref().map(|input| input.is_tracked().then(|| grad.clone()))))?;
    ending::note_sum([left, right], &sum);
    Ok(sum)
}
