//! Templates disagree on the form of a tool call and of its result. Probing one shows which it takes.

use std::collections::VecDeque;

use serde_json::{Map, Value, json};

use super::syntax::{AnswerSyntax, CallSyntax};
use super::template::{Template, python_json};
use super::template_form::{Entries, Entry, said};
use crate::error::{Error, Result};
use crate::hash::Fnv;

const SHORT_ID: &str = "a1b2c3d4e";

/// The default is transformers' own form.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct ToolForm {
    arguments_as_text: bool,
    /// Whether a call with no text must have `null` for its content.
    null_content: bool,
    results_as_text: bool,
    needs_ids: bool,
    /// Whether an id must be nine letters and digits.
    short_ids: bool,
    one_call_a_turn: bool,
    /// Whether a tool's schema must stand under `function`.
    wraps_tools: bool,
    /// Where the template shows tools but no calls: how the model writes those.
    calls_in_text: Option<AnswerSyntax>,
    /// Whether the tools must be JSON in the system message, as Phi-4-mini's are.
    tools_in_system: bool,
    pub(super) shows_tools: bool,
}

impl ToolForm {
    pub(super) fn of(template: &Template, syntax: AnswerSyntax) -> Self {
        let schema = probe_schema();
        let render = |tool: &Value, messages: &[Value]| {
            let variables = Map::from_iter([("tools".to_owned(), json!([tool]))]);
            template.render(&[&[said("user", "a")], messages].concat(), &variables, false).unwrap_or_default()
        };
        let tool = wrapped(schema.clone());
        // A template that prints an object as it is gives Python's `None`, and so expects text.
        let object = |value: &str| json!({"x": value, "y": null});
        let is_shown = |text: &str, value: &str| text.contains(value) && !text.contains("'y': None");
        let calling = |form: Self, id: Option<&str>, values: &[&str]| {
            let call = |value: &&str| {
                let arguments = if form.arguments_as_text { python_json(&object(value)).into() } else { object(value) };
                let mut call = wrapped(json!({"name": "probe_tool", "arguments": arguments}));
                id.into_iter().for_each(|id| call["id"] = id.into());
                call
            };
            let content = (!form.null_content).then_some("");
            json!({"role": "assistant", "content": content, "tool_calls": values.iter().map(call).collect::<Value>()})
        };
        let shows = |form, id, values: &[&str]| {
            let text = render(&tool, &[calling(form, id, values)]);
            values.iter().all(|value| is_shown(&text, value))
        };

        let candidates = [(false, false), (false, true), (true, false), (true, true)];
        let candidates = candidates.map(|(arguments_as_text, null_content)| Self {
            arguments_as_text,
            null_content,
            ..Self::default()
        });
        let shows_tools = [&tool, &schema].iter().any(|tool| render(tool, &[]).contains("probe_tool"));
        let Some(form) = candidates.into_iter().find(|&form| shows(form, Some(SHORT_ID), &["probe_one"])) else {
            let system = json!({"role": "system", "content": "", "tools": "probe_tool"});
            let in_system = template.render(&[system, said("user", "a")], &Map::new(), false).unwrap_or_default();
            let tools_in_system = !shows_tools && in_system.contains("probe_tool");
            let is_described = tools_in_system || render(&tool, &[]).contains(syntax.call_tags[0]);
            let (calls_in_text, shows_tools) =
                ((is_described && syntax.call.is_json()).then_some(syntax), shows_tools || tools_in_system);
            return Self { results_as_text: true, calls_in_text, tools_in_system, shows_tools, ..Self::default() };
        };
        let result = json!({"role": "tool", "tool_call_id": SHORT_ID, "content": object("probe_result")});
        let answered = render(&tool, &[calling(form, Some(SHORT_ID), &["probe_one"]), result]);
        Self {
            results_as_text: !is_shown(&answered, "probe_result"),
            needs_ids: !shows(form, None, &["probe_one"]),
            short_ids: !shows(form, Some("call_0123456789abcdef"), &["probe_one"]),
            one_call_a_turn: !shows(form, Some(SHORT_ID), &["probe_one", "probe_two"]),
            wraps_tools: !render(&schema, &[]).contains("probe_tool"),
            shows_tools,
            ..form
        }
    }

