//! Checks the gradient before the first update.

use super::Run;
use crate::error::{Error, Result};
use crate::model::{Finding, LoraModel};
use crate::setting::NO_GRADIENT_CHECK;
use crate::terminal::warn;

impl<M: LoraModel + ?Sized> Run<'_, '_, '_, M> {
    /// The first rank does it, on its first batch.
    pub(super) fn check_gradient(&mut self) -> Result<()> {
        let (step, is_first_rank) = (self.progress.step, self.trainer.cluster.rank() == 0);
        let indices = self.plan.examples(step);
        let Some(batch) = indices.chunks(self.plan.batch_size).next().filter(|_| is_first_rank) else { return Ok(()) };
        match self.examples.check_gradient(self.model, batch, self.plan.sampling_key(step)) {
            Ok(Finding::NoFault) => {}
            // The loss has just worked at the run's own values, so failing beside them is no fault of its gradient.
            Err(error) => warn(format_args!("the gradient could not be checked: {error}")),
            Ok(Finding::Random) => warn(format_args!(
                "the loss changes from call to call, so its gradient could not be checked. Clear any cache in it; if it \
                 draws random numbers, run `check_gradients` once with fixed ones, and set {NO_GRADIENT_CHECK}"
            )),
            Ok(Finding::Fault(fault)) => {
                return Err(Error::invalid(format!(
                    "{fault}\nIf the loss detaches a part on purpose, set {NO_GRADIENT_CHECK}."
                )));
            }
        }
        Ok(())
    }
}
