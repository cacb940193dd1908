//! Writes the attributes into a model's source, as `lora annotate` does.
//!
//! ```no_run
//! let annotation = lora_core::annotate::Annotation::of(["src"])?;
//! annotation.write()?;
//! annotation.notes().iter().for_each(|note| println!("{note}"));
//! # Ok::<(), lora_core::Error>(())
//! ```

mod bare;
mod calls;
mod fields;
mod files;
mod hazards;
mod index;
mod insert;
mod leaves;
mod plan;
mod uses;

use std::fmt;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::outputs::Outputs;
use crate::{atomic, ops};

/// The insertions that convert some Rust files, and what is left for a person. Making one changes no file.
#[derive(Debug)]
pub struct Annotation {
    changes: Vec<Change>,
    files_read: usize,
    notes: Vec<Note>,
}

#[derive(Debug)]
struct Change {
    path: PathBuf,
    before: String,
    after: String,
}

/// Something that only a person can change, with the edit to make.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Note {
    path: PathBuf,
    line: usize,
    message: String,
}

impl Annotation {
    /// Works out the attributes for these files, and for every `.rs` file in these folders.
    ///
    /// Types are followed across all of them, so give a model's wrappers and configs along with it. Hidden folders and
    /// cargo's `target` are passed over. Fails if a file does not parse.
    pub fn of(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let paths = files::find(paths)?;
        // The parser recurses, and so does dropping what it built.
        ops::with_deep_stack(|| {
            let files: Vec<_> = paths.into_iter().map(files::SourceFile::read).collect::<Result<_>>()?;
            let (texts, mut notes) = plan::convert(&files);
            let changed = files.iter().zip(texts).filter(|(file, after)| file.text != *after);
            let changes: Vec<_> = changed
                .map(|(file, after)| Change { path: file.path.clone(), before: file.text.clone(), after })
                .collect();
            notes.sort();
            notes.dedup();
            Ok(Self { changes, files_read: files.len(), notes })
        })
    }

    /// How many files were read.
    pub(crate) fn files_read(&self) -> usize {
        self.files_read
    }

    /// The files that get an insertion.
    pub(crate) fn changed_files(&self) -> impl ExactSizeIterator<Item = &Path> {
        self.changes.iter().map(|change| change.path.as_path())
    }

    /// What needs a person, by file and line.
    pub fn notes(&self) -> &[Note] {
        &self.notes
    }

    /// The insertions as a unified diff.
    pub fn diff(&self) -> String {
        let diff = |Change { path, before, after }: &Change| {
            let name = path.display().to_string();
            similar::TextDiff::from_lines(before, after).unified_diff().header(&name, &name).to_string()
        };
        self.changes.iter().map(diff).collect()
    }

    /// Makes the insertions. None is made if one of the files is read-only, or has changed since it was read.
    pub fn write(&self) -> Result<()> {
        let mut targets = Vec::new();
        for Change { path, before, .. } in &self.changes {
            let failed = |cause| Error::io(path, cause);
            let permissions = std::fs::metadata(path).map_err(failed)?.permissions();
            if permissions.readonly() {
                return Err(Error::file(
                    path,
                    "is read-only, so nothing was written; make it writable, or leave it out",
                ));
            }
            if std::fs::read(path).map_err(failed)? != before.as_bytes() {
                return Err(Error::file(path, "has changed since it was read, so nothing was written; run this again"));
            }
            // A link stays a link.
            targets.push((path.canonicalize().map_err(failed)?, permissions));
        }
        for (change, (path, permissions)) in self.changes.iter().zip(targets) {
            // These inputs are the outputs, which gain attributes and lose nothing.
            let claim = Outputs::default().file(&path, true)?;
            claim.stage(|staged| {
                atomic::write(staged, &change.after)?;
                std::fs::set_permissions(staged, permissions).map_err(|cause| Error::io(staged, cause))
            })?;
            claim.commit()?;
        }
        Ok(())
    }
}

impl Note {
    /// The file, as it was named.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The line in the annotated file, counted from 1.
    pub fn line(&self) -> usize {
        self.line
    }

    /// What is wrong there, and the edit.
    pub fn message(&self) -> &str {
        &self.message
    }
}

impl fmt::Display for Note {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}: {}", self.path.display(), self.line, self.message)
    }
}
