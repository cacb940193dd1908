//! A model that gives a number to a prompt with its answer, as a reward.

use std::path::Path;

use super::Answer;
use crate::checkpoint::LoadOptions;
use crate::config::TaskName;
use crate::error::{Error, Result};
use crate::network::Model;
use crate::open::ModelFiles;
use crate::registry::ArchRegistry;
use crate::setting::TASK;
use crate::tasks::{DataOptions, Input, predict_inputs};

const BATCH_SIZE: usize = 8;

pub(super) struct RewardModel {
    pub(super) files: ModelFiles,
    model: Model,
}

impl RewardModel {
    /// `location` is an adapter that names its base, or a whole model.
    pub(super) fn load(location: &Path, options: LoadOptions) -> Result<Self> {
        let files = ModelFiles::open_either(None, location)?;
        // The files of other trainers do not tell a reward model from a regression.
        let task = "reward".parse::<TaskName>().ok().filter(|_| files.usage().task.is_none());
        let fix = format!("train one with {TASK} reward");
        let model = files.load(&ArchRegistry::linked()?, options.task(task));
        match model.map_err(|cause| Error::invalid(format!("is no reward model that loads ({cause}); {fix}")))? {
            model if model.task_name().is_some_and(|task| task.like() == TaskName::Regress) => {
                Ok(Self { files, model })
            }
            model => Err(Error::invalid(format!("this model does {}, and gives no one number; {fix}", model.task()))),
        }
    }

    pub(super) fn score(&self, answers: &[Answer<'_>]) -> Result<Vec<Option<f64>>> {
        let inputs =
            Vec::from_iter(answers.iter().map(|answer| Input::from(answer.prompt.asked.answered(answer.text()))));
        let scored = predict_inputs(&self.model, &self.files.checkpoint, &inputs, &DataOptions::default(), BATCH_SIZE)?;
        Ok(scored.iter().map(|prediction| prediction.value().map(f64::from)).collect())
    }
}
