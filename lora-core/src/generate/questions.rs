//! Answers the records of a data set.

use serde::{Deserialize, Serialize};

use super::batch::decoder;
use super::{GenerateOptions, Generator};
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
    /// With its tool calls.
    pub(crate) text: String,
    pub(crate) is_cut: bool,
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
            asked.add_debug(&(prompt(index), request(index)?.ids));
        }
        // An answer does not depend on its batch, so a run that ran out of memory can go on with a smaller one.
        let settings = (field, options.clone().batch_size(1));
        let mut journal = match file {
            Some(file) => file.journal(&settings, (count, asked), questions.clips())?,
            None => Journal::in_memory(count),
        };
        on_progress(journal.done());
        let missing = Vec::from_iter((0..count).filter(|&index| !journal.has(index)));
        let requests = missing.into_iter().map(|index| Ok((index, request(index)?)));
        self.run_all(model, requests, options.batch_size, |index, answer| {
            // A transcript's first word comes with the space before it.
            let text = if model.task().transcribes() { answer.text().trim().to_owned() } else { answer.with_calls() };
            journal.add(index, &Answered { text, is_cut: answer.is_cut() }).map(|()| on_progress(1))
        })?;
        Ok(journal)
    }

    /// `options` with room for an answer twice as long as the longest reference, so that no right one is cut.
    pub(crate) fn with_room_for(&self, references: &[&str], options: GenerateOptions) -> Result<GenerateOptions> {
        let mut limit = options.max_tokens;
        for reference in references {
            limit = limit.max(2 * self.tokenizer.encode(reference, false)?.len());
        }
        Ok(options.max_tokens(limit))
    }

    /// Where the questions will be asked in a way that their user may not expect.
    pub(crate) fn doubts(&self, questions: &Inputs<Question>, usage: &Usage, options: &GenerateOptions) -> Vec<String> {
        let doubt = |question: &Question| match &question.prompt().content {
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
            doubt(question).into_iter().for_each(|doubt| warnings.count(|| questions.place(index).to_owned(), &doubt));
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
