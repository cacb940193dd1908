//! The integer product with a run of rows in each task, for more rows than the second-level cache holds.
//!
//! The right operand is rounded first, and once for all of them. That suits only the widest kernel.

use std::cell::Cell;
use std::ops::{Range, RangeInclusive};
use std::sync::Mutex;

use super::group::{GROUP_COLUMNS, Group, Source, with_packed};
use super::levels::TILE_ROWS;
use super::pairs::GROUP_PANELS;
use super::panel::{BLOCK_DEPTH, RoundedPanel};
use super::pass::Rows;
use super::patch::PATCH_ROWS;
use super::rows::RoundedRows;
use crate::ops::cpu::block::Block;
use crate::ops::cpu::matrix::Left;
use crate::ops::cpu::parts::split;
use crate::ops::cpu::simd::{Address, LANES};
use crate::ops::cpu::tile::Start;
use crate::ops::cpu::{Vector, pool, with_vectors};
use crate::ops::mutex::lock;

/// At most so many groups are rounded at a time, which keeps them in the last-level cache.
const MOST_GROUPS: usize = if cfg!(test) { 2 } else { 32 };
/// A shorter run spends its time reading the panels, and a longer one crowds them out of the second-level cache.
const RUN_ROWS: RangeInclusive<usize> = 32..=128;

/// A rounded group, with the cache lines that it lies in.
struct Listed {
    group: Group,
    lines: Vec<Address>,
}

impl Listed {
    /// It has all its room at once. Growing later would scatter it among the activations' buffers.
    fn new() -> Self {
        let panels = std::array::from_fn(|_| RoundedPanel::with_room(BLOCK_DEPTH));
        Self { group: Group { panels, ..Group::default() }, lines: Vec::with_capacity(GROUP_PANELS * BLOCK_DEPTH / 2) }
    }
}

pub(super) fn multiply(threads: usize, out: &mut Block<'_>, start: Start<'_>, left: &Left<'_>, source: Source<'_>) {
    thread_local!(static GROUPS: Cell<Vec<Listed>> = Cell::default());
    let (mut kept, mut rest, width) = (GROUPS.take(), out.reborrow(), source.right.columns());
    for part in split(width, width.div_ceil(MOST_GROUPS * GROUP_COLUMNS), GROUP_COLUMNS) {
        let (mut out, count) = (rest.take_columns(part.len()), part.len().div_ceil(GROUP_COLUMNS));
        let columns = part.clone().step_by(GROUP_COLUMNS).map(|first| first..part.end.min(first + GROUP_COLUMNS));
        kept.resize_with(kept.len().max(count), Listed::new);
        pool::for_each_on(threads, columns.clone().zip(&mut kept), |(own, group)| round(source, &own, group));

        let (groups, unfit_rows, mut below) = (&kept[..count], Mutex::new(Vec::new()), out.reborrow());
        let tasks = runs(left.rows, threads).map(|run| (below.take_rows(run.len()), run));
        pool::for_each_on(threads, tasks, |(out, run)| {
            RoundedRows::with(1, &left.part(&run, &(0..left.depth)), |rounded| {
                lock(&unfit_rows).extend(rounded.unfit_rows().map(|row| run.start + row).filter(|row| *row < run.end));
                let rows =
                    Rows { rounded, tiles: 0..run.len().div_ceil(TILE_ROWS), shallow: source.shallow_rows(&run) };
                write(&rows, out, start.columns(&part), groups);
            });
        });

        let unfit_rows = std::mem::take(&mut *lock(&unfit_rows));
        if !unfit_rows.is_empty() || groups.iter().any(|it| it.group.is_unfit.contains(&true)) {
            let tasks = columns.zip(groups).map(|(own, it)| (out.take_columns(own.len()), own, it.group.is_unfit));
            pool::for_each_on(threads, tasks, |(mut out, own, is_unfit)| {
                with_packed(|packed| source.add_unfit(&mut out, (left, &unfit_rows), (&own, is_unfit), packed));
            });
        }
    }
    GROUPS.set(kept);
}

/// Runs that grow shorter, so that threads of unequal speed still finish together.
fn runs(rows: usize, threads: usize) -> impl Iterator<Item = Range<usize>> {
    let shares = 2 * threads - 1;
    let from = move |start: usize| {
        let len =
            (rows - start).div_ceil(shares).next_multiple_of(PATCH_ROWS).clamp(*RUN_ROWS.start(), *RUN_ROWS.end());
        (start < rows).then(|| start..rows.min(start + len))
    };
    std::iter::successors(from(0), move |last| from(last.end))
}

fn round(source: Source<'_>, own: &Range<usize>, Listed { group, lines }: &mut Listed) {
    with_packed(|packed| {
        source.pack(own, packed, group);
        with_vectors!(|zeros| {
            for (column, panel) in (0..own.len()).step_by(LANES).zip(&mut group.panels) {
                group.is_unfit[column / LANES] = !source.round(zeros, packed, column..own.len(), panel);
            }
        });
    });
    lines.clear();
    group.panels[..own.len().div_ceil(LANES)].iter().for_each(|panel| panel.list_lines(lines));
}

/// Has `rows` pass by each group, and meanwhile fetches the next.
fn write(rows: &Rows<'_>, mut out: Block<'_>, start: Start<'_>, groups: &[Listed]) {
    for (index, Listed { group, .. }) in groups.iter().enumerate() {
        let (mut out, ahead) = (out.take_columns(GROUP_COLUMNS), &groups[(index + 1) % groups.len()].lines);
        let start = start.columns(&(index * GROUP_COLUMNS..index * GROUP_COLUMNS + out.columns()));
        with_vectors!(|zeros| match out.columns() {
            GROUP_COLUMNS => write_group::<_, GROUP_PANELS>(zeros, rows, (&mut out, start), group, ahead),
            _ => write_group::<_, 2>(zeros, rows, (&mut out, start), group, ahead),
        });
    }
}

#[inline(always)]
fn write_group<V: Vector, const PANELS: usize>(
    zeros: V,
    rows: &Rows<'_>,
    (out, start): (&mut Block<'_>, Start<'_>),
    group: &Group,
    ahead: &[Address],
) {
    let (panels, mut ahead) =
        (&group.panels[..out.columns().div_ceil(LANES)], rows.spread::<2, PANELS>(ahead, out.columns()));
    rows.pass_by::<V, 2, PANELS>(zeros, out, (start, &group.shallow), (0, panels), &mut ahead);
}
