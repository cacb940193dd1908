//! What a run tells its caller.

use super::metrics::StepRecord;
use super::score::Evaluation;
use super::state::Progress;
use super::trend::Trend;
use crate::network::{ACCURACY, Metrics};

/// One optimiser update, as its line in `metrics.jsonl` has it.
#[derive(Debug, Clone)]
pub struct Step {
    pub(super) record: StepRecord,
    pub(super) total: usize,
}

impl Step {
    /// The step's number, from 1.
    pub fn number(&self) -> usize {
        self.record.step
    }

    /// How many steps the run is to take.
    pub fn total(&self) -> usize {
        self.total
    }

    /// The mean loss of the step's examples, before the update.
    pub fn loss(&self) -> f64 {
        self.record.loss
    }

    /// The learning rate of the update.
    pub fn lr(&self) -> f64 {
        self.record.lr
    }

    /// The gradient's norm before clipping.
    pub fn grad_norm(&self) -> f64 {
        self.record.grad_norm
    }

    /// How many tokens all ranks read.
    pub fn tokens(&self) -> usize {
        self.record.tokens
    }

    /// The wall time of the step, from making its batches to the end of the update. Scoring and saving are apart.
    pub fn seconds(&self) -> f64 {
        self.record.seconds
    }

    /// The loss on the held-out examples after the update, if they were scored at this step.
    pub fn eval_loss(&self) -> Option<f64> {
        self.record.eval_loss
    }

    /// The accuracy on the held-out examples, if they were scored and their losses report it.
    pub fn eval_accuracy(&self) -> Option<f64> {
        self.eval_metrics().get(ACCURACY).copied()
    }

    /// Another number of its line in `metrics.jsonl`, such as `reward`, `margin` or `eval_f1`.
    pub fn metric(&self, name: &str) -> Option<f64> {
        self.record.metrics.get(name).copied()
    }

    /// The [metrics](super::Loss::metric) of the step's own batches.
    pub fn metrics(&self) -> Metrics {
        self.record.own_metrics()
    }

    pub(crate) fn eval_metrics(&self) -> Metrics {
        self.record.eval_metrics()
    }
}

/// One line, with the loss, each metric and any held-out score.
impl std::fmt::Display for Step {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "step {}/{}  loss {:.4}", self.number(), self.total, self.loss())?;
        self.eval_loss().into_iter().try_for_each(|loss| write!(formatter, ", eval_loss {loss:.4}"))?;
        self.record.metrics.iter().try_for_each(|(name, value)| write!(formatter, ", {name} {value:.4}"))
    }
}

/// Why a run ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// It took all its steps.
    Finished,
    /// The held-out loss stopped improving; see [`Trainer::patience`](super::Trainer::patience).
    OutOfPatience,
    /// Ctrl-C or the [stop flag](super::Trainer::stop_flag) ended it. It can be resumed.
    Interrupted,
}

/// The outcome of a run.
#[derive(Debug, Clone)]
pub struct Report {
    pub(super) ending: Ending,
    pub(super) progress: Progress,
    /// Known for a run with a folder.
    pub(crate) trend: Option<Trend>,
}

impl Report {
    /// Why the run ended.
    pub fn ending(&self) -> Ending {
        self.ending
    }

    /// How many steps have been taken, those before a resume included.
    pub fn steps(&self) -> usize {
        self.progress.step
    }

    /// The loss of the last step, if there was one.
    pub fn loss(&self) -> Option<f64> {
        self.progress.loss
    }

    /// The held-out loss before the first step.
    pub fn initial_eval_loss(&self) -> Option<f64> {
        self.progress.initial_eval_loss
    }

    /// The latest held-out loss.
    pub fn eval_loss(&self) -> Option<f64> {
        self.progress.eval_loss
    }

    /// The held-out loss of the step at which the run was told to pause, if it came so far.
    pub(crate) fn loss_at_pause(&self, pause: usize) -> Option<f64> {
        self.progress.side_score.filter(|&(step, _)| step == pause && step == self.progress.step).map(|(_, loss)| loss)
    }

    /// The step that gave the lowest held-out loss, and that loss. With [`keep_best`](super::Trainer::keep_best), step 0
    /// is the adapter that the run started with.
    pub fn best(&self) -> Option<(usize, f64)> {
        self.progress.best
    }
}

/// Follows a run more closely than the public callback can.
pub(crate) trait Observer {
    fn started(&mut self, _done: usize, _total: usize, _steps_per_epoch: usize) {}
    fn scoring(&mut self, _done: usize, _total: usize) {}
    fn scored_before_training(&mut self, _evaluation: &Evaluation) {}
    fn stepped(&mut self, step: &Step);
}

impl<F: FnMut(&Step)> Observer for F {
    fn stepped(&mut self, step: &Step) {
        self(step);
    }
}
