//! How closely a written model behaves like the adapted one that it came from.

use std::path::Path;

use candle_core::Tensor;

use super::gguf::with_gguf_adapter;
use super::rounding::squares;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::model::{LoraOps, Snapshot};
use crate::network::Model;
use crate::ops;
use crate::setting::DTYPE;
use crate::tasks::Probe;

/// An adapter that moves the outputs less than this cannot be told from f32's own rounding.
const LEAST_EFFECT: f64 = 1e-5;

/// What a model with its active adapters gives for a short input. It needs the model no longer, so that the two need not
/// be in memory together.
///
/// ```no_run
/// # use lora_core::{ArchRegistry, ModelFiles, checkpoint::LoadOptions, export};
/// let (registry, files) = (ArchRegistry::linked()?, ModelFiles::open(None, Some("my-adapter".as_ref()))?);
/// let model = files.load(&registry, LoadOptions::default())?;
/// export::save_merged(&model, files.checkpoint(), "merged", None)?;
/// let reference = export::Reference::of(&model, files.checkpoint())?;
/// let written = ModelFiles::open(Some("merged".as_ref()), None)?.load(&registry, LoadOptions::default())?;
/// println!("{:?}", reference.compare(&written)?);
/// # Ok::<(), lora_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Reference {
    probe: Probe,
    adapted: Tensor,
    /// How far the low-rank updates move the outputs.
    effect: f64,
}

/// The result of [`Reference::compare`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Agreement {
    overlap: f64,
    kept: Option<f64>,
}

impl Agreement {
    /// From 0 to 1: the mean overlap of the two models' probabilities. For other outputs, 1 less their relative distance.
    pub fn overlap(&self) -> f64 {
        self.overlap
    }

    /// 1 less the two models' distance over that which the adapter makes, and at least 0. `None` if it makes none.
    pub fn kept(&self) -> Option<f64> {
        self.kept
    }
}

impl Reference {
    /// Runs `model` on a fixed text, image or audio, with and without its low-rank updates.
    pub fn of(model: &Model, checkpoint: &Checkpoint) -> Result<Self> {
        let (probe, snapshot) = (Probe::new(model, checkpoint)?, Snapshot::of(model)?);
        let mut reference = Self { adapted: probe.outputs(model)?, probe, effect: 0.0 };
        if !squares(&reference.adapted)?.is_finite() {
            let fix = "check the model's and the adapter's weights";
            return Err(Error::invalid(format!("the model's outputs are not finite (NaN or infinite); {fix}")));
        }
        let muted = Vec::from_iter(snapshot.active_adapters().into_iter().map(|adapter| (adapter.name.as_str(), 0.0)));
        if !muted.is_empty() {
            let mut base = model.clone();
            base.set_adapters(&muted)?;
            reference.effect = reference.distance(&base)?;
        }
        Ok(reference)
    }

    /// Runs a model that was read back on the same input.
    pub fn compare(&self, written: &Model) -> Result<Agreement> {
        let distance = self.distance(written)?;
        if !distance.is_finite() {
            return Err(Error::invalid(format!(
                "the written model's outputs are not finite (NaN or infinite); pass {DTYPE} f32"
            )));
        }
        let share = |whole: f64| (1.0 - distance / whole).max(0.0);
        Ok(Agreement { overlap: share(1.0), kept: (self.effect > LEAST_EFFECT).then(|| share(self.effect)) })
    }

    /// The same for `model`'s base with the adapter that [`save_gguf_adapter`](super::save_gguf_adapter) wrote to `file`.
    pub(crate) fn compare_gguf_adapter(&self, model: &Model, file: impl AsRef<Path>) -> Result<Agreement> {
        self.compare(&with_gguf_adapter(model, file.as_ref())?)
    }

    fn distance(&self, model: &Model) -> Result<f64> {
        let other = self.probe.outputs(model)?;
        if !self.probe.gives_probabilities {
            return Ok((squares(&(&other - &self.adapted)?)? / squares(&self.adapted)?.max(f64::MIN_POSITIVE)).sqrt());
        }
        // A row at a time, since each is as long as the vocabulary.
        let gap = |row: usize| -> Result<f64> {
            let [other, adapted] = [&other, &self.adapted].map(|logits| ops::softmax_last_dim(&logits.get(row)?));
            Ok((other? - adapted?)?.abs()?.sum_all()?.to_scalar::<f32>()?.into())
        };
        Ok((0..other.dim(0)?).map(gap).sum::<Result<f64>>()? / (2 * other.dim(0)?) as f64)
    }
}
