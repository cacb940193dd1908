//! Attention at [`Precision::Fast`](crate::Precision::Fast): all seven products are in 16-bit integers.
//!
//! Scores lie a query to a lane and a key to a line, so that a softmax needs no sum across lanes. Either pass gives up,
//! and leaves the work to the f32 kernel, if rounding would ruin an operand.

mod backward;
mod forward;
mod keys;
mod queries;

pub(super) use self::backward::gradients;
pub(super) use self::forward::attend_batch;
use super::{Attention, Packing};
use crate::ops::cpu::{PATCH_COLUMNS, Rounding, Vector};

const TILE_KEYS: usize = Rounding::MOST_WEIGHTS;
/// With fewer scores than this for each key and query, rounding those takes as long as it saves.
const LEAST_SCORES_EACH: usize = 32;

/// Whether the kernels do all that `attention` asks for, and sooner than those in f32.
pub(super) fn suits(attention: &Attention, [queries, keys]: [&Packing; 2]) -> bool {
    let (mut scores, mut rounded) = (0usize, 0);
    for (sequence, rows) in queries.ranges().enumerate().filter(|(_, rows)| !rows.is_empty()) {
        let positions = keys.own_positions(sequence);
        let seen = attention.visible((positions.start + rows.len() / 2).min(positions.end - 1), positions.end);
        (scores, rounded) = (scores.saturating_add(rows.len() * seen.len()), rounded + rows.len() + positions.end);
    }
    let is_plain = attention.bias.is_none() && attention.mask.is_none();
    is_plain && attention.dim >= PATCH_COLUMNS && scores >= LEAST_SCORES_EACH * rounded
}

/// The size of a head, with the zeros that pad it.
#[inline(always)]
fn padded_dim(attention: &Attention) -> usize {
    attention.dim.next_multiple_of(PATCH_COLUMNS)
}

/// `2^exponents`, to five digits.
#[inline(always)]
fn powers<V: Vector>(exponents: V) -> V {
    // Adding this pushes the fraction out of the mantissa, and leaves the nearest power's exponent in the low bits.
    const ROUNDER: f32 = ((3 << 22) + 127) as f32;
    // The minimax fit to 2^r within ±1/2 that starts with one, from the highest power down.
    const FIT: [f32; 5] = [0.009_582_853, 0.055_906_425, 0.240_240_99, 0.693_124_2, 1.0];
    // Far below any level, and far above the subnormals, which are slow.
    const LOWEST: f32 = -50.0;
    let shifted = exponents + exponents.splat(ROUNDER);
    let (rest, mut power) = (exponents - (shifted - exponents.splat(ROUNDER)), exponents.splat(FIT[0]));
    for coefficient in [FIT[1], FIT[2], FIT[3], FIT[4]] {
        power = power.mul_add(rest, exponents.splat(coefficient));
    }
    exponents.splat(LOWEST).if_below(exponents, power * shifted.shift_bits(23), exponents.splat(0.0))
}

/// Sets `row` to `values · factor`, and then zeros.
#[inline(always)]
fn set_row(zeros: impl Vector, row: &mut [f32], values: &[f32], factor: f32) {
    let (row, padding) = row.split_at_mut(values.len());
    let ((lines, rest), (from_lines, from_rest)) = (row.as_chunks_mut(), values.as_chunks());
    for (line, from) in lines.iter_mut().zip(from_lines) {
        *line = (zeros.load(from) * zeros.splat(factor)).line();
    }
    if !rest.is_empty() || !padding.is_empty() {
        rest.iter_mut().zip(from_rest).for_each(|(value, from)| *value = from * factor);
        padding.fill(0.0);
    }
}
