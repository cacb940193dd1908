//! A sweep's files. Its trials are runs in a hidden folder, and the best of them moves up at the end.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::report;
use super::trial::Trial;
use crate::checkpoint::read_text;
use crate::error::{Error, Result};
use crate::outputs::run_files::{PENDING, REPORT, SETTINGS, STATE};
use crate::outputs::{FolderClaim, Handover};
use crate::setting::{OUT, OVERWRITE};
use crate::train::identity::RunIdentity;
use crate::train::page;
use crate::{adapter, atomic};

const HIDDEN: &str = ".sweep";
const LOG: &str = "trials.json";
const TABLE: &str = "sweep.csv";
const PLOT: &str = "sweep.svg";
const FORMAT: u64 = 1;

/// All that a sweep needs to go on.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Log {
    format: u64,
    pub(super) settings: RunIdentity,
    pub(super) trials: Vec<Trial>,
    /// Whether the best trial has moved up.
    pub(super) is_finished: bool,
}

impl Log {
    pub(super) fn new(trials: Vec<Trial>) -> Self {
        Self { format: FORMAT, settings: RunIdentity::default(), trials, is_finished: false }
    }

    /// That of the sweep in `out`, if there is one.
    pub(super) fn open(out: &Path) -> Result<Option<Self>> {
        let path = out.join(HIDDEN).join(LOG);
        let Some(text) = path.exists().then(|| read_text(&path)).transpose()? else { return Ok(None) };
        let log = serde_json::from_str(&text).ok().filter(|log: &Self| log.format == FORMAT && !log.trials.is_empty());
        let why = format!("is damaged, or from a later release; start again with {OVERWRITE}");
        log.map(Some).ok_or_else(|| Error::file(path, why))
    }
}

/// The settings that the trials of the sweep in `out` share.
pub(super) fn settings_file(out: &Path) -> PathBuf {
    out.join(HIDDEN).join(SETTINGS)
}

#[derive(Debug)]
pub(super) struct SweepFolder(FolderClaim);

impl SweepFolder {
    pub(super) fn new(claim: FolderClaim, may_replace: bool) -> Result<Self> {
        for name in [TABLE, PLOT] {
            claim.check(name)?;
            if claim.holds(name) && !may_replace {
                return Err(Error::file(
                    claim.path(),
                    format!("already holds {name}; pass {OVERWRITE}, or choose another {OUT}"),
                ));
            }
        }
        Ok(Self(claim))
    }

    pub(super) fn of_trial(&self, index: usize) -> PathBuf {
        self.0.path().join(HIDDEN).join(index.to_string())
    }

    /// Clears away any earlier sweep's trials. Its result stays until this one has its own.
    pub(super) fn begin(&self, settings: &str, log: &Log) -> Result<()> {
        let hidden = self.0.path().join(HIDDEN);
        self.0.remove(&format!("{HIDDEN}/{LOG}"))?;
        if hidden.exists() {
            fs::remove_dir_all(&hidden).map_err(|cause| Error::io(&hidden, cause))?;
        }
        atomic::write(&settings_file(self.0.path()), settings).and_then(|()| self.save(log))
    }

    pub(super) fn save(&self, log: &Log) -> Result<()> {
        atomic::write(&self.0.path().join(HIDDEN).join(LOG), serde_json::to_vec_pretty(log).map_err(Error::invalid)?)
    }

    /// Makes the folder that of the `best` trial's run, with the table and the plot.
    pub(super) fn finish(&mut self, log: &mut Log, best: usize) -> Result<()> {
        if !log.is_finished {
            let (staged, card) = (self.0.stage()?, self.0.path().join(adapter::CARD_FILE));
            copy_folder(&self.of_trial(best), &staged).map_err(|cause| Error::io(self.of_trial(best), cause))?;
            if card.exists() && !adapter::is_card(&card) {
                let _ = fs::remove_file(staged.join(adapter::CARD_FILE));
            }
            if page::may_replace(self.0.path()) {
                page::keep_from_uploads(self.0.path())?;
            } else {
                let _ = fs::remove_file(staged.join(REPORT));
            }
            atomic::write(&staged.join(TABLE), report::table(&log.trials, best))?;
            atomic::write(&staged.join(PLOT), report::plot(&log.trials, best))?;
            self.0.commit(Handover { marker: PENDING, keystones: &[adapter::CONFIG_FILE, STATE], stale: &[] })?;
            log.is_finished = true;
            self.save(log)?;
        }
        (0..log.trials.len()).for_each(|index| _ = fs::remove_dir_all(self.of_trial(index)));
        Ok(())
    }
}

fn copy_folder(from: &Path, to: &Path) -> std::io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in from.read_dir()? {
        let name = entry?.file_name();
        let (from, to) = (from.join(&name), to.join(&name));
        match () {
            () if name.to_string_lossy().starts_with('.') => {}
            () if from.is_dir() => copy_folder(&from, &to)?,
            () => fs::copy(&from, &to).and_then(|_| fs::File::options().write(true).open(&to)?.sync_all())?,
        }
    }
    Ok(())
}
