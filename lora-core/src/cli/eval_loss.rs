//! The part of `lora eval` that takes the loss and the task's metrics.

use serde_json::{Value, json};

use super::class_report;
use super::confidence::Sampled;
use super::output::Output;
use super::progress::Bar;
use crate::error::{Error, Result};
use crate::network::{ACCURACY, Confusion, MARGIN, Model, Task};
use crate::runs::examples;
use crate::tasks::{Dataset, Metric, Objective, Records};
use crate::terminal::counted;
use crate::train::blocks::{self, LOSS};
use crate::train::intervals::Blocks;
use crate::train::{Evaluation, Reward};

/// A smaller margin comes only from how the sums were batched.
const ROUNDING: f64 = 1e-4;

pub(super) struct Scorer<'a> {
    pub(super) rewards: &'a [Reward<'a>],
    /// That of the adapter's preferences, with the checksum that it remembers. Without it, the base is the reference.
    pub(super) reference: Option<(Model, Option<String>)>,
    pub(super) batch_size: usize,
    pub(super) output: &'a Output,
}

/// One model's scores.
pub(super) struct Scored {
    pub(super) text: String,
    pub(super) json: Value,
    pub(super) sampled: Vec<Sampled>,
    loss: f64,
}

impl Scorer<'_> {
    pub(super) fn score(&self, model: &Model, dataset: &Dataset, blocks: &Blocks, is_base: bool) -> Result<Scored> {
        let bar = Bar::new("Scoring", blocks.without(None).len(), self.output);
        let examples = examples(dataset, self.rewards, false)?;
        if let Some((reference, checksum)) = &self.reference
            && examples.refer_to(reference)?.is_some_and(|found| Some(found) != *checksum)
        {
            return Err(Error::invalid("the reference beside this adapter is another run's; copy that of its own run"));
        }
        let (mut score, mut replicates) =
            blocks::evaluate(model, &examples, (blocks, self.batch_size), |count| bar.advance(count))?;
        if !score.loss.is_finite() {
            return Err(Error::invalid(
                "the loss is not finite (NaN or infinite); check the weights, the adapter and --dtype",
            ));
        }
        let margin = score.scores.metrics.get(MARGIN).filter(|_| is_base && self.reference.is_none());
        if margin.is_some_and(|margin| margin.abs() < ROUNDING) {
            // Against itself it can only tie.
            [&mut score.scores.metrics, &mut replicates.whole].into_iter().for_each(|all| _ = all.remove(ACCURACY));
        }
        let any = Metric::number(LOSS, 4);
        let loss = if score.loss > 0.0 && (dataset.objective().records() != Records::Sampled || self.rewards.is_empty())
        {
            any.within([0.0, f64::INFINITY])
        } else {
            any
        };
        let sampled = Sampled { replicates, shown: [&[loss], dataset.metrics()].concat(), usual_range: any.range };
        Ok(report(model, dataset, score, sampled))
    }

    /// The base at its best: in the adapter's format, or on the same records as `chats`. Also gives the one that it took.
    pub(super) fn score_base<'d>(
        &self,
        base: &Model,
        (dataset, chats): (&'d Dataset, Option<&'d Dataset>),
        blocks: &Blocks,
    ) -> Result<(Scored, &'d Dataset)> {
        let own = self.score(base, dataset, blocks, true)?;
        if let Some(chats) =
            chats.filter(|_| !matches!(dataset.objective().records(), Records::Pairs | Records::Marked))
            && let other = self.score(base, chats, &blocks.of_records(dataset).in_dataset(chats), true)?
            && other.loss < own.loss
        {
            return Ok((other, chats));
        }
        Ok((own, dataset))
    }
}

fn report(model: &Model, dataset: &Dataset, score: Evaluation, sampled: Sampled) -> Scored {
    let mut json = json!({ "loss": score.loss, "tokens": score.count });
    score.scores.metrics.iter().for_each(|(name, &value)| json[name] = value.into());
    let mut text = dataset.in_words(score.loss, &score.scores.metrics);
    if dataset.objective() == Objective::Sft && matches!(model.task(), Task::CausalLm(_) | Task::TextToText(_)) {
        text += &format!(", perplexity {:.2}", score.loss.exp());
    }
    text += &format!(" over {}", counted(score.count, dataset.unit()));
    text += &sampled.intervals(&mut json);
    if score.confusion != Confusion::default() {
        class_report::add_json(&mut json, &score.confusion, &model.labels());
        text += &format!("\n\n{}", class_report::text(&score.confusion, &model.labels()));
    }
    if !score.scores.classes.is_empty() {
        class_report::add_scores(&mut json, &score.scores.classes);
        score.scores.confusion.into_iter().for_each(|confusion| json["confusion"] = confusion);
        text += &format!("\n\n{}", class_report::scores(&score.scores.classes));
    }
    Scored { text, json, sampled: vec![sampled], loss: score.loss }
}
