//! How a run is set up.

mod amount;
mod rules;
mod settings;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

#[cfg(feature = "cli")]
pub(crate) use self::settings::SettingFlags;
use self::settings::Settings;
use super::cluster::Cluster;
use super::folder::{Extras, Folder, IfUsed};
use super::identity::RunIdentity;
use super::schedule::Schedule;
use crate::error::{Error, Result};
#[cfg(feature = "cli")]
use crate::ops::Precision;
use crate::setting::{EPOCHS, LR, STEPS, WARMUP};

/// Trains a model's adapter with AdamW (betas 0.9 and 0.999, epsilon 1e-8), step for step as torch does.
///
/// A step is one update over `batch_size × grad_accum × ranks` examples. The [module's page](super) has an example.
#[derive(Debug, Clone)]
#[must_use = "a trainer does nothing until `train` is called"]
pub struct Trainer {
    pub(super) settings: Settings,
    pub(super) out: Option<PathBuf>,
    pub(super) allow_missing_gradients: bool,
    pub(super) stop_flag: Option<Arc<AtomicBool>>,
    pub(super) cluster: Cluster,
    pub(super) extras: Extras,
    /// For the model card.
    pub(super) data_in_words: Vec<(&'static str, String)>,
    own_settings: RunIdentity,
    /// Settings that the earliest states lack.
    pub(super) further: RunIdentity,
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
            allow_missing_gradients: false,
            stop_flag: None,
            cluster: Cluster::alone(),
            extras: Extras::default(),
            data_in_words: Vec::new(),
            own_settings: RunIdentity::default(),
            further: RunIdentity::default(),
        }
    }

    /// The folder for the adapter, `metrics.jsonl`, `loss.svg` and `resume.state`. One that holds any of these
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

    #[cfg(feature = "cli")]
    pub(crate) fn companions(mut self, companions: Vec<(&'static str, Vec<u8>)>) -> Self {
        self.extras.companions = companions;
        self
    }

    #[cfg(feature = "cli")]
    pub(crate) fn described(
        mut self,
        first_files: Vec<(&'static str, Vec<u8>)>,
        data_in_words: Vec<(&'static str, String)>,
    ) -> Self {
        self.extras.first_files = first_files;
        Self { data_in_words, ..self }
    }

    /// Each setting that shapes the adapter and has a value, under its flag's name.
    pub(crate) fn settings_in_words(&self) -> Vec<(String, String)> {
        let shaping =
            self.settings.each().into_iter().filter(|setting| setting.recorded().is_some() || setting.name == "epochs");
        shaping.filter_map(|setting| Some((setting.name, setting.value?))).collect()
    }

    /// Each setting that has a value, under its name.
    #[cfg(feature = "cli")]
    pub(crate) fn all_settings(&self) -> impl Iterator<Item = (String, String)> {
        self.settings.each().into_iter().filter_map(|setting| Some((setting.name, setting.value?)))
    }

    /// As [`setting`](Self::setting), for one that the earliest states lack.
    #[cfg(feature = "cli")]
    pub(crate) fn further_setting(mut self, name: &str, value: impl Display) -> Self {
        self.further.set(name, value);
        self
    }

    /// The setting `date` and the precision of the run to be resumed, or else those that are given as `fresh`. Every
    /// rank gets those of the first.
    #[cfg(feature = "cli")]
    pub(crate) fn kept_settings(&self, date: &str, fresh: (String, Precision)) -> Result<(String, Precision)> {
        // What is wrong with the folder or the state is reported when the run starts.
        let out = self.out.as_ref().filter(|_| self.settings.resume && self.cluster.rank() == 0);
        let state =
            out.and_then(|out| super::state::SavedState::open(&out.join(crate::outputs::run_files::STATE)).ok());
        let date = state.as_ref().and_then(|state| state.setting(date)).unwrap_or(&fresh.0);
        let precision = state.as_ref().map_or(Some(fresh.1.name()), |state| state.setting(super::identity::PRECISION));
        let (date, name) = self.cluster.broadcast_value(0, &(date.to_owned(), precision.map(str::to_owned)))?;
        Ok((date, Precision::ALL.iter().copied().find(|it| Some(it.name()) == name.as_deref()).unwrap_or_default()))
    }

    /// The settings that will change nothing, or leave nothing to learn.
    #[cfg(feature = "cli")]
    pub(crate) fn warnings(&self, total: usize) -> Vec<String> {
        let settings = &self.settings;
        let doubts = [
            (settings.epochs.is_some() && settings.steps.is_some(), format!("{EPOCHS} has no effect beside {STEPS}")),
            (settings.lr == 0.0, format!("{LR} is 0, so nothing will be learnt")),
            (
                total > 0 && settings.warmup.out_of(total) >= total,
                format!("{WARMUP} lasts all {total} steps, so the rate never reaches {LR}"),
            ),
        ];
        doubts.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text).collect()
    }

    /// Finds what is wrong with the settings and the folder. It needs no model, so it can come before a long load.
    #[cfg(feature = "cli")]
    pub(crate) fn check(&self, has_held_out: bool) -> Result<()> {
        self.check_settings(has_held_out)?;
        self.claim_folder().map(drop)
    }

    pub(crate) fn check_settings(&self, has_held_out: bool) -> Result<()> {
        self.settings.each().iter().try_for_each(|setting| setting.check(has_held_out, self.out.is_some()))?;
        if self.settings.resume && self.settings.overwrite {
            return Err(Error::invalid("resume and overwrite exclude each other; choose one"));
        }
        Ok(())
    }

    /// The folder, on the one rank that writes.
    pub(super) fn claim_folder(&self) -> Result<Option<Folder>> {
        let if_used = match (self.settings.resume, self.settings.overwrite) {
            (true, _) => IfUsed::Resume,
            (_, true) => IfUsed::Overwrite,
            _ => IfUsed::Refuse,
        };
        let path = self.out.as_ref().filter(|_| self.cluster.rank() == 0);
        path.map(|path| Folder::claim(path, if_used, self.extras.clone())).transpose()
    }

    /// Everything here that must be the same when the run is resumed.
    pub(super) fn identity(&self, total_steps: usize) -> RunIdentity {
        let mut identity = self.own_settings.clone();
        for setting in self.settings.each() {
            identity.set_if(&setting.name, setting.recorded());
        }
        identity.set("warmup", self.settings.warmup.out_of(total_steps));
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

    #[cfg(feature = "cli")]
    pub(crate) fn settings(&self) -> &Settings {
        &self.settings
    }
}
