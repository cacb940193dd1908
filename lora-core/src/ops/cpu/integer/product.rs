//! The threaded matrix product in integers.
//!
//! Both operands are rounded a block of the depth at a time, as they are needed, so no weight is kept in another form.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use super::kernel::KERNEL;
use super::levels::{Sums, TILE_ROWS};
use super::pairs::{self, GROUP_PANELS, Pairs};
use super::panel::RoundedPanel;
use super::round::Rounding;
use super::rows::RoundedRows;
use crate::ops::cpu::block::Block;
use crate::ops::cpu::matrix::{Left, Right, Term};
use crate::ops::cpu::pack::{Aligned, Packed};
use crate::ops::cpu::parts::{in_parts, split, strips, upcoming};
#[cfg(target_arch = "x86_64")]
use crate::ops::cpu::simd::Isa;
use crate::ops::cpu::simd::{Address, ISA, LANES, Line, prefetch_line};
use crate::ops::cpu::tile::{self, Start, sweep};
use crate::ops::cpu::{Vector, with_vectors};

/// A rounded panel is at most this deep, and stays near the core while all rows pass by it.
pub(in crate::ops::cpu) const BLOCK_DEPTH: usize = 1024;
/// At most so many rows are rounded at a time, which keeps them in the last-level cache.
const BLOCK_ROWS: usize = 2048;
/// The widest kernel outruns that cache. It gains more from rows in the second-level one than packing again costs.
const WIDEST_BLOCK_ROWS: usize = 768;

/// Sets `out` to `start`, plus one block of a term's depth in integers, plus the whole of a `shallow` term in f32.
pub(in crate::ops::cpu) fn multiply(
    threads: usize,
    out: &mut Block<'_>,
    start: Start<'_>,
    ((left, right), depth): (&Term<'_>, &Range<usize>),
    shallow: Option<&Term<'_>>,
) {
    thread_local!(static ROUNDED: Cell<RoundedRows> = Cell::default());
    let (mut rounded, mut rest, strips) = (ROUNDED.take(), out.reborrow(), strips(right.columns(), threads));
    let most_rows = if ISA.is_widest() { WIDEST_BLOCK_ROWS } else { BLOCK_ROWS };
    for block in split(left.rows, left.rows.div_ceil(most_rows), TILE_ROWS) {
        let left = left.part(&block, depth);
        rounded.round_on(threads, &left);
        let unfit_rows = Vec::from_iter(rounded.unfit_rows().take_while(|&row| row < left.rows));
        in_parts(threads, &mut rest.take_rows(block.len()), start, &strips, |out, start, rows, columns| {
            let (tiles, all) = (rows.start / TILE_ROWS..rows.end.div_ceil(TILE_ROWS), block.start + rows.start);
            let strip = Strip {
                unfit_rows: unfit_rows.iter().filter(|row| rows.contains(row)).map(|row| row - rows.start).collect(),
                left: left.part(rows, &(0..depth.len())),
                rounded: &rounded,
                tiles,
                right,
                depth,
                shallow: shallow.map(|(left, right)| (left.part(&(all..all + rows.len()), &(0..left.depth)), *right)),
            };
            strip.multiply(out, start, columns, upcoming(&strips, columns, threads));
        });
    }
    ROUNDED.set(rounded);
}

/// The operands of one thread's rectangle of the output.
struct Strip<'a> {
    left: Left<'a>,
    rounded: &'a RoundedRows,
    tiles: Range<usize>,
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
    panels: [RoundedPanel; GROUP_PANELS],
    /// The lines of the columns that come next. They are fetched meanwhile, so that packing them need not wait.
    ahead: Vec<Address>,
}

/// Some columns that are packed at once.
struct Group<'a> {
    out: Block<'a>,
    start: Start<'a>,
    scratch: &'a mut Scratch,
    own: Range<usize>,
}

