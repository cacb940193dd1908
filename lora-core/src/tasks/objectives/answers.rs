//! The answers of a batch, as an objective sees them.

use std::cell::RefCell;

use candle_core::{DType, Device, Tensor};

use super::reference::Reference;
use crate::error::{Error, Result};
use crate::model::LoraOps;
use crate::network::Model;
use crate::ops::Divergence;
use crate::records::values::IGNORED;
use crate::setting::Setting;
use crate::tasks::example::Sequence;
use crate::tasks::next_token::{LogProbs, divergence, next_token_loss};
use crate::tasks::number::Number;

/// A record's answers, each after its prompt. `key` tells them from all others of their data set, unless they
/// will not come again.
#[derive(Debug, Clone)]
pub(crate) struct Judged {
    pub(crate) key: Option<[usize; 2]>,
    pub(crate) sequences: Vec<Sequence>,
    /// For each answer: 1 or 0 where it is marked, or its reward.
    pub(crate) verdicts: Vec<Option<f64>>,
}

/// The answers of a batch's records. Every tensor that it gives is f64 on the CPU, since the differences of
/// log-probabilities are far smaller than they are.
#[derive(Debug, Clone)]
pub struct Answers<'a> {
    pub(crate) model: &'a Model,
    pub(crate) checkpointing: bool,
    pub(crate) reference: &'a Reference,
    pub(crate) teacher: Option<&'a Model>,
    pub(crate) settings: &'a [(Setting, f64)],
    pub(crate) records: Vec<Judged>,
    /// For marked answers, each prompt with the answer to another.
    pub(crate) mismatched: Vec<Judged>,
    /// Each answer's mean log-probability, once the model has run.
    pub(crate) means: RefCell<Option<Tensor>>,
}

