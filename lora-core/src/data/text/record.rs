//! The kinds of record, and how each field's value is read.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::schema::find;
use crate::data::classes::normalised;
use crate::data::example::IGNORED;
use crate::data::files::Fields;
use crate::data::terminal::quoted;

const MAX_MESSAGES: usize = 2000;

/// Why a record cannot be used. The caller adds the file and the place.
pub(super) type Refusal = String;

pub(super) enum Record {
    Pair {
        prompt: String,
        completion: String,
    },
    Text(String),
    Chat(Chat),
    /// An Alpaca record.
    Instruction {
        system: Option<String>,
        request: String,
        answer: String,
    },
    Tokens {
        ids: Vec<u32>,
        labels: Vec<u32>,
    },
    Labelled {
        input: Input,
        label: String,
    },
}

pub(super) enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

/// Messages as chat templates take them: objects with a standard `role` and a `content` string.
pub(super) struct Chat {
    pub(super) messages: Vec<Value>,
    pub(super) tools: Option<Value>,
    /// The assistant's turns before this message are part of the prompt.
    pub(super) first_supervised: usize,
}

impl Chat {
    pub(super) fn new<'a>(turns: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let messages = turns.into_iter().map(|(role, content)| json!({"role": role, "content": content})).collect();
        Self { messages, tools: None, first_supervised: 0 }
    }
}

/// A number or a truth value counts as its text, as it does once the file has been through a spreadsheet.
pub(super) fn text(name: &str, value: &Value) -> Result<String, Refusal> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => Err(format!("{} must be text, not {}", quoted(name), describe(value))),
    }
}

pub(super) fn label(name: &str, value: &Value) -> Result<String, Refusal> {
    let label = text(name, value).map_err(|why| format!("{why}; each record has one class"))?;
    let label = label.trim();
    match label {
        "" => Err(format!("{} is empty; fill it in or remove the record", quoted(name))),
        "nan" | "NaN" | "#N/A" | "#DIV/0!" | "#NAME?" | "#REF!" | "#VALUE!" => Err(format!(
            "{} is {label}, which stands for a missing value; fill it in or remove the record",
            quoted(name)
        )),
        _ => Ok(normalised(label)),
    }
}

/// The ids and labels of a token record, without the padding that its mask marks.
pub(super) fn tokens(
    ids: &Value,
    labels: Option<&Value>,
    mask: Option<&Value>,
) -> Result<(Vec<u32>, Vec<u32>), Refusal> {
    let mut ids = numbers("input_ids", ids)?;
    let beside_ids = |name: &str, value: &Value| match numbers(name, value)? {
        values if values.len() == ids.len() => Ok(values),
        values => Err(format!("\"{name}\" has {} entries, but \"input_ids\" has {}", values.len(), ids.len())),
    };
    let mut labels = labels.map_or_else(|| Ok(ids.clone()), |labels| beside_ids("labels", labels))?;
    if let Some(mask) = mask.map(|mask| beside_ids("attention_mask", mask)).transpose()? {
        for values in [&mut ids, &mut labels] {
            let mut mask = mask.iter();
            values.retain(|_| mask.next() != Some(&0));
        }
    }
    Ok((ids, labels))
}

fn numbers(name: &str, value: &Value) -> Result<Vec<u32>, Refusal> {
    let number = |(index, entry): (usize, &Value)| match entry.as_f64() {
        Some(-100.0) if name == "labels" => Ok(IGNORED),
        Some(id) if id.fract() == 0.0 && (0.0..f64::from(IGNORED)).contains(&id) => Ok(id as u32),
        _ => Err(format!("{name}[{index}] is {}, which is not a token id", describe(entry))),
    };
    list(name, value)?.iter().enumerate().map(number).collect()
}

/// Reads OpenAI's `role` and `content`, or ShareGPT's `from` and `value`.
pub(super) fn chat(name: &str, value: &Value, system: Option<String>, tools: Option<&Value>) -> Result<Chat, Refusal> {
    let entries = list(name, value)?;
    if entries.len() > MAX_MESSAGES {
        return Err(format!("the chat has more than the limit of {MAX_MESSAGES} messages; split it"));
    }
    let read = |(index, entry): (usize, &Value)| {
        let fields = entry.as_object().ok_or_else(|| format!("must be an object, not {}", describe(entry)));
        fields.and_then(message).map_err(|why| format!("{name}[{index}] {why}"))
    };
    let mut messages: Vec<Value> = entries.iter().enumerate().map(read).collect::<Result<_, _>>()?;
    if let Some(system) = system.filter(|_| messages.first().is_none_or(|first| first["role"] != "system")) {
        messages.insert(0, json!({"role": "system", "content": system}));
    }
    let tools = tools.map(|tools| list("tools", tools)).transpose()?.filter(|tools| !tools.is_empty());
    Ok(Chat { messages, tools: tools.map(|tools| tools.into_owned().into()), first_supervised: 0 })
}

fn message(fields: &Fields) -> Result<Value, Refusal> {
    let either = |first, second| find(fields, first).or_else(|| find(fields, second)).filter(|value| !value.is_null());
    let role = either("role", "from").and_then(Value::as_str).ok_or(r#"has no "role" (or "from")"#)?;
    let lowercase = role.trim().to_lowercase();
    let role = match lowercase.as_str() {
        "human" => "user",
        "gpt" | "chatgpt" | "bot" | "model" | "ai" | "function_call" => "assistant",
        "observation" | "function" => "tool",
        role @ ("system" | "developer" | "user" | "assistant" | "tool" | "ipython") => role,
        _ => return Err(format!("has the role {}; use system, user, assistant or tool", quoted(role))),
    };
    let content = match either("content", "value") {
        Some(Value::Array(parts)) => {
            let texts = parts.iter().map(|part| part.as_str().or(part["text"].as_str()));
            texts.collect::<Option<String>>().ok_or("has content that is not text")?
        }
        Some(content) => text("content", content).map_err(|why| format!("is wrong: {why}"))?,
        None if fields.contains_key("tool_calls") => String::new(),
        None => return Err(r#"has no "content" (or "value")"#.to_owned()),
    };
    // Templates test whether a key such as `tool_calls` is there, so a null one must go.
    let mut message: Fields = fields.clone().into_iter().filter(|(_, value)| !value.is_null()).collect();
    message.extend([("role".to_owned(), role.into()), ("content".to_owned(), content.into())]);
    Ok(message.into())
}

/// A list, or the JSON text of one, which is how a table's cell holds it.
fn list<'a>(name: &str, value: &'a Value) -> Result<Cow<'a, [Value]>, Refusal> {
    let name = quoted(name);
    match value {
        Value::Array(entries) => Ok(Cow::Borrowed(entries)),
        Value::String(text) if text.trim_start().starts_with('[') => serde_json::from_str(text)
            .map(Cow::Owned)
            .map_err(|error| format!("{name} is not valid JSON ({error} of its text); write it with json.dumps")),
        _ => Err(format!("{name} must be a list, not {}", describe(value))),
    }
}

fn describe(value: &Value) -> String {
    match value {
        Value::Array(_) => "a list".to_owned(),
        Value::Object(_) => "an object".to_owned(),
        Value::String(text) => quoted(text),
        other => other.to_string(),
    }
}
