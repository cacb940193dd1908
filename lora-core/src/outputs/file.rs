//! The right to write one file.

use std::fs;
use std::path::{Path, PathBuf};

use super::Outputs;
use super::journal::{self, Journal};
use super::lock::Lock;
use super::place::direct;
use crate::atomic;
use crate::error::{Error, Result};
use crate::setting::OVERWRITE;

const LOCK: &str = "lock";
const STAGED: &str = "staged";

/// Its working files are hidden ones beside the file: `.NAME.lock`, `.NAME.staged` and the journals.
#[derive(Debug)]
pub(crate) struct FileClaim {
    path: PathBuf,
    may_replace: bool,
    _lock: Lock,
}

impl FileClaim {
    pub(super) fn new(outputs: &Outputs, named: &Path, may_replace: bool) -> Result<Self> {
        outputs.check_file(named)?;
        if named.file_name().is_none() || named.to_string_lossy().ends_with(std::path::is_separator) {
            return Err(Error::file(named, "is not the name of a file"));
        }
        let path = direct(named);
        [LOCK, STAGED].iter().try_for_each(|ending| outputs.check(&beside(&path, ending)))?;
        let lock = Lock::take(named, folder_of(&path), Some(beside(&path, LOCK)))?;
        let claim = Self { path, may_replace, _lock: lock };
        claim.check_is_free().map(|()| claim)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Where the new file stands until it is committed.
    pub(crate) fn staged(&self) -> PathBuf {
        beside(&self.path, STAGED)
    }

    /// Has `write` make the new file at the path that it is given.
    pub(crate) fn stage<T>(&self, write: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        write(&self.staged()).map_err(|error| match error {
            Error::Io { path, cause } if path == self.staged() => Error::io(&self.path, cause),
            other => other,
        })
    }

    /// Puts the staged file in the old one's place, and drops the journals of the work on it.
    pub(crate) fn commit(&self) -> Result<()> {
        self.check_is_free()?;
        atomic::rename(&self.staged(), &self.path)?;
        let start = beside(&self.path, "").file_name().unwrap_or_default().to_string_lossy().into_owned();
        for entry in folder_of(&self.path).read_dir().into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().strip_prefix(&start).is_some_and(journal::is_name) {
                let _ = fs::remove_file(entry.path());
            }
        }
        Ok(())
    }

    pub(crate) fn write(&self, bytes: impl AsRef<[u8]>) -> Result<()> {
        self.stage(|path| atomic::write(path, bytes)).and_then(|()| self.commit())
    }

    /// The results that earlier runs of the same `work` on `count` records left. Those of other work are left alone.
    pub(crate) fn journal(&self, work: u64, count: usize) -> Result<Journal> {
        Journal::open(beside(&self.path, &journal::name(work)), count)
    }

    fn check_is_free(&self) -> Result<()> {
        if !self.may_replace && self.path.symlink_metadata().is_ok() {
            return Err(Error::file(
                &self.path,
                format!("already exists; pass {OVERWRITE} to replace it, or name another file"),
            ));
        }
        Ok(())
    }
}

impl Drop for FileClaim {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.staged());
    }
}

fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn beside(file: &Path, ending: &str) -> PathBuf {
    file.with_file_name(format!(".{}.{ending}", file.file_name().unwrap_or_default().to_string_lossy()))
}
