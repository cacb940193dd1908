//! Rounds rows and columns to 16-bit levels, each with a scale of its own.
//!
//! One that rounding would ruin is *unfit*: it has a value that is not finite or is far out of the ordinary range, or
//! outliers that leave the rest too few bits. It gets a scale of zero, and is multiplied in f32 instead.

use super::levels::MOST_LEVEL;

/// Squares of anything smaller may underflow.
const LEAST_PEAK: f32 = 1e-15;
/// A level of this size is within 1% of its value. In a fit vector, at least one in so many is.
pub(super) const FINE_LEVEL: f32 = 64.0;
const FINE_ONE_IN: usize = 32;
/// Adding this pushes the fraction out of the mantissa.
pub(super) const ROUNDER: f32 = (3 << 22) as f32;

/// What a vector's levels must keep to.
#[derive(Clone, Copy)]
pub(in crate::ops) struct Rounding {
    most_norm: f32,
    has_negligible_tail: bool,
}

impl Rounding {
    /// By Cauchy–Schwarz, the product of two vectors with norms up to 46,340 fits 32 bits. The rest is room for rounding.
    pub(in crate::ops) const EVEN: Self = Self { most_norm: 46_000.0, has_negligible_tail: false };
    /// For the other operand of *weights*, whose levels may all be the largest that there are.
    pub(in crate::ops) const BESIDE_WEIGHTS: Self = Self { most_norm: 16_300.0, has_negligible_tail: false };
    /// The depth up to which that product cannot overflow.
    pub(in crate::ops) const MOST_WEIGHTS: usize = 64;

    /// Says that elements far below a vector's largest do not matter.
    pub(in crate::ops) const fn with_negligible_tail(self) -> Self {
        Self { has_negligible_tail: true, ..self }
    }

    /// What to multiply a vector by, from its largest magnitude and its sum of squares. It is zero if that is no use.
    #[inline(always)]
    pub(super) fn gain(self, peak: f32, squares: f32) -> f32 {
        let (by_peak, by_norm) = (f32::from(MOST_LEVEL) / peak, self.most_norm / squares.sqrt());
        let gain = if by_norm < by_peak { by_norm } else { by_peak };
        if (peak >= LEAST_PEAK) & (squares < f32::INFINITY) { gain } else { 0.0 }
    }

    /// What a level stands for, and whether the vector is unfit.
    #[inline(always)]
    pub(super) fn scale(self, gain: f32, [peak, squares]: [f32; 2], fine: f32, depth: usize) -> (f32, bool) {
        let is_fit = (gain > 0.0) & (self.has_negligible_tail | (fine >= (depth / FINE_ONE_IN) as f32));
        (if is_fit { gain.recip() } else { 0.0 }, !(is_fit | (peak == 0.0) & (squares == 0.0)))
    }
}

#[inline(always)]
pub(super) fn gain_of_weights(peak: f32) -> f32 {
    if peak > 1e-30 { f32::from(MOST_LEVEL) / peak } else { 0.0 }
}
