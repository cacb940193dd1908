//! Classifies texts and image files.

use candle_core::{DType, Tensor};

use super::DataOptions;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::ops;
use crate::task::{Model, Task};

/// A classifier's answer for one input.
#[derive(Debug, Clone)]
pub struct Prediction {
    label: String,
    logits: Vec<f32>,
}

impl Prediction {
    /// The name of the class with the highest logit.
    pub fn label(&self) -> &str {
        &self.label
    }

    /// One logit for each of the model's classes.
    pub fn logits(&self) -> &[f32] {
        &self.logits
    }
}

/// Classifies each of `inputs`: texts for a text classifier, paths of image files for an image classifier.
#[cfg_attr(not(feature = "text"), allow(unused_variables))]
pub fn predict(
    model: &Model,
    checkpoint: &Checkpoint,
    inputs: &[impl AsRef<str>],
    options: &DataOptions,
    batch_size: usize,
) -> Result<Vec<Prediction>> {
    let inputs: Vec<&str> = inputs.iter().map(AsRef::as_ref).collect();
    let in_batches = |logits: &dyn Fn(&[&str]) -> Result<Tensor>| {
        let mut predictions = Vec::with_capacity(inputs.len());
        for batch in inputs.chunks(batch_size.max(1)) {
            let rows: Vec<Vec<f32>> = ops::no_grad(|| logits(batch))?.to_dtype(DType::F32)?.to_vec2()?;
            let labels = model.labels();
            predictions.extend(rows.into_iter().map(|logits| prediction(logits, &labels)));
        }
        Ok(predictions)
    };
    match model.task() {
        Task::CausalLm(_) => Err(Error::invalid("this model writes text and has no classes; use `lora generate`")),
        #[cfg(feature = "text")]
        Task::TextClassifier(classifier) => {
            let tokenizer = super::Tokenizer::required(checkpoint)?;
            let max_len = options.token_limit(classifier.context_len());
            in_batches(&|batch| {
                let encode = |text: &&str| {
                    let (ids, _) = tokenizer.encode_within(text, max_len)?;
                    super::text::check_vocabulary(&ids, model)?;
                    Ok(ids)
                };
                let sequences = batch.iter().map(encode).collect::<Result<Vec<_>>>()?;
                let (ids, pass) = super::loss::pack(sequences.iter().map(Vec::as_slice), model.device())?;
                Ok(classifier.logits(&ids, &pass)?)
            })
        }
        #[cfg(feature = "image")]
        Task::ImageClassifier(classifier) => {
            let processor = super::images::Processor::from_checkpoint(checkpoint)?;
            in_batches(&|batch| {
                let (pixels, pass) = processor.batch(&batch.iter().map(AsRef::as_ref).collect::<Vec<_>>(), model)?;
                Ok(classifier.logits(&pixels, &pass)?)
            })
        }
        #[cfg(not(all(feature = "text", feature = "image")))]
        _ => Err(Error::invalid("this model needs the `text` or `image` feature of lora-core")),
    }
}

fn prediction(logits: Vec<f32>, labels: &[String]) -> Prediction {
    let best = (0..logits.len()).rev().max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap_or(0);
    Prediction { label: labels.get(best).cloned().unwrap_or_else(|| format!("LABEL_{best}")), logits }
}
