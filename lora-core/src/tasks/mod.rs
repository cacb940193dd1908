//! What a model can be trained for. Each task is one file or folder behind [`TaskKind`], and one entry of [`ALL`].

mod classes;
#[cfg(feature = "text")]
mod columns;
mod dataset;
mod embeddings;
mod image_classes;
#[cfg(feature = "text")]
mod inputs;
mod kind;
mod labelled_texts;
mod language_model;
mod multi_label;
#[cfg(feature = "text")]
mod next_token;
mod objective;
#[cfg(feature = "text")]
mod opening;
mod options;
#[cfg(feature = "text")]
mod pairs;
mod prediction;
#[cfg(feature = "text")]
mod probe;
#[cfg(feature = "text")]
mod prompt;
#[cfg(feature = "text")]
mod recall;
mod reference;
mod regression;
#[cfg(feature = "text")]
mod sampling;
#[cfg(feature = "text")]
mod sequences;
mod speech;
mod stats;
#[cfg(feature = "text")]
mod survey;
mod tags;
mod text_classes;
mod text_to_text;
mod weights;

use std::marker::PhantomData;
use std::path::Path;

pub(crate) use self::classes::{
    ClassIds, check_saved_head, classes_of_checkpoint, classes_of_saved_head, task_of_adapter, task_of_checkpoint,
};
pub use self::dataset::Dataset;
#[cfg(feature = "text")]
pub use self::inputs::{Inputs, Question};
use self::kind::Reading;
pub(crate) use self::kind::TaskKind;
use self::labelled_texts::LabelledTexts;
#[cfg(feature = "text")]
pub(crate) use self::language_model::grpo::{Group, group_loss};
pub use self::objective::Objective;
#[cfg(feature = "text")]
pub(crate) use self::opening::{Asking, Encode, Opening, Rules, likeliest};
pub use self::options::DataOptions;
pub use self::prediction::{Entity, Prediction};
#[cfg(feature = "text")]
pub(crate) use self::probe::Probe;
#[cfg(feature = "text")]
pub use self::prompt::Prompt;
#[cfg(feature = "text")]
pub(crate) use self::prompt::{AdapterChoice, Content};
pub(crate) use self::reference::Reference;
#[cfg(feature = "text")]
pub(crate) use self::sampling::SampledPrompt;
#[cfg(feature = "text")]
pub(crate) use self::sequences::check_vocabulary;
pub use self::stats::Stats;
#[cfg(feature = "text")]
pub(crate) use self::survey::Survey;
use crate::checkpoint::Checkpoint;
use crate::config::TaskName;
use crate::error::{Error, Result};
use crate::network::{Model, Task};
use crate::records::{DataFiles, Warnings, is_pipe};
use crate::setting::{ENCODING, MAX_LEN, OBJECTIVE, PAIR_FIELD, PROMPT_NAME, TEXT_FIELD, THRESHOLD};

/// Data is for the first of these that recognises it.
const ALL: [&dyn TaskKind; 9] = [
    &language_model::LanguageModel,
    &text_to_text::TextToText,
    &speech::Speech,
    &tags::Tags,
    &embeddings::Embeddings,
    &LabelledTexts::<multi_label::Labels>(PhantomData),
    &LabelledTexts::<regression::Number>(PhantomData),
    &LabelledTexts::<text_classes::OneClass>(PhantomData),
    &image_classes::ImageClasses,
];

/// The task that `model` was loaded for.
pub(crate) fn of(model: &Model) -> &'static dyn TaskKind {
    ALL.into_iter().find(|task| task.is_run_by(model)).expect("only a task's own method of the loader makes a model")
}

impl Dataset {
    /// Reads records, prose or a folder of `CLASS/image`, with the tokenizer or preprocessing of `checkpoint`. `path` is
    /// any location that [`DataFiles`] takes. Show the user its [`warnings`](Self::warnings).
    ///
    /// # Errors
    /// The first bad record or image is named with its place. Data with nothing to supervise is an error too.
    pub fn load(path: impl AsRef<Path>, model: &Model, checkpoint: &Checkpoint, options: &DataOptions) -> Result<Self> {
        Self::from_files(&DataFiles::open([path])?, model, checkpoint, options)
    }

    /// As [`load`](Self::load), for data in any number of places.
    pub fn from_files(
        files: &DataFiles,
        model: &Model,
        checkpoint: &Checkpoint,
        options: &DataOptions,
    ) -> Result<Self> {
        let mut warnings = Warnings::default();
        if let Some(objective) = options.objective.filter(|&it| it != Objective::Sft)
            && !language_model::LanguageModel.is_run_by(model)
        {
            let task = model.task();
            return Err(Error::invalid(format!(
                "{OBJECTIVE} {objective} is for decoders that write text, but this model does {task}"
            )));
        }
        let examples = of(model).examples(files, Reading { model, checkpoint, options }, &mut warnings)?;
        Ok(Self::whole(examples, warnings.lines(), options))
    }

