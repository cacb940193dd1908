//! How a run is set up.

mod amount;
mod rules;
mod settings;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use self::amount::Amount;
pub(crate) use self::settings::Settings;
use super::cluster::Cluster;
use super::folder::{Extras, Folder, IfUsed, NamedFile};
use super::identity::{MOST_EPOCHS, RunIdentity};
use super::report::Report;
use super::schedule::Schedule;
use super::state::SavedState;
use crate::error::{Error, Result};
use crate::setting::{EPOCHS, LR, STEPS, Setting, Table, WARMUP};

/// How often a small data set is repeated at the most, unless its task says otherwise.
pub(super) const USUAL_MOST_EPOCHS: usize = 5;

/// Trains a model's adapter with AdamW (betas 0.9 and 0.999, epsilon 1e-8), step for step as torch does.
///
/// A step is one update over `batch_size × grad_accum × ranks` examples. The [module's page](super) has an example.
#[derive(Debug, Clone)]
#[must_use = "a trainer does nothing until `train` is called"]
pub struct Trainer {
    pub(super) settings: Settings,
    pub(crate) out: Option<PathBuf>,
    /// How often a small data set is repeated, where no length is given.
    pub(crate) most_epochs: usize,
    /// Each batch goes through the model in parts of this size, to save memory.
    pub(crate) micro_batch: Option<usize>,
    /// Whether a run that is scored only at its end is also scored a little before, to see where it is heading.
    pub(crate) watches_trend: bool,
    /// Whether the adapter is known to be new.
    pub(crate) starts_from_base: bool,
    /// The step after which the run is scored and saved, and returns as if it were interrupted.
    pub(crate) pause_at: Option<usize>,
    /// Of another run that began with the same model, whose score before training holds for this one too.
    pub(crate) same_start: Option<Report>,
    pub(super) allow_missing_gradients: bool,
    pub(super) stop_flag: Option<Arc<AtomicBool>>,
    pub(super) cluster: Cluster,
    pub(super) extras: Extras,
    /// For the model card.
    pub(super) data_in_words: Vec<(&'static str, String)>,
    own_settings: RunIdentity,
    /// Those of them that a model card shows.
    public_settings: Vec<(String, String)>,
}

impl Default for Trainer {
    fn default() -> Self {
        Self::new()
    }
}

impl Trainer {
    /// A trainer with the defaults of `lora train`. It writes nothing unless it is given an [`out`](Self::out).
    pub fn new() -> Self {
        Self {
            settings: Settings::default(),
            out: None,
            most_epochs: USUAL_MOST_EPOCHS,
            micro_batch: None,
            watches_trend: false,
            starts_from_base: false,
            pause_at: None,
            same_start: None,
            allow_missing_gradients: false,
            stop_flag: None,
            cluster: Cluster::alone(),
            extras: Extras::default(),
            data_in_words: Vec::new(),
            own_settings: RunIdentity::default(),
            public_settings: Vec::new(),
        }
    }

    /// The folder for the adapter, `metrics.jsonl`, `loss.svg`, `report.html` and `resume.state`. One that holds any of these
    /// is refused, unless [`resume`](Self::resume) or [`overwrite`](Self::overwrite) is set.
    ///
    /// While such a run lasts, Ctrl-C, `SIGTERM` and `SIGHUP` make it save and return, unless it has a
    /// [`stop_flag`](Self::stop_flag). A program that handles those signals itself, at any time, should give it one.
    pub fn out(self, folder: impl AsRef<Path>) -> Self {
        Self { out: Some(folder.as_ref().to_owned()), ..self }
    }

    /// Records a setting of your own, such as the base model, that must be the same when the run is resumed.
    pub fn setting(mut self, name: &str, value: impl Display) -> Self {
        self.own_settings.set(name, value);
        self
    }

    /// Starts even if the first step gives some tensors no gradient, as in a mixture of experts.
    pub fn allow_missing_gradients(self, allow: bool) -> Self {
        Self { allow_missing_gradients: allow, ..self }
    }

    /// Saves and returns once `flag` is true. The process's signal handlers are then left alone.
    pub fn stop_flag(self, flag: Arc<AtomicBool>) -> Self {
        Self { stop_flag: Some(flag), ..self }
    }

    /// Shares the run with the other processes of `cluster`.
    pub fn cluster(self, cluster: &Cluster) -> Self {
        Self { cluster: cluster.clone(), ..self }
    }

