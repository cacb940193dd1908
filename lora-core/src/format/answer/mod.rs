//! An answer as a message: its reasoning, its content and its tool calls.

mod arguments;
mod calls;
mod grammar;
mod parser;

use serde_json::Value;

pub use self::calls::ToolCall;
pub(crate) use self::grammar::{Demands, ToolChoice};
pub(crate) use self::parser::{AnswerParser, Parsed};
use super::asking::Asked;
use crate::error::Result;
use crate::tokenizer::Tokenizer;

/// A prompt that opens or closes a thought does so within this many tokens of its end.
const LAST_TOKENS: usize = 24;

/// What its prompt lets an answer be. The default is plain text.
#[derive(Debug, Clone, Default)]
pub(crate) struct Expected {
    thought: Option<Thought>,
    /// The name and the parameters of each tool.
    functions: Vec<Value>,
    /// White space at the start that is the template's, and no part of the text.
    gap: String,
}

/// Of the answer to a chat.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Thought {
    /// The prompt has opened one.
    Open,
    Likely,
    /// The prompt has closed one, or nothing shows that the model reasons.
    Unlikely,
}

impl Expected {
    /// `ids` are those of `asked`. `has_reasoning` tells that the model was trained on some.
    pub(crate) fn after(asked: &Asked, ids: &[u32], tokenizer: &Tokenizer, has_reasoning: bool) -> Result<Self> {
        let Asked::Chat(chat) = asked else { return Ok(Self::default()) };
        let (markup, end) =
            (tokenizer.markup(), tokenizer.decode(&ids[ids.len().saturating_sub(LAST_TOKENS)..], false)?);
        let [open, close] = markup.syntax.thought_tags();
        let is_known =
            markup.marked(open) != open || tokenizer.template_sources().iter().flatten().any(|it| it.contains(close));
        let thought = match end.trim_end() {
            end if end.ends_with(open) => Thought::Open,
            end if !end.ends_with(close) && (is_known || has_reasoning) => Thought::Likely,
            _ => Thought::Unlikely,
        };
        let gap = tokenizer.template_for(chat)?.map(|template| template.answer_gap().to_owned()).unwrap_or_default();
        Ok(Self { thought: Some(thought), functions: chat.functions().cloned().collect(), gap })
    }

    pub(crate) fn is_chat(&self) -> bool {
        self.thought.is_some()
    }
}
