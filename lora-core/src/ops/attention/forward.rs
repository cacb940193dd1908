//! The forward kernel: a running softmax over tiles of scores.

use std::ops::Range;

use super::pages::{PAGE_KEYS, Pages, TILE_QUERIES, TILE_STRIDE, fill_tile, load_queries, masked};
use super::{Angles, Attention, Packing};
use crate::ops::cpu::{Block, Fma, Left, Start, math, pool, sweep, vectorized_with};

/// The output, and the logarithm of each query's softmax normaliser as `[tokens, heads]`.
///
/// Each sequence of `queries` attends to its sequence of `keys`.
pub(super) fn attend_batch(
    attention: &Attention,
    angles: &Angles,
    [q, k, v]: [&[f32]; 3],
    [queries, keys]: [&Packing; 2],
) -> (Vec<f32>, Vec<f32>) {
    by_group(attention, q, [queries, keys], |group, q, layout, results| {
        let pages = Pages::of_batch(attention, angles, [k, v], (keys, group), false);
        attend(attention, angles, q, &Vec::from_iter(&pages), layout, results);
    })
}

/// Some sequences of queries, the position that each goes on from, and the place of the first query in the batch.
pub(super) type Layout<'a> = (&'a Packing, &'a [usize], usize);

/// Has `attend` write the output and the normalisers of each group of sequences, from that group's queries.
pub(super) fn by_group(
    attention: &Attention,
    q: &[f32],
    [queries, keys]: [&Packing; 2],
    attend: impl Fn(&Range<usize>, &[f32], Layout<'_>, [&mut [f32]; 2]),
) -> (Vec<f32>, Vec<f32>) {
    let (heads, width) = (attention.heads, attention.heads * attention.dim);
    let (mut output, mut normalisers) = (pool::zeros(q.len()), vec![0.0; queries.tokens() * heads]);
    for group in keys.groups() {
        let packing = Packing::new(group.clone().map(|sequence| queries.own_rows(sequence).len()));
        let starts = Vec::from_iter(group.clone().map(|sequence| keys.own_positions(sequence).start));
        let first = queries.own_rows(group.start).start;
        let results = [&mut output[first * width..], &mut normalisers[first * heads..]];
        attend(&group, &q[first * width..], (&packing, &starts, first), results);
    }
    (output, normalisers)
}

/// Writes both results for some sequences, each of whose key heads has its `pages`.
pub(super) fn attend(
    attention: &Attention,
    angles: &Angles,
    q: &[f32],
    pages: &[&Pages],
    layout: Layout<'_>,
    results: [&mut [f32]; 2],
) {
    pool::for_each(strips(attention, q, layout, [TILE_QUERIES, 1], results), |strip| {
        let (dim, pages) = (attention.dim, pages[strip.kv_index]);
        pool::with_scratch([dim, dim, TILE_STRIDE].map(|width| strip.positions.len() * width), |scratch| {
            vectorized_with(
                #[inline(always)]
                |fma| strip.attend(fma, (attention, angles), pages, scratch),
            );
        });
    });
}

/// Cuts each sequence into strips of up to `height` tokens, and so many heads `together`.
pub(super) fn strips<'a>(
    attention: &Attention,
    q: &'a [f32],
    (packing, starts, first_row): Layout<'_>,
    [height, together]: [usize; 2],
    [output, normalisers]: [&'a mut [f32]; 2],
) -> impl Iterator<Item = Strip<'a>> + use<'a> {
    let (tokens, heads, dim) = (packing.tokens(), attention.heads, attention.dim);
    let mut output_left = Block::new(output, tokens, heads * dim, heads * dim);
    let mut normalisers_left = Block::new(normalisers, tokens, heads, heads);
    let mut strips = Vec::new();
    for (sequence, rows) in packing.ranges().enumerate() {
        let (mut output, mut normalisers) = (output_left.take_rows(rows.len()), normalisers_left.take_rows(rows.len()));
        for head in (0..heads).step_by(together) {
            let (mut output, mut normalisers) =
                (output.take_columns(together * dim), normalisers.take_columns(together));
            strips.extend(rows.clone().step_by(height).map(|row| {
                let (output, first) = (output.take_rows(height), starts[sequence] + row - rows.start);
                Strip {
                    q: &q[(row * heads + head) * dim..],
                    kv_index: attention.kv_index(sequence, head),
                    head,
                    row: first_row + row,
                    positions: first..first + output.rows(),
                    output,
                    normalisers: normalisers.take_rows(height),
                }
            }));
        }
    }
    // Late queries see the most keys, so they start first and the threads finish together.
    strips.into_iter().rev()
}

/// Some queries of one head, or of several that read the same keys.
pub(super) struct Strip<'a> {
    pub(super) q: &'a [f32],
    pub(super) kv_index: usize,
    head: usize,
    /// The place of its first query in the batch.
    row: usize,
    pub(super) positions: Range<usize>,
    pub(super) output: Block<'a>,
    pub(super) normalisers: Block<'a>,
}

impl Strip<'_> {
    #[inline(always)]
    fn attend(
        mut self,
        fma: Fma,
        (attention, angles): (&Attention, &Angles),
        pages: &Pages,
        [queries, mixed, scores]: [&mut [f32]; 3],
    ) {
        let (rows, dim) = (self.positions.len(), attention.dim);
        mixed.fill(0.0);
        let mut mixed = Block::new(mixed, rows, dim, dim);
        load_queries(attention, angles, self.q, &self.positions, queries);
        // The highest score so far, and the sum of weights relative to it. A finite start avoids ∞ - ∞.
        let mut running = [(f32::MIN, 0.0); TILE_QUERIES];

        for (page, keys) in pages.tiles(attention, &self.positions) {
            fill_tile(scores, rows, &keys, Left::new(queries, dim), &page.key_columns);
            for (row, (scores, (highest, total))) in scores.chunks_mut(TILE_STRIDE).zip(&mut running).enumerate() {
                if let Some(bias) = &attention.bias {
                    bias.add_to(scores, self.head, self.positions.start + row, &keys);
                }
                let scores =
                    masked(scores, &keys, attention.visible(self.positions.start + row, pages.len()), pages.unit());
                *total = math::extend_softmax(fma, scores, highest, *total, mixed.row(row));
                if let Some(mask) = attention.mask {
                    mask.of_row((self.row + row) * attention.heads + self.head).apply_from(keys.start, scores);
                }
            }
            let weights = Left::strided(scores, rows, keys.len(), TILE_STRIDE);
            sweep(&mut mixed, Start::Output, &[weights], page.rows.from(keys.start % PAGE_KEYS, 0));
        }
        for (row, (highest, total)) in running[..rows].iter().enumerate() {
            math::scale(mixed.row(row), total.recip() as f32);
            self.output.row(row).copy_from_slice(mixed.row(row));
            self.normalisers.row(row)[0] = highest + (*total as f32).ln();
        }
    }
}
