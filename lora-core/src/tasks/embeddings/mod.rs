//! Giving each text a vector, which lies near those of the texts that belong with it.

#[cfg(feature = "text")]
mod examples;
#[cfg(feature = "text")]
mod pooling;
#[cfg(feature = "text")]
mod ranking;
mod recipe;
#[cfg(feature = "text")]
mod records;
#[cfg(feature = "text")]
mod vectors;

use super::kind::{TaskKind, Wording};
#[cfg(feature = "text")]
use super::{DataFiles, DataOptions};
use crate::checkpoint::Checkpoint;
use crate::config::TaskName;
use crate::error::Result;
use crate::network::{Metrics, Model, Network, Task, TokenEncoder};
use crate::registry::Loader;

impl Loader {
    /// Finishes the load of a model whose states are pooled into one vector for each text, as the checkpoint's files
    /// of sentence-transformers say. Build it from [`var_builder_within`](Self::var_builder_within).
    pub fn embedder(&self, model: impl TokenEncoder + Clone + 'static) -> Result<Model> {
        let network = Network::new(model, |model| Task::Embedder(model));
        self.finish(network, self.head.clone().task_type("FEATURE_EXTRACTION"), Some(TaskName::Embed))
    }
}

fn embedder(model: &Model) -> Option<&dyn TokenEncoder> {
    if let Task::Embedder(embedder) = model.task() { Some(embedder) } else { None }
}

pub(super) struct Embeddings;

impl TaskKind for Embeddings {
    fn is_run_by(&self, model: &Model) -> bool {
        embedder(model).is_some()
    }

    fn name(&self) -> Option<TaskName> {
        Some(TaskName::Embed)
    }

    fn wording(&self) -> Wording {
        Wording { tokens: "tokens", target: "anchor", usage: ["embed", "TEXT"], feature: "text" }
    }

    #[cfg(feature = "text")]
    fn telling_fields(&self) -> &'static [&'static str] {
        &records::POSITIVES
    }

    #[cfg(feature = "text")]
    fn recognises(&self, record: &crate::records::Fields, options: &DataOptions) -> bool {
        let label = super::classes::labels::field(record, options);
        records::has_positive(record) && crate::records::values::find(record, label).is_none()
    }

    #[cfg(feature = "text")]
    fn examples(
        &self,
        files: &DataFiles,
        reading: super::Reading<'_>,
        warnings: &mut super::Warnings,
    ) -> Result<Box<dyn super::kind::Examples>> {
        Ok(Box::new(examples::Matches::read(files, reading, warnings)?))
    }

    #[cfg(feature = "text")]
    fn predict(
        &self,
        batches: &[&[super::kind::Input<'_>]],
        reading: super::Reading<'_>,
    ) -> Result<Vec<super::Prediction>> {
        vectors::embed(batches, reading)
    }

    #[cfg(feature = "text")]
    fn doubts_of_predicting(&self, reading: super::Reading<'_>) -> Result<Vec<String>> {
        Ok(recipe::Recipe::read(reading.checkpoint)?.doubts(reading.options.prompt_name.is_none()))
    }

    #[cfg(feature = "text")]
    fn inputs(&self, files: &DataFiles, options: &DataOptions) -> Result<super::Inputs<String>> {
        super::Inputs::texts(files, options)
    }

    fn describe_metrics(&self, metrics: &Metrics) -> String {
        metrics.iter().rev().map(|(name, value)| format!(", {name} {value:.4}")).collect()
    }

    fn further_files(&self, checkpoint: &Checkpoint) -> Result<Vec<String>> {
        Ok(recipe::Recipe::read(checkpoint)?.files)
    }
}
