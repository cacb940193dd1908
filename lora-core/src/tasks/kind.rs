//! What every task provides.

use std::fmt::Debug;
use std::panic::{RefUnwindSafe, UnwindSafe};

use candle_core::Tensor;
use serde_json::{Map, Value};

use super::{DataOptions, Objective, Prediction, Reference, Stats};
use crate::checkpoint::Checkpoint;
use crate::config::{TaskName, Usage};
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::network::{CausalLm, Loss, Metrics, Model, Outcome, Verdict};
use crate::records::{DataFiles, Warnings};

/// A text or the path of an image, and the second text of a pair.
pub(crate) type Input<'a> = (&'a str, Option<&'a str>);

/// One task, with all that differs between tasks. Jobs and the command know tasks only through this.
pub(crate) trait TaskKind: Sync {
    /// Whether `model` was loaded for this task.
    fn is_run_by(&self, model: &Model) -> bool;

    /// What `--task` calls it. One that writes text needs no name.
    fn name(&self) -> Option<TaskName> {
        None
    }

    fn wording(&self) -> Wording;

    /// The fields by which its records are told from those of other tasks.
    #[cfg(feature = "text")]
    fn telling_fields(&self) -> &'static [&'static str] {
        &[]
    }

    /// Whether a record can be for no other task.
    #[cfg(feature = "text")]
    fn recognises(&self, _record: &crate::records::Fields, _options: &DataOptions) -> bool {
        false
    }

    /// The classes that the data names, if it is data of this task. They are needed before there is a model.
    fn classes_in(&self, _files: &DataFiles, _options: &DataOptions) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn examples(
        &self,
        files: &DataFiles,
        _reading: Reading<'_>,
        _warnings: &mut Warnings,
    ) -> Result<Box<dyn Examples>> {
        Err(crate::records::needs_feature(&files.name, self.wording().feature))
    }

    /// One prediction for each input of each batch.
    fn predict(&self, _batches: &[&[Input<'_>]], reading: Reading<'_>) -> Result<Vec<Prediction>> {
        Err(self.cannot_predict(reading.model))
    }

    /// What `predict` takes, for each record.
    #[cfg(feature = "text")]
    fn inputs(&self, _files: &DataFiles, _options: &DataOptions) -> Result<super::Inputs<String>> {
        Ok(super::Inputs::empty())
    }

    /// What `predict` guesses or leaves out for any input.
    fn doubts_of_predicting(&self, _reading: Reading<'_>) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn cannot_predict(&self, model: &Model) -> Error {
        Error::invalid(match self.decoder(model) {
            Some(_) => "this model writes text and has no classes; use `lora generate`".to_owned(),
            None => format!("this model needs the `{}` feature of lora-core", self.wording().feature),
        })
    }

    /// What each record asks of a model that writes text.
    #[cfg(feature = "text")]
    fn questions(&self, files: &DataFiles, options: &DataOptions) -> Result<super::Inputs<super::Question>> {
        files.questions(options)
    }

    /// How an answer starts, unless it just goes on from its prompt.
    #[cfg(feature = "text")]
    fn opening(&self, _asking: super::Asking<'_>) -> Result<Option<super::Opening>> {
        Ok(None)
    }

    /// Whether its decoder reads an encoder's output.
    fn has_encoder(&self) -> bool {
        false
    }

    /// Whether its answers are scored by their word error rate.
    fn transcribes(&self) -> bool {
        false
    }

    /// The model as one that writes text, if it does.
    fn decoder<'a>(&self, _model: &'a Model) -> Option<&'a dyn CausalLm> {
        None
    }

    /// The metrics of a score in words, each after a comma.
    fn describe_metrics(&self, _metrics: &Metrics) -> String {
        String::new()
    }

    /// What a final score's loss tells besides, after a comma.
    fn describe_loss(&self, _loss: f64) -> String {
        String::new()
    }

    /// Records the model's head in the `config.json` of a merged folder.
    fn record_head(&self, _model: &Model, _config: &mut Map<String, Value>) {}

    /// The checkpoint's further files that a merged folder needs.
    fn further_files(&self, _checkpoint: &Checkpoint) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Whether transformers computes the same once a merge has parted layers that shared a weight.
    fn can_untie(&self) -> bool {
        true
    }

    /// How many positions go through the model for each token that the examples count.
    fn positions_per_token(&self, _checkpoint: &Checkpoint) -> f64 {
        1.0
    }
}

