//! A run that is ready to start.

use super::spec::RunSpec;
use crate::error::Result;
use crate::network::Model;
use crate::tasks::{Dataset, Records};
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
}

impl Job {
    pub(crate) fn train(&mut self, observer: &mut dyn Observer) -> Result<Report> {
        let held_out = self.held_out.as_ref().map(|held_out| examples(held_out, &self.rewards, false)).transpose()?;
        let examples = examples(&self.dataset, &self.rewards, self.checkpointing)?;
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
