//! The queries that share a patch of scores, and the keys that they see.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::keys::KeyTile;
use super::{TILE_KEYS, load_four, padded_dim, set_row};
use crate::ops::attention::pages::prefetch_head;
use crate::ops::attention::{Angles, Attention};
use crate::ops::cpu::{
    LANES, Line, PATCH_COLUMNS, PATCH_ROWS, RoundedPanel, Rounding, Vector, multiply_patch, transpose_lines,
};

/// Fills `staged` with one head of the first `rows` rows of `tensor`, times `factor`, and then with zeros.
#[inline(always)]
pub(super) fn stage(
    zeros: impl Vector,
    attention: &Attention,
    (tensor, rows): (&[f32], usize),
    factor: f32,
    staged: &mut [f32],
) {
    let (staged, padding) = staged.split_at_mut(rows * padded_dim(attention));
    prefetch_head(attention, tensor, rows);
    for (row, values) in
        staged.chunks_exact_mut(padded_dim(attention)).zip(tensor.chunks(attention.heads * attention.dim))
    {
        set_row(zeros, row, &values[..attention.dim], factor);
    }
    padding.fill(0.0);
}

/// The same for queries, rotated to `positions` and scaled so that their scores are exponents of two.
#[inline(always)]
pub(super) fn stage_queries(
    zeros: impl Vector,
    (attention, angles): (&Attention, &Angles),
    (q, positions): (&[f32], &Range<usize>),
    staged: &mut [f32],
) {
    stage(zeros, attention, (q, positions.len()), attention.scale * LOG2_E, staged);
    for (query, position) in staged.chunks_exact_mut(padded_dim(attention)).zip(positions.clone()) {
        angles.rotate(query, position, 1.0);
    }
}

/// Rounds a patch's worth of staged rows to the columns of `panels`, and returns whether they are fit.
#[inline(always)]
pub(super) fn round_columns(
    zeros: impl Vector,
    staged: &[f32],
    scratch: &mut [f32],
    panels: &mut [RoundedPanel; 2],
) -> bool {
    let (wide, lines, mut is_fit) = (staged.len() / PATCH_COLUMNS, scratch.as_chunks_mut().0, true);
    for (rows, panel) in staged.chunks_exact(LANES * wide).zip(panels) {
        transpose_lines(zeros, rows.as_chunks().0, wide / LANES, lines);
        let quads = lines.as_chunks().0;
        is_fit &= panel.round(
            zeros,
            Rounding::EVEN.with_negligible_tail(),
            [wide, LANES],
            #[inline(always)]
            |quad| load_four(zeros, quads[quad].each_ref()),
        );
    }
    is_fit
}

/// Which keys each query of a patch sees. Lanes past the last query see what it sees.
pub(super) struct Sight {
    /// Counted from the start of the span, so that floats hold them.
    starts: [Line; 2],
    ends: [Line; 2],
    /// The keys that any query sees, in whole patches.
    pub(super) span: Range<usize>,
    /// Those that all see.
    common: Range<usize>,
}

impl Sight {
    /// For the first of `positions`, out of `len` keys.
    #[inline(always)]
    pub(super) fn new(attention: &Attention, positions: &Range<usize>, len: usize) -> Self {
        let last = positions.end.min(positions.start + PATCH_COLUMNS) - 1;
        let (earliest, latest) = (attention.visible(positions.start, len), attention.visible(last, len));
        let span = earliest.start / PATCH_ROWS * PATCH_ROWS..latest.end.next_multiple_of(PATCH_ROWS);
        let (mut starts, mut ends) = ([[0.0; LANES]; 2], [[0.0; LANES]; 2]);
        for (row, (start, end)) in starts.as_flattened_mut().iter_mut().zip(ends.as_flattened_mut()).enumerate() {
            let visible = attention.visible(last.min(positions.start + row), len);
            (*start, *end) = ((visible.start - span.start) as i32 as f32, (visible.end - span.start) as i32 as f32);
        }
        Self { starts, ends, span, common: latest.start..earliest.end }
    }

    /// Sets a patch of `scores`, from `key` on in a tile that starts at `first`. Those not seen are minus infinity.
    #[inline(always)]
    pub(super) fn score(
        &self,
        zeros: impl Vector,
        (tile, first, key): (&KeyTile, usize, usize),
        queries: &[RoundedPanel; 2],
        scores: &mut [[Line; 2]; PATCH_ROWS],
    ) {
        let (keys, hidden) = (first + key..first + key + PATCH_ROWS, zeros.splat(f32::NEG_INFINITY));
        if !self.span.contains(&keys.start) {
            return scores.fill([hidden.line(); 2]);
        }
        multiply_patch(
            zeros,
            (&tile.keys, key),
            queries,
            #[inline(always)]
            |row, panel, line| scores[row][panel] = line.line(),
        );
        if self.common.start <= keys.start && keys.end <= self.common.end {
            return;
        }
        for (key, scores) in keys.zip(scores) {
            let key = zeros.splat((key - self.span.start) as i32 as f32);
            for ((scores, starts), ends) in scores.iter_mut().zip(&self.starts).zip(&self.ends) {
                let begun = key.if_below(zeros.load(starts), hidden, zeros.load(scores));
                *scores = key.if_below(zeros.load(ends), begun, hidden).line();
            }
        }
    }
}

/// The tiles that hold any of `span`, each with the position of its first key.
#[inline(always)]
pub(super) fn tiles_in<'a>(
    tiles: &'a [KeyTile],
    span: &Range<usize>,
) -> impl Iterator<Item = (&'a KeyTile, usize)> + use<'a> {
    let (start, end) = (span.start / TILE_KEYS, span.end.div_ceil(TILE_KEYS));
    tiles[start..end].iter().zip((start * TILE_KEYS..).step_by(TILE_KEYS))
}
