//! A chat and its messages.

use serde_json::{Map, Value};

use crate::images::ImageFile;

/// The variable by which templates switch reasoning on and off.
pub(super) const THINKING: &str = "enable_thinking";

/// Messages, with what a chat template may show beside them.
#[derive(Debug, Clone, Default)]
pub struct Chat {
    pub(crate) messages: Vec<Message>,
    /// `tools`, and the likes of `enable_thinking`.
    pub(crate) variables: Map<String, Value>,
}

/// One turn of a chat.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Message {
    pub(crate) role: String,
    pub(crate) parts: Vec<Part>,
    pub(crate) reasoning: Option<String>,
    /// Each as `{"type": "function", "function": {"name", "arguments"}}`.
    pub(crate) calls: Vec<Value>,
    /// What else its record had for it, such as a call's id. A template may show any of that.
    pub(crate) other: Map<String, Value>,
    /// Whether it is an assistant's turn that is to be learnt.
    pub(crate) is_supervised: bool,
}

/// A piece of a message's content.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Part {
    /// Words.
    Text(String),
    /// A tool's result that is an object or a list.
    Json(Value),
    /// A picture, for a model that sees.
    Image(ImageFile),
}

impl Message {
    pub(crate) fn new(role: &str, text: &str) -> Self {
        let parts = vec![Part::Text(text.to_owned())];
        Self { role: role.to_owned(), parts, is_supervised: role == "assistant", ..Self::default() }
    }

    /// `system`, `developer`, `user`, `assistant` or `tool`.
    pub fn role(&self) -> &str {
        &self.role
    }

    /// Its content.
    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// Its parts that are text, end to end.
    pub fn text(&self) -> String {
        self.parts.iter().filter_map(|part| if let Part::Text(text) = part { Some(&**text) } else { None }).collect()
    }

    pub(crate) fn images(&self) -> impl Iterator<Item = &ImageFile> + Clone {
        self.parts.iter().filter_map(|part| if let Part::Image(image) = part { Some(image) } else { None })
    }

    /// Whether it has neither text, reasoning nor a call.
    pub(crate) fn is_blank(&self) -> bool {
        self.text().trim().is_empty() && self.calls.is_empty() && self.reasoning.is_none()
    }
}

impl Chat {
    pub(crate) fn new<'a>(turns: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let messages = turns.into_iter().map(|(role, content)| Message::new(role, content)).collect();
        Self { messages, variables: Map::new() }
    }

    /// In their order.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    pub(crate) fn images(&self) -> impl Iterator<Item = &ImageFile> + Clone {
        self.messages.iter().flat_map(Message::images)
    }

    /// Adds an image to the user's last message, before its text.
    pub(crate) fn show(&mut self, image: ImageFile) {
        if self.messages.last().is_none_or(|last| last.role() != "user") {
            self.messages.push(Message::new("user", ""));
        }
        if let Some(Message { parts, .. }) = self.messages.last_mut() {
            let after_images = parts.iter().rposition(|part| matches!(part, Part::Image(_))).map_or(0, |last| last + 1);
            parts.insert(after_images, Part::Image(image));
        }
    }

    pub(crate) fn has_images(&self) -> bool {
        self.images().next().is_some()
    }

    /// The text of the system message that it starts with.
    pub(crate) fn system(&self) -> Option<String> {
        self.messages.first().filter(|first| matches!(first.role(), "system" | "developer")).map(Message::text)
    }

    /// With `system` before it, unless that is empty or it has its own.
    pub(crate) fn with_system(mut self, system: Option<&str>) -> Self {
        let lacking = system.filter(|system| !system.is_empty() && self.system().is_none());
        self.messages.splice(..0, lacking.map(|system| Message::new("system", system)));
        self
    }

    /// Whether it says that the model is to reason.
    pub(crate) fn thinking(&self) -> Option<bool> {
        self.variables.get(THINKING)?.as_bool()
    }

    /// With that, unless it says so itself.
    pub(crate) fn with_thinking(mut self, thinking: Option<bool>) -> Self {
        if let Some(thinking) = thinking {
            self.variables.entry(THINKING).or_insert(thinking.into());
        }
        self
    }

    pub(crate) fn ends_in_answer(&self) -> bool {
        self.messages.last().is_some_and(|last| last.role() == "assistant")
    }

    /// The name, the description and the parameters of each tool.
    pub(crate) fn functions(&self) -> impl Iterator<Item = &Value> {
        let tools = self.variables.get("tools").and_then(Value::as_array).into_iter().flatten();
        tools.map(|tool| tool.get("function").unwrap_or(tool)).filter(|function| function["name"].is_string())
    }

    pub(crate) fn tool_names(&self) -> Vec<&str> {
        self.functions().filter_map(|function| function["name"].as_str()).collect()
    }

    pub(crate) fn uses_tools(&self) -> bool {
        self.variables.contains_key("tools")
            || self.messages.iter().any(|it| it.role() == "tool" || !it.calls.is_empty())
    }
}
