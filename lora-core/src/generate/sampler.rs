//! Picks the next token from logits.

use std::collections::HashMap;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::GenerateOptions;
use crate::error::{Error, Result};

pub(super) struct Sampler {
    options: GenerateOptions,
    /// Each token of the prompt and the answer, with how often the answer has it.
    seen: HashMap<u32, f32>,
    rng: ChaCha8Rng,
}

impl Sampler {
    pub(super) fn new(options: GenerateOptions, prompt: &[u32]) -> Self {
        let seen = prompt.iter().map(|&token| (token, 0.0)).collect();
        Self { rng: ChaCha8Rng::seed_from_u64(options.seed), options, seen }
    }

    pub(super) fn pick(&mut self, logits: &mut [f32]) -> Result<u32> {
        for &(token, bias) in &self.options.logit_bias {
            logits.get_mut(token as usize).into_iter().for_each(|logit| *logit += bias);
        }
        let repetition = self.options.repetition_penalty.unwrap_or(1.0) as f32;
        let [presence, frequency] = self.options.presence_and_frequency_penalty;
        if (repetition, presence, frequency) == (1.0, 0.0, 0.0) {
            return self.draw(logits);
        }
        for (&token, &written) in &self.seen {
            let Some(logit) = logits.get_mut(token as usize) else { continue };
            *logit = if *logit < 0.0 { *logit * repetition } else { *logit / repetition };
            *logit -= written.min(1.0) * presence + written * frequency;
        }
        let token = self.draw(logits)?;
        *self.seen.entry(token).or_default() += 1.0;
        Ok(token)
    }

    fn draw(&mut self, logits: &[f32]) -> Result<u32> {
        let GenerateOptions { temperature, top_p, top_k, .. } = self.options;
        let (mut best, mut highest, mut has_nan) = (0, f32::NEG_INFINITY, false);
        for (token, &logit) in (0..).zip(logits) {
            has_nan |= logit.is_nan();
            if logit > highest {
                (best, highest) = (token, logit);
            }
        }
        if has_nan || !highest.is_finite() {
            return Err(Error::invalid("the model's logits are not finite; check its weights and adapter, or use f32"));
        }
        if temperature == 0.0 {
            return Ok(best);
        }
        let weigh = |logit: &f32| f64::from(((f64::from(logit - highest) / temperature) as f32).exp());
        let mut candidates: Vec<(u32, f64)> = (0..).zip(logits.iter().map(weigh)).collect();
        if (1..logits.len()).contains(&top_k) {
            // As in transformers, all that tie with the last one stay.
            let least = *logits.to_vec().select_nth_unstable_by(top_k - 1, |left, right| right.total_cmp(left)).1;
            candidates.retain(|&(token, _)| logits[token as usize] >= least);
        }
        let mut total: f64 = candidates.iter().map(|(_, weight)| weight).sum();
        if top_p < 1.0 {
            total = keep_nucleus(&mut candidates, total, top_p);
        }
        let mut remaining = self.rng.random::<f64>() * total;
        let drawn = candidates.iter().find(|(_, weight)| {
            remaining -= weight;
            remaining < 0.0
        });
        Ok(drawn.map_or(best, |&(token, _)| token))
    }
}

/// Keeps the fewest heaviest candidates that hold `top_p` of `total`, and returns their weight.
fn keep_nucleus(candidates: &mut Vec<(u32, f64)>, total: f64, top_p: f64) -> f64 {
    // Tokens this light cannot add up to the share that is left out, so most of the vocabulary needs no sorting.
    let negligible = total * (1.0 - top_p) / candidates.len() as f64;
    candidates.retain(|&(_, weight)| weight >= negligible);
    candidates.sort_by(|left, right| right.1.total_cmp(&left.1));
    let mut kept = 0.0;
    candidates.retain(|(_, weight)| {
        let needed = kept < top_p * total;
        kept += if needed { *weight } else { 0.0 };
        needed
    });
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frequencies(options: &GenerateOptions) -> [f64; 4] {
        let logits = [0.1_f32, 0.5, 0.15, 0.25].map(f32::ln);
        let mut sampler = Sampler::new(options.clone(), &[1]);
        let mut counts = [0.0; 4];
        (0..20_000).for_each(|_| counts[sampler.draw(&logits).unwrap() as usize] += 1.0 / 20_000.0);
        counts
    }

    #[test]
    fn draws_follow_temperature_and_top_p() {
        let options = GenerateOptions::default;
        let cases = [
            (options(), [0.0, 1.0, 0.0, 0.0]),
            (options().temperature(1.0), [0.1, 0.5, 0.15, 0.25]),
            (options().temperature(0.5), [0.01, 0.25, 0.0225, 0.0625].map(|square| square / 0.345)),
            (options().temperature(1.0).top_p(0.7), [0.0, 2.0 / 3.0, 0.0, 1.0 / 3.0]),
            (options().temperature(1.0).top_p(1e-9), [0.0, 1.0, 0.0, 0.0]),
            (options().temperature(1.0).top_k(3), [0.0, 0.5, 0.15, 0.25].map(|share| share / 0.9)),
            (options().temperature(1.0).top_k(2).top_p(0.6), [0.0, 1.0, 0.0, 0.0]),
            (options().temperature(1e-300), [0.0, 1.0, 0.0, 0.0]),
        ];
        for (options, expected) in cases {
            let found = frequencies(&options);
            assert!(
                found.iter().zip(expected).all(|(found, want)| (found - want).abs() < 0.01),
                "{options:?}: {found:?}"
            );
        }
    }

    #[test]
    fn penalties_apply_to_the_tokens_seen() {
        let mut options = GenerateOptions::default().repetition_penalty(2.0);
        options.presence_and_frequency_penalty = [0.5, 0.25];
        let (mut sampler, mut logits) = (Sampler::new(options, &[0, 1]), [[4.0, -1.0, 3.0]; 2]);
        assert_eq!(logits.each_mut().map(|logits| sampler.pick(logits).unwrap()), [2, 0]);
        assert_eq!(logits, [[2.0, -2.0, 3.0], [2.0, -2.0, 0.75]]);
    }

    #[test]
    fn logits_that_are_not_finite_are_an_error() {
        let mut sampler = Sampler::new(GenerateOptions::default(), &[]);
        assert!(sampler.pick(&mut [1.0, f32::NAN]).unwrap_err().to_string().contains("not finite"));
    }
}
