//! Tells a record's kind from its field names.

use serde_json::Value;

use super::record::{self, Record, Refusal};
use crate::data::DataOptions;
use crate::data::files::{Columns, Fields};
use crate::data::terminal::{listed, quoted};

/// The fields of record kinds that no flag renames.
const FIXED_NAMES: [&str; 10] = [
    "input_ids",
    "labels",
    "attention_mask",
    "messages",
    "conversations",
    "tools",
    "system",
    "instruction",
    "input",
    "output",
];

/// The field names in force, and whether records must carry a class.
pub(super) struct Schema<'a> {
    options: &'a DataOptions,
    classifies: bool,
    prompt: &'a str,
    completion: &'a str,
    text: &'a str,
    label: &'a str,
}

impl<'a> Schema<'a> {
    pub(super) fn new(options: &'a DataOptions, classifies: bool) -> Self {
        Self {
            options,
            classifies,
            prompt: options.prompt_field.as_deref().unwrap_or("prompt"),
            completion: options.completion_field.as_deref().unwrap_or("completion"),
            text: options.text_field.as_deref().unwrap_or("text"),
            label: options.label_field.as_deref().unwrap_or("label"),
        }
    }

    pub(super) fn record(&self, fields: &Fields) -> Result<Record, Refusal> {
        let get = |name: &str| find(fields, name).filter(|value| !value.is_null());
        // A table has every column in every row, so an empty cell does not decide the kind.
        let filled = |name: &str| get(name).filter(|value| value.as_str().is_none_or(|text| !text.trim().is_empty()));
        let require = |name: &str, flag: &str| get(name).ok_or_else(|| self.missing(fields, name, flag));
        let text = |name: &str, flag: &str| record::text(name, require(name, flag)?);
        let optional_text = |name: &str| filled(name).map(|value| record::text(name, value)).transpose();

        if self.classifies {
            let label = match get("labels") {
                Some(label) if self.options.label_field.is_none() && get(self.label).is_none() => Ok(label),
                _ => require(self.label, "--label-field"),
            };
            let input = match filled("input_ids") {
                Some(ids) if self.options.text_field.is_none() => {
                    record::Input::Tokens(record::tokens(ids, None, filled("attention_mask"))?.0)
                }
                _ => record::Input::Text(text(self.text, "--text-field")?),
            };
            return Ok(Record::Labelled { input, label: record::label(self.label, label?)? });
        }
        let pair = || {
            let prompt = require(self.prompt, "--prompt-field")?;
            match (prompt, require(self.completion, "--completion-field")?) {
                (Value::Array(_), completion @ Value::Array(_)) => {
                    let mut chat = record::chat(self.prompt, prompt, None, filled("tools"))?;
                    chat.first_supervised = chat.messages.len();
                    chat.messages.extend(record::chat(self.completion, completion, None, None)?.messages);
                    Ok(Record::Chat(chat))
                }
                (_, completion) => Ok(Record::Pair {
                    prompt: record::text(self.prompt, prompt)?,
                    completion: record::text(self.completion, completion)?,
                }),
            }
        };
        if self.options.prompt_field.is_some() || self.options.completion_field.is_some() {
            return pair();
        }
        if self.options.text_field.is_some() {
            return text(self.text, "--text-field").map(Record::Text);
        }
        if let Some(ids) = filled("input_ids") {
            let (ids, labels) = record::tokens(ids, filled("labels"), filled("attention_mask"))?;
            return Ok(Record::Tokens { ids, labels });
        }
        for name in ["messages", "conversations"] {
            if let Some(messages) = filled(name) {
                return record::chat(name, messages, optional_text("system")?, filled("tools")).map(Record::Chat);
            }
        }
        if let (Some(instruction), Some(output), None) = (get("instruction"), get("output"), filled(self.completion)) {
            let mut request = record::text("instruction", instruction)?;
            if let Some(input) = optional_text("input")? {
                request = format!("{request}\n\n{input}");
            }
            let (system, answer) = (optional_text("system")?, record::text("output", output)?);
            return Ok(Record::Instruction { system, request, answer });
        }
        let has_half_of_pair = filled(self.prompt).or(filled(self.completion)).is_some();
        match find(fields, self.text) {
            Some(_) if !has_half_of_pair => text(self.text, "--text-field").map(Record::Text),
            _ if find(fields, self.prompt).or(find(fields, self.completion)).is_some() => pair(),
            _ if find(fields, "instruction").or(find(fields, "output")).is_some() => {
                let (name, flag) = match get("instruction") {
                    Some(_) => ("output", "--prompt-field instruction --completion-field"),
                    None => ("instruction", "--completion-field output --prompt-field"),
                };
                Err(self.missing(fields, name, flag))
            }
            _ => Err(format!(
                "no known fields (found {}); records need \"prompt\" and \"completion\", \"text\", \"messages\" or \
                 \"input_ids\"; name others with --prompt-field and --completion-field, or --text-field",
                listed(fields.keys())
            )),
        }
    }

    fn missing(&self, fields: &Fields, name: &str, flag: &str) -> Refusal {
        if find(fields, name).is_some() {
            return format!("{} is null; fill it in or remove the record", quoted(name));
        }
        let in_use = if self.classifies { [self.text, self.label] } else { [self.prompt, self.completion] };
        let is_used = |key: &str| in_use.into_iter().chain(flag.split(' ')).any(|used| same_name(key, used));
        let unused: Vec<&String> = fields.keys().filter(|key| !is_used(key)).collect();
        let is_plain = |name: &str| name.len() <= 60 && name.chars().all(|c| c.is_alphanumeric() || c == '_');
        let suggestion = match unused[..] {
            [only] if is_plain(only) => only.clone(),
            [only] => quoted(only),
            _ => "NAME".to_owned(),
        };
        format!("no {} field (found {}); pass {flag} {suggestion}", quoted(name), listed(fields.keys()))
    }
}

impl Columns for Schema<'_> {
    fn is_wanted(&self, name: &str) -> bool {
        let is_among = |names: &[&str]| names.iter().any(|wanted| same_name(name, wanted));
        match self.classifies {
            true => is_among(&[self.text, self.label, "labels", "input_ids", "attention_mask"]),
            false => is_among(&[self.prompt, self.completion, self.text]) || is_among(&FIXED_NAMES),
        }
    }

    fn make_a_record(&self, names: &[String]) -> bool {
        let has = |wanted: &str| names.iter().any(|name| same_name(name, wanted));
        let is_pair = has(self.prompt) && has(self.completion);
        if self.classifies {
            (has(self.text) || has("input_ids")) && (has(self.label) || has("labels"))
        } else if self.options.prompt_field.is_some() || self.options.completion_field.is_some() {
            is_pair
        } else if self.options.text_field.is_some() {
            has(self.text)
        } else {
            let is_instruction = has("instruction") && has("output");
            is_pair || is_instruction || [self.text, "input_ids", "messages", "conversations"].into_iter().any(has)
        }
    }
}

/// The field called `name`, or else the one that differs from it only in spelling.
pub(super) fn find<'a>(fields: &'a Fields, name: &str) -> Option<&'a Value> {
    fields.get(name).or_else(|| fields.iter().find(|(key, _)| same_name(key, name)).map(|(_, value)| value))
}

/// Whether two names are equal apart from case, spaces, hyphens and underscores.
fn same_name(left: &str, right: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|&c| !c.is_whitespace() && !matches!(c, '_' | '-')).flat_map(char::to_lowercase)
    }
    letters(left).eq(letters(right))
}
