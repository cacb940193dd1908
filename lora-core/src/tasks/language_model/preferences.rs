//! DPO and KTO, with the losses of TRL.

use candle_core::Tensor;

use super::examples::marked;
use super::judged::Reader;
use super::records::Schema;
use crate::config::Usage;
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::network::{ACCURACY, Loss, Model, Outcome, Verdict};
use crate::ops;
use crate::records::{DataFiles, Fields, Warnings};
use crate::setting::BETA;
use crate::tasks::kind::{Examples, Origin, Reading, Size};
use crate::tasks::next_token::LogProbs;
use crate::tasks::sequences::{Sequence, Sequences};
use crate::tasks::{DataOptions, Objective, Reference, Stats};
use crate::terminal::with_commas;

const USUAL_BETA: f64 = 0.1;
/// How far back KTO looks for another prompt, so that a file with only one takes no quadratic time.
const MOST_NEIGHBOURS: usize = 1024;
pub(super) const MARGIN: &str = "margin";

#[derive(Debug)]
pub(super) struct Preferences {
    /// Laid out as [`Reader`] says.
    sequences: Sequences,
    objective: Objective,
    beta: f64,
    origin: Origin,
    usage: Usage,
}

impl Preferences {
    pub(super) fn read(
        files: &DataFiles,
        reading: Reading<'_>,
        objective: Objective,
        warnings: &mut Warnings,
    ) -> Result<Self> {
        let beta = reading.options.beta.unwrap_or(USUAL_BETA);
        if !(beta > 0.0 && beta.is_finite()) {
            return Err(Error::setting(BETA, format!("must be above 0 for {objective}, such as 0.1, not {beta}")));
        }
        let reader = Reader { schema: Schema::new(reading.options), objective };
        let (sequences, schema) = (Sequences::read(files, reading, &reader, warnings)?, &reader.schema);
        reading.options.warn_of_idle(&[schema.flags_in_effect(), vec![BETA]].concat(), warnings);
        Ok(Self { origin: schema.origin(sequences.tells_date), sequences, objective, beta, usage: schema.usage() })
    }

    fn is_good(&self, index: usize) -> bool {
        self.sequences.all[index].extra[0] == 1
    }

    fn answers(&self, batch: &[usize]) -> Vec<Sequence> {
        let parts = |&index: &usize| {
            let whole = &self.sequences.all[index];
            match (self.objective, whole.extra[0] as usize) {
                (Objective::Dpo, second) => vec![whole.part(0..second), whole.part(second..whole.ids.len())],
                _ => vec![whole.part(0..whole.ids.len())],
            }
        };
        batch.iter().flat_map(parts).collect()
    }

    /// One example's prompt with another's answer.
    fn mismatched(&self, [prompt, answer]: [usize; 2]) -> Sequence {
        let [prompt, answer] = [prompt, answer].map(|index| self.sequences.all[index].prompt_and_answer());
        let room = self.sequences.max_len - prompt.0.len();
        Sequence::answering(prompt.0, &answer.1[..answer.1.len().min(room)])
    }

    /// How much likelier each answer is under `policy` than under the reference, as a logarithm. `answers` makes those of a key.
    fn log_ratios(
        (reference, model): (&Reference, &Model),
        policy: &LogProbs,
        keys: &[[usize; 2]],
        answers: impl Fn([usize; 2]) -> Vec<Sequence>,
    ) -> Result<Vec<f64>> {
        // Each runs alone, so that its bits do not depend on the batch in which a resumed run first meets it.
        let recall =
            |&key: &[usize; 2]| reference.recall(model, key, |start| LogProbs::of(start, &answers(key), false)?.sums());
        let before = keys.iter().map(recall).collect::<Result<Vec<_>>>()?.concat();
        Ok(policy.sums()?.into_iter().zip(before).map(|(now, before)| now - before).collect())
    }

    /// The nearest example before `own` that answers another prompt: in its batch, or else among `all`, which are sorted.
    fn stranger(&self, (place, own): (usize, usize), batch: &[usize], all: &[usize]) -> Option<usize> {
        let prompt = |index: usize| self.sequences.all[index].prompt_and_answer().0;
        let before = |list: &[usize], place: usize| {
            let earlier = list[place..].iter().chain(&list[..place]).rev().take(MOST_NEIGHBOURS);
            earlier.copied().find(|&other| prompt(other) != prompt(own))
        };
        before(batch, place).or_else(|| before(all, all.partition_point(|&other| other < own)))
    }

    /// KTO's estimate of the divergence from the reference: each prompt gets the answer to another.
    fn divergence(&self, models: (&Reference, &Model), batch: &[usize], all: &[usize]) -> Result<f64> {
        let key = |(place, &own): (usize, &usize)| Some([own, self.stranger((place, own), batch, all)?]);
        let keys = Vec::from_iter(batch.iter().enumerate().filter_map(key));
        if keys.is_empty() {
            return Ok(0.0);
        }
        let sequences = Vec::from_iter(keys.iter().map(|&key| self.mismatched(key)));
        let policy = ops::no_grad(|| LogProbs::of(models.1, &sequences, false))?;
        let ratios = Self::log_ratios(models, &policy, &keys, |key| vec![self.mismatched(key)])?;
        Ok((ratios.iter().sum::<f64>() / keys.len() as f64).max(0.0))
    }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

impl Examples for Preferences {
    fn counts(&self) -> (usize, usize) {
        self.sequences.counts()
    }

    fn size(&self, index: usize) -> Size {
        self.sequences.all[index].size()
    }

