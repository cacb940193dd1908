//! The training loop.

mod checking;
mod ranks;
mod recovery;
mod saving;
mod scoring;

use std::sync::atomic::Ordering;
use std::time::Instant;

use super::examples::{Access, Examples, Occasion, Regime, Totals};
use super::folder::Folder;
use super::gradients::Gradients;
use super::identity::{
    BASE_CHECKSUM, BASE_WEIGHTS, CLASS_WEIGHTS, DATA, HELD_OUT_DATA, PRECISION, REFERENCE, RunIdentity,
};
use super::interrupt::Interrupt;
use super::metrics::{StepRecord, finite};
use super::optimizer;
use super::parameter::{Parameter, all_finite};
use super::plan::Plan;
use super::report::{Ending, Observer, Report, Step};
use super::state::Progress;
use super::trainer::Trainer;
use super::trend::Trend;
use crate::adapter::weights_file;
use crate::config::Usage;
use crate::error::Result;
use crate::model::{Conventions, DEFAULT_ADAPTER, LoraModel, LoraOps, Snapshot, base_checksum, inexact_precision};
use crate::ops::{self, Buffer};
use crate::outputs::run_files;

impl Trainer {
    /// Trains the model's adapter, calling `on_step` after each update. Dropout is on meanwhile, and off afterwards.
    ///
    /// # Errors
    /// Before anything is changed, if a trainable tensor gets no gradient in the first step, or if the gradient
    /// [disagrees with finite differences](Self::no_gradient_check). Later, if the loss or the gradient is not finite:
    /// the last good weights are then on disk, as they are after any other error.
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
}

/// One rank's part in a run. All ranks take the same branches, since they decide on summed values only.
struct Run<'r, 'e, 'h, M: ?Sized> {
    trainer: &'r Trainer,
    model: &'r mut M,
    examples: &'r Examples<'e, M>,
    held_out: Option<&'r Examples<'h, M>>,
    observer: &'r mut dyn Observer,
    plan: Plan,
    identity: RunIdentity,
    parameters: Vec<Parameter>,
    progress: Progress,
    folder: Option<Folder>,
    /// The step whose state is on disk.
    saved_step: Option<usize>,
    last_save: Instant,
    /// Whether the parameters and their moments are those of `progress`, and worth saving.
    is_sound: bool,
    /// The values before the latest update, which gave a finite loss. Empty unless the run saves.
    previous: Vec<Buffer>,
    interrupt: Option<Interrupt>,
    has_checked_gradient: bool,
}