impl Strip<'_> {
    fn multiply(&self, out: &mut Block<'_>, start: Start<'_>, columns: &Range<usize>, then: Option<&Range<usize>>) {
        thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());
        // Columns that lie side by side in memory are read a few cache lines at a time.
        let width = if self.right.transposed && !ISA.is_widest() { 2 * LANES } else { GROUP_PANELS * LANES };
        let head = |columns: Range<usize>| columns.start..columns.end.min(columns.start + width);
        SCRATCH.with_borrow_mut(|scratch| {
            for own in columns.clone().step_by(width).map(|first| head(first..columns.end)) {
                self.pack(&mut scratch.packed, &own);
                if let Some((left, right)) = &self.shallow {
                    scratch.shallow.set(right, &(0..left.depth), &own);
                }
                let next =
                    head(if own.end < columns.end { own.end..columns.end } else { then.cloned().unwrap_or(0..0) });
                self.right.list_lines(self.depth, &next, &mut scratch.ahead);
                let start = start.columns(&(own.start - columns.start..own.end - columns.start));
                let group = Group { out: out.take_columns(own.len()), start, scratch, own };
                with_vectors!(|zeros| self.run_in_best_shape(zeros, group));
            }
        });
    }

    /// Packs whole quads, of which the last ends in zeros.
    fn pack(&self, packed: &mut Packed, columns: &Range<usize>) {
        let (pairs, depth) = (Pairs::of(self.right), self.depth.len());
        let rows_in_a_line = if pairs.is_some() { 2 } else { 1 };
        let padding = depth.div_ceil(rows_in_a_line)..depth.next_multiple_of(4) / rows_in_a_line;
        packed.reshape(padding.end, columns.len());
        match pairs {
            Some(pairs) => pairs.pack(packed, self.depth, columns),
            None => packed.fill(0, self.right, self.depth, columns),
        }
        padding.for_each(|line| packed.set_row(line, &[0.0; GROUP_PANELS * LANES][..columns.len()]));
    }

    /// With sixteen registers, one panel at a time stays in the first-level cache. The wider kernel reads its panels
    /// as fast from the second, and so has each tile of rows meet all of them.
    #[inline(always)]
    fn run_in_best_shape<V: Vector>(&self, zeros: V, group: Group<'_>) {
        match V::ISA {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 if group.own.len() == GROUP_PANELS * LANES => {
                self.run::<V, 2, GROUP_PANELS>(zeros, group, GROUP_PANELS)
            }
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => self.run::<V, 2, 2>(zeros, group, GROUP_PANELS),
            _ => self.run::<V, 1, 1>(zeros, group, 1),
        }
    }

    /// The rows pass by so many panels `at_once`. The kernel takes as many panels as tiles, and `PANELS` is once or
    /// twice that.
    #[inline(always)]
    fn run<V: Vector, const TILES: usize, const PANELS: usize>(&self, zeros: V, group: Group<'_>, at_once: usize) {
        let Group { mut out, start, scratch: Scratch { packed, shallow, panels, ahead }, own } = group;
        let (columns, depth, is_paired) = (out.columns(), self.depth.len(), Pairs::of(self.right).is_some());
        let calls = self.tiles.len().div_ceil(TILES) * columns.div_ceil(PANELS * LANES);
        let mut ahead = ahead.chunks(ahead.len().div_ceil(calls).max(1));

        let mut is_unfit = [false; GROUP_PANELS];
        for first in (0..columns).step_by(at_once * LANES) {
            let panels = &mut panels[..at_once.min((columns - first).div_ceil(LANES))];
            for (column, panel) in (first..).step_by(LANES).zip(&mut *panels) {
                let (lines, size) = (packed.from(0, column).lines, [depth, columns - column]);
                is_unfit[column / LANES] = !round_panel(zeros, panel, (lines, is_paired), size);
            }
            for tile in (0..self.tiles.len()).step_by(TILES) {
                for (first, used) in (first..).step_by(PANELS * LANES).zip(panels.chunks(PANELS)) {
                    // A last pass that is not full repeats a panel.
                    let panels: [&RoundedPanel; PANELS] = std::array::from_fn(|p| &used[p.min(used.len() - 1)]);
                    let pass = Pass { strip: self, start, shallow, first, panels, count: used.len() };
                    pass.write::<V, TILES>(zeros, &mut out, tile, ahead.next().unwrap_or_default());
                }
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

/// Rounds packed `lines`, and returns whether they are fit.
#[inline(always)]
fn round_panel(
    zeros: impl Vector,
    panel: &mut RoundedPanel,
    (lines, is_paired): (&[Aligned], bool),
    size: [usize; 2],
) -> bool {
    if is_paired {
        return panel.round(
            zeros,
            Rounding::EVEN,
            size,
            #[inline(always)]
            |quad| pairs::widen(zeros, &lines.as_chunks().0[quad]),
        );
    }
    panel.round(
        zeros,
        Rounding::EVEN,
        size,
        #[inline(always)]
        |quad| {
            let [a, b, c, d] = &lines.as_chunks().0[quad];
            zeros.load_four([&a.0, &b.0, &c.0, &d.0])
        },
    )
}

/// A strip's rows passing by some rounded panels, of which the first `count` differ.
struct Pass<'a, const PANELS: usize> {
    strip: &'a Strip<'a>,
    start: Start<'a>,
    shallow: &'a Packed,
    /// The first panel's column in its group.
    first: usize,
    panels: [&'a RoundedPanel; PANELS],
    count: usize,
}

#[expect(clippy::needless_range_loop, reason = "constant ranges unroll, which keeps the sums in registers")]
impl<const PANELS: usize> Pass<'_, PANELS> {
    /// Writes `TILES` of the strip's tiles, from `first` on.
    #[inline(always)]
    fn write<V: Vector, const TILES: usize>(&self, zeros: V, out: &mut Block<'_>, first: usize, ahead: &[Address]) {
        let (rounded, tile) = (self.strip.rounded, self.strip.tiles.start + first);
        let (mut tiles, mut panels) = ([rounded.tile(tile); TILES], [self.panels[0].levels(); PANELS]);
        // Where the strip ends early, the first tile is repeated.
        let count = TILES.min(self.strip.tiles.len() - first);
        for t in 1..TILES {
            tiles[t] = rounded.tile(tile + t.min(count - 1));
        }
        for p in 1..PANELS {
            panels[p] = self.panels[p].levels();
        }
        // The kernel sweeps all else out of the first-level cache, so two runs of it share what follows.
        let (panels, ahead) = (panels.as_chunks::<TILES>().0, ahead.split_at(ahead.len() * TILES / PANELS));
        let (row, rows) = (first * TILE_ROWS, TILE_ROWS * TILES * TILES / PANELS);
        self.prefetch(out, row..row + rows);
        let left = &KERNEL.sums(&tiles, &panels[0], ahead.0);
        self.prefetch(out, row + rows..row + TILES * TILE_ROWS);
        let right = if PANELS > TILES { &KERNEL.sums(&tiles, &panels[1], ahead.1) } else { left };
        for t in 0..count {
            let (row, scales) = ((first + t) * TILE_ROWS, rounded.scales[tile + t].scales);
            let mut values = [[zeros; PANELS]; TILE_ROWS];
            for r in 0..TILE_ROWS {
                for p in 0..PANELS {
                    let Sums(sums) = if p < TILES { left } else { right };
                    let sums = zeros.convert(&sums[t][r][p % TILES]);
                    values[r][p] = sums * zeros.load(&self.panels[p].scales) * zeros.splat(scales[r]);
                }
            }
            if let Some((left, _)) = &self.strip.shallow {
                self.add_shallow(zeros, &mut values, left, row);
            }
            self.store(zeros, out, row, values);
        }
    }

    /// Starts fetching some `rows` of the output, which need not be there.
    #[inline(always)]
    fn prefetch(&self, out: &mut Block<'_>, rows: Range<usize>) {
        for row in rows {
            let start = out.as_mut_ptr().wrapping_add(row * out.stride() + self.first);
            for p in 0..PANELS {
                prefetch_line::<_, false>(start.wrapping_add(p * LANES));
            }
            prefetch_line::<_, false>(start.wrapping_add(PANELS * LANES - 1));
        }
    }

    /// Adds the product of `left`'s rows from `first` on with the shallow term's panels.
    #[inline(always)]
    fn add_shallow<V: Vector>(&self, zeros: V, values: &mut [[V; PANELS]; TILE_ROWS], left: &Left<'_>, first: usize) {
        const UNROLL: usize = 4;
        let (mut rows, mut lines) = ([&left.data[..0]; TILE_ROWS], [&[][..]; PANELS]);
        for r in 0..TILE_ROWS {
            rows[r] = &left.data[(first + r).min(left.rows - 1) * left.row_stride..][..left.depth];
        }
        for p in 0..PANELS {
            lines[p] = &self.shallow.from(0, self.first + p.min(self.count - 1) * LANES).lines[..left.depth];
        }
        // Otherwise the compiler works each address out again at every step.
        let (rows, lines) = std::hint::black_box((rows, lines));
        // SAFETY: each row and panel is as long as the depth.
        unsafe {
            for group in 0..left.depth / UNROLL {
                for offset in 0..UNROLL {
                    Self::add_step(zeros, values, (&rows, &lines), group * UNROLL + offset);
                }
            }
            for at in left.depth - left.depth % UNROLL..left.depth {
                Self::add_step(zeros, values, (&rows, &lines), at);
            }
        }
    }

    /// # Safety
    ///
    /// Each row and panel must reach `at`.
    #[inline(always)]
    unsafe fn add_step<V: Vector>(
        zeros: V,
        values: &mut [[V; PANELS]; TILE_ROWS],
        (rows, lines): (&[&[f32]; TILE_ROWS], &[&[Aligned]; PANELS]),
        at: usize,
    ) {
        for r in 0..TILE_ROWS {
            for p in 0..PANELS {
                // SAFETY: the caller has checked the position.
                let (left, right) = unsafe { (rows[r].get_unchecked(at), lines[p].get_unchecked(at)) };
                values[r][p] = zeros.splat(*left).mul_add(zeros.load(&right.0), values[r][p]);
            }
        }
    }

    /// Writes the start plus `values` to as much of a tile as lies inside `out`.
    #[inline(always)]
    fn store<V: Vector>(&self, zeros: V, out: &mut Block<'_>, row: usize, mut values: [[V; PANELS]; TILE_ROWS]) {
        if row + TILE_ROWS > out.rows() || self.first + PANELS * LANES > out.columns() {
            let mut lines = [[[0.0; LANES]; PANELS]; TILE_ROWS];
            for r in 0..TILE_ROWS {
                for p in 0..PANELS {
                    lines[r][p] = values[r][p].line();
                }
            }
            return self.store_edge(out, row, &lines);
        }
        // SAFETY: the tile lies inside the output, which holds values if the product starts from it.
        unsafe {
            let (corner, stride) = (out.as_mut_ptr().add(row * out.stride() + self.first), out.stride());
            let addend = match self.start {
                Start::Zero => None,
                Start::Bias(bias) => Some((bias[self.first..][..PANELS * LANES].as_ptr(), 0)),
                Start::Output => Some((corner.cast_const(), stride)),
            };
            if let Some((addend, stride)) = addend {
                for r in 0..TILE_ROWS {
                    for p in 0..PANELS {
                        values[r][p] = values[r][p] + zeros.load(&*addend.add(r * stride).cast::<Line>().add(p));
                    }
                }
            }
            for r in 0..TILE_ROWS {
                for p in 0..PANELS {
                    corner.add(r * stride).cast::<Line>().add(p).write(values[r][p].line());
                }
            }
        }
    }

    #[inline(never)]
    fn store_edge(&self, out: &mut Block<'_>, row: usize, lines: &[[Line; PANELS]; TILE_ROWS]) {
        for (row, lines) in (row..out.rows()).zip(lines) {
            for (column, value) in (self.first..out.columns()).zip(lines.as_flattened()) {
                let addend = self.start.at(out, row, column);
                out.write(row, column, value + addend);
            }
        }
    }
}