    /// Reads records from JSON Lines, JSON or CSV in memory. Errors give `name` as the file.
    #[cfg(feature = "text")]
    pub fn from_text(
        name: &str,
        text: &str,
        model: &Model,
        checkpoint: &Checkpoint,
        options: &DataOptions,
    ) -> Result<Self> {
        Self::from_files(&DataFiles::in_memory(name, text), model, checkpoint, options)
    }
}

#[cfg(feature = "text")]
impl DataFiles {
    /// Each record's prompt or chat, less its answer. In a file of plain text, each line is a prompt.
    pub fn questions(&self, options: &DataOptions) -> Result<Inputs<Question>> {
        language_model::questions::read(self, options)
    }

    /// The same for any model that writes text. For one of speech, each clip is a question.
    pub fn questions_for(&self, model: &Model, options: &DataOptions) -> Result<Inputs<Question>> {
        of(model).questions(self, options)
    }

    /// What [`predict`] takes for `model`: each record's text, each line of plain text, or each image's path.
    pub fn inputs(&self, model: &Model, options: &DataOptions) -> Result<Inputs<String>> {
        let task = of(model);
        if task.decoder(model).is_some() { Err(task.cannot_predict(model)) } else { task.inputs(self, options) }
    }
}

impl DataFiles {
    /// The class names in the data, as [`labels`] gives them.
    pub fn labels(&self, options: &DataOptions) -> Result<Option<Vec<String>>> {
        self.classes_for(TaskName::Classify, options)
    }

    fn classes_for(&self, task: TaskName, options: &DataOptions) -> Result<Option<Vec<String>>> {
        // Images come first, since a folder of them may hold a table too.
        let mut found =
            ALL.into_iter().rev().filter(|it| it.name() == Some(task)).map(|it| it.classes_in(self, options));
        found.find(|names| !names.as_ref().is_ok_and(Vec::is_empty)).transpose()
    }
}

/// The sorted class names of labelled records or of a folder of `CLASS/image`, or `None` for data with no classes.
///
/// A model needs these to be loaded with a new head. Labels in a file that are all whole numbers sort by value.
/// A pipe gives `None` and is left unread, since it can be read only once; [`DataFiles`] keeps its content.
pub fn labels(path: impl AsRef<Path>, options: &DataOptions) -> Result<Option<Vec<String>>> {
    let is_piped = is_pipe(path.as_ref()) || path.as_ref() == Path::new("-");
    if is_piped { Ok(None) } else { DataFiles::open([path])?.labels(options) }
}

/// The class, labels, number, entities or embedding of each of `inputs`, which are texts or the paths of image files.
pub fn predict(
    model: &Model,
    checkpoint: &Checkpoint,
    inputs: &[impl AsRef<str>],
    options: &DataOptions,
    batch_size: usize,
) -> Result<Vec<Prediction>> {
    predict_pairs(
        model,
        checkpoint,
        &Vec::from_iter(inputs.iter().map(|input| (input.as_ref(), None))),
        options,
        batch_size,
    )
}

/// As [`predict`], where each text may have a second one, such as the passage that a reranker scores for a query.
pub fn predict_pairs(
    model: &Model,
    checkpoint: &Checkpoint,
    inputs: &[(&str, Option<&str>)],
    options: &DataOptions,
    batch_size: usize,
) -> Result<Vec<Prediction>> {
    if inputs.iter().any(|(_, pair)| pair.is_some()) && !matches!(model.task(), Task::TextClassifier(_)) {
        return Err(Error::invalid(format!("this model does {}, which takes no pairs of texts", model.task())));
    }
    let batches = Vec::from_iter(inputs.chunks(batch_size.max(1)));
    let predictions = crate::ops::no_grad(|| of(model).predict(&batches, Reading { model, checkpoint, options }))?;
    predictions.iter().try_for_each(|it| prediction::require_finite(it.embedding().unwrap_or(it.logits())))?;
    Ok(predictions)
}

/// What [`predict`] will guess or leave out, whatever the inputs.
#[cfg(feature = "cli")]
pub(crate) fn doubts_of_predicting(
    model: &Model,
    checkpoint: &Checkpoint,
    options: &DataOptions,
) -> Result<Vec<String>> {
    let mut warnings = Warnings::default();
    let own = match model.task_name() {
        Some(TaskName::MultiLabel) => THRESHOLD,
        Some(TaskName::Embed) => PROMPT_NAME,
        _ => MAX_LEN,
    };
    options.warn_of_idle(&[MAX_LEN, TEXT_FIELD, PAIR_FIELD, ENCODING, own], &mut warnings);
    Ok([warnings.lines(), of(model).doubts_of_predicting(Reading { model, checkpoint, options })?].concat())
}