impl<'r, 'e, 'h, M: LoraModel + ?Sized> Run<'r, 'e, 'h, M> {
    fn prepare(
        trainer: &'r Trainer,
        model: &'r mut M,
        examples: &'r Examples<'e, M>,
        held_out: Option<&'r Examples<'h, M>>,
        observer: &'r mut dyn Observer,
    ) -> Result<Self> {
        let checked = trainer.check_settings(held_out.is_some()).and_then(|()| {
            let mut plan = Plan::new(trainer, examples.count, examples.batch_size(trainer.settings.batch_size))?;
            match examples.regime {
                Regime::ComparedInFixedBatches => plan.fix_batches()?,
                Regime::Pooled => plan.pool_batches(trainer),
                Regime::Supervised | Regime::Compared => {}
            }
            let mut identity = trainer.identity(plan.total_steps);
            identity.set(DATA, describe(examples));
            identity.set_if(HELD_OUT_DATA, held_out.map(describe));
            identity.set_if(PRECISION, inexact_precision(model));
            examples.settings.iter().for_each(|(name, value)| identity.set(name.name(), value));
            identity.set_if(CLASS_WEIGHTS, examples.class_weights.as_ref());
            let reference = examples.refer_to(model)?;
            identity.set_if(REFERENCE, reference.as_ref());
            let copy = reference.filter(|_| trainer.out.is_some()).map(|_| weights_file(model)).transpose()?.flatten();
            held_out.map(|held_out| held_out.refer_to(model)).transpose()?;
            note_adapters(model, &mut identity);
            if trainer.out.is_some() && identity.get(BASE_CHECKSUM).is_none() {
                identity.set(BASE_WEIGHTS, format_args!("{:08x}", base_checksum(model)?));
            }
            let (parameters, folder) =
                (Parameter::all(model)?, trainer.claim_folder(copy.map(|bytes| (run_files::REFERENCE, bytes)))?);
            ops::require_sound(parameters[0].var.device(), candle_core::DType::F32)?;
            // The adapter, and in the state its values, two moments and perhaps the best values.
            let copies = 4 + u64::from(identity.get(REFERENCE).is_some()) + u64::from(trainer.settings.keep_best);
            let values: usize = parameters.iter().map(|parameter| parameter.var.elem_count()).sum();
            folder.iter().try_for_each(|folder| folder.check_room(copies * 4 * values as u64))?;
            Ok((plan, identity, parameters, folder))
        });
        let (plan, identity, parameters, folder) = trainer.cluster.agree(checked)?;
        let (progress, saved_step, previous, interrupt) = Default::default();
        let mut run = Self {
            trainer,
            model,
            examples,
            held_out,
            observer,
            plan,
            identity,
            parameters,
            progress,
            folder,
            saved_step,
            last_save: Instant::now(),
            is_sound: true,
            previous,
            interrupt,
            has_checked_gradient: trainer.settings.no_gradient_check,
        };
        trainer.cluster.agree(run.restore())?;
        // Tokens alone say nothing of how to ask, so an adapter that trains on with them keeps what it knew.
        if examples.usage != Usage::default() {
            let usage = Usage { reference: run.identity.get(REFERENCE).map(str::to_owned), ..examples.usage.clone() };
            Snapshot::of(run.model)?.active_adapters().iter().for_each(|adapter| adapter.set_usage(&usage));
        }
        if trainer.cluster.size() > 1 {
            run.follow_first_rank()?;
        }
        run.progress.micro_batch = run.progress.micro_batch.into_iter().chain(trainer.micro_batch).min();
        Ok(run)
    }

    fn execute(mut self) -> Result<Report> {
        ops::keep_freed_memory();
        self.interrupt = (self.trainer.out.is_some() && self.trainer.stop_flag.is_none()).then(Interrupt::watch);
        let ending = self.take_steps();
        self.model.set_training(false);
        let ending = ending.map_err(|error| self.save_after(error))?;

        let is_untouched = ending == Ending::Interrupted && self.progress.step == 0;
        if !is_untouched {
            if !self.trainer.cluster.agree(all_finite(&self.parameters))? {
                return Err(self.diverge("the weights are", self.progress.step));
            }
            self.save()?;
        }
        self.parameters.iter_mut().try_for_each(Parameter::swap_best)?;
        // They take time, so they come once all else is saved.
        let is_shown = self.folder.is_some() && ending != Ending::Interrupted;
        let samples = self.examples.samples.as_ref().filter(|_| is_shown).and_then(|ask| ask(self.model));
        self.trainer.cluster.agree(samples.map_or(Ok(()), |samples| self.write_report(None, Some(samples))))?;
        let records = self.folder.as_ref().filter(|_| ending != Ending::Interrupted).map_or(&[][..], Folder::records);
        Ok(Report { ending, trend: Trend::of(records, &self.progress), progress: self.progress })
    }

