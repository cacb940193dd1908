//! A run that is ready to start.

use super::samples::Probes;
use super::spec::RunSpec;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::model::has_dropout;
use crate::network::Model;
use crate::tasks::{Dataset, Records};
use crate::terminal::size;
use crate::train::memory::{self, Estimate};
use crate::train::{Examples, Observer, Report, Reward, Trainer};

/// What a run leaves.
#[derive(Debug)]
#[non_exhaustive]
pub struct Trained {
    /// With its adapter.
    pub model: Model,
    /// How it ended, and its losses.
    pub report: Report,
    /// Its settings, with the values that it derived.
    pub spec: RunSpec,
}

pub(crate) struct Job {
    pub(crate) trainer: Trainer,
    pub(crate) model: Model,
    pub(crate) dataset: Dataset,
    pub(crate) held_out: Option<Dataset>,
    pub(crate) rewards: Vec<Reward<'static>>,
    pub(crate) checkpointing: bool,
    pub(crate) probes: Option<Probes>,
}

impl Job {
    pub(crate) fn estimate(&self, checkpoint: &Checkpoint) -> Result<Estimate> {
        let data = (&self.dataset, self.held_out.as_ref());
        Estimate::new(&self.trainer, (&self.model, checkpoint), data, self.checkpointing)
    }

    /// Splits its batches, and then turns on checkpointing, as far as the memory calls for. Says what it has done.
    pub(super) fn fit_in_memory(&mut self, checkpoint: &Checkpoint) -> Result<Option<String>> {
        let Some(available) = memory::available().filter(|_| self.model.device().is_cpu()) else { return Ok(None) };
        let (whole, was_checkpointing) = (self.trainer.settings().batch_size, self.checkpointing);
        // Dropout draws its masks for each batch, so a split would give others.
        let drops = self.dataset.objective().records() == Records::Supervised
            && (self.model.facts().has_dropout || has_dropout(&self.model));
        let may_split = !drops && self.dataset.objective().records() != Records::Marked;
        let halved = |&size: &usize| (may_split && size > 1).then(|| size.div_ceil(2));
        let sizes = || std::iter::successors(Some(whole), halved);
        for (size, checkpointing) in
            [was_checkpointing, true].into_iter().flat_map(|on| sizes().map(move |size| (size, on)))
        {
            (self.trainer.micro_batch, self.checkpointing) = ((size < whole).then_some(size), checkpointing);
            if self.estimate(checkpoint)?.fits_in(available) {
                break;
            }
        }
        let split = self
            .trainer
            .micro_batch
            .map(|size| format!("gradient accumulation over batches of {size} in place of {whole}"));
        let means = Vec::from_iter(
            split.into_iter().chain((self.checkpointing != was_checkpointing).then(|| "checkpointing".to_owned())),
        );
        let said = format!(
            "only {} is available, so the run uses {}; the result is the same",
            size(available),
            means.join(", and ")
        );
        Ok((!means.is_empty()).then_some(said))
    }

    pub(crate) fn train(&mut self, observer: &mut dyn Observer) -> Result<Report> {
        let held_out = self.held_out.as_ref().map(|held_out| examples(held_out, &self.rewards, false)).transpose()?;
        let mut examples = examples(&self.dataset, &self.rewards, self.checkpointing)?;
        if let Some(probes) = &self.probes {
            // A record that cannot be answered, such as one that fills the context, is no fault of the run.
            examples.samples = Some(Box::new(|model| crate::ops::exactly(|| probes.samples(model)).ok()));
        }
        self.trainer.run(&mut self.model, &examples, held_out.as_ref(), observer)
    }
}

pub(crate) fn examples<'a>(
    dataset: &'a Dataset,
    rewards: &'a [Reward<'_>],
    checkpointing: bool,
) -> Result<Examples<'a, Model>> {
    match dataset.objective().records() {
        Records::Sampled => Examples::from_rewards(dataset, rewards, checkpointing),
        _ => Ok(Examples::from_dataset(dataset, checkpointing)),
    }
}
