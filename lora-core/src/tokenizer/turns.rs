//! For each answer of a chat: the prompt that generation would give, and what the model must then write.
//!
//! Many templates render a message differently once others follow it. So each prompt is rendered from the messages
//! before it alone, and each answer as the last message of a chat.

use serde_json::Value;

use super::chat::Chat;
use super::chat_template::ChatTemplate;
use super::syntax::AnswerSyntax;
use super::template::IMAGE;
use super::template_form::{Entries, Entry, MARK, REASONING_FIELDS, said};
use crate::error::{Error, Result};
use crate::records::how_to_ignore;
use crate::setting::CHAT_TEMPLATE;
use crate::terminal::quoted;

fn fix() -> String {
    format!("pass one that can with {CHAT_TEMPLATE} FILE")
}

pub(crate) struct Turn {
    pub(crate) prompt: String,
    /// It ends with the token that closes the turn, where the template has one.
    pub(crate) answer: String,
    /// How many of the chat's images come before the answer.
    pub(crate) images: usize,
}

pub(crate) struct Turns<'a> {
    template: &'a ChatTemplate,
    chat: Entries,
    /// The messages' fields, as the template takes them.
    values: Vec<Value>,
    /// How many messages have been found in a prompt or an answer.
    done: usize,
    pub(crate) warnings: Vec<String>,
}

/// A message as the end of a rendering.
struct Written {
    text: String,
    /// Whether it goes on from the whole generation prompt. It does not if that opens a thought which it lacks.
    follows_prompt: bool,
}

/// An answer's reasoning in its tags, with the space after them.
struct Thought<'a> {
    block: String,
    text: &'a str,
    is_inline: bool,
    /// The answer's content without it.
    body: &'a str,
}

impl<'a> Thought<'a> {
    fn of(message: &'a Entry, syntax: AnswerSyntax) -> Option<Self> {
        let (content, [open, close]) = (message.text(), syntax.thought_tags());
        let mut fields = REASONING_FIELDS.iter().filter_map(|name| Some(message.fields[name].as_str()?.trim()));
        if let Some(text) = fields.find(|text| !text.is_empty()) {
            return Some(Self { block: syntax.thought.join(text), text, is_inline: false, body: content });
        }
        let (inside, body) = content.rsplit_once(close).map(|(inside, body)| (inside.trim(), body.trim_start()))?;
        let block = content[..content.len() - body.len()].trim_start().to_owned();
        Some(Self { block, text: inside.strip_prefix(open).unwrap_or(inside).trim(), is_inline: true, body })
    }
}

impl ChatTemplate {
    pub(crate) fn turns(&self, chat: &Chat) -> Result<Turns<'_>> {
        let mut warnings = Vec::new();
        let chat = self.adapted(chat, &mut warnings)?;
        for name in chat.variables.keys().filter(|name| !self.template.mentions(name)) {
            let unused = format!("the chat template makes no use of {}; {}", quoted(name), fix());
            // Without these, an answer would be taught as if it could be known from the messages alone.
            if name == "documents" {
                return Err(Error::invalid(format!("{unused}. {}", how_to_ignore(&[name]))));
            }
            warnings.push(unused);
        }
        let values = chat.messages.iter().map(|message| message.fields.clone()).collect();
        Ok(Turns { template: self, chat, values, done: 0, warnings })
    }
}

