//! A group of the right operand's columns: how it is packed and rounded, and what is left for f32.

use std::cell::Cell;
use std::ops::Range;

use super::pairs::{self, GROUP_PANELS, Pairs};
use super::panel::RoundedPanel;
use super::round::Rounding;
use crate::ops::cpu::Vector;
use crate::ops::cpu::block::Block;
use crate::ops::cpu::matrix::{Left, Right, Term};
use crate::ops::cpu::pack::Packed;
use crate::ops::cpu::simd::LANES;
use crate::ops::cpu::tile::{self, Start, sweep};

pub(super) const GROUP_COLUMNS: usize = GROUP_PANELS * LANES;

/// Up to [`GROUP_COLUMNS`] columns of both right operands.
#[derive(Default)]
pub(super) struct Group {
    pub(super) panels: [RoundedPanel; GROUP_PANELS],
    pub(super) is_unfit: [bool; GROUP_PANELS],
    pub(super) shallow: Packed,
}

/// One block of the right operand's depth, and the shallow term.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub(super) right: &'a Right<'a>,
    pub(super) depth: &'a Range<usize>,
    pub(super) shallow: Option<&'a Term<'a>>,
}

/// Lends `work` this thread's room for a packed group.
pub(super) fn with_packed(work: impl FnOnce(&mut Packed)) {
    thread_local!(static PACKED: Cell<Packed> = Cell::default());
    let mut packed = PACKED.take();
    work(&mut packed);
    PACKED.set(packed);
}

impl Source<'_> {
    /// Packs whole quads, in f32 or as [`Pairs`], of which the last ends in zeros. `group` gets the shallow term's part.
    pub(super) fn pack(&self, columns: &Range<usize>, packed: &mut Packed, group: &mut Group) {
        let (pairs, depth) = (Pairs::of(self.right), self.depth.len());
        let rows_in_a_line = if pairs.is_some() { 2 } else { 1 };
        let padding = depth.div_ceil(rows_in_a_line)..depth.next_multiple_of(4) / rows_in_a_line;
        packed.reshape(padding.end, columns.len());
        match pairs {
            Some(pairs) => pairs.pack(packed, self.depth, columns),
            None => packed.fill(0, self.right, self.depth, columns),
        }
        padding.for_each(|line| packed.set_row(line, &[0.0; GROUP_COLUMNS][..columns.len()]));
        if let Some((left, right)) = self.shallow {
            group.shallow.set(right, &(0..left.depth), columns);
        }
        group.is_unfit = [false; GROUP_PANELS];
    }

    /// Rounds the first panel of some `columns` of a packed group, and returns whether it is fit.
    #[inline(always)]
    pub(super) fn round(
        &self,
        zeros: impl Vector,
        packed: &Packed,
        columns: Range<usize>,
        panel: &mut RoundedPanel,
    ) -> bool {
        let (lines, size) = (packed.from(0, columns.start).lines, [self.depth.len(), columns.len()]);
        if Pairs::of(self.right).is_some() {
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

    /// Adds, in f32, what the integers have left out of a group: some of its panels, and some rows of the others.
    #[inline(never)]
    pub(super) fn add_unfit(
        &self,
        out: &mut Block<'_>,
        (left, unfit_rows): (&Left<'_>, &[usize]),
        (own, is_panel_unfit): (&Range<usize>, [bool; GROUP_PANELS]),
        packed: &mut Packed,
    ) {
        if unfit_rows.is_empty() && !is_panel_unfit.contains(&true) {
            return;
        }
        packed.set(self.right, self.depth, own);
        let (&Left { rows, depth, .. }, columns) = (left, out.columns());
        for (column, _) in (0..columns).step_by(LANES).zip(is_panel_unfit).filter(|&(_, is_unfit)| is_unfit) {
            let mut out = out.part(&(0..rows), &(column..column + LANES));
            sweep(&mut out, Start::Output, &[*left], packed.from(0, column));
        }
        // A row by itself would wait for each of its multiply-adds, so they are gathered into tiles.
        let mut gathered = Vec::with_capacity(tile::TILE_ROWS * depth);
        let mut sums = [[0.0; GROUP_COLUMNS]; tile::TILE_ROWS];
        for rows in unfit_rows.chunks(tile::TILE_ROWS) {
            gathered.clear();
            for row in rows {
                gathered.extend_from_slice(&left.data[row * left.row_stride..][..depth]);
            }
            let mut tile = Block::new(sums.as_flattened_mut(), rows.len(), columns, GROUP_COLUMNS);
            sweep(&mut tile, Start::Zero, &[Left::new(&gathered, depth)], packed.from(0, 0));
            for (&row, sums) in rows.iter().zip(&sums) {
                let panels = out.row(row).chunks_mut(LANES).zip(sums.chunks(LANES)).zip(is_panel_unfit);
                for ((out, sums), _) in panels.filter(|&(_, is_unfit)| !is_unfit) {
                    out.iter_mut().zip(sums).for_each(|(out, sum)| *out += sum);
                }
            }
        }
    }

    /// Some `rows` of the shallow term's left operand.
    pub(super) fn shallow_rows(&self, rows: &Range<usize>) -> Option<Left<'_>> {
        self.shallow.map(|(left, _)| left.part(rows, &(0..left.depth)))
    }
}
