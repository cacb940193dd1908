//! The model that preferences and rewards are measured against.

use std::cell::RefCell;
use std::collections::HashMap;

use crate::error::{Error, Result};
use crate::model::{LoraOps, freeze_adapters};
use crate::network::Model;
use crate::ops;
use crate::setting::MODEL;

/// The base of whatever model is scored, until a run has made it [hold](Self::hold) the model that it starts from.
#[derive(Debug, Default)]
pub(crate) struct Reference {
    start: RefCell<Option<Model>>,
    /// The log-probabilities of answers under `start`.
    known: RefCell<HashMap<[usize; 2], Vec<f64>>>,
}

impl Reference {
    /// Returns a checksum of the adapter, unless the model is still its base.
    pub(crate) fn hold(&self, model: &Model) -> Result<Option<u64>> {
        let mut start = model.clone();
        start.set_training(false);
        let checksum = freeze_adapters(&mut start)?;
        self.start.replace(Some(start));
        self.known.take();
        Ok(checksum)
    }

    /// Runs `work` on the reference of `policy`, with no gradient.
    pub(crate) fn run<T>(&self, policy: &Model, work: impl FnOnce(&Model) -> Result<T>) -> Result<T> {
        if let Some(start) = &*self.start.borrow() {
            return ops::no_grad(|| work(start));
        }
        let mut base = policy.clone();
        base.disable_adapters()?;
        if base.vocab_size() != policy.vocab_size() {
            let fix = format!("merge the adapter that added them, and pass the result as {MODEL}");
            return Err(Error::invalid(format!(
                "the base is the reference, but it lacks this adapter's tokens; {fix}"
            )));
        }
        ops::no_grad(|| work(&base))
    }

    /// The same, once in a run for each `key`.
    pub(super) fn recall(
        &self,
        policy: &Model,
        key: [usize; 2],
        work: impl FnOnce(&Model) -> Result<Vec<f64>>,
    ) -> Result<Vec<f64>> {
        if let Some(known) = self.known.borrow().get(&key) {
            return Ok(known.clone());
        }
        let found = self.run(policy, work)?;
        if self.start.borrow().is_some() {
            self.known.borrow_mut().insert(key, found.clone());
        }
        Ok(found)
    }
}
