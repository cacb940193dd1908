//! An adapter on disk, as far as it can be read without a model.

use std::path::PathBuf;

use super::keys::{Key, PREFIX};
use super::modules::Module;
use crate::checkpoint::TensorFile;
use crate::config::{LoraConfig, Usage};
use crate::error::{Error, Result};
use crate::layers::Slot;
use crate::model::heads;

/// An adapter's config, and the names and shapes of its tensors.
#[derive(Debug)]
pub(crate) struct SavedAdapter {
    pub(crate) config: LoraConfig,
    pub(crate) usage: Usage,
    /// The file that the config came from.
    pub(super) config_path: PathBuf,
    pub(super) tensors: TensorFile,
    pub(super) foreign: Option<Foreign>,
}

/// What another tool than PEFT wrote.
#[derive(Debug)]
pub(super) struct Foreign {
    pub(super) tool: &'static str,
    pub(super) modules: Vec<Module>,
}

impl SavedAdapter {
    /// The tool whose format it has.
    pub(crate) fn format(&self) -> &'static str {
        self.foreign.as_ref().map_or("PEFT", |foreign| foreign.tool)
    }

    /// Each tensor's name, without PEFT's prefix, and its shape.
    pub(crate) fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        let tensors = self.tensors.tensors().iter();
        tensors.map(|(name, info)| (name.strip_prefix(PREFIX).unwrap_or(name), &info.shape[..]))
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = (Key, &[usize])> {
        self.shapes().filter(|_| self.foreign.is_none()).filter_map(|(name, shape)| Some((Key::parse(name)?, shape)))
    }

    /// The path and rank of each adapted layer, with blocks in the order of their numbers.
    pub(crate) fn layers(&self) -> Vec<(String, usize)> {
        let factors = self.keys().filter(|(key, _)| key.slot == Slot::A);
        let mut layers: Vec<_> = match &self.foreign {
            Some(foreign) => {
                foreign.modules.iter().map(|module| (module.shown_path(), module.rank(&self.tensors))).collect()
            }
            None => factors.filter_map(|(key, shape)| Some((key.path, *shape.first()?))).collect(),
        };
        layers.sort_by_cached_key(|(path, _)| {
            path.split('.').map(|part| (part.parse::<usize>().ok(), part.to_owned())).collect::<Vec<_>>()
        });
        layers
    }

    pub(crate) fn parameters(&self) -> usize {
        let held = self.shapes().filter(|(name, _)| !name.ends_with(".alpha"));
        held.map(|(_, shape)| shape.iter().product::<usize>()).fold(0, usize::saturating_add)
    }

    /// How many classes a saved classifier has.
    pub(crate) fn head_rows(&self) -> Option<usize> {
        let mut weights = self.keys().filter(|(key, _)| key.slot == Slot::Weight && !key.is_original);
        weights.find(|(key, _)| heads::gives_class_logits(&key.path))?.1.first().copied()
    }
}

pub(super) fn metadata<T: serde::de::DeserializeOwned>(file: &TensorFile, key: &str) -> Result<Option<T>> {
    let parse = |text: &String| {
        serde_json::from_str(text)
            .map_err(|cause| Error::file(file.path(), format!("its metadata {key:?} is damaged: {cause}")))
    };
    file.metadata().get(key).map(parse).transpose()
}
