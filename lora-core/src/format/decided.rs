//! The format of one data set: what the user asks for, or else what the model was trained in, or else what the data shows.

use super::gaps::{Gaps, is_glued};
use super::plain::ROUND_BREAK;
use super::transcript::Transcript;
use crate::config::{Format, Usage};
use crate::error::{Error, Result};
use crate::setting::{CHAT_TEMPLATE, Choice, FORMAT, SEPARATOR};
use crate::tokenizer::{Chat, Message};

/// How a prompt and its completion are put together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum PromptFormat {
    /// As a user's message and the assistant's, through the chat template.
    Chat,
    /// End to end, with a line break between them where they have no gap and no separator.
    Plain,
    /// End to end with only the separator between them, whatever an adapter was trained in. Chats stay chats.
    AsWritten,
}

impl Choice for PromptFormat {
    fn all() -> Vec<(&'static str, Self)> {
        vec![("chat", Self::Chat), ("plain", Self::Plain), ("as-written", Self::AsWritten)]
    }
}

/// What the user has said.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Wishes<'a> {
    pub(crate) format: Option<PromptFormat>,
    pub(crate) separator: Option<&'a str>,
    /// Empty for none.
    pub(crate) system: Option<&'a str>,
    /// Whether the model is to be trained, so that data in another format than its own would spoil it.
    pub(crate) is_for_training: bool,
}

/// Which records a plain format is for.
#[derive(Debug, Clone, Copy, Default, PartialEq, PartialOrd)]
enum Reach {
    #[default]
    Prompts,
    Instructions,
    /// Those too, but a chat contradicts it.
    AllButChats,
    All,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Decided {
    /// Its `format` is that of prompts and completions, if there are any.
    pub(crate) usage: Usage,
    reach: Reach,
    has_template: bool,
    is_as_written: bool,
    /// Whether it is what the model was trained in.
    pub(crate) is_inherited: bool,
}

impl Decided {
    /// `earlier` is how the model has been asked so far.
    pub(crate) fn new(wishes: Wishes<'_>, earlier: &Usage, gaps: &Gaps, has_template: bool) -> Result<Self> {
        let Wishes { format, separator, system, is_for_training } = wishes;
        let is_as_written = format == Some(PromptFormat::AsWritten);
        let system = system.or(earlier.system.as_deref().filter(|_| !is_as_written)).filter(|it| !it.is_empty());
        let base = Usage { system: system.map(str::to_owned), ..Usage::default() };
        let plain = Usage { format: Some(Format::Completion), prompt_end: gaps.prompt_end(), ..base.clone() };
        let chat = Usage { format: Some(Format::Chat), ..base.clone() };
        let of_data = match gaps.are_plain() {
            true if plain.prompt_end.is_empty() => Usage { answer_start: gaps.answer_start(), ..plain.clone() },
            true => plain.clone(),
            false => Usage { prompt_end: "\n".to_owned(), ..plain.clone() },
        };
        // Every prompt gets the separator, so it alone is the ending unless they all have more.
        let separated = || {
            let prompt_end = if gaps.glued > 0 { String::new() } else { gaps.prompt_end() };
            Usage { separator: separator.map(str::to_owned), prompt_end, ..plain.clone() }
        };
        let inherited = Usage { system: base.system.clone(), ..earlier.format_alone() };
        let (usage, reach, is_inherited) = match (format, separator, earlier.format) {
            (Some(PromptFormat::Chat), Some(_), _) => {
                return Err(Error::setting(SEPARATOR, format!("is for plain prompts; leave it out, or {FORMAT} chat")));
            }
            (Some(PromptFormat::Chat), ..) if !has_template => {
                let fix = format!("use its instruct version, or pass {CHAT_TEMPLATE} FILE");
                return Err(Error::setting(
                    FORMAT,
                    format!("chat needs a chat template, but this model has none; {fix}"),
                ));
            }
            (Some(PromptFormat::Chat), ..) => (chat, Reach::Prompts, false),
            (Some(PromptFormat::AsWritten), ..) => (separated(), Reach::Prompts, false),
            (Some(PromptFormat::Plain), Some(_), _) => (separated(), Reach::All, false),
            (Some(PromptFormat::Plain), None, Some(Format::Completion)) => (inherited, Reach::All, true),
            (Some(PromptFormat::Plain), None, _) => (of_data, Reach::All, false),
            (None, Some(_), Some(Format::Completion)) if separator == earlier.separator.as_deref() => {
                (inherited, Reach::Instructions, true)
            }
            (None, Some(_), _) => (separated(), Reach::Instructions, false),
            (None, None, Some(Format::Completion)) => {
                (inherited, if is_for_training { Reach::AllButChats } else { Reach::All }, true)
            }
            (None, None, Some(Format::Chat)) if has_template && is_for_training && gaps.are_plain() => {
                return Err(Error::invalid(format!(
                    "this model was trained on chats, but white space parts these prompts from their answers, as in plain text; \
                     pass {FORMAT} chat to make them chats too, or {FORMAT} plain to change its format"
                )));
            }
            (None, None, Some(Format::Chat)) if has_template => (inherited, Reach::Prompts, true),
            _ if gaps.is_empty() && !has_template => (base, Reach::Prompts, false),
            _ if has_template && !gaps.are_plain() => (chat, Reach::Prompts, false),
            _ => (of_data, Reach::Prompts, false),
        };
        Ok(Self { usage, reach, has_template, is_as_written, is_inherited })
    }

