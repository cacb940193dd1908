//! Runs the kernel on rounded operands, and scales and stores its sums.

use std::ops::Range;
use std::slice::Chunks;

use super::kernel::KERNEL;
use super::levels::{Sums, TILE_ROWS};
use super::panel::RoundedPanel;
use super::rows::RoundedRows;
use crate::ops::cpu::Vector;
use crate::ops::cpu::block::Block;
use crate::ops::cpu::matrix::Left;
use crate::ops::cpu::pack::{Aligned, Packed};
use crate::ops::cpu::simd::{Address, LANES, Line, prefetch_line};
use crate::ops::cpu::tile::Start;

/// One task's part of both left operands.
pub(super) struct Rows<'a> {
    pub(super) rounded: &'a RoundedRows,
    pub(super) tiles: Range<usize>,
    pub(super) shallow: Option<Left<'a>>,
}

impl Rows<'_> {
    /// Cuts the lines that are to be fetched `ahead` into a share for each pass over so many `columns`.
    #[inline(always)]
    pub(super) fn spread<'a, const TILES: usize, const PANELS: usize>(
        &self,
        ahead: &'a [Address],
        columns: usize,
    ) -> Chunks<'a, Address> {
        let passes = self.tiles.len().div_ceil(TILES) * columns.div_ceil(PANELS * LANES);
        ahead.chunks(ahead.len().div_ceil(passes).max(1))
    }

    /// Writes the product with some `panels` of a group, which start at its column `first`.
    ///
    /// The kernel takes as many panels as tiles, and `PANELS` is once or twice that.
    #[inline(always)]
    pub(super) fn pass_by<V: Vector, const TILES: usize, const PANELS: usize>(
        &self,
        zeros: V,
        out: &mut Block<'_>,
        (start, shallow): (Start<'_>, &Packed),
        (first, panels): (usize, &[RoundedPanel]),
        ahead: &mut Chunks<'_, Address>,
    ) {
        for tile in (0..self.tiles.len()).step_by(TILES) {
            for (first, used) in (first..).step_by(PANELS * LANES).zip(panels.chunks(PANELS)) {
                // A last pass that is not full repeats a panel.
                let panels: [&RoundedPanel; PANELS] = std::array::from_fn(|p| &used[p.min(used.len() - 1)]);
                let pass = Pass { rows: self, start, shallow, first, panels, count: used.len() };
                pass.write::<V, TILES>(zeros, out, tile, ahead.next().unwrap_or_default());
            }
        }
    }
}

/// Some rounded rows passing by some rounded panels, of which the first `count` differ.
struct Pass<'a, const PANELS: usize> {
    rows: &'a Rows<'a>,
    start: Start<'a>,
    shallow: &'a Packed,
    /// The first panel's column in its group.
    first: usize,
    panels: [&'a RoundedPanel; PANELS],
    count: usize,
}

#[expect(clippy::needless_range_loop, reason = "constant ranges unroll, which keeps the sums in registers")]
impl<const PANELS: usize> Pass<'_, PANELS> {
    /// Writes `TILES` tiles, from `first` on.
    #[inline(always)]
    fn write<V: Vector, const TILES: usize>(&self, zeros: V, out: &mut Block<'_>, first: usize, ahead: &[Address]) {
        let (rounded, tile) = (self.rows.rounded, self.rows.tiles.start + first);
        let (mut tiles, mut panels) = ([rounded.tile(tile); TILES], [self.panels[0].levels(); PANELS]);
        // Where the rows end early, the first tile is repeated.
        let count = TILES.min(self.rows.tiles.len() - first);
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
            if let Some(left) = &self.rows.shallow {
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
