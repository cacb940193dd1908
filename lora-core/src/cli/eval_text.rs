//! The part of `lora eval --generate` that writes answers and compares them.

use serde_json::Value;

use super::generate::{BASE_FIELD, FIELD, answer_all};
use super::output::Output;
use super::results::{self, one_line};
use crate::config::Usage;
use crate::data::{Inputs, Question};
use crate::error::{Error, Result};
use crate::generate::{Answered, GenerateOptions, Generator, JsonScores, TextScores, references, word_error_rate};
use crate::network::Model;
use crate::records::Row;
use crate::results::ResultsFile;
use crate::tasks::Content;
use crate::terminal::counted;

/// Of the answers of the model, and of those of its base.
const FIELDS: [&str; 2] = [FIELD, BASE_FIELD];
const SHOWN_ANSWERS: usize = 3;
const SHOWN_FIELDS: usize = 12;
const SHOWN_CHARACTERS: usize = 300;

/// One set of questions, which the model and its base are asked.
pub(super) struct Exam {
    generator: Generator,
    questions: Inputs<Question>,
    options: GenerateOptions,
    file: Option<ResultsFile>,
    /// Those of the model, and then those of its base.
    answers: Vec<Vec<Answered>>,
}

impl Exam {
    pub(super) fn new(
        generator: Generator,
        questions: Inputs<Question>,
        usage: &Usage,
        (options, has_limit): (GenerateOptions, bool),
        file: Option<ResultsFile>,
        output: &Output,
    ) -> Result<Self> {
        generator.doubts(&questions, usage, &options).iter().for_each(|doubt| output.warning(doubt));
        references(&questions)?;
        let options = if has_limit { options } else { generator.with_room_for(&questions, options)? };
        Ok(Self { generator, questions, options, file, answers: Vec::new() })
    }

    /// Asks the model in each of these `ways`. Adds the scores of the best, or else of the first, to `json`, and gives them in
    /// words with that way.
    pub(super) fn score<'a>(
        &mut self,
        model: &Model,
        ways: &'a [Usage],
        json: &mut Value,
        output: &Output,
    ) -> Result<(String, &'a Usage)> {
        let references =
            Vec::from_iter(references(&self.questions)?.into_iter().map(|it| self.generator.answer_in(it)));
        let mut tries = Vec::new();
        for usage in ways {
            let (asking, file) = ((usage, &self.options), (self.file.as_ref(), FIELDS[self.answers.len()]));
            let journal = answer_all(&self.generator, model, &self.questions, asking, file, output)?;
            let answers = (0..references.len()).map(|index| journal.get(index)).collect::<Result<Vec<Answered>>>()?;
            let texts = Vec::from_iter(answers.iter().map(|it| self.generator.answer_in(&it.with_calls()).to_owned()));
            let scores = TextScores::of(texts.iter().map(String::as_str).zip(references.iter().copied()));
            tries.push((scores, answers, texts, usage));
        }
        let best = tries.into_iter().rev().max_by(|left, right| left.0.rouge_l.total_cmp(&right.0.rouge_l));
        let (TextScores { exact_match, rouge_l, bleu }, answers, texts, usage) =
            best.ok_or_else(|| Error::invalid("there is no way to ask this model"))?;
        let pairs = || texts.iter().map(String::as_str).zip(references.iter().copied());
        (json["exact_match"], json["rouge_l"], json["bleu"]) = (exact_match.into(), rouge_l.into(), bleu.into());
        let count = counted(answers.len(), "answer");
        let mut wer = String::new();
        if model.task().transcribes() {
            let rate = word_error_rate(pairs());
            (json["wer"], wer) = (rate.into(), format!("word error rate {:.1}%, ", 100.0 * rate));
        }
        let mut text =
            format!("{wer}exact match {:.1}%, ROUGE-L {rouge_l:.4}, BLEU {bleu:.2} over {count}", 100.0 * exact_match);
        if let Some(JsonScores { valid, fields }) = JsonScores::of(pairs()) {
            text += &format!("\nvalid JSON {:.1}%", 100.0 * valid);
            text.extend(
                fields
                    .iter()
                    .take(SHOWN_FIELDS)
                    .map(|(name, share)| format!(", {} {:.1}%", one_line(name), 100.0 * share)),
            );
            (json["valid_json"], json["fields"]) = (valid.into(), fields.into_iter().collect());
        }
        self.answers.push(answers);
        Ok((text, usage))
    }

    /// Writes each record with its answers, if there is a file for them.
    pub(super) fn save(&self, output: &Output) -> Result<()> {
        let has_rest = self.answers[0].iter().any(Answered::has_rest);
        let row = |index: usize| {
            let of_base = self.answers.get(1).map(|answers| (FIELDS[1], answers[index].with_calls().into()));
            let fields = self.answers[0][index].fields(FIELD, has_rest).into_iter().chain(of_base);
            Ok(self.questions.row(index)?.joined(Row::new(fields)?))
        };
        self.file.iter().try_for_each(|file| results::write(file, self.questions.inputs().len(), row, output))
    }

    /// The first few answers beside their references.
    pub(super) fn samples(&self) -> String {
        let mut text = String::new();
        for (index, question) in self.questions.inputs().iter().enumerate().take(SHOWN_ANSWERS) {
            let prompt = match &question.prompt().content {
                Content::Text(text) | Content::Plain(text) => text.clone(),
                Content::Tokens(ids) => format!("{ids:?}"),
                Content::Audio(path, _) => path.display().to_string(),
                Content::Chat(chat) => chat.messages.last().map(|last| last.text()).unwrap_or_default(),
            };
            let answers = Vec::from_iter(self.answers.iter().map(|answers| answers[index].with_calls()));
            let answers = ["answer", "base"].into_iter().zip(answers.iter().map(String::as_str));
            text.push('\n');
            for (name, said) in [("prompt", &*prompt), ("reference", question.reference().unwrap_or_default())]
                .into_iter()
                .chain(answers)
            {
                let start: String = one_line(said.trim()).chars().take(SHOWN_CHARACTERS).collect();
                text += &format!("\n{name:<10} {start}{}", if start.len() < said.trim().len() { "..." } else { "" });
            }
        }
        text
    }
}
