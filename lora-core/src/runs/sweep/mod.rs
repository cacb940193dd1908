//! Tries rates and ranks on one loaded base.

mod folder;
mod report;
mod trial;

use std::path::PathBuf;

use candle_core::Tensor;

use self::folder::{Log, SweepFolder};
pub use self::trial::Trial;
use super::loading::Warn;
use super::new_adapter::NewAdapter;
use super::prepare::Checked;
use super::settings::Sources;
use super::spec::RunSpec;
use crate::config::LoraConfig;
use crate::error::{Error, Result};
use crate::model::{DEFAULT_ADAPTER, LoraOps};
use crate::outputs::run_files::STATE;
use crate::setting::{ADAPTER, EVAL_DATA, EVAL_SPLIT, LR, OUT, OVERWRITE, RANK, RESUME, REWARD};
use crate::train::identity::{DATA, HELD_OUT_DATA, PRECISION, RunIdentity};
use crate::train::{Cluster, Ending, Observer, Report, Step, Trainer};
use crate::{ops, terminal};

/// With no lists, the run's own rate times each of these.
const AROUND: [f64; 5] = [0.25, 0.5, 1.0, 2.0, 4.0];
const MOST_TRIALS: usize = 256;

/// What a sweep found.
#[derive(Debug)]
#[non_exhaustive]
pub struct Swept {
    /// By rank, and then by rate.
    pub trials: Vec<Trial>,
    /// The index of the one whose run is in `out`. `None` if the sweep was interrupted.
    pub best: Option<usize>,
    /// Of the best, if this call finished it.
    pub(crate) report: Option<Report>,
}

impl RunSpec {
    /// Does what `lora sweep` does: tries each of `rates` at each of `ranks`, drops the losers early, and leaves the best
    /// run in `out`. An empty list stands for the run's own value, and with two it searches around the rate.
    ///
    /// `on_score` is called each time that a trial has been taken further.
    pub fn sweep(&self, rates: &[f64], ranks: &[usize], on_score: impl FnMut(&Trial)) -> Result<Swept> {
        Sweep::new(self.clone(), (rates, ranks), &|warning| terminal::warn(warning))?.run(&mut |_: &Step| (), on_score)
    }
}

pub(crate) struct Sweep {
    /// Set up for one trial at a time.
    pub(crate) run: Checked,
    /// As they are before any trial.
    spec: RunSpec,
    trainer: Trainer,
    start: Start,
    pub(crate) out: PathBuf,
    folder: SweepFolder,
    log: Log,
}

enum Start {
    New(Box<LoraConfig>),
    /// The values of the adapter that was loaded.
    Loaded(Vec<Tensor>),
}

impl Sweep {
    pub(crate) fn new(given: RunSpec, (rates, ranks): (&[f64], &[usize]), warn: Warn<'_>) -> Result<Self> {
        let cluster = Cluster::join()?;
        if cluster.size() > 1 {
            return Err(Error::invalid("a sweep runs in one process; start it without mpirun"));
        }
        let out =
            given.table::<Sources>()?.out.ok_or_else(|| Error::setting(OUT, "is needed, to hold a sweep's trials"))?;
        let (spec, saved) = with_saved(given, &out)?;
        let sources = spec.clone().completed()?.table::<Sources>()?;
        check_lists(&sources, rates, ranks)?;
        let may_replace = saved.is_some() || spec.is_given(OVERWRITE.name());
        let run = Checked::new(spec.without(&[RESUME]).set(OVERWRITE.name(), may_replace)?, &cluster, warn)?;
        run.files.tokenizer_for(&out, false)?;
        let mut outputs = run.outputs.clone();
        run.files.protect(&mut outputs);
        let folder = SweepFolder::new(outputs.folder(&out)?, may_replace)?;

        let (model, trainer) = (&run.job.model, run.job.trainer.clone());
        let config = model.adapter_config(DEFAULT_ADAPTER).ok_or_else(|| Error::invalid("the model has no adapter"))?;
        let trials = match &saved {
            Some(saved) if rates.is_empty() && ranks.is_empty() => {
                saved.trials.iter().map(|it| Trial::new(it.lr, it.rank)).collect()
            }
            _ => trials((rates, trainer.settings().lr), (ranks, config.rank)),
        };
        let values = || model.trainable_vars().iter().map(|var| Ok(ops::copy_of(var)?)).collect::<Result<_>>();
        let start = if sources.adapter.is_some() { Start::Loaded(values()?) } else { Start::New(config.into()) };
        let mut sweep = Self { spec: run.spec.clone(), run, trainer, start, out, folder, log: Log::new(trials) };
        sweep.set_up(0, false)?;
        sweep.log.settings = sweep.identity()?;
        match saved {
            Some(saved) => sweep.go_on_from(saved)?,
            None => sweep.folder.begin(&sweep.spec.text()?, &sweep.log)?,
        }
        Ok(sweep)
    }

