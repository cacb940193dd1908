//! Where a model's or an adapter's files come from, and how the small ones are read.

use std::fmt;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::hub_id::HubId;
use super::names::{TEMPLATE_FILE, TOOL_TEMPLATE, stays_inside};
use crate::error::{Error, Result};
use crate::untrusted::read_bounded;

/// The largest file that is read whole. The biggest real tokenizers take about 35 MB.
const MAX_FILE_BYTES: u64 = 256 << 20;

/// A folder, a file with its neighbours, or a repository on the hub.
#[derive(Debug, Clone)]
pub(crate) enum Source {
    Folder(PathBuf),
    File(PathBuf),
    #[cfg(feature = "hub")]
    Hub(super::hub::Repository),
}

impl Source {
    /// A path that exists wins over a hub id of the same spelling.
    pub(crate) fn open(location: impl AsRef<Path>) -> Result<Self> {
        let path = location.as_ref();
        match (fs::metadata(path), path.to_str().and_then(HubId::parse)) {
            (Ok(found), _) if found.is_dir() => Ok(Self::Folder(path.to_owned())),
            (Ok(_), _) => Ok(Self::File(path.to_owned())),
            (Err(cause), _) if cause.kind() != std::io::ErrorKind::NotFound => Err(Error::io(path, cause)),
            (Err(_), None) => Err(Error::file(path, "no such file or folder, and not a hub id such as owner/name")),
            #[cfg(feature = "hub")]
            (Err(_), Some(id)) => Ok(Self::Hub(super::hub::Repository::model(id)?)),
            #[cfg(not(feature = "hub"))]
            (Err(_), Some(_)) => Err(Error::file(
                path,
                "no such file or folder; to download from the hub, turn on the `hub` feature of lora-core",
            )),
        }
    }

    /// The file that was named, if the source was opened on one.
    pub(crate) fn named_file(&self) -> Option<&Path> {
        match self {
            Self::File(path) => Some(path),
            _ => None,
        }
    }

    /// The local path of the file `name`, downloaded if need be, or `None` if the source has no such file.
    pub(crate) fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        if !stays_inside(name) {
            return Err(Error::file(self.to_string(), format!("the file name {name:?} leaves this folder")));
        }
        // transformers saves a second template only beside a first, which spares a request.
        if name == TOOL_TEMPLATE && self.file(TEMPLATE_FILE)?.is_none() {
            return Ok(None);
        }
        let path = match self {
            Self::Folder(folder) => folder.join(name),
            Self::File(file) => file.with_file_name(name),
            #[cfg(feature = "hub")]
            Self::Hub(repository) => return repository.file(name),
        };
        Ok(path.exists().then_some(path))
    }

    /// A name that opens this source again from any working directory.
    pub(crate) fn portable_name(&self) -> String {
        match self {
            Self::Folder(path) | Self::File(path) => {
                let absolute = std::path::absolute(path).unwrap_or_else(|_| path.clone());
                absolute.components().collect::<PathBuf>().display().to_string()
            }
            #[cfg(feature = "hub")]
            Self::Hub(repository) => repository.id().to_string(),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) | Self::File(path) => path.display().fmt(formatter),
            #[cfg(feature = "hub")]
            Self::Hub(repository) => repository.id().fmt(formatter),
        }
    }
}

/// Opens a regular file, since a pipe or a device could block for ever, and gives its length.
pub(super) fn open_regular(path: &Path) -> Result<(File, u64)> {
    let failed = |cause| Error::io(path, cause);
    let found = fs::metadata(path).map_err(failed)?;
    if !found.is_file() {
        return Err(Error::file(path, "is not a regular file"));
    }
    Ok((File::open(path).map_err(failed)?, found.len()))
}

/// Reads a whole file of bounded size.
pub(crate) fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    match open_regular(path)? {
        (_, ..=MAX_FILE_BYTES) => read_bounded(path, MAX_FILE_BYTES),
        (_, length) => Err(Error::file(path, format!("has {length} bytes; the limit is {} MiB", MAX_FILE_BYTES >> 20))),
    }
}

/// Reads a UTF-8 file of bounded size, without its byte-order mark.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let mut bytes = read_bytes(path)?;
    if bytes.starts_with("\u{feff}".as_bytes()) {
        bytes.drain(..3);
    }
    String::from_utf8(bytes).map_err(|cause| Error::file(path, format!("is not UTF-8 text: {cause}")))
}

/// Reads a JSON file. The parser bounds its nesting at 128 levels.
pub(crate) fn read_json(path: &Path) -> Result<serde_json::Value> {
    serde_json::from_str(&read_text(path)?)
        .map_err(|cause| Error::at_line(path, cause.line().max(1), format!("is not valid JSON: {cause}")))
}
