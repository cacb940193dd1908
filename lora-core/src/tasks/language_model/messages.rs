//! A chat's messages, in the forms that records give them.

use serde_json::{Value, json};

use super::images::{attach, image_part, images_in, is_image_part};
use crate::records::values::{Refusal, describe, filled, list, number, present, text};
use crate::records::{Fields, ImagesFrom, Record, meaning};
use crate::terminal::quoted;
use crate::tokenizer::{Chat, Message, Part, REASONING_FIELDS, wrapped};

const MAX_MESSAGES: usize = 2000;
/// What OpenAI, Axolotl and others call a turn's weight.
const WEIGHTS: [&str; 5] = ["weight", "loss_weight", "train", "training", "loss"];

/// Reads OpenAI's `role` and `content`, or ShareGPT's `from` and `value`.
pub(super) fn messages(record: &Record<'_>, name: &str, value: &Value) -> Result<Vec<Message>, Refusal> {
    let entries = list(name, value)?;
    if entries.len() > MAX_MESSAGES {
        return Err(too_long());
    }
    let mut messages: Vec<Message> = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        let fields = entry.as_object().ok_or_else(|| format!("must be an object, not {}", describe(entry)));
        let message =
            fields.and_then(|fields| message(record, fields)).map_err(|why| format!("{name}[{index}] {why}"))?;
        // Calls in a row, with no result between them, were made at once.
        let joins = |last: &&mut Message| {
            !last.calls.is_empty()
                && !message.calls.is_empty()
                && last.is_supervised == message.is_supervised
                && message.text().trim().is_empty()
                && message.reasoning.is_none()
        };
        match messages.last_mut().filter(joins) {
            Some(last) => last.calls.extend(message.calls),
            None => messages.push(message),
        }
    }
    Ok(messages)
}

/// The chat of these messages, with what the record gives beside them.
pub(super) fn chat(record: &Record<'_>, mut messages: Vec<Message>) -> Result<Chat, Refusal> {
    if messages.len() > MAX_MESSAGES {
        return Err(too_long());
    }
    attach(record, &mut messages)?;
    let own = messages.first().filter(|first| first.role() == "system").map(Message::text);
    match (own, record.take_text("system")?) {
        (None, Some(system)) => messages.insert(0, Message::new("system", &system)),
        (Some(own), Some(system)) if own.trim() != system.trim() => {
            record.warn("the field \"system\" is not used, since the chat has a system message of its own");
        }
        _ => {}
    }
    let mut variables = match record.take("chat_template_kwargs").map(parsed) {
        Some(Value::Object(variables)) => variables,
        Some(other) => return Err(format!("\"chat_template_kwargs\" must be an object, not {}", describe(&other))),
        None => Fields::new(),
    };
    variables.retain(|_, value| !value.is_null());
    for name in ["functions", "tools", "documents"] {
        let Some(entries) = record.take(name).map(|value| list(name, value)).transpose()? else { continue };
        // ShareGPT and OpenAI's older form give a function's schema without its envelope.
        let is_bare = name == "functions" || (name == "tools" && record.peek("conversations").is_some());
        let entries: Vec<Value> = entries.iter().map(parsed).map(|it| if is_bare { wrapped(it) } else { it }).collect();
        if !entries.is_empty() {
            variables.insert(name.replace("functions", "tools"), entries.into());
        }
    }
    let blank =
        messages.iter_mut().filter(|it| it.is_supervised && it.is_blank()).map(|it| it.is_supervised = false).count();
    if blank > 0 && messages.iter().any(|message| message.is_supervised) {
        record.warn("an answer is blank, and is not learnt");
    }
    Ok(Chat { messages, variables })
}

/// The chat of a request, which has `messages`.
pub(in crate::tasks) fn chat_in(fields: &Fields) -> Result<Chat, Refusal> {
    let record = Record::new(fields).with_images(ImagesFrom::Itself);
    let listed = messages(&record, "messages", record.take("messages").ok_or("there are no \"messages\"")?)?;
    if listed.is_empty() { Err("\"messages\" is empty".to_owned()) } else { chat(&record, listed) }
}

