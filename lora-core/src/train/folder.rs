//! The folder that a run writes to.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::identity::RunIdentity;
use super::metrics::{MetricsFile, StepRecord};
use super::parameter::Parameter;
use super::plot;
use super::state::{self, Progress, SavedState};
#[cfg(feature = "tensorboard")]
use super::tensorboard::EventFile;
use crate::checkpoint::TOKENIZER_FILES;
use crate::error::{Error, Result};
use crate::outputs::run_files::{EVENTS, METRICS, PENDING, PLOT, START, STATE, TRAINED};
use crate::outputs::{FileClaim, FolderClaim, Handover, Outputs};
use crate::setting::{ADAPTER, OUT, OVERWRITE, RESUME};
use crate::terminal::size;
use crate::{adapter, atomic};

/// A file's name and its content.
pub(super) type NamedFile = (&'static str, Vec<u8>);

/// What to do when the folder holds an earlier run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum IfUsed {
    Refuse,
    Resume,
    Overwrite,
}

/// What a run writes beside the trainer's own files, and what it must spare.
#[derive(Debug, Clone, Default)]
pub(super) struct Extras {
    pub(super) outputs: Outputs,
    /// They belong with the adapter.
    pub(super) companions: Vec<NamedFile>,
    /// They describe the run, and are written as soon as the folder is its own.
    pub(super) first_files: Vec<NamedFile>,
    /// A file elsewhere, which is written at the same time.
    pub(super) side_file: Option<Arc<(FileClaim, Vec<u8>)>>,
    /// Whether the run starts from the adapter that it replaces.
    pub(super) keeps_start: bool,
}

/// No file is written before the first sound gradient. An earlier run stays whole until this one's first save.
#[derive(Debug)]
pub(super) struct Folder {
    #[cfg(feature = "tensorboard")]
    events: Option<EventFile>,
    metrics: Option<MetricsFile>,
    /// The steps so far, as long as the folder is an earlier run's.
    unwritten: Option<Vec<StepRecord>>,
    if_used: IfUsed,
    extras: Extras,
    claim: FolderClaim,
}

impl Folder {
    pub(super) fn claim(path: &Path, if_used: IfUsed, extras: Extras) -> Result<Self> {
        let mut folder = Self {
            #[cfg(feature = "tensorboard")]
            events: None,
            metrics: None,
            unwritten: None,
            if_used,
            claim: extras.outputs.folder(path)?,
            extras,
        };
        let names = folder.names();
        names.iter().try_for_each(|name| folder.claim.check(name))?;
        let present = Vec::from_iter(names.into_iter().filter(|name| folder.claim.holds(name)));
        folder.check_may_replace(&present)?;
        let is_replacing = (if_used == IfUsed::Overwrite && !present.is_empty())
            || (folder.extras.keeps_start && !folder.claim.holds(STATE));
        folder.unwritten = is_replacing.then(Vec::new);
        Ok(folder)
    }

    pub(super) fn path(&self) -> &Path {
        self.claim.path()
    }

    /// Whether the folder still holds the run that this one is to replace.
    pub(super) fn is_replacing(&self) -> bool {
        self.unwritten.is_some()
    }

    pub(super) fn saved_state(&self) -> Result<Option<SavedState>> {
        let path = self.path().join(STATE);
        (self.if_used == IfUsed::Resume && path.exists()).then(|| SavedState::open(&path)).transpose()
    }

    pub(super) fn log(&mut self, record: &StepRecord, progress: &Progress) -> Result<()> {
        if let Some(unwritten) = &mut self.unwritten {
            unwritten.push(record.clone());
            return Ok(());
        }
        self.begin(record.step - 1)?.append(record)?;
        self.log_event(record, progress)
    }

    pub(super) fn records(&self) -> &[StepRecord] {
        let written = self.metrics.as_ref().map(|metrics| &metrics.records);
        self.unwritten.as_ref().or(written).map_or(&[], |records| records)
    }