    fn take_steps(&mut self) -> Result<Ending> {
        self.observer.started(
            self.progress.step - usize::from(self.progress.unscored.is_some()).min(self.progress.step),
            self.plan.total_steps,
            self.plan.steps_per_epoch,
        );
        if self.progress.initial_eval_loss.is_none()
            && let Some(held_out) = self.held_out
        {
            let known = self.trainer.same_start.as_ref().map(|report| &report.progress);
            let (loss, metrics) = match known.and_then(|it| Some((it.initial_eval_loss?, it.initial_metrics.clone()))) {
                Some(known) => known,
                None => {
                    let Some(score) = self.score(held_out, true)? else { return Ok(Ending::Interrupted) };
                    self.observer.scored_before_training(&score);
                    (score.loss, finite(score.scores.metrics))
                }
            };
            (self.progress.initial_eval_loss, self.progress.initial_metrics) = (Some(loss), metrics);
            if self.trainer.settings.keep_best {
                self.trainer.cluster.agree(self.note_score(loss))?;
            }
        }
        if let Some(record) = self.progress.unscored.take() {
            self.conclude(record)?;
        }
        while self.progress.step < self.plan.total_steps {
            if self.trainer.settings.patience.is_some_and(|patience| self.progress.evals_since_best >= patience) {
                return Ok(Ending::OutOfPatience);
            }
            let must_pause = self.trainer.pause_at == Some(self.progress.step);
            if must_pause || self.is_time_for_late_score() {
                self.score_aside()?;
            }
            if must_pause {
                return Ok(Ending::Interrupted);
            }
            let Some(record) = self.update()? else { return Ok(Ending::Interrupted) };
            self.conclude(record)?;
        }
        Ok(Ending::Finished)
    }

    /// Scores a step if that is due, and logs it.
    fn conclude(&mut self, mut record: StepRecord) -> Result<()> {
        let held_out = self.held_out.filter(|_| self.is_time_to_score());
        let scored = held_out.map_or(Ok(None), |held_out| self.score(held_out, false));
        self.progress.unscored = scored.is_err().then(|| record.clone());
        if let Ok(Some(score)) = &scored {
            record.set_eval(score.loss, &score.scores.metrics);
            self.progress.eval_loss = Some(score.loss);
            self.trainer.cluster.agree(self.note_score(score.loss))?;
        }
        if self.is_sound {
            let logged = self.folder.as_mut().map_or(Ok(()), |folder| folder.log(&record, &self.progress));
            self.trainer.cluster.agree(logged)?;
        }
        scored.map(|_| self.observer.stepped(&Step { record, total: self.plan.total_steps }))
    }

    /// Takes one step, unless a rank is told to stop before it has done its batches.
    fn update(&mut self) -> Result<Option<StepRecord>> {
        let (trainer, done) = (self.trainer, self.progress.step);
        let start = Instant::now();
        let (totals, mut gradients) = trainer.cluster.agree(self.own_gradients())?;
        let totals = totals.of_step().summed_with_metrics(&trainer.cluster)?;
        if totals.stopped > 0.0 {
            return Ok(None);
        }
        gradients.sum_over(&trainer.cluster, &self.parameters)?;
        let (loss, count) = (totals.mean_loss(), totals.divisor());
        let grad_norm = trainer.cluster.agree(gradients.norm())? / count;
        if !(loss.is_finite() && grad_norm.is_finite()) {
            self.save_if_sound()?;
            return Err(self.diverge(if loss.is_finite() { "the gradient is" } else { "the loss is" }, done + 1));
        }
        let is_first = self.parameters.iter().all(|parameter| parameter.updates == 0);
        if is_first && totals.count > 0.0 && !trainer.allow_missing_gradients {
            // The first batch may have no image.
            let Conventions { unused, towers, .. } = self.model.conventions();
            gradients.require_all(&self.parameters, &[unused, towers].concat())?;
        }
        let mut elapsed = start.elapsed();
        if totals.count > 0.0 && !std::mem::replace(&mut self.has_checked_gradient, true) {
            trainer.cluster.agree(self.check_gradient())?;
        }

        // The weights have just given a finite loss, so this save cannot replace a sound state with a ruined one.
        let is_due =
            totals.save_due > 0.0 || trainer.settings.save_every.is_some_and(|every| done.is_multiple_of(every));
        let is_new_best = trainer.settings.keep_best && self.progress.best.is_some_and(|(step, _)| step == done);
        // An untrained adapter is no reason to give up an earlier run.
        let is_wanted = if done == 0 { is_due && !trainer.settings.overwrite } else { is_due || is_new_best };
        if is_wanted && self.saved_step != Some(done) {
            self.save()?;
        }

        let start = Instant::now();
        if trainer.out.is_some() {
            self.previous.clear();
            self.previous =
                trainer.cluster.agree(self.parameters.iter().map(|it| Ok(Buffer::copy_of(&it.var)?)).collect())?;
        }
        let lr =
            trainer.settings.lr * trainer.settings.schedule.factor(done, self.plan.warmup_steps, self.plan.total_steps);
        let scale = optimizer::clip_factor(grad_norm, trainer.settings.clip) / count;
        self.is_sound = false;
        trainer.cluster.agree(optimizer::update(
            &mut self.parameters,
            gradients,
            scale,
            lr,
            trainer.settings.weight_decay,
        ))?;
        self.is_sound = true;
        elapsed += start.elapsed();
        (self.progress.step, self.progress.loss) = (done + 1, Some(loss));
        let (tokens, seconds) = (totals.tokens as usize, elapsed.as_secs_f64());
        Ok(Some(StepRecord {
            step: done + 1,
            loss,
            lr,
            grad_norm,
            tokens,
            seconds,
            eval_loss: None,
            metrics: finite(totals.mean_metrics()),
        }))
    }

