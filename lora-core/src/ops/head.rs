//! The kernel of a frozen output head with its cross-entropy.
//!
//! The gradient of a row's loss is its probability-weighted mean of the head's rows, less the target's row. That
//! is attention with the head as both keys and values, so a running softmax over tiles gives it in one pass over
//! the weight, and no row of logits ever exists whole. A low-rank update only widens the rows. Its factor `B` needs
//! the finished probabilities, and so a pass for the normalisers first.

use std::ops::Range;

use super::cpu::{Block, Fma, LANES, Left, Right, Start, math, multiply_on_this_thread, pool, vectorized_with};

/// Rows worked on at once: enough to make widening the weight a small share of the time.
const CHUNK_ROWS: usize = 512;
const TILE_CLASSES: usize = 256;
/// No power of two, so that a tile's rows spread over the cache.
const TILE_STRIDE: usize = TILE_CLASSES + LANES;
/// The classes are cut into this many shares whatever the number of threads, which fixes the order of the sums.
const SHARES: usize = 12;

pub(super) struct Head<'a> {
    /// `[classes, width]`, not transposed.
    pub(super) weight: Right<'a>,
    pub(super) bias: Option<&'a [f32]>,
    /// The update's factor `B`, `[classes, rank]`. Without an update the rank is zero.
    pub(super) up: &'a [f32],
    pub(super) classes: usize,
    pub(super) width: usize,
    pub(super) rank: usize,
    /// The logits are `cap · tanh(logit / cap)`.
    pub(super) cap: Option<f32>,
    pub(super) needs_gradient: bool,
}

/// Some rows of the head's input.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    pub(super) hidden: &'a [f32],
    /// What `B` multiplies, `[rows, rank]`.
    pub(super) reduced: &'a [f32],
    pub(super) targets: &'a [u32],
}

/// Each row's loss, and the gradients of their sum if they are needed.
#[derive(Default)]
pub(super) struct Scored {
    pub(super) losses: Vec<f64>,
    pub(super) hidden: Vec<f32>,
    pub(super) reduced: Vec<f32>,
    pub(super) up: Vec<f32>,
}

/// A softmax over some of the classes, for each row of a chunk.
struct Share {
    rows: Vec<Running>,
    /// The head's rows beside those of `B`, but for the target's, summed with weights relative to `highest`.
    mixed: Vec<f32>,
    /// The gradient of these classes' rows of `B`, again but for the targets.
    up: Vec<f32>,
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
    pub(super) fn score(&self, all: Rows<'_>) -> Scored {
        let (count, width, rank) = (all.targets.len(), self.width, self.rank);
        let chunk = count.div_ceil(count.div_ceil(CHUNK_ROWS));
        let mut scored =
            Scored { up: vec![0.0; if self.needs_gradient { self.up.len() } else { 0 }], ..Scored::default() };
        for Range { start, end } in (0..count).step_by(chunk).map(|start| start..count.min(start + chunk)) {
            let (hidden, reduced) = (&all.hidden[start * width..end * width], &all.reduced[start * rank..end * rank]);
            let rows = Rows { hidden, reduced, targets: &all.targets[start..end] };
            // A finite start avoids ∞ - ∞.
            let mut shares = self.shares(rows, &vec![f32::MIN; end - start], self.needs_gradient && rank == 0);
            let normalisers: Vec<f64> = (0..end - start).map(|row| normaliser(&shares, row)).collect();
            let chosen = |row: usize| shares.iter().map(|share| f64::from(share.rows[row].chosen)).sum::<f64>();
            let losses: Vec<f64> = normalisers.iter().enumerate().map(|(row, total)| total - chosen(row)).collect();
            scored.losses.extend(&losses);
            if self.needs_gradient {
                if rank > 0 {
                    shares = self.shares(rows, &Vec::from_iter(normalisers.iter().map(|&it| it as f32)), true);
                }
                self.add_gradients(&mut scored, rows, &shares, [&normalisers, &losses]);
            }
        }
        scored
    }

    /// Each row's weights are relative to its entry in `highest`, until a logit passes that.
    fn shares(&self, rows: Rows<'_>, highest: &[f32], mixes: bool) -> Vec<Share> {
        let share = self.classes.div_ceil(SHARES).next_multiple_of(LANES);
        pool::map(self.classes.div_ceil(share), |index| {
            self.share(rows, highest, mixes, index * share..self.classes.min((index + 1) * share))
        })
    }