    /// Finds out now, and not after hours, whether the folder can be written and has room for files of `bytes`.
    pub(super) fn check_room(&self, bytes: u64) -> Result<()> {
        tempfile::tempfile_in(self.path())
            .map_err(|cause| Error::file(self.path(), format!("cannot be written ({cause}); choose another {OUT}")))?;
        // A file is written beside the one that it replaces.
        let present: u64 = [STATE, adapter::WEIGHTS_FILE]
            .iter()
            .filter_map(|name| self.path().join(name).metadata().ok())
            .map(|it| it.len())
            .sum();
        let needed = (2 * bytes).saturating_sub(present).max(bytes);
        match fs4::statvfs(self.path()) {
            // Some file systems report no sizes at all.
            Ok(disk) if disk.total_space() > 0 && disk.available_space() < needed => {
                let [free, needed] = [disk.available_space(), needed].map(|bytes| size(bytes as f64));
                let fix = format!("free some space, or choose another {OUT}");
                Err(Error::file(self.path(), format!("has room for {free}, but this run's files need {needed}; {fix}")))
            }
            _ => Ok(()),
        }
    }

    /// Gives the folder for the adapter of a save, which [`finish_save`](Self::finish_save) then completes.
    pub(super) fn start_save(&mut self, step: usize) -> Result<PathBuf> {
        let target = match self.is_replacing() {
            true => self.claim.stage()?,
            false => self.begin(step).map(drop).map(|()| self.path().to_owned())?,
        };
        self.add(&target, &self.extras.companions).map(|()| target)
    }

    /// Writes the plot and the state. The metrics reach the disk first, so a state never names a step that they lack.
    pub(super) fn finish_save(
        &mut self,
        target: &Path,
        (identity, progress): (&RunIdentity, &Progress),
        parameters: &[Parameter],
    ) -> Result<()> {
        self.metrics.iter().try_for_each(MetricsFile::sync)?;
        let kept = kept_step(progress, parameters);
        atomic::write(&target.join(PLOT), plot::svg(self.records(), progress.initial_eval_loss, kept))?;
        state::write(&target.join(STATE), identity, progress, parameters)?;
        if self.is_replacing() { self.take_over(target, progress) } else { self.claim.remove(PENDING) }
    }

    /// Ends a save that has an adapter but no state, so that resuming does not start afresh over that adapter.
    pub(super) fn finish_without_state(&self) -> Result<()> {
        self.claim.remove(PENDING)
    }

    /// Replaces the earlier run with the one that is `staged`.
    fn take_over(&mut self, staged: &Path, progress: &Progress) -> Result<()> {
        MetricsFile::create(&staged.join(METRICS), self.records().to_vec())?;
        self.add(staged, &self.extras.first_files)?;
        if !self.writes_card() {
            let _ = fs::remove_file(staged.join(adapter::CARD_FILE));
        }
        let start = self.start_files();
        for (name, copy) in start.iter().filter(|(name, _)| self.path().join(name).is_file()) {
            let bytes = fs::read(self.path().join(name)).map_err(|cause| Error::io(self.path().join(name), cause))?;
            atomic::write(&staged.join(copy), bytes)?;
        }
        let stale = Vec::from_iter(start.iter().map(|(_, copy)| &**copy).chain([EVENTS]));
        self.claim.commit(Handover { marker: PENDING, keystones: &[adapter::CONFIG_FILE, STATE], stale: &stale })?;
        self.unwritten = None;
        let last = self.begin(progress.step)?.records.last().cloned();
        last.map_or(Ok(()), |last| self.log_event(&last, progress))
    }

    /// Opens the metrics after the `done` steps. Later calls only make the folder again if it has been removed.
    fn begin(&mut self, done: usize) -> Result<&mut MetricsFile> {
        let path = self.path().join(METRICS);
        if self.metrics.is_none() || !path.exists() {
            self.claim.renew()?;
            if !self.claim.holds(STATE) {
                self.claim.mark(PENDING)?;
            }
            self.metrics = Some(match &self.metrics {
                Some(metrics) => MetricsFile::create(&path, metrics.records.clone())?,
                None => MetricsFile::open(&path, done)?,
            });
            self.add(self.path(), &self.extras.first_files)?;
            self.extras.side_file.take().map_or(Ok(()), |file| file.0.write(&file.1))?;
        }
        self.metrics.as_mut().ok_or_else(|| Error::file(path, "has not been opened"))
    }

