//! Packs examples into one pass through the model, and takes the loss.

use candle_core::{D, Device, Tensor};

use super::Dataset;
use super::example::{Example, IGNORED};
use crate::error::{Error, Result};
use crate::ops::{self, Packing};
use crate::task::{CausalLm, Loss, Model, Pass, Task};

impl Dataset {
    /// The mean cross-entropy over the targets of the examples at `indices`, run as one batch with no padding.
    ///
    /// With `checkpointing`, the backward pass computes each block's activations again. To score without a backward
    /// pass, call this inside [`ops::no_grad`].
    pub fn loss(&self, model: &Model, indices: &[usize], checkpointing: bool) -> Result<Loss> {
        if indices.is_empty() || indices.iter().any(|&index| index >= self.len()) {
            return Err(Error::invalid(format!("a batch needs one or more indices below {}", self.len())));
        }
        let batch: Vec<&Example> = indices.iter().map(|&index| self.example(index)).collect();
        let device = model.device();
        let (mean, correct) = match (model.task(), batch[0]) {
            (Task::CausalLm(decoder), Example::Sequence { .. }) => {
                (next_token_loss(decoder, &batch, checkpointing, device)?, None)
            }
            (Task::TextClassifier(classifier), Example::Text { .. }) => {
                let (ids, pass) = pack(batch.iter().map(|example| example.ids()), device)?;
                class_loss(&classifier.logits(&ids, &pass.checkpointing(checkpointing))?, &batch)?
            }
            #[cfg(feature = "image")]
            (Task::ImageClassifier(classifier), Example::Image { .. })
                if let Some(processor) = &self.contents.processor =>
            {
                let paths = batch.iter().filter_map(|example| match example {
                    Example::Image { path, .. } => Some(path.as_path()),
                    _ => None,
                });
                let (pixels, pass) = processor.batch(&paths.collect::<Vec<_>>(), model)?;
                class_loss(&classifier.logits(&pixels, &pass.checkpointing(checkpointing))?, &batch)?
            }
            _ => return Err(Error::invalid("this data set was loaded for another kind of model")),
        };
        let loss = Loss::mean_over(mean, batch.iter().map(|example| example.supervised()).sum());
        Ok(Loss { correct, ..loss.tokens(batch.iter().map(|example| example.tokens()).sum()) })
    }
}

/// Lays sequences end to end.
pub(super) fn pack<'a>(sequences: impl Iterator<Item = &'a [u32]> + Clone, device: &Device) -> Result<(Tensor, Pass)> {
    let packing = Packing::new(sequences.clone().map(<[u32]>::len));
    Ok((Tensor::from_iter(sequences.flatten().copied(), device)?, Pass::new(packing)))
}

fn next_token_loss(decoder: &dyn CausalLm, batch: &[&Example], checkpointing: bool, device: &Device) -> Result<Tensor> {
    let (mut inputs, mut rows, mut targets) = (Vec::new(), Vec::new(), Vec::new());
    let mut offset = 0;
    for example in batch {
        let Example::Sequence { ids, labels, .. } = example else { continue };
        let mut needed = 0;
        for (position, &label) in labels.iter().enumerate().filter(|&(_, &label)| label != IGNORED) {
            rows.push((offset + position - 1) as u32);
            targets.push(label);
            needed = position;
        }
        // Attention looks only backwards, so the last target and all that follows it cannot change the loss.
        inputs.push(&ids[..needed]);
        offset += needed;
    }
    let (ids, pass) = pack(inputs.into_iter(), device)?;
    let rows = (rows.len() < offset).then(|| Tensor::new(rows, device)).transpose()?;
    let pass = pass.checkpointing(checkpointing).scoring(rows);
    let mut hidden = decoder.hidden_states(&ids, &pass)?;
    if hidden.dim(0)? == offset {
        hidden = pass.scored_tokens(&hidden)?;
    }
    Ok(decoder.head().cross_entropy(&hidden, &Tensor::new(targets, device)?)?)
}

fn class_loss(logits: &Tensor, batch: &[&Example]) -> Result<(Tensor, Option<usize>)> {
    let classes: Vec<u32> = batch.iter().filter_map(|example| example.class()).collect();
    let best: Vec<u32> = logits.detach().argmax(D::Minus1)?.to_vec1()?;
    let correct = best.iter().zip(&classes).filter(|(best, class)| best == class).count();
    Ok((ops::cross_entropy(logits, &Tensor::new(classes, logits.device())?)?, Some(correct)))
}
