//! Writing text, which is learnt from right answers, from preferences or from rewards.

mod end_token;
mod generated;
pub(super) mod images;
pub(super) mod judging_fields;
mod marks;
pub(super) mod messages;
mod pairs;
mod prompts;
pub(super) mod questions;
mod reader;
mod records;

use std::sync::Arc;

use lora_derive::task;

pub(super) use self::end_token::untrained_end_tokens;
pub(crate) use self::prompts::SAMPLING_SETTINGS;
use self::reader::{Answering, Verdict, objective_of};
pub use self::records::Transcripts;
pub(super) use self::records::is_for_writing;
use super::next_token::inputs;
use super::objectives::Judged;
use super::sampling::Sampling;
use super::{Answers, Batch, Decode, Example, Objective, Preview, Records, Sequence, Source, Stats, TrainingTask};
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::heads::Head;
use crate::model::has_dropout;
use crate::network::{Loss, Model, Scores, Task};
use crate::records::values::IGNORED;
use crate::setting::{OBJECTIVE, Setting, TEACHER};
use crate::terminal::with_commas;

/// How far back a marked answer's prompt looks for another, so that a file with only one takes no quadratic time.
const MOST_NEIGHBOURS: usize = 1024;

#[derive(Debug)]
struct LanguageModel {
    objective: Objective,
    settings: Vec<(Setting, f64)>,
    max_len: usize,
    sampling: Option<Arc<Sampling>>,
}

#[task(id = "causal-lm")]
impl TrainingTask for LanguageModel {
    type Target = Verdict;

    const HEAD: Head = Head::writing(|network| matches!(network, Task::CausalLm(_)));
    const UNIT: &str = "supervised token";
    const LR: f64 = 2e-3;
    const MOST_EPOCHS: usize = 3;

    fn read(source: &mut Source<'_>) -> Result<(Self, Vec<Example<Verdict>>)> {
        let (options, max_len) = (source.encoder.options, source.encoder.max_len);
        let objective = objective_of(
            source.files,
            options,
            source.encoder.trained.objective.as_ref().and_then(|id| id.parse().ok()),
        );
        match (objective.needs_teacher(), &options.teacher) {
            (true, None) => return Err(Error::setting(OBJECTIVE, format!("{objective} needs a {TEACHER}"))),
            (false, Some(_)) => {
                return Err(Error::setting(
                    TEACHER,
                    format!("is for distillation, and not for {OBJECTIVE} {objective}"),
                ));
            }
            _ => {}
        }
        (source.facts.objective, source.encoder.objective) = (objective, objective);
        objective.entry().settings.iter().try_for_each(|&number| source.derive(number, number.default).map(drop))?;
        let examples = match objective.records() {
            Records::Sampled => prompts::read(source)?,
            records => {
                source.decide_format()?;
                source.examples(&Answering { schema: Transcripts::new(options), records })?
            }
        };
        let (settings, sampling) = (source.facts.settings.clone(), source.facts.sampling.clone());
        Ok((Self { objective, settings, max_len, sampling }, examples))
    }

    fn loss(&self, batch: &Batch<'_, Verdict>) -> Result<Loss> {
        if self.sampling.is_some() {
            return Err(Error::invalid("these prompts have no loss without rewards; use `Examples::from_rewards`"));
        }
        let judged = |(&index, example): (&usize, &Example<Verdict>)| {
            let verdict = if let Verdict::IsGood(is_good) = example.target { Some(is_good.into()) } else { None };
            let sequences = example.sequences.to_vec();
            Judged { key: Some([index; 2]), verdicts: vec![verdict; sequences.len()], sequences }
        };
        let (run, is_marked) = (batch.run, self.objective.records() == Records::Marked);
        self.objective.entry().loss(&Answers {
            model: run.model,
            checkpointing: run.checkpointing,
            reference: run.reference,
            teacher: run.teacher,
            settings: &self.settings,
            records: run.indices.iter().zip(batch.examples()).map(judged).collect(),
            mismatched: if is_marked { self.mismatched(batch) } else { Vec::new() },
            means: Default::default(),
        })
    }

    fn preview(&self, example: &Example<Verdict>, decode: Decode<'_>) -> Result<Preview> {
        let (tokens, supervised) = (example.tokens, example.supervised);
        let verdict = match example.target {
            Verdict::Right => &format!("{supervised} supervised"),
            Verdict::FirstIsBetter => "chosen",
            Verdict::IsGood(true) => "good",
            Verdict::IsGood(false) => "bad",
            Verdict::Unanswered(_) => return Ok(marked(&example.sequences[0], decode)?.into()),
        };
        let texts = example.sequences.iter().map(|sequence| marked(sequence, decode)).collect::<Result<Vec<_>>>()?;
        Ok(Preview { size: Some(format!(": {tokens} tokens, {verdict}")), text: texts.join("\n--- and rejected\n") })
    }

