//! JSON Lines, a JSON array of records, and records that each span several lines.

use std::collections::HashMap;
use std::path::Path;

use serde_json::value::RawValue;
use serde_json::{Deserializer, Value};

use super::{Columns, Content, DataFile, Fields, Lines, MAX_RECORD_BYTES, Place, Visit, check_record_size};
use crate::error::{Error, Result};
use crate::records::Warnings;
use crate::terminal::quoted;

/// Fields whose numbers are data of their own, and not text to learn.
const STRUCTURED: [&str; 6] =
    ["tools", "functions", "tool_calls", "function_call", "arguments", "chat_template_kwargs"];

/// A noncharacter. After a quote, it opens a string that stands for a number.
const NUMBER_MARK: &str = "\"\u{fdd0}";

/// Whether `text` opens like JSON records, rather than like a table with a title in brackets.
pub(super) fn starts(text: &str) -> bool {
    let mut marks = text.chars().filter(|c| !c.is_whitespace());
    matches!((marks.next(), marks.next()), (Some('{'), _) | (Some('['), Some('{' | ']' | '[') | None))
}

pub(super) fn starts_with_record(text: &str) -> bool {
    let first = text.trim_start().trim_start_matches('[');
    matches!(Deserializer::from_str(first).into_iter::<&RawValue>().next(), Some(Ok(it)) if it.get().starts_with('{'))
}

/// Python writes a missing number as `NaN`, which JSON lacks. This makes it `null`.
pub(super) fn without_nan(text: String) -> String {
    const WORDS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];
    if !starts(&text) || !WORDS.iter().any(|word| text.contains(word)) {
        return text;
    }
    let (mut sound, mut rest, mut in_string) = (String::with_capacity(text.len()), text.as_str(), false);
    while let Some(c) = rest.chars().next() {
        let mut length = c.len_utf8();
        match c {
            '\\' if in_string => length += rest[1..].chars().next().map_or(0, char::len_utf8),
            '"' => in_string = !in_string,
            'N' | 'I' | '-' if !in_string && sound.trim_end().ends_with([':', ',', '[']) => {
                if let Some(after) = WORDS.iter().find_map(|word| rest.strip_prefix(word)) {
                    (sound, rest) = (sound + "null", after);
                    continue;
                }
            }
            _ => {}
        }
        sound += &rest[..length];
        rest = &rest[length..];
    }
    // Prose may start with a brace too.
    if starts_with_record(&sound) { sound } else { text }
}

/// Parses one value. A number that would be printed otherwise than it was written, as `19.90` would, becomes text.
pub(super) fn parse(source: &str) -> serde_json::Result<Value> {
    fn has_fraction(value: &Value) -> bool {
        match value {
            Value::Array(items) => items.iter().any(has_fraction),
            Value::Object(fields) => fields.values().any(has_fraction),
            other => other.is_f64(),
        }
    }
    fn restore(value: &mut Value, source: &str) -> serde_json::Result<()> {
        match value {
            _ if !has_fraction(value) => {}
            Value::Array(items) => {
                let sources: Vec<&RawValue> = serde_json::from_str(source)?;
                items.iter_mut().zip(sources).try_for_each(|(item, source)| restore(item, source.get()))?;
            }
            Value::Object(fields) => {
                let is_result = fields.get("role").is_some_and(|role| role == "tool");
                for (name, source) in serde_json::from_str::<HashMap<String, &RawValue>>(source)? {
                    let is_text =
                        |field: &&mut Value| !STRUCTURED.contains(&&*name) && (field.is_number() || !is_result);
                    fields.get_mut(&name).filter(is_text).map_or(Ok(()), |field| restore(field, source.get()))?;
                }
            }
            number if serde_json::to_string(number)? != source => *number = source.into(),
            _ => {}
        }
        Ok(())
    }
    let mut value = serde_json::from_str(source)?;
    restore(&mut value, source.trim()).map(|()| value)
}

/// Records as JSON text, which is small beside their parsed fields and has their numbers as they were written.
#[derive(Debug, Clone, Default)]
pub(crate) struct JsonRecords(pub(crate) Vec<Box<str>>);

impl IntoIterator for JsonRecords {
    type Item = Fields;
    type IntoIter = std::iter::Map<std::vec::IntoIter<Box<str>>, fn(Box<str>) -> Fields>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter().map(|json| if let Ok(Value::Object(fields)) = parse(&json) { fields } else { Fields::new() })
    }
}

