//! The right operand in the layout that the innermost loop reads: panels of sixteen columns, a line for each row.

use std::ops::Range;

use half::bf16;

use super::matrix::{Elements, Right, widen_bf16};
use super::simd::{ISA, LANES, Line, prefetch, prefetch_line, vectorized};
use super::square::transpose;

/// How far ahead runs are fetched. Their parts are too short and too far apart for the processor to see them coming.
const RUNS_AHEAD: usize = 8;

/// A [`Line`] that never straddles two cache lines.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub(super) struct Aligned(pub(super) Line);

/// Consecutive panels, each `stride` lines after the last.
#[derive(Clone, Copy)]
pub(in crate::ops) struct Panels<'a> {
    pub(super) lines: &'a [Aligned],
    pub(super) stride: usize,
}

/// A matrix in panels. Columns past the last are padding, whose products are thrown away.
#[derive(Clone, Default)]
pub(in crate::ops) struct Packed {
    lines: Vec<Aligned>,
    stride: usize,
    widened: Vec<f32>,
}

impl Packed {
    pub(in crate::ops) fn zeros(depth: usize, columns: usize) -> Self {
        let mut packed = Self::default();
        packed.reshape(depth, columns);
        packed
    }

    /// Changes the size, and leaves stale values in place.
    pub(super) fn reshape(&mut self, depth: usize, columns: usize) {
        // Odd, so that the lines of one row spread over the cache.
        self.stride = depth | 1;
        let len = self.stride * columns.div_ceil(LANES);
        if self.lines.len() < len {
            self.lines.resize(len, Aligned::default());
        }
    }

    /// The matrix from `row` and `column` on. `column` is a multiple of [`LANES`].
    pub(in crate::ops) fn from(&self, row: usize, column: usize) -> Panels<'_> {
        debug_assert!(column.is_multiple_of(LANES));
        Panels { lines: &self.lines[column / LANES * self.stride + row..], stride: self.stride }
    }

    /// All lines, and how far apart the panels are.
    pub(super) fn lines_mut(&mut self) -> (&mut [Aligned], usize) {
        (&mut self.lines, self.stride)
    }

    #[inline(always)]
    pub(in crate::ops) fn set_row(&mut self, row: usize, values: &[f32]) {
        self.widen_row(row, values, |value| value);
    }

    #[inline(always)]
    fn widen_row<T: Copy>(&mut self, row: usize, values: &[T], widen: impl Fn(T) -> f32) {
        let (lines, stride) = (&mut self.lines[row..], self.stride);
        let (whole, rest) = values.as_chunks::<LANES>();
        for (panel, narrow) in whole.iter().enumerate() {
            let narrow = *narrow;
            lines[panel * stride].0 = std::array::from_fn(|lane| widen(narrow[lane]));
        }
        if !rest.is_empty() {
            lines[whole.len() * stride].0 = std::array::from_fn(|lane| rest.get(lane).map_or(0.0, |&it| widen(it)));
        }
    }

    #[inline(always)]
    pub(in crate::ops) fn set_column(&mut self, column: usize, values: &[f32]) {
        for (line, value) in self.lines[column / LANES * self.stride..][..values.len()].iter_mut().zip(values) {
            line.0[column % LANES] = *value;
        }
    }

    /// Becomes a rectangle of `source`, widened.
    pub(super) fn set(&mut self, source: &Right<'_>, depth: &Range<usize>, columns: &Range<usize>) {
        self.reshape(depth.len(), columns.len());
        self.fill(0, source, depth, columns);
    }

    /// Widens a rectangle of `source` into the rows from `at` on.
    pub(super) fn fill(&mut self, at: usize, source: &Right<'_>, depth: &Range<usize>, columns: &Range<usize>) {
        let mut widened = std::mem::take(&mut self.widened);
        widened.resize(widened.len().max(LANES * depth.len()).max(columns.len()), 0.0);
        let source = *source;
        vectorized(
            #[inline(always)]
            || match source.transposed {
                true => self.fill_from_columns(at, source, depth.clone(), columns.clone(), &mut widened),
                false => self.fill_from_rows(at, source, depth.clone(), columns.clone(), &mut widened),
            },
        );
        self.widened = widened;
    }

    #[inline(always)]
    fn fill_from_rows(
        &mut self,
        at: usize,
        source: Right<'_>,
        depth: Range<usize>,
        columns: Range<usize>,
        widened: &mut [f32],
    ) {
        match source.elements {
            Elements::F32(data) => self.copy_rows(at, data, source.width, depth, columns, |value| value),
            Elements::BF16(data) => self.copy_rows(at, data, source.width, depth, columns, widen_bf16),
            _ => {
                for (row, run) in (at..).zip(depth) {
                    source.prefetch(run + RUNS_AHEAD, &columns);
                    self.set_row(row, source.widen(run, &columns, widened));
                }
            }
        }
    }

    #[inline(always)]
    fn copy_rows<T: Copy>(
        &mut self,
        at: usize,
        data: &[T],
        width: usize,
        depth: Range<usize>,
        columns: Range<usize>,
        widen: impl Fn(T) -> f32 + Copy,
    ) {
        for (row, run) in (at..).zip(depth) {
            let values = &data[run * width + columns.start..][..columns.len()];
            prefetch(values.as_ptr().wrapping_add(RUNS_AHEAD * width), values.len());
            self.widen_row(row, values, widen);
        }
    }

    #[inline(always)]
    fn fill_from_columns(
        &mut self,
        at: usize,
        source: Right<'_>,
        depth: Range<usize>,
        columns: Range<usize>,
        widened: &mut [f32],
    ) {
        for (panel, first) in columns.clone().step_by(LANES).enumerate() {
            let lines = &mut self.lines[panel * self.stride + at..][..depth.len()];
            if let Elements::BF16(data) = source.elements {
                transpose_bf16(runs_from(data, source.width, first..columns.end, &depth), source.width, lines);
                continue;
            }
            let mut runs: [&[f32]; LANES] = [&[]; LANES];
            for ((run, values), buffer) in (first..).zip(&mut runs).zip(widened.chunks_exact_mut(depth.len())) {
                *values = source.widen(run.min(columns.end - 1), &depth, buffer);
            }
            transpose_runs(runs, lines, |line: &Line| *line);
        }
    }
}

