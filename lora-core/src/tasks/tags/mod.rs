//! Giving each word a tag, which makes entities of the words.

#[cfg(feature = "text")]
mod entities;
#[cfg(feature = "text")]
mod examples;
#[cfg(feature = "text")]
mod predict;
#[cfg(feature = "text")]
mod records;
#[cfg(feature = "text")]
mod spans;

use serde_json::{Map, Value};

#[cfg(feature = "text")]
pub(super) use self::records::spans_of;
use super::classes;
use super::kind::{TaskKind, Wording};
#[cfg(feature = "text")]
use super::{DataFiles, DataOptions};
use crate::config::TaskName;
use crate::error::Result;
use crate::network::{Metrics, Model, Network, Task, TokenEncoder};
use crate::registry::Loader;

impl Loader {
    /// Finishes the load of a model that gives each token the logits of its tags.
    pub fn tagger(&self, model: impl TokenEncoder + Clone + 'static) -> Result<Model> {
        let network = Network::new(model, |model| Task::Tagger(model));
        self.finish(network, self.classifier_conventions()?.task_type("TOKEN_CLS"), Some(TaskName::Tag))
    }
}

fn tagger(model: &Model) -> Option<&dyn TokenEncoder> {
    if let Task::Tagger(tagger) = model.task() { Some(tagger) } else { None }
}

pub(super) struct Tags;

impl TaskKind for Tags {
    fn is_run_by(&self, model: &Model) -> bool {
        tagger(model).is_some()
    }

    fn name(&self) -> Option<TaskName> {
        Some(TaskName::Tag)
    }

    fn wording(&self) -> Wording {
        Wording { tokens: "tokens", target: "word", usage: ["predict", "TEXT"], feature: "text" }
    }

    #[cfg(feature = "text")]
    fn telling_fields(&self) -> &'static [&'static str] {
        &["tokens", "entities", "spans"]
    }

    #[cfg(feature = "text")]
    fn recognises(&self, record: &crate::records::Fields, options: &DataOptions) -> bool {
        records::Schema::new(options, Vec::new()).fits(record)
    }

    #[cfg(feature = "text")]
    fn classes_in(&self, files: &DataFiles, options: &DataOptions) -> Result<Vec<String>> {
        records::Schema::new(options, Vec::new()).tags_in(files)
    }

    #[cfg(feature = "text")]
    fn examples(
        &self,
        files: &DataFiles,
        reading: super::Reading<'_>,
        warnings: &mut super::Warnings,
    ) -> Result<Box<dyn super::kind::Examples>> {
        Ok(Box::new(examples::Sentences::read(files, reading, warnings)?))
    }

    #[cfg(feature = "text")]
    fn predict(
        &self,
        batches: &[&[super::kind::Input<'_>]],
        reading: super::Reading<'_>,
    ) -> Result<Vec<super::Prediction>> {
        predict::entities(batches, reading)
    }

    #[cfg(feature = "text")]
    fn inputs(&self, files: &DataFiles, options: &DataOptions) -> Result<super::Inputs<String>> {
        records::inputs(files, options)
    }

    fn describe_metrics(&self, metrics: &Metrics) -> String {
        classes::describe_metrics(metrics)
    }

    fn record_head(&self, model: &Model, config: &mut Map<String, Value>) {
        classes::record_head(config, &model.labels(), "ForTokenClassification", None);
    }
}
