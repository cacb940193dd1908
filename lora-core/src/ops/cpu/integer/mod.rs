//! The matrix product in 16-bit integers.
//!
//! Both operands are rounded a block of the depth at a time, as they are needed, so no weight is kept in another form.
//! The integer sums are exact, and the scales depend on the shapes alone, so threads never change a result.

mod kernel;
mod pairs;
mod round;

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m256, __m512};
use std::cell::{Cell, RefCell};
use std::ops::Range;

use self::kernel::{KERNEL, Kernel, RowQuad, TILE_ROWS};
use self::pairs::Pairs;
use self::round::{RoundedPanel, RowScales, round_rows};
use super::block::Block;
use super::matrix::{Left, Right, Term};
use super::pack::{Aligned, Packed};
use super::parts::{in_parts, split, strips, upcoming};
use super::pool;
use super::simd::{LANES, Lanes, Line, prefetch, vectorized};
use super::tile::{self, Start, sweep};

/// A rounded panel is at most this deep, and stays in the first-level cache while all rows pass by it.
pub(super) const BLOCK_DEPTH: usize = 1024;
/// Rows are rounded this many at a time, which keeps them in the last-level cache.
const BLOCK_ROWS: usize = 2048;
const TILES_IN_A_TASK: usize = 4;
/// At most this many panels are packed at once.
const GROUP_PANELS: usize = 4;

/// Whether integer products are faster than f32 ones on this processor.
pub(in crate::ops) fn beats_floats() -> bool {
    KERNEL.beats_floats()
}

/// Sets `out` to `start`, plus one block of a term's depth in integers, plus the whole of a `shallow` term in f32.
pub(super) fn multiply(
    threads: usize,
    out: &mut Block<'_>,
    start: Start<'_>,
    ((left, right), depth): (&Term<'_>, &Range<usize>),
    shallow: Option<&Term<'_>>,
) {
    thread_local!(static ROUNDED: Cell<RoundedRows> = Cell::default());
    let (mut rounded, mut rest, strips) = (ROUNDED.take(), out.reborrow(), strips(right.columns(), threads));
    for block in split(left.rows, left.rows.div_ceil(BLOCK_ROWS), TILE_ROWS) {
        let left = left.part(&block, depth);
        rounded.round(threads, &left);
        in_parts(threads, &mut rest.take_rows(block.len()), start, &strips, |out, start, rows, columns| {
            let (tiles, all) = (rows.start / TILE_ROWS..rows.end.div_ceil(TILE_ROWS), block.start + rows.start);
            let quads_each = depth.len().div_ceil(4);
            let is_unfit = rounded.scales[tiles.clone()].iter().flat_map(|tile| tile.is_unfit);
            let strip = Strip {
                unfit_rows: is_unfit.enumerate().filter_map(|(row, is_unfit)| is_unfit.then_some(row)).collect(),
                left: left.part(rows, &(0..depth.len())),
                quads: &rounded.quads[tiles.start * quads_each..tiles.end * quads_each],
                scales: &rounded.scales[tiles],
                right,
                depth,
                shallow: shallow.map(|(left, right)| (left.part(&(all..all + rows.len()), &(0..left.depth)), *right)),
            };
            strip.multiply(out, start, columns, upcoming(&strips, columns, threads));
        });
    }
    ROUNDED.set(rounded);
}

#[derive(Default)]
struct RoundedRows {
    quads: Vec<RowQuad>,
    scales: Vec<RowScales>,
}

impl RoundedRows {
    fn round(&mut self, threads: usize, left: &Left<'_>) {
        assert_eq!(left.depth_stride, 1);
        let (tiles, quads_each) = (left.rows.div_ceil(TILE_ROWS), left.depth.div_ceil(4));
        self.quads.resize(self.quads.len().max(tiles * quads_each), RowQuad::default());
        self.scales.resize(tiles, RowScales::default());
        let tasks = self.scales.chunks_mut(TILES_IN_A_TASK).zip(self.quads.chunks_mut(TILES_IN_A_TASK * quads_each));
        pool::for_each_on(threads, tasks.enumerate(), |(task, (scales, quads))| {
            let (firsts, mut levels) = ((task * TILES_IN_A_TASK * TILE_ROWS..).step_by(TILE_ROWS), Vec::new());
            vectorized(
                #[inline(always)]
                || {
                    for ((scales, quads), first) in scales.iter_mut().zip(quads.chunks_mut(quads_each)).zip(firsts) {
                        let rows = left.part(&(first..left.rows.min(first + TILE_ROWS)), &(0..left.depth));
                        *scales = round_rows(&rows, quads, &mut levels);
                    }
                },
            );
        });
    }
}

/// The operands of one thread's rectangle of the output.
struct Strip<'a> {
    left: Left<'a>,
    quads: &'a [RowQuad],
    scales: &'a [RowScales],
    unfit_rows: Vec<usize>,
    right: &'a Right<'a>,
    depth: &'a Range<usize>,
    shallow: Option<Term<'a>>,
}

#[derive(Default)]
struct Scratch {
    /// Some columns of the right operand, in f32 or as [`Pairs`].
    packed: Packed,
    /// The same columns of the shallow term.
    shallow: Packed,
    panels: [RoundedPanel; 2],
}

