//! The backward kernel, which computes the weights again from the saved normalisers.

use std::cell::RefCell;
use std::f32::consts::{LN_2, LOG2_E};

use super::keys::{KeyTile, Keys};
use super::queries::{Sight, Stack, round_columns, tiles_in};
use super::{TILE_KEYS, padded_dim, powers, set_row};
use crate::ops::attention::shares::{Head, Split, by_head};
use crate::ops::attention::{Angles, Attention, Packing};
use crate::ops::cpu::{LANES, Line, PATCH_COLUMNS, PATCH_ROWS, RoundedPanel, RoundedRows, Rounding, Vector, math};
use crate::ops::cpu::{multiply_patch, pool, prefetch, transpose_lines, with_vectors};

/// So many queries pass by the keys together.
const BLOCK_QUERIES: usize = Rounding::MOST_WEIGHTS;
const BLOCK_PATCHES: usize = BLOCK_QUERIES / PATCH_COLUMNS;
/// Long sequences are cut until a batch has this many tasks. It is no number of threads, since it changes the rounding.
const LEAST_TASKS: usize = 12;
const LEAST_RUN: usize = 2 * BLOCK_QUERIES;

/// A value for one key and each query of a block.
type KeyRow = [Line; 2 * BLOCK_PATCHES];

/// The gradients, as the f32 kernel gives them.
pub(in crate::ops::attention) fn gradients(
    attention: &Attention,
    angles: &Angles,
    tensors @ [_, k, v, ..]: [&[f32]; 5],
    normalisers: &[f32],
    packings: &[Packing; 2],
    wanted: [bool; 3],
) -> Option<[Vec<f32>; 3]> {
    thread_local!(static OPERANDS: RefCell<Operands> = RefCell::default());
    let block = BLOCK_QUERIES * padded_dim(attention);
    let (sequences, tokens) = (packings[0].ranges().len(), packings[0].tokens());
    let runs = LEAST_TASKS.div_ceil(sequences * attention.kv_heads).min(tokens / sequences / LEAST_RUN).max(1);
    let split = Split { together: attention.sharing_heads(), runs };
    let keys = |group: &_| Keys::of_batch((attention, angles), [k, v], (&packings[1], group), true);
    let gradients =
        by_head((attention, angles), (tensors, normalisers), packings, (wanted, split), keys, |head, keys| {
            pool::with_scratch([block, block, BLOCK_QUERIES * TILE_KEYS, BLOCK_QUERIES * PATCH_ROWS], |scratch| {
                OPERANDS.with_borrow_mut(|operands| {
                    with_vectors!(|zeros| share(zeros, head, keys.as_ref()?, operands, scratch))
                })
            })
            .ok_or(())
        });
    gradients.ok()
}

/// One task's share of the gradients of its queries, keys and values, each `[rows, dim]` and still rotated.
#[inline(always)]
fn share(
    zeros: impl Vector,
    head: &Head<'_>,
    keys: &Keys,
    operands: &mut Operands,
    [staged, mixed, score_grads, weights]: [&mut [f32]; 4],
) -> Option<[Vec<f32>; 3]> {
    let (attention, [wants_q, wants_k, wants_v]) = (head.attention, head.wanted);
    let (dim, wide, padded_keys) = (attention.dim, padded_dim(attention), keys.len.next_multiple_of(PATCH_ROWS));
    let stack = Stack::new(attention, &head.queries);
    let [mut q_grad, mut k_grad, mut v_grad] =
        [(wants_q, stack.rows.len() * dim), (wants_k, padded_keys * wide), (wants_v, padded_keys * wide)]
            .map(|(is_wanted, len)| vec![0.0; if is_wanted { len } else { 0 }]);
    let score_grads: &mut [KeyRow] = score_grads.as_chunks_mut().0.as_chunks_mut().0;
    let weights: &mut [KeyRow; PATCH_ROWS] = weights.as_chunks_mut().0.as_chunks_mut().0.first_chunk_mut()?;

    for block in stack.chunks(BLOCK_QUERIES) {
        let patches = operands.load(zeros, head, (&block, keys.len), [staged, mixed])?;
        let span = patches[0].sight.span.start..patches[patches.len() - 1].sight.span.end;
        mixed.fill(0.0);
        for (tile, first) in tiles_in(&keys.tiles, &span) {
            let score_grads = &mut score_grads[..tile.len];
            for (score_grads, key) in score_grads.as_chunks_mut().0.iter_mut().zip((0..).step_by(PATCH_ROWS)) {
                // A long sequence's sums do not stay in the second-level cache.
                for sums in [&k_grad, &v_grad].into_iter().filter(|sums| !sums.is_empty()) {
                    prefetch(sums[(first + key) * wide..].as_ptr(), PATCH_ROWS * wide);
                }
                let peaks = operands.weigh(zeros, &patches, (tile, first, key), [weights, score_grads]);
                let products =
                    [(&mut v_grad, &*weights, &operands.grad_rows), (&mut k_grad, &*score_grads, &operands.query_rows)];
                for ((sums, left, right), peak) in products.into_iter().zip(peaks) {
                    if !sums.is_empty() && peak > 0.0 {
                        operands.by_key.set_weights(zeros, left, peak);
                        add_product(
                            zeros,
                            &operands.by_key,
                            right,
                            &mut sums[(first + key) * wide..][..PATCH_ROWS * wide],
                        );
                    }
                }
            }
            for (index, (patch, mixed)) in patches.iter().zip(mixed.chunks_exact_mut(PATCH_COLUMNS * wide)).enumerate()
            {
                if wants_q && patch.sight.span.start < first + tile.len && first < patch.sight.span.end {
                    add_weighted_keys(zeros, tile, (score_grads, index), &mut operands.by_query, mixed);
                }
            }
        }
        for (mixed, first) in
            mixed.chunks_exact(PATCH_COLUMNS * wide).zip(block.rows.step_by(PATCH_COLUMNS)).filter(|_| wants_q)
        {
            transpose_lines(zeros, mixed.as_chunks().0, 2, staged.as_chunks_mut().0);
            for (row, sums) in
                q_grad[first * dim..].chunks_exact_mut(dim).zip(staged.chunks_exact(wide)).take(PATCH_COLUMNS)
            {
                set_row(zeros, row, &sums[..dim], attention.scale);
            }
        }
    }
    let unpadded = |sums: Vec<f32>| {
        if wide == dim { sums } else { sums.chunks(wide).flat_map(|row| &row[..dim]).copied().collect() }
    };
    Some([q_grad, unpadded(k_grad), unpadded(v_grad)])
}

