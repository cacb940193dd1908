//! An image as it is stored: in a file of its own, or inside a record.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::network::Pixels;
use crate::spill::{Spill, Spilled};
use crate::untrusted::read_bounded;

const MAX_FILE_BYTES: u64 = 1 << 30;

/// An image's file, which is read when it is needed.
#[derive(Clone)]
pub struct ImageFile {
    /// For one that came inside a record, only a name for messages.
    pub(crate) path: PathBuf,
    content: Content,
}

#[derive(Clone)]
enum Content {
    AtPath,
    InMemory(Arc<[u8]>),
    Spilled(Spilled),
}

impl ImageFile {
    pub(crate) fn at(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), content: Content::AtPath }
    }

    pub(crate) fn in_memory(name: String, bytes: &[u8]) -> Self {
        Self { path: name.into(), content: Content::InMemory(bytes.into()) }
    }

    /// Where it lies, unless it came inside a record.
    pub fn path(&self) -> Option<&Path> {
        matches!(self.content, Content::AtPath).then_some(&self.path)
    }

    /// The same image, which takes no memory while it waits.
    pub(crate) fn spilled(&self, spill: &Spill) -> Result<Self> {
        let Content::InMemory(bytes) = &self.content else { return Ok(self.clone()) };
        let spilled = spill.add(bytes).map_err(|cause| Error::io(std::env::temp_dir(), cause))?;
        Ok(Self { path: self.path.clone(), content: Content::Spilled(spilled) })
    }

    pub(super) fn bytes(&self) -> Result<Arc<[u8]>> {
        match &self.content {
            Content::AtPath => read_bounded(&self.path, MAX_FILE_BYTES).map(Arc::from),
            Content::InMemory(bytes) => Ok(bytes.clone()),
            Content::Spilled(spilled) => spilled.read().map(Arc::from).map_err(|cause| Error::io(&self.path, cause)),
        }
    }

    /// Its `bytes` as upright RGB. One of more than `most_pixels` is refused by its header.
    #[cfg(feature = "image")]
    pub(super) fn decoded(&self, bytes: &[u8], most_pixels: u64) -> Result<Pixels> {
        super::decode::decoded(bytes, most_pixels).map_err(|why| Error::file(&self.path, why))
    }

    #[cfg(not(feature = "image"))]
    pub(super) fn decoded(&self, _: &[u8], _: u64) -> Result<Pixels> {
        Err(Error::file(&self.path, "reading this needs the `image` feature of lora-core"))
    }
}

impl PartialEq for ImageFile {
    fn eq(&self, other: &Self) -> bool {
        match (self.path(), other.path()) {
            (None, None) => self.bytes().ok() == other.bytes().ok(),
            (own, other) => own == other,
        }
    }
}

impl std::fmt::Debug for ImageFile {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.path.fmt(formatter)
    }
}
