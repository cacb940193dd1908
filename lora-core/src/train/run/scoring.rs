//! Scores the held-out examples during a run, and remembers the best step.

use super::{Run, must_stop};
use crate::error::Result;
use crate::model::{LoraModel, LoraOps};
use crate::ops;
use crate::train::examples::{Access, Examples};
use crate::train::score::{self, Evaluation};

const LEAST_STEPS_OF_A_TREND: usize = 8;

impl<M: LoraModel + ?Sized> Run<'_, '_, '_, M> {
    pub(super) fn is_time_to_score(&self) -> bool {
        let every = self.trainer.settings.eval_every.unwrap_or(self.plan.steps_per_epoch);
        self.progress.step.is_multiple_of(every) || self.progress.step == self.plan.total_steps
    }

    /// Three quarters into a run that is scored only before its start and at its end.
    pub(super) fn is_time_for_late_score(&self) -> bool {
        let (every, total) =
            (self.trainer.settings.eval_every.unwrap_or(self.plan.steps_per_epoch), self.plan.total_steps);
        self.trainer.watches_trend
            && (LEAST_STEPS_OF_A_TREND..=every).contains(&total)
            && self.progress.step == total - total / 4
    }

    /// Scores the present step in the run's own precision, and leaves the log and the best step alone.
    pub(super) fn score_aside(&mut self) -> Result<()> {
        let step = self.progress.step;
        if let Some(held_out) = self.held_out.filter(|_| self.progress.side_score.is_none_or(|(at, _)| at != step)) {
            let score = self.score_as_it_trains(held_out, true)?;
            self.progress.side_score = score.map(|score| (step, score.loss)).or(self.progress.side_score);
        }
        Ok(())
    }

    /// Scores the held-out examples. Only the score before training `can_stop`: a later one belongs to its step.
    ///
    /// It is exact whatever the run's precision, so that the score is the one that the saved adapter gets.
    pub(super) fn score(&mut self, held_out: &Examples<'_, M>, can_stop: bool) -> Result<Option<Evaluation>> {
        ops::exactly(|| self.score_as_it_trains(held_out, can_stop))
    }

    fn score_as_it_trains(&mut self, held_out: &Examples<'_, M>, can_stop: bool) -> Result<Option<Evaluation>> {
        let (trainer, mut done) = (self.trainer, 0);
        let indices: Vec<usize> = (0..held_out.count).collect();
        self.model.set_training(false);
        self.observer.scoring(0, indices.len());
        let batch_size = self.examples_in_call();
        let go_on = |batch| {
            done += batch;
            self.observer.scoring(done.min(indices.len()), indices.len());
            !(can_stop && must_stop(trainer, self.interrupt.as_ref()))
        };
        let totals =
            score::sum_losses(Access::Mutable(self.model), held_out, &indices, batch_size, &trainer.cluster, go_on)?;
        if !totals.loss.is_finite() {
            return Err(self.diverge("the held-out loss is", self.progress.step));
        }
        (totals.stopped == 0.0).then(|| Evaluation::of(&totals, held_out)).transpose()
    }

    /// Compares the present step, which scored `loss`, with the best so far.
    pub(super) fn note_score(&mut self, loss: f64) -> Result<()> {
        if self.progress.best.is_some_and(|(_, best)| best <= loss) {
            self.progress.evals_since_best += 1;
            return Ok(());
        }
        (self.progress.best, self.progress.evals_since_best) = (Some((self.progress.step, loss)), 0);
        if self.trainer.settings.keep_best {
            for parameter in &mut self.parameters {
                parameter.best = parameter.values()?;
            }
        }
        Ok(())
    }
}
