//! The files below a folder, in an order that is the same on every machine.

use std::fs;
use std::path::{Path, PathBuf};

use crate::checkpoint::{ADAPTER_CONFIG, ADAPTER_FILES, CARD_FILE, TOKENIZER_FILES};
use crate::error::{Error, Result};
use crate::outputs::run_files;

/// What archivers and file servers leave beside a user's folders.
const LITTER: [&str; 4] = ["__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"];
/// It also ends a loop of links.
const MAX_DEPTH: usize = 16;

pub(crate) fn files_below(folder: &Path) -> Result<Vec<PathBuf>> {
    fn collect(folder: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<()> {
        if depth > MAX_DEPTH {
            return Err(Error::file(folder, format!("nests deeper than the limit of {MAX_DEPTH} folders")));
        }
        for entry in visible_entries(folder)? {
            if entry.is_dir() { collect(&entry, depth + 1, files)? } else { files.push(entry) }
        }
        Ok(())
    }
    let mut files = Vec::new();
    collect(folder, 0, &mut files).map(|()| files)
}

/// Without hidden files, and without those of a run or an adapter that was saved here.
pub(super) fn visible_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut entries: Vec<PathBuf> = entries.map_err(|cause| Error::io(folder, cause))?;
    entries.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        !name.starts_with('.') && !LITTER.contains(&&*name) && !is_of_run(path)
    });
    entries.sort();
    Ok(entries)
}

/// Whether `path` is a file of a run or an adapter that was saved in its folder.
pub(super) fn is_of_run(path: &Path) -> bool {
    let names = run_files::ALL.iter().chain(&ADAPTER_FILES).chain(&TOKENIZER_FILES).chain([&CARD_FILE]);
    let marks = [run_files::STATE, run_files::PENDING, ADAPTER_CONFIG];
    names.filter_map(|name| name.split('/').next()).any(|name| path.file_name().is_some_and(|own| own == name))
        && marks.iter().any(|mark| path.with_file_name(mark).exists())
}
