//! The kinds of record that a language model learns from, told apart by their field names.

use serde_json::Value;

use super::images::{has_images, is_image_field, may_hold_image};
use super::judging_fields::{CHOSEN, MARKS, REJECTED, chosen_field, rejected_field};
use super::messages::{chat, messages};
use crate::format::Transcript;
use crate::records::meaning::Meaning;
use crate::records::values::{self, Refusal, find, same_name};
use crate::records::{Columns, DataFiles, Fields, Record, how_to_ignore};
use crate::setting::{
    CHUNK, COMPLETION_FIELD, IGNORE_FIELD, INSTRUCTION, OBJECTIVE, PROMPT_FIELD, Setting, TEXT_FIELD,
};
use crate::tasks::DataOptions;
use crate::terminal::{listed, quoted};
use crate::tokenizer::Message;

impl Transcript {
    /// A judgement is of a chat's last answer, unless the record has its prompt apart.
    pub(super) fn with_last_answer_only(mut self, record: &Record<'_>) -> Self {
        let is_whole = ["messages", "conversations", "instruction"].iter().any(|name| record.peek(name).is_some());
        if let (Self::Chat(chat) | Self::Instruction(chat), true) = (&mut self, is_whole) {
            let last = chat.messages.iter().rposition(|message| message.role() == "assistant");
            if let Some(last) = last.filter(|last| last + 1 < chat.messages.len()) {
                record.warn("the messages after the last answer are left out");
                chat.messages.truncate(last + 1);
            }
            let answers = chat.messages.iter_mut().rev().filter(|message| message.role() == "assistant");
            answers.skip(1).for_each(|message| message.is_supervised = false);
        }
        self
    }
}

/// Each has a 0 for a token that is not to be learnt.
const MASKS: [&str; 3] = ["completion_mask", "assistant_masks", "loss_mask"];
/// Without these, an answer would be taught as if it could be known from its prompt alone.
pub(super) const TEXT_CONTEXT: [&str; 3] = ["input", "context", "passage"];
const LISTED_CONTEXT: [&str; 3] = ["history", "tools", "documents"];
/// What `generate` adds to a record.
pub(super) const GENERATED: [&str; 3] = ["generated", "reasoning", "tool_calls"];
/// The fields of record kinds that no flag renames.
const FIXED_NAMES: [&str; 16] = [
    "input_ids",
    "labels",
    "attention_mask",
    "messages",
    "conversations",
    "tools",
    "functions",
    "documents",
    "chat_template_kwargs",
    "system",
    "instruction",
    "input",
    "output",
    "context",
    "response",
    "history",
];

/// Reads rows as prompts with their answers, in any of the layouts that data sets give them.
#[derive(Debug, Clone, Copy)]
pub struct Transcripts<'a> {
    pub(super) options: &'a DataOptions,
    pub(super) prompt: &'a str,
    pub(super) completion: &'a str,
    text: &'a str,
}

impl<'a> Transcripts<'a> {
    /// With the field names of `options`.
    pub fn new(options: &'a DataOptions) -> Self {
        Self {
            options,
            prompt: options.prompt_field.as_deref().unwrap_or("prompt"),
            completion: options.completion_field.as_deref().unwrap_or("completion"),
            text: options.text_field.as_deref().unwrap_or("text"),
        }
    }

    pub(super) fn names_pair(&self) -> bool {
        self.options.prompt_field.is_some()
            || self.options.completion_field.is_some()
            || self.options.prompt_template.is_some()
    }

