//! What the user can say about how to read a data set.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Teacher;
use crate::checkpoint::Checkpoint;

use super::objectives::Objective;
use crate::format::{Decided, PromptFormat};
use crate::network::Model;
use crate::records::{ImagesFrom, Warnings};
use crate::setting::{
    BETA, FORMAT, GENERATIONS, IGNORE_FIELD, LABEL_FIELD, MAX_TOKENS, OBJECTIVE, PAIR_FIELD, PROMPT_NAME, Setting,
    TEXT_FIELD, Table, settings, spelled,
};

settings! {
    /// How to read a data set. The default finds the usual field names and cuts records at the model's context.
    pub struct DataOptions, set by DataOptions [] {
        pub(super) prompt_name: Option<String>,
        pub(crate) date: Option<String>,
        /// The values of tasks' and objectives' own settings.
        pub(super) numbers: BTreeMap<String, f64>,
        pub(crate) teacher: Option<Arc<Teacher>>,
        /// Whether the records are kept, to be written out again.
        pub(crate) keeps_records: bool,
        /// Where only the first so many are to be asked.
        pub(crate) first_records: Option<usize>,
        /// Whether a run is to train on the records.
        pub(crate) is_for_training: bool,
        /// Whether the model that reads them has a vision tower.
        pub(crate) sees_images: bool,
        /// For held-out data, that of the rest.
        pub(crate) format_of_training: Option<Decided>,
        /// The settings whose values come from an adapter, and not from the user.
        pub(super) recalled: Vec<Setting>,
    }

    "Data" {
        /// Cut each example after this many tokens. Default: the model's context.
        max_len(tokens: usize) "TOKENS": Option<usize> = None, [];
        /// The field or column that holds the prompt. Several, as in a,b, each stand on a line after their name.
        prompt_field(name: impl Into<String>) "NAME": Option<String> = None, [MayChange, Replaces("prompt-template")];
        /// The prompt as a text with columns in it, such as '{Subject}: {Body}'; as a flag or a key, it may have `\n`.
        prompt_template(text: impl Into<String>) "TEXT": Option<String> = None,
            [MayChange, AnyText, Escapes, Replaces("prompt-field")];
        /// Whether a prompt and its completion go through the chat template. Default: the adapter's prompt format; or else plain
        /// where white space or a `separator` parts them, and otherwise chat.
        format(format: PromptFormat) "FORMAT": Option<PromptFormat> = None, [MayChange];
        /// The system prompt of records that have none; '' for none. Default: the adapter's.
        system(text: impl Into<String>) "TEXT": Option<String> = None, [MayChange, AnyText];
        /// The field or column that holds the completion. Several, as in a,b, make it a JSON object.
        completion_field(name: impl Into<String>) "NAME": Option<String> = None, [MayChange];
        /// The field or column that holds the text. Several, as in a,b, each stand on a line after their name.
        text_field(name: impl Into<String>) "NAME": Option<String> = None, [MayChange];
        /// The field or column that holds the second text of a pair, or an anchor's positive.
        pair_field(name: impl Into<String>) "NAME": Option<String> = None, [MayChange];
        /// The field or column that holds the label, the labels or the regression target; in CoNLL, the column's number.
        label_field(name: impl Into<String>) "NAME": Option<String> = None, [MayChange];
        /// Read the records without these fields, such as a score or an image that does not matter.
        ignore_field() "NAMES": Vec<String> = Vec::new(), [MayChange, Commas];
        /// The prompt of records that have only a text, such as an image's caption. Default: the adapter's, or none.
        instruction(text: impl Into<String>) "TEXT": Option<String> = None, [MayChange, AnyText];
        /// The size of an image after resizing, as an edge in pixels. Default: the adapter's, or the checkpoint's.
        image_size(pixels: usize) "PIXELS": Option<usize> = None, [MayChange];
        /// In multi-label classification, the probability above which a label is given. Default: 0.5.
        threshold(probability: f64) "PROBABILITY": Option<f64> = None, [MayChange];
        /// The language of audio files whose records name none, such as en. Default: the adapter's, or detected.
        language(code: impl Into<String>) "CODE": Option<String> = None, [MayChange];
        /// Text to put after each prompt, before its completion; as a flag or a key, it may have `\n` and `\t`.
        separator(text: impl Into<String>) "TEXT": Option<String> = None, [MayChange, AnyText, Escapes];
        /// Split a long "text" record at `max_len` instead of cutting it there, as .txt and .md files always are.
        chunk(chunk: bool) "": bool = false, [MayChange];
        /// The encoding of text files, such as windows-1250. Default: detected.
        encoding(name: impl Into<String>) "NAME": Option<String> = None, [MayChange];
    }
    "" {
        /// Show a random part of each training image, as torchvision's `RandomResizedCrop` does.
        random_crop(random_crop: bool) "": bool = false, [InTraining];
        /// Mirror half of the training images.
        random_flip(random_flip: bool) "": bool = false, [InTraining];
    }
    "Preferences and rewards" {
        // The examples record it.
        /// Learn from right answers (sft), from pairs (dpo), from answers marked good or bad (kto), from rewards (grpo), or
        /// by another loss. Default: grpo with a `reward`, or else what the records' fields and a `teacher` say.
        objective(objective: Objective) "OBJECTIVE": Option<Objective> = None, [MayChange, Follows(&["data", "reward", "teacher"])];
    }
    "Retrieval" {
        /// Rank held-out queries against the passages of this file too: records with a text, or one on each line.
        corpus(path: impl Into<PathBuf>) "PATH": Option<PathBuf> = None, [MayChange];
        /// Also train the first so many dimensions of an embedding to work by themselves, as in 256,64 (Matryoshka).
        matryoshka_dims(sizes: Vec<usize>) "SIZES": Vec<usize> = Vec::new(), [Commas];
        /// Keep only the first so many dimensions of an embedding. Default: the checkpoint's.
        truncate_dim(size: usize) "SIZE": Option<usize> = None, [];
    }
}