    pub(crate) fn companions(mut self, companions: Vec<(&'static str, Vec<u8>)>) -> Self {
        self.extras.companions = companions;
        self
    }

    pub(crate) fn described(
        mut self,
        first_files: Vec<(&'static str, Vec<u8>)>,
        data_in_words: Vec<(&'static str, String)>,
    ) -> Self {
        self.extras.first_files = first_files;
        Self { data_in_words, ..self }
    }

    /// As [`setting`](Self::setting), for one that the model card shows.
    pub(crate) fn public_setting(mut self, setting: Setting, value: String) -> Self {
        self.public_settings.push((setting.name().to_owned(), value.clone()));
        self.setting(setting.name(), value)
    }

    /// Each setting that shapes the adapter and has a value, under its name.
    pub(super) fn settings_in_words(&self) -> Vec<(String, String)> {
        let shaping = self.settings.values().into_iter().filter(|(row, _)| row.is_compared() || row.name == "epochs");
        shaping.map(|(row, value)| (row.name.clone(), value)).chain(self.public_settings.clone()).collect()
    }

    /// Those of the run that is to be resumed, if there is one. Every rank gets what the first finds.
    pub(crate) fn saved_settings(&self) -> Result<Option<RunIdentity>> {
        // What is wrong with the folder or the state is reported when the run starts.
        let out = self.out.as_ref().filter(|_| self.settings.resume && self.cluster.rank() == 0);
        let state = out.and_then(|out| SavedState::open(&out.join(crate::outputs::run_files::STATE)).ok());
        self.cluster.broadcast_value(0, &state.map(|state| state.header.settings))
    }

    /// With the default length of the `saved` run, whatever a new one would take.
    pub(crate) fn with_length_of(self, saved: &RunIdentity) -> Self {
        Self { most_epochs: saved.get(MOST_EPOCHS).and_then(|it| it.parse().ok()).unwrap_or(USUAL_MOST_EPOCHS), ..self }
    }

    /// The settings that will change nothing, or leave nothing to learn.
    pub(crate) fn warnings(&self, total: usize) -> Vec<String> {
        let settings = &self.settings;
        let warnings = [
            (settings.epochs.is_some() && settings.steps.is_some(), format!("{EPOCHS} has no effect beside {STEPS}")),
            (settings.lr == 0.0, format!("{LR} is 0, so nothing will be learnt")),
            (
                total > 0 && settings.warmup.out_of(total) >= total,
                format!("{WARMUP} lasts all {total} steps, so the rate never reaches {LR}"),
            ),
        ];
        warnings.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text).collect()
    }

    /// Finds what is wrong with the settings and the folder. It needs no model, so it can come before a long load.
    pub(crate) fn check(&self, has_held_out: bool) -> Result<()> {
        self.check_settings(has_held_out)?;
        self.claim_folder(None).map(drop)
    }

    pub(crate) fn check_settings(&self, has_held_out: bool) -> Result<()> {
        for (row, value) in self.settings.values() {
            rules::check(row, &value, has_held_out, self.out.is_some())?;
        }
        if self.settings.resume && self.settings.overwrite {
            return Err(Error::invalid("resume and overwrite exclude each other; choose one"));
        }
        Ok(())
    }

    /// The folder, on the one rank that writes. It gets `companion` beside the others.
    pub(super) fn claim_folder(&self, companion: Option<NamedFile>) -> Result<Option<Folder>> {
        let if_used = match (self.settings.resume, self.settings.overwrite) {
            (true, _) => IfUsed::Resume,
            (_, true) => IfUsed::Overwrite,
            _ => IfUsed::Refuse,
        };
        let path = self.out.as_ref().filter(|_| self.cluster.rank() == 0);
        let mut extras = self.extras.clone();
        extras.companions.extend(companion);
        path.map(|path| Folder::claim(path, if_used, extras)).transpose()
    }

    /// Everything here that must be the same when the run is resumed.
    pub(crate) fn identity(&self, total_steps: usize) -> RunIdentity {
        let mut identity = self.own_settings.clone();
        for (row, value) in self.settings.values().into_iter().filter(|(row, _)| row.is_compared()) {
            identity.set(&row.name, value);
        }
        identity.set("warmup", self.settings.warmup.out_of(total_steps));
        identity.set_if(MOST_EPOCHS, Some(self.most_epochs).filter(|&most| most != USUAL_MOST_EPOCHS));
        identity.set("the number of ranks", self.cluster.size());
        // A constant rate does not depend on the run's length, so such a run can be extended.
        identity.set_if("steps", (self.settings.schedule != Schedule::Constant).then_some(total_steps));
        identity
    }

    /// Adds what may change when a run is resumed, but not from one rank to the next.
    pub(super) fn add_for_ranks(&self, identity: &mut RunIdentity, total_steps: usize) {
        identity.set("steps", total_steps);
        identity.set_if("save-every", self.settings.save_every);
        identity.set_if("out", self.out.as_ref().map(|_| "set"));
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(crate) fn with_settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }
}
