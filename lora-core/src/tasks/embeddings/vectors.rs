//! Embeds any number of texts in bounded memory.

use candle_core::{DType, Tensor};

use super::embedder;
use super::pooling::normalised;
use super::recipe::Recipe;
use crate::error::{Error, Result};
use crate::model::checkpointed;
use crate::network::{Model, Pass};
use crate::ops::Packing;
use crate::tasks::kind::{Input, Reading};
use crate::tasks::prediction::{Answer, Prediction, rows};
use crate::tasks::sequences::check_vocabulary;
use crate::tokenizer::Tokenizer;

/// A batch of more tokens goes through the model in parts of half as many, and once more in the backward pass.
pub(super) const MOST_TOKENS_AT_ONCE: usize = 4096;

/// A text's tokens, and how many at its start the pooling leaves out.
pub(super) type Text<'a> = (&'a [u32], usize);

impl Recipe {
    /// The tokens of `text` after `prompt`, and how many were cut.
    pub(super) fn encode(
        &self,
        tokenizer: &Tokenizer,
        [prompt, text]: [&str; 2],
        max_len: usize,
    ) -> Result<(Vec<u32>, usize)> {
        let whole = format!("{prompt}{text}");
        tokenizer.encode_within(&if self.lowercases { whole.to_lowercase() } else { whole }, max_len)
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
                let embedder = embedder(model).ok_or_else(|| Error::invalid("this model gives no embeddings"))?;
                let states = embedder.encode(ids, &pass.clone().dropping(key))?.to_dtype(DType::F32)?;
                let pooled = poolings.iter().map(|pooling| pooling.apply(&states, &packing, &skipped));
                Tensor::cat(&pooled.collect::<candle_core::Result<Vec<_>>>()?, 1)
            };
            parts.push(if is_large { checkpointed(model, &ids, forward) } else { forward(model, &ids) }?);
        }
        Ok(Tensor::cat(&parts, 0)?)
    }
}

pub(super) fn embed(
    batches: &[&[Input<'_>]],
    Reading { model, checkpoint, options }: Reading<'_>,
) -> Result<Vec<Prediction>> {
    let (recipe, tokenizer, mut predictions) =
        (Recipe::read(checkpoint)?, Tokenizer::required(checkpoint)?, Vec::new());
    let max_len = options.max_len.or(recipe.max_len).into_iter().chain(model.context_len()).min().unwrap_or(usize::MAX);
    let prompt = recipe.prompt(options.prompt_name.as_deref())?;
    let skipped = recipe.skipped(&tokenizer, prompt)?;
    for batch in batches {
        let encoded = batch
            .iter()
            .map(|(text, _)| recipe.encode(&tokenizer, [prompt, text], max_len))
            .collect::<Result<Vec<_>>>()?;
        encoded.iter().try_for_each(|(ids, _)| check_vocabulary(ids, model))?;
        let vectors = recipe.vectors(
            model,
            &Vec::from_iter(encoded.iter().map(|(ids, _)| (&ids[..], skipped))),
            &Pass::default(),
        )?;
        let vectors = rows(&recipe.truncated(&if recipe.normalises { normalised(&vectors)? } else { vectors })?)?;
        let prediction = |(vector, (_, lost))| Prediction::new(Answer::Embedding(vector), Vec::new()).having_lost(lost);
        predictions.extend(vectors.into_iter().zip(encoded).map(prediction));
    }
    Ok(predictions)
}
