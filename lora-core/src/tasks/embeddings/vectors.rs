//! Embeds any number of texts in bounded memory.

use std::num::NonZeroUsize;
use std::sync::Arc;

use candle_core::{DType, Tensor, bail};

use super::pooling::normalised;
use crate::error::{Error, Result};
use crate::heads::Recipe;
use crate::network::{Model, Pass, Task};
use crate::setting::TRUNCATE_DIM;
use crate::tasks::parts::in_parts;
use crate::tasks::prediction::{Answer, Prediction, rows};
use crate::tasks::{Encoder, Input, Sequence};
use crate::tokenizer::{Chat, Tokenizer};

/// Outside training, so many tokens go through the model together.
pub(super) const TOKENS_AT_ONCE: usize = 2048;

/// A text's tokens, and how many at its start the pooling leaves out.
pub(super) type Prompted<'a> = (&'a Sequence, usize);

impl Recipe {
    /// The checkpoint's, as the user's options change it.
    pub(super) fn of(encoder: &Encoder<'_>) -> Result<Self> {
        let (recipe, wanted) =
            (Self::read(encoder.checkpoint)?.with_dense(encoder.checkpoint)?, encoder.options.truncate_dim);
        let kept = wanted
            .map(|size| NonZeroUsize::new(size).ok_or_else(|| Error::setting(TRUNCATE_DIM, "must be at least 1")));
        Ok(Self { kept_dimensions: kept.transpose()?.or(recipe.kept_dimensions), ..recipe })
    }

    /// The most tokens of a text.
    pub(super) fn limit(&self, encoder: &Encoder<'_>) -> usize {
        encoder.max_len_or(self.max_len.unwrap_or(usize::MAX))
    }

    pub(super) fn encode(&self, encoder: &Encoder<'_>, prompt: &str, text: &str) -> Result<Sequence> {
        let (tokenizer, limit) = (encoder.tokenizer()?, self.limit(encoder));
        let [prompt, text] = [prompt, text].map(|it| if self.lowercases { it.to_lowercase() } else { it.to_owned() });
        let (ids, lost) = match self.is_chat {
            true => chat_within(tokenizer, [&prompt, &text], limit)?,
            false => tokenizer.encode_within(&(prompt + &text), limit)?,
        };
        if ids.is_empty() {
            return Err(Error::invalid(
                "the text is empty, and this model puts no token around it; there is nothing to embed",
            ));
        }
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

    /// `[texts, size]` in f32, not normalised. At `most` so many tokens go through the model together.
    pub(super) fn vectors(
        &self,
        model: &Model,
        (texts, most): (&[Prompted<'_>], usize),
        pass: &Pass,
    ) -> Result<Tensor> {
        let (sequences, skipped): (Vec<_>, Vec<_>) = texts.iter().copied().unzip();
        let (poolings, skipped) = (self.poolings.clone(), Arc::<[usize]>::from(skipped));
        let pooled = in_parts(model, (&sequences, most), pass, move |model, ids, pass, range| {
            let Task::Embedder(embedder) = model.task() else { bail!("this model gives no embeddings") };
            let (states, packing) =
                (embedder.encode(ids, pass)?.to_dtype(DType::F32)?, pass.packing(ids.elem_count())?);
            let pooled = poolings.iter().map(|pooling| pooling.apply(&states, &packing, &skipped[range.clone()]));
            Tensor::cat(&pooled.collect::<candle_core::Result<Vec<_>>>()?, 1)
        })?;
        self.dense.iter().try_fold(pooled, |vectors, dense| dense.forward(&vectors))
    }
}

/// At most `limit` ids that keep the template's end, and how many were cut to fit.
fn chat_within(tokenizer: &Tokenizer, [prompt, text]: [&str; 2], limit: usize) -> Result<(Vec<u32>, usize)> {
    let ids_with = |text| {
        let chat = Chat::new([("system", prompt), ("user", text)].into_iter().skip(usize::from(prompt.is_empty())));
        let none =
            || Error::invalid("this model embeds a text as a chat, but has no chat template; copy that file too");
        tokenizer.encode(&tokenizer.template_for(&chat)?.ok_or_else(none)?.render_whole(&chat)?, false)
    };
    let mut ids = ids_with(text)?;
    let lost = ids.len().saturating_sub(limit);
    if lost > 0 {
        let (one, other) = (ids_with("a")?, ids_with("1")?);
        let end = one.iter().rev().zip(other.iter().rev()).take_while(|(one, other)| one == other).count();
        let kept = limit.saturating_sub(end);
        ids.drain(kept..kept + lost);
    }
    Ok((ids, lost))
}

pub(super) fn embed(batches: &[&[Input]], encoder: &Encoder<'_>) -> Result<Vec<Prediction>> {
    let (recipe, mut predictions) = (Recipe::of(encoder)?, Vec::new());
    let prompt = recipe.prompt(encoder.options.prompt_name.as_deref())?;
    let skipped = recipe.skipped(encoder.tokenizer()?, prompt)?;
    for batch in batches {
        let encode = |input: &Input| recipe.encode(encoder, prompt, input.single(encoder.model)?);
        let encoded = batch.iter().map(encode).collect::<Result<Vec<_>>>()?;
        let texts = Vec::from_iter(encoded.iter().map(|text| (text, skipped)));
        let vectors = recipe.vectors(encoder.model, (&texts, TOKENS_AT_ONCE), &Pass::default())?;
        let vectors = rows(&recipe.truncated(&if recipe.normalises { normalised(&vectors)? } else { vectors })?)?;
        let prediction = |(vector, text): (_, Sequence)| {
            Prediction::new(Answer::Embedding(vector), Vec::new()).having_lost(text.lost)
        };
        predictions.extend(vectors.into_iter().zip(encoded).map(prediction));
    }
    Ok(predictions)
}
