//! Keeps what is sound of a run that fails.

use super::Run;
use crate::error::{Error, Result};
use crate::model::{LoraModel, LoraOps};
use crate::setting::{DTYPE, LR, RESUME};
use crate::terminal::warn;
use crate::train::examples::Access;
use crate::train::parameter::all_finite;
use crate::train::score;

impl<M: LoraModel + ?Sized> Run<'_, '_, '_, M> {
    /// Saves the finished steps of a run that `error` ends, and passes the error on.
    pub(super) fn save_after(&mut self, error: Error) -> Error {
        let (done, cluster) = (self.progress.step, &self.trainer.cluster);
        let has_unsaved_steps = self.trainer.out.is_some() && done > self.saved_step.unwrap_or(0);
        if self.is_sound && has_unsaved_steps && cluster.agree(all_finite(&self.parameters)).unwrap_or(false) {
            match self.save() {
                Ok(()) => {
                    warn(format_args!("the run is saved after step {done}; mend the error below, and add {RESUME}"))
                }
                Err(cause) => warn(format_args!("the run could not be saved after step {done}: {cause}")),
            }
        }
        error
    }

    /// After a step that was not finite: if the weights still handle the step before, the batch was at fault, and
    /// they are worth saving.
    pub(super) fn save_if_sound(&mut self) -> Result<()> {
        let (trainer, done) = (self.trainer, self.progress.step);
        if done == 0 || trainer.out.is_none() || self.saved_step == Some(done) {
            return Ok(());
        }
        let indices = self.plan.examples(done - 1);
        self.model.set_training(false);
        let totals = score::sum_losses(
            Access::Mutable(self.model),
            self.examples,
            &indices,
            trainer.settings.batch_size,
            &trainer.cluster,
            |_| true,
        )?;
        if totals.loss.is_finite() && trainer.cluster.agree(all_finite(&self.parameters))? {
            self.save()?;
        }
        Ok(())
    }

    /// Goes back one update and saves that adapter, if it is trained and newer than the last save. Returns its step.
    /// The moments of that step are gone, so no state goes with it.
    fn save_previous(&mut self) -> Result<Option<usize>> {
        let step = self.progress.step.saturating_sub(1);
        if self.previous.is_empty() || step <= self.saved_step.unwrap_or(0) {
            return Ok(None);
        }
        let restored =
            self.parameters.iter().zip(self.previous.drain(..)).try_for_each(|(it, to)| Ok(to.write_to(&it.var)?));
        Ok(self.trainer.cluster.agree(restored.and_then(|()| self.save_adapter_alone()))?.then_some(step))
    }

    /// Keeps what can be kept, and gives the error that ends the run.
    pub(super) fn diverge(&mut self, subject: &str, step: usize) -> Error {
        self.is_sound = false;
        let kept = match (&self.trainer.out, self.save_previous(), self.saved_step) {
            (_, Err(error), _) => format!(" The last good adapter could not be saved: {error}."),
            (Some(out), Ok(Some(good)), _) => match self.progress.best.filter(|_| self.trainer.settings.keep_best) {
                Some((best, _)) => format!(" {} keeps the best adapter, after step {best}.", out.display()),
                None => format!(" {} keeps the last good adapter, after step {good}.", out.display()),
            },
            (Some(out), _, Some(saved)) => format!(" {} keeps the last good state, after step {saved}.", out.display()),
            (Some(out), _, None) if self.folder.as_ref().is_some_and(|folder| folder.is_replacing()) => {
                format!(" {} keeps the earlier run.", out.display())
            }
            (Some(_), _, None) => " There was no good state to keep.".to_owned(),
            (None, ..) => String::new(),
        };
        let fault = format!("{subject} not finite (NaN or infinite) at step {step}.{kept}");
        match self.progress.step {
            0 => Error::invalid(format!(
                "{fault} Nothing had been trained yet, so check the weights, the data and {DTYPE}"
            )),
            _ => Error::Diverged(format!("{fault} Try a lower {LR}")),
        }
    }
}
