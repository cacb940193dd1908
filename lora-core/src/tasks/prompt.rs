//! What a language model is asked.

use std::path::PathBuf;

use serde_json::Value;

use super::language_model::messages::chat_in;
use crate::error::{Error, Result};
use crate::images::ImageFile;
use crate::records::Fields;
use crate::tokenizer::Chat;

/// A text or a chat to answer. A `&str` converts into one, and is put in the adapter's prompt format.
#[derive(Debug, Clone)]
pub struct Prompt {
    pub(crate) content: Content,
    pub(crate) adapter: AdapterChoice,
}

#[derive(Debug, Clone)]
pub(crate) enum Content {
    /// Becomes one of the others, by the adapter's usage and the options.
    Text(String),
    /// Continued as it is.
    Plain(String),
    Chat(Chat),
    #[cfg_attr(not(feature = "serve"), expect(dead_code, reason = "only a request has them"))]
    Tokens(Vec<u32>),
    /// An audio file to transcribe, and its language if that is known.
    Audio(PathBuf, Option<String>),
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum AdapterChoice {
    /// Whatever the model has switched on.
    Active,
    /// `None` is the base.
    Named(Option<String>),
}

impl Prompt {
    /// A chat, from a JSON list of messages in OpenAI's or ShareGPT's form. Tool calls and their results may be in it,
    /// and images as `data:` URLs.
    pub fn messages(messages: Value) -> Result<Self> {
        Self::with_tools(messages, Value::Null)
    }

    /// The same with a list of the tools that the model may call, each as OpenAI's API takes it.
    pub fn with_tools(messages: Value, tools: Value) -> Result<Self> {
        let fields = Fields::from_iter([("messages".to_owned(), messages), ("tools".to_owned(), tools)]);
        Self::of_request(&fields)
    }

    /// A WAV, FLAC or MP3 file, for a model of speech. Without a `language`, such as `en`, it is the one that the
    /// adapter was trained on, or else the model detects it.
    pub fn audio(path: impl Into<PathBuf>, language: Option<&str>) -> Self {
        Content::Audio(path.into(), language.map(str::to_owned)).into()
    }

    /// Shows the image in this file before the user's last message, and after the images that it has.
    #[must_use]
    pub fn image(self, path: impl Into<PathBuf>) -> Self {
        let mut chat = match self.content {
            Content::Chat(chat) => chat,
            Content::Text(text) | Content::Plain(text) => Chat::new([("user", &*text)]),
            Content::Audio(..) | Content::Tokens(_) => Chat::default(),
        };
        chat.show(ImageFile::at(path));
        Self { content: Content::Chat(chat), ..self }
    }

    /// From `messages`, with the `tools` and the template's variables beside them.
    pub(crate) fn of_request(fields: &Fields) -> Result<Self> {
        Ok(Content::Chat(chat_in(fields).map_err(Error::invalid)?).into())
    }

    /// Sets the chat template's `enable_thinking`, for a prompt of messages. Default: as in the adapter's prompt format.
    #[must_use]
    pub fn thinking(self, is_on: bool) -> Self {
        match self.content {
            Content::Chat(chat) => Self { content: Content::Chat(chat.with_thinking(Some(is_on))), ..self },
            _ => self,
        }
    }

    /// Answers with this adapter of the model, or with `None` its base, instead of the active one.
    #[must_use]
    pub fn adapter(self, name: Option<&str>) -> Self {
        Self { adapter: AdapterChoice::Named(name.map(str::to_owned)), ..self }
    }
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        Content::Text(text.to_owned()).into()
    }
}

impl From<Content> for Prompt {
    fn from(content: Content) -> Self {
        Self { content, adapter: AdapterChoice::Active }
    }
}
