//! What a model answered.

use crate::format::{Parsed, ToolCall};

/// The message that a model wrote.
#[derive(Debug, Clone)]
pub struct Generation {
    pub(super) message: Parsed,
    pub(super) ids: Vec<u32>,
    pub(super) seconds: f64,
    pub(super) prompt_ids: Vec<u32>,
    /// How many of those were not computed again.
    pub(crate) cached_tokens: usize,
    pub(super) is_cut: bool,
    /// The token that stopped it.
    pub(crate) stop: Option<u32>,
}

impl Generation {
    /// The answer alone, without the prompt, reasoning, special tokens, a stop string or tool calls.
    pub fn text(&self) -> &str {
        &self.message.content
    }

    /// What the model thought before it answered a chat, if anything.
    pub fn reasoning(&self) -> Option<&str> {
        Some(&*self.message.reasoning).filter(|reasoning| !reasoning.is_empty())
    }

    /// The new tokens, without the one that stopped generation. Those of a stop string are among them.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// The wall time of reading the prompt and writing the tokens.
    pub fn seconds(&self) -> f64 {
        self.seconds
    }

    /// The calls that the model made to the prompt's tools.
    pub fn tool_calls(&self) -> &[ToolCall] {
        &self.message.calls
    }

    /// How many tokens the prompt had.
    pub fn prompt_tokens(&self) -> usize {
        self.prompt_ids.len()
    }

    /// The tokens that the model was given: the prompt in its format.
    pub fn prompt_ids(&self) -> &[u32] {
        &self.prompt_ids
    }

    /// Whether the token limit or the model's context ended the text before the model did.
    pub fn is_cut(&self) -> bool {
        self.is_cut
    }
}
