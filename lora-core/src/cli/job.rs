//! What the command says of a run.

use super::output::Output;
use super::progress::TrainingProgress;
use crate::checkpoint::Checkpoint;
use crate::data::Dataset;
use crate::error::Result;
use crate::model::LoraOps;
use crate::runs::Job;
use crate::setting::OBJECTIVE;
use crate::terminal::{counted, with_commas};
use crate::train::{Ending, Report};

/// Says the data's format, what it was taken for unless that is supervised training, and the values of that's own settings.
pub(super) fn note_settings(dataset: &Dataset, output: &Output) {
    dataset.format_in_words().iter().for_each(|format| output.note("Format", format));
    let shown = |(setting, value): (_, String)| if setting == OBJECTIVE { value } else { format!("{setting} {value}") };
    let settings = Vec::from_iter(dataset.settings().into_iter().map(shown));
    if !settings.is_empty() {
        output.note(if dataset.settings()[0].0 == OBJECTIVE { "Objective" } else { "Settings" }, settings.join(", "));
    }
}

impl Job {
    pub(super) fn describe(&self, checkpoint: &Checkpoint, output: &Output) -> Result<()> {
        let (architecture, parameters) = (self.model.architecture(), with_commas(checkpoint.parameter_count()));
        output.note("Model", format!("{} ({architecture}, {parameters} parameters)", checkpoint.name()));
        self.model.task_name().iter().for_each(|task| output.note("Task", task));
        note_settings(&self.dataset, output);
        let summary = self.model.summary()?;
        let (layers, trained) = (counted(summary.layers().len(), "layer"), summary.trainable_parameters());
        let share = 100.0 * trained as f64 / summary.total_parameters() as f64;
        output.note("Adapter", format!("{layers}, {} trainable parameters ({share:.2}%)", with_commas(trained)));
        output.note("Data", self.dataset.stats());
        self.held_out.iter().for_each(|held_out| output.note("Held out", held_out.stats()));
        Ok(())
    }

    pub(super) fn train_showing(&mut self, output: &Output) -> Result<Report> {
        let mut progress = TrainingProgress::new(&self.model, &self.dataset, output);
        let report = self.train(&mut progress)?;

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