    #[cfg_attr(not(feature = "tensorboard"), expect(unused_variables))]
    fn log_event(&mut self, last: &StepRecord, progress: &Progress) -> Result<()> {
        #[cfg(feature = "tensorboard")]
        match self.events.as_mut().filter(|_| self.claim.holds(EVENTS)) {
            Some(events) => events.append(last)?,
            None => self.events = Some(EventFile::create(self.path().join(EVENTS), progress, self.records())?),
        }
        Ok(())
    }

    /// Those of `files` that are not here yet as they are.
    fn lacking<'a>(&'a self, files: &'a [NamedFile]) -> impl Iterator<Item = &'a NamedFile> {
        files.iter().filter(|(name, bytes)| fs::read(self.path().join(name)).ok().as_ref() != Some(bytes))
    }

    fn add(&self, target: &Path, files: &[NamedFile]) -> Result<()> {
        self.lacking(files).try_for_each(|(name, bytes)| atomic::write(&target.join(name), bytes))
    }

    fn writes_card(&self) -> bool {
        !self.claim.holds(adapter::CARD_FILE) || adapter::is_card(&self.path().join(adapter::CARD_FILE))
    }

    /// Each file that the starting adapter may have, and the name of its copy.
    fn start_files(&self) -> Vec<(&'static str, String)> {
        let names =
            adapter::FILES.into_iter().chain(TOKENIZER_FILES).chain([TRAINED]).filter(|_| self.extras.keeps_start);
        names.map(|name| (name, format!("{START}/{name}"))).collect()
    }

    /// Every file that the run may replace.
    fn names(&self) -> Vec<String> {
        let own = adapter::FILES.into_iter().chain([STATE, PENDING, METRICS, PLOT, EVENTS]);
        let further = self.lacking(&self.extras.first_files).chain(self.lacking(&self.extras.companions));
        let names = own.chain(further.map(|(name, _)| *name)).chain(self.writes_card().then_some(adapter::CARD_FILE));
        names.map(str::to_owned).chain(self.start_files().into_iter().map(|(_, copy)| copy)).collect()
    }

    fn check_may_replace(&self, present: &[String]) -> Result<()> {
        let is_a_run = self.claim.holds(STATE) || self.claim.holds(PENDING);
        let result = present.iter().find(|name| *name == STATE || adapter::FILES.contains(&name.as_str()));
        let why = match (result, present.first()) {
            _ if self.if_used == IfUsed::Overwrite => return Ok(()),
            (Some(name), _) if !is_a_run => {
                let fix =
                    format!("train it further with {ADAPTER} and another {OUT}, or pass {OVERWRITE} to start again");
                format!("{name}, but no {STATE} for {RESUME}; {fix}")
            }
            (Some(name), _) if self.if_used == IfUsed::Refuse => {
                format!("{name}; pass {RESUME} to go on, {OVERWRITE} to start again, or another {OUT}")
            }
            (None, Some(name)) if !is_a_run => {
                format!("{name}, which the run would replace; pass {OVERWRITE}, or choose another {OUT}")
            }
            _ => return Ok(()),
        };
        Err(Error::file(self.path(), format!("already holds {why}")))
    }
}

/// The step and the held-out loss of the saved adapter, if the run keeps its best.
pub(super) fn kept_step(progress: &Progress, parameters: &[Parameter]) -> Option<(usize, f64)> {
    progress.best.filter(|_| parameters.iter().any(|parameter| !parameter.best.is_empty()))
}

#[cfg(test)]
#[test]
fn a_run_that_the_disk_has_no_room_for_is_refused() {
    let disk = tempfile::tempdir().unwrap();
    let folder = Folder::claim(&disk.path().join("out"), IfUsed::Refuse, Extras::default()).unwrap();
    folder.check_room(1).unwrap();
    let refusal = folder.check_room(1 << 60).unwrap_err().to_string();
    drop(folder);
    assert!(refusal.contains("has room for") && !disk.path().join("out").exists(), "{refusal}");
}
