//! Keeps a second writer out. The system lets go of a lock when its process dies.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use super::place::FileId;
use crate::error::{Error, Result};
use crate::setting::OUT;

/// Where the file system has no locks, writers go unguarded rather than not at all.
#[derive(Debug)]
pub(super) struct Lock {
    handle: Option<File>,
    /// A file that exists only to be locked.
    file: Option<PathBuf>,
    /// The folders that were made for the output, from the innermost.
    made: Vec<PathBuf>,
}

impl Lock {
    /// Makes `folder`, and locks `file` in it or else the folder itself. Errors name the `output`.
    pub(super) fn take(output: &Path, folder: &Path, file: Option<PathBuf>) -> Result<Self> {
        let missing = folder.ancestors().take_while(|it| !it.as_os_str().is_empty() && !it.exists());
        let made = Vec::from_iter(missing.map(Path::to_owned));
        if let Some(nearest) = folder.ancestors().nth(made.len()).filter(|it| it.exists() && !it.is_dir()) {
            return Err(Error::file(
                nearest,
                format!("is a file, so nothing can be saved in it; name a folder for {OUT}"),
            ));
        }
        let unwritable = |cause| Error::file(output, format!("cannot be written ({cause}); choose another {OUT}"));
        let mut lock = Self { handle: None, file: None, made };
        loop {
            fs::create_dir_all(folder).map_err(unwritable)?;
            let open = |file| File::options().create(true).append(true).open(file).map_err(unwritable);
            let Some(handle) = file.as_ref().map(open).transpose()?.or_else(|| File::open(folder).ok()) else {
                return Ok(lock);
            };
            if let Err(TryLockError::WouldBlock) = handle.try_lock() {
                lock.made.clear();
                return Err(Error::file(
                    output,
                    format!("another run is writing here; stop it, or choose another {OUT}"),
                ));
            }
            // The last holder may have removed it between the opening and the locking.
            if FileId::is_at(&handle, file.as_deref().unwrap_or(folder)) {
                (lock.handle, lock.file) = (Some(handle), file);
                return Ok(lock);
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.file.as_ref().map(fs::remove_file);
        // This fails for a folder that has received a result.
        let _ = self.made.iter().try_for_each(fs::remove_dir);
        // Closing is not enough: a child process that is just being started shares the handle for a moment.
        let _ = self.handle.as_ref().map(File::unlock);
    }
}
