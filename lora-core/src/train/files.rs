//! What a run on a model's and a data set's files must spare, and what it writes beside its folder.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::trainer::Trainer;
use crate::adapter;
use crate::checkpoint::TOKENIZER_FILES;
use crate::error::{Error, Result};
use crate::open::ModelFiles;
use crate::outputs::{OTHER_OUTPUT, Outputs, is_same, run_files};
use crate::records::{DataFiles, Fields, RecordsFormat, Row};

impl Trainer {
    /// Whether there is a saved run, and this one goes on with it.
    pub(crate) fn resumes_saved_run(&self) -> bool {
        self.settings.resume && self.out.as_ref().is_some_and(|out| out.join(run_files::STATE).exists())
    }

    /// Where to read the `adapter` that the run starts from. If the run has replaced that, it is the copy that it kept.
    pub(crate) fn starting_adapter(&self, adapter: &Path) -> PathBuf {
        let Some(out) = self.out.as_ref().filter(|_| self.settings.resume && self.replaces(adapter)) else {
            return adapter.to_owned();
        };
        let mut copy = out.join(run_files::START);
        copy.extend(adapter.file_name().filter(|_| !adapter.is_dir()));
        if copy.exists() { copy } else { adapter.to_owned() }
    }

    /// Whether `adapter` is the one in the run's own folder.
    fn replaces(&self, adapter: &Path) -> bool {
        let is_in = |out: &PathBuf| {
            let is_file = |name: &&str| adapter.ends_with(name) && is_same(&adapter.with_file_name(""), out);
            is_same(adapter, out) || adapter::FILES.iter().any(is_file)
        };
        self.out.as_ref().is_some_and(is_in)
    }

    /// Keeps the run off the model's `files`, and off what else `outputs` protects. It may replace the adapter that it
    /// starts from, and then keeps a copy.
    pub(crate) fn sparing(mut self, files: &ModelFiles, mut outputs: Outputs) -> Self {
        self.extras.keeps_start = files.adapter.as_ref().is_some_and(|(adapter, _)| self.replaces(adapter));
        if self.extras.keeps_start {
            files.protect_base(&mut outputs)
        } else {
            files.protect(&mut outputs)
        }
        self.extras.outputs = outputs;
        self
    }

    /// Also writes the held-out `records` of `data` to `path`, once the run has begun. That keeps clear of what `outputs`
    /// protects.
    pub(crate) fn saving_split(
        mut self,
        path: &Path,
        (records, data): (&[Fields], &DataFiles),
        mut outputs: Outputs,
    ) -> Result<Self> {
        if let Some(out) = &self.out {
            let names = run_files::ALL.into_iter().chain(adapter::FILES).chain(TOKENIZER_FILES);
            outputs.protect(names.chain([adapter::CARD_FILE]).map(|name| out.join(name)), OTHER_OUTPUT);
        }
        outputs.check(path)?;
        if data.would_read(path) {
            return Err(Error::file(path, "is in the data's folder, and would be trained on; write somewhere else"));
        }
        let mut bytes = Vec::new();
        if RecordsFormat::of(path)?.write(&mut bytes, path, records.len(), |index| Row::new(&records[index]))? > 0 {
            let why = "some of these records have text that a spreadsheet would run as a formula";
            return Err(Error::file(
                path,
                format!("{why}, so a table cannot hold them as they are; name a .jsonl file"),
            ));
        }
        if self.settings.resume && path.exists() {
            return match std::fs::read(path).is_ok_and(|present| present == bytes) {
                true => Ok(self),
                false => Err(Error::file(path, "already exists, and is not this run's split; name another file")),
            };
        }
        if self.cluster.rank() == 0 {
            self.extras.side_file = Some(Arc::new((outputs.file(path, self.settings.overwrite)?, bytes)));
        }
        Ok(self)
    }
}
