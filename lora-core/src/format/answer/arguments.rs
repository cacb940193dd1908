//! Reads the arguments of a tool call, in the notations that are not JSON too.

use serde_json::{Map, Value};

use crate::tokenizer::Markup;

const MOST_DEPTH: usize = 64;
/// Keywords of a schema that allow any value.
pub(super) const ANNOTATIONS: [&str; 5] = ["title", "description", "default", "examples", "$schema"];

/// A place in an answer's marked text. White space before each thing is passed over.
pub(super) struct Cursor<'a> {
    rest: &'a str,
    markup: &'a Markup,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(text: &'a str, markup: &'a Markup) -> Self {
        Self { rest: text, markup }
    }

    pub(super) fn rest(&self) -> &'a str {
        self.rest
    }

    pub(super) fn expect(&mut self, tag: &str) -> Option<()> {
        self.rest = self.rest.trim_start().strip_prefix(tag)?;
        Some(())
    }

    /// All up to `tag`, which is passed too.
    pub(super) fn until(&mut self, tag: &str) -> Option<String> {
        let (text, rest) = self.rest.split_once(tag)?;
        self.rest = rest;
        Some(self.markup.shown(text))
    }

    /// A word that one of `ends` follows.
    pub(super) fn before(&mut self, ends: &[char]) -> Option<&'a str> {
        let (word, rest) = self.rest.split_at(self.rest.find(|it| ends.contains(&it) || Markup::is_mark(it))?);
        self.rest = rest;
        Some(word.trim())
    }

    pub(super) fn json(&mut self) -> Option<Value> {
        let mut values = serde_json::Deserializer::from_str(self.rest).into_iter::<Value>();
        let value = values.next()?.ok()?;
        let (text, rest) = self.rest.split_at(values.byte_offset());
        self.rest = rest;
        Some(if text.contains(Markup::is_mark) { self.shown(value) } else { value })
    }

    fn shown(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.markup.shown(&text).into(),
            Value::Array(items) => items.into_iter().map(|item| self.shown(item)).collect(),
            Value::Object(fields) => {
                fields.into_iter().map(|(key, it)| (self.markup.shown(&key), self.shown(it))).collect()
            }
            other => other,
        }
    }

    /// As JSON, but a string may stand between two of `quote`, and a key between none.
    pub(super) fn quoted_value(&mut self, quote: &str, depth: usize) -> Option<Value> {
        if depth > MOST_DEPTH {
            return None;
        }
        if self.expect("{").is_some() {
            let mut fields = Map::new();
            self.items("}", |cursor| {
                let key = cursor.string(quote).or_else(|| cursor.before(&[':']).map(str::to_owned))?;
                cursor.expect(":")?;
                fields.insert(key, cursor.quoted_value(quote, depth + 1)?);
                Some(())
            })?;
            return Some(fields.into());
        }
        if self.expect("[").is_some() {
            let mut items = Vec::new();
            self.items("]", |cursor| cursor.quoted_value(quote, depth + 1).map(|item| items.push(item)))?;
            return Some(items.into());
        }
        self.string(quote).map(Value::from).or_else(|| literal(self.before(&[',', '}', ']'])?))
    }

    fn string(&mut self, quote: &str) -> Option<String> {
        match self.expect(quote) {
            Some(()) => self.until(quote),
            None => Some(self.rest.trim_start().starts_with('"').then(|| self.json())??.as_str()?.to_owned()),
        }
    }

    fn items(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        while self.expect(close).is_none() {
            item(self)?;
            if self.expect(",").is_none() {
                return self.expect(close);
            }
        }
        Some(())
    }
}

/// Templates print a value as JSON, or as Python does.
fn literal(text: &str) -> Option<Value> {
    match text.trim() {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        text => serde_json::from_str(text).ok(),
    }
}

/// Whether `schema` takes strings alone, and says nothing of them but perhaps their `enum`.
pub(super) fn is_bare_string(schema: &Value) -> bool {
    let is_bare = |key: &String| ANNOTATIONS.contains(&key.as_str()) || ["type", "enum"].contains(&key.as_str());
    schema["type"] == "string" && schema.as_object().is_some_and(|keywords| keywords.keys().all(is_bare))
}

/// A value on lines of its own between two tags. Only its `schema` tells the string `75001` from the number.
pub(super) fn tagged_value(text: &str, schema: &Value) -> Value {
    let text = text.strip_prefix('\n').unwrap_or(text);
    let text = text.strip_suffix('\n').unwrap_or(text);
    let choices = || schema["anyOf"].as_array().into_iter().flatten().chain([schema]).map(|choice| &choice["type"]);
    let takes =
        |name: &str| choices().any(|it| it == name || it.as_array().is_some_and(|all| all.contains(&name.into())));
    let fits = |value: &Value| match value {
        Value::String(_) => !is_bare_string(schema),
        Value::Null => takes("null"),
        Value::Bool(_) => takes("boolean"),
        Value::Number(_) => takes("number") || takes("integer"),
        Value::Array(_) => takes("array"),
        Value::Object(_) => takes("object"),
    };
    literal(text).filter(|value| !takes("string") || fits(value)).unwrap_or_else(|| text.into())
}