    pub(crate) fn trials(&self) -> &[Trial] {
        &self.log.trials
    }

    /// The steps of a trial that runs to its end.
    pub(crate) fn total_steps(&self) -> Result<usize> {
        self.trainer.total_steps(self.run.job.dataset.len())
    }

    pub(crate) fn run(mut self, observer: &mut dyn Observer, mut on_score: impl FnMut(&Trial)) -> Result<Swept> {
        let (total, mut reports, mut first) = (self.total_steps()?, vec![None; self.log.trials.len()], None::<Report>);
        while let Some((index, pause_at)) = trial::next(&self.log.trials, total).filter(|_| !self.log.is_finished) {
            self.set_up(index, true)?;
            let job = &mut self.run.job;
            // Every trial starts as the same model.
            let is_checked = first.is_some() || job.trainer.settings().no_gradient_check;
            job.trainer = job.trainer.clone().no_gradient_check(is_checked);
            (job.trainer.pause_at, job.trainer.same_start) = (pause_at, first.clone());
            let trial = &mut self.log.trials[index];
            match job.train(observer) {
                Err(Error::Diverged(_)) => trial.has_diverged = true,
                outcome => {
                    let report = outcome?;
                    trial.is_finished = report.ending() != Ending::Interrupted;
                    let kept = report.best().filter(|_| job.trainer.settings().keep_best).map(|(_, loss)| loss);
                    let at_end = kept.or(report.eval_loss()).or(report.initial_eval_loss());
                    let loss =
                        if trial.is_finished { at_end } else { pause_at.and_then(|step| report.loss_at_pause(step)) };
                    let Some(loss) = loss else {
                        return Ok(Swept { trials: self.log.trials, best: None, report: None });
                    };
                    trial.scores.push((report.steps(), loss));
                    (first, reports[index]) = (Some(report.clone()), Some(report));
                }
            }
            self.folder.save(&self.log)?;
            on_score(&self.log.trials[index]);
        }
        let none = || Error::invalid(format!("every trial diverged; try lower values of {LR}, with {OVERWRITE}"));
        let best = trial::best(&self.log.trials).ok_or_else(none)?;
        self.folder.finish(&mut self.log, best)?;
        Ok(Swept { trials: self.log.trials, best: Some(best), report: reports.swap_remove(best) })
    }

    /// Makes the run that of one trial, at its start. It then `resumes` from its own folder.
    fn set_up(&mut self, index: usize, resumes: bool) -> Result<()> {
        let (Trial { lr, rank, .. }, model) = (self.log.trials[index].clone(), &mut self.run.job.model);
        let mut spec = self.spec.clone();
        match &self.start {
            Start::New(config) => {
                model.remove_adapter(DEFAULT_ADAPTER)?;
                model.inject(&LoraConfig { rank, ..(**config).clone() })?;
                spec = spec.set(RANK.name(), rank)?;
                spec.derive(&NewAdapter { alpha: Some(config.alpha), ..NewAdapter::default() });
            }
            Start::Loaded(values) => model.trainable_vars().iter().zip(values).try_for_each(|(var, to)| var.set(to))?,
        }
        self.run.spec = spec.set(LR.name(), lr)?;
        let trainer = self.trainer.clone().lr(lr).out(self.folder.of_trial(index));
        self.run.job.trainer = trainer.resume(resumes).overwrite(!resumes);
        self.run.make_ready()
    }

