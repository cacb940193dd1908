//! The settings of a run, and the calls that start one.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::cluster::Cluster;
use super::examples::Examples;
use super::folder::{Folder, IfUsed};
use super::report::{Observer, Report, Step};
use super::run::Run;
use super::schedule::Schedule;
use super::settings::Settings;
use crate::error::{Error, Result};
use crate::model::LoraModel;

/// Trains a model's adapter with AdamW (betas 0.9 and 0.999, epsilon 1e-8), step for step as torch does.
///
/// A step is one update over `batch_size × grad_accum × ranks` examples. The [module's page](super) has an example.
#[derive(Debug, Clone)]
#[must_use = "a trainer does nothing until `train` is called"]
pub struct Trainer {
    pub(super) lr: f64,
    pub(super) schedule: Schedule,
    pub(super) warmup: usize,
    pub(super) weight_decay: f64,
    pub(super) clip: f64,
    pub(super) batch_size: usize,
    pub(super) grad_accum: usize,
    pub(super) epochs: Option<usize>,
    pub(super) steps: Option<usize>,
    pub(super) seed: u64,
    pub(super) shuffle: bool,
    pub(super) eval_every: Option<usize>,
    pub(super) keep_best: bool,
    pub(super) patience: Option<usize>,
    pub(super) out: Option<PathBuf>,
    pub(super) save_every: Option<usize>,
    pub(super) allow_missing_gradients: bool,
    pub(super) stop_flag: Option<Arc<AtomicBool>>,
    pub(super) cluster: Cluster,
    /// Files that belong beside the adapter: the name of each, and where it is now.
    pub(super) companions: Vec<(&'static str, PathBuf)>,
    resume: bool,
    overwrite: bool,
    own_settings: Settings,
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
            lr: 5e-4,
            schedule: Schedule::Linear,
            warmup: 0,
            weight_decay: 0.0,
            clip: 1.0,
            batch_size: 8,
            grad_accum: 1,
            epochs: None,
            steps: None,
            seed: 0,
            shuffle: true,
            eval_every: None,
            keep_best: false,
            patience: None,
            out: None,
            save_every: None,
            allow_missing_gradients: false,
            stop_flag: None,
            cluster: Cluster::alone(),
            companions: Vec::new(),
            resume: false,
            overwrite: false,
            own_settings: Settings::default(),
        }
    }

    /// The peak learning rate. Default: 5e-4.
    pub fn lr(self, lr: f64) -> Self {
        Self { lr, ..self }
    }

    /// How the rate changes after the warm-up. Default: linear.
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// Over how many steps the rate rises from zero to its peak. Default: 0.
    pub fn warmup(self, steps: usize) -> Self {
        Self { warmup: steps, ..self }
    }

    /// Decoupled weight decay, on every trainable tensor. Default: 0.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// The largest norm of the whole gradient; 0 is off. Default: 1.
    pub fn clip(self, norm: f64) -> Self {
        Self { clip: norm, ..self }
    }

    /// How many examples go through the model at once. Default: 8.
    pub fn batch_size(self, examples: usize) -> Self {
        Self { batch_size: examples, ..self }
    }

    /// How many batches each rank adds up for one step. Default: 1.
    pub fn grad_accum(self, batches: usize) -> Self {
        Self { grad_accum: batches, ..self }
    }

    /// How often to go through the examples. Default: often enough to make 100 steps, but at most 5 times.
    pub fn epochs(self, epochs: usize) -> Self {
        Self { epochs: Some(epochs), ..self }
    }

    /// How many steps to take, repeating the examples as needed. Overrides [`epochs`](Self::epochs).
    pub fn steps(self, steps: usize) -> Self {
        Self { steps: Some(steps), ..self }
    }

    /// Fixes the order of the examples and the dropout masks. Default: 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Whether each epoch takes the examples in a new order. Default: true.
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self { shuffle, ..self }
    }

    /// Scores the held-out examples after this many steps, rather than after each epoch. They are always scored
    /// before the first step and after the last.
    pub fn eval_every(self, steps: usize) -> Self {
        Self { eval_every: Some(steps), ..self }
    }

    /// Saves, and ends with, the adapter of the step with the lowest held-out loss. This holds one more copy of it.
    pub fn keep_best(self, keep_best: bool) -> Self {
        Self { keep_best, ..self }
    }

    /// Stops once this many evaluations in a row have not lowered the held-out loss.
    pub fn patience(self, evaluations: usize) -> Self {
        Self { patience: Some(evaluations), ..self }
    }

    /// The folder for the adapter, `metrics.jsonl`, `loss.svg` and `resume.state`. One that holds an adapter or a
    /// state is refused, unless [`resume`](Self::resume) or [`overwrite`](Self::overwrite) is set.
    ///
    /// While such a run lasts, Ctrl-C and `SIGTERM` make it save and return, unless it has a
    /// [`stop_flag`](Self::stop_flag).
    pub fn out(self, folder: impl AsRef<Path>) -> Self {
        Self { out: Some(folder.as_ref().to_owned()), ..self }
    }

    /// Also saves after this many steps. Each save waits for the next step's loss to show that the weights are sound.
    pub fn save_every(self, steps: usize) -> Self {
        Self { save_every: Some(steps), ..self }
    }

    /// Goes on from the saved state, bit for bit, or starts afresh if nothing is saved. Changed settings are an
    /// error, and so is an adapter with no state.
    pub fn resume(self, resume: bool) -> Self {
        Self { resume, ..self }
    }

    /// Replaces an earlier run's files. No other file is touched.
    pub fn overwrite(self, overwrite: bool) -> Self {
        Self { overwrite, ..self }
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

    /// Trains the model's adapter, calling `on_step` after each update. Dropout is on meanwhile, and off afterwards.
    ///
    /// # Errors
    /// Before anything is changed, if a trainable tensor gets no gradient in the first step. Later, if the loss or
    /// the gradient is not finite: the last sound weights are then on disk.
    pub fn train<M: LoraModel + ?Sized>(
        &self,
        model: &mut M,
        examples: &Examples<'_, M>,
        mut on_step: impl FnMut(&Step),
    ) -> Result<Report> {
        self.run(model, examples, None, &mut on_step)
    }

    /// As [`train`](Self::train), scoring `held_out` before the first step and during the run.
    pub fn train_with_eval<M: LoraModel + ?Sized>(
        &self,
        model: &mut M,
        examples: &Examples<'_, M>,
        held_out: &Examples<'_, M>,
        mut on_step: impl FnMut(&Step),
    ) -> Result<Report> {
        self.run(model, examples, Some(held_out), &mut on_step)
    }

    pub(crate) fn run<M: LoraModel + ?Sized>(
        &self,
        model: &mut M,
        examples: &Examples<'_, M>,
        held_out: Option<&Examples<'_, M>>,
        observer: &mut dyn Observer,
    ) -> Result<Report> {
        crate::ops::with_deep_stack(|| Run::prepare(self, model, examples, held_out, observer)?.execute())
    }

    #[cfg(feature = "cli")]
    pub(crate) fn companions(self, companions: Vec<(&'static str, PathBuf)>) -> Self {
        Self { companions, ..self }
    }

    /// Finds what is wrong with the settings and the folder. It needs no model, so it can come before a long load.
    #[cfg(feature = "cli")]
    pub(crate) fn check(&self, has_held_out: bool) -> Result<()> {
        self.check_settings(has_held_out)?;
        self.claim_folder().map(drop)
    }

    pub(super) fn check_settings(&self, has_held_out: bool) -> Result<()> {
        for (name, value) in [("lr", self.lr), ("weight-decay", self.weight_decay), ("clip", self.clip)] {
            if !(value.is_finite() && value >= 0.0) {
                return Err(Error::invalid(format!("{name} is {value}; it must be a number, 0 or more")));
            }
        }
        let counts = [
            ("batch-size", Some(self.batch_size)),
            ("grad-accum", Some(self.grad_accum)),
            ("epochs", self.epochs),
            ("eval-every", self.eval_every),
            ("patience", self.patience),
            ("save-every", self.save_every),
        ];
        if let Some((name, _)) = counts.iter().find(|(_, count)| *count == Some(0)) {
            return Err(Error::invalid(format!("{name} is 0; it must be at least 1")));
        }
        let first_set = |flags: [(&'static str, bool); 3]| flags.into_iter().find(|flag| flag.1).map(|flag| flag.0);
        let scoring = [
            ("eval-every", self.eval_every.is_some()),
            ("keep-best", self.keep_best),
            ("patience", self.patience.is_some()),
        ];
        if !has_held_out && let Some(name) = first_set(scoring) {
            let fix = "pass --eval-data or --eval-split (in Rust, call `train_with_eval`)";
            return Err(Error::invalid(format!("{name} needs held-out examples; {fix}")));
        }
        let saving =
            [("save-every", self.save_every.is_some()), ("resume", self.resume), ("overwrite", self.overwrite)];
        if self.out.is_none()
            && let Some(name) = first_set(saving)
        {
            return Err(Error::invalid(format!("{name} needs a folder; set `out`")));
        }
        if self.resume && self.overwrite {
            return Err(Error::invalid("resume and overwrite exclude each other; choose one"));
        }
        Ok(())
    }

    /// The folder, on the one rank that writes.
    pub(super) fn claim_folder(&self) -> Result<Option<Folder>> {
        let if_used = match (self.resume, self.overwrite) {
            (true, _) => IfUsed::Resume,
            (_, true) => IfUsed::Overwrite,
            _ => IfUsed::Refuse,
        };
        self.out.as_ref().filter(|_| self.cluster.rank() == 0).map(|path| Folder::claim(path, if_used)).transpose()
    }

    /// Everything here that bears on the result.
    pub(super) fn settings(&self, total_steps: usize) -> Settings {
        let mut settings = self.own_settings.clone();
        settings.set("lr", self.lr);
        settings.set("schedule", self.schedule.name());
        settings.set("warmup", self.warmup);
        settings.set("weight-decay", self.weight_decay);
        settings.set("clip", self.clip);
        settings.set("batch-size", self.batch_size);
        settings.set("grad-accum", self.grad_accum);
        settings.set("the number of ranks", self.cluster.size());
        settings.set("seed", self.seed);
        settings.set("shuffle", self.shuffle);
        // A constant rate does not depend on the run's length, so such a run can be extended.
        settings.set_if("steps", (self.schedule != Schedule::Constant).then_some(total_steps));
        settings.set_if("eval-every", self.eval_every);
        settings.set_if("keep-best", self.keep_best.then_some(true));
        settings.set_if("patience", self.patience);
        settings
    }
}
