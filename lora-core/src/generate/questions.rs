//! Answers the records of a data set.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::batch::decoder;
use super::{GenerateOptions, Generation, Generator, ToolCall};
use crate::config::Usage;
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::network::Model;
use crate::outputs::Journal;
use crate::results::ResultsFile;
use crate::setting::{GENERATE, LANGUAGE, MAX_TOKENS, SYSTEM};
use crate::tasks::{Content, Inputs, Question};
use crate::terminal::counted;

/// One answer, as a journal keeps it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Answered {
    pub(crate) text: String,
    pub(crate) reasoning: Option<String>,
    pub(crate) calls: Vec<Value>,
    pub(crate) is_cut: bool,
}

impl From<&Generation> for Answered {
    fn from(answer: &Generation) -> Self {
        let (text, reasoning) = (answer.text().to_owned(), answer.reasoning().map(str::to_owned));
        Self {
            text,
            reasoning,
            calls: answer.tool_calls().iter().map(ToolCall::to_json).collect(),
            is_cut: answer.is_cut(),
        }
    }
}

impl Answered {
    /// The text, and each call as a line of JSON.
    pub(crate) fn with_calls(&self) -> String {
        ToolCall::lines(&self.text, self.calls.iter().cloned())
    }

    /// The text under `name`. With `has_rest`, also `reasoning` and `tool_calls`, which a table's every row then needs.
    pub(crate) fn fields(&self, name: &'static str, has_rest: bool) -> Vec<(&'static str, Value)> {
        let rest = [("reasoning", self.reasoning.clone().into()), ("tool_calls", self.calls.clone().into())];
        [(name, self.text.as_str().into())].into_iter().chain(rest.into_iter().filter(|_| has_rest)).collect()
    }

    pub(crate) fn has_rest(&self) -> bool {
        self.reasoning.is_some() || !self.calls.is_empty()
    }
}

impl Generator {
    /// Gives each question its [`Answered`], asked as `usage` says. Those for a `file` are kept beside it under the
    /// name of their `field`, and are not asked again.
    ///
    /// `on_progress` is told how many an earlier run answered, and then of each further one.
    pub(crate) fn answer_questions(
        &self,
        model: &Model,
        questions: &Inputs<Question>,
        (usage, options): (&Usage, &GenerateOptions),
        (file, field): (Option<&ResultsFile>, &str),
        mut on_progress: impl FnMut(usize),
    ) -> Result<Journal> {
        decoder(model).and(options.check())?;
        let (count, prompt) = (questions.inputs().len(), |index: usize| questions.inputs()[index].prompt());
        let request = |index| {
            let request = self.numbered_request(model, (index, prompt(index)), usage, options);
            request.map_err(|error| Error::invalid(format!("{}: {error}", questions.place(index))))
        };
        // Every prompt is checked before any is answered. Its tokens show what a template wrote, such as the date.
        let mut asked = Fnv::new();
        for index in 0..count {
            let request = request(index)?;
            asked.add_debug(&(prompt(index), request.ids));
            request.images.iter().for_each(|placed| asked.add_bytes(&placed.image.digest));
        }
        // An answer does not depend on its batch, so a run that ran out of memory can go on with a smaller one.
        let settings = (field, options.clone().batch_size(1));
        let mut journal = match file {
            Some(file) => file.journal(&settings, (count, asked), questions.media())?,
            None => Journal::in_memory(count),
        };
        on_progress(journal.done());
        let missing = Vec::from_iter((0..count).filter(|&index| !journal.has(index)));
        let requests = missing.into_iter().map(|index| Ok((index, request(index)?)));
        self.run_all(model, requests, options.batch_size, |index, answer| {
            // A transcript's first word comes with the space before it.
            let text = if model.task().transcribes() { answer.text().trim() } else { answer.text() }.to_owned();
            journal.add(index, &Answered { text, ..Answered::from(&answer) }).map(|()| on_progress(1))
        })?;
        Ok(journal)
    }

    /// `options` with room for an answer twice as long as the longest reference, so that no right one is cut.
    pub(crate) fn with_room_for(
        &self,
        questions: &Inputs<Question>,
        options: GenerateOptions,
    ) -> Result<GenerateOptions> {
        let mut limit = options.max_tokens;
        for Question { reference, reasoning, .. } in questions.inputs() {
            let written = String::from_iter(reasoning.iter().chain(reference).map(String::as_str));
            limit = limit.max(2 * self.tokenizer.encode(&written, false)?.len());
        }
        Ok(options.max_tokens(limit))
    }

    /// `text` without the thought that it starts with, since only answers are compared.
    pub(crate) fn answer_in<'a>(&self, text: &'a str) -> &'a str {
        self.tokenizer.markup().syntax.split_thought(text).map_or(text, |[.., answer]| answer.trim_start())
    }

    /// Where the questions will be asked in a way that their user may not expect.
    pub(crate) fn warnings(
        &self,
        questions: &Inputs<Question>,
        usage: &Usage,
        options: &GenerateOptions,
    ) -> Vec<String> {
        let warning = |question: &Question| match &question.prompt().content {
            Content::Chat(chat) if options.system.is_some() && chat.system().is_some() => {
                Some(format!("{SYSTEM} is not used, since the chat has a system message of its own"))
            }
            Content::Audio(_, None) if usage.language.is_none() => {
                Some(format!("no language is named, so the model takes its own or detects one; {LANGUAGE} states it"))
            }
            _ => None,
        };
        let mut warnings = crate::records::Warnings::default();
        for (index, question) in questions.inputs().iter().enumerate() {
            warning(question)
                .into_iter()
                .for_each(|warning| warnings.count(|| questions.place(index).to_owned(), &warning));
        }
        warnings.lines()
    }
}

/// Each question's reference. It is an error if one has none.
pub(crate) fn references(questions: &Inputs<Question>) -> Result<Vec<&str>> {
    let missing = |index| {
        Error::invalid(format!(
            "{}: has no answer to compare with; add a completion, or leave out {GENERATE}",
            questions.place(index)
        ))
    };
    questions.inputs().iter().enumerate().map(|(index, it)| it.reference().ok_or_else(|| missing(index))).collect()
}

/// A warning, if the token limit ended any answer.
pub(crate) fn cut_answers(cut: usize, answers: usize) -> Option<String> {
    (cut > 0)
        .then(|| format!("{cut} of {} ran into the token limit; {MAX_TOKENS} raises it", counted(answers, "answer")))
}
