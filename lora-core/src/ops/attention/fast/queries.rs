//! The queries that share a patch of scores, and the keys that they see.

use std::f32::consts::LOG2_E;
use std::ops::Range;
use std::sync::Arc;

use super::keys::KeyTile;
use super::{TILE_KEYS, padded_dim, set_row};
use crate::ops::attention::pages::prefetch_heads;
use crate::ops::attention::{Angles, Attention};
use crate::ops::cpu::{
    LANES, Line, PATCH_COLUMNS, PATCH_ROWS, RoundedPanel, Rounding, Vector, multiply_patch, transpose_lines,
};

/// Some of the queries that read one key head, counted through a token's heads and then through the tokens.
#[derive(Clone)]
pub(super) struct Stack<'a> {
    pub(super) attention: &'a Attention,
    /// The position of the token that they are counted from.
    start: usize,
    pub(super) rows: Range<usize>,
}

impl<'a> Stack<'a> {
    /// All queries at these `positions`.
    pub(super) fn new(attention: &'a Attention, positions: &Range<usize>) -> Self {
        Self { attention, start: positions.start, rows: 0..positions.len() * attention.sharing_heads() }
    }

    #[inline(always)]
    pub(super) fn chunks(&self, size: usize) -> impl Iterator<Item = Self> {
        self.rows.clone().step_by(size).map(move |first| Self { rows: first..self.rows.end.min(first + size), ..*self })
    }

    /// The token and the head of the query at `index`.
    #[inline(always)]
    pub(super) fn place(&self, index: usize) -> (usize, usize) {
        let (row, heads) = (self.rows.start + index, self.attention.sharing_heads());
        (row / heads, row % heads)
    }

    /// How many heads lie before that query, in a tensor that starts at the first of all.
    #[inline(always)]
    pub(super) fn offset(&self, index: usize) -> usize {
        let (token, head) = self.place(index);
        token * self.attention.heads + head
    }

    #[inline(always)]
    fn position(&self, index: usize) -> usize {
        self.start + self.place(index).0
    }

    /// Starts fetching these rows of `tensor`.
    #[inline(always)]
    pub(super) fn prefetch(&self, tensor: &[f32]) {
        let &Attention { heads, dim, .. } = self.attention;
        let (first, last) = (self.place(0).0, self.place(self.rows.len() - 1).0);
        let size = [last + 1 - first, self.attention.sharing_heads()];
        prefetch_heads(self.attention, &tensor[first * heads * dim..], size);
    }

    /// Fills `staged` with these rows of `tensor`, times `factor`, and then with zeros.
    #[inline(always)]
    pub(super) fn stage(&self, zeros: impl Vector, tensor: &[f32], factor: f32, staged: &mut [f32]) {
        let (dim, wide) = (self.attention.dim, padded_dim(self.attention));
        let (staged, padding) = staged.split_at_mut(self.rows.len() * wide);
        self.prefetch(tensor);
        for (index, row) in staged.chunks_exact_mut(wide).enumerate() {
            set_row(zeros, row, &tensor[self.offset(index) * dim..][..dim], factor);
        }
        padding.fill(0.0);
    }

    /// The same for the queries themselves, rotated, and scaled so that their scores are exponents of two.
    #[inline(always)]
    pub(super) fn stage_queries(&self, zeros: impl Vector, angles: &Angles, q: &[f32], staged: &mut [f32]) {
        self.stage(zeros, q, self.attention.scale * LOG2_E, staged);
        for (index, query) in staged.chunks_exact_mut(padded_dim(self.attention)).enumerate().take(self.rows.len()) {
            angles.rotate(query, self.position(index), 1.0);
        }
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
            |quad| zeros.load_four(quads[quad].each_ref()),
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
    /// For a `patch` of queries, out of `len` keys.
    #[inline(always)]
    pub(super) fn new(patch: &Stack<'_>, len: usize) -> Self {
        let visible = |index: usize| patch.attention.visible(patch.position(index.min(patch.rows.len() - 1)), len);
        let (earliest, latest) = (visible(0), visible(PATCH_COLUMNS));
        let span = earliest.start / PATCH_ROWS * PATCH_ROWS..latest.end.next_multiple_of(PATCH_ROWS);
        let (mut starts, mut ends) = ([[0.0; LANES]; 2], [[0.0; LANES]; 2]);
        for (row, (start, end)) in starts.as_flattened_mut().iter_mut().zip(ends.as_flattened_mut()).enumerate() {
            let visible = visible(row);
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
    tiles: &'a [Arc<KeyTile>],
    span: &Range<usize>,
) -> impl Iterator<Item = (&'a KeyTile, usize)> + use<'a> {
    let (start, end) = (span.start / TILE_KEYS, span.end.div_ceil(TILE_KEYS));
    tiles[start..end].iter().map(Arc::as_ref).zip((start * TILE_KEYS..).step_by(TILE_KEYS))
}