    #[cfg(feature = "cli")]
    fn tokens_run(&self, model: &Model, batch: &[usize]) -> usize {
        let (answers, crate::network::Task::CausalLm(decoder)) = (self.answers(batch), model.task()) else { return 0 };
        crate::tasks::next_token::inputs(decoder, &Vec::from_iter(&answers), false).0.tokens()
    }

    fn feed(&self, index: usize, hash: &mut Fnv) {
        self.sequences.all[index].feed(hash);
    }

    fn loss(&self, model: &Model, batch: &[usize], checkpointing: bool) -> Result<Option<Loss>> {
        self.loss_against((&Reference::default(), &[]), model, batch, checkpointing)
    }

    fn loss_against(
        &self,
        (reference, all): (&Reference, &[usize]),
        model: &Model,
        batch: &[usize],
        checkpointing: bool,
    ) -> Result<Option<Loss>> {
        let (models, beta, count) = ((reference, model), self.beta, batch.len() as f64);
        let divergence = (self.objective == Objective::Kto).then(|| self.divergence(models, batch, all)).transpose()?;
        let policy = LogProbs::of(model, &self.answers(batch), checkpointing)?;
        let keys = Vec::from_iter(batch.iter().map(|&index| [index; 2]));
        let ratios = Self::log_ratios(models, &policy, &keys, |[index, _]| self.answers(&[index]))?;

        let (mut total, mut slopes, mut margins, mut outcomes) = (0.0, Vec::new(), Vec::new(), Vec::new());
        for (&index, ratios) in batch.iter().zip(ratios.chunks(ratios.len() / batch.len())) {
            if let Some(divergence) = divergence {
                let (is_good, reward) = (self.is_good(index), beta * ratios[0]);
                let sign = if is_good { 1.0 } else { -1.0 };
                let value = sigmoid(sign * (reward - beta * divergence));
                total += 1.0 - value;
                slopes.push(-sign * beta * value * (1.0 - value) / count);
                margins.push(sign * reward);
                outcomes.push(vec![is_good.into(), (reward as f32).to_bits()]);
            } else {
                let margin = beta * (ratios[0] - ratios[1]);
                total += (-margin.abs()).exp().ln_1p() - margin.min(0.0);
                slopes.extend([-1.0, 1.0].map(|sign| sign * beta * sigmoid(-margin) / count));
                margins.push(margin);
            }
        }
        let mut loss = Loss::from(policy.loss(total / count, &policy.spread(&slopes))?);
        let further = divergence.map_or((MARGIN, margins.iter().sum()), |divergence| ("kl", divergence * count));
        let right = (ACCURACY, margins.iter().filter(|&&margin| margin > 0.0).count() as f64);
        loss.metrics.extend([right, further].map(|(name, sum)| (name.to_owned(), sum)));
        Ok(Some(Loss { outcomes, ..loss }))
    }

    fn log_probs(&self, model: &Model, batch: &[usize], checkpointing: bool) -> Result<Option<Vec<Tensor>>> {
        LogProbs::of(model, &self.answers(batch), checkpointing)?.tensors().map(Some)
    }

    fn objective(&self) -> Objective {
        self.objective
    }

    fn settings(&self) -> Vec<(&'static str, String)> {
        vec![("beta", self.beta.to_string())]
    }

    /// KTO's margin is the mean reward of the good answers less that of the bad ones.
    fn judge(&self, outcomes: &[Outcome]) -> Result<Verdict> {
        let mean = |mark: u32| {
            let rewards =
                Vec::from_iter(outcomes.iter().filter(|it| it[0] == mark).map(|it| f64::from(f32::from_bits(it[1]))));
            (!rewards.is_empty()).then(|| rewards.iter().sum::<f64>() / rewards.len() as f64)
        };
        let margin = mean(1).zip(mean(0)).map(|(good, bad)| (MARGIN.to_owned(), good - bad));
        Ok(Verdict { metrics: margin.into_iter().collect(), ..Verdict::default() })
    }

    fn preview(&self, indices: &[usize]) -> Result<Vec<[String; 2]>> {
        let decode = self.sequences.decoder()?;
        let show = |&index: &usize| {
            let answers = self.answers(&[index]);
            let texts = answers.iter().map(|it| marked(&it.ids, &it.targets, &decode)).collect::<Result<Vec<_>>>()?;
            let verdict = match self.objective {
                Objective::Dpo => "chosen",
                _ if self.is_good(index) => "good",
                _ => "bad",
            };
            Ok([format!(": {} tokens, {verdict}", self.size(index).tokens), texts.join("\n--- and rejected\n")])
        };
        indices.iter().map(show).collect()
    }

    fn describe(&self, indices: &[usize], stats: &Stats) -> String {
        let good = || with_commas(indices.iter().filter(|&&index| self.is_good(index)).count());
        let kind = if self.objective == Objective::Dpo {
            " of two answers".to_owned()
        } else {
            format!(", {} marked good", good())
        };
        self.sequences.describe(stats, &kind, &format!(", {} in answers", with_commas(stats.supervised)))
    }

    fn untrained_end_tokens(&self, model: &Model) -> Result<Vec<u32>> {
        super::end_token::untrained(model, &self.sequences, self.origin)
    }

    fn origin(&self) -> Origin {
        self.origin
    }

    fn usage(&self) -> Usage {
        self.usage.clone()
    }

    fn records(&self, indices: &[usize], files: &DataFiles, options: &DataOptions) -> Result<Vec<Fields>> {
        self.sequences.fields(indices, files, &Schema::new(options), options)
    }
}
