//! The innermost loop of the matrix product: up to six rows by up to four panels, held in registers.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m256, __m512};
use std::ops::Range;

use super::block::Block;
use super::matrix::Left;
use super::pack::{Aligned, Panels};
use super::simd::{ISA, Isa, LANES, Lanes, Line, prefetch};

/// Rows in a tile. Twelve accumulators hide the latency of AVX2's multiply-add and leave registers for its operands.
pub(super) const TILE_ROWS: usize = 6;

/// What a product is added to.
#[derive(Clone, Copy)]
pub(in crate::ops) enum Start<'a> {
    Zero,
    /// One value for each column.
    Bias(&'a [f32]),
    /// What the output holds already.
    Output,
}

impl Start<'_> {
    /// The start of some of the output's columns.
    pub(super) fn columns(self, columns: &Range<usize>) -> Self {
        if let Self::Bias(bias) = self { Self::Bias(&bias[columns.clone()]) } else { self }
    }

    #[inline(always)]
    pub(super) fn at(self, out: &mut Block<'_>, row: usize, column: usize) -> f32 {
        match self {
            Self::Zero => 0.0,
            Self::Bias(bias) => bias[column],
            Self::Output => out.row(row)[column],
        }
    }

    /// The same for sixteen columns.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub(super) fn line(self, out: &mut Block<'_>, row: usize, column: usize) -> Line {
        match self {
            Self::Zero => [0.0; LANES],
            Self::Bias(bias) => bias[column..].as_chunks().0[0],
            Self::Output => out.row(row)[column..].as_chunks().0[0],
        }
    }
}

/// Sets `out` to `start + lefts · right` on this thread. The `lefts` stand side by side, along the depth.
pub(in crate::ops) fn sweep(out: &mut Block<'_>, start: Start<'_>, lefts: &[Left<'_>], right: Panels<'_>) {
    let Some(job) = Job::checked(out, start, lefts, right) else { return };
    // SAFETY: the job's bounds are checked, and `ISA` names only instructions that the processor has.
    unsafe {
        match *ISA {
            Isa::Portable => job.run::<Line, 1>(),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => job.run_avx2(),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => job.run_avx512(),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => job.run::<super::simd::Neon, 1>(),
        }
    }
}

/// A product whose operands are known to cover its output. Its methods need the instructions of `V`, and a
/// tile that starts inside the output and has no row or whole panel outside it.
struct Job<'a> {
    out: *mut f32,
    rows: usize,
    columns: usize,
    stride: usize,
    /// The values to add to, and the distance between their rows.
    addend: Option<(*const f32, usize)>,
    lefts: &'a [Left<'a>],
    right: Panels<'a>,
}

