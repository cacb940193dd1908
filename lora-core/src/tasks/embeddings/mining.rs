//! Gives an embedder's examples further passages: hard negatives to learn from, or a corpus to be ranked against.

use candle_core::Tensor;

use super::pooling::normalised;
use super::vectors::{Prompted, TOKENS_AT_ONCE};
use super::{ANCHOR, Embeddings, PASSAGE};
use crate::error::Result;
use crate::network::Model;
use crate::ops;
use crate::tasks::Example;
use crate::tasks::passages::{Hashes, Pool, highest};

/// The scores of this many anchors are held at once.
const ANCHORS_AT_ONCE: usize = 64;

impl Embeddings {
    pub(super) fn with_hard_negatives(
        &self,
        examples: &[&Example<Hashes>],
        model: &Model,
    ) -> Result<Vec<Example<Hashes>>> {
        let embed = |texts: Vec<Prompted<'_>>| -> Result<Tensor> {
            let vectors = self.recipe.vectors(model, (&texts, TOKENS_AT_ONCE), &model.pass(false))?;
            Ok(normalised(&self.recipe.truncated(&vectors)?)?.contiguous()?)
        };
        let (pool, mut completed) = (Pool::of(examples, &[]), Vec::new());
        let passages = embed(pool.passages.iter().map(|text| (&text.sequence, self.skipped[PASSAGE])).collect())?;
        for examples in examples.chunks(ANCHORS_AT_ONCE) {
            let anchors =
                embed(examples.iter().map(|example| (&example.sequences[0], self.skipped[ANCHOR])).collect())?;
            for (example, scores) in examples.iter().zip(ops::linear(&anchors, &passages, None)?.to_vec2::<f32>()?) {
                let wrong =
                    scores.into_iter().enumerate().filter(|&(index, _)| pool.is_new_to(example.target.each[0], index));
                completed.push(pool.added_to(example, &highest(wrong, self.hard_negatives)));
            }
        }
        Ok(completed)
    }

    /// Each example carries an equal share of the corpus, which is embedded with it.
    pub(super) fn with_corpus(&self, examples: &[&Example<Hashes>]) -> Vec<Example<Hashes>> {
        let (first, pool) = (Pool::of(examples, &[]).passages.len(), Pool::of(examples, &self.corpus));
        let with_share = |(index, example): (usize, &&Example<Hashes>)| {
            let share = Vec::from_iter((first + index..pool.passages.len()).step_by(examples.len()));
            let mut example = pool.added_to(example, &share);
            example.target.of_corpus = share.len();
            example
        };
        examples.iter().enumerate().map(with_share).collect()
    }
}