    fn share(&self, input: Rows<'_>, highest: &[f32], mixes: bool, classes: Range<usize>) -> Share {
        let (count, width, rank) = (input.targets.len(), self.width, self.rank);
        let mut rows = Vec::from_iter(highest.iter().map(|&highest| Running { highest, total: 0.0, chosen: 0.0 }));
        let mixed_width = if mixes { width + rank } else { 0 };
        let (mut mixed, mut logits) = (vec![0.0; count * mixed_width], vec![0.0; count * TILE_STRIDE]);
        let (mut up_gradient, mut transposed) = (Vec::new(), vec![0.0; rank * TILE_STRIDE]);
        let mut derivatives = [0.0; TILE_CLASSES];
        for first in classes.clone().step_by(TILE_CLASSES) {
            let tile = first..classes.end.min(first + TILE_CLASSES);
            let (weight, start) = (self.weight.rows(&tile), self.bias.map(|bias| Start::Bias(&bias[tile.clone()])));
            let update = (rank > 0).then(|| (Left::new(input.reduced, rank), Right::new(self.up, rank).rows(&tile)));
            let terms = [(Left::new(input.hidden, width), weight)].into_iter().chain(update);
            multiply_on_this_thread(
                Block::new(&mut logits, count, tile.len(), TILE_STRIDE),
                start.unwrap_or(Start::Zero),
                &Vec::from_iter(terms.map(|(left, right)| (left, right.t()))),
            );
            vectorized_with(
                #[inline(always)]
                |fma| {
                    for (index, (row, logits)) in rows.iter_mut().zip(logits.chunks_mut(TILE_STRIDE)).enumerate() {
                        let (logits, target) = (&mut logits[..tile.len()], input.targets[index] as usize);
                        let target = tile.contains(&target).then(|| target - first);
                        if let Some(cap) = self.cap {
                            squash(fma, logits, &mut derivatives, cap);
                        }
                        row.chosen = target.map_or(row.chosen, |target| logits[target]);
                        let mixed = &mut mixed[index * mixed_width..][..mixed_width];
                        row.total = math::extend_softmax(fma, logits, &mut row.highest, row.total, mixed);
                        if self.cap.is_some() {
                            logits.iter_mut().zip(&derivatives).for_each(|(weight, derivative)| *weight *= derivative);
                        }
                        // Its row is added with the one that nearly cancels it, where nothing is rounded.
                        target.into_iter().for_each(|target| logits[target] = 0.0);
                    }
                },
            );
            if !mixes {
                continue;
            }
            let weights = Left::strided(&logits, count, tile.len(), TILE_STRIDE).with_negligible_tail();
            let mut mixed = Block::new(&mut mixed, count, mixed_width, mixed_width);
            multiply_on_this_thread(mixed.take_columns(width), Start::Output, &[(weights, weight)]);
            if let Some((reduced, up)) = update {
                multiply_on_this_thread(mixed, Start::Output, &[(weights, up)]);
                let out = Block::new(&mut transposed, rank, TILE_STRIDE, TILE_STRIDE);
                multiply_on_this_thread(out, Start::Zero, &[(reduced.t(), Right::new(&logits, TILE_STRIDE))]);
                up_gradient.extend((0..tile.len()).flat_map(|class| transposed[class..].iter().step_by(TILE_STRIDE)));
            }
        }
        Share { rows, mixed, up: up_gradient }
    }

    fn add_gradients(&self, scored: &mut Scored, rows: Rows<'_>, shares: &[Share], [normalisers, losses]: [&[f64]; 2]) {
        let (width, rank) = (self.width, self.rank);
        let add = |sums: &mut [f32], factor: f32, values: &[f32]| {
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
        };
        // The target's probability, less one.
        let derivative =
            |row: usize| self.cap.map_or(1.0, |cap| 1.0 - ((normalisers[row] - losses[row]) as f32 / cap).powi(2));
        let miss = |row: usize| (-losses[row]).exp_m1() as f32 * derivative(row);
        let both = pool::build_rows(rows.targets.len() * (width + rank), width + rank, |range, gradient| {
            let row = range.start / (width + rank);
            for share in shares {
                let factor = (f64::from(share.rows[row].highest) - normalisers[row]).exp() as f32;
                add(gradient, factor, &share.mixed[range.clone()]);
            }
            let (target, mut widened) = (rows.targets[row] as usize, vec![0.0; width]);
            add(gradient, miss(row), self.weight.widen(target, &(0..width), &mut widened));
            add(&mut gradient[width..], miss(row), &self.up[target * rank..]);
        });
        for (row, (gradient, &target)) in both.chunks(width + rank).zip(rows.targets).enumerate() {
            scored.hidden.extend_from_slice(&gradient[..width]);
            scored.reduced.extend_from_slice(&gradient[width..]);
            add(&mut scored.up[target as usize * rank..][..rank], miss(row), &rows.reduced[row * rank..]);
        }
        scored.up.iter_mut().zip(shares.iter().flat_map(|share| &share.up)).for_each(|(sum, value)| *sum += value);
    }
}

/// Caps the logits, and gives the derivative at each.
#[inline(always)]
fn squash(fma: Fma, logits: &mut [f32], derivatives: &mut [f32], cap: f32) {
    for (logit, derivative) in logits.iter_mut().zip(derivatives) {
        let decay = math::exp(fma, -2.0 / cap * logit.abs());
        let tanh = ((1.0 - decay) / (1.0 + decay)).copysign(*logit);
        (*logit, *derivative) = (cap * tanh, 1.0 - tanh * tanh);
    }
}

/// The logarithm of the sum of `e^logit` over all classes.
fn normaliser(shares: &[Share], row: usize) -> f64 {
    let parts = || shares.iter().map(|share| (f64::from(share.rows[row].highest), share.rows[row].total));
    let highest = parts().fold(f64::MIN, |most, (highest, _)| most.max(highest));
    highest + parts().map(|(own, total)| total * (own - highest).exp()).sum::<f64>().ln()
}