impl DataOptions {
    /// Reads each record as if it lacked these fields. One that would change what a record means, such as a score or an
    /// image, is otherwise used or refused.
    pub fn ignore_fields(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { ignore_field: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Has the model learn from the distribution of a `teacher` with the same tokens, which was loaded from `checkpoint`.
    pub fn teacher(self, teacher: Model, checkpoint: &Checkpoint) -> Self {
        Self { teacher: Some(Teacher::new(teacher, checkpoint).into()), ..self }
    }

    /// Embeds texts after the checkpoint's prompt of this name, such as `query`, instead of its default one.
    pub fn prompt_name(self, name: impl Into<String>) -> Self {
        Self { prompt_name: Some(name.into()), ..self }
    }

    /// The time that a chat template writes into its prompts, such as `2026-01-31T09:00:00+01:00`. Default: now.
    pub fn date(self, rfc_3339: impl Into<String>) -> Self {
        Self { date: Some(rfc_3339.into()), ..self }
    }

    /// How firmly the model is held to its reference. Default: 0.1 for DPO and KTO, and 0 for GRPO.
    pub fn beta(self, beta: f64) -> Self {
        self.number(BETA.name(), beta)
    }

    /// How many answers GRPO samples for each prompt. Default: 8.
    pub fn generations(self, answers: usize) -> Self {
        self.number(GENERATIONS.name(), answers as f64)
    }

    /// The most tokens of each of those. Default: 512.
    pub fn max_tokens(self, tokens: usize) -> Self {
        self.number(MAX_TOKENS.name(), tokens as f64)
    }

    /// Any setting that a task or an objective declares, by its name.
    pub fn number(mut self, name: &str, value: f64) -> Self {
        self.numbers.insert(name.to_owned(), value);
        self
    }

    /// The field that was named for the text, the second text or the label.
    pub fn field(&self, setting: Setting) -> Option<&str> {
        let named = [(TEXT_FIELD, &self.text_field), (PAIR_FIELD, &self.pair_field), (LABEL_FIELD, &self.label_field)];
        named.into_iter().find(|(own, _)| *own == setting)?.1.as_deref()
    }

    pub(super) fn for_model(&self, model: &Model) -> Self {
        Self { sees_images: model.vision().is_some(), ..self.clone() }
    }

    /// For the records of the file at `path`.
    pub(super) fn images_from<'a>(&self, path: &'a Path) -> ImagesFrom<'a> {
        path.parent().filter(|_| self.sees_images).map_or(ImagesFrom::Nowhere, ImagesFrom::Beside)
    }

    /// Warns of each option that was given and is not among those `in_effect`.
    pub(super) fn warn_of_idle(&self, in_effect: &BTreeSet<Setting>, warnings: &mut Warnings) {
        let given = self.values().into_iter().map(|(row, _)| row.setting()).filter(|it| {
            ![OBJECTIVE, IGNORE_FIELD].contains(it) && (*it != FORMAT || self.format != Some(PromptFormat::AsWritten))
        });
        let given = given.chain(self.prompt_name.as_ref().map(|_| PROMPT_NAME)).map(|setting| setting.name());
        let is_idle = |name: &&str| !in_effect.iter().chain(&self.recalled).any(|setting| setting.name() == *name);
        for name in given.chain(self.numbers.keys().map(String::as_str)).filter(is_idle) {
            warnings.add("", format_args!("{} has no effect on these records with this model", spelled(name)));
        }
    }

    /// The most tokens that a record keeps for a model with this context.
    pub(super) fn token_limit(&self, context: usize) -> usize {
        self.max_len.map_or(context, |max_len| max_len.min(context))
    }
}
