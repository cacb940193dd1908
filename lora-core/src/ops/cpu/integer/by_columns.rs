//! The integer product with a strip of columns in each task, which rounds them just before their use.

use std::cell::RefCell;
use std::ops::Range;

use super::group::{GROUP_COLUMNS, Group, Source, with_packed};
use super::levels::TILE_ROWS;
use super::pairs::GROUP_PANELS;
use super::pass::Rows;
use super::rows::RoundedRows;
use crate::ops::cpu::block::Block;
use crate::ops::cpu::matrix::Left;
use crate::ops::cpu::pack::Packed;
use crate::ops::cpu::parts::{in_parts, split, strips, upcoming};
#[cfg(target_arch = "x86_64")]
use crate::ops::cpu::simd::Isa;
use crate::ops::cpu::simd::{Address, ISA, LANES};
use crate::ops::cpu::tile::Start;
use crate::ops::cpu::{Vector, with_vectors};

/// At most so many rows are rounded at a time, which keeps them in the last-level cache.
const BLOCK_ROWS: usize = 2048;

pub(super) fn multiply(threads: usize, out: &mut Block<'_>, start: Start<'_>, left: &Left<'_>, source: Source<'_>) {
    let (mut rest, strips, depth) = (out.reborrow(), strips(source.right.columns(), threads), 0..left.depth);
    for block in split(left.rows, left.rows.div_ceil(BLOCK_ROWS), TILE_ROWS) {
        let left = left.part(&block, &depth);
        RoundedRows::with(threads, &left, |rounded| {
            let unfit_rows = Vec::from_iter(rounded.unfit_rows().take_while(|&row| row < left.rows));
            in_parts(threads, &mut rest.take_rows(block.len()), start, &strips, |out, start, rows, columns| {
                let tiles = rows.start / TILE_ROWS..rows.end.div_ceil(TILE_ROWS);
                let shallow = source.shallow_rows(&(block.start + rows.start..block.start + rows.end));
                let strip = Strip {
                    unfit_rows: unfit_rows
                        .iter()
                        .filter(|row| rows.contains(row))
                        .map(|row| row - rows.start)
                        .collect(),
                    left: left.part(rows, &depth),
                    rows: Rows { rounded, tiles, shallow },
                    source,
                };
                strip.multiply(out, start, columns, upcoming(&strips, columns, threads));
            });
        });
    }
}

/// The operands of one thread's rectangle of the output.
struct Strip<'a> {
    left: Left<'a>,
    rows: Rows<'a>,
    unfit_rows: Vec<usize>,
    source: Source<'a>,
}

/// Some columns that are packed at once.
struct Work<'a, 'o> {
    out: &'a mut Block<'o>,
    start: Start<'a>,
    packed: &'a Packed,
    group: &'a mut Group,
    /// The lines of the columns that come next. They are fetched meanwhile, so that packing them need not wait.
    ahead: &'a [Address],
}

impl Strip<'_> {
    fn multiply(&self, out: &mut Block<'_>, start: Start<'_>, columns: &Range<usize>, then: Option<&Range<usize>>) {
        thread_local!(static SCRATCH: RefCell<(Group, Vec<Address>)> = RefCell::default());
        let Source { right, depth, .. } = self.source;
        // Columns that lie side by side in memory are read a few cache lines at a time.
        let width = if right.transposed && !ISA.is_widest() { 2 * LANES } else { GROUP_COLUMNS };
        let head = |columns: Range<usize>| columns.start..columns.end.min(columns.start + width);
        for own in columns.clone().step_by(width).map(|first| head(first..columns.end)) {
            let next = head(if own.end < columns.end { own.end..columns.end } else { then.cloned().unwrap_or(0..0) });
            let start = start.columns(&(own.start - columns.start..own.end - columns.start));
            let out = &mut out.take_columns(own.len());
            with_packed(|packed| {
                SCRATCH.with_borrow_mut(|(group, ahead)| {
                    self.source.pack(&own, packed, group);
                    right.list_lines(depth, &next, ahead);
                    let work = Work { out, start, packed, group, ahead };
                    with_vectors!(|zeros| self.run_in_best_shape(zeros, work));
                    self.source.add_unfit(out, (&self.left, &self.unfit_rows), (&own, group.is_unfit), packed);
                });
            });
        }
    }

    /// With sixteen registers, one panel at a time stays in the first-level cache. The wider kernel reads its panels
    /// as fast from the second, and so has each tile of rows meet all of them.
    #[inline(always)]
    fn run_in_best_shape<V: Vector>(&self, zeros: V, work: Work<'_, '_>) {
        match V::ISA {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 if work.out.columns() == GROUP_COLUMNS => {
                self.run::<V, 2, GROUP_PANELS>(zeros, work, GROUP_PANELS)
            }
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => self.run::<V, 2, 2>(zeros, work, GROUP_PANELS),
            _ => self.run::<V, 1, 1>(zeros, work, 1),
        }
    }

    /// The rows pass by so many panels `at_once`.
    #[inline(always)]
    fn run<V: Vector, const TILES: usize, const PANELS: usize>(&self, zeros: V, work: Work<'_, '_>, at_once: usize) {
        let Work { out, start, packed, group: Group { panels, is_unfit, shallow }, ahead } = work;
        let columns = out.columns();
        let mut ahead = self.rows.spread::<TILES, PANELS>(ahead, columns);
        for first in (0..columns).step_by(at_once * LANES) {
            let panels = &mut panels[..at_once.min((columns - first).div_ceil(LANES))];
            for (column, panel) in (first..).step_by(LANES).zip(&mut *panels) {
                is_unfit[column / LANES] = !self.source.round(zeros, packed, column..columns, panel);
            }
            self.rows.pass_by::<V, TILES, PANELS>(zeros, out, (start, shallow), (first, panels), &mut ahead);
        }
    }
}
