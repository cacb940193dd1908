//! A run that is ready to start, and what the command says of it.

use super::objective_flags::{self, examples};
use super::output::Output;
use super::progress::TrainingProgress;
use crate::checkpoint::Checkpoint;
use crate::data::Dataset;
use crate::error::Result;
use crate::model::LoraOps;
use crate::network::Model;
use crate::terminal::{counted, with_commas};
use crate::train::{Ending, Report, Reward, Trainer};

/// A run that has been checked and is ready to start.
pub(super) struct Job {
    pub(super) trainer: Trainer,
    pub(super) model: Model,
    pub(super) dataset: Dataset,
    pub(super) held_out: Option<Dataset>,
    pub(super) rewards: Vec<Reward<'static>>,
}

impl Job {
    pub(super) fn describe(&self, checkpoint: &Checkpoint, output: &Output) -> Result<()> {
        let (architecture, parameters) = (self.model.architecture(), with_commas(checkpoint.parameter_count()));
        output.note("Model", format!("{} ({architecture}, {parameters} parameters)", checkpoint.name()));
        self.model.task_name().iter().for_each(|task| output.note("Task", task));
        objective_flags::note(&self.dataset, output);
        let summary = self.model.summary()?;
        let (layers, trained) = (counted(summary.layers().len(), "layer"), summary.trainable_parameters());
        let share = 100.0 * trained as f64 / summary.total_parameters() as f64;
        output.note("Adapter", format!("{layers}, {} trainable parameters ({share:.2}%)", with_commas(trained)));
        output.note("Data", self.dataset.stats());
        self.held_out.iter().for_each(|held_out| output.note("Held out", held_out.stats()));
        Ok(())
    }

    pub(super) fn train(&mut self, checkpointing: bool, output: &Output) -> Result<Report> {
        let mut progress = TrainingProgress::new(&self.model, &self.dataset, output);
        let held_out = self.held_out.as_ref().map(|held_out| examples(held_out, &self.rewards, false)).transpose()?;
        let examples = examples(&self.dataset, &self.rewards, checkpointing)?;
        let report = self.trainer.run(&mut self.model, &examples, held_out.as_ref(), &mut progress)?;

        let pace = progress.finish().map(|pace| format!(" ({pace})")).unwrap_or_default();
        let loss = report.loss().map(|loss| format!("; last loss {loss:.4}")).unwrap_or_default();
        let (heading, reason) = match report.ending() {
            Ending::Finished => ("Trained", ""),
            Ending::OutOfPatience => ("Stopped", "early, with no more improvement, after "),
            Ending::Interrupted => ("Stopped", "after "),
        };
        output.note(heading, format!("{reason}{}{pace}{loss}", counted(report.steps(), "step")));
        Ok(report)
    }
}
