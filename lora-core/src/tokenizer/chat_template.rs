//! A chat template, with what probing it shows about how it ends a turn.

use std::sync::OnceLock;

use serde_json::{Map, Value, json};

use super::chat::{Chat, THINKING};
use super::conforming::Conforming;
use super::syntax::AnswerSyntax;
use super::template::Template;
use super::template_form::{Entries, MARK, said};
use super::tools::{ToolForm, probe_schema, wrapped};
use crate::error::{Error, Result};

/// The later answers of a long chat may be cut off, and so never rendered.
const MESSAGES_AHEAD: usize = 9;

pub(crate) struct ChatTemplate {
    pub(super) template: Template,
    /// The special token that follows every answer, which need not be the tokenizer's end token.
    pub(super) closer: Option<String>,
    /// The tokens that end generation.
    stops: Vec<String>,
    /// All that follows the text of a chat's last answer.
    ending: String,
    /// The error of a probe that ran past a limit, which leaves the fields above unknown.
    overrun: Option<String>,
    tool_form: OnceLock<Result<ToolForm, String>>,
    pub(super) syntax: AnswerSyntax,
    pub(super) conforming: Conforming,
    closes_thought: OnceLock<bool>,
    answer_gap: OnceLock<String>,
}

impl ChatTemplate {
    /// `added` has each added token, and whether it is special.
    pub(super) fn new(
        template: Template,
        syntax: AnswerSyntax,
        added: &[(String, bool)],
        stops: Vec<String>,
    ) -> Result<Self, String> {
        // A template may refuse these probes and still take the user's chats.
        let after_answer = |template: &Template, messages: &[Value]| {
            let tools = || Map::from_iter([("tools".to_owned(), json!([wrapped(probe_schema())]))]);
            let text =
                template.render(messages, &Map::new(), false).or_else(|_| template.render(messages, &tools(), false));
            let text = text.unwrap_or_default();
            text.rsplit_once(MARK).unwrap_or_default().1.to_owned()
        };
        let round = [said("user", "a"), said("assistant", MARK), said("user", "a")];
        let probed = template.probe(|template| (after_answer(template, &round), after_answer(template, &round[..2])));
        let overrun = probed.as_ref().err().map(Error::to_string);
        let (between, ending) = probed.unwrap_or_default();
        let candidates = added
            .iter()
            .filter(|(_, is_special)| *is_special)
            .map(|(token, _)| token)
            .chain(&stops)
            .filter(|token| !token.is_empty());
        let closer =
            candidates.filter(|token| between.trim_start().starts_with(*token)).max_by_key(|token| token.len());
        let (closer, conforming) = (closer.cloned(), Conforming::new(&template, syntax, added)?);
        let (tool_form, closes_thought, answer_gap) = Default::default();
        Ok(Self { closer, template, stops, ending, overrun, tool_form, syntax, conforming, closes_thought, answer_gap })
    }

    /// Whether its prompts end in an empty thought, unless thinking is switched on.
    pub(super) fn closes_thought(&self) -> bool {
        let is_closed = |variables: Map<String, Value>| {
            let prompt = self.template.render(&[said("user", "a")], &variables, true).unwrap_or_default();
            prompt.trim_end().ends_with(self.syntax.thought_tags()[1])
        };
        let switched_on = || Map::from_iter([(THINKING.to_owned(), true.into())]);
        *self.closes_thought.get_or_init(|| is_closed(Map::new()) && !is_closed(switched_on()))
    }

    /// The white space that it puts between a prompt and the text of its answer.
    pub(crate) fn answer_gap(&self) -> &str {
        self.answer_gap.get_or_init(|| {
            let round = [said("user", "a"), said("assistant", MARK)];
            let gap = |template: &Template| {
                let prompt = template.render(&round[..1], &Map::new(), true).ok()?;
                let whole = template.render(&round, &Map::new(), false).ok()?;
                Some(whole.strip_prefix(&prompt)?.split_once(MARK)?.0.to_owned())
            };
            self.template.probe(gap).ok().flatten().filter(|gap| gap.trim().is_empty()).unwrap_or_default()
        })
    }

    pub(super) fn tool_form(&self) -> Result<ToolForm> {
        let probe = || self.template.probe(|it| ToolForm::of(it, self.syntax)).map_err(|why| why.to_string());
        self.tool_form.get_or_init(probe).clone().map_err(Error::invalid)
    }

    /// The chat's text up to where the assistant's next answer would begin.
    pub(super) fn render_prompt(&self, chat: &Chat) -> Result<String> {
        self.render(chat, true)
    }

    /// The text of the whole chat.
    pub(crate) fn render_whole(&self, chat: &Chat) -> Result<String> {
        self.render(chat, false)
    }

    fn render(&self, chat: &Chat, generation_prompt: bool) -> Result<String> {
        let Entries { messages, variables } = self.conformed(chat, &mut Vec::new())?;
        self.template.render(&Vec::from_iter(messages.into_iter().map(|it| it.fields)), &variables, generation_prompt)
    }

    /// The chat as it is trained, with the renderings that its first answers need already made.
    pub(super) fn adapted(&self, chat: &Chat, warnings: &mut Vec<String>) -> Result<Entries> {
        let chat = self.conformed(chat, warnings)?;
        let messages = Vec::from_iter(chat.messages.iter().take(MESSAGES_AHEAD).map(|it| &it.fields));
        let answers = (1..messages.len()).filter(|&index| chat.messages[index].is_supervised);
        let renderings = answers.flat_map(|index| [(&messages[..index], true), (&messages[..=index], false)]);
        self.template.render_ahead(renderings, &chat.variables).map(|()| chat)
    }

    /// The chat in the form that this template takes.
    fn conformed(&self, chat: &Chat, warnings: &mut Vec<String>) -> Result<Entries> {
        self.overrun.as_ref().map_or(Ok(()), |why| Err(Error::invalid(why)))?;
        let (mut entries, endings) = (chat.into(), self.closer.iter().chain(&self.stops).filter(|it| !it.is_empty()));
        self.conforming.apply(&mut entries, &Vec::from_iter(endings.map(String::as_str)));
        if chat.uses_tools() { self.tool_form()?.apply(entries, warnings) } else { Ok(entries) }
    }

    /// `turn` reaches to the end of a rendering. This cuts it after the token at which generation would stop.
    pub(super) fn without_trailer<'a>(&self, turn: &'a str, ends_chat: bool) -> &'a str {
        let endings = || self.closer.iter().chain(&self.stops).filter(|token| !token.is_empty());
        let found = endings().filter_map(|token| Some((self.ending.find(token)?, token.len()))).min();
        // With no closing token after each turn, a stop token belongs to the last answer, and only if it comes at once.
        let is_part =
            |&(at, _): &(usize, usize)| self.closer.is_some() || (ends_chat && self.ending[..at].trim().is_empty());
        let trailer = &self.ending[found.filter(is_part).map_or(0, |(at, length)| at + length)..];
        let turn = turn.strip_suffix(trailer).unwrap_or(turn);
        if endings().any(|token| turn.trim_end().ends_with(token)) { turn.trim_end() } else { turn }
    }
}
