//! Saving and loading, for any model.

use std::path::Path;

use super::{SavedAdapter, load, save};
use crate::error::Result;
use crate::model::{DEFAULT_ADAPTER, LoraModel, Snapshot};
use crate::outputs::Outputs;

/// Reading and writing adapters in PEFT's format. Every [`LoraModel`] has these methods.
pub trait AdapterFiles: LoraModel {
    /// Writes the active adapter into `folder`: `adapter_model.safetensors`, `adapter_config.json` and a model card.
    ///
    /// The same adapter gives the same bytes. A save that is interrupted leaves the old adapter or the new one.
    fn save_adapter(&self, folder: impl AsRef<Path>) -> Result<()> {
        save::save_active(self, Outputs::default().folder(folder.as_ref())?.path(), &[])
    }

    /// Writes one adapter, whether it is active or not.
    fn save_named_adapter(&self, name: &str, folder: impl AsRef<Path>) -> Result<()> {
        let snapshot = Snapshot::of(self)?;
        save::save(&snapshot, snapshot.adapter(name)?, Outputs::default().folder(folder.as_ref())?.path(), &[])
    }

    /// Loads an adapter from a folder, a weights file or (with the `hub` feature) a hub id, and switches to it.
    ///
    /// It may be PEFT's, kohya's, diffusers' or mlx-lm's. It is named `default` and takes the place of any adapter of that name, with new variables. If a tensor of the
    /// file has no place in the model, or one is missing, the error lists them all and the model is unchanged.
    fn load_adapter(&mut self, source: impl AsRef<Path>) -> Result<()> {
        let saved = SavedAdapter::open(source.as_ref())?;
        let mut snapshot = Snapshot::of(self)?;
        snapshot.remove(DEFAULT_ADAPTER)?;
        load::attach(&mut snapshot, DEFAULT_ADAPTER, &saved)?;
        snapshot.activate(&[(DEFAULT_ADAPTER, 1.0)])?;
        snapshot.commit(self)
    }

    /// Loads an adapter beside any others. It is switched on only if it is the model's first.
    fn load_named_adapter(&mut self, name: &str, source: impl AsRef<Path>) -> Result<()> {
        let mut snapshot = Snapshot::of(self)?;
        snapshot.check_name_is_free(name)?;
        load::attach(&mut snapshot, name, &SavedAdapter::open(source.as_ref())?)?;
        snapshot.activate_if_first(name)?;
        snapshot.commit(self)
    }
}

impl<M: LoraModel + ?Sized> AdapterFiles for M {}

impl SavedAdapter {
    pub(crate) fn weights_file(&self) -> &Path {
        self.tensors.path()
    }
}
