//! Writes that leave either the old file or the whole new one, whenever the process dies.
//!
//! They do not keep two writers apart, or spare an input: a claim from `outputs` comes first.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use crate::error::{Error, Result};

/// Replaces `path` with what `fill` writes, creating its folder if need be.
pub(crate) fn write_with(path: &Path, fill: impl FnOnce(&mut BufWriter<File>) -> Result<()>) -> Result<()> {
    let failed = |cause| Error::io(path, cause);
    let name = path.file_name().ok_or_else(|| Error::file(path, "is not a file name"))?;
    let folder = make_folder_of(path)?;

    // A fixed name, so that the next write clears away what a killed one left.
    let partial = folder.join(format!(".{}.partial", name.to_string_lossy()));
    let written = File::create(&partial).map_err(failed).and_then(|file| {
        let mut writer = BufWriter::new(file);
        fill(&mut writer)?;
        writer.flush().and_then(|()| writer.get_ref().sync_all()).map_err(failed)?;
        drop(writer);
        rename(&partial, path)
    });
    if written.is_err() {
        let _ = fs::remove_file(&partial);
    }
    written
}

/// Moves a whole file to `path`, creating its folder if need be.
pub(crate) fn rename(from: &Path, path: &Path) -> Result<()> {
    let folder = make_folder_of(path)?;
    fs::rename(from, path).map_err(|cause| Error::io(path, cause))?;
    // Not every platform can open a folder; there the rename is as durable as it gets.
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
    Ok(())
}

fn make_folder_of(path: &Path) -> Result<&Path> {
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    fs::create_dir_all(folder).map(|()| folder).map_err(|cause| Error::io(folder, cause))
}

/// Replaces `path` with `bytes`.
pub(crate) fn write(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    write_with(path, |writer| writer.write_all(bytes.as_ref()).map_err(|cause| Error::io(path, cause)))
}
