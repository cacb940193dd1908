//! How the integer kernels' operands lie in memory.

use crate::ops::cpu::simd::LANES;

pub(in crate::ops) const TILE_ROWS: usize = 4;
/// No level is larger, so the sum of two fits 16 bits.
pub(super) const MOST_LEVEL: i16 = i16::MAX / 2;

pub(super) type Words = [i32; LANES];

/// Four steps of the depth, for each row of a tile.
#[derive(Clone, Copy, Default)]
#[repr(C, align(32))]
pub(super) struct RowQuad(pub(super) [[i16; 4]; TILE_ROWS]);

/// The quads that a line from each row of a tile makes, which fill two cache lines.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(super) struct RowLine(pub(super) [RowQuad; 4]);

impl RowLine {
    #[inline(always)]
    pub(super) fn quads(row_lines: &[Self]) -> &[RowQuad] {
        // SAFETY: each is four quads, with no padding.
        unsafe { std::slice::from_raw_parts(row_lines.as_ptr().cast(), 4 * row_lines.len()) }
    }
}

/// Four steps of the depth for each column of a panel, as two lines of pairs. The earlier step is the low half of a pair.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(super) struct ColumnQuad(pub(super) [Words; 2]);

/// Four rows, with what a kernel's sums hold beyond the product for each.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only Winograd's sums have terms"))]
pub(super) struct Tile<'a> {
    pub(super) quads: &'a [RowQuad],
    pub(super) terms: &'a [i32; TILE_ROWS],
}

/// Sixteen columns, likewise.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only Winograd's sums have terms"))]
pub(super) struct Panel<'a> {
    pub(super) quads: &'a [ColumnQuad],
    pub(super) terms: &'a Words,
}

/// By tile, row and panel.
#[repr(C, align(64))]
pub(super) struct Sums<const TILES: usize, const PANELS: usize>(pub(super) [[[Words; PANELS]; TILE_ROWS]; TILES]);

impl<const TILES: usize, const PANELS: usize> Sums<TILES, PANELS> {
    pub(super) const ZERO: Self = Self([[[[0; LANES]; PANELS]; TILE_ROWS]; TILES]);
}

/// Two levels in one word. Only the low half of each counts.
#[inline(always)]
pub(super) fn pair(earlier: i32, later: i32) -> i32 {
    earlier & 0xffff | later << 16
}
