//! Brings a chat's roles, reasoning and text to the form that one template takes.

use serde_json::Value;

use super::literal::Literals;
use super::markup::is_tag;
use super::syntax::AnswerSyntax;
use super::template::Template;
use super::template_form::{Entries, Entry, REASONING_FIELDS};

pub(super) struct Conforming {
    syntax: AnswerSyntax,
    /// What a user or a tool cannot write.
    of_input: Literals,
    /// An answer and a system prompt may have a template's tags that are no special tokens, as calls in Hermes' data do.
    of_output: Literals,
    knows_developer: bool,
    /// Whether the template writes the reasoning itself.
    takes_reasoning: bool,
    /// Whether it takes all before `</think>` for a thought.
    splits_thought: bool,
}

impl Conforming {
    /// `added` has each added token, and whether it is special.
    pub(super) fn new(template: &Template, syntax: AnswerSyntax, added: &[(String, bool)]) -> Result<Self, String> {
        let special = || added.iter().filter(|(_, is_special)| *is_special).map(|(token, _)| &**token);
        let tags = added.iter().map(|(token, _)| &**token).filter(|token| is_tag(token) && template.mentions(token));
        Ok(Self {
            syntax,
            of_input: Literals::new(special().chain(tags))?,
            of_output: Literals::new(special().chain(syntax.thought_tags()).chain(AnswerSyntax::USUAL.thought_tags()))?,
            knows_developer: ["== 'developer'", "== \"developer\"", "=='developer'"]
                .iter()
                .any(|it| template.mentions(it)),
            takes_reasoning: template.mentions(REASONING_FIELDS[0]) || syntax.thought != AnswerSyntax::USUAL.thought,
            splits_thought: template.mentions(AnswerSyntax::USUAL.thought_tags()[1]),
        })
    }

    /// `endings` are the tokens that the template closes an answer with.
    pub(super) fn apply(&self, chat: &mut Entries, endings: &[&str]) {
        if !self.knows_developer {
            developer_as_system(&mut chat.messages);
        }
        chat.variables.values_mut().for_each(|variable| self.of_input.all(variable));
        for message in &mut chat.messages {
            match message.role() {
                "assistant" => self.answer(message, endings),
                "system" | "developer" => self.of_output.all(&mut message.fields),
                _ => self.of_input.all(&mut message.fields),
            }
        }
    }

    /// As [`AnswerSyntax::split_thought`], also where the prompt had opened the thought.
    pub(super) fn inline_thought<'a>(&self, text: &'a str) -> Option<[&'a str; 4]> {
        let [open, close] = AnswerSyntax::USUAL.thought_tags();
        let unopened =
            || text.split_once(close).filter(|(reasoning, _)| self.splits_thought && !reasoning.contains(open));
        self.syntax.split_thought(text).or_else(|| unopened().map(|(reasoning, rest)| ["", reasoning, close, rest]))
    }

    fn answer(&self, message: &mut Entry, endings: &[&str]) {
        let text = message.text().to_owned();
        let text = endings.iter().find_map(|end| text.trim_end().strip_suffix(end)).unwrap_or(&text);
        let of_field = message.fields[REASONING_FIELDS[0]].as_str().map(|it| it.trim().to_owned());
        // Escapes could hide a token in arguments that are still text.
        for call in message.fields.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
            let arguments = &mut call["function"]["arguments"];
            let escaped = arguments.as_str().filter(|text| text.contains('\\'));
            if let Some(parsed) = escaped.and_then(|text| serde_json::from_str::<Value>(text).ok()) {
                let mut hidden = parsed.clone();
                self.of_input.all(&mut hidden);
                if hidden != parsed {
                    *arguments = hidden.to_string().into();
                }
            }
            self.of_input.all(call);
        }
        self.of_output.all(&mut message.fields);
        let hidden = |text: &str| self.of_output.text(text);
        message.fields["content"] =
            match self.inline_thought(text).filter(|[open, ..]| of_field.is_none() || !open.is_empty()) {
                None => hidden(text),
                Some([open, reasoning, close, rest]) if !self.takes_reasoning && of_field.is_none() => {
                    [open, &hidden(reasoning), close, &hidden(rest)].concat()
                }
                Some([_, reasoning, _, rest]) => {
                    let mut thoughts = Vec::from_iter(of_field.as_deref().into_iter().chain([reasoning.trim()]));
                    thoughts.dedup();
                    let reasoning = hidden(thoughts.join("\n\n").trim());
                    for name in REASONING_FIELDS.into_iter().filter(|_| !reasoning.is_empty()) {
                        message.fields[name] = reasoning.as_str().into();
                    }
                    hidden(rest.trim_start())
                }
            }
            .into();
    }
}

/// Few templates take two system messages, so one that follows another joins it.
fn developer_as_system(messages: &mut Vec<Entry>) {
    if messages.iter().all(|message| message.role() != "developer") {
        return;
    }
    messages.iter_mut().filter(|it| it.role() == "developer").for_each(|it| it.fields["role"] = "system".into());
    messages.dedup_by(|later, earlier| {
        let joins = later.role() == "system" && earlier.role() == "system";
        if joins {
            earlier.fields["content"] = format!("{}\n\n{}", earlier.text(), later.text()).into();
        }
        joins
    });
}