#[expect(clippy::needless_range_loop, reason = "constant ranges unroll, which keeps the sums in registers")]
impl<'a> Job<'a> {
    fn checked(out: &'a mut Block<'_>, start: Start<'a>, lefts: &'a [Left<'a>], right: Panels<'a>) -> Option<Self> {
        let (rows, columns, stride) = (out.rows(), out.columns(), out.stride());
        if rows == 0 || columns == 0 {
            return None;
        }
        let depth: usize = lefts.iter().map(|left| left.depth).sum();
        assert!(lefts.iter().all(|left| left.rows == rows && left.is_in_bounds()));
        assert!((columns.div_ceil(LANES) - 1) * right.stride + depth <= right.lines.len());
        let out = out.as_mut_ptr();
        let addend = match start {
            Start::Zero => None,
            Start::Bias(bias) => Some((bias[..columns].as_ptr(), 0)),
            Start::Output => Some((out.cast_const(), stride)),
        };
        Some(Self { out, rows, columns, stride, addend, lefts, right })
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma")]
    fn run_avx2(&self) {
        // SAFETY: this function has the instructions.
        unsafe { self.run::<[__m256; 2], 1>() }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f")]
    fn run_avx512(&self) {
        // SAFETY: this function has the instructions.
        unsafe { self.run::<[__m512; 1], 4>() }
    }

    #[inline(always)]
    unsafe fn run<V: Lanes, const PANELS: usize>(&self) {
        // An adapter's one panel would leave too few sums to hide the latency, where there are registers for four.
        let tall = if PANELS > 2 && self.columns == LANES { self.rows - self.rows % (2 * TILE_ROWS) } else { 0 };
        for row in (0..tall).step_by(2 * TILE_ROWS) {
            // SAFETY: the tile lies inside the output.
            unsafe { self.store(row, 0, self.tile::<V, { 2 * TILE_ROWS }, 1>(row, 0)) };
        }
        for row in (tall..self.rows).step_by(TILE_ROWS) {
            // SAFETY: each arm takes no more rows than are left.
            unsafe {
                match self.rows - row {
                    1 => self.strip::<V, 1, PANELS>(row),
                    2 => self.strip::<V, 2, PANELS>(row),
                    3 => self.strip::<V, 3, PANELS>(row),
                    4 => self.strip::<V, 4, PANELS>(row),
                    5 => self.strip::<V, 5, PANELS>(row),
                    _ => self.strip::<V, TILE_ROWS, PANELS>(row),
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn strip<V: Lanes, const ROWS: usize, const PANELS: usize>(&self, row: usize) {
        let whole = self.columns / LANES;
        let grouped = whole - whole % PANELS;
        // SAFETY: each tile ends at or before the last whole panel, but for that of the panel which is not whole.
        unsafe {
            for panel in (0..grouped).step_by(PANELS) {
                self.store(row, panel, self.tile::<V, ROWS, PANELS>(row, panel));
            }
            if PANELS > 2 && whole - grouped >= 2 {
                self.store(row, grouped, self.tile::<V, ROWS, 2>(row, grouped));
            }
            if PANELS > 1 && whole % 2 == 1 {
                self.store(row, whole - 1, self.tile::<V, ROWS, 1>(row, whole - 1));
            }
            if whole * LANES < self.columns {
                let (sums, mut lines) = (self.tile::<V, ROWS, 1>(row, whole), [[0.0; LANES]; ROWS]);
                for r in 0..ROWS {
                    lines[r] = sums[r][0].store();
                }
                self.store_edge(row, whole * LANES, &lines);
            }
        }
    }

    #[inline(always)]
    unsafe fn tile<V: Lanes, const ROWS: usize, const PANELS: usize>(
        &self,
        row: usize,
        panel: usize,
    ) -> [[V; PANELS]; ROWS] {
        // SAFETY: `checked` showed that every row and depth of each left, and every line of each panel, is in bounds.
        unsafe {
            self.prefetch::<ROWS, PANELS>(row, panel);
            let mut sums = [[V::splat(0.0); PANELS]; ROWS];
            let mut line = self.right.lines.as_ptr().add(panel * self.right.stride);
            for left in self.lefts {
                let first = left.data.as_ptr().wrapping_add(row * left.row_stride);
                // With one stride known, an address needs no arithmetic, which would crowd out the multiply-adds.
                if left.depth_stride == 1 {
                    self.accumulate(&mut sums, first, [left.row_stride, 1], left.depth, line);
                } else {
                    self.accumulate(&mut sums, first, [1, left.depth_stride], left.depth, line);
                }
                line = line.add(left.depth);
            }
            sums
        }
    }

    /// Fetches this tile's output. The left operand is best left to the processor, which sees its rows coming.
    #[inline(always)]
    fn prefetch<const ROWS: usize, const PANELS: usize>(&self, row: usize, panel: usize) {
        // Shallow products are attention's tiles, which are in the cache already.
        const LEAST_DEPTH: usize = 160;
        if self.lefts.first().is_some_and(|left| left.depth >= LEAST_DEPTH) {
            for r in 0..ROWS {
                prefetch(self.out.wrapping_add((row + r) * self.stride + panel * LANES), PANELS * LANES);
            }
        }
    }

    #[inline(always)]
    unsafe fn accumulate<V: Lanes, const ROWS: usize, const PANELS: usize>(
        &self,
        sums: &mut [[V; PANELS]; ROWS],
        first: *const f32,
        [row_stride, depth_stride]: [usize; 2],
        depth: usize,
        line: *const Aligned,
    ) {
        const UNROLL: usize = 4;
        let mut rows = [first; ROWS];
        for r in 1..ROWS {
            rows[r] = first.wrapping_add(r * row_stride);
        }
        if depth_stride == 1 && row_stride != 1 {
            // Hides how the rows are related, so that each keeps a register instead of being derived from the last.
            rows = std::hint::black_box(rows);
        }
        // SAFETY: the caller's rows and lines are `depth` long.
        unsafe {
            for group in 0..depth / UNROLL {
                for offset in 0..UNROLL {
                    let at = group * UNROLL + offset;
                    self.step(sums, &rows, at * depth_stride, line.add(at));
                }
            }
            for at in depth - depth % UNROLL..depth {
                self.step(sums, &rows, at * depth_stride, line.add(at));
            }
        }
    }

    #[inline(always)]
    unsafe fn step<V: Lanes, const ROWS: usize, const PANELS: usize>(
        &self,
        sums: &mut [[V; PANELS]; ROWS],
        rows: &[*const f32; ROWS],
        at: usize,
        line: *const Aligned,
    ) {
        // SAFETY: the caller's position lies in each row, and its line in each panel.
        unsafe {
            let mut lines = [V::splat(0.0); PANELS];
            for p in 0..PANELS {
                lines[p] = V::load((*line.add(p * self.right.stride)).0);
            }
            for r in 0..ROWS {
                let factor = V::splat(*rows[r].add(at));
                for p in 0..PANELS {
                    sums[r][p] = sums[r][p].add_product(factor, lines[p]);
                }
            }
        }
    }

    /// The loops must stay small enough to unroll. One that does not puts the sums in memory for the whole tile.
    #[inline(always)]
    unsafe fn store<V: Lanes, const ROWS: usize, const PANELS: usize>(
        &self,
        row: usize,
        panel: usize,
        mut sums: [[V; PANELS]; ROWS],
    ) {
        // SAFETY: the caller's tile lies inside the output, and the addend is as wide.
        unsafe {
            if let Some((addend, stride)) = self.addend {
                for r in 0..ROWS {
                    let lines = addend.add((row + r) * stride + panel * LANES).cast::<Line>();
                    for p in 0..PANELS {
                        sums[r][p] = sums[r][p].add_product(V::splat(1.0), V::load(*lines.add(p)));
                    }
                }
            }
            for r in 0..ROWS {
                let lines = self.out.add((row + r) * self.stride + panel * LANES).cast::<Line>();
                for p in 0..PANELS {
                    lines.add(p).write(sums[r][p].store());
                }
            }
        }
    }

    #[inline(never)]
    unsafe fn store_edge(&self, row: usize, column: usize, lines: &[Line]) {
        for (row, line) in (row..).zip(lines) {
            for (column, sum) in (column..self.columns).zip(line) {
                // SAFETY: the caller's rows lie inside the output, and the loop stops at its last column.
                unsafe {
                    let addend = self.addend.map_or(0.0, |(addend, stride)| *addend.add(row * stride + column));
                    self.out.add(row * self.stride + column).write(sum + addend);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::cpu::Packed;

    /// AVX-512 takes four panels at once. This runs that shape on any processor.
    #[test]
    fn four_panels_at_once_give_the_exact_product() {
        for (rows, depth, columns) in [(1, 1, 1), (7, 5, 32), (11, 9, 45), (6, 3, 81), (13, 2, 190), (29, 6, 16)] {
            let left: Vec<f32> = (0..rows * depth).map(|i| (i % 7) as f32 - 3.0).collect();
            let right: Vec<f32> = (0..depth * columns).map(|i| (i % 11) as f32 - 5.0).collect();
            let mut packed = Packed::zeros(depth, columns);
            right.chunks(columns).enumerate().for_each(|(row, values)| packed.set_row(row, values));

            let mut out = vec![1.0; rows * columns];
            let (mut block, lefts) = (Block::new(&mut out, rows, columns, columns), [Left::new(&left, depth)]);
            let job = Job::checked(&mut block, Start::Output, &lefts, packed.from(0, 0)).unwrap();
            // SAFETY: the job is checked, and `Line` needs no particular instructions.
            unsafe { job.run::<Line, 4>() };

            for (index, value) in out.iter().enumerate() {
                let terms =
                    (0..depth).map(|k| left[index / columns * depth + k] * right[k * columns + index % columns]);
                assert_eq!(*value, 1.0 + terms.sum::<f32>());
            }
        }
    }
}