    pub(super) fn apply(self, mut chat: Entries, warnings: &mut Vec<String>) -> Result<Entries> {
        if let Some(Value::Array(tools)) = chat.variables.get_mut("tools").filter(|_| self.wraps_tools) {
            tools.iter_mut().for_each(|tool| *tool = wrapped(tool.take()));
        }
        if let Some(Value::Array(tools)) = chat.variables.get("tools").filter(|_| self.tools_in_system) {
            if chat.messages.first().is_none_or(|first| first.role() != "system") {
                chat.messages.insert(0, Entry { fields: said("system", ""), is_supervised: false });
            }
            let functions = tools.iter().map(|tool| tool.get("function").unwrap_or(tool).clone());
            chat.messages[0].fields["tools"] = python_json(&functions.collect()).into();
        }
        let mut unanswered = VecDeque::new();
        for (index, Entry { fields, .. }) in chat.messages.iter_mut().enumerate() {
            if let Some(Value::Array(calls)) = fields.get_mut("tool_calls") {
                unanswered.clear();
                for (place, call) in calls.iter_mut().enumerate() {
                    self.convert_arguments(&mut call["function"]["arguments"], index)?;
                    let made_up =
                        (self.needs_ids && call["id"].is_null()).then(|| short_id(&format!("{index} {place} {call}")));
                    if let Some(id) = made_up.or_else(|| self.shortened(&call["id"], warnings)) {
                        call["id"] = id.into();
                    }
                    unanswered.push_back(call["id"].clone());
                }
                if let Some(syntax) = self.calls_in_text {
                    write_calls_as_text(fields, syntax);
                } else if self.null_content && fields["content"] == "" {
                    fields["content"] = Value::Null;
                }
            } else if fields["role"] == "tool" {
                if self.results_as_text && !fields["content"].is_string() {
                    fields["content"] = python_json(&fields["content"]).into();
                }
                let of_call = unanswered.pop_front().filter(|_| self.needs_ids && fields["tool_call_id"].is_null());
                if let Some(id) = of_call.or_else(|| self.shortened(&fields["tool_call_id"], warnings).map(Value::from))
                {
                    fields["tool_call_id"] = id;
                }
            }
        }
        if self.one_call_a_turn && chat.messages.iter().any(|message| message.calls().len() > 1) {
            warnings.push(
                "the chat template takes one tool call a turn, so calls made at once became turns in a row".to_owned(),
            );
            chat.messages = one_call_a_turn(chat.messages);
        }
        Ok(chat)
    }

    fn convert_arguments(self, arguments: &mut Value, index: usize) -> Result<()> {
        *arguments = match (arguments.take(), self.arguments_as_text) {
            (Value::String(text), false) if text.trim().is_empty() => json!({}),
            (Value::String(text), false) => serde_json::from_str(&text).map_err(|cause| {
                Error::invalid(format!(
                    "the \"arguments\" of the tool call in message {} are not JSON: {cause}",
                    index + 1
                ))
            })?,
            (text @ Value::String(_), true) => text,
            (value, true) => python_json(&value).into(),
            (value, false) => value,
        };
        if !self.arguments_as_text && !arguments.is_object() {
            let message = index + 1;
            return Err(Error::invalid(format!(
                "the \"arguments\" of the tool call in message {message} must be a JSON object of names and values"
            )));
        }
        Ok(())
    }

    fn shortened(self, id: &Value, warnings: &mut Vec<String>) -> Option<String> {
        let fits = |id: &str| id.len() == SHORT_ID.len() && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
        if !self.short_ids || id.is_null() || id.as_str().is_some_and(fits) {
            return None;
        }
        warnings.push("the chat template wants tool call ids of nine characters, so others were replaced".to_owned());
        Some(short_id(&id.to_string()))
    }
}

pub(super) fn probe_schema() -> Value {
    let parameters = json!({"type": "object", "properties": {"x": {"type": "string", "description": "x"}}});
    json!({"name": "probe_tool", "description": "A tool.", "parameters": parameters})
}

/// A function's schema or call in OpenAI's envelope, unless it has one.
pub(crate) fn wrapped(function: Value) -> Value {
    if function.get("name").is_some() { json!({"type": "function", "function": function}) } else { function }
}

fn short_id(seed: &str) -> String {
    let mut hash = Fnv::new();
    hash.add_bytes(seed.as_bytes());
    hash.add(0);
    format!("{:016x}", hash.0)[..SHORT_ID.len()].to_owned()
}

fn write_calls_as_text(message: &mut Value, syntax: AnswerSyntax) {
    let calls = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls")).unwrap_or_default();
    let calls = calls.as_array().into_iter().flatten();
    let calls = calls.map(|call| json!({"name": call["function"]["name"], "arguments": call["function"]["arguments"]}));
    let [open, close] = syntax.call_tags;
    let tagged = match syntax.call {
        CallSyntax::JsonList => vec![format!("{open}{}{close}", python_json(&calls.collect()))],
        _ => calls.map(|call| format!("{open}\n{}\n{close}", python_json(&call))).collect(),
    };
    let text = message["content"].as_str().filter(|text| !text.is_empty()).map(str::to_owned);
    message["content"] = text.into_iter().chain(tagged).collect::<Vec<_>>().join("\n").into();
}

/// Each call becomes a turn, which its own result follows.
fn one_call_a_turn(messages: Vec<Entry>) -> Vec<Entry> {
    let (mut rest, mut spread) = (messages.into_iter().peekable(), Vec::new());
    while let Some(message) = rest.next() {
        if message.calls().len() < 2 {
            spread.push(message);
            continue;
        }
        let mut results = Vec::from_iter(std::iter::from_fn(|| rest.next_if(|next| next.role() == "tool")));
        let is_one_each = results.len() == message.calls().len();
        for (place, call) in message.calls().iter().enumerate() {
            let mut turn = if place == 0 {
                message.clone()
            } else {
                Entry { is_supervised: message.is_supervised, fields: said("assistant", "") }
            };
            turn.fields["tool_calls"] = json!([call]);
            spread.push(turn);
            let by_id =
                results.iter().position(|result| !call["id"].is_null() && result.fields["tool_call_id"] == call["id"]);
            spread.extend(by_id.or(is_one_each.then_some(0)).map(|found| results.remove(found)));
        }
        spread.extend(results);
    }
    spread
}