/// How messages speak of a task.
pub(crate) struct Wording {
    /// What the examples count as tokens.
    pub(crate) tokens: &'static str,
    /// One of the things that the loss is a mean of.
    pub(crate) target: &'static str,
    /// The command that uses an adapter, and the input that it takes.
    pub(crate) usage: [&'static str; 2],
    /// The cargo feature that reads its data.
    pub(super) feature: &'static str,
}

/// What data is read for, and with.
#[derive(Clone, Copy)]
pub(crate) struct Reading<'a> {
    pub(super) model: &'a Model,
    pub(super) checkpoint: &'a Checkpoint,
    pub(super) options: &'a DataOptions,
}

/// All that a task read from its files, in the form that its model takes.
pub(crate) trait Examples: Debug + Send + Sync + UnwindSafe + RefUnwindSafe {
    /// How many there are, and how much of the input was left out.
    fn counts(&self) -> (usize, usize);

    fn size(&self, index: usize) -> Size;

    /// How many of a batch's tokens go through `model`.
    #[cfg(feature = "cli")]
    fn tokens_run(&self, _model: &Model, batch: &[usize]) -> usize {
        batch.iter().map(|&index| self.size(index).tokens).sum()
    }

    /// Adds all that the model sees of an example to a hash. Saved runs hold that hash, so this must not change.
    fn feed(&self, index: usize, hash: &mut Fnv);

    /// The mean loss of one batch with its metrics, or `None` if `model` is one of another task.
    fn loss(&self, model: &Model, batch: &[usize], checkpointing: bool) -> Result<Option<Loss>>;

    /// The same for an objective that has a reference, and that may draw on the other examples of the batch's data set.
    fn loss_against(
        &self,
        _: (&Reference, &[usize]),
        model: &Model,
        batch: &[usize],
        checkpointing: bool,
    ) -> Result<Option<Loss>> {
        self.loss(model, batch, checkpointing)
    }

    /// For each answer of a batch, its tokens' log-probabilities, if `model` and these examples have such.
    fn log_probs(&self, _model: &Model, _batch: &[usize], _checkpointing: bool) -> Result<Option<Vec<Tensor>>> {
        Ok(None)
    }

    fn objective(&self) -> Objective {
        Objective::Sft
    }

    /// The objective's own settings, under their flags' names.
    fn settings(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// The examples as prompts, if their answers are to be sampled.
    #[cfg(feature = "text")]
    fn prompts(&self) -> Option<&super::sampling::Sampling> {
        None
    }

    /// The metrics that need the outcomes of all batches.
    fn judge(&self, _outcomes: &[Outcome]) -> Result<Verdict> {
        Ok(Verdict::default())
    }

    /// For each example, its size in words and its text with the targets marked.
    fn preview(&self, indices: &[usize]) -> Result<Vec<[String; 2]>>;

    /// One line on the examples at `indices`, of which `stats` has the counts.
    fn describe(&self, indices: &[usize], stats: &Stats) -> String;

    /// The tokens that end these examples, and that `model` with its adapter can never write.
    fn untrained_end_tokens(&self, _model: &Model) -> Result<Vec<u32>> {
        Ok(Vec::new())
    }

    /// The fewest examples that a batch needs to teach anything.
    fn least_batch(&self) -> usize {
        1
    }

    fn origin(&self) -> Origin {
        Origin::default()
    }

    /// What an adapter that trains on these examples should remember of them.
    fn usage(&self) -> Usage {
        Usage::default()
    }

    /// The names of the classes, and the class of each example, if examples have one.
    fn classes(&self) -> Option<(Vec<String>, Vec<u32>)> {
        None
    }

    /// The records that the examples at `indices` came from, which may have to be read again.
    fn records(&self, indices: &[usize], files: &DataFiles, options: &DataOptions) -> Result<Vec<Map<String, Value>>>;
}

/// What the examples depend on beside their files.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Origin {
    /// How text is read and tokenised, which a later release may correct.
    pub(crate) is_interpreted: bool,
    pub(crate) has_chats: bool,
    /// The date, which some chat templates write into the prompt.
    pub(crate) is_dated: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Size {
    pub(super) tokens: usize,
    pub(super) supervised: usize,
    /// The tokens that the length limit cut off.
    pub(super) lost: usize,
    /// Whether it is a further example of the same record as the one before.
    pub(super) continues: bool,
}
