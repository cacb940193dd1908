//! How a family of models marks the parts of an answer.

/// How the models of one chat template write their reasoning and their tool calls. Declare one with
/// [`answer_syntax!`](crate::answer_syntax). A template that none is for gets `<think>` tags, and JSON in `<tool_call>` tags.
#[derive(Debug, Clone, Copy, PartialEq)]
#[must_use]
pub struct AnswerSyntax {
    signs: &'static [&'static str],
    pub(crate) thought: [&'static str; 2],
    pub(crate) call_tags: [&'static str; 2],
    pub(crate) call: CallSyntax,
    pub(crate) end: &'static str,
}

/// What stands between the tags of a tool call.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum CallSyntax {
    /// `{"name": "f", "arguments": {..}}`, with this key for the arguments.
    Json(&'static str),
    /// One list of such objects for all calls.
    JsonList,
    /// The name, this text, and the arguments as JSON.
    NameAndJson(&'static str),
    /// A line for each tag. Each is the text before the name, the text after it, and the closing tag.
    Tagged {
        /// Around the call.
        function: [&'static str; 3],
        /// Around one argument. A string has no quotes, and any other value is JSON.
        parameter: [&'static str; 3],
    },
    /// The name and an object whose keys have no quotes.
    Quoted {
        /// What comes first.
        before_name: &'static str,
        /// What stands on both sides of a string, which has no escapes.
        quote: &'static str,
    },
}

inventory::collect!(AnswerSyntax);

/// Registers an [`AnswerSyntax`](crate::declare::AnswerSyntax) in every program that links this crate.
///
/// ```
/// use lora_core::declare::{AnswerSyntax, CallSyntax};
///
/// lora_core::answer_syntax!(
///     AnswerSyntax::of_templates_with(&["<|ponder|>"])
///         .thought("<|ponder|>", "<|say|>")
///         .call("<|call|>", CallSyntax::NameAndJson(":"), "<|done|>")
/// );
/// ```
#[macro_export]
macro_rules! answer_syntax {
    ($syntax:expr) => {
        $crate::__private::inventory::submit! { $syntax }
    };
}

impl AnswerSyntax {
    pub(crate) const USUAL: Self = Self::of_templates_with(&[]);

    /// For chat templates whose source has all of these `signs`. Of several that fit, the one with the most is taken.
    pub const fn of_templates_with(signs: &'static [&'static str]) -> Self {
        let (thought, call_tags) = (["<think>\n", "\n</think>\n\n"], ["<tool_call>", "</tool_call>"]);
        Self { signs, thought, call_tags, call: CallSyntax::Json("arguments"), end: "" }
    }

    /// What stands before and after the reasoning, with its white space.
    pub const fn thought(self, open: &'static str, close: &'static str) -> Self {
        assert!(!open.trim_ascii().is_empty() && !close.trim_ascii().is_empty(), "a thought needs both of its tags");
        Self { thought: [open, close], ..self }
    }

    /// A tool call and its tags. Only JSON can do without the first.
    pub const fn call(self, open: &'static str, call: CallSyntax, close: &'static str) -> Self {
        assert!(!open.is_empty() || call.is_json(), "a call that is not JSON needs a tag before it");
        Self { call_tags: [open, close], call, ..self }
    }

    /// A further token that ends an answer, such as the one that asks for a tool's result.
    pub const fn ending_at(self, token: &'static str) -> Self {
        Self { end: token, ..self }
    }

    pub(super) fn of_template(source: &str) -> Self {
        let fitting = inventory::iter::<Self>().filter(|it| it.signs.iter().all(|sign| source.contains(sign)));
        *fitting.max_by_key(|it| (it.signs.len(), it.signs)).unwrap_or(&Self::USUAL)
    }

    pub(crate) fn thought_tags(&self) -> [&'static str; 2] {
        self.thought.map(str::trim)
    }

    /// All texts that mean something in it.
    pub(super) fn tags(&self) -> Vec<&'static str> {
        let of_call = match self.call {
            CallSyntax::Json(_) | CallSyntax::JsonList => Vec::new(),
            CallSyntax::NameAndJson(between) => vec![between],
            CallSyntax::Tagged { function, parameter } => [function, parameter].concat(),
            CallSyntax::Quoted { before_name, quote } => vec![before_name, quote],
        };
        [&self.thought[..], &self.call_tags, &of_call].concat()
    }

    /// A text that starts with a thought, in these tags or the usual ones: up to the reasoning, that, its closing tag, and the rest.
    pub(crate) fn split_thought<'a>(&self, text: &'a str) -> Option<[&'a str; 4]> {
        [self.thought_tags(), Self::USUAL.thought_tags()].into_iter().find_map(|[open, close]| {
            let after_open = text.trim_start().strip_prefix(open)?;
            let (reasoning, rest) = after_open.split_once(close)?;
            Some([&text[..text.len() - after_open.len()], reasoning, close, rest])
        })
    }
}

impl CallSyntax {
    pub(crate) const fn is_json(self) -> bool {
        matches!(self, Self::Json(_) | Self::JsonList)
    }
}
