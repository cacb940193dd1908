//! The kernel of a frozen output head with its cross-entropy.
//!
//! The gradient of a row's loss is its probability-weighted mean of the head's rows, less the target's row. That
//! is attention with the head as both keys and values, so a running softmax over tiles gives it in one pass over
//! the weight, and no row of logits ever exists whole.

use std::ops::Range;

use super::cpu::{Block, LANES, Left, Right, Start, math, multiply_on_this_thread, pool, vectorized};

/// Rows worked on at once: enough to make widening the weight a small share of the time.
const CHUNK_ROWS: usize = 512;
const TILE_CLASSES: usize = 288;
/// No power of two, so that a tile's rows spread over the cache.
const TILE_STRIDE: usize = TILE_CLASSES + LANES;
/// The classes are cut into this many shares whatever the number of threads, which fixes the order of the sums.
const SHARES: usize = 12;

pub(super) struct Head<'a> {
    /// `[classes, width]`, not transposed.
    pub(super) weight: Right<'a>,
    pub(super) bias: Option<&'a [f32]>,
    pub(super) classes: usize,
    pub(super) width: usize,
    pub(super) needs_gradient: bool,
}

/// A softmax over some of the classes, for each row of a chunk.
struct Share {
    rows: Vec<Running>,
    /// The head's rows, summed with weights relative to `highest`.
    mixed: Vec<f32>,
}

#[derive(Clone, Copy)]
struct Running {
    highest: f32,
    /// The sum of the weights, relative to `highest`.
    total: f64,
    /// The target's logit, or zero in the shares that do not hold it.
    chosen: f32,
}

impl Head<'_> {
    /// The summed loss of the rows of `hidden`, and its gradient if that is needed.
    pub(super) fn score(&self, hidden: &[f32], targets: &[u32]) -> (f64, Vec<f32>) {
        let chunk = targets.len().div_ceil(targets.len().div_ceil(CHUNK_ROWS));
        let share = self.classes.div_ceil(SHARES).next_multiple_of(LANES);
        let (mut loss, mut gradient) = (0.0, Vec::new());
        for (hidden, targets) in hidden.chunks(chunk * self.width).zip(targets.chunks(chunk)) {
            let shares = pool::map(self.classes.div_ceil(share), |index| {
                self.share(hidden, targets, index * share..self.classes.min((index + 1) * share))
            });
            let normalisers: Vec<f64> = (0..targets.len()).map(|row| normaliser(&shares, row)).collect();
            let chosen = shares.iter().flat_map(|share| &share.rows).map(|row| f64::from(row.chosen));
            loss += normalisers.iter().sum::<f64>() - chosen.sum::<f64>();
            if self.needs_gradient {
                gradient.extend(self.gradient(&shares, &normalisers, targets));
            }
        }
        (loss, gradient)
    }

    fn share(&self, hidden: &[f32], targets: &[u32], classes: Range<usize>) -> Share {
        let (count, width) = (targets.len(), self.width);
        // A finite start avoids ∞ - ∞.
        let mut rows = vec![Running { highest: f32::MIN, total: 0.0, chosen: 0.0 }; count];
        let mixed_width = if self.needs_gradient { width } else { 0 };
        let (mut mixed, mut logits) = (vec![0.0; count * mixed_width], vec![0.0; count * TILE_STRIDE]);
        for first in classes.clone().step_by(TILE_CLASSES) {
            let tile = first..classes.end.min(first + TILE_CLASSES);
            let weight = self.weight.rows(&tile);
            let start = self.bias.map_or(Start::Zero, |bias| Start::Bias(&bias[tile.clone()]));
            let out = Block::new(&mut logits, count, tile.len(), TILE_STRIDE);
            multiply_on_this_thread(out, start, &[(Left::new(hidden, width), weight.t())]);
            vectorized(
                #[inline(always)]
                || {
                    for (index, (row, logits)) in rows.iter_mut().zip(logits.chunks_mut(TILE_STRIDE)).enumerate() {
                        if tile.contains(&(targets[index] as usize)) {
                            row.chosen = logits[targets[index] as usize - first];
                        }
                        let mixed = &mut mixed[index * mixed_width..][..mixed_width];
                        row.total = math::extend_softmax(&mut logits[..tile.len()], &mut row.highest, row.total, mixed);
                    }
                },
            );
            if self.needs_gradient {
                let weights = Left::strided(&logits, count, tile.len(), TILE_STRIDE);
                multiply_on_this_thread(
                    Block::new(&mut mixed, count, width, width),
                    Start::Output,
                    &[(weights, weight)],
                );
            }
        }
        Share { rows, mixed }
    }

    fn gradient(&self, shares: &[Share], normalisers: &[f64], targets: &[u32]) -> Vec<f32> {
        pool::build_rows(targets.len() * self.width, self.width, |range, gradient| {
            let row = range.start / self.width;
            for share in shares {
                let factor = (f64::from(share.rows[row].highest) - normalisers[row]).exp() as f32;
                gradient.iter_mut().zip(&share.mixed[range.clone()]).for_each(|(sum, value)| *sum += factor * value);
            }
            let mut widened = vec![0.0; self.width];
            let target = self.weight.widen(targets[row] as usize, &(0..self.width), &mut widened);
            gradient.iter_mut().zip(target).for_each(|(sum, value)| *sum -= value);
        })
    }
}

/// The logarithm of the sum of `e^logit` over all classes.
fn normaliser(shares: &[Share], row: usize) -> f64 {
    let parts = || shares.iter().map(|share| (f64::from(share.rows[row].highest), share.rows[row].total));
    let highest = parts().fold(f64::MIN, |most, (highest, _)| most.max(highest));
    highest + parts().map(|(own, total)| total * (own - highest).exp()).sum::<f64>().ln()
}
