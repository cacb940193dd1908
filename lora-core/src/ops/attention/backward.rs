//! The backward kernel, which computes each tile of weights again from the saved normalisers.

use std::ops::Range;

use super::pages::{PAGE_KEYS, Pages, TILE_QUERIES, TILE_STRIDE, fill_tile, load_queries, masked, prefetch_head};
use super::{Angles, Attention, Packing};
use crate::ops::cpu::{Block, Fma, Left, Packed, Panels, Start, math, pool, sweep, vectorized, vectorized_with};

/// The gradients of `q`, `k` and `v`, of which those not `wanted` are empty.
///
/// Each sequence of `queries` attends to its sequence of `keys`.
pub(super) fn gradients(
    attention: &Attention,
    angles: &Angles,
    [q, k, v, output, grad]: [&[f32]; 5],
    normalisers: &[f32],
    [queries, keys]: &[Packing; 2],
    wanted: [bool; 3],
) -> [Vec<f32>; 3] {
    let (heads, dim) = (attention.heads, attention.dim);
    let mut gradients = [0, 1, 2].map(|part| pool::zeros(if wanted[part] { [q, k, v][part].len() } else { 0 }));
    // The last group comes first, so that the rows of a group have heard from all the sequences that share them.
    for group in keys.groups().into_iter().rev() {
        let pages = Pages::of_batch(attention, angles, [k, v], (keys, &group), true);
        let by_head = pool::map(group.len() * heads, |index| {
            let (sequence, head) = (group.start + index / heads, index % heads);
            let (rows, start) = (queries.own_rows(sequence), keys.own_positions(sequence).start);
            let first = (rows.start * heads + head).min(normalisers.len());
            let head = Head {
                attention,
                angles,
                pages: &pages[attention.kv_index(index / heads, head)],
                head,
                wanted,
                row: rows.start,
                queries: start..start + rows.len(),
                q: &q[first * dim..],
                output: &output[first * dim..],
                grad: &grad[first * dim..],
                normalisers: &normalisers[first..],
            };
            pool::with_scratch([dim, TILE_STRIDE, TILE_STRIDE].map(|width| TILE_QUERIES * width), |scratch| {
                vectorized_with(
                    #[inline(always)]
                    |fma| head.gradients(fma, scratch),
                )
            })
        });
        let shares = Shares { attention, angles, by_head: &by_head, group: &group };
        for (part, packing) in [queries, keys, keys].into_iter().enumerate().filter(|&(part, _)| wanted[part]) {
            shares.add_to(&mut gradients[part], part, packing);
        }
    }
    gradients
}

/// What each query head of each sequence of a group adds to the three gradients.
struct Shares<'a> {
    attention: &'a Attention,
    angles: &'a Angles,
    by_head: &'a [[Vec<f32>; 3]],
    group: &'a Range<usize>,
}

impl Shares<'_> {
    /// Heads and sequences that share keys are summed in order, so that threads cannot change the rounding.
    fn add_to(&self, gradient: &mut [f32], part: usize, packing: &Packing) {
        let &Self { attention: &Attention { heads, kv_heads, dim, .. }, group, .. } = self;
        let (is_queries, is_rotated) = (part == 0, part < 2);
        let (width, sharing_heads) = if is_queries { (heads * dim, 1) } else { (kv_heads * dim, heads / kv_heads) };
        // For each sequence, those that reach its rows: which of the group, how many rows, and where in its shares.
        let mut readers = vec![Vec::new(); group.end];
        for (member, sequence) in group.clone().enumerate() {
            let own = packing.own_rows(sequence);
            let mut offset = 0;
            for run in packing.runs(sequence).filter(|run| !run.is_empty() && (!is_queries || *run == own)) {
                readers[packing.owner(run.start)].push((member, run.len(), offset));
                offset += run.len();
            }
        }
        let rows_each = (pool::CHUNK / width).max(1);
        let mut tasks = Vec::new();
        let mut rest = gradient;
        for (owner, rows) in packing.ranges().enumerate().take(group.end) {
            let own = rest.split_off_mut(..rows.len() * width).unwrap_or_default();
            let chunks = own.chunks_mut(rows_each * width).zip((0..).step_by(rows_each));
            tasks.extend(chunks.filter(|_| !readers[owner].is_empty()).map(|(sums, first)| (owner, sums, first)));
        }
        pool::for_each(tasks.into_iter(), |(owner, sums, first)| {
            let start = packing.own_positions(owner).start;
            vectorized(
                #[inline(always)]
                || {
                    for (row, sums) in (first..).zip(sums.chunks_exact_mut(width)) {
                        for (head, sum) in sums.chunks_exact_mut(dim).enumerate() {
                            for &(member, _, offset) in readers[owner].iter().filter(|reader| row < reader.1) {
                                for share in &self.by_head[member * heads + head * sharing_heads..][..sharing_heads] {
                                    for (sum, value) in sum.iter_mut().zip(&share[part][(offset + row) * dim..]) {
                                        *sum += value;
                                    }
                                }
                            }
                            if is_rotated && group.contains(&owner) {
                                self.angles.rotate(sum, start + row, -1.0);
                            }
                        }
                    }
                },
            );
        });
    }
}

