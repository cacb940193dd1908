//! What an answer must be, as a grammar in llguidance's form of Lark.

use std::fmt::Write;

use serde_json::{Value, json};

use super::arguments::{ANNOTATIONS, is_bare_string};
use super::{Expected, Thought};
use crate::error::{Error, Result};
use crate::terminal::quoted;
use crate::tokenizer::{CallSyntax, Markup};

/// As formatters write it. Bounded, or a model could write white space up to its limit.
const JSON_SPACE: &str = r" |\n(?: {0,32}|\t{0,8})";
const TERMINALS: &str = "SPACE: /[ \\n]{1,3}/\nTEXT: /(?s:.+)/\n";

#[derive(Debug, Clone, Default, PartialEq)]
#[cfg_attr(not(feature = "serve"), expect(dead_code, reason = "only a request forces a call"))]
pub(crate) enum ToolChoice {
    #[default]
    Auto,
    Required,
    Named(String),
}

/// What a caller asks of an answer.
#[derive(Debug, Clone, Default)]
pub(crate) struct Demands {
    /// The JSON schema of the content.
    pub(crate) schema: Option<Value>,
    pub(crate) tool_choice: ToolChoice,
    pub(crate) has_one_call_at_most: bool,
}

struct Grammar<'a> {
    markup: &'a Markup,
    rules: String,
    count: usize,
}

impl Demands {
    /// `None` if the answer is free. Reasoning always is.
    pub(crate) fn grammar(&self, expected: &Expected, markup: &Markup) -> Result<Option<String>> {
        let (choice, is_auto) = (&self.tool_choice, self.tool_choice == ToolChoice::Auto);
        let is_chosen = |function: &&Value| !matches!(choice, ToolChoice::Named(name) if function["name"] != *name);
        let functions = Vec::from_iter(expected.functions.iter().filter(is_chosen));
        // Free text can be told from a call only by a token.
        let is_strict = functions.iter().any(|function| function["strict"] == true)
            && markup.marked(markup.syntax.call_tags[0]).starts_with(Markup::is_mark);
        match choice {
            ToolChoice::Auto if self.schema.is_none() && !is_strict => return Ok(None),
            ToolChoice::Required if functions.is_empty() => {
                return Err(Error::invalid("a call is required, but there are no tools"));
            }
            ToolChoice::Named(name) if functions.is_empty() => {
                return Err(Error::invalid(format!(
                    "a call of {} is required, but that is none of the tools",
                    quoted(name)
                )));
            }
            _ => {}
        }
        let mut grammar = Grammar { markup, rules: String::new(), count: 0 };
        let is_single = self.has_one_call_at_most || matches!(choice, ToolChoice::Named(_));
        let calls = (!functions.is_empty()).then(|| grammar.calls(&functions, is_single));
        let content = self.schema.as_ref().filter(|_| is_auto).map(|schema| grammar.json(schema.clone()));
        let answer = match (content, calls) {
            (None, Some(calls)) if is_auto => format!("TEXT? {calls}?"),
            (content, calls) => format!("SPACE? ({})", Vec::from_iter(content.into_iter().chain(calls)).join(" | ")),
        };
        let [open, close] = markup.syntax.thought_tags();
        let thought = match expected.thought {
            Some(Thought::Open) => grammar.text_until(close),
            Some(Thought::Likely) => format!("({} {})?", grammar.tag(open), grammar.text_until(close)),
            _ => String::new(),
        };
        Ok(Some(format!("start: {thought} {answer}\n{}{TERMINALS}", grammar.rules)))
    }
}

