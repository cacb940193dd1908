//! Embeds any number of texts in bounded memory.

use candle_core::{DType, Tensor, bail};

use super::pooling::normalised;
use crate::error::Result;
use crate::heads::Recipe;
use crate::model::checkpointed;
use crate::network::{Model, Pass, Task};
use crate::ops::Packing;
use crate::tasks::prediction::{Answer, Prediction, rows};
use crate::tasks::{Encoder, Input, Sequence};
use crate::tokenizer::Tokenizer;

/// A batch of more tokens goes through the model in parts of half as many, and once more in the backward pass.
pub(super) const MOST_TOKENS_AT_ONCE: usize = 4096;

/// A text's tokens, and how many at its start the pooling leaves out.
pub(super) type Text<'a> = (&'a [u32], usize);

impl Recipe {
    /// The most tokens of a text.
    pub(super) fn limit(&self, encoder: &Encoder<'_>) -> usize {
        encoder.max_len_or(self.max_len.unwrap_or(usize::MAX))
    }

    pub(super) fn encode(&self, encoder: &Encoder<'_>, prompt: &str, text: &str) -> Result<Sequence> {
        let whole = format!("{prompt}{text}");
        let whole = if self.lowercases { whole.to_lowercase() } else { whole };
        let (ids, lost) = encoder.tokenizer()?.encode_within(&whole, self.limit(encoder))?;
        encoder.checked(Sequence::new(ids, lost))
    }

    /// How many tokens the pooling leaves out of a text that has this prompt.
    pub(super) fn skipped(&self, tokenizer: &Tokenizer, prompt: &str) -> Result<usize> {
        match self.pools_prompt || prompt.is_empty() {
            true => Ok(0),
            false => Ok(tokenizer.start_tokens().len() + tokenizer.encode(prompt, false)?.len()),
        }
    }

    /// The dimensions that the model gives out. They are not normalised again.
    pub(super) fn truncated(&self, vectors: &Tensor) -> Result<Tensor> {
        Ok(vectors.narrow(1, 0, vectors.dim(1)?.min(self.kept_dimensions.map_or(usize::MAX, Into::into)))?)
    }

    /// `[texts, size]` in f32, not normalised.
    pub(super) fn vectors(&self, model: &Model, texts: &[Text<'_>], pass: &Pass) -> Result<Tensor> {
        let is_large = texts.iter().map(|(ids, _)| ids.len()).sum::<usize>() > MOST_TOKENS_AT_ONCE;
        let (mut parts, mut rest) = (Vec::new(), texts);
        while !rest.is_empty() {
            let mut tokens = 0;
            let fitting = rest.iter().take_while(|(ids, _)| {
                tokens += ids.len();
                !is_large || tokens <= MOST_TOKENS_AT_ONCE / 2
            });
            let part = rest.split_off(..fitting.count().max(1)).unwrap_or_default();
            let ids = Tensor::from_iter(part.iter().flat_map(|(ids, _)| ids.iter().copied()), model.device())?;
            let (packing, skipped) =
                (Packing::new(part.iter().map(|(ids, _)| ids.len())), Vec::from_iter(part.iter().map(|it| it.1)));
            let (poolings, key, pass) = (self.poolings.clone(), pass.next_key(), pass.packed(packing.clone()));
            let forward = move |model: &Model, ids: &Tensor| {
                let Task::Embedder(embedder) = model.task() else { bail!("this model gives no embeddings") };
                let states = embedder.encode(ids, &pass.clone().dropping(key))?.to_dtype(DType::F32)?;
                let pooled = poolings.iter().map(|pooling| pooling.apply(&states, &packing, &skipped));
                Tensor::cat(&pooled.collect::<candle_core::Result<Vec<_>>>()?, 1)
            };
            parts.push(if is_large { checkpointed(model, &ids, forward) } else { forward(model, &ids) }?);
        }
        Ok(Tensor::cat(&parts, 0)?)
    }
}

pub(super) fn embed(batches: &[&[Input]], encoder: &Encoder<'_>) -> Result<Vec<Prediction>> {
    let (recipe, mut predictions) = (Recipe::read(encoder.checkpoint)?, Vec::new());
    let prompt = recipe.prompt(encoder.options.prompt_name.as_deref())?;
    let skipped = recipe.skipped(encoder.tokenizer()?, prompt)?;
    for batch in batches {
        let encode = |input: &Input| recipe.encode(encoder, prompt, input.single(encoder.model)?);
        let encoded = batch.iter().map(encode).collect::<Result<Vec<_>>>()?;
        let texts = Vec::from_iter(encoded.iter().map(|text| (text.ids(), skipped)));
        let vectors = recipe.vectors(encoder.model, &texts, &Pass::default())?;
        let vectors = rows(&recipe.truncated(&if recipe.normalises { normalised(&vectors)? } else { vectors })?)?;
        let prediction = |(vector, text): (_, Sequence)| {
            Prediction::new(Answer::Embedding(vector), Vec::new()).having_lost(text.lost)
        };
        predictions.extend(vectors.into_iter().zip(encoded).map(prediction));
    }
    Ok(predictions)
}
