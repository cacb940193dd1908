//! A prompt with no chat template.

use crate::config::{Format, Usage};

/// What follows a system prompt, and an earlier answer.
pub(super) const ROUND_BREAK: &str = "\n\n";

impl Usage {
    pub(crate) fn is_plain(&self) -> bool {
        matches!(self.format, Some(Format::Completion | Format::Text))
    }

    /// `prompt` with what it lacks of the ending that prompts have.
    pub(crate) fn ended(&self, prompt: &str) -> String {
        let separator = self.separator.as_deref().unwrap_or_default();
        match () {
            () if prompt.ends_with(&format!("{}{separator}", self.prompt_end)) => prompt.to_owned(),
            () if prompt.ends_with(&self.prompt_end) => format!("{prompt}{separator}"),
            () => format!("{prompt}{}{separator}", self.prompt_end),
        }
    }

    /// Its format in a few words, if it has one.
    pub(crate) fn format_in_words(&self) -> Option<String> {
        let ending = Some(self.ended("")).filter(|ending| !ending.is_empty());
        let system =
            self.system.as_deref().map(|it| format!(", after the system prompt {}", crate::terminal::quoted(it)));
        let kind = match self.format? {
            Format::Chat => self
                .thinking
                .map_or("chat", |it| if it { "chat with thinking" } else { "chat without thinking" })
                .to_owned(),
            Format::Completion => {
                ending.map_or("plain".to_owned(), |it| format!("plain, each prompt ending in {it:?}"))
            }
            Format::Text => return None,
        };
        Some(kind + &system.unwrap_or_default())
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
            ("Objective", self.objective.clone()),
            ("Language", self.language.clone()),
            ("Input", self.has_pairs.then(|| "pairs of texts".to_owned())),
            ("Format", format.map(str::to_owned)),
            ("Prompts end in", ending.map(|ending| format!("{ending:?}"))),
            ("System prompt", self.system.clone()),
            ("Instruction", self.instruction.clone()),
            ("Image size", self.image_size.map(|edge| edge.to_string())),
            ("Thinking", self.thinking.map(|it| if it { "on" } else { "off" }.to_owned())),
            ("Prompt field", self.prompt_field.clone()),
            ("Prompt template", self.prompt_template.as_ref().map(|template| format!("{template:?}"))),
            ("Completion field", self.completion_field.clone()),
            ("Text field", self.text_field.clone()),
            ("Pair field", self.pair_field.clone()),
            ("Label field", self.label_field.clone()),
            ("Ignored fields", Some(self.ignored_fields.join(", ")).filter(|names| !names.is_empty())),
        ];
        facts.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}
