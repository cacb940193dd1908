//! The part of `lora eval --generate` that writes answers and compares them.

use super::confidence::Sampled;
use super::eval_loss::Scored;
use super::generate::{BASE_FIELD, FIELD, answer_all};
use super::output::Output;
use super::results::{self, one_line};
use crate::config::Usage;
use crate::data::{Inputs, Question};
use crate::error::{Error, Result};
use crate::generate::{Answered, GenerateOptions, Generator, JsonScores, TextScores, references, word_error_rate};
use crate::network::{Metrics, Model};
use crate::records::Row;
use crate::results::ResultsFile;
use crate::tasks::Metric;
use crate::terminal::counted;
use crate::train::intervals::Blocks;

/// Of the answers of the model, and of those of its base.
const FIELDS: [&str; 2] = [FIELD, BASE_FIELD];
const ROUGE_L: &str = "rouge_l";
const SHOWN: [Metric; 5] = [
    Metric::share("wer").within([0.0, f64::INFINITY]),
    Metric::share("exact_match"),
    Metric::fraction(ROUGE_L, 4),
    Metric::number("bleu", 2).within([0.0, 100.0]),
    Metric::share("valid_json"),
];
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
        generator.warnings(&questions, usage, &options).iter().for_each(|warning| output.warning(warning));
        references(&questions)?;
        let options = if has_limit { options } else { generator.with_room_for(&questions, options)? };
        Ok(Self { generator, questions, options, file, answers: Vec::new() })
    }

    /// Asks the model in each of these `ways`. Adds the scores of the best, or else of the first, to `scored`, and gives that
    /// way. Only the questions in `blocks` count.
    pub(super) fn score<'a>(
        &mut self,
        model: &Model,
        (ways, blocks): (&'a [Usage], &Blocks),
        scored: &mut Scored,
        output: &Output,
    ) -> Result<&'a Usage> {
        let references =
            Vec::from_iter(references(&self.questions)?.into_iter().map(|it| self.generator.answer_in(it)));
        let scores = |texts: &[String], left_out| {
            let pairs = blocks.without(left_out).into_iter().filter_map(|at| Some((&**texts.get(at)?, references[at])));
            metrics(&Vec::from_iter(pairs), model.task().transcribes())
        };
        let mut tries = Vec::new();
        for usage in ways {
            let (asking, file) = ((usage, &self.options), (self.file.as_ref(), FIELDS[self.answers.len()]));
            let journal = answer_all(&self.generator, model, &self.questions, asking, file, output)?;
            let answers = (0..references.len()).map(|index| journal.get(index)).collect::<Result<Vec<Answered>>>()?;
            let texts = Vec::from_iter(answers.iter().map(|it| self.generator.answer_in(&it.with_calls()).to_owned()));
            tries.push((scores(&texts, None), answers, texts, usage));
        }
        let best = tries.into_iter().rev().max_by(|left, right| left.0.0[ROUGE_L].total_cmp(&right.0.0[ROUGE_L]));
        let ((whole, line, of_json), answers, texts, usage) =
            best.ok_or_else(|| Error::invalid("there is no way to ask this model"))?;

        let Scored { text, json, sampled, .. } = scored;
        SHOWN.iter().filter_map(|it| whole.get_key_value(it.name)).for_each(|(name, &value)| json[name] = value.into());
        *text += &format!("\n{line} over {}", counted(blocks.without(None).len(), "answer"));
        if let Some(JsonScores { valid, fields }) = of_json {
            *text += &format!("\nvalid JSON {:.1}%", 100.0 * valid);
            let shown = fields.iter().take(SHOWN_FIELDS);
            text.extend(shown.map(|(name, share)| format!(", {} {:.1}%", one_line(name), 100.0 * share)));
            json["fields"] = fields.into_iter().collect();
        }
        let replicates = blocks.replicates(whole, |block| scores(&texts, Some(block)).0);
        let own = Sampled { replicates, shown: SHOWN.into(), usual_range: [0.0, 1.0] };
        *text += &own.intervals(json);
        sampled.push(own);
        self.answers.push(answers);
        Ok(usage)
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
            let prompt = question.in_words();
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

/// The scores of answers beside their references, a line with the usual ones, and those of JSON.
fn metrics(pairs: &[(&str, &str)], is_speech: bool) -> (Metrics, String, Option<JsonScores>) {
    let TextScores { exact_match, rouge_l, bleu } = TextScores::of(pairs.iter().copied());
    let (wer, of_json) =
        (is_speech.then(|| word_error_rate(pairs.iter().copied())), JsonScores::of(pairs.iter().copied()));
    let values = [wer, Some(exact_match), Some(rouge_l), Some(bleu), of_json.as_ref().map(|it| it.valid)];
    let named = SHOWN.iter().zip(values).filter_map(|(metric, value)| Some((metric.name.to_owned(), value?)));
    let of_fields = of_json.iter().flat_map(|it| &it.fields).map(|(name, share)| (format!("fields.{name}"), *share));
    let wer = wer.map(|rate| format!("word error rate {:.1}%, ", 100.0 * rate)).unwrap_or_default();
    let line = format!("{wer}exact match {:.1}%, ROUGE-L {rouge_l:.4}, BLEU {bleu:.2}", 100.0 * exact_match);
    (named.chain(of_fields).collect(), line, of_json)
}
