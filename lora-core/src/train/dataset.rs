//! Data sets as the trainer's examples.

use std::rc::Rc;

use candle_core::{Module, Tensor};

use super::examples::{Examples, Regime};
use super::trainer::Trainer;
use crate::config::USUAL_ALPHA;
use crate::error::{Error, Result};
use crate::model::{DEFAULT_ADAPTER, LoraOps};
use crate::network::{Model, any_tokens};
use crate::setting::{ALPHA, BATCH_SIZE};
use crate::tasks::{Dataset, Objective, Records, Reference};

impl<'a> Examples<'a, Model> {
    /// The records or images of `dataset`, with the loss of its task and objective.
    ///
    /// With `checkpointing`, each block's activations are computed again in the backward pass instead of being kept.
    ///
    /// The reference of preferences is the model as a run on these examples starts, and until then the model's base.
    pub fn from_dataset(dataset: &'a Dataset, checkpointing: bool) -> Self {
        let reference = Rc::<Reference>::default();
        let start = (dataset.objective() != Objective::Sft && dataset.teacher().is_none()).then(|| reference.clone());
        let loss = move |model: &Model, indices: &[usize], at_once, checkpointing| {
            dataset.loss_against(&reference, model, (indices, at_once), checkpointing)
        };
        let of_batch = loss.clone();
        let mut examples = Self::with_loss(dataset.len(), move |model, indices, occasion| {
            of_batch(model, indices, occasion.at_once, checkpointing)
        });
        // A fault shows in any example, and the shortest cost least.
        examples.checked_loss = Some(Box::new(move |model, indices, must_checkpoint| {
            let mut indices = indices.to_vec();
            indices.sort_by_key(|&index| (dataset.supervised(index) == 0, dataset.tokens(index)));
            indices.truncate(dataset.least_batch().max(1));
            Ok(loss(model, &indices, usize::MAX, checkpointing || must_checkpoint)?.mean)
        }));
        examples.described_by(dataset, start)
    }

    pub(super) fn described_by(mut self, dataset: &'a Dataset, reference: Option<Rc<Reference>>) -> Self {
        self.is_from_text = dataset.is_from_text();
        self.judge = Box::new(|outputs, scores| dataset.score(outputs, scores));
        self.usage = dataset.usage().clone();
        self.settings = dataset.settings();
        self.regime = match dataset.objective().records() {
            _ if dataset.pools_batches() => Regime::Pooled,
            Records::Supervised => Regime::Supervised,
            Records::Marked => Regime::ComparedInFixedBatches,
            Records::Pairs | Records::Sampled => Regime::Compared,
        };
        self.class_weights = dataset.class_weights().map(|weights| format!("{weights:?}"));
        // These objectives hold a part constant on purpose, so only the model's own gradient is checked.
        if matches!(dataset.objective().records(), Records::Marked | Records::Sampled) {
            self.checked_loss = Some(Box::new(|model, _, _| loss_of_any_text(model)));
        }
        if let Some(reference) = reference {
            self.begin = Box::new(move |model| reference.hold(model));
        }
        self.fingerprint(format_args!("{:016x}", dataset.fingerprint()))
    }
}

fn loss_of_any_text(model: &Model) -> Result<Tensor> {
    let decoder = model.task().decoder().ok_or_else(|| Error::invalid("the model writes no text"))?;
    let ids = any_tokens(model, 0, 9)?;
    let hidden = decoder.hidden_states(&ids.narrow(0, 0, 8)?, &model.pass(false))?;
    Ok(crate::ops::cross_entropy(&decoder.head().forward(&hidden)?, &ids.narrow(0, 1, 8)?)?)
}

impl Trainer {
    /// Refuses settings with which `model` could learn nothing from `dataset`.
    pub(crate) fn check_can_learn(&self, model: &Model, dataset: &Dataset) -> Result<()> {
        let (least, config) = (dataset.least_batch(), model.adapter_config(DEFAULT_ADAPTER));
        if self.settings.batch_size.saturating_mul(if dataset.pools_batches() { self.settings.grad_accum } else { 1 })
            < least
        {
            let why = "these records learn from the others in their batch, so a batch of one teaches nothing";
            return Err(Error::invalid(format!("{why}; {BATCH_SIZE} must be at least {least}")));
        }
        if config.is_some_and(|config| config.alpha == 0.0 && config.alpha_pattern.is_empty()) {
            let why = "alpha is 0, which scales the adapter's update to nothing, so it cannot learn";
            return Err(Error::invalid(format!("{why}; leave out {ALPHA} for {USUAL_ALPHA}")));
        }
        Ok(())
    }
}
