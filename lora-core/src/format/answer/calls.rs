//! Finds the tool calls in an answer.

use serde_json::{Value, json};

use super::arguments::{Cursor, tagged_value};
use crate::tokenizer::{CallSyntax, Markup};

/// Models that write calls as JSON also write them bare, or as a block of code.
const FENCES: [&str; 2] = ["```json", "```"];

/// A call to one of a prompt's tools.
#[derive(Debug, Clone, PartialEq)]
pub struct ToolCall {
    name: String,
    arguments: Value,
}

impl ToolCall {
    /// The name of the tool.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// A JSON object. It is the model's writing, and fits the tool's schema for certain only if the call was forced.
    pub fn arguments(&self) -> &Value {
        &self.arguments
    }

    /// From an object with its name and arguments, perhaps in OpenAI's envelope.
    pub(crate) fn of(value: &Value) -> Option<Self> {
        let call = value.get("function").unwrap_or(value);
        let arguments = match call.get("arguments").or(call.get("parameters"))? {
            Value::String(text) => serde_json::from_str(text).ok()?,
            other => other.clone(),
        };
        Self::new(call["name"].as_str()?, arguments)
    }

    fn new(name: &str, arguments: Value) -> Option<Self> {
        (arguments.is_object() && !name.is_empty()).then(|| Self { name: name.to_owned(), arguments })
    }

    pub(crate) fn to_json(&self) -> Value {
        json!({"name": self.name, "arguments": self.arguments})
    }

    /// `text`, and each call as a line of JSON, for comparing with other such.
    pub(crate) fn lines(text: &str, calls: impl IntoIterator<Item = Value>) -> String {
        let line = |mut call: Value| {
            call["arguments"].sort_all_objects();
            call.to_string()
        };
        let text = Some(text.to_owned()).filter(|text| !text.is_empty());
        Vec::from_iter(text.into_iter().chain(calls.into_iter().map(line))).join("\n")
    }
}

/// How much of `text` [`extract`] would keep whatever follows, and whether what comes then looks like a call.
pub(super) fn before_any(text: &str, markup: &Markup) -> (usize, bool) {
    let open = markup.marked(markup.syntax.call_tags[0]);
    let tag = text.find(&open).map_or_else(|| (start_of_part(text, &open), false), |at| (at, true));
    let mut starts = text.match_indices(['{', '[', '`']).filter(|_| markup.syntax.call.is_json());
    let bare = starts.find_map(|(at, _)| Some((at, starts_json(&text[at..])?)));
    let (at, is_call) = bare.into_iter().chain((!open.is_empty()).then_some(tag)).min().unwrap_or((text.len(), false));
    (text[..at].trim_end().len(), is_call)
}

/// Whether `text` starts an object with a key, as a call does. It is `false` while that is too early to say.
fn starts_json(text: &str) -> Option<bool> {
    if FENCES[0].starts_with(text) {
        return Some(false);
    }
    let text = FENCES.iter().find_map(|fence| text.strip_prefix(fence)).unwrap_or(text);
    let start = String::from_iter(text.chars().filter(|it| !it.is_whitespace()).take(3));
    let start = start.strip_prefix('[').unwrap_or(&start);
    if start.starts_with("{\"") { Some(true) } else { "{".starts_with(start).then_some(false) }
}

/// The text without its calls, and those. JSON with no tag before it is a call only if it names one of the `functions`.
pub(super) fn extract(text: &str, markup: &Markup, functions: &[Value]) -> (String, Vec<ToolCall>) {
    let [open, close] = markup.syntax.call_tags.map(|tag| markup.marked(tag));
    let (mut kept, mut rest, mut calls) = (String::new(), text, Vec::new());
    let is_offered = |call: &ToolCall| functions.iter().any(|function| function["name"] == call.name);
    while let Some(next) = rest.chars().next().filter(|_| !functions.is_empty()) {
        let (mut cursor, mut length) = (Cursor::new(rest, markup), next.len_utf8());
        let found = if !open.is_empty() && rest.starts_with(&open) {
            cursor
                .expect(&open)
                .and_then(|()| tagged(&mut cursor, markup, functions))
                .inspect(|_| _ = cursor.expect(&close))
        } else if markup.syntax.call.is_json() && matches!(next, '{' | '[' | '`') {
            let is_fenced = FENCES.iter().any(|fence| cursor.expect(fence).is_some());
            let value = cursor.json().inspect(|_| length = rest.len() - cursor.rest().len());
            let found = value.as_ref().and_then(listed).filter(|found| found.iter().all(is_offered));
            found.inspect(|_| _ = is_fenced.then(|| cursor.expect(FENCES[1])))
        } else {
            None
        };
        if let Some(found) = found {
            kept.truncate(kept.trim_end().len());
            calls.extend(found);
            rest = cursor.rest();
        } else {
            kept += &rest[..length];
            rest = &rest[length..];
        }
    }
    kept += rest;
    (if calls.is_empty() { kept } else { kept.trim_end().to_owned() }, calls)
}

fn listed(value: &Value) -> Option<Vec<ToolCall>> {
    let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    values.iter().map(ToolCall::of).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())
}

/// What follows the opening tag.
fn tagged(cursor: &mut Cursor<'_>, markup: &Markup, functions: &[Value]) -> Option<Vec<ToolCall>> {
    let (name, arguments) = match markup.syntax.call {
        CallSyntax::Json(_) | CallSyntax::JsonList => return listed(&cursor.json()?),
        CallSyntax::NameAndJson(between) => {
            // Some write the call's id after its name.
            let name = cursor.until(&markup.marked(between))?.split(['[', '<']).next()?.trim().to_owned();
            (name, cursor.json()?)
        }
        CallSyntax::Quoted { before_name, quote } => {
            cursor.expect(&markup.marked(before_name))?;
            (cursor.before(&['{'])?.to_owned(), cursor.quoted_value(&markup.marked(quote), 0)?)
        }
        CallSyntax::Tagged { function, parameter } => {
            let ([open, named, close], parameter) =
                (function.map(|it| markup.marked(it)), parameter.map(|it| markup.marked(it)));
            let name = cursor.expect(&open).and_then(|()| cursor.until(&named))?;
            let schema = functions.iter().find(|it| it["name"] == name).map_or(&Value::Null, |it| &it["parameters"]);
            let mut arguments = cursor.json().unwrap_or_else(|| json!({}));
            while cursor.expect(&parameter[0]).is_some() {
                let (key, text) = (cursor.until(&parameter[1])?, cursor.until(&parameter[2])?);
                let value = tagged_value(&text, &schema["properties"][&key]);
                arguments.as_object_mut()?.insert(key, value);
            }
            cursor.expect(&close).map(|()| (name, arguments))?
        }
    };
    Some(vec![ToolCall::new(&name, arguments)?])
}

/// Where the longest end of `text` starts that may yet become `tag`.
pub(super) fn start_of_part(text: &str, tag: &str) -> usize {
    let mut starts = (text.len().saturating_sub(tag.len())..text.len()).filter(|&at| text.is_char_boundary(at));
    starts.find(|&at| tag.starts_with(&text[at..])).unwrap_or(text.len())
}