/// Adds the product of a patch of rows with `[queries, dim]` to `sums`.
#[inline(always)]
fn add_product(zeros: impl Vector, left: &RoundedRows, right: &[[RoundedPanel; 2]], sums: &mut [f32]) {
    let sums: &mut [[Line; 2]] = sums.as_chunks_mut().0.as_chunks_mut().0;
    for (index, panels) in right.iter().enumerate() {
        multiply_patch(
            zeros,
            (left, 0),
            panels,
            #[inline(always)]
            |row, panel, added| {
                let sums = &mut sums[row * right.len() + index][panel];
                *sums = (zeros.load(sums) + added).line();
            },
        );
    }
}

/// Adds to `mixed`, of `[dim, queries]`, a tile's keys weighted by one `patch` of `score_grads`.
#[inline(always)]
fn add_weighted_keys(
    zeros: impl Vector,
    tile: &KeyTile,
    (score_grads, patch): (&[KeyRow], usize),
    panels: &mut [RoundedPanel; 2],
    mixed: &mut [f32],
) {
    let quads = score_grads.as_chunks::<4>().0;
    for (line, panel) in (2 * patch..).zip(panels.iter_mut()) {
        panel.set_weights(
            zeros,
            score_grads.len(),
            #[inline(always)]
            |quad| {
                let [a, b, c, d] = &quads[quad];
                zeros.load_four([&a[line], &b[line], &c[line], &d[line]])
            },
        );
    }
    let mixed: &mut [[Line; 2]] = mixed.as_chunks_mut().0.as_chunks_mut().0;
    for (index, mixed) in mixed.as_chunks_mut::<PATCH_ROWS>().0.iter_mut().enumerate() {
        multiply_patch(
            zeros,
            (&tile.weighted, index * PATCH_ROWS),
            panels,
            #[inline(always)]
            |row, panel, added| {
                mixed[row][panel] = (zeros.load(&mixed[row][panel]) + added).line();
            },
        );
    }
}

/// What is known of each query of a patch.
struct Patch {
    sight: Sight,
    normalisers: [Line; 2],
    /// The weighted mean of its weights' gradients.
    expected: [Line; 2],
}

/// A block's queries and the gradients of their outputs, each in both layouts, and room for what they multiply.
#[derive(Default)]
struct Operands {
    /// `[dim, queries]`.
    query_columns: [[RoundedPanel; 2]; BLOCK_PATCHES],
    grad_columns: [[RoundedPanel; 2]; BLOCK_PATCHES],
    /// `[queries, dim]`.
    query_rows: Vec<[RoundedPanel; 2]>,
    grad_rows: Vec<[RoundedPanel; 2]>,
    by_key: RoundedRows,
    by_query: [RoundedPanel; 2],
}

