//! What the user can say about how to read a data set.

use std::collections::{BTreeMap, BTreeSet};

use super::objectives::Objective;
use crate::records::Warnings;
use crate::setting::{
    BETA, CHUNK, COMPLETION_FIELD, ENCODING, GENERATIONS, LABEL_FIELD, LANGUAGE, MAX_LEN, MAX_TOKENS, PAIR_FIELD,
    PROMPT_FIELD, PROMPT_NAME, RANDOM_CROP, RANDOM_FLIP, SEPARATOR, Setting, TEXT_FIELD, THRESHOLD, spelled,
};

/// How to read a data set. The default finds the usual field names and cuts records at the model's context.
#[derive(Debug, Clone, Default)]
pub struct DataOptions {
    pub(super) max_len: Option<usize>,
    pub(super) prompt_field: Option<String>,
    pub(super) completion_field: Option<String>,
    pub(super) text_field: Option<String>,
    pub(super) label_field: Option<String>,
    pub(super) pair_field: Option<String>,
    pub(super) ignored_fields: Vec<String>,
    pub(super) threshold: Option<f64>,
    pub(super) prompt_name: Option<String>,
    pub(super) language: Option<String>,
    pub(super) random_crop: bool,
    pub(super) random_flip: bool,
    pub(super) separator: Option<String>,
    pub(super) encoding: Option<String>,
    pub(super) chunk: bool,
    pub(super) date: Option<String>,
    pub(super) objective: Option<Objective>,
    /// The values of tasks' and objectives' own settings.
    pub(super) numbers: BTreeMap<String, f64>,
    /// Whether the records are kept, to be written out again.
    pub(crate) keeps_records: bool,
    /// The flags whose values come from an adapter, and not from the user.
    pub(super) recalled: Vec<Setting>,
}

impl DataOptions {
    /// Cuts each record after this many tokens, or at the model's context if that is shorter.
    pub fn max_len(self, tokens: usize) -> Self {
        Self { max_len: Some(tokens), ..self }
    }

    /// Reads the prompt from this field instead of `prompt`.
    pub fn prompt_field(self, name: impl Into<String>) -> Self {
        Self { prompt_field: Some(name.into()), ..self }
    }

    /// Reads the completion from this field instead of `completion`.
    pub fn completion_field(self, name: impl Into<String>) -> Self {
        Self { completion_field: Some(name.into()), ..self }
    }

    /// Reads the text from this field instead of `text`.
    pub fn text_field(self, name: impl Into<String>) -> Self {
        Self { text_field: Some(name.into()), ..self }
    }

    /// Reads the label from this field instead of `label`. In a CoNLL file, it is the number of the tags' column.
    pub fn label_field(self, name: impl Into<String>) -> Self {
        Self { label_field: Some(name.into()), ..self }
    }

    /// Reads the second text of a pair from this field instead of `text_pair`.
    pub fn pair_field(self, name: impl Into<String>) -> Self {
        Self { pair_field: Some(name.into()), ..self }
    }

    /// Reads each record as if it lacked these fields. One that would change what a record means, such as a score or an
    /// image, is otherwise used or refused.
    pub fn ignore_fields(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { ignored_fields: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Where a text may have several labels, it gets those whose probability is above this. Default: 0.5.
    pub fn threshold(self, probability: f64) -> Self {
        Self { threshold: Some(probability), ..self }
    }

    /// Embeds texts after the checkpoint's prompt of this name, such as `query`, instead of its default one.
    pub fn prompt_name(self, name: impl Into<String>) -> Self {
        Self { prompt_name: Some(name.into()), ..self }
    }

    /// The language of the clips whose records name none, as a code such as `en`.
    pub fn language(self, code: impl Into<String>) -> Self {
        Self { language: Some(code.into()), ..self }
    }

    /// In training, shows a random part of each image, as torchvision's `RandomResizedCrop` does.
    pub fn random_crop(self, random_crop: bool) -> Self {
        Self { random_crop, ..self }
    }

    /// In training, mirrors half of the images.
    pub fn random_flip(self, random_flip: bool) -> Self {
        Self { random_flip, ..self }
    }

    /// Puts this text between each prompt and its completion, as a part of the prompt.
    pub fn separator(self, text: impl Into<String>) -> Self {
        Self { separator: Some(text.into()), ..self }
    }

    /// Reads text files in this encoding, such as `windows-1250`, instead of detecting it.
    pub fn encoding(self, name: impl Into<String>) -> Self {
        Self { encoding: Some(name.into()), ..self }
    }

    /// Splits a `text` record at [`max_len`](Self::max_len) instead of cutting it, as is always done with a file of prose.
    pub fn chunk(self, chunk: bool) -> Self {
        Self { chunk, ..self }
    }

    /// The time that a chat template writes into its prompts, such as `2026-01-31T09:00:00+01:00`. Default: now.
    pub fn date(self, rfc_3339: impl Into<String>) -> Self {
        Self { date: Some(rfc_3339.into()), ..self }
    }

    /// What a language model learns from the records. Default: what their fields say, which is never GRPO.
    pub fn objective(self, objective: Objective) -> Self {
        Self { objective: Some(objective), ..self }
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

    /// Warns of each option that was given and is not among the flags `in_effect`.
    pub(super) fn warn_of_idle(&self, in_effect: &BTreeSet<Setting>, warnings: &mut Warnings) {
        let given = [
            (MAX_LEN, self.max_len.is_some()),
            (PROMPT_FIELD, self.prompt_field.is_some()),
            (COMPLETION_FIELD, self.completion_field.is_some()),
            (TEXT_FIELD, self.text_field.is_some()),
            (LABEL_FIELD, self.label_field.is_some()),
            (PAIR_FIELD, self.pair_field.is_some()),
            (THRESHOLD, self.threshold.is_some()),
            (PROMPT_NAME, self.prompt_name.is_some()),
            (LANGUAGE, self.language.is_some()),
            (RANDOM_CROP, self.random_crop),
            (RANDOM_FLIP, self.random_flip),
            (SEPARATOR, self.separator.is_some()),
            (ENCODING, self.encoding.is_some()),
            (CHUNK, self.chunk),
        ];
        let given = given.into_iter().filter(|&(_, is_given)| is_given).map(|(setting, _)| setting.name());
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
