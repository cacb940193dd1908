//! What a program can ask of an adapter before it has a model.

use std::path::Path;

use super::SavedAdapter;
use crate::config::LoraConfig;
use crate::error::Result;

/// What an adapter's files say about it, without its weights: enough to find and load its base.
#[derive(Debug, Clone)]
pub struct AdapterInfo {
    config: LoraConfig,
}

impl AdapterInfo {
    /// Reads a folder, a file or a hub id, as [`load_adapter`](crate::AdapterFiles::load_adapter) does.
    pub fn open(location: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { config: SavedAdapter::open(location)?.config })
    }

    /// The hub id or folder of its base, if it names one.
    pub fn base_model(&self) -> Option<&str> {
        self.config.base_model.as_deref().filter(|base| !base.is_empty())
    }

    /// The classes of its head. There are none for a language model, or in a file that PEFT wrote.
    pub fn labels(&self) -> &[String] {
        &self.config.labels
    }

    /// The rank of the layers that no pattern gives another.
    pub fn rank(&self) -> usize {
        self.config.rank
    }

    /// The alpha of the layers that no pattern gives another.
    pub fn alpha(&self) -> f64 {
        self.config.alpha
    }
}