impl Answers<'_> {
    /// The value of one of the objective's own settings.
    pub fn setting(&self, number: Number) -> f64 {
        self.settings.iter().find(|(setting, _)| *setting == number.setting).map_or(number.default, |&(_, value)| value)
    }

    /// Runs the model, with each prompt only once.
    pub fn log_probs(&self) -> Result<LogProbs> {
        self.noted(LogProbs::of(self.model, &self.sequences(), self.checkpointing)?)
    }

    fn noted(&self, log_probs: LogProbs) -> Result<LogProbs> {
        self.means.replace(Some(log_probs.means()?.detach()));
        Ok(log_probs)
    }

    /// The same for the prompts, less their first tokens and their images, and for the answers. The model still runs once.
    pub fn log_probs_with_prompts(&self) -> Result<(LogProbs, LogProbs)> {
        let whole = |sequence: &&Sequence| {
            let mut targets = [&[IGNORED], &sequence.ids[1..]].concat();
            sequence.images().iter().flat_map(|it| &it.runs).for_each(|run| targets[run.clone()].fill(IGNORED));
            Sequence { targets: targets.into(), ..(*sequence).clone() }
        };
        let (sequences, wholes) = (self.sequences(), Vec::from_iter(self.sequences().iter().map(whole)));
        let targets = sequences.iter().zip(&wholes).flat_map(|(own, whole)| own.targets.iter().zip(&whole.targets[..]));
        let in_answers = Vec::from_iter(targets.filter(|(_, all)| **all != IGNORED).map(|(own, _)| *own != IGNORED));
        let (prompts, own) =
            LogProbs::of(self.model, &Vec::from_iter(&wholes), self.checkpointing)?.parted(&in_answers)?;
        Ok((prompts, self.noted(own)?))
    }

    /// The mean over all tokens of the answers, which never holds their log-probabilities. It is on the model's device.
    pub fn cross_entropy(&self) -> Result<Tensor> {
        next_token_loss(self.model, &self.sequences(), &self.model.pass(self.checkpointing))
    }

    /// The mean over those tokens of the KL divergence between the model's distribution and the teacher's. It never holds
    /// their logits, and is on the model's device.
    pub fn divergence(&self, direction: Divergence) -> Result<Tensor> {
        let teacher = self.teacher.ok_or_else(|| Error::invalid("this objective must declare NEEDS_TEACHER"))?;
        divergence([self.model, teacher], &self.sequences(), &self.model.pass(self.checkpointing), direction)
    }

    /// Runs the reference, which is the model as the run started.
    pub fn reference_log_probs(&self) -> Result<LogProbs> {
        self.reference.run(self.model, |start| LogProbs::of(start, &self.sequences(), false))
    }

    /// For each answer, its log-probability less the reference's. That of a record's own is computed once in a run.
    pub fn log_ratios(&self) -> Result<Tensor> {
        // Each record runs alone, so that its bits do not depend on the batch in which a resumed run first meets it.
        let recall = |Judged { key, sequences, .. }: &Judged| {
            let sums = |start: &Model| Ok(LogProbs::of(start, &Vec::from_iter(sequences), false)?.sums()?.to_vec1()?);
            key.map_or_else(|| self.reference.run(self.model, sums), |key| self.reference.recall(self.model, key, sums))
        };
        let before = self.records.iter().map(recall).collect::<Result<Vec<_>>>()?.concat();
        Ok((self.log_probs()?.sums()? - Tensor::new(before, &Device::Cpu)?)?)
    }

    /// For each record, what is known of each of its answers: 1 or 0 where it is marked good or bad, or else the reward
    /// that it got, if any.
    pub fn verdicts(&self) -> impl Iterator<Item = &[Option<f64>]> {
        self.records.iter().map(|record| &record.verdicts[..])
    }

    /// `[answers]`: how many tokens each has.
    pub fn lengths(&self) -> Result<Tensor> {
        Ok(Tensor::from_iter(self.sequences().iter().map(|sequence| sequence.supervised() as f64), &Device::Cpu)?)
    }

    /// How many tokens all answers have.
    pub fn token_count(&self) -> usize {
        self.sequences().into_iter().map(Sequence::supervised).sum()
    }

    /// For marked answers: each prompt with the answer to another, where the data has another.
    pub fn mismatched(&self) -> Option<Self> {
        let records = Some(self.mismatched.clone()).filter(|records| !records.is_empty())?;
        Some(Self { records, mismatched: Vec::new(), means: RefCell::default(), ..*self })
    }

    /// Only the answers for which `are_kept` is true, if there are any.
    pub fn only(&self, are_kept: impl IntoIterator<Item = bool>) -> Option<Self> {
        let (mut are_kept, mut records) = (are_kept.into_iter(), Vec::new());
        for Judged { sequences, verdicts, .. } in &self.records {
            let kept =
                sequences.iter().cloned().zip(verdicts.iter().copied()).filter(|_| are_kept.next() == Some(true));
            let (sequences, verdicts): (Vec<_>, _) = kept.unzip();
            records.extend((!sequences.is_empty()).then_some(Judged { key: None, sequences, verdicts }));
        }
        (!records.is_empty()).then(|| Self { records, mismatched: Vec::new(), means: RefCell::default(), ..*self })
    }

    /// The loss of a batch that teaches nothing. AdamW takes a step on its gradients of zero, and none on missing ones.
    pub fn zero_loss(&self) -> Result<Tensor> {
        let mut sums = vec![Tensor::zeros((), DType::F32, self.model.device())?];
        for variable in self.model.trainable_vars() {
            sums.push(variable.sum_all()?);
        }
        // Times the number zero, candle would pass no gradient on.
        Ok((Tensor::stack(&sums, 0)?.sum_all()? * &sums[0])?)
    }

    fn sequences(&self) -> Vec<&Sequence> {
        self.records.iter().flat_map(|record| &record.sequences).collect()
    }
}

/// Parts `values`, which has a number for each answer of some pairs, into those of the chosen and of the rejected ones.
pub fn chosen_and_rejected(values: &Tensor) -> Result<(Tensor, Tensor)> {
    if !values.elem_count().is_multiple_of(2) {
        return Err(Error::invalid(format!("{} numbers are not those of pairs", values.elem_count())));
    }
    let pairs = values.reshape(((), 2))?;
    Ok((pairs.get_on_dim(1, 0)?, pairs.get_on_dim(1, 1)?))
}
