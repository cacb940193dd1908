//! Bounds on each element.

use candle_core::{Result, Tensor};

use super::backend::Backend;
use super::cpu::{self, pool};
use super::lean::replayed;
use super::operand::Operand;
use super::tape::Fused;

/// `x`, held from `low` to `high`. As in PyTorch, a value on a bound has its whole gradient; candle's gives it half.
pub fn clamp(x: &Tensor, low: f32, high: f32) -> Result<Tensor> {
    if Backend::of(&[x]) != Backend::Cpu {
        return replayed("clamp", [x], move |x| plain_clamp(&x[0], low, high));
    }
    // Unlike `max` and `min`, comparisons let a NaN through.
    let held = move |x: f32| match (x < low, x > high) {
        (_, true) => high,
        (true, _) => low,
        _ => x,
    };
    let forward =
        move |x: &Operand| Operand::read([x], |x| pool::map_elements(x, |_, [x]| [held(x)])).map(|[output]| output);
    let (output, input) = (forward(&Operand::of(x))?, Operand::keep(x)?);
    let (again, shape) = (input.clone(), x.shape().clone());
    let op = Fused::new("clamp", [x], output, x.shape()).remade_by(move || cpu::tensor(forward(&again)?, &shape));
    op.record(move |[x], grad| {
        let [x_grad] = Operand::read([&input, &Operand::of(grad)], |both| {
            pool::map_elements(both, |_, [x, grad]| [if held(x) == x { grad } else { 0.0 }])
        })?;
        Ok([x.gradient(|| x_grad)?])
    })
}

/// The reference implementation of [`clamp`](super::clamp()).
pub fn plain_clamp(x: &Tensor, low: f32, high: f32) -> Result<Tensor> {
    let everywhere = |bound: f32| Tensor::new(bound, x.device())?.to_dtype(x.dtype())?.broadcast_as(x.shape());
    let (low, high) = (everywhere(low)?, everywhere(high)?);
    x.gt(&high)?.where_cond(&high, &x.lt(&low)?.where_cond(&low, x)?)
}
