//! The forward kernel: a running softmax over tiles of scores.

use std::cell::RefCell;
use std::f32::consts::LN_2;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::keys::Keys;
use super::queries::{Sight, Stack, round_columns, tiles_in};
use super::{TILE_KEYS, padded_dim, powers, set_row};
use crate::ops::attention::forward::{Strip, by_group, strips};
use crate::ops::attention::{Angles, Attention, Packing};
use crate::ops::cpu::{Line, PATCH_COLUMNS, PATCH_ROWS, RoundedPanel, Vector, math, multiply_patch, pool};
use crate::ops::cpu::{transpose_lines, with_vectors};

/// Rounding moves a score by up to 19,000 times the product of the two scales, so up to this it moves a weight by 1%.
const MOST_SCALE_PRODUCT: f32 = 7.5e-7;
/// The highest weight of a query in a tile gets two to this power as its level.
const LEVEL_BITS: f32 = 13.99;
/// A finite start avoids ∞ - ∞.
const LEAST_SHIFT: f32 = f32::MIN;

/// The output and the normalisers, as the f32 kernel gives them.
pub(in crate::ops::attention) fn attend_batch(
    attention: &Attention,
    angles: &Angles,
    [q, k, v]: [&[f32]; 3],
    packings: [&Packing; 2],
) -> Option<(Vec<f32>, Vec<f32>)> {
    thread_local!(static PANELS: RefCell<[[RoundedPanel; 2]; 2]> = RefCell::default());
    let (is_fit, patch) = (AtomicBool::new(true), PATCH_COLUMNS * padded_dim(attention));
    let results = by_group(attention, q, packings, |group, q, layout, results| {
        let keys = Keys::of_batch((attention, angles), [k, v], (packings[1], group), false);
        pool::for_each(
            strips(attention, q, layout, [PATCH_COLUMNS, attention.sharing_heads()], results),
            |mut strip| {
                let Some(keys) = keys[strip.kv_index].as_ref().filter(|_| is_fit.load(Relaxed)) else {
                    return is_fit.store(false, Relaxed);
                };
                let has_fitted = Stack::new(attention, &strip.positions).chunks(PATCH_COLUMNS).all(|stack| {
                    pool::with_scratch([patch, patch, PATCH_COLUMNS * TILE_KEYS], |scratch| {
                        PANELS.with_borrow_mut(|panels| {
                            with_vectors!(|zeros| attend(zeros, (&stack, angles), &mut strip, keys, (panels, scratch)))
                        })
                    })
                });
                if !has_fitted {
                    is_fit.store(false, Relaxed);
                }
            },
        );
    });
    is_fit.into_inner().then_some(results)
}

/// Writes the results of a `patch` of a strip's queries, and returns whether they are fit.
#[inline(always)]
fn attend(
    zeros: impl Vector,
    (patch, angles): (&Stack<'_>, &Angles),
    strip: &mut Strip<'_>,
    keys: &Keys,
    ([queries, weights], [staged, mixed, scores]): (&mut [[RoundedPanel; 2]; 2], [&mut [f32]; 3]),
) -> bool {
    patch.stage_queries(zeros, angles, strip.q, staged);
    if !round_columns(zeros, staged, mixed, queries)
        || math::peak([queries[0].scales, queries[1].scales].as_flattened()) * keys.largest_scale > MOST_SCALE_PRODUCT
    {
        return false;
    }
    mixed.fill(0.0);
    let (sight, mixed) = (Sight::new(patch, keys.len), mixed.as_chunks_mut().0);
    let (scores, mut running) =
        (scores.as_chunks_mut().0.as_chunks_mut().0, [Running { shifts: zeros.splat(LEAST_SHIFT), totals: zeros }; 2]);
    for (tile, first) in tiles_in(&keys.tiles, &sight.span) {
        let scores = &mut scores[..tile.len];
        for (scores, key) in scores.as_chunks_mut().0.iter_mut().zip((0..).step_by(PATCH_ROWS)) {
            sight.score(zeros, (tile, first, key), queries, scores);
        }
        let shrinks = [
            running[0].extend(zeros, scores, 0, &mut weights[0]),
            running[1].extend(zeros, scores, 1, &mut weights[1]),
        ];
        for (index, mixed) in mixed.as_chunks_mut().0.as_chunks_mut::<PATCH_ROWS>().0.iter_mut().enumerate() {
            multiply_patch(
                zeros,
                (&tile.weighted, index * PATCH_ROWS),
                weights,
                #[inline(always)]
                |row, panel, added| {
                    let sums: &mut [Line; 2] = &mut mixed[row];
                    sums[panel] = zeros.load(&sums[panel]).mul_add(shrinks[panel], added).line();
                },
            );
        }
    }
    transpose_lines(zeros, mixed, 2, staged.as_chunks_mut().0);
    let (shifts, totals) =
        ([running[0].shifts.line(), running[1].shifts.line()], [running[0].totals.line(), running[1].totals.line()]);
    for (row, mixed) in staged.chunks_exact(padded_dim(patch.attention)).enumerate().take(patch.rows.len()) {
        let ((token, head), dim) = (patch.place(row), patch.attention.dim);
        let (shift, total) = (shifts.as_flattened()[row], totals.as_flattened()[row]);
        set_row(zeros, &mut strip.output.row(token)[head * dim..][..dim], &mixed[..dim], total.recip());
        strip.normalisers.row(token)[head] = shift * LN_2 + total.ln();
    }
    true
}

/// For a panel of queries, what is taken from each score, and the sum of the weights that this leaves.
#[derive(Clone, Copy)]
struct Running<V> {
    shifts: V,
    totals: V,
}

impl<V: Vector> Running<V> {
    /// Takes in one `panel` of more `scores`, and sets their `weights`. Returns the factor on the earlier sums.
    #[inline(always)]
    fn extend(&mut self, zeros: V, scores: &[[Line; 2]], panel: usize, weights: &mut RoundedPanel) -> V {
        let (quads, mut highest) = (scores.as_chunks::<4>().0, zeros.splat(LEAST_SHIFT));
        for [a, b, c, d] in quads {
            let [a, b, c, d] = zeros.load_four([&a[panel], &b[panel], &c[panel], &d[panel]]);
            highest = highest.max(a.max(b).max(c.max(d)));
        }
        let (own, mut totals) = (highest - zeros.splat(LEVEL_BITS), zeros);
        weights.set_levels(
            scores.len(),
            zeros.splat(1.0),
            #[inline(always)]
            |quad| {
                let [a, b, c, d] = &quads[quad];
                let [a, b, c, d] = zeros.load_four([&a[panel], &b[panel], &c[panel], &d[panel]]);
                let lines @ [a, b, c, d] = [powers(a - own), powers(b - own), powers(c - own), powers(d - own)];
                totals = totals + ((a + b) + (c + d));
                lines
            },
        );
        let shifts = self.shifts.max(own);
        let (shrinks, scales) = (powers(self.shifts - shifts), powers(own - shifts));
        (*self, weights.scales) =
            (Self { shifts, totals: self.totals.mul_add(shrinks, totals * scales) }, scales.line());
        shrinks
    }
}