    /// What must stay the same when it is resumed. The first trial is set up.
    fn identity(&self) -> Result<RunIdentity> {
        let job = &self.run.job;
        let mut identity = job.trainer.identity(self.total_steps()?);
        for (name, data) in [(DATA, Some(&job.dataset)), (HELD_OUT_DATA, job.held_out.as_ref())] {
            data.into_iter().for_each(|data| identity.set(name, format_args!("{:016x}", data.fingerprint())));
        }
        job.dataset.settings().into_iter().for_each(|(setting, value)| identity.set(setting.name(), value));
        for name in [REWARD.name(), PRECISION, "alpha", "dropout", "target", "add-tokens", "dora", "rslora"] {
            identity.set(name, self.spec.get(name).unwrap_or_default());
        }
        let each = Vec::from_iter(self.log.trials.iter().map(|trial| format!("{} at rank {}", trial.lr, trial.rank)));
        identity.set("the list of trials", each.join(", "));
        Ok(identity)
    }

    fn go_on_from(&mut self, saved: Log) -> Result<()> {
        if let Some(change) = self.log.settings.changes_from(&saved.settings) {
            let fix = format!("Go back to what it had, or start again with {OVERWRITE} in place of {RESUME}");
            return Err(Error::file(&self.out, format!("the saved sweep is not this one: {change}. {fix}")));
        }
        self.log = saved;
        Ok(())
    }
}

/// The settings with those of the sweep in `out` that is to go on, and its log.
fn with_saved(given: RunSpec, out: &std::path::Path) -> Result<(RunSpec, Option<Log>)> {
    let [resumes, overwrites] = [RESUME, OVERWRITE].map(|setting| given.is_given(setting.name()));
    let refusal = match if overwrites { None } else { Log::open(out)? } {
        Some(saved) if resumes => {
            return Ok((RunSpec::open(folder::settings_file(out))?.overridden_by(given), Some(saved)));
        }
        Some(_) => {
            format!("already holds a sweep; pass {RESUME} to go on, {OVERWRITE} to start again, or another {OUT}")
        }
        None if !overwrites && out.join(STATE).exists() => {
            format!("already holds a run; pass {OVERWRITE}, or another {OUT}")
        }
        None if resumes && given.get("data").is_none() => {
            "holds no sweep to resume; repeat the whole command".to_owned()
        }
        None => return Ok((given, None)),
    };
    Err(Error::file(out, refusal))
}

fn check_lists(sources: &Sources, rates: &[f64], ranks: &[usize]) -> Result<()> {
    if sources.eval_data.is_empty() && sources.eval_split.is_none() {
        return Err(Error::invalid(format!("a sweep compares held-out losses; pass {EVAL_DATA}, or {EVAL_SPLIT} 0.1")));
    }
    if sources.adapter.is_some() && !ranks.is_empty() {
        return Err(Error::setting(RANK, format!("cannot vary, since an {ADAPTER} keeps its own; leave it out")));
    }
    if let Some(rate) = rates.iter().find(|rate| !(rate.is_finite() && **rate > 0.0)) {
        return Err(Error::setting(LR, format!("has {rate}; each rate must be a number above 0")));
    }
    if rates.len().max(1) * ranks.len().max(1) > MOST_TRIALS {
        return Err(Error::invalid(format!(
            "a sweep has at most {MOST_TRIALS} trials; give fewer values of {LR} and {RANK}"
        )));
    }
    ranks.iter().try_for_each(|&rank| LoraConfig::new(rank, 1.0, None).validate())
}

/// Each list comes with the run's own value.
fn trials((rates, lr): (&[f64], f64), (ranks, rank): (&[usize], usize)) -> Vec<Trial> {
    let mut rates = match (rates, ranks) {
        ([], []) => AROUND.map(|factor| factor * lr).to_vec(),
        ([], _) => vec![lr],
        _ => rates.to_vec(),
    };
    rates.sort_by(f64::total_cmp);
    rates.dedup();
    let ranks = std::collections::BTreeSet::from_iter(ranks.iter().copied().chain(ranks.is_empty().then_some(rank)));
    ranks.into_iter().flat_map(|rank| rates.iter().map(move |&lr| Trial::new(lr, rank))).collect()
}
