//! A chat as the JSON that templates take.

use serde_json::{Map, Value, json};

use super::chat::{Chat, Message, Part};
use super::template::IMAGE;

/// Stands for a message's text, to find its place in a rendering. Unicode sets it aside for a program's own use.
pub(super) const MARK: &str = "\u{fdd0}";
/// What templates call a message's reasoning.
pub(crate) const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];

#[derive(Debug, Clone)]
pub(super) struct Entries {
    pub(super) messages: Vec<Entry>,
    pub(super) variables: Map<String, Value>,
}

/// An object with a standard `role` and a `content`.
#[derive(Debug, Clone)]
pub(super) struct Entry {
    pub(super) fields: Value,
    pub(super) is_supervised: bool,
}

impl From<&Chat> for Entries {
    fn from(chat: &Chat) -> Self {
        Self { messages: chat.messages.iter().map(Entry::from).collect(), variables: chat.variables.clone() }
    }
}

impl From<&Message> for Entry {
    fn from(message: &Message) -> Self {
        let content = match &message.parts[..] {
            [Part::Json(result)] => result.clone(),
            parts => String::from_iter(parts.iter().map(|part| match part {
                Part::Text(text) => text.replace(IMAGE, ""),
                Part::Image(_) => IMAGE.to_owned(),
                Part::Json(_) => String::new(),
            }))
            .into(),
        };
        let mut fields = message.other.clone();
        fields.extend([("role".to_owned(), message.role().into()), ("content".to_owned(), content)]);
        // Templates test whether such a key is there, so an empty one is left out.
        fields.extend((!message.calls.is_empty()).then(|| ("tool_calls".to_owned(), message.calls.clone().into())));
        if let Some(reasoning) = &message.reasoning {
            fields.extend(REASONING_FIELDS.map(|name| (name.to_owned(), reasoning.as_str().into())));
        }
        Self { fields: fields.into(), is_supervised: message.is_supervised }
    }
}

impl Entry {
    pub(super) fn role(&self) -> &str {
        self.fields["role"].as_str().unwrap_or_default()
    }

    pub(super) fn text(&self) -> &str {
        self.fields["content"].as_str().unwrap_or_default()
    }

    pub(super) fn calls(&self) -> &[Value] {
        self.fields["tool_calls"].as_array().map_or(&[], Vec::as_slice)
    }
}

pub(super) fn said(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}