impl Turns<'_> {
    /// The next supervised turn. It is an error if the template loses any of it, or of the messages before it.
    pub(crate) fn next(&mut self) -> Result<Option<Turn>> {
        let Some(index) = (self.done..self.values.len()).find(|&at| self.chat.messages[at].is_supervised) else {
            return Ok(None);
        };
        let prompt = self.prompt(index)?;
        for earlier in self.done..index {
            self.check_shown(earlier, &prompt, index)?;
        }
        let answer = self.answer(index, &prompt)?;
        let answer = self.template.without_trailer(&answer, index + 1 == self.values.len()).to_owned();
        self.check_shown(index, &answer, index + 1)?;
        self.done = index + 1;
        let images = self.chat.messages[..index].iter().map(|it| it.text().matches(IMAGE).count()).sum();
        Ok(Some(Turn { prompt, answer, images }))
    }

    /// The text of the whole chat.
    pub(crate) fn whole(&self) -> Result<String> {
        self.render(&self.values, false)
    }

    fn render(&self, messages: &[Value], generation_prompt: bool) -> Result<String> {
        self.template.template.render(messages, &self.chat.variables, generation_prompt)
    }

    fn prompt(&self, index: usize) -> Result<String> {
        self.render(&self.values[..index], true).or_else(|error| {
            // Few templates can render a chat that has not begun.
            let opening = self.render(&[said("assistant", MARK)], false);
            if index > 0 { Err(error) } else { Ok(opening?.split_once(MARK).ok_or(error)?.0.to_owned()) }
        })
    }

    fn answer(&mut self, index: usize, prompt: &str) -> Result<String> {
        let message = &self.chat.messages[index];
        let (syntax, [open, close]) = (self.template.syntax, self.template.syntax.thought_tags());
        let (thought, is_open) = (Thought::of(message, syntax), prompt.trim_end().ends_with(open));
        let has_reasoning = thought.as_ref().is_some_and(|it| !it.text.is_empty() && it.block.starts_with(open));
        if has_reasoning && prompt.trim_end().ends_with(close) {
            let fix = r#"give the record "chat_template_kwargs": {"enable_thinking": true}, or remove the reasoning"#;
            return Err(self.error(index, format!("closes the thought before the reasoning; {fix}")));
        }
        let written = self.written(index, &message.fields, prompt)?;
        let without = |thought: &Thought<'_>| {
            let mut bare = message.fields.clone();
            bare.as_object_mut()
                .into_iter()
                .for_each(|it| it.retain(|name, _| !REASONING_FIELDS.contains(&name.as_str())));
            if thought.is_inline {
                bare["content"] = thought.body.into();
            }
            self.written(index, &bare, prompt).map(|written| written.text)
        };
        // The answer may happen to have the words of its reasoning.
        let is_shown = |it: &Thought<'_>| {
            written.text.contains(it.text)
                && (it.is_inline || written.text.contains(close) || !without(it).is_ok_and(|bare| bare == written.text))
        };
        if (written.follows_prompt || !is_open) && thought.as_ref().is_none_or(is_shown) {
            return Ok(written.text);
        }
        let rest = thought.as_ref().map(without).transpose()?.unwrap_or_default();
        let Some(Thought { block, is_inline, .. }) = thought else {
            let warning =
                "the chat template opens a thought, but the answer has no reasoning, so it learns to close it at once";
            self.warnings.push(warning.to_owned());
            return Ok(format!("{}{}", syntax.thought[1], written.text));
        };

        // The template strips reasoning, so that is put back before its rendering of the rest.
        if !is_inline && !is_open && syntax.thought == AnswerSyntax::USUAL.thought {
            self.warnings
                .push("the chat template has no place for reasoning, so it is learnt in <think> tags".to_owned());
        }
        let block = block
            .strip_prefix(open)
            .filter(|_| is_open)
            .map_or(&*block, |inside| inside.strip_prefix('\n').filter(|_| prompt.ends_with('\n')).unwrap_or(inside));
        Ok(format!("{block}{}", rest.trim_start()))
    }

    fn written(&self, index: usize, message: &Value, prompt: &str) -> Result<Written> {
        let mut messages = [&self.values[..index], std::slice::from_ref(message)].concat();
        if let Some(text) = self.render(&messages, false)?.strip_prefix(prompt) {
            return Ok(Written { text: text.to_owned(), follows_prompt: true });
        }
        // The two renderings differ, so they are compared from the end of the message before.
        let lost = || self.error(index, format!("does not show where the answer starts; {}", fix()));
        messages[index.checked_sub(1).ok_or_else(lost)?]["content"] = MARK.into();
        let after_mark = |messages: &[Value], generation_prompt| {
            Ok::<_, Error>(self.render(messages, generation_prompt)?.rsplit_once(MARK).ok_or_else(lost)?.1.to_owned())
        };
        let (opener, turn) = (after_mark(&messages[..index], true)?, after_mark(&messages, false)?);
        if let Some(text) = turn.strip_prefix(&opener) {
            return Ok(Written { text: text.to_owned(), follows_prompt: true });
        }
        messages[index] = said("assistant", "\u{fdd1}");
        let plain = after_mark(&messages, false)?;
        let header: String = opener.chars().zip(plain.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a).collect();
        Ok(Written { text: turn.strip_prefix(&header).ok_or_else(lost)?.to_owned(), follows_prompt: false })
    }

    /// Checks that a message is in `text`, which was rendered from the first `count` messages.
    fn check_shown(&mut self, index: usize, text: &str, count: usize) -> Result<()> {
        let message = &self.chat.messages[index];
        if message.calls().iter().any(|call| !text.contains(call["function"]["name"].as_str().unwrap_or_default())) {
            return Err(self.error(index, format!("cannot show a tool call; {}", fix())));
        }
        // A template may rightly leave earlier reasoning out of a prompt.
        let body = Thought::of(message, self.template.syntax)
            .filter(|_| message.role() == "assistant")
            .map_or(message.text(), |it| it.body);
        let is_structured = message.fields["content"].is_object() || message.fields["content"].is_array();
        if text.contains(body.trim()) && !is_structured {
            return Ok(());
        }
        let mut marked = self.values[..count].to_vec();
        marked[index]["content"] = MARK.into();
        let has_place = self.render(&marked, !message.is_supervised).is_ok_and(|it| it.contains(MARK));
        match (has_place, message.role()) {
            (true, _) if !message.is_supervised => {}
            (true, _) => self.warnings.push("the chat template changes the text of an answer".to_owned()),
            (false, "system" | "developer") => {
                return Err(self.error(index, format!("leaves out the system prompt; remove that, or {}", fix())));
            }
            (false, _) if !message.calls().is_empty() => {
                return Err(
                    self.error(index, format!("cannot show text beside a tool call; remove that text, or {}", fix()))
                );
            }
            (false, role) => return Err(self.error(index, format!("cannot show this text of the {role}; {}", fix()))),
        }
        Ok(())
    }

    fn error(&self, index: usize, what: String) -> Error {
        Error::invalid(format!("message {}: {}", index + 1, self.template.template.error(what)))
    }
}
