//! Asks a model in the way of its task.

use std::collections::BTreeSet;

use super::encoder::Encoder;
use super::entry::TaskEntry;
use super::inputs::{Input, Inputs, Question};
use super::opening::{Asking, Opening};
use super::{DataOptions, Prediction, language_model, text_to_text};
use crate::checkpoint::Checkpoint;
use crate::config::TaskName;
use crate::error::{Error, Result};
use crate::heads::Recipe;
use crate::network::{Model, Task};
use crate::records::{DataFiles, Warnings};
use crate::setting::{
    DATA, ENCODING, MAX_LEN, PAIR, PAIR_FIELD, PROMPT, PROMPT_NAME, TEXT_FIELD, THRESHOLD, TRUNCATE_DIM,
};

impl DataFiles {
    /// Each record's prompt or chat, less its answer. In a file of plain text, each line is a prompt.
    pub fn questions(&self, options: &DataOptions) -> Result<Inputs<Question>> {
        language_model::questions::read(self, options)
    }

    /// The same for any model that writes text. For one of speech each audio file is a question, as is each image
    /// that no record names for one that sees.
    pub fn questions_for(&self, model: &Model, options: &DataOptions) -> Result<Inputs<Question>> {
        match model.task() {
            #[cfg(feature = "audio")]
            Task::SpeechToText(_) => super::speech::questions(self, options),
            _ if model.vision().is_some()
                && let Some(images) = self.images_alone()? =>
            {
                Ok(language_model::questions::about(&images, options))
            }
            _ => TaskEntry::of(model).and_then(|_| self.questions(&options.for_model(model))),
        }
    }

    /// What [`predict`] takes for `model`: each record's text, each line of plain text, or each image's path.
    pub fn inputs(&self, model: &Model, options: &DataOptions) -> Result<Inputs<String>> {
        self.inputs_for(model, options).map(Inputs::into_texts)
    }

    pub(crate) fn inputs_for(&self, model: &Model, options: &DataOptions) -> Result<Inputs<Input>> {
        (predictor(model)?.inputs)(self, options)
    }
}

fn predictor(model: &Model) -> Result<&'static TaskEntry> {
    match model.task().decoder() {
        Some(_) => Err(Error::invalid("this model writes text and has no classes; use `lora generate`")),
        None => TaskEntry::of(model),
    }
}

/// The class, labels, number, entities or embedding of each of `inputs`, which are texts or the paths of image files.
pub fn predict(
    model: &Model,
    checkpoint: &Checkpoint,
    inputs: &[impl AsRef<str>],
    options: &DataOptions,
    batch_size: usize,
) -> Result<Vec<Prediction>> {
    let inputs = Vec::from_iter(inputs.iter().map(|input| Input::new(input.as_ref(), None)));
    predict_inputs(model, checkpoint, &inputs, options, batch_size)
}

/// As [`predict`], where each text may have a second one, such as the passage that a reranker scores for a query.
pub fn predict_pairs(
    model: &Model,
    checkpoint: &Checkpoint,
    inputs: &[(&str, Option<&str>)],
    options: &DataOptions,
    batch_size: usize,
) -> Result<Vec<Prediction>> {
    let inputs = Vec::from_iter(inputs.iter().map(|&(text, pair)| Input::new(text, pair)));
    predict_inputs(model, checkpoint, &inputs, options, batch_size)
}

pub(crate) fn predict_inputs(
    model: &Model,
    checkpoint: &Checkpoint,
    inputs: &[Input],
    options: &DataOptions,
    batch_size: usize,
) -> Result<Vec<Prediction>> {
    Predictor::new(model, checkpoint, options)?.predict(inputs, batch_size)
}

/// Reads the tokenizer once, for any number of inputs.
pub(crate) struct Predictor<'a> {
    task: &'static TaskEntry,
    pub(crate) encoder: Encoder<'a>,
}

impl<'a> Predictor<'a> {
    pub(crate) fn new(model: &'a Model, checkpoint: &'a Checkpoint, options: &'a DataOptions) -> Result<Self> {
        Ok(Self { task: predictor(model)?, encoder: Encoder::new(model, checkpoint, options)? })
    }

    pub(crate) fn predict(&self, inputs: &[Input], batch_size: usize) -> Result<Vec<Prediction>> {
        let batches = Vec::from_iter(inputs.chunks(batch_size.max(1)));
        let predictions = crate::ops::no_grad(|| (self.task.predict)(&batches, &self.encoder))?;
        if predictions.len() != inputs.len() {
            let (id, made, asked) = (self.task.id, predictions.len(), inputs.len());
            return Err(Error::invalid(format!("the task {id:?} made {made} predictions for {asked} inputs")));
        }
        predictions.iter().try_for_each(Prediction::require_finite).map(|()| predictions)
    }
}

/// What [`predict`] will guess or leave out, whatever the inputs.
pub(crate) fn warnings_of_predicting(
    model: &Model,
    checkpoint: &Checkpoint,
    options: &DataOptions,
) -> Result<Vec<String>> {
    let (mut warnings, mut heeded) = (Warnings::default(), BTreeSet::from([MAX_LEN, TEXT_FIELD, PAIR_FIELD, ENCODING]));
    heeded.extend(predictor(model)?.settings.iter().map(|number| number.setting));
    heeded.extend((model.task_name() == Some(TaskName::MultiLabel)).then_some(THRESHOLD));
    if model.task_name() == Some(TaskName::Embed) {
        heeded.extend([PROMPT_NAME, TRUNCATE_DIM]);
        Recipe::read(checkpoint)?.warnings(options.prompt_name.is_none()).iter().for_each(|it| warnings.add("", it));
    }
    options.warn_of_idle(&heeded, &mut warnings);
    Ok(warnings.lines())
}

/// How an answer starts, unless it just goes on from its prompt.
pub(crate) fn opening(asking: Asking<'_>) -> Result<Option<Opening>> {
    match asking.model.task() {
        Task::TextToText(_) => text_to_text::opening(asking).map(Some),
        #[cfg(feature = "audio")]
        Task::SpeechToText(_) => super::speech::opening(asking).map(Some),
        _ => TaskEntry::of(asking.model).map(|_| None),
    }
}

/// The command that uses a model, and the input that it takes.
pub(crate) fn way_to_ask(model: &Model, has_pairs: bool) -> (&'static str, String) {
    match model.task() {
        Task::SpeechToText(_) => ("generate", format!("{DATA} AUDIO.wav")),
        Task::CausalLm(_) | Task::TextToText(_) => ("generate", format!("{PROMPT} TEXT")),
        Task::ImageClassifier(_) => ("predict", "IMAGE".to_owned()),
        _ if model.task_name() == Some(TaskName::Embed) => ("embed", "TEXT".to_owned()),
        _ if has_pairs => ("predict", format!("TEXT {PAIR} TEXT")),
        _ => ("predict", "TEXT".to_owned()),
    }
}