/// One query head of one sequence. Each slice starts at its first query.
struct Head<'a> {
    attention: &'a Attention,
    angles: &'a Angles,
    pages: &'a Pages,
    head: usize,
    wanted: [bool; 3],
    /// The place of its first query in the batch.
    row: usize,
    /// The positions that have a query.
    queries: Range<usize>,
    q: &'a [f32],
    output: &'a [f32],
    grad: &'a [f32],
    normalisers: &'a [f32],
}

impl Head<'_> {
    /// This head's share of the gradients of its queries, keys and values, each `[rows, dim]` and still rotated.
    #[inline(always)]
    fn gradients(&self, fma: Fma, [queries, weights, score_grads]: [&mut [f32]; 3]) -> [Vec<f32>; 3] {
        let (attention, len) = (self.attention, self.pages.len());
        let (dim, width) = (attention.dim, attention.heads * attention.dim);
        let [wants_q, wants_k, wants_v] = self.wanted;
        let [mut q_grad, mut k_grad, mut v_grad] = [(wants_q, self.queries.len()), (wants_k, len), (wants_v, len)]
            .map(|(is_wanted, rows)| vec![0.0; if is_wanted { rows * dim } else { 0 }]);
        let [mut packed_queries, mut packed_grad] = [(); 2].map(|()| Packed::zeros(TILE_QUERIES, dim));
        let mut expected = [0.0; TILE_QUERIES];
        let add_to = |sums: &mut [f32], rows: &Range<usize>, left: Left<'_>, right: Panels<'_>| {
            sweep(&mut Block::new(&mut sums[rows.start * dim..], rows.len(), dim, dim), Start::Output, &[left], right);
        };

        for first in (0..self.queries.len()).step_by(TILE_QUERIES) {
            let rows = TILE_QUERIES.min(self.queries.len() - first);
            let positions = self.queries.start + first..self.queries.start + first + rows;
            prefetch_head(attention, &self.grad[first * width..], rows);
            prefetch_head(attention, &self.output[first * width..], rows);
            load_queries(attention, self.angles, &self.q[first * width..], &positions, queries);
            for (row, expected) in expected[..rows].iter_mut().enumerate() {
                let grad = &self.grad[(first + row) * width..][..dim];
                *expected = math::dot(grad, &self.output[(first + row) * width..][..dim]);
                packed_grad.set_row(row, grad);
                packed_queries.set_row(row, &queries[row * dim..][..dim]);
            }
            let queries = Left::strided(queries, rows, dim, dim);
            let grad = Left::strided(&self.grad[first * width..], rows, dim, width);

            for (page, keys) in self.pages.tiles(attention, &positions) {
                let Some(value_columns) = &page.value_columns else { unreachable!("the pages are a backward pass's") };
                fill_tile(weights, rows, &keys, queries, &page.key_columns);
                fill_tile(score_grads, rows, &keys, grad, value_columns);
                let tile_rows = weights.chunks_mut(TILE_STRIDE).zip(score_grads.chunks_mut(TILE_STRIDE));
                for ((position, (scores, grads)), expected) in positions.clone().zip(tile_rows).zip(expected) {
                    let row = position - self.queries.start;
                    let normaliser = self.normalisers[row * attention.heads];
                    if let Some(bias) = &attention.bias {
                        bias.add_to(scores, self.head, position, &keys);
                    }
                    let scores = masked(scores, &keys, attention.visible(position, len), self.pages.unit());
                    let mask = attention.mask.map(|mask| mask.of_row((self.row + row) * attention.heads + self.head));
                    if let Some(mask) = mask {
                        mask.apply_from(keys.start, &mut grads[..keys.len()]);
                    }
                    for (score, grad) in scores.iter_mut().zip(grads) {
                        *score = math::decay(fma, *score - normaliser);
                        *grad = *score * (*grad - expected);
                    }
                    if let Some(mask) = mask {
                        mask.apply_from(keys.start, scores);
                    }
                }
                let [weights, score_grads] =
                    [&*weights, &*score_grads].map(|tile| Left::strided(tile, rows, keys.len(), TILE_STRIDE));
                if wants_v {
                    add_to(&mut v_grad, &keys, weights.t(), packed_grad.from(0, 0));
                }
                if wants_k {
                    add_to(&mut k_grad, &keys, score_grads.t(), packed_queries.from(0, 0));
                }
                if wants_q {
                    add_to(&mut q_grad, &(first..first + rows), score_grads, page.rows.from(keys.start % PAGE_KEYS, 0));
                }
            }
        }
        math::scale(&mut q_grad, attention.scale);
        [q_grad, k_grad, v_grad]
    }
}
