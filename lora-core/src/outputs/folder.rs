//! The right to write files in one folder.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::Outputs;
use super::lock::Lock;
use super::place::direct;
use crate::atomic;
use crate::error::{Error, Result};

const STAGED: &str = ".staged";

#[derive(Debug)]
pub(crate) struct FolderClaim {
    path: PathBuf,
    outputs: Outputs,
    has_staged: bool,
    lock: Option<Lock>,
}

/// How a folder's files give way to staged ones. They cannot all do so at once, so the order keeps a mix from loading.
pub(crate) struct Handover<'a> {
    /// An empty file that stands meanwhile, and tells a rerun that the folder is its own.
    pub(crate) marker: &'a str,
    /// Files without which the rest is not used. They are the first to go, and arrive last, in this order.
    pub(crate) keystones: &'a [&'a str],
    /// Files of an old result that must go even if the new one has no such file.
    pub(crate) stale: &'a [&'a str],
}

impl FolderClaim {
    pub(super) fn new(outputs: &Outputs, named: &Path) -> Result<Self> {
        outputs.check(named)?;
        let path = direct(named);
        let lock = Some(Lock::take(named, &path, None)?);
        Ok(Self { path, outputs: outputs.clone(), has_staged: false, lock })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn holds(&self, name: &str) -> bool {
        self.path.join(name).symlink_metadata().is_ok()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.path.read_dir().into_iter().flatten().flatten().all(|entry| entry.file_name() == STAGED)
    }

    /// Refuses a file of this folder that is protected, or that no file can replace.
    pub(crate) fn check(&self, name: impl AsRef<Path>) -> Result<()> {
        self.outputs.check_file(&self.path.join(name))
    }

    /// Makes the folder again, if it has been removed.
    pub(crate) fn renew(&mut self) -> Result<()> {
        if !self.path.is_dir() {
            self.lock = None;
            self.lock = Some(Lock::take(&self.path, &self.path, None)?);
        }
        Ok(())
    }

    pub(crate) fn remove(&self, name: &str) -> Result<()> {
        let path = self.path.join(name);
        match fs::remove_file(&path) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => Err(Error::io(path, cause)),
            _ => Ok(()),
        }
    }

    pub(crate) fn mark(&self, name: &str) -> Result<()> {
        let path = self.path.join(name);
        fs::File::create(&path).and_then(|file| file.sync_all()).map_err(|cause| Error::io(path, cause))
    }

    /// An empty folder in which a new result is put together.
    pub(crate) fn stage(&mut self) -> Result<PathBuf> {
        self.renew()?;
        let staged = self.path.join(STAGED);
        self.has_staged = true;
        let _ = fs::remove_dir_all(&staged);
        fs::create_dir(&staged).map_err(|cause| Error::io(&self.path, cause)).map(|()| staged)
    }

    /// Moves all that is staged into the folder.
    pub(crate) fn commit(&self, Handover { marker, keystones, stale }: Handover<'_>) -> Result<()> {
        let (staged, mut names) = (self.path.join(STAGED), Vec::new());
        list(&staged, Path::new(""), &mut names).map_err(|cause| Error::io(&staged, cause))?;
        names.iter().map(PathBuf::as_path).chain(stale.iter().map(Path::new)).try_for_each(|name| self.check(name))?;
        names.sort_by_key(|name| keystones.iter().position(|keystone| name == Path::new(keystone)));
        let (nested, names): (Vec<_>, Vec<_>) = names.iter().partition(|name| name.components().count() > 1);
        let arrive = |name: &&PathBuf| atomic::rename(&staged.join(name), &self.path.join(name));

        self.mark(marker)?;
        // A subfolder may hold the copy of what is about to go.
        nested.iter().try_for_each(arrive)?;
        let is_new = |old: &str| nested.iter().chain(&names).any(|name| *name == Path::new(old));
        let mut gone = keystones.iter().rev().chain(stale.iter().filter(|old| !is_new(old)));
        gone.try_for_each(|name| self.remove(name))?;
        names.iter().try_for_each(arrive)?;
        let _ = fs::remove_dir_all(&staged);
        self.remove(marker)
    }
}

impl Drop for FolderClaim {
    fn drop(&mut self) {
        if self.has_staged {
            let _ = fs::remove_dir_all(self.path.join(STAGED));
        }
    }
}

fn list(root: &Path, below: &Path, names: &mut Vec<PathBuf>) -> std::io::Result<()> {
    for entry in root.join(below).read_dir()? {
        let name = below.join(entry?.file_name());
        if root.join(&name).is_dir() { list(root, &name, names)? } else { names.push(name) }
    }
    Ok(())
}