    /// A record as the model is to see it, which is no instruction any more, and the format that this is in. A blank answer
    /// is left out, unless it `is_judged`.
    pub(crate) fn applied(&self, record: &Transcript, is_judged: bool) -> Result<(Transcript, Usage)> {
        let is_chat = self.usage.format == Some(Format::Chat);
        let of_kind = |format| Ok((record.clone(), Usage { format, ..Usage::default() }));
        match record {
            Transcript::Text { .. } => of_kind(Some(Format::Text)),
            Transcript::Tokens { .. } => of_kind(None),
            Transcript::Completion { system, prompt, completion } => {
                let turns =
                    system.iter().map(|it| ("system", &**it)).chain([("user", &**prompt), ("assistant", completion)]);
                let mut chat = Chat::new(turns);
                if !is_chat {
                    return self.as_plain(chat, &self.usage);
                }
                chat.messages.iter_mut().for_each(|it| it.is_supervised &= is_judged || !it.is_blank());
                let (chat, usage) = self.as_chat(chat);
                Ok((chat, Usage { takes_prompts: true, ..usage }))
            }
            Transcript::Instruction(chat) if self.reach >= Reach::Instructions => {
                self.as_plain(chat.clone(), &self.usage)
            }
            Transcript::Instruction(chat) if !self.has_template => {
                let separator = Some(ROUND_BREAK.to_owned());
                self.as_plain(chat.clone(), &Usage { format: Some(Format::Completion), separator, ..Usage::default() })
            }
            Transcript::Chat(_) if self.reach == Reach::AllButChats => Err(Error::invalid(format!(
                "this record is a chat, but the model was trained on plain prompts; pass {FORMAT} plain to make it one of those, \
                 or {FORMAT} chat to change its format"
            ))),
            Transcript::Chat(chat) if self.reach == Reach::All => {
                let mut answers = chat.messages.iter().rev().skip(1);
                if chat.uses_tools() || answers.any(|it| it.is_supervised) || !chat.ends_in_answer() {
                    let why = "a plain prompt has one answer at its end and no tools, unlike this chat";
                    return Err(Error::invalid(format!("{why}; pass {FORMAT} chat")));
                }
                self.as_plain(chat.clone(), &self.usage)
            }
            Transcript::Chat(chat) | Transcript::Instruction(chat) => Ok(self.as_chat(chat.clone())),
        }
    }

    fn as_chat(&self, chat: Chat) -> (Transcript, Usage) {
        let chat = chat.with_system(self.usage.system.as_deref()).with_thinking(self.usage.thinking);
        let system = self.usage.system.clone().or(chat.system());
        let takes_prompts = self.usage.takes_prompts;
        (Transcript::Chat(chat), Usage { format: Some(Format::Chat), system, takes_prompts, ..Usage::default() })
    }

    fn as_plain(&self, chat: Chat, plain: &Usage) -> Result<(Transcript, Usage)> {
        if chat.has_images() {
            let fix = match self.has_template {
                true => format!("pass {FORMAT} chat, and no {SEPARATOR}"),
                false => format!("use the model's instruct version, or pass {CHAT_TEMPLATE} FILE"),
            };
            return Err(Error::invalid(format!("an image needs a chat, but this prompt is plain; {fix}")));
        }
        let mut chat = chat.with_system(self.usage.system.as_deref());
        let completion = chat.messages.pop().map(|answer| answer.text()).unwrap_or_default();
        let prompt = match self.is_as_written {
            true => {
                joined(&chat.messages, |prompt| format!("{prompt}{}", plain.separator.as_deref().unwrap_or_default()))
            }
            false => joined(&chat.messages, |prompt| plain.ended(prompt)),
        };
        let needs_gap = is_glued(&prompt, &completion) && !completion.is_empty();
        let completion = if needs_gap { plain.answer_start.clone() + &completion } else { completion };
        let usage = Usage {
            format: Some(Format::Completion),
            system: self.usage.system.clone().or(chat.system()),
            has_system: plain.has_system || chat.system().is_some(),
            has_history: plain.has_history || chat.messages.iter().any(|message| message.role() == "assistant"),
            ..plain.clone()
        };
        Ok((Transcript::Completion { system: None, prompt, completion }, usage))
    }
}

/// The messages as plain text, where `end` gives a user's its ending.
pub(super) fn joined(messages: &[Message], end: impl Fn(&str) -> String) -> String {
    messages.iter().map(|it| if it.role() == "user" { end(&it.text()) } else { it.text() + ROUND_BREAK }).collect()
}