    fn score(&self, _: &[(&Example<Verdict>, &[f32])], scores: &mut Scores) -> Result<()> {
        (self.objective.entry().conclude)(&mut scores.metrics);
        Ok(())
    }

    fn describe(&self, examples: &[&Example<Verdict>], stats: &Stats) -> String {
        let good = with_commas(examples.iter().filter(|example| example.target == Verdict::IsGood(true)).count());
        let supervised = with_commas(stats.supervised);
        match (&self.sampling, self.objective.records()) {
            (Some(sampling), _) => sampling.describe(stats),
            (_, Records::Pairs) => stats.with_details(" of two answers", &format!(", {supervised} in answers")),
            (_, Records::Marked) => {
                stats.with_details(&format!(", {good} marked good"), &format!(", {supervised} in answers"))
            }
            _ => stats.with_details("", &format!(", {supervised} supervised")),
        }
    }

    fn fingerprint(&self, example: &Example<Verdict>, hash: &mut Fnv) {
        match example.target {
            Verdict::Right => example.add_to(hash, []),
            Verdict::FirstIsBetter => example.add_to(hash, [example.sequences[0].ids.len() as u32]),
            Verdict::IsGood(is_good) => example.add_to(hash, [is_good.into()]),
            Verdict::Unanswered(index) => {
                self.sampling.iter().for_each(|sampling| sampling.prompts[index].add_to(hash))
            }
        }
    }

    fn tokens_at_once(&self, examples: &[&Example<Verdict>], model: &Model) -> usize {
        // If every answer that is sampled runs to its limit.
        let sampled = |example: &&Example<Verdict>| match (example.target, &self.sampling) {
            (Verdict::Unanswered(index), Some(all)) => example.tokens + all.generations * all.prompts[index].room,
            _ => 0,
        };
        let drops =
            self.objective.records() == Records::Supervised && (model.facts().has_dropout || has_dropout(model));
        let sequences = Vec::from_iter(examples.iter().flat_map(|example| &example.sequences));
        let given = model.task().decoder().map_or(0, |decoder| inputs(decoder, &sequences, drops).0.tokens());
        given + examples.iter().map(sampled).sum::<usize>()
    }
}

impl LanguageModel {
    /// Each prompt with the nearest answer before it that is to another: in its batch, or else in its data set.
    fn mismatched(&self, Batch { all, run }: &Batch<'_, Verdict>) -> Vec<Judged> {
        let parts = |index: usize| all[index].sequences[0].prompt_and_answer();
        let images = |index: usize| all[index].sequences[0].images();
        let with_stranger = |(place, &own): (usize, &usize)| {
            let before = |list: &[usize], place: usize| {
                let earlier = list[place..].iter().chain(&list[..place]).rev().take(MOST_NEIGHBOURS);
                earlier.copied().find(|&other| (parts(other).0, images(other)) != (parts(own).0, images(own)))
            };
            let in_data = || before(run.members, run.members.partition_point(|&other| other < own));
            let other = before(run.indices, place).or_else(in_data)?;
            let (prompt, answer) = (parts(own).0, parts(other).1);
            let sequence = Sequence::answering(prompt, &answer[..answer.len().min(self.max_len - prompt.len())]);
            Some(Judged {
                key: Some([own, other]),
                sequences: vec![sequence.with_images(images(own))],
                verdicts: vec![None],
            })
        };
        run.indices.iter().enumerate().filter_map(with_stranger).collect()
    }
}

/// A sequence's text, with what is learnt between `⟦` and `⟧`, and each image in words.
fn marked(sequence: &Sequence, decode: Decode<'_>) -> Result<String> {
    let labels = if sequence.targets.is_empty() { &vec![IGNORED; sequence.ids.len()] } else { &sequence.targets[..] };
    let (mut shown, mut done) = (String::new(), 0);
    for placed in sequence.images() {
        let before = done..placed.extent().start;
        shown += &format!("{}[{}]", marked_text(&sequence.ids[before.clone()], &labels[before], decode)?, placed.image);
        done = placed.extent().end;
    }
    Ok(shown + &marked_text(&sequence.ids[done..], &labels[done..], decode)?)
}

fn marked_text(ids: &[u32], labels: &[u32], decode: Decode<'_>) -> Result<String> {
    let mut shown = String::new();
    let mut start = 0;
    for run in labels.chunk_by(|left, right| (*left == IGNORED) == (*right == IGNORED)) {
        // A decoder treats the space before a first token specially, so each run is decoded after some context.
        let context = start - start.min(4);
        let (before, with_run) = (decode(&ids[context..start])?, decode(&ids[context..start + run.len()])?);
        let text = match with_run.strip_prefix(&before) {
            Some(text) => text.to_owned(),
            None => decode(&ids[start..start + run.len()])?,
        };
        shown += &if run[0] == IGNORED { text } else { format!("⟦{text}⟧") };
        start += run.len();
    }
    Ok(shown)
}
