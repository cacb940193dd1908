//! One head's keys and values, in pages that the matrix product reads directly.
//!
//! Training lays out a whole sequence at once. Generation keeps the pages as its cache, and adds to them.

use std::ops::Range;
use std::sync::Arc;

use super::{Angles, Attention, Packing};
use crate::ops::cpu::{Block, LANES, Left, Packed, Start, pool, prefetch, sweep, vectorized};

/// Keys in a page, and so the width of a tile of scores.
pub(super) const PAGE_KEYS: usize = 128;
/// The height of a tile of scores.
pub(super) const TILE_QUERIES: usize = 48;
/// Distance between a tile's rows. It is no power of two, so that a column spreads over the cache.
pub(super) const TILE_STRIDE: usize = PAGE_KEYS + LANES;

#[derive(Clone)]
pub(super) struct Page {
    /// `[dim, keys]`, rotated.
    pub(super) key_columns: Packed,
    /// `[keys, dim]`: the values in the forward pass, the rotated keys in the backward one.
    pub(super) rows: Packed,
    /// `[dim, keys]`, in the backward pass only.
    pub(super) value_columns: Option<Packed>,
}

#[derive(Clone)]
pub(super) struct Pages {
    /// A clone shares them until it writes to one.
    pages: Vec<Arc<Page>>,
    len: usize,
    dim: usize,
    /// The most keys that will ever be added.
    limit: usize,
    for_backward: bool,
}

impl Pages {
    pub(super) fn growing(dim: usize) -> Self {
        Self { pages: Vec::new(), len: 0, dim, limit: usize::MAX, for_backward: false }
    }

    /// The pages of each key head of each sequence of a group.
    pub(super) fn of_batch(
        attention: &Attention,
        angles: &Angles,
        keys_and_values: [&[f32]; 2],
        (packing, group): (&Packing, &Range<usize>),
        for_backward: bool,
    ) -> Vec<Self> {
        pool::map(group.len() * attention.kv_heads, |index| {
            let sequence = group.start + index / attention.kv_heads;
            let limit = packing.own_positions(sequence).end;
            let mut pages = Self { limit, for_backward, ..Self::growing(attention.dim) };
            for rows in packing.runs(sequence) {
                pages.extend(attention, angles, keys_and_values, rows, index % attention.kv_heads);
            }
            pages
        })
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// A tile's scores start and end at multiples of this. A cache's is the width of a sum, so that the order of that
    /// sum does not depend on which other queries share the tile.
    pub(super) fn unit(&self) -> usize {
        if self.limit == usize::MAX { 2 * LANES } else { LANES }
    }

    pub(super) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
        self.pages.truncate(self.len.div_ceil(PAGE_KEYS));
    }

    /// Adds one head of the given rows.
    pub(super) fn extend(
        &mut self,
        attention: &Attention,
        angles: &Angles,
        [keys, values]: [&[f32]; 2],
        rows: Range<usize>,
        head: usize,
    ) {
        const ROWS_AHEAD: usize = 6;
        let dim = self.dim;
        let mut key = vec![0.0; dim];
        vectorized(
            #[inline(always)]
            || {
                for row in rows {
                    let (page, slot) = (self.len / PAGE_KEYS, self.len % PAGE_KEYS);
                    if slot == 0 {
                        self.add_page();
                    }
                    let at = (row * attention.kv_heads + head) * dim;
                    for tensor in [keys, values] {
                        prefetch(tensor.as_ptr().wrapping_add(at + ROWS_AHEAD * attention.kv_heads * dim), dim);
                    }
                    key.copy_from_slice(&keys[at..at + dim]);
                    angles.rotate(&mut key, self.len, 1.0);
                    Arc::make_mut(&mut self.pages[page]).set(slot, &key, &values[at..at + dim]);
                    self.len += 1;
                }
            },
        );
    }

    fn add_page(&mut self) {
        let keys = PAGE_KEYS.min(self.limit - self.len);
        self.pages.push(Arc::new(Page {
            key_columns: Packed::zeros(self.dim, keys),
            rows: Packed::zeros(keys, self.dim),
            value_columns: self.for_backward.then(|| Packed::zeros(self.dim, keys)),
        }));
    }

    /// The tiles that cover what the queries at `positions` see: a page, and the positions of its keys in use.
    pub(super) fn tiles(
        &self,
        attention: &Attention,
        positions: &Range<usize>,
    ) -> impl Iterator<Item = (&Page, Range<usize>)> + use<'_> {
        let start = attention.visible(positions.start, self.len).start / self.unit() * self.unit();
        let end = attention.visible(positions.end - 1, self.len).end;
        (start / PAGE_KEYS..end.div_ceil(PAGE_KEYS))
            .map(move |page| (&*self.pages[page], start.max(page * PAGE_KEYS)..end.min((page + 1) * PAGE_KEYS)))
    }
}

impl Page {
    #[inline(always)]
    fn set(&mut self, slot: usize, key: &[f32], value: &[f32]) {
        self.key_columns.set_column(slot, key);
        match &mut self.value_columns {
            None => self.rows.set_row(slot, value),
            Some(value_columns) => {
                self.rows.set_row(slot, key);
                value_columns.set_column(slot, value);
            }
        }
    }
}

/// Computes `left · right` into a tile, for whole vectors of keys, which is quicker than a ragged edge.
#[inline(always)]
pub(super) fn fill_tile(tile: &mut [f32], rows: usize, keys: &Range<usize>, left: Left<'_>, columns: &Packed) {
    let mut tile = Block::new(tile, rows, keys.len().next_multiple_of(LANES), TILE_STRIDE);
    sweep(&mut tile, Start::Zero, &[left], columns.from(0, keys.start % PAGE_KEYS));
}

/// Starts fetching so many `heads` of the first `rows` rows. They are too far apart for the processor to foresee.
#[inline(always)]
pub(super) fn prefetch_heads(attention: &Attention, tensor: &[f32], [rows, heads]: [usize; 2]) {
    for row in tensor.chunks(attention.heads * attention.dim).take(rows) {
        prefetch(row.as_ptr(), heads * attention.dim);
    }
}

/// The scores of one query against a tile's `keys`, in whole vectors, with minus infinity for those it does not see.
#[inline(always)]
pub(super) fn masked<'a>(row: &'a mut [f32], keys: &Range<usize>, visible: Range<usize>, unit: usize) -> &'a mut [f32] {
    let row = &mut row[..(keys.len() + unit - 1) & !(unit - 1)];
    let column = |position: usize| position.clamp(keys.start, keys.end) - keys.start;
    row[..column(visible.start)].fill(f32::NEG_INFINITY);
    row[column(visible.end)..].fill(f32::NEG_INFINITY);
    row
}

/// Copies one head of the rows that `q` starts with, rotated to `positions` and scaled.
#[inline(always)]
pub(super) fn load_queries(
    attention: &Attention,
    angles: &Angles,
    q: &[f32],
    positions: &Range<usize>,
    out: &mut [f32],
) {
    let dim = attention.dim;
    prefetch_heads(attention, q, [positions.len(), 1]);
    for ((position, query), row) in
        positions.clone().zip(out.chunks_exact_mut(dim)).zip(q.chunks(attention.heads * dim))
    {
        for (query, value) in query.iter_mut().zip(row) {
            *query = value * attention.scale;
        }
        angles.rotate(query, position, 1.0);
    }
}