/// Some columns that are packed at once.
struct Group<'a> {
    out: Block<'a>,
    start: Start<'a>,
    scratch: &'a mut Scratch,
    own: Range<usize>,
    /// The columns that come next. They are fetched meanwhile, so that packing them need not wait for memory.
    next: Range<usize>,
}

impl Strip<'_> {
    fn multiply(&self, out: &mut Block<'_>, start: Start<'_>, columns: &Range<usize>, then: Option<&Range<usize>>) {
        thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());
        // Columns that lie side by side in memory are read a few cache lines at a time.
        let width = if self.right.transposed { 2 * LANES } else { GROUP_PANELS * LANES };
        let head = |columns: Range<usize>| columns.start..columns.end.min(columns.start + width);
        SCRATCH.with_borrow_mut(|scratch| {
            for own in columns.clone().step_by(width).map(|first| head(first..columns.end)) {
                if let Some(pairs) = Pairs::of(self.right) {
                    scratch.packed.reshape(self.depth.len().div_ceil(2), own.len());
                    pairs.pack(&mut scratch.packed, self.depth, &own);
                } else {
                    scratch.packed.set(self.right, self.depth, &own);
                }
                if let Some((left, right)) = &self.shallow {
                    scratch.shallow.set(right, &(0..left.depth), &own);
                }
                let next =
                    head(if own.end < columns.end { own.end..columns.end } else { then.cloned().unwrap_or(0..0) });
                let start = start.columns(&(own.start - columns.start..own.end - columns.start));
                let group = Group { out: out.take_columns(own.len()), start, scratch, own, next };
                // SAFETY: `KERNEL` names only instructions that the processor has.
                unsafe {
                    match *KERNEL {
                        Kernel::Portable => self.run::<Line, 2>(Kernel::Portable, group),
                        #[cfg(target_arch = "x86_64")]
                        Kernel::Winograd => self.run_winograd(group),
                        #[cfg(target_arch = "x86_64")]
                        Kernel::Vnni256 => self.run_vnni256(group),
                        #[cfg(target_arch = "x86_64")]
                        Kernel::Vnni512 => self.run_vnni512(group),
                    }
                }
            }
        });
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma")]
    fn run_winograd(&self, group: Group<'_>) {
        // SAFETY: this function has the instructions.
        unsafe { self.run::<[__m256; 2], 1>(Kernel::Winograd, group) }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma,avxvnni")]
    fn run_vnni256(&self, group: Group<'_>) {
        // SAFETY: this function has the instructions.
        unsafe { self.run::<[__m256; 2], 1>(Kernel::Vnni256, group) }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx512vnni")]
    fn run_vnni512(&self, group: Group<'_>) {
        // SAFETY: this function has the instructions.
        unsafe { self.run::<[__m512; 1], 2>(Kernel::Vnni512, group) }
    }

    /// Needs the instructions of `V` and of `kernel`.
    #[inline(always)]
    unsafe fn run<V: Lanes, const PANELS: usize>(&self, kernel: Kernel, group: Group<'_>) {
        let Group { mut out, start, scratch: Scratch { packed, shallow, panels }, own, next } = group;
        let (columns, depth, is_paired) = (out.columns(), self.depth.len(), Pairs::of(self.right).is_some());
        let (mut runs, part) = if self.right.transposed { (next, self.depth) } else { (self.depth.clone(), &next) };
        let runs_each = runs.len().div_ceil(self.scales.len() * columns.div_ceil(PANELS * LANES));

        let mut is_unfit = [false; GROUP_PANELS];
        for first in (0..columns).step_by(PANELS * LANES) {
            let count = PANELS.min((columns - first).div_ceil(LANES));
            for (p, panel) in panels[..count].iter_mut().enumerate() {
                let column = first + p * LANES;
                let (lines, size) = (packed.from(0, column).lines, [depth, columns - column]);
                if is_paired { panel.round(lines, size, pairs::widen) } else { panel.round(lines, size, plain_rows) }
            }
            // A last group that is not full repeats a panel.
            let used: [&RoundedPanel; PANELS] = std::array::from_fn(|p| &panels[p.min(count - 1)]);
            let (levels, terms) = (used.map(|panel| &panel.quads[..]), used.map(|panel| panel.terms));
            for (tile, (quads, scales)) in self.quads.chunks_exact(depth.div_ceil(4)).zip(self.scales).enumerate() {
                let row = tile * TILE_ROWS;
                for run in runs.by_ref().take(runs_each) {
                    self.right.prefetch::<true>(run, part);
                }
                for row in row..row + TILE_ROWS {
                    prefetch(out.as_mut_ptr().wrapping_add(row * out.stride() + first), PANELS * LANES);
                }
                // SAFETY: the caller has the instructions.
                let sums = unsafe { kernel.sums((quads, &scales.terms), (levels, &terms)) };
                for p in 0..count {
                    let mut values = [V::load([0.0; LANES]); TILE_ROWS];
                    for (r, value) in values.iter_mut().enumerate() {
                        let mut line = [0.0; LANES];
                        for (lane, value) in line.iter_mut().enumerate() {
                            *value = sums[p][r][lane] as f32 * used[p].scales[lane] * scales.scales[r];
                        }
                        *value = V::load(line);
                    }
                    let column = first + p * LANES;
                    // SAFETY: the caller has the instructions.
                    unsafe {
                        if let Some((left, _)) = &self.shallow {
                            add_shallow(&mut values, left, row, &shallow.from(0, column).lines[..left.depth]);
                        }
                        store(&mut out, start, [row, column], &values);
                    }
                }
            }
            for (p, panel) in panels[..count].iter().enumerate() {
                is_unfit[first / LANES + p] = panel.is_unfit;
            }
        }
        if !self.unfit_rows.is_empty() || is_unfit.contains(&true) {
            if is_paired {
                packed.set(self.right, self.depth, &own);
            }
            self.add_unfit(&mut out, packed, is_unfit);
        }
    }

    /// Adds, in f32, what the integers have left out of a group: some of its panels, and some rows of the others.
    #[inline(never)]
    fn add_unfit(&self, out: &mut Block<'_>, packed: &Packed, is_panel_unfit: [bool; GROUP_PANELS]) {
        let (Left { rows, depth, .. }, columns) = (self.left, out.columns());
        for (column, _) in (0..columns).step_by(LANES).zip(is_panel_unfit).filter(|&(_, is_unfit)| is_unfit) {
            let mut out = out.part(&(0..rows), &(column..column + LANES));
            sweep(&mut out, Start::Output, &[self.left], packed.from(0, column));
        }
        // A row by itself would wait for each of its multiply-adds, so they are gathered into tiles.
        let mut gathered = Vec::with_capacity(tile::TILE_ROWS * depth);
        let mut sums = [[0.0; GROUP_PANELS * LANES]; tile::TILE_ROWS];
        for rows in self.unfit_rows.chunks(tile::TILE_ROWS) {
            gathered.clear();
            for row in rows {
                gathered.extend_from_slice(&self.left.data[row * self.left.row_stride..][..depth]);
            }
            let mut tile = Block::new(sums.as_flattened_mut(), rows.len(), columns, GROUP_PANELS * LANES);
            sweep(&mut tile, Start::Zero, &[Left::new(&gathered, depth)], packed.from(0, 0));
            for (&row, sums) in rows.iter().zip(&sums) {
                let panels = out.row(row).chunks_mut(LANES).zip(sums.chunks(LANES)).zip(is_panel_unfit);
                for ((out, sums), _) in panels.filter(|&(_, is_unfit)| !is_unfit) {
                    out.iter_mut().zip(sums).for_each(|(out, sum)| *out += sum);
                }
            }
        }
    }
}

#[inline(always)]
fn plain_rows([a, b, c, d]: &[Aligned; 4]) -> [Line; 4] {
    [a.0, b.0, c.0, d.0]
}

/// Adds the product of `left`'s rows from `first` on with `lines`. Needs the instructions of `V`.
#[inline(always)]
unsafe fn add_shallow<V: Lanes>(values: &mut [V; TILE_ROWS], left: &Left<'_>, first: usize, lines: &[Aligned]) {
    let mut rows = [&left.data[..0]; TILE_ROWS];
    for (r, row) in rows.iter_mut().enumerate() {
        *row = &left.data[(first + r).min(left.rows - 1) * left.row_stride..][..lines.len()];
    }
    for (at, line) in lines.iter().enumerate() {
        for (value, row) in values.iter_mut().zip(rows) {
            // SAFETY: the caller has the instructions, and each row is as long as `lines`.
            *value = unsafe { value.add_product(V::splat(*row.get_unchecked(at)), V::load(line.0)) };
        }
    }
}

/// Writes `start + values` to as much of a tile as lies inside `out`. Needs the instructions of `V`.
#[inline(always)]
unsafe fn store<V: Lanes>(out: &mut Block<'_>, start: Start<'_>, [row, column]: [usize; 2], values: &[V; TILE_ROWS]) {
    if row + TILE_ROWS > out.rows() || column + LANES > out.columns() {
        return store_edge(out, start, [row, column], values.map(V::store));
    }
    for (r, value) in values.iter().enumerate() {
        // SAFETY: the line lies inside the output, which holds values if the product starts from it.
        unsafe {
            let line = out.as_mut_ptr().add((row + r) * out.stride() + column).cast::<Line>();
            let addend = match start {
                Start::Zero => [0.0; LANES],
                Start::Bias(bias) => *bias[column..column + LANES].as_ptr().cast::<Line>(),
                Start::Output => *line,
            };
            line.write(value.add_product(V::splat(1.0), V::load(addend)).store());
        }
    }
}

#[inline(never)]
fn store_edge(out: &mut Block<'_>, start: Start<'_>, [row, column]: [usize; 2], lines: [Line; TILE_ROWS]) {
    for (row, line) in (row..out.rows()).zip(lines) {
        for (column, value) in (column..out.columns()).zip(line) {
            let addend = start.at(out, row, column);
            out.write(row, column, value + addend);
        }
    }
}
