//! The part of `lora eval --generate` that writes answers and compares them.

use serde_json::{Value, json};

use super::generate::answer_all;
use super::output::Output;
use super::results::{joined, one_line};
use crate::config::Usage;
use crate::data::{Inputs, Question};
use crate::error::Result;
use crate::generate::{GenerateOptions, Generator, TextScores, references, word_error_rate};
use crate::network::Model;
use crate::records::Fields;
use crate::tasks::{self, Content};
use crate::terminal::counted;

const SHOWN_ANSWERS: usize = 3;
const SHOWN_CHARACTERS: usize = 300;

/// One set of questions, which every model is asked in the same words.
pub(super) struct Exam {
    generator: Generator,
    questions: Inputs<Question>,
    usage: Usage,
    options: GenerateOptions,
    /// Those of the model, and then those of its base.
    answers: Vec<Vec<String>>,
}

impl Exam {
    pub(super) fn new(
        generator: Generator,
        questions: Inputs<Question>,
        usage: Usage,
        options: GenerateOptions,
        output: &Output,
    ) -> Result<Self> {
        generator.doubts(&questions, &usage, &options).iter().for_each(|doubt| output.warning(doubt));
        references(&questions)?;
        Ok(Self { generator, questions, usage, options, answers: Vec::new() })
    }

    /// Adds the model's scores to `json`, and gives them in words.
    pub(super) fn score(&mut self, model: &Model, json: &mut Value, output: &Output) -> Result<String> {
        let answers = answer_all(&self.generator, model, &self.questions, (&self.usage, &self.options), output)?;
        let TextScores { exact_match, rouge_l, bleu } =
            TextScores::of(answers.iter().map(String::as_str).zip(references(&self.questions)?));
        (json["exact_match"], json["rouge_l"], json["bleu"]) = (exact_match.into(), rouge_l.into(), bleu.into());
        let count = counted(answers.len(), "answer");
        let mut wer = String::new();
        if tasks::of(model).transcribes() {
            let rate = word_error_rate(answers.iter().map(String::as_str).zip(references(&self.questions)?));
            (json["wer"], wer) = (rate.into(), format!("word error rate {:.1}%, ", 100.0 * rate));
        }
        self.answers.push(answers);
        Ok(format!("{wer}exact match {:.1}%, ROUGE-L {rouge_l:.4}, BLEU {bleu:.2} over {count}", 100.0 * exact_match))
    }

    /// Each record with its answers.
    pub(super) fn records(&self) -> Vec<Fields> {
        let answered = |(index, record)| {
            let answers = ["generated", "base_generated"].into_iter().zip(&self.answers);
            joined(record, answers.map(|(name, answers): (_, &Vec<String>)| (name, json!(answers[index]))).collect())
        };
        self.questions.records().iter().enumerate().map(answered).collect()
    }

    /// The first few answers beside their references.
    pub(super) fn samples(&self) -> String {
        let mut text = String::new();
        for (index, question) in self.questions.inputs().iter().enumerate().take(SHOWN_ANSWERS) {
            let prompt = match &question.prompt().content {
                Content::Text(text) | Content::Plain(text) => text,
                Content::Audio(path, _) => path.to_str().unwrap_or_default(),
                Content::Chat(chat) => chat.messages.last().map_or("", |last| last.text()),
            };
            let answers = ["answer", "base"].into_iter().zip(self.answers.iter().map(|answers| &*answers[index]));
            text.push('\n');
            for (name, said) in
                [("prompt", prompt), ("reference", question.reference().unwrap_or_default())].into_iter().chain(answers)
            {
                let start: String = one_line(said.trim()).chars().take(SHOWN_CHARACTERS).collect();
                text += &format!("\n{name:<10} {start}{}", if start.len() < said.trim().len() { "..." } else { "" });
            }
        }
        text
    }
}
