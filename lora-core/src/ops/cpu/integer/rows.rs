//! The left operand of an integer product.

use std::cell::Cell;

use super::kernel::KERNEL;
use super::levels::{MOST_LEVEL, RowLine, RowQuad, TILE_ROWS, Tile};
use super::round::{FINE_LEVEL, ROUNDER, Rounding, gain_of_weights};
use crate::ops::cpu::matrix::Left;
#[cfg(target_arch = "x86_64")]
use crate::ops::cpu::simd::Isa;
use crate::ops::cpu::simd::{LANES, Line, prefetch_line};
use crate::ops::cpu::{Vector, pool, with_vectors};

const TILES_IN_A_TASK: usize = 8;

/// What goes with the levels of a tile's rows.
#[derive(Clone, Copy, Default)]
pub(super) struct RowScales {
    pub(super) scales: [f32; TILE_ROWS],
    terms: [i32; TILE_ROWS],
    is_unfit: [bool; TILE_ROWS],
}

/// The levels of a matrix's rows, in tiles.
#[derive(Default)]
pub(in crate::ops) struct RoundedRows {
    /// A tile's quads are padded to whole lines.
    row_lines: Vec<RowLine>,
    pub(super) scales: Vec<RowScales>,
    quads_each: usize,
}

impl RoundedRows {
    /// Changes the size, and leaves stale levels in place.
    #[inline(always)]
    pub(in crate::ops) fn reshape(&mut self, rows: usize, depth: usize) {
        self.quads_each = depth.div_ceil(4);
        self.scales.resize(rows.div_ceil(TILE_ROWS), RowScales::default());
        self.row_lines.resize(self.row_lines.len().max(self.scales.len() * self.lines_each()), RowLine::default());
    }

    #[inline(always)]
    fn lines_each(&self) -> usize {
        self.quads_each.div_ceil(4)
    }

    /// Lends `work` the levels of `left`, in this thread's room for them.
    pub(super) fn with(threads: usize, left: &Left<'_>, work: impl FnOnce(&Self)) {
        thread_local!(static ROUNDED: Cell<RoundedRows> = Cell::default());
        let mut rounded = ROUNDED.take();
        rounded.round_on(threads, left);
        work(&rounded);
        ROUNDED.set(rounded);
    }

    fn round_on(&mut self, threads: usize, left: &Left<'_>) {
        self.reshape(left.rows, left.depth);
        let rounding = if left.has_negligible_tail { Rounding::EVEN.with_negligible_tail() } else { Rounding::EVEN };
        let (rows_each, lines_each) = (TILES_IN_A_TASK * TILE_ROWS, TILES_IN_A_TASK * self.lines_each());
        let tasks = self.scales.chunks_mut(TILES_IN_A_TASK).zip(self.row_lines.chunks_mut(lines_each));
        pool::for_each_on(threads, tasks.zip((0..).step_by(rows_each)), |((scales, row_lines), first)| {
            let rows = left.part(&(first..left.rows.min(first + rows_each)), &(0..left.depth));
            round_tiles(rounding, &rows, row_lines, scales);
        });
    }

    /// Returns whether all rows are fit.
    pub(in crate::ops) fn round(&mut self, rounding: Rounding, left: &Left<'_>) -> bool {
        self.reshape(left.rows, left.depth);
        round_tiles(rounding, left, &mut self.row_lines, &mut self.scales);
        self.unfit_rows().next().is_none()
    }

    /// In order, with those that only fill the last tile.
    pub(super) fn unfit_rows(&self) -> impl Iterator<Item = usize> {
        let tiles = self.scales.iter().enumerate().filter(|(_, tile)| tile.is_unfit != [false; TILE_ROWS]);
        tiles.flat_map(|(index, tile)| (0..TILE_ROWS).filter(|&r| tile.is_unfit[r]).map(move |r| index * TILE_ROWS + r))
    }

    /// Sets the first rows to [weights](Rounding::BESIDE_WEIGHTS) whose largest magnitude is `peak`, all with one scale.
    #[inline(always)]
    pub(in crate::ops) fn set_weights<const LINES: usize>(
        &mut self,
        zeros: impl Vector,
        rows: &[[Line; LINES]],
        peak: f32,
    ) {
        let (gain, each) = (zeros.splat(gain_of_weights(peak)), self.lines_each());
        let tiles = self.scales.iter_mut().zip(self.row_lines.chunks_exact_mut(each));
        for ((scales, row_lines), [a, b, c, d]) in tiles.zip(rows.as_chunks::<TILE_ROWS>().0) {
            for (line, row_line) in row_lines.iter_mut().enumerate().take(LINES) {
                let [a, b, c, d] = zeros.load_four([&a[line], &b[line], &c[line], &d[line]]);
                set_quads(&mut row_line.0, [a * gain, b * gain, c * gain, d * gain]);
            }
            scales.scales = [peak / f32::from(MOST_LEVEL); TILE_ROWS];
            scales.terms = KERNEL.row_terms(&RowLine::quads(row_lines)[..self.quads_each]);
        }
    }

