//! Data sets as the trainer's examples.

use std::rc::Rc;

use super::examples::{Examples, Regime};
use super::trainer::Trainer;
use crate::error::{Error, Result};
use crate::model::{DEFAULT_ADAPTER, LoraOps};
use crate::network::Model;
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
        let start = (dataset.objective() != Objective::Sft).then(|| reference.clone());
        let loss =
            move |model: &Model, indices: &[usize], _| dataset.loss_against(&reference, model, indices, checkpointing);
        Self::with_loss(dataset.len(), loss).described_by(dataset, start)
    }

    /// Scores preferences against `reference`, and not against the base. Returns its checksum, as an adapter remembers it.
    pub(crate) fn refer_to(&self, reference: &Model) -> Result<Option<String>> {
        Ok((self.begin)(reference)?.map(|checksum| format!("{checksum:016x}")))
    }

    pub(super) fn described_by(mut self, dataset: &'a Dataset, reference: Option<Rc<Reference>>) -> Self {
        self.is_from_text = dataset.is_from_text();
        self.judge = Box::new(|outputs, scores| dataset.score(outputs, scores));
        self.usage = dataset.usage().clone();
        self.settings = dataset.settings();
        self.regime = match dataset.objective().records() {
            Records::Supervised => Regime::Supervised,
            Records::Marked => Regime::ComparedInFixedBatches,
            Records::Pairs | Records::Sampled => Regime::Compared,
        };
        if let Some(reference) = reference {
            self.begin = Box::new(move |model| reference.hold(model));
        }
        self.fingerprint(format_args!("{:016x}", dataset.fingerprint()))
    }
}

impl Trainer {
    /// Sets the rate and the batch size that `lora train` takes by default for `objective`.
    pub fn defaults_for(self, objective: Objective) -> Self {
        self.lr(objective.entry().lr).batch_size(objective.entry().batch_size)
    }

    /// Refuses settings with which `model` could learn nothing from `dataset`.
    pub(crate) fn check_can_learn(&self, model: &Model, dataset: &Dataset) -> Result<()> {
        let (least, config) = (dataset.least_batch(), model.adapter_config(DEFAULT_ADAPTER));
        if self.settings.batch_size < least {
            let why = "these records learn from the others in their batch, so a batch of one teaches nothing";
            return Err(Error::invalid(format!("{why}; {BATCH_SIZE} must be at least {least}")));
        }
        if config.is_some_and(|config| config.alpha == 0.0 && config.alpha_pattern.is_empty()) {
            let why = "alpha is 0, which scales the adapter's update to nothing, so it cannot learn";
            return Err(Error::invalid(format!("{why}; leave out {ALPHA} for twice the rank")));
        }
        Ok(())
    }
}