    pub(super) fn require<'r>(&self, record: &Record<'r>, name: &str, setting: Setting) -> Result<&'r Value, Refusal> {
        record.require(name, setting, [self.prompt, self.completion])
    }

    /// Supervised training on these would teach the bad answers, or lose the good ones.
    pub(super) fn refuse_preferences(&self, record: &Record<'_>) -> Result<(), Refusal> {
        if let Some(rejected) = rejected_field(record.fields).filter(|_| self.is_preference(record)) {
            let alone = match chosen_field(record.fields) {
                Some(chosen) => format!("{COMPLETION_FIELD} {chosen}"),
                None => format!("{IGNORE_FIELD} {rejected}"),
            };
            let fix =
                format!("train all records as such with {OBJECTIVE} dpo, or only the chosen answers with {alone}");
            return Err(format!("this is a preference pair, with a chosen and a rejected answer; {fix}"));
        }
        self.bad_mark(record).map_or(Ok(()), |name| {
            let (field, choice) = (quoted(name), how_to_ignore(&[name]));
            Err(format!("{field} marks this answer as bad; mark every record and pass {OBJECTIVE} kto. {choice}"))
        })
    }

    /// Naming the prompt's field says what the model is to see. Without that, a record's context is a part of it.
    pub(super) fn refuse_unused_context(&self, record: &Record<'_>) -> Result<(), Refusal> {
        let is_lost = |name: &&str| {
            record.is_unused(name) && self.options.prompt_field.is_none() && self.options.prompt_template.is_none()
        };
        TEXT_CONTEXT.into_iter().chain(LISTED_CONTEXT).find(is_lost).map_or(Ok(()), |name| {
            let fix = match name {
                "passage" => "call it \"context\", the prompt \"instruction\" and the answer \"output\"",
                _ => "call the prompt \"instruction\" and the answer \"output\", which reads them all",
            };
            let (field, choice) = (quoted(name), how_to_ignore(&[name]));
            Err(format!("the model would not see the field {field} beside this kind of record; {fix}. {choice}"))
        })
    }

    fn pair(&self, record: &Record<'_>) -> Result<Transcript, Refusal> {
        let names = [self.prompt, self.completion];
        let instead = (!record.has(self.prompt)).then(|| self.options.instruction_for(record)).flatten();
        let prompt = instead.as_ref().map_or_else(|| record.need(self.prompt, PROMPT_FIELD, names), Ok)?;
        // To say nothing is an answer that can be judged, so only null is no answer at all.
        if find(record.fields, self.completion).is_some_and(Value::is_null) {
            record.lacks(self.completion);
        }
        let completion = self.require(record, self.completion, COMPLETION_FIELD)?;
        self.answered(record, (self.prompt, prompt), (self.completion, completion))
    }

    /// A user's request and its answer. Like an instruction, it is a chat if the model has a template.
    pub(super) fn requested(
        &self,
        record: &Record<'_>,
        request: (&str, &Value),
        answer: (&str, &Value),
    ) -> Result<Transcript, Refusal> {
        let turns = |(name, value): (&str, &Value), role| match is_chat(value) {
            true => messages(record, name, value),
            false => Ok(vec![Message::new(role, &values::text(name, value)?)]),
        };
        let mut whole = turns(request, "user")?;
        whole.iter_mut().for_each(|message| message.is_supervised = false);
        whole.extend(turns(answer, "assistant")?);
        let has_messages = is_chat(request.1) || answer.1.is_array();
        chat(record, whole).map(if has_messages { Transcript::Chat } else { Transcript::Instruction })
    }

    /// A prompt and its answer, each after its field's name, and each a text or messages.
    pub(super) fn answered(
        &self,
        record: &Record<'_>,
        prompt: (&str, &Value),
        completion: (&str, &Value),
    ) -> Result<Transcript, Refusal> {
        // A table's empty cell does not make its row another kind of record.
        let has_system = find(record.fields, "system").is_some() && !same_name(prompt.0, "system");
        let has_messages = is_chat(prompt.1) || completion.1.is_array();
        if has_messages || has_images(record) || (has_system && self.options.separator.is_none()) {
            return self.requested(record, prompt, completion);
        }
        let (prompt, completion) = (values::text(prompt.0, prompt.1)?, values::text(completion.0, completion.1)?);
        let system = if has_system { record.take_text("system")? } else { None };
        Ok(Transcript::Completion { system, prompt, completion })
    }

    fn text(&self, record: &Record<'_>) -> Result<Transcript, Refusal> {
        if let Some(request) = self.options.instruction_for(record).or_else(|| has_images(record).then(|| "".into())) {
            let answer = values::text(self.text, record.need(self.text, TEXT_FIELD, [self.prompt, self.completion])?)?;
            let turns =
                vec![Message::new("user", &values::text("instruction", &request)?), Message::new("assistant", &answer)];
            return chat(record, turns).map(Transcript::Instruction);
        }
        let text = values::text(self.text, self.require(record, self.text, TEXT_FIELD)?)?;
        record.heed(CHUNK);
        Ok(Transcript::Text { text, is_chunked: self.options.chunk })
    }

    fn tokens(&self, record: &Record<'_>, ids: &Value) -> Result<Transcript, Refusal> {
        let masks = Vec::from_iter(MASKS.into_iter().filter_map(|name| Some((name, record.take(name)?))));
        let (ids, labels) = values::tokens(ids, record.take("labels"), record.take("attention_mask"), &masks)?;
        Ok(Transcript::Tokens { ids, labels })
    }

    pub(super) fn instruction(&self, record: &Record<'_>, answer: &str) -> Result<Transcript, Refusal> {
        let text = |name| values::text(name, self.require(record, name, COMPLETION_FIELD)?);
        let mut turns = Vec::new();
        for round in record
            .take("history")
            .map(|history| values::list("history", history))
            .transpose()?
            .iter()
            .flat_map(|it| it.iter())
        {
            let Some([request, answer]) = round.as_array().map(Vec::as_slice) else {
                return Err("each round of \"history\" must be a list of a request and its answer".to_owned());
            };
            turns.extend([
                Message::new("user", &values::text("history", request)?),
                Message::new("assistant", &values::text("history", answer)?),
            ]);
        }
        let request = instruction_request(record, text("instruction")?)?;
        if request.trim().is_empty() {
            record.lacks("instruction");
        }
        turns.extend([Message::new("user", &request), Message::new("assistant", &text(answer)?)]);
        chat(record, turns).map(Transcript::Instruction)
    }

    /// What a row says. Of a pair, that is the answer which the options name.
    pub fn transcript(&self, record: &Record<'_>) -> Result<Transcript, Refusal> {
        if CHOSEN.iter().any(|name| same_name(self.completion, name)) && rejected_field(record.fields).is_some() {
            return self.preference(record).map(|[chosen, _]| chosen);
        }
        self.own_kind(record)
    }

    /// What the record is, apart from any rejected answer.
    pub(super) fn own_kind(&self, record: &Record<'_>) -> Result<Transcript, Refusal> {
        let fields = record.fields;
        if self.names_pair() {
            return self.pair(record);
        }
        if self.options.text_field.is_some() {
            return self.text(record);
        }
        if let Some(ids) = record.take("input_ids") {
            return self.tokens(record, ids);
        }
        if let Some((name, value)) =
            ["messages", "conversations"].into_iter().find_map(|name| Some((name, record.take(name)?)))
        {
            return chat(record, messages(record, name, value)?).map(Transcript::Chat);
        }
        let has = |name: &str| values::present(fields, name).is_some();
        let answer = ["output", "response"].into_iter().find(|name| has(name));
        if let Some(answer) = answer.filter(|_| has("instruction") && record.peek(self.completion).is_none()) {
            return self.instruction(record, answer);
        }
        let has_half_of_pair = record.peek(self.prompt).or(record.peek(self.completion)).is_some();
        match find(fields, self.text) {
            Some(_) if !has_half_of_pair => self.text(record),
            _ if find(fields, self.prompt).or(find(fields, self.completion)).is_some() => self.pair(record),
            _ if find(fields, "instruction").or(find(fields, "output")).is_some() => {
                let (name, start, setting) = match has("instruction") {
                    true => ("output", format!("{PROMPT_FIELD} instruction "), COMPLETION_FIELD),
                    false => ("instruction", format!("{COMPLETION_FIELD} output "), PROMPT_FIELD),
                };
                Err(record.missing_beside(name, (&start, setting), [self.prompt, self.completion]))
            }
            _ if fields.iter().any(|(name, value)| Meaning::of(name, value) == Some(Meaning::Rejected)) => {
                Err(format!(
                    "no known fields (found {}); call a pair's fields \"prompt\", \"chosen\" and \"rejected\"",
                    listed(fields.keys())
                ))
            }
            _ => Err(format!(
                "no known fields (found {}); records need \"prompt\" and \"completion\", \"text\", \"messages\" or \
                 \"input_ids\"; name others with {PROMPT_FIELD} and {COMPLETION_FIELD}, or {TEXT_FIELD}",
                listed(fields.keys())
            )),
        }
    }
}

