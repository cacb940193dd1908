//! The one owner of what a job writes.
//!
//! A job tells [`Outputs`] what it reads, and then claims each file or folder that it will write. A claim is refused if
//! it would replace an input, or if another process holds it. What is written through a claim is staged beside the old
//! result, which stays whole until the new one is committed. A claim that is dropped leaves nothing behind.

mod file;
mod folder;
mod journal;
mod lock;
mod place;
pub(crate) mod run_files;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use self::file::FileClaim;
pub(crate) use self::folder::{FolderClaim, Handover};
pub(crate) use self::journal::Journal;
use self::place::resolved;
pub(crate) use self::place::{FileId, is_below, is_in_hub_cache, is_same};
use crate::error::{Error, Result};

/// What a path is to a job, in words that follow "is".
type Role = &'static str;

pub(crate) const OTHER_OUTPUT: Role = "another output of this command";

/// The paths that a job's outputs must keep clear of. Cloning it is cheap.
#[derive(Debug, Clone, Default)]
pub(crate) struct Outputs {
    existing: Arc<HashMap<FileId, Role>>,
    /// Places with nothing there yet, where a file would be read or written.
    reserved: Arc<Vec<(PathBuf, Role)>>,
}

impl Outputs {
    /// Keeps outputs off `paths`, by any spelling or link. A folder stands for itself, and not for what is in it.
    pub(crate) fn protect(&mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>, role: Role) {
        for path in paths {
            match FileId::of(path.as_ref()) {
                Some(id) => _ = Arc::make_mut(&mut self.existing).entry(id).or_insert(role),
                None => Arc::make_mut(&mut self.reserved).push((resolved(path.as_ref()), role)),
            }
        }
    }

    /// Claims a file. One that exists is refused, unless it `may_replace` that.
    pub(crate) fn file(&mut self, path: &Path, may_replace: bool) -> Result<FileClaim> {
        let claim = FileClaim::new(self, path, may_replace)?;
        self.protect([path], OTHER_OUTPUT);
        Ok(claim)
    }

    /// Claims a folder, which may hold other files too.
    pub(crate) fn folder(&self, path: &Path) -> Result<FolderClaim> {
        FolderClaim::new(self, path)
    }

    /// Refuses a path that is protected.
    pub(crate) fn check(&self, path: &Path) -> Result<()> {
        let place = resolved(path);
        let existing = FileId::of(&place).and_then(|id| self.existing.get(&id));
        let why = match (existing, self.reserved.iter().find(|(reserved, _)| *reserved == place)) {
            (Some(role), _) => format!("is {role}, which would be lost"),
            (_, Some((_, role))) => format!("would be taken for {role}"),
            _ if is_in_hub_cache(path) => "is in the hub's cache, whose files would be lost".to_owned(),
            _ => return Ok(()),
        };
        Err(Error::file(path, format!("{why}; write somewhere else")))
    }

    /// The same for a path that is to be a plain file.
    fn check_file(&self, path: &Path) -> Result<()> {
        self.check(path)?;
        let place = resolved(path);
        let holds_reserved = self.reserved.iter().any(|(it, role)| *role == OTHER_OUTPUT && it.starts_with(&place));
        match () {
            () if place.is_dir() || holds_reserved => Err(Error::file(path, "is a folder, where a file is to go")),
            () if place.exists() && !place.is_file() => Err(Error::file(path, "is not a plain file; name one")),
            () => Ok(()),
        }
    }
}