/// Where in a word the earlier and the later of two neighbours in memory lie.
pub(super) const SHIFTS: [u32; 2] = if cfg!(target_endian = "big") { [16, 0] } else { [0, 16] };

/// A `part` of each of the first sixteen `runs`. The last one stands in for those that are missing.
#[inline(always)]
pub(super) fn runs_from<'a, T>(
    data: &'a [T],
    width: usize,
    runs: Range<usize>,
    part: &Range<usize>,
) -> [&'a [T]; LANES] {
    let mut parts: [&[T]; LANES] = [&[]; LANES];
    for (run, values) in (runs.start..).zip(&mut parts) {
        *values = &data[run.min(runs.end - 1) * width..][part.clone()];
    }
    parts
}

/// Widens sixteen runs down `lines`, and fetches the next sixteen. Neighbours share a word, which halves the shuffles.
#[inline(always)]
fn transpose_bf16(runs: [&[bf16]; LANES], width: usize, lines: &mut [Aligned]) {
    let (isa, (squares, rest)) = (*ISA, lines.as_chunks_mut::<{ 2 * LANES }>());
    for (index, square) in squares.iter_mut().enumerate() {
        transpose(
            isa,
            #[inline(always)]
            |run| {
                let values: &[bf16; 2 * LANES] = &runs[run].as_chunks().0[index];
                prefetch_line::<_, true>(values.as_ptr().wrapping_add(LANES * width));
                bytemuck::cast(*values)
            },
            #[inline(always)]
            |at, words| {
                for (line, shift) in square[2 * at..][..2].iter_mut().zip(SHIFTS) {
                    line.0 = std::array::from_fn(|lane| f32::from_bits(words[lane].to_bits() >> shift << 16));
                }
            },
        );
    }
    for (row, line) in (squares.len() * 2 * LANES..).zip(rest) {
        line.0 = runs.map(|run| widen_bf16(run[row]));
    }
}

/// Writes sixteen runs down `lines`, a word of each to a line. `words` reads a line's worth of elements.
#[inline(always)]
pub(super) fn transpose_runs<T: Copy + Default, const N: usize>(
    runs: [&[T]; LANES],
    lines: &mut [Aligned],
    words: impl Fn(&[T; N]) -> Line,
) {
    let (isa, len) = (*ISA, runs[0].len());
    let (whole, rest) = lines.split_at_mut(len / N * LANES);
    for (index, square) in whole.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
        transpose(
            isa,
            #[inline(always)]
            |run| words(&runs[run].as_chunks().0[index]),
            #[inline(always)]
            |at, line| square[at].0 = line,
        );
    }
    for (lane, run) in runs.iter().enumerate().filter(|_| len % N > 0) {
        let mut last = [T::default(); N];
        last[..len % N].copy_from_slice(&run[len - len % N..]);
        rest.iter_mut().zip(words(&last)).for_each(|(line, word)| line.0[lane] = word);
    }
}