impl DataOptions {
    pub(crate) fn may_find_images(&self, files: &DataFiles) -> bool {
        self.find_record(files, &Transcripts::new(self), |fields| fields.iter().any(may_hold_image)).is_some()
    }

    /// The prompt of a record that has none. That of an adapter is only for images.
    pub(super) fn instruction_for(&self, record: &Record<'_>) -> Option<Value> {
        let given = self.instruction.as_deref().filter(|_| !self.recalled.contains(&INSTRUCTION) || has_images(record));
        given.inspect(|_| record.heed(INSTRUCTION)).map(Value::from)
    }
}

/// Whether the options or a record's fields speak of prompts, answers or tokens, and not just of a text.
pub(in crate::tasks) fn is_for_writing(fields: &Fields, options: &DataOptions) -> bool {
    let names = ["prompt", "completion", "messages", "conversations", "instruction", "input_ids", CHOSEN[0]];
    let has_own_fields = options.text_field.is_none() && names.into_iter().any(|name| find(fields, name).is_some());
    has_own_fields
        || options.instruction.is_some()
        || options.objective.is_some()
        || Transcripts::new(options).names_pair()
}

/// Whether a value is a list of messages, also as a cell's text.
pub(super) fn is_chat(value: &Value) -> bool {
    let is_message = |it: &Value| it["role"].is_string() && it["content"].is_string();
    value.is_array() || values::list("", value).is_ok_and(|list| list.first().is_some_and(is_message))
}

