//! The residual connection.

use candle_core::{Result, Tensor};

use super::cpu::{self, Floats, pool, vectorized};
use super::tape::Fused;

/// `left + right`, for tensors of one shape. candle's `+` is its twin, and keeps both until the backward pass.
pub fn add(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    if !cpu::fusable(&[left, right]) || left.shape() != right.shape() {
        return left + right;
    }
    let [sum] = {
        let (left, right) = (Floats::of(left)?, Floats::of(right)?);
        let (left, right) = (left.as_slice(), right.as_slice());
        pool::build(left.len(), 1, |range, [sums]| {
            vectorized(
                #[inline(always)]
                || {
                    for ((sum, left), right) in sums.iter_mut().zip(&left[range.clone()]).zip(&right[range]) {
                        *sum = left + right;
                    }
                },
            );
        })
    };
    Fused::new("add", [left, right], sum, left.shape())
        .record(|inputs, grad| Ok(inputs.each_ref().map(|input| input.is_tracked().then(|| grad.clone()))))
}
