//! From files to records: named fields with JSON values, or images by class. It knows nothing of what they are for.

#[cfg(feature = "text")]
mod file;
mod folder;
#[cfg(feature = "image")]
mod image_folder;
mod locations;
#[cfg(feature = "text")]
pub(crate) mod meaning;
#[cfg(feature = "text")]
pub(crate) mod numbers;
#[cfg(feature = "text")]
mod record;
#[cfg(feature = "text")]
mod row;
mod splits;
#[cfg(feature = "text")]
pub(crate) mod values;
mod warnings;
#[cfg(feature = "text")]
mod write;

use std::path::Path;

#[cfg(feature = "text")]
pub(crate) use self::file::{AnyOf, Columns, DataFile, EveryColumn, JsonRecords, Place};
pub(crate) use self::folder::files_below;
#[cfg(feature = "image")]
pub(crate) use self::image_folder::ImageFolder;
pub use self::locations::DataFiles;
pub(crate) use self::locations::{Entry, has_audio_ending, has_data_ending, holds_data_files};
#[cfg(feature = "text")]
pub(crate) use self::record::{Record, how_to_ignore};
#[cfg(feature = "text")]
pub(crate) use self::row::Row;
#[cfg(feature = "text")]
pub(crate) use self::values::Fields;
pub(crate) use self::warnings::Warnings;
#[cfg(feature = "text")]
pub(crate) use self::write::RecordsFormat;
#[cfg(feature = "text")]
pub use self::write::write_records;
use crate::error::Error;

/// Whether `path` is neither a file nor a folder, as with `<(command)`.
pub(crate) fn is_pipe(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| !it.is_file() && !it.is_dir())
}

/// The error for data that this build was compiled without.
pub(crate) fn needs_feature(path: &Path, feature: &str) -> Error {
    Error::file(path, format!("reading this needs the `{feature}` feature of lora-core"))
}
