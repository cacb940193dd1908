//! The results of `generate`, as records to learn from.

use serde_json::{Value, json};

use super::records::{GENERATED, Transcripts};
use crate::records::Fields;
use crate::records::values::{self, filled, find, same_name};

const CHATS: [&str; 2] = ["messages", "conversations"];
const ANSWERS: [&str; 3] = ["completion", "output", "response"];

impl Transcripts<'_> {
    /// Whether a record has only a prompt.
    pub(super) fn lacks_answer(&self, record: &Fields) -> bool {
        let has = |name: &str| find(record, name).is_some();
        let whole = ["input_ids", self.options.text_field.as_deref().unwrap_or("text")];
        match CHATS.into_iter().find_map(|name| find(record, name)).filter(|_| !self.names_pair()) {
            Some(chat) => !values::list("", chat).is_ok_and(|messages| messages.last().is_some_and(is_answer)),
            None => self.options.completion_field.is_none() && !ANSWERS.into_iter().chain(whole).any(has),
        }
    }

    /// Puts a generated answer in the place of the record's own. That one stays under another name, to be reported as unused.
    pub(super) fn adopt_generated(&self, record: &mut Fields) {
        let is_chosen = self.options.completion_field.as_deref().is_none_or(|name| same_name(name, GENERATED[0]));
        let has_own = self.options.completion_field.is_none() && !self.lacks_answer(record);
        let is_asked = [self.prompt, "instruction"].into_iter().chain(CHATS).any(|name| find(record, name).is_some());
        if !is_chosen
            || find(record, GENERATED[0]).is_none()
            || (has_own && !(self.options.is_for_training && is_asked))
        {
            return;
        }
        let has_rest = GENERATED[1..].iter().any(|name| filled(record, name).is_some());
        let [text, reasoning, calls] = GENERATED.map(|name| take(record, name).unwrap_or_default());
        let message = json!({ "role": "assistant", "content": text, "reasoning": reasoning, "tool_calls": calls });
        for name in ANSWERS.into_iter().filter(|_| has_own) {
            take(record, name).into_iter().for_each(|own| _ = record.insert(format!("given {name}"), own));
        }
        let chat =
            CHATS.into_iter().find_map(|name| Some((name, values::list(name, find(record, name)?).ok()?.into_owned())));
        let is_instruction =
            find(record, "instruction").is_some() && find(record, self.prompt).is_none() && !self.names_pair();
        let (name, value) = match chat.filter(|_| !self.names_pair()) {
            Some((name, mut messages)) => {
                take(record, name);
                record.extend(messages.pop_if(|last| is_answer(last)).map(|own| ("given answer".to_owned(), own)));
                (name, messages.into_iter().chain([message]).collect())
            }
            None if is_instruction => {
                record.extend(GENERATED[1..].iter().map(|&name| (name.to_owned(), message[name].clone())));
                ("output", text)
            }
            None => (self.completion, if has_rest { json!([message]) } else { text }),
        };
        record.insert(name.to_owned(), value);
    }
}

fn is_answer(message: &Value) -> bool {
    let role = message["role"].as_str().or(message["from"].as_str()).unwrap_or_default().trim().to_lowercase();
    ["assistant", "gpt", "chatgpt", "bot", "model", "ai"].contains(&&*role)
}

fn take(record: &mut Fields, name: &str) -> Option<Value> {
    let key = record.keys().find(|key| same_name(key, name))?.clone();
    record.shift_remove(&key)
}