impl Grammar<'_> {
    /// Adds a rule, and gives its name.
    fn rule(&mut self, options: &str, body: &str) -> String {
        self.count += 1;
        let _ = writeln!(self.rules, "rule{}{options}: {body}", self.count);
        format!("rule{}", self.count)
    }

    fn tag(&self, tag: &str) -> String {
        let parts = self.markup.marked(tag);
        let parts = parts.split_inclusive(Markup::is_mark).map(|part| {
            match part.chars().last().and_then(|it| self.markup.id_of(it)) {
                Some(id) => format!("{} <[{id}]>", text(part.trim_end_matches(Markup::is_mark))),
                None => text(part),
            }
        });
        Vec::from_iter(parts).join(" ")
    }

    /// Any text, and then `tag`.
    fn text_until(&mut self, tag: &str) -> String {
        match self.markup.marked(tag).starts_with(Markup::is_mark) {
            true => format!("TEXT? {}", self.tag(tag)),
            false => self.rule(&format!("[suffix={}]", text(tag)), "/(?s:.*)/"),
        }
    }

    fn json(&mut self, mut schema: Value) -> String {
        if !schema.is_object() {
            schema = json!({"allOf": [schema]});
        }
        // This also replaces options by which a schema could ask not to be followed.
        schema["x-guidance"] = json!({"whitespace_pattern": JSON_SPACE});
        self.rule("", &format!("%json {schema}"))
    }

    fn calls(&mut self, functions: &[&Value], is_single: bool) -> String {
        let each = Vec::from_iter(functions.iter().map(|function| self.call(function)));
        let (any, [open, close]) =
            (self.rule("", &each.join(" | ")), self.markup.syntax.call_tags.map(|tag| self.tag(tag)));
        let (before, after) =
            (if open.is_empty() { "" } else { "SPACE?" }, if close.is_empty() { "" } else { "SPACE?" });
        let tagged = |inside: &str| format!("{open} {before} {inside} {after} {close}");
        let body = match self.markup.syntax.call {
            CallSyntax::JsonList if is_single => tagged(&format!(r#""[" {any} "]""#)),
            CallSyntax::JsonList => tagged(&format!(r#""[" {any} (", " {any})* "]""#)),
            _ if is_single || open.is_empty() => tagged(&any),
            _ => format!("{0} (SPACE? {0})*", tagged(&any)),
        };
        self.rule("", &body)
    }

    fn call(&mut self, function: &Value) -> String {
        let (name, syntax) = (function["name"].as_str().unwrap_or_default(), self.markup.syntax.call);
        let mut schema =
            Some(&function["parameters"]).filter(|it| it.is_object()).map_or(json!({"properties": {}}), Value::clone);
        schema["type"] = "object".into();
        let mut as_json = |key: &str| {
            format!(
                r#"{} {} "}}""#,
                text(&format!(r#"{{"name": {}, "{key}": "#, function["name"])),
                self.json(schema.clone())
            )
        };
        match syntax {
            CallSyntax::Json(key) => as_json(key),
            CallSyntax::JsonList => as_json("arguments"),
            CallSyntax::NameAndJson(between) => format!("{} {} {}", text(name), self.tag(between), self.json(schema)),
            CallSyntax::Quoted { before_name, quote } => {
                // Its templates sort the keys.
                schema.get_mut("properties").and_then(Value::as_object_mut).into_iter().for_each(|it| it.sort_keys());
                let arguments = self.arguments(&schema, ",", |grammar, key, value| {
                    let string = grammar.string(&value, quote).map(|string| format!("{} {string}", grammar.tag(quote)));
                    format!("{} {}", text(&format!("{key}:")), string.unwrap_or_else(|| grammar.json(value)))
                });
                let arguments = arguments.map_or_else(|| self.json(schema), |it| format!(r#""{{" {it} "}}""#));
                format!("{} {} {arguments}", self.tag(before_name), text(name))
            }
            CallSyntax::Tagged { function, parameter: [open, named, close] } => {
                let arguments = self.arguments(&schema, "", |grammar, key, value| {
                    let close = format!("\n{close}");
                    let string = grammar.string(&value, &close);
                    let value = string.unwrap_or_else(|| format!("{} {}", grammar.json(value), grammar.tag(&close)));
                    format!(r#"{} {value} "\n""#, grammar.tag(&format!("{open}{key}{named}\n")))
                });
                let arguments = arguments.unwrap_or_else(|| self.json(schema));
                format!(
                    "{} {arguments} {}",
                    self.tag(&format!("{}{name}{}\n", function[0], function[1])),
                    self.tag(function[2])
                )
            }
        }
    }

    /// A string with no escapes and then `close`, if `schema` asks for no more than that can give.
    fn string(&mut self, schema: &Value, close: &str) -> Option<String> {
        let Some(choices) = schema["enum"].as_array() else {
            return is_bare_string(schema).then(|| self.text_until(close));
        };
        let choices =
            choices.iter().map(|it| it.as_str().filter(|it| !it.is_empty()).map(text)).collect::<Option<Vec<_>>>()?;
        (is_bare_string(schema) && !choices.is_empty())
            .then(|| format!("({}) {}", choices.join(" | "), self.tag(close)))
    }

    /// Each property in turn, if `schema` only lists them. Any other is met by JSON, which the parser takes too.
    fn arguments(
        &mut self,
        schema: &Value,
        separator: &str,
        mut argument: impl FnMut(&mut Self, &str, Value) -> String,
    ) -> Option<String> {
        let (properties, required) =
            (schema["properties"].as_object()?, schema["required"].as_array().map_or(&[][..], Vec::as_slice));
        let known = ["type", "properties", "required", "additionalProperties", "$defs", "definitions"];
        let is_word =
            |key: &String| !key.is_empty() && key.chars().all(|it| it.is_alphanumeric() || "_-.".contains(it));
        if !schema.as_object()?.keys().all(|key| known.iter().chain(&ANNOTATIONS).any(|it| it == key))
            || !required.iter().all(|key| key.as_str().is_some_and(|key| properties.contains_key(key)))
            || !properties.iter().all(|(key, value)| is_word(key) && value.is_object())
            || schema
                .to_string()
                .split(r#""$ref":""#)
                .skip(1)
                .any(|it| !it.starts_with("#/$defs/") && !it.starts_with("#/definitions/"))
        {
            return None;
        }
        // The rest of them where none has been written yet, and where one has.
        let (mut first, mut further) = (String::new(), String::new());
        for (key, value) in properties.iter().rev() {
            let mut value = value.clone();
            for name in ["$defs", "definitions"]
                .into_iter()
                .filter(|name| !is_bare_string(&properties[key]) && schema[name].is_object())
            {
                value[name] = schema[name].clone();
            }
            let own = argument(self, key, value);
            let own = self.rule("", &own);
            let or = |rest: &str| {
                if required.contains(&key.as_str().into()) { String::new() } else { format!(r#"| {rest} """#) }
            };
            first = self.rule("", &format!("{own} {further} {}", or(&first)));
            further = self.rule("", &format!("{} {own} {further} {}", text(separator), or(&further)));
        }
        Some(first)
    }
}

/// A literal, which is written as in JSON.
fn text(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string() }
}
