//! From files to records: named fields with JSON values, or images by class. It knows nothing of what they are for.

mod file;
mod folder;
#[cfg(feature = "image")]
mod image_folder;
mod locations;
pub(crate) mod meaning;
pub(crate) mod numbers;
mod record;
mod row;
mod splits;
pub(crate) mod values;
mod warnings;
mod write;

use std::path::Path;

pub use self::file::{AnyOf, Columns};
pub(crate) use self::file::{DataFile, EveryColumn, JsonRecords, Place};
pub(crate) use self::folder::files_below;
#[cfg(feature = "image")]
pub(crate) use self::image_folder::ImageFolder;
pub use self::locations::DataFiles;
pub(crate) use self::locations::{Entry, has_audio_ending, has_data_ending, holds_data_files};
pub use self::record::Record;
pub(crate) use self::record::{ImagesFrom, how_to_ignore};
pub(crate) use self::row::Row;
pub use self::values::Fields;
pub(crate) use self::warnings::Warnings;
pub(crate) use self::write::RecordsFormat;
pub use self::write::write_records;
use crate::error::Error;

/// Whether `path` is neither a file nor a folder, as with `<(command)`.
pub(crate) fn is_pipe(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| !it.is_file() && !it.is_dir())
}

/// The error for data that this build was compiled without.
#[cfg_attr(feature = "cli", expect(dead_code))]
pub(crate) fn needs_feature(path: &Path, feature: &str) -> Error {
    Error::file(path, format!("reading this needs the `{feature}` feature of lora-core"))
}