    /// How many examples a loss is given at a time.
    fn examples_in_call(&self) -> usize {
        self.progress.micro_batch.filter(|_| self.examples.regime != Regime::Pooled).unwrap_or(self.plan.batch_size)
    }

    fn own_gradients(&mut self) -> Result<(Totals, Gradients)> {
        let (mut totals, mut gradients) = (Totals::default(), Gradients::new(&self.parameters));
        let indices = self.plan.examples(self.progress.step);
        self.model.set_training(matches!(self.examples.regime, Regime::Supervised | Regime::Pooled));
        let at_once = self.progress.micro_batch.unwrap_or(self.trainer.settings.batch_size);
        let occasion = Occasion { key: self.plan.sampling_key(self.progress.step), at_once };
        // Also asked before the loop, for a rank that has no batch in this step.
        let must_stop = || f64::from(must_stop(self.trainer, self.interrupt.as_ref()));
        totals.stopped = must_stop();
        let (batches, size) =
            (self.trainer.cluster.share(indices.chunks(self.plan.batch_size)), self.examples_in_call());
        for (place, batch) in batches.flat_map(|(place, all)| all.chunks(size).map(move |it| (place, it))) {
            totals.stopped = must_stop();
            if totals.stopped > 0.0 {
                break;
            }
            self.model.reseed_dropout(self.plan.dropout_key(self.progress.step, place));
            if let Some((loss, count)) = self.examples.run(Access::Mutable(self.model), batch, occasion, &mut totals)? {
                gradients.add(loss, count, &self.parameters)?;
            }
        }
        let minutes = self.trainer.settings.save_minutes;
        totals.save_due = f64::from(minutes > 0.0 && self.last_save.elapsed().as_secs_f64() >= 60.0 * minutes);
        Ok((totals, gradients))
    }
}

fn must_stop(trainer: &Trainer, interrupt: Option<&Interrupt>) -> bool {
    interrupt.is_some_and(Interrupt::happened) || trainer.stop_flag.as_ref().is_some_and(|it| it.load(Ordering::SeqCst))
}

fn describe<M: ?Sized>(examples: &Examples<'_, M>) -> String {
    let fingerprint = examples.fingerprint.as_ref().map(|it| format!(" with fingerprint {it}")).unwrap_or_default();
    format!("{} examples{fingerprint}", examples.count)
}

/// Records what the tensors' names and shapes do not show of each adapter's config.
fn note_adapters<M: LoraModel + ?Sized>(model: &M, identity: &mut RunIdentity) {
    let names = [("rank", "r"), ("alpha", "lora_alpha"), ("dropout", "lora_dropout"), ("rslora", "use_rslora")];
    let names = names.into_iter().chain([("dora", "use_dora"), ("alpha_pattern", "alpha_pattern")]);
    for adapter in model.adapter_names() {
        let Some(config) = model.adapter_config(&adapter).map(|config| config.to_json()) else { continue };
        let owner = if adapter == DEFAULT_ADAPTER { String::new() } else { format!(" of the adapter {adapter:?}") };
        names.clone().for_each(|(name, key)| identity.set_if(&format!("{name}{owner}"), config.get(key)));
    }
}
