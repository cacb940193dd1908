//! The right operand in the layout that the innermost loop reads: panels of sixteen columns, a line for each row.

use std::ops::Range;

use super::matrix::Right;
use super::simd::{self, ISA, LANES, Line, vectorized};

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
    depth: usize,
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
        self.depth = depth;
        let len = depth * columns.div_ceil(LANES);
        if self.lines.len() < len {
            self.lines.resize(len, Aligned::default());
        }
    }

    /// The matrix from `row` and `column` on. `column` is a multiple of [`LANES`].
    pub(in crate::ops) fn from(&self, row: usize, column: usize) -> Panels<'_> {
        debug_assert!(column.is_multiple_of(LANES));
        Panels { lines: &self.lines[column / LANES * self.depth + row..], stride: self.depth }
    }

    #[inline(always)]
    pub(in crate::ops) fn set_row(&mut self, row: usize, values: &[f32]) {
        let (whole, rest) = values.as_chunks::<LANES>();
        for (panel, line) in whole.iter().enumerate() {
            self.lines[panel * self.depth + row].0 = *line;
        }
        if !rest.is_empty() {
            let line = &mut self.lines[whole.len() * self.depth + row].0;
            *line = [0.0; LANES];
            line[..rest.len()].copy_from_slice(rest);
        }
    }

    #[inline(always)]
    pub(in crate::ops) fn set_column(&mut self, column: usize, values: &[f32]) {
        for (line, value) in self.lines[column / LANES * self.depth..][..values.len()].iter_mut().zip(values) {
            line.0[column % LANES] = *value;
        }
    }

    /// Widens a rectangle of `source` into the rows from `at` on.
    pub(super) fn fill(&mut self, at: usize, source: &Right<'_>, depth: &Range<usize>, columns: &Range<usize>) {
        let mut widened = std::mem::take(&mut self.widened);
        widened.resize(widened.len().max(8 * depth.len()).max(columns.len()), 0.0);
        vectorized(
            #[inline(always)]
            || match source.transposed {
                true => self.fill_from_columns(at, source, depth, columns, &mut widened),
                false => self.fill_from_rows(at, source, depth, columns, &mut widened),
            },
        );
        self.widened = widened;
    }

    #[inline(always)]
    fn fill_from_rows(
        &mut self,
        at: usize,
        source: &Right<'_>,
        depth: &Range<usize>,
        columns: &Range<usize>,
        widened: &mut [f32],
    ) {
        // The parts are too short and too far apart for the processor to see them coming.
        const AHEAD: usize = 8;
        for (row, run) in (at..).zip(depth.clone()) {
            source.prefetch(run + AHEAD, columns);
            self.set_row(row, source.widen(run, columns, widened));
        }
    }

    #[inline(always)]
    fn fill_from_columns(
        &mut self,
        at: usize,
        source: &Right<'_>,
        depth: &Range<usize>,
        columns: &Range<usize>,
        widened: &mut [f32],
    ) {
        let isa = *ISA;
        for (group, first) in columns.clone().step_by(8).enumerate() {
            let mut runs: [&[f32]; 8] = [&[]; 8];
            for (index, buffer) in widened.chunks_exact_mut(depth.len()).take(8).enumerate() {
                source.prefetch(first + index + 8, depth);
                runs[index] = source.widen((first + index).min(columns.end - 1), depth, buffer);
            }
            let lane = group % 2 * 8;
            let lines = &mut self.lines[group / 2 * self.depth + at..][..depth.len()];
            let (squares, rest) = lines.as_chunks_mut::<8>();
            let eights = runs.map(|run| &run.as_chunks::<8>().0[..squares.len()]);
            for (index, square) in squares.iter_mut().enumerate() {
                let mut rows = [&eights[0][index]; 8];
                for row in 1..8 {
                    rows[row] = &eights[row][index];
                }
                for (line, values) in square.iter_mut().zip(&simd::transpose(isa, rows)) {
                    line.0[lane..lane + 8].copy_from_slice(values);
                }
            }
            for (row, line) in (depth.len() - rest.len()..).zip(rest) {
                line.0[lane..lane + 8].copy_from_slice(&runs.map(|run| run[row]));
            }
        }
    }
}
