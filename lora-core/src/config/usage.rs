//! How an adapter was asked in training.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The key under which a merged model's config has its [`Usage`].
pub(crate) const USAGE_IN_CONFIG: &str = "lora_usage";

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
    /// What is put before a plain answer that would run into its prompt.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) answer_start: String,
    /// Whether any plain prompt had a system prompt before it, and whether any had earlier turns.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_system: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_history: bool,
    /// Whether chats were made of prompts and completions.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) takes_prompts: bool,
    /// The `enable_thinking` that all chats had.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) thinking: Option<bool>,
    /// Whether any answer had reasoning.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_reasoning: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) prompt_template: Option<String>,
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
    /// Absent for supervised training.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) objective: Option<String>,
    /// A checksum of the adapter that was its reference. Absent if that was the base.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) reference: Option<String>,
    /// Those of the task's and the objective's own settings that were not left at their defaults.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) settings: BTreeMap<String, f64>,
    /// The code of the one language that was spoken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) language: Option<String>,
    /// The longest edge that images were resized to, if that was not the checkpoint's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) image_size: Option<usize>,
    /// What tells transformers' processor that.
    #[serde(skip_serializing_if = "serde_json::Map::is_empty")]
    pub(crate) processor_settings: serde_json::Map<String, serde_json::Value>,
    /// The prompt of records that had only a text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) instruction: Option<String>,
    /// Whether any record had an image.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_images: bool,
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
    /// Without what it knows of the records' fields and of the loss.
    pub(crate) fn format_alone(&self) -> Self {
        let Self {
            format, prompt_end, separator, answer_start, system, has_system, has_history, takes_prompts, ..
        } = self.clone();
        Self {
            format,
            prompt_end,
            separator,
            answer_start,
            system,
            has_system,
            has_history,
            takes_prompts,
            thinking: self.thinking,
            has_reasoning: self.has_reasoning,
            ..Self::default()
        }
    }

    /// For weights that are no longer the adapter of one run.
    pub(crate) fn without_objective(self) -> Self {
        let settings = if self.objective.is_some() { BTreeMap::new() } else { self.settings };
        Self { objective: None, reference: None, settings, ..self }
    }
}
