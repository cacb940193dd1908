//! Questions with their contexts and answers, in SQuAD's nested file or one to a row.

use std::ops::Range;

use lora_core::declare::*;
use serde_json::Value;

pub(super) const FIELDS: [&str; 5] = ["question", "context", "answers", "answer", "paragraphs"];
/// What SQuAD's files have beside those.
const NOTES: [&str; 4] = ["id", "title", "plausible_answers", "is_impossible"];

#[derive(Debug)]
pub(super) struct Question {
    pub(super) text: String,
    pub(super) context: String,
    /// Each is right. There are none if the context does not answer it.
    pub(super) answers: Vec<String>,
    /// Where the first of them stands in the context.
    pub(super) bytes: Option<Range<usize>>,
}

/// The names of the fields.
pub(super) struct Layout<'a> {
    question: &'a str,
    context: &'a str,
    answers: Option<&'a str>,
}

impl<'a> Layout<'a> {
    pub(super) fn new(options: &'a DataOptions) -> Self {
        let [question, context, answers] = [TEXT_FIELD, PAIR_FIELD, LABEL_FIELD].map(|setting| options.field(setting));
        Self { question: question.unwrap_or("question"), context: context.unwrap_or("context"), answers }
    }

    pub(super) fn recognises(&self, record: &Fields) -> bool {
        let has = |wanted: &str| record.keys().any(|name| name.trim().eq_ignore_ascii_case(wanted));
        has("paragraphs") || (has(self.question) && has(self.context) && (has("answers") || has("answer")))
    }

    fn answers_of(&self, record: &Record<'_>) -> &'a str {
        self.answers.unwrap_or(if record.has("answer") && !record.has("answers") { "answer" } else { "answers" })
    }

    pub(super) fn texts(&self, record: &Record<'_>) -> Result<[String; 2], Refusal> {
        // Or a refusal would advise the answer as its own context.
        record.take(self.answers_of(record));
        Ok([record.text(self.question, TEXT_FIELD)?, record.text(self.context, PAIR_FIELD)?])
    }

    pub(super) fn question(&self, record: &Record<'_>) -> Result<Question, Refusal> {
        let [text, context] = self.texts(record)?;
        let [.., is_impossible] = NOTES.map(|name| record.take(name));
        let is_true =
            |mark: &Value| *mark == true || mark.as_str().is_some_and(|it| it.trim().eq_ignore_ascii_case("true"));
        let name = self.answers_of(record);
        let answers = match is_impossible.is_some_and(is_true) {
            true => Vec::new(),
            false => answers_in(&unpacked(record.field(name, LABEL_FIELD)?), record.take("answer_start")).ok_or_else(
                || format!("{name:?} must be a text, or a list of objects with \"text\" and \"answer_start\""),
            )?,
        };
        let found = |(answer, start): &(String, Option<usize>)| {
            let fix = "an answer must be a part of it, in the same spelling, or else an empty list";
            located(answer, *start, &context).ok_or_else(|| format!("{name:?} is not in {:?}; {fix}", self.context))
        };
        let bytes = answers.first().map(found).transpose()?;
        Ok(Question { text, context, answers: answers.into_iter().map(|(answer, _)| answer).collect(), bytes })
    }
}

impl Columns for Layout<'_> {
    fn is_wanted(&self, name: &str) -> bool {
        let own =
            [self.question, self.context, self.answers.unwrap_or("answers"), "answer", "answer_start", "is_impossible"];
        own.iter().any(|wanted| name.trim().eq_ignore_ascii_case(wanted))
    }

    fn make_a_record(&self, names: &[String]) -> bool {
        [self.question, self.context]
            .iter()
            .all(|wanted| names.iter().any(|name| name.trim().eq_ignore_ascii_case(wanted)))
    }

    fn nested(&self) -> &[&str] {
        &["paragraphs", "qas"]
    }
}

/// A table holds a list of answers as the text of its JSON.
fn unpacked(cell: &Value) -> Value {
    let parsed = cell.as_str().and_then(|text| serde_json::from_str(text).ok());
    let is_of_answers =
        |it: &Value| it.is_object() || it.as_array().is_some_and(|all| !all.iter().any(Value::is_number));
    parsed.filter(is_of_answers).unwrap_or_else(|| cell.clone())
}

/// Each answer that is not blank, with the character at which it is said to start.
fn answers_in(value: &Value, start: Option<&Value>) -> Option<Vec<(String, Option<usize>)>> {
    let one = |text: &str| {
        let start = start.and_then(|it| it.as_u64().or_else(|| it.as_str()?.trim().parse().ok()));
        Vec::from_iter((!text.trim().is_empty()).then(|| (text.trim().to_owned(), start.map(|it| it as usize))))
    };
    match value {
        Value::String(text) => Some(one(text)),
        Value::Number(number) => Some(one(&number.to_string())),
        Value::Object(fields) => answers_in(fields.get("text")?, fields.get("answer_start")),
        Value::Array(items) => {
            let each =
                items.iter().enumerate().map(|(index, item)| answers_in(item, start.and_then(|all| all.get(index))));
            each.collect::<Option<Vec<_>>>().map(|all| all.concat())
        }
        _ => None,
    }
}

/// The bytes of `answer` in `context`, where it stands nearest to the character `start`. Tools count characters in several ways.
fn located(answer: &str, start: Option<usize>, context: &str) -> Option<Range<usize>> {
    let is_inside_word = |byte: usize| {
        let (before, after) = context.split_at(byte);
        before.ends_with(char::is_alphanumeric) && after.starts_with(char::is_alphanumeric)
    };
    let said = start.map(|start| context.char_indices().nth(start).map_or(context.len(), |(byte, _)| byte));
    let places = said.filter(|&byte| context[byte..].starts_with(answer)).into_iter();
    let places = places.chain(context.match_indices(answer).map(|(byte, _)| byte));
    let distance = |&byte: &usize| match said {
        Some(said) => said.abs_diff(byte),
        None => usize::from(is_inside_word(byte) || is_inside_word(byte + answer.len())),
    };
    places.min_by_key(distance).map(|byte| byte..byte + answer.len())
}
