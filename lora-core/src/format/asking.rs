//! A question in the format that a model was trained in.

use super::decided::joined;
use super::gaps::ends_in_markup;
use super::transcript::Transcript;
use crate::config::Usage;
use crate::error::{Error, Result};
use crate::images::{ChatImages, PlacedImage};
use crate::network::Model;
use crate::setting::{FORMAT, SYSTEM};
use crate::tokenizer::{Chat, Message, Tokenizer};

/// All that comes before an answer.
#[derive(Debug, Clone)]
pub(crate) enum Asked {
    Chat(Chat),
    Plain(String),
    Tokens(Vec<u32>),
}

impl Asked {
    /// What `record`, which is in its format, asks.
    pub(crate) fn of(record: Transcript) -> Self {
        match record {
            Transcript::Chat(mut chat) => {
                chat.messages.pop_if(|last| last.role() == "assistant");
                Self::Chat(chat)
            }
            other => Self::Plain(other.prompt_and_answer().0),
        }
    }

    /// Its tokens, and the images among them.
    pub(crate) fn tokens(
        &self,
        tokenizer: &Tokenizer,
        model: &Model,
        image_size: Option<usize>,
    ) -> Result<(Vec<u32>, Vec<PlacedImage>)> {
        match self {
            Self::Chat(chat) => {
                let images = ChatImages::of(chat.images().cloned(), model, image_size)?;
                // The template writes the start token itself.
                let ids = tokenizer.encode(&images.expanded(tokenizer.chat_prompt(chat)?, images.len())?, false)?;
                images.placed(&ids, images.len()).map(|placed| (ids, placed))
            }
            Self::Plain(text) => Ok((tokenizer.encode_start(text)?, Vec::new())),
            Self::Tokens(ids) => Ok((ids.clone(), Vec::new())),
        }
    }

    pub(crate) fn answered(&self, answer: &str) -> Transcript {
        match self.clone() {
            Self::Chat(mut chat) => {
                chat.messages.push(Message::new("assistant", answer));
                Transcript::Chat(chat)
            }
            Self::Plain(prompt) => Transcript::Completion { system: None, prompt, completion: answer.to_owned() },
            Self::Tokens(_) => Transcript::Text { text: answer.to_owned(), is_chunked: false },
        }
    }
}

impl Usage {
    /// One question. `system` takes the place of its own system prompt, and is empty for none.
    pub(crate) fn ask_text(&self, text: &str, system: Option<&str>, has_template: bool) -> Result<Asked> {
        let chat = Chat::new([("user", text)]);
        match self.is_plain() || has_template {
            true => self.ask_chat(chat, system),
            false => self.ask_plainly(chat, system, "this model has no chat template"),
        }
    }

    /// The next answer of a chat.
    pub(crate) fn ask_chat(&self, chat: Chat, system: Option<&str>) -> Result<Asked> {
        match self.is_plain() {
            true => self.ask_plainly(chat, system, "this adapter was trained on plain text with none"),
            false => Ok(Asked::Chat(chat.with_system(system.or(self.system.as_deref())).with_thinking(self.thinking))),
        }
    }

    /// What it was never trained to see is left out: a system message, and the earlier turns.
    fn ask_plainly(&self, mut chat: Chat, system: Option<&str>, why_no_system: &str) -> Result<Asked> {
        if chat.uses_tools() {
            return Err(Error::invalid("this adapter was trained on plain text, which has no tools; leave them out"));
        }
        if chat.has_images() {
            return Err(Error::invalid(format!("an image needs a chat, but this prompt is plain; pass {FORMAT} chat")));
        }
        if !self.has_system && system.is_some_and(|system| !system.is_empty()) {
            return Err(Error::invalid(format!(
                "a system prompt needs a chat, but {why_no_system}; leave out {SYSTEM}"
            )));
        }
        let own = chat.system().map(|_| chat.messages.remove(0)).filter(|_| self.has_system);
        if !self.has_history {
            chat.messages = Vec::from_iter(chat.messages.into_iter().rfind(|message| message.role() == "user"));
        }
        chat.messages.splice(..0, own);
        let chat = chat.with_system(system.or(self.system.as_deref()).filter(|_| self.has_system));
        Ok(Asked::Plain(joined(&chat.messages, |prompt| self.ended(prompt))))
    }

    /// Whether a text that is sent to be completed is a question of the kind that it was trained on.
    pub(crate) fn takes_as_question(&self, text: &str) -> bool {
        self.is_plain() || (self.takes_prompts && !text.lines().any(ends_in_markup) && !text.contains("<|"))
    }

    /// As records are asked, which keep their system prompts and their turns as they do in training.
    pub(crate) fn for_records(&self) -> Self {
        Self { has_system: self.is_plain(), has_history: true, ..self.clone() }
    }
}