impl DataFile {
    /// The JSON of each record with its numbers as they were written, if [`parse`] would change any of those.
    pub(crate) fn records_as_written(&self, columns: &dyn Columns) -> Option<Vec<String>> {
        #[cfg_attr(not(any(feature = "parquet", feature = "xlsx")), allow(irrefutable_let_patterns))]
        let Content::Text(text) = &self.content else { return None };
        // As strings, they pass through every layout of a file unharmed.
        let content = Content::Text(with_marked_numbers(text)?);
        let (marked, mut records) =
            (Self { path: self.path.clone(), encoding: None, delimiter: Default::default(), content }, Vec::new());
        let read = marked.for_each(columns, &mut Warnings::default(), |_, fields| {
            let json = Value::Object(fields).to_string();
            let mut parts = json.split(NUMBER_MARK);
            let start = parts.next().unwrap_or_default().to_owned();
            records.push(parts.fold(start, |record, part| record + &part.replacen('"', "", 1)));
            Ok(true)
        });
        read.ok().map(|()| records)
    }
}

/// `text` with a marked string for each number that would be printed otherwise. `None` if it has no such number.
fn with_marked_numbers(text: &str) -> Option<String> {
    if !starts_with_record(text) || text.contains('\u{fdd0}') || text.contains("\\ufdd0") || text.contains("\\uFDD0") {
        return None;
    }
    let (mut marked, mut copied, mut at, mut in_string) = (String::new(), 0, 0, false);
    while let Some(&byte) = text.as_bytes().get(at) {
        let mut length = 1;
        match byte {
            b'\\' if in_string => length = 2,
            b'"' => in_string = !in_string,
            b'-' | b'0'..=b'9' if !in_string => {
                length = text[at..].bytes().take_while(|byte| b"0123456789+-.eE".contains(byte)).count();
                let source = &text[at..at + length];
                if source.parse::<serde_json::Number>().is_ok_and(|number| number.to_string() != source) {
                    marked.extend([&text[copied..at], NUMBER_MARK, source, "\""]);
                    copied = at + length;
                }
            }
            _ => {}
        }
        at += length;
    }
    (copied > 0).then(|| marked + &text[copied..])
}

/// Reads the records in `part`, which is a slice of the file's `text`.
pub(super) fn read(path: &Path, text: &str, part: &str, visit: Visit<'_>) -> Result<()> {
    let (mut lines, mut rest, mut in_array) = (Lines::new(text.as_bytes()), part, false);
    loop {
        rest = rest.trim_start_matches(|c: char| c.is_whitespace() || c == ',');
        let line = lines.at(rest.as_ptr().addr() - text.as_ptr().addr());
        match (rest.as_bytes().first(), in_array) {
            (None, false) => return Ok(()),
            (None, _) => return Err(Error::at_line(path, line, "the file ends inside its list; it may be cut off")),
            (Some(b'['), false) | (Some(b']'), true) => (rest, in_array) = (&rest[1..], !in_array),
            _ => {
                // Its size is known before it is built, which takes many times the memory.
                let source = Deserializer::from_str(rest).into_iter::<&RawValue>().next().transpose();
                // For a broken record, the whole parser gives the better message.
                let start = || &rest[..rest.floor_char_boundary(MAX_RECORD_BYTES)];
                let source = source.ok().flatten().map_or_else(start, RawValue::get);
                let length = source.len();
                check_record_size(path, Place::Line(line), length)?;
                let fields = match parse(source) {
                    Ok(Value::Object(fields)) => fields,
                    Err(error) if rest.starts_with('{') => {
                        return Err(Error::at_line(path, line, explain(&error, line)));
                    }
                    _ => {
                        let found = quoted(rest.lines().next().unwrap_or_default());
                        let message =
                            format!(r#"a record must be a JSON object such as {{"text": "..."}}, not {found}"#);
                        return Err(Error::at_line(path, line, message));
                    }
                };
                rest = &rest[length..];
                if !visit(Place::Line(line), fields)? {
                    return Ok(());
                }
            }
        }
    }
}

/// serde's message, with its place counted from the top of the file and not from the record at `line`.
fn explain(error: &serde_json::Error, line: usize) -> String {
    let message = error.to_string();
    let cause = message.split(" at line ").next().unwrap_or_default();
    if error.is_eof() {
        "the file ends inside this record; it may be cut off".to_owned()
    } else if cause.starts_with("recursion limit") {
        "the record nests deeper than the limit of 128 levels".to_owned()
    } else if cause.starts_with("control character") {
        r"not valid JSON: a string is not closed, or holds a raw line break or tab (write \n or \t)".to_owned()
    } else if error.line() > 1 {
        format!("not valid JSON: {cause} at line {}, column {}", line + error.line() - 1, error.column())
    } else {
        format!("not valid JSON: {cause}, {} bytes into the record", error.column())
    }
}
