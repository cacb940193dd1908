//! Rotary position embeddings, in the three layouts of `candle_nn::rotary_emb`, whose versions drop the gradient.
//!
//! `cos` and `sin` are `[positions, dim / 2]` or `[batch, positions, dim / 2]`.

use candle_core::{D, Result, Tensor, bail};

use super::backend::Backend;
use super::cpu::{Floats, pool, vectorized};
use super::tape::Fused;

/// Rotates element `i` with element `i + dim / 2` of `x`, which is `[batch, heads, length, dim]`.
pub fn rope(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    HALVES.fused(x, cos, sin)
}

/// Rotates neighbouring elements of `x`, which is `[batch, heads, length, dim]`.
pub fn rope_i(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    NEIGHBOURS.fused(x, cos, sin)
}

/// Rotates element `i` with element `i + dim / 2` of `x`, which is `[batch, length, heads, dim]`.
pub fn rope_thd(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    TIME_FIRST.fused(x, cos, sin)
}

/// The reference implementation of [`rope`](super::rope()).
pub fn plain_rope(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    HALVES.plain(x, cos, sin)
}

/// The reference implementation of [`rope_i`](super::rope_i).
pub fn plain_rope_i(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    NEIGHBOURS.plain(x, cos, sin)
}

/// The reference implementation of [`rope_thd`](super::rope_thd).
pub fn plain_rope_thd(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    TIME_FIRST.plain(x, cos, sin)
}

/// Turns the two halves of `values` by the given angles, or back if `direction` is -1.
#[inline(always)]
pub(super) fn rotate_halves(values: &mut [f32], cos: &[f32], sin: &[f32], direction: f32) {
    let (firsts, seconds) = values.split_at_mut(cos.len());
    for (((first, second), cos), sin) in firsts.iter_mut().zip(seconds).zip(cos).zip(sin) {
        (*first, *second) = turn(*first, *second, *cos, sin * direction);
    }
}

#[inline(always)]
fn turn(first: f32, second: f32, cos: f32, sin: f32) -> (f32, f32) {
    (first * cos - second * sin, first * sin + second * cos)
}

#[derive(Clone, Copy)]
struct Layout {
    time_axis: usize,
    interleaved: bool,
}

const HALVES: Layout = Layout { time_axis: 2, interleaved: false };
const NEIGHBOURS: Layout = Layout { time_axis: 2, interleaved: true };
const TIME_FIRST: Layout = Layout { time_axis: 1, interleaved: false };

impl Layout {
    /// The rows of `table` that `x` uses, as `[1 or batch, length, dim / 2]`.
    fn angles(self, x: &Tensor, table: &Tensor) -> Result<Tensor> {
        let ((batch, _, _, dim), length) = (x.dims4()?, x.dim(self.time_axis)?);
        let batched = if table.rank() == 2 { table.unsqueeze(0)? } else { table.clone() };
        let (tables, positions, pairs) = batched.dims3()?;
        if (tables != 1 && tables != batch) || positions < length || 2 * pairs != dim {
            bail!("rotary tables of {:?} do not fit a tensor of {:?}", table.dims(), x.dims());
        }
        batched.narrow(1, 0, length)
    }

    fn plain(self, x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let (batch, outer, inner, dim) = x.dims4()?;
        let (pairs, axis) = match self.interleaved {
            true => (x.reshape((batch, outer, inner, dim / 2, 2))?, D::Minus1),
            false => (x.reshape((batch, outer, inner, 2, dim / 2))?, D::Minus2),
        };
        let spread = |table| self.angles(x, table)?.to_dtype(x.dtype())?.unsqueeze(3 - self.time_axis)?.unsqueeze(axis);
        let (cos, sin) = (spread(cos)?, spread(sin)?);
        let (first, second) = (pairs.narrow(axis, 0, 1)?, pairs.narrow(axis, 1, 1)?);
        let turned = [
            (first.broadcast_mul(&cos)? - second.broadcast_mul(&sin)?)?,
            (first.broadcast_mul(&sin)? + second.broadcast_mul(&cos)?)?,
        ];
        Tensor::cat(&turned, axis)?.reshape(x.shape())
    }

    fn fused(self, x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        if cos.track_op() || sin.track_op() || cos.dims() != sin.dims() {
            return self.plain(x, cos, sin);
        }
        if Backend::of(&[x]) != Backend::Cpu {
            let (op, cos, sin) =
                (Fused::of_tensor("rope", [x], self.plain(&x.detach(), cos, sin)?), cos.clone(), sin.clone());
            return op.record(move |[x], grad| Ok([x.tensor(|| self.plain(grad, &cos, &sin.neg()?))?]));
        }
        let (cos, sin) = (self.angles(x, cos)?, self.angles(x, sin)?);
        let output = self.rotate(x, &cos, &sin, 1.0)?;
        Fused::new("rope", [x], output, x.shape()).record(move |[x], grad| {
            let x_grad = self.rotate(grad, &cos, &sin, -1.0)?;
            Ok([x.gradient(|| x_grad)?])
        })
    }

    fn rotate(self, x: &Tensor, cos: &Tensor, sin: &Tensor, direction: f32) -> Result<Vec<f32>> {
        let ((_, outer, inner, dim), (tables, length, pairs)) = (x.dims4()?, cos.dims3()?);
        let (x, cos, sin) = (Floats::of(x)?, Floats::of(cos)?, Floats::of(sin)?);
        let (x, cos, sin) = (x.as_slice(), cos.as_slice(), sin.as_slice());
        Ok(pool::build_rows(x.len(), dim, |range, output| {
            let row = range.start / dim;
            let position = if self.time_axis == 2 { row % inner } else { row / inner % outer };
            let at = (row / (outer * inner) % tables * length + position) * pairs;
            let (cos, sin) = (&cos[at..at + pairs], &sin[at..at + pairs]);
            output.copy_from_slice(&x[range]);
            vectorized(
                #[inline(always)]
                || {
                    if !self.interleaved {
                        return rotate_halves(output, cos, sin, direction);
                    }
                    for (([first, second], cos), sin) in output.as_chunks_mut().0.iter_mut().zip(cos).zip(sin) {
                        (*first, *second) = turn(*first, *second, *cos, sin * direction);
                    }
                },
            );
        }))
    }
}
