//! Eight rows by two panels of a product of operands that are rounded already, for a kernel that goes on with them.

use super::kernel::KERNEL;
use super::levels::{Sums, TILE_ROWS};
use super::panel::RoundedPanel;
use super::rows::RoundedRows;
use crate::ops::cpu::{LANES, Vector};

pub(in crate::ops) const PATCH_ROWS: usize = 2 * TILE_ROWS;
pub(in crate::ops) const PATCH_COLUMNS: usize = 2 * LANES;

/// Gives `take` each line of the product of `rows` from `first` on with `panels`, with its row and its panel.
#[inline(always)]
pub(in crate::ops) fn multiply_patch<V: Vector>(
    zeros: V,
    (rows, first): (&RoundedRows, usize),
    [left, right]: &[RoundedPanel; 2],
    mut take: impl FnMut(usize, usize, V),
) {
    let tile = first / TILE_ROWS;
    let Sums(sums) = &KERNEL.sums(&[rows.tile(tile), rows.tile(tile + 1)], &[left.levels(), right.levels()], &[]);
    let (row_scales, left, right) = (&rows.scales[tile..tile + 2], zeros.load(&left.scales), zeros.load(&right.scales));
    for (row, sums) in sums.as_flattened().iter().enumerate() {
        let scale = zeros.splat(row_scales[row / TILE_ROWS].scales[row % TILE_ROWS]);
        take(row, 0, zeros.convert(&sums[0]) * left * scale);
        take(row, 1, zeros.convert(&sums[1]) * right * scale);
    }
}
