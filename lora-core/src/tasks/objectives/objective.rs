//! What an objective declares, and the objectives that are linked into the program.

use std::fmt;
use std::str::FromStr;

use super::answers::{Answers, chosen_and_rejected};
use crate::error::{Error, Result};
use crate::network::{Loss, Metrics};
use crate::setting::Choice;
use crate::tasks::metric::{Metric, RANKING_ACCURACY};
use crate::tasks::number::Number;
use crate::terminal::{listed, quoted};

/// The records that an objective learns from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Records {
    /// Each has a right answer.
    Supervised,
    /// Each has a chosen and a rejected answer, which come in that order.
    Pairs,
    /// Each has one answer, marked good or bad.
    Marked,
    /// Each has only a prompt. The model writes several answers to it, which rewards then judge.
    Sampled,
}

/// A loss on a language model's log-probabilities. `#[objective(id = "..")]` on the `impl` registers it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a `TrainingObjective`",
    note = "`#[objective]` goes on `impl TrainingObjective for {Self}`"
)]
pub trait TrainingObjective {
    /// What it learns from.
    const RECORDS: Records;
    /// Its default learning rate. A run lowers it for a wide model, and for a large alpha.
    const LR: f64;
    /// Its default number of records in a batch.
    const BATCH_SIZE: usize = 8;
    /// Whether it learns from a teacher, through [`Answers::divergence`]. Sampled answers then need no rewards.
    const NEEDS_TEACHER: bool = false;
    /// Its own settings. Each becomes a flag and a key of `run.toml`.
    const SETTINGS: &'static [Number] = &[];
    /// The metrics that a line of progress shows, in their order. JSON has all.
    const METRICS: &'static [Metric] = Metric::OF_PAIRS;

    /// The mean loss of a batch, in candle's ops.
    fn loss(answers: &Answers<'_>) -> Result<Loss>;

    /// Adds to the mean metrics of held-out data those that follow from them.
    fn conclude(_metrics: &mut Metrics) {}
}

/// A [`TrainingObjective`] under its id.
#[derive(Debug)]
pub struct ObjectiveEntry {
    pub(crate) id: &'static str,
    pub(crate) records: Records,
    pub(crate) lr: f64,
    pub(crate) needs_teacher: bool,
    pub(crate) batch_size: usize,
    pub(crate) settings: &'static [Number],
    pub(crate) metrics: &'static [Metric],
    pub(super) loss: fn(&Answers<'_>) -> Result<Loss>,
    pub(crate) conclude: fn(&mut Metrics),
}

inventory::collect!(ObjectiveEntry);

impl ObjectiveEntry {
    /// What `#[objective]` submits.
    pub const fn declared<O: TrainingObjective>(id: &'static str) -> Self {
        Self {
            id,
            records: O::RECORDS,
            lr: O::LR,
            needs_teacher: O::NEEDS_TEACHER,
            batch_size: O::BATCH_SIZE,
            settings: O::SETTINGS,
            metrics: O::METRICS,
            loss: O::loss,
            conclude: O::conclude,
        }
    }

    /// In the order of their records' kinds, and then of their ids.
    pub(crate) fn linked() -> Vec<&'static Self> {
        let mut all = Vec::from_iter(inventory::iter::<Self>);
        all.sort_by_key(|entry| (entry.needs_teacher, entry.records as usize, entry.id));
        all
    }

    /// The loss in f32 on the model's device, whatever it was computed in.
    pub(crate) fn loss(&self, answers: &Answers<'_>) -> Result<Loss> {
        let mut loss = (self.loss)(answers)?;
        if let Some(means) = answers.means.take().filter(|_| self.records == Records::Pairs) {
            let (chosen, rejected) = chosen_and_rejected(&means)?;
            loss = loss.metric(RANKING_ACCURACY, &chosen.gt(&rejected)?)?;
        }
        Ok(Loss { mean: loss.mean.to_dtype(candle_core::DType::F32)?.to_device(answers.model.device())?, ..loss })
    }
}

/// The name of an objective. It parses from the id of any that is linked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Objective(&'static str);

#[allow(non_upper_case_globals, reason = "they read, and match, as an enum's variants")]
impl Objective {
    /// Supervised: each record has the right answer. Every other task counts as this too.
    pub const Sft: Self = Self("sft");
    /// Direct preference optimisation, on pairs of a `chosen` and a `rejected` answer.
    pub const Dpo: Self = Self("dpo");
    /// Kahneman-Tversky optimisation, on answers that are each marked good or bad.
    pub const Kto: Self = Self("kto");
    /// Group relative policy optimisation, on the rewards of answers that the model writes itself.
    pub const Grpo: Self = Self("grpo");
    /// Distillation from a teacher's distribution over each token of the data's answers.
    pub const Distill: Self = Self("distill");
    /// The same over the answers that the model writes itself.
    pub const DistillOnPolicy: Self = Self("distill-on-policy");

    fn ids() -> Vec<&'static str> {
        ObjectiveEntry::linked().into_iter().map(|entry| entry.id).collect()
    }

    pub(crate) fn entry(self) -> &'static ObjectiveEntry {
        let mut all = inventory::iter::<ObjectiveEntry>.into_iter();
        all.find(|entry| entry.id == self.0).expect("only the id of a linked objective becomes a name")
    }

    pub(crate) fn needs_teacher(self) -> bool {
        self.entry().needs_teacher
    }

    pub(crate) fn records(self) -> Records {
        self.entry().records
    }
}

impl FromStr for Objective {
    type Err = Error;

    fn from_str(id: &str) -> Result<Self> {
        match Vec::from_iter(Self::ids().into_iter().filter(|known| *known == id))[..] {
            [only] => Ok(Self(only)),
            [] => {
                Err(Error::invalid(format!("there is no objective {}, but only {}", quoted(id), listed(Self::ids()))))
            }
            _ => Err(Error::invalid(format!("two objectives have the id {}; give one another", quoted(id)))),
        }
    }
}

impl Choice for Objective {
    fn all() -> Vec<(&'static str, Self)> {
        Self::ids().into_iter().map(|id| (id, Self(id))).collect()
    }
}

impl fmt::Display for Objective {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.0)
    }
}
