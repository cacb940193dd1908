//! How an adapter was asked in training.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// What the records that an adapter trained on had in common. It is saved as JSON, so its names must not change.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Usage {
    /// Absent if the records were of several kinds, or only tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) format: Option<Format>,
    /// The white space that every prompt ended in.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) prompt_end: String,
    /// What was put after each prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) separator: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) system: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) prompt_field: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) completion_field: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) text_field: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) label_field: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) pair_field: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) ignored_fields: Vec<String>,
    /// Whether every record was a pair of texts.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_pairs: bool,
    /// Absent for one class an input, and for a model that writes text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) task: Option<String>,
    /// Those of the task's own settings that were not left at their defaults.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) settings: BTreeMap<String, f64>,
    /// The code of the one language that was spoken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) language: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Format {
    /// Through the chat template.
    Chat,
    /// A prompt and its completion, with no template.
    Completion,
    Text,
}

impl Usage {
    pub(crate) fn is_plain(&self) -> bool {
        matches!(self.format, Some(Format::Completion | Format::Text))
    }

    /// `prompt` with what it lacks of the ending that prompts had.
    pub(crate) fn ended(&self, prompt: &str) -> String {
        let separator = self.separator.as_deref().unwrap_or_default();
        match () {
            () if prompt.ends_with(&format!("{}{separator}", self.prompt_end)) => prompt.to_owned(),
            () if prompt.ends_with(&self.prompt_end) => format!("{prompt}{separator}"),
            () => format!("{prompt}{}{separator}", self.prompt_end),
        }
    }

    /// Each thing that is known, with its name in words.
    pub(crate) fn facts(&self) -> Vec<(&'static str, String)> {
        let format = self.format.map(|format| match format {
            Format::Chat => "chat",
            Format::Completion => "prompt and completion",
            Format::Text => "text",
        });
        let ending = Some(self.ended("")).filter(|ending| !ending.is_empty());
        let facts = [
            ("Task", self.task.clone()),
            ("Language", self.language.clone()),
            ("Input", self.has_pairs.then(|| "pairs of texts".to_owned())),
            ("Format", format.map(str::to_owned)),
            ("Prompts end in", ending.map(|ending| format!("{ending:?}"))),
            ("System prompt", self.system.clone()),
            ("Prompt field", self.prompt_field.clone()),
            ("Completion field", self.completion_field.clone()),
            ("Text field", self.text_field.clone()),
            ("Pair field", self.pair_field.clone()),
            ("Label field", self.label_field.clone()),
            ("Ignored fields", Some(self.ignored_fields.join(", ")).filter(|names| !names.is_empty())),
        ];
        facts.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}