    /// The most that a level stands for.
    pub(in crate::ops) fn largest_scale(&self) -> f32 {
        self.scales.iter().flat_map(|tile| tile.scales).fold(0.0, f32::max)
    }

    #[inline(always)]
    pub(super) fn tile(&self, index: usize) -> Tile<'_> {
        let quads = &RowLine::quads(&self.row_lines)[index * 4 * self.lines_each()..][..self.quads_each];
        Tile { quads, terms: &self.scales[index].terms }
    }
}

#[inline(never)]
fn round_tiles(rounding: Rounding, left: &Left<'_>, row_lines: &mut [RowLine], scales: &mut [RowScales]) {
    assert_eq!(left.depth_stride, 1);
    with_vectors!(|zeros| {
        for (tile, (scales, row_lines)) in
            scales.iter_mut().zip(row_lines.chunks_mut(left.depth.div_ceil(LANES))).enumerate()
        {
            // The last row fills a tile that is not full.
            let mut rows = [&left.data[..0]; TILE_ROWS];
            for (row, values) in (tile * TILE_ROWS..).zip(&mut rows) {
                *values = &left.data[row.min(left.rows - 1) * left.row_stride..][..left.depth];
            }
            *scales = round_tile(zeros, rounding, (std::hint::black_box(rows), left.row_stride), row_lines);
        }
    });
}

#[inline(always)]
fn round_tile<V: Vector>(
    zeros: V,
    rounding: Rounding,
    (rows, stride): ([&[f32]; TILE_ROWS], usize),
    row_lines: &mut [RowLine],
) -> RowScales {
    let (depth, mut peaks, mut squares) = (rows[0].len(), [zeros; TILE_ROWS], [zeros; TILE_ROWS]);
    each_line(
        zeros,
        rows,
        #[inline(always)]
        |_, lines| {
            for r in 0..TILE_ROWS {
                (peaks[r], squares[r]) = (peaks[r].max(lines[r].abs()), lines[r].mul_add(lines[r], squares[r]));
            }
        },
    );
    let (mut sizes, mut gains, mut fine) = ([[0.0; 2]; TILE_ROWS], [0.0; TILE_ROWS], [zeros; TILE_ROWS]);
    for r in 0..TILE_ROWS {
        sizes[r] = [peaks[r].highest(), squares[r].sum()];
        gains[r] = rounding.gain(sizes[r][0], sizes[r][1]);
    }
    each_line(
        zeros,
        rows,
        #[inline(always)]
        |index, mut lines| {
            for r in 0..TILE_ROWS {
                prefetch_line::<_, false>(rows[r].as_ptr().wrapping_add(TILE_ROWS * stride + index * LANES));
                lines[r] = lines[r] * zeros.splat(gains[r]);
                fine[r] = lines[r].abs().if_below(zeros.splat(FINE_LEVEL), fine[r], fine[r] + zeros.splat(1.0));
            }
            set_quads(&mut row_lines[index].0, lines);
        },
    );
    let mut scales =
        RowScales { terms: KERNEL.row_terms(&RowLine::quads(row_lines)[..depth.div_ceil(4)]), ..RowScales::default() };
    for r in 0..TILE_ROWS {
        (scales.scales[r], scales.is_unfit[r]) = rounding.scale(gains[r], sizes[r], fine[r].sum(), depth);
    }
    scales
}

/// Gives `take` a line of each row at a time, with its index. The last ones end in zeros.
#[inline(always)]
fn each_line<V: Vector>(zeros: V, rows: [&[f32]; TILE_ROWS], mut take: impl FnMut(usize, [V; TILE_ROWS])) {
    let ([a, b, c, d], whole) = (rows, rows[0].len() / LANES);
    let (ab, cd) = (a.as_chunks().0.iter().zip(b.as_chunks().0), c.as_chunks().0.iter().zip(d.as_chunks().0));
    for (index, ((a, b), (c, d))) in ab.zip(cd).enumerate() {
        take(index, zeros.load_four([a, b, c, d]));
    }
    if whole * LANES < a.len() {
        let last = rows.map(|row| std::array::from_fn(|lane| row.get(whole * LANES + lane).copied().unwrap_or(0.0)));
        take(whole, zeros.load_four(last.each_ref()));
    }
}

/// Sets `quads` to the nearest levels of a line from each row of a tile.
#[inline(always)]
fn set_quads<V: Vector>(quads: &mut [RowQuad; 4], [a, b, c, d]: [V; TILE_ROWS]) {
    let (rows, level) = ([a.line(), b.line(), c.line(), d.line()], |scaled: f32| (scaled + ROUNDER).to_bits() as i16);
    match V::ISA {
        // SAFETY: a vector exists, so the processor has its instructions.
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => unsafe { super::x86::set_quads512(quads, rows) },
        // SAFETY: as above.
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => unsafe { super::x86::set_quads256(quads, rows) },
        _ => *quads = std::array::from_fn(|quad| RowQuad(rows.map(|row| row.as_chunks().0[quad].map(level)))),
    }
}