impl Operands {
    /// Rounds a `block` of queries that has `len` keys, unless they are unfit.
    #[inline(always)]
    fn load(
        &mut self,
        zeros: impl Vector,
        head: &Head<'_>,
        (block, len): (&Stack<'_>, usize),
        [staged, scratch]: [&mut [f32]; 2],
    ) -> Option<Vec<Patch>> {
        let (wide, depth) = (padded_dim(head.attention), block.rows.len().next_multiple_of(LANES));
        let staged = &mut staged[..depth.next_multiple_of(PATCH_COLUMNS) * wide];
        let layouts = [(&mut self.query_columns, &mut self.query_rows), (&mut self.grad_columns, &mut self.grad_rows)];
        for (is_queries, (columns, by_row)) in [true, false].into_iter().zip(layouts) {
            match is_queries {
                true => block.stage_queries(zeros, head.angles, head.q, staged),
                false => block.stage(zeros, head.grad, 1.0, staged),
            }
            for (staged, panels) in staged.chunks_exact(PATCH_COLUMNS * wide).zip(columns) {
                round_columns(zeros, staged, scratch, panels).then_some(())?;
            }
            by_row.resize_with(wide / PATCH_COLUMNS, Default::default);
            // Often only a few queries have a gradient.
            let rounding =
                if is_queries { Rounding::BESIDE_WEIGHTS } else { Rounding::BESIDE_WEIGHTS.with_negligible_tail() };
            let (lines, stride): (&[Line], _) = (staged.as_chunks().0, wide / LANES);
            for (index, panel) in by_row.as_flattened_mut().iter_mut().enumerate() {
                let is_fit = panel.round(
                    zeros,
                    rounding,
                    [depth, LANES],
                    #[inline(always)]
                    |quad| {
                        let lines = &lines[4 * quad * stride + index..];
                        zeros.load_four([&lines[0], &lines[stride], &lines[2 * stride], &lines[3 * stride]])
                    },
                );
                is_fit.then_some(())?;
                math::scale(&mut panel.scales, if is_queries { LN_2 } else { 1.0 });
            }
        }
        self.by_key.reshape(PATCH_ROWS, depth);

        block.prefetch(head.output);
        let mut patches = Vec::with_capacity(BLOCK_PATCHES);
        for patch in block.chunks(PATCH_COLUMNS) {
            // Lanes without a query get weights of zero.
            let (mut normalisers, mut expected) = ([[f32::MAX; LANES]; 2], [[0.0; LANES]; 2]);
            for index in 0..patch.rows.len() {
                let (offset, dim) = (patch.offset(index), head.attention.dim);
                expected.as_flattened_mut()[index] =
                    math::dot(&head.grad[offset * dim..][..dim], &head.output[offset * dim..][..dim]);
                normalisers.as_flattened_mut()[index] = head.normalisers[offset] * LOG2_E;
            }
            patches.push(Patch { sight: Sight::new(&patch, len), normalisers, expected });
        }
        Some(patches)
    }

    /// Sets the weights and the scores' gradients of a patch of keys, from `key` on in a tile that starts at `first`.
    /// Returns the largest magnitude of each.
    #[inline(always)]
    fn weigh(
        &self,
        zeros: impl Vector,
        patches: &[Patch],
        (tile, first, key): (&KeyTile, usize, usize),
        [weights, score_grads]: [&mut [KeyRow; PATCH_ROWS]; 2],
    ) -> [f32; 2] {
        let (mut most_weight, mut most_grad) = (zeros, zeros);
        for (index, patch) in patches.iter().enumerate().take(BLOCK_PATCHES) {
            if !patch.sight.span.contains(&(first + key)) {
                for row in weights.iter_mut().chain(score_grads.iter_mut()) {
                    row.as_chunks_mut().0[index] = [[0.0; LANES]; 2];
                }
                continue;
            }
            let mut scores = Scores([[[0.0; LANES]; 2]; PATCH_ROWS]);
            patch.sight.score(zeros, (tile, first, key), &self.query_columns[index], &mut scores.0);
            let [normalisers, expected] = [&patch.normalisers, &patch.expected];
            multiply_patch(
                zeros,
                (&tile.values, key),
                &self.grad_columns[index],
                #[inline(always)]
                |row, panel, weight_grad| {
                    let weight = powers(zeros.load(&scores.0[row][panel]) - zeros.load(&normalisers[panel]));
                    let grad = weight * (weight_grad - zeros.load(&expected[panel]));
                    (most_weight, most_grad) = (most_weight.max(weight), most_grad.max(grad.abs()));
                    (weights[row][2 * index + panel], score_grads[row][2 * index + panel]) =
                        (weight.line(), grad.line());
                },
            );
        }
        [most_weight.highest(), most_grad.highest()]
    }
}

#[repr(align(64))]
struct Scores([[Line; 2]; PATCH_ROWS]);
