//! Packs bf16 weights without widening them. Two steps of the depth share a word, as their levels will, which halves
//! the memory that rounding goes through.

use std::ops::Range;

use half::bf16;

use crate::ops::cpu::Vector;
use crate::ops::cpu::matrix::{Elements, Right};
use crate::ops::cpu::pack::{Aligned, Packed, SHIFTS, runs_from, transpose_runs};
use crate::ops::cpu::simd::{LANES, prefetch, prefetch_line, vectorized};

/// At most this many panels are packed at once.
pub(super) const GROUP_PANELS: usize = 4;
/// Rows that lie a power of two apart share one set of the first-level cache, so it holds only a few.
const ROWS_AHEAD: usize = 8;

/// A right operand that is stored in bf16.
#[derive(Clone, Copy)]
pub(super) struct Pairs<'a> {
    data: &'a [bf16],
    width: usize,
    transposed: bool,
}

impl<'a> Pairs<'a> {
    pub(super) fn of(right: &Right<'a>) -> Option<Self> {
        let Elements::BF16(data) = right.elements else { return None };
        Some(Self { data, width: right.width, transposed: right.transposed })
    }

    /// Writes a rectangle to the first lines of `packed`, a line for two rows. An odd last row is paired with zeros.
    pub(super) fn pack(self, packed: &mut Packed, depth: &Range<usize>, columns: &Range<usize>) {
        vectorized(
            #[inline(always)]
            || match self.transposed {
                true => self.pack_columns(packed, depth, columns),
                false => self.pack_rows(packed, depth, columns),
            },
        );
    }

    #[inline(always)]
    fn pack_rows(self, packed: &mut Packed, depth: &Range<usize>, columns: &Range<usize>) {
        let ((lines, stride), whole) = (packed.lines_mut(), columns.len() == GROUP_PANELS * LANES);
        let (data, pairs) =
            (&self.data[depth.start * self.width + columns.start..], if whole { depth.len() / 2 } else { 0 });
        let mut panels = lines.chunks_mut(stride);
        let [a, b, c, d] = [(); GROUP_PANELS].map(|()| panels.next().map_or(&mut [][..], |lines| &mut lines[..pairs]));
        for (at, ((a, b), (c, d))) in a.iter_mut().zip(b).zip(c.iter_mut().zip(d)).enumerate() {
            let row = |row: usize| {
                let values = &data[row * self.width..][..GROUP_PANELS * LANES];
                for offset in [0, 2 * LANES, GROUP_PANELS * LANES - 1] {
                    prefetch_line::<_, false>(values.as_ptr().wrapping_add(ROWS_AHEAD * self.width + offset));
                }
                values.as_chunks().0
            };
            let (earlier, later) = (row(2 * at), row(2 * at + 1));
            for (panel, line) in [a, b, c, d].into_iter().enumerate() {
                join(line, &earlier[panel], &later[panel]);
            }
        }
        for at in pairs..depth.len().div_ceil(2) {
            let row = |row: usize| if row < depth.len() { &data[row * self.width..][..columns.len()] } else { &[] };
            let (mut earlier, mut later) = (row(2 * at), row(2 * at + 1));
            prefetch(earlier.as_ptr().wrapping_add(ROWS_AHEAD * self.width), columns.len());
            prefetch(earlier.as_ptr().wrapping_add((ROWS_AHEAD + 1) * self.width), columns.len());
            for panel in 0..columns.len().div_ceil(LANES) {
                join(&mut lines[panel * stride + at], &take_line(&mut earlier), &take_line(&mut later));
            }
        }
    }

    #[inline(always)]
    fn pack_columns(self, packed: &mut Packed, depth: &Range<usize>, columns: &Range<usize>) {
        let (lines, stride) = packed.lines_mut();
        for (panel, first) in columns.clone().step_by(LANES).enumerate() {
            let runs = runs_from(self.data, self.width, first..columns.end, depth);
            let lines = &mut lines[panel * stride..][..depth.len().div_ceil(2)];
            transpose_runs(runs, lines, |values: &[bf16; 2 * LANES]| bytemuck::cast(*values));
        }
    }
}

#[inline(always)]
fn join(line: &mut Aligned, earlier: &[bf16; LANES], later: &[bf16; LANES]) {
    let (earlier, later) = (*earlier, *later);
    line.0 = std::array::from_fn(|lane| {
        let (earlier, later) = (u32::from(earlier[lane].to_bits()), u32::from(later[lane].to_bits()));
        f32::from_bits(earlier << SHIFTS[0] | later << SHIFTS[1])
    });
}

/// The four rows that two lines of pairs hold.
#[inline(always)]
pub(super) fn widen<V: Vector>(zeros: V, [first, second]: &[Aligned; 2]) -> [V; 4] {
    let (first, second) = (zeros.load(&first.0), zeros.load(&second.0));
    let high = !0xffff;
    let [a, b, c, d] = [first.shift_bits(16), first.and_bits(high), second.shift_bits(16), second.and_bits(high)];
    if SHIFTS[0] == 0 { [a, b, c, d] } else { [b, a, d, c] }
}

/// Cuts off a line's worth, with zeros for what is missing.
#[inline(always)]
fn take_line(values: &mut &[bf16]) -> [bf16; LANES] {
    let (first, rest) = values.split_at(values.len().min(LANES));
    *values = rest;
    first.try_into().unwrap_or_else(|_| std::array::from_fn(|lane| first.get(lane).copied().unwrap_or(bf16::ZERO)))
}