fn too_long() -> Refusal {
    format!("the chat has more than the limit of {MAX_MESSAGES} messages; split it")
}

/// A table's cell, and many a data set's field, holds JSON as text.
fn parsed(value: &Value) -> Value {
    value.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_else(|| value.clone())
}

fn message(record: &Record<'_>, given: &Fields) -> Result<Message, Refusal> {
    let either = |first, second| present(given, first).or_else(|| present(given, second));
    let stated = either("role", "from").and_then(Value::as_str).ok_or(r#"has no "role" (or "from")"#)?;
    let lowercase = stated.trim().to_lowercase();
    let is_call = matches!(&*lowercase, "function_call" | "tool_call");
    let role = match &*lowercase {
        "human" => "user",
        "gpt" | "chatgpt" | "bot" | "model" | "ai" | "function_call" | "tool_call" => "assistant",
        "observation" | "function" | "function_response" | "tool_response" | "ipython" => "tool",
        role @ ("system" | "developer" | "user" | "assistant" | "tool") => role,
        _ => return Err(format!("has the role {}; use system, user, assistant or tool", quoted(stated))),
    };

    let mut reasoning =
        REASONING_FIELDS.iter().find_map(|name| filled(given, name)?.as_str()).unwrap_or_default().to_owned();
    let mut listed = filled(given, "tool_calls").or_else(|| filled(given, "function_call")).cloned();
    let (sees, text_of) = (record.images != ImagesFrom::Nowhere, |text: &str| vec![Part::Text(text.to_owned())]);
    let mut parts = match either("content", "value") {
        Some(value) if is_call => {
            // LLaMA-Factory lets a thought stand before the call.
            let (thought, call) = value.as_str().and_then(|text| text.rsplit_once("</think>")).unzip();
            reasoning += thought.unwrap_or_default().trim().trim_start_matches("<think>");
            listed = Some(call.map_or_else(|| value.clone(), Value::from));
            text_of("")
        }
        Some(Value::Array(parts)) if role == "tool" && !is_in_parts(parts, sees) => {
            vec![Part::Json(parts.clone().into())]
        }
        Some(Value::Array(parts)) => {
            let (of_calls, others): (Vec<_>, Vec<_>) = parts.iter().partition(|part| is_call_part(part));
            if !of_calls.is_empty() {
                let earlier = listed.as_ref().map(calls).transpose()?.unwrap_or_default();
                listed = Some(earlier.into_iter().chain(of_calls.into_iter().map(call_in_part)).collect());
            }
            content_parts(record, &others, &mut reasoning)?
        }
        Some(result @ Value::Object(_)) if role == "tool" => vec![Part::Json(result.clone())],
        Some(content) => text_of(&text("content", content).map_err(|why| format!("is wrong: {why}"))?),
        None if listed.is_some() || !reasoning.is_empty() => text_of(""),
        None => text_of(&text("refusal", filled(given, "refusal").ok_or(r#"has no "content" (or "value")"#)?)?),
    };

    let is_read = |name: &str| ["tool_calls", "function_call"].contains(&name) || REASONING_FIELDS.contains(&name);
    let mut other: Fields =
        given.clone().into_iter().filter(|(name, value)| !value.is_null() && !is_read(name)).collect();
    let weight = WEIGHTS.iter().find_map(|name| number(present(given, name)?));
    match weight.filter(|&weight| weight != 0.0) {
        Some(_) if role != "assistant" => record.warn("only the assistant's turns are learnt, whatever their weight"),
        None | Some(1.0) => {}
        Some(weight) => return Err(format!("has the weight {weight}, but an answer is learnt or not; write 1 or 0")),
    }
    for name in ["images", "image", "audio", "audios", "videos"] {
        match other.shift_remove(name).filter(|media| !meaning::is_empty(media)) {
            Some(own) if sees && name.starts_with("image") => {
                parts.splice(..0, images_in(name, &own, record.images)?.into_iter().map(Part::Image));
            }
            Some(_) => return Err(format!("has {}, but {}", quoted(name), takes_only(sees))),
            None => {}
        }
    }
    Ok(Message {
        role: role.to_owned(),
        parts,
        reasoning: Some(reasoning).filter(|reasoning| !reasoning.trim().is_empty()),
        calls: listed.as_ref().map(calls).transpose()?.unwrap_or_default(),
        other,
        is_supervised: role == "assistant" && weight != Some(0.0),
    })
}

/// Whether a tool's result is text in parts, and not a list of data.
fn is_in_parts(parts: &[Value], sees: bool) -> bool {
    let is_part = |part: &Value| (part["type"] == "text" && text_in(part).is_some()) || (sees && is_image_part(part));
    !parts.is_empty() && parts.iter().all(is_part)
}

fn takes_only(sees: bool) -> &'static str {
    if sees { "only text and images are read" } else { "this model reads only text" }
}

fn is_call_part(part: &Value) -> bool {
    matches!(part["type"].as_str(), Some("tool_call" | "tool_use" | "function_call"))
}

/// LLaMA-Factory has the call as JSON in `value`. Anthropic's part is the call, with its arguments as `input`.
fn call_in_part(part: &Value) -> Value {
    let inner = ["value", "tool_call", "content"].into_iter().find_map(|key| part.get(key));
    let mut call = parsed(inner.unwrap_or(part));
    if let Some(fields) = call.as_object_mut() {
        fields.shift_remove("type");
    }
    call
}

fn text_in(part: &Value) -> Option<&str> {
    let keys = ["text", "value", "content", part["type"].as_str().unwrap_or("text")];
    part.as_str().or_else(|| keys.iter().find_map(|key| part[key].as_str()))
}

/// Texts in a row are one part.
fn content_parts(record: &Record<'_>, parts: &[&Value], reasoning: &mut String) -> Result<Vec<Part>, Refusal> {
    let (sees, mut all, mut joined) = (record.images != ImagesFrom::Nowhere, Vec::new(), String::new());
    for part in parts {
        if sees && is_image_part(part) {
            all.extend([Part::Text(std::mem::take(&mut joined)), image_part(record, part)?]);
            continue;
        }
        let kind = part["type"].as_str().unwrap_or("text");
        let is_reasoning = REASONING_FIELDS.contains(&kind);
        let text = text_in(part).filter(|_| is_reasoning || kind.ends_with("text"));
        let is_result = kind.starts_with("tool_res");
        let fix = if is_result { "give it as a message with the role \"tool\"" } else { takes_only(sees) };
        *if is_reasoning { &mut *reasoning } else { &mut joined } +=
            text.ok_or_else(|| format!("has content that is not text, of the type {}; {fix}", quoted(kind)))?;
    }
    all.push(Part::Text(joined));
    Ok(all)
}

/// One call or several, each as `{"type": "function", "function": {"name", "arguments"}}`.
fn calls(given: &Value) -> Result<Vec<Value>, Refusal> {
    let call = |mut call: Value| {
        if call["function"].is_null() && call["name"].is_string() {
            let arguments = ["arguments", "parameters", "input"].into_iter().find_map(|key| call.get(key)).cloned();
            call["function"] = json!({"name": call["name"], "arguments": arguments});
        }
        if !call["function"]["name"].is_string() {
            return Err(r#"has a tool call that is not JSON with a "name" and "arguments""#.to_owned());
        }
        // Some programs write the arguments as JSON twice over.
        let arguments = &mut call["function"]["arguments"];
        while let Some(inner) = arguments.as_str().and_then(|text| serde_json::from_str::<String>(text).ok()) {
            *arguments = inner.into();
        }
        if arguments.is_null() {
            *arguments = json!({});
        }
        if call["type"].is_null() {
            call["type"] = "function".into();
        }
        Ok(call)
    };
    match parsed(given) {
        Value::Array(calls) => calls.into_iter().map(call).collect(),
        one => call(one).map(|call| vec![call]),
    }
}
