//! The backward kernel, which computes each tile of weights again from the saved normalisers.

use std::convert::Infallible;
use std::ops::Range;

use super::pages::{PAGE_KEYS, Pages, TILE_QUERIES, TILE_STRIDE, fill_tile, load_queries, masked, prefetch_heads};
use super::shares::{Head, Split, by_head};
use super::{Angles, Attention, Packing};
use crate::ops::cpu::{Block, Fma, Left, Packed, Panels, Start, math, pool, sweep, vectorized_with};

/// The gradients of `q`, `k` and `v`, of which those not `wanted` are empty.
///
/// Each sequence of `queries` attends to its sequence of `keys`.
pub(super) fn gradients(
    attention: &Attention,
    angles: &Angles,
    tensors @ [_, k, v, ..]: [&[f32]; 5],
    normalisers: &[f32],
    packings: &[Packing; 2],
    wanted: [bool; 3],
) -> [Vec<f32>; 3] {
    let pages = |group: &_| Pages::of_batch(attention, angles, [k, v], (&packings[1], group), true);
    let Ok(gradients) = by_head(
        (attention, angles),
        (tensors, normalisers),
        packings,
        (wanted, Split::BY_HEAD),
        pages,
        |head, pages| {
            pool::with_scratch([attention.dim, TILE_STRIDE, TILE_STRIDE].map(|width| TILE_QUERIES * width), |scratch| {
                vectorized_with(
                    #[inline(always)]
                    |fma| Ok::<_, Infallible>(head.gradients(fma, pages, scratch)),
                )
            })
        },
    );
    gradients
}

impl Head<'_> {
    /// This head's share of the gradients of its queries, keys and values, each `[rows, dim]` and still rotated.
    #[inline(always)]
    fn gradients(&self, fma: Fma, pages: &Pages, [queries, weights, score_grads]: [&mut [f32]; 3]) -> [Vec<f32>; 3] {
        let (attention, len) = (self.attention, pages.len());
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
            prefetch_heads(attention, &self.grad[first * width..], [rows, 1]);
            prefetch_heads(attention, &self.output[first * width..], [rows, 1]);
            load_queries(attention, self.angles, &self.q[first * width..], &positions, queries);
            for (row, expected) in expected[..rows].iter_mut().enumerate() {
                let grad = &self.grad[(first + row) * width..][..dim];
                *expected = math::dot(grad, &self.output[(first + row) * width..][..dim]);
                packed_grad.set_row(row, grad);
                packed_queries.set_row(row, &queries[row * dim..][..dim]);
            }
            let queries = Left::strided(queries, rows, dim, dim);
            let grad = Left::strided(&self.grad[first * width..], rows, dim, width);

            for (page, keys) in pages.tiles(attention, &positions) {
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
                    let scores = masked(scores, &keys, attention.visible(position, len), pages.unit());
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
