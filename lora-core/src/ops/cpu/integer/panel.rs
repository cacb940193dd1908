//! The right operand of an integer product, sixteen columns at a time.

use super::kernel::KERNEL;
use super::levels::{ColumnQuad, MOST_LEVEL, Panel, Words};
use super::round::{FINE_LEVEL, ROUNDER, Rounding, gain_of_weights};
use crate::ops::cpu::Vector;
use crate::ops::cpu::simd::{Address, LANES, Line};

/// A rounded panel is at most this deep, and stays near the core while all rows pass by it.
pub(in crate::ops::cpu) const BLOCK_DEPTH: usize = 1024;

/// The levels of a panel's columns, and what goes with them. Its methods read `four_rows` by the index of their quad.
#[derive(Default)]
#[repr(C, align(64))]
pub(in crate::ops) struct RoundedPanel {
    /// What a level of each column stands for.
    pub(in crate::ops) scales: Line,
    terms: Words,
    quads: Vec<ColumnQuad>,
}

impl RoundedPanel {
    pub(super) fn with_room(depth: usize) -> Self {
        Self { quads: Vec::with_capacity(depth.div_ceil(4)), ..Self::default() }
    }

    /// Rounds `depth` rows, of which the lanes from `width` on are padding.
    ///
    /// Returns whether it is fit. One unfit column makes the whole panel unfit.
    #[inline(always)]
    pub(in crate::ops) fn round<V: Vector>(
        &mut self,
        zeros: V,
        rounding: Rounding,
        [depth, width]: [usize; 2],
        four_rows: impl Fn(usize) -> [V; 4],
    ) -> bool {
        let (mut peaks, mut squares, mut fine) = (zeros, zeros, zeros);
        for quad in 0..depth.div_ceil(4) {
            let rows @ [a, b, c, d] = four_rows(quad);
            (peaks, squares) = (peaks.max(peak(rows)), squares + a.mul_add(a, b.mul_add(b, c.mul_add(c, d * d))));
        }
        let sizes = [peaks.line(), squares.line()];
        let gains = zeros.load(&gains(rounding, &sizes));
        self.set_levels(
            depth,
            gains,
            #[inline(always)]
            |quad| {
                let rows @ [a, b, c, d] = four_rows(quad);
                // A pair counts once, which spares two comparisons.
                for most in [a.abs().max(b.abs()), c.abs().max(d.abs())] {
                    fine = (most * gains).if_below(zeros.splat(FINE_LEVEL), fine, fine + zeros.splat(1.0));
                }
                rows
            },
        );
        self.set_scales(rounding, [&gains.line(), &sizes[0], &sizes[1], &fine.line()], [depth, width])
    }

    #[inline(never)]
    fn set_scales(
        &mut self,
        rounding: Rounding,
        [gains, peaks, squares, fine]: [&Line; 4],
        [depth, width]: [usize; 2],
    ) -> bool {
        let mut is_unfit = [false; LANES];
        for lane in 0..LANES {
            (self.scales[lane], is_unfit[lane]) =
                rounding.scale(gains[lane], [peaks[lane], squares[lane]], fine[lane], depth);
        }
        let is_fit = !is_unfit[..width.min(LANES)].contains(&true);
        if !is_fit {
            self.scales = [0.0; LANES];
        }
        is_fit
    }

    /// Rounds `depth` rows of finite [weights](Rounding::BESIDE_WEIGHTS).
    #[inline(always)]
    pub(in crate::ops) fn set_weights<V: Vector>(
        &mut self,
        zeros: V,
        depth: usize,
        four_rows: impl Fn(usize) -> [V; 4],
    ) {
        let mut peaks = zeros;
        for quad in 0..depth.div_ceil(4) {
            peaks = peaks.max(peak(four_rows(quad)));
        }
        let mut gains = peaks.line();
        gains.iter_mut().for_each(|peak| *peak = gain_of_weights(*peak));
        self.scales = (peaks * zeros.splat(f32::from(MOST_LEVEL).recip())).line();
        self.set_levels(depth, zeros.load(&gains), four_rows);
    }

    /// Sets the levels alone, to the rows times `gains`.
    #[inline(always)]
    pub(in crate::ops) fn set_levels<V: Vector>(
        &mut self,
        depth: usize,
        gains: V,
        mut four_rows: impl FnMut(usize) -> [V; 4],
    ) {
        self.quads.resize(depth.div_ceil(4), ColumnQuad::default());
        for (index, quad) in self.quads.iter_mut().enumerate() {
            let [a, b, c, d] = four_rows(index);
            quad.0 = [paired_levels(a, b, gains), paired_levels(c, d, gains)];
        }
        self.terms = KERNEL.column_terms(&self.quads);
    }

    /// Adds the cache lines of its levels to `lines`.
    pub(super) fn list_lines(&self, lines: &mut Vec<Address>) {
        Address::extend(lines, self.quads.as_ptr().cast(), size_of_val(&self.quads[..]));
    }

    #[inline(always)]
    pub(super) fn levels(&self) -> Panel<'_> {
        Panel { quads: &self.quads, terms: &self.terms }
    }
}

#[inline(never)]
fn gains(rounding: Rounding, [peaks, squares]: &[Line; 2]) -> Line {
    std::array::from_fn(|lane| rounding.gain(peaks[lane], squares[lane]))
}

#[inline(always)]
fn peak<V: Vector>([a, b, c, d]: [V; 4]) -> V {
    a.abs().max(b.abs()).max(c.abs().max(d.abs()))
}

#[inline(always)]
fn paired_levels<V: Vector>(earlier: V, later: V, gains: V) -> Words {
    let rounder = gains.splat(ROUNDER);
    let (earlier, later) = (earlier.mul_add(gains, rounder), later.mul_add(gains, rounder));
    bytemuck::cast(earlier.and_bits(0xffff).or_bits(later.shift_bits(16)).line())
}