/// What the user says in an Alpaca or a Dolly record, in training and when it is asked.
pub(super) fn instruction_request(record: &Record<'_>, instruction: String) -> Result<String, Refusal> {
    let parts = [Some(instruction), record.take_text("input")?, record.take_text("context")?];
    Ok(Transcript::request(parts.into_iter().flatten()))
}

impl Columns for Transcripts<'_> {
    fn is_wanted(&self, name: &str) -> bool {
        let is_among = |names: &[&str]| names.iter().any(|wanted| same_name(name, wanted));
        let named = [self.prompt, self.completion, self.text, self.options.label_field.as_deref().unwrap_or(MARKS[0])];
        [&named[..], &FIXED_NAMES, &MASKS, &MARKS, &CHOSEN, &REJECTED, &GENERATED].into_iter().any(is_among)
            || (self.options.sees_images && is_image_field(name))
    }

    fn prepare(&self, record: &mut Fields) -> Result<(), Refusal> {
        self.adopt_generated(record);
        Ok(())
    }

    fn make_a_record(&self, names: &[String]) -> bool {
        let named = |wanted: &str| names.iter().any(|name| same_name(name, wanted));
        let has = |wanted: &str| named(wanted) || (["completion", "output"].contains(&wanted) && named(GENERATED[0]));
        let is_pair = (has(self.prompt) && has(self.completion))
            || (CHOSEN.into_iter().any(has) && REJECTED.into_iter().any(has));
        if self.names_pair() {
            is_pair
        } else if self.options.text_field.is_some() {
            has(self.text)
        } else {
            let is_instruction = has("instruction") && (has("output") || has("response"));
            let is_instructed = self.options.instruction.is_some() && has(self.completion);
            is_pair
                || is_instruction
                || is_instructed
                || [self.text, "input_ids", "messages", "conversations"].into_iter().any(has)
        }
    }
}
