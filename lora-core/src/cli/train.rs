//! `lora train`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use candle_core::DType;
use clap::ArgMatches;
use serde_json::json;

use super::flags::With;
use super::job::Job;
use super::load::{load_by, open};
use super::output::Output;
use super::run_file::RunFile;
use super::train_flags::Flags;
use super::{INTERRUPTED, conclude, eval, memory, program_name};
use crate::adapter::{SavedAdapter, public_name};
use crate::checkpoint::Checkpoint;
use crate::data::{DataFiles, DataOptions, Dataset, Objective};
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::model::{DEFAULT_ADAPTER, LoraOps, has_dropout};
use crate::network::Model;
use crate::ops::Precision;
use crate::outputs::{Outputs, run_files};
use crate::terminal::{listed, shell_word};
use crate::train::memory::Estimate;
use crate::train::{Cluster, Ending, Trainer};
use crate::{heads, tasks};

/// The time that chat templates are told. A resumed run keeps that of its start.
const DATE: &str = "the date";
/// For a run that made the held-out loss no better.
const ADVICE: &str = "try a lower --lr, fewer steps or more data";

pub(super) fn run(given: &ArgMatches, output: &mut Output) -> Result<ExitCode> {
    let cluster = Cluster::join()?;
    if cluster.rank() > 0 {
        output.silence();
    }
    // A failure is reported while the cluster stands, since `mpirun` may kill all ranks once one has exited.
    Ok(conclude(run_in(&cluster, given, output), output))
}

fn run_in(cluster: &Cluster, given: &ArgMatches, output: &Output) -> Result<ExitCode> {
    let run = cluster.agree(RunFile::read(given))?;
    let (flags, trainer) = (&run.flags, run.flags.trainer().cluster(cluster));
    let date = run.date.clone().unwrap_or_else(|| chrono::Local::now().to_rfc3339());
    let (date, precision) = trainer.kept_settings(DATE, (date, flags.device.fastest_precision()))?;
    let precision = flags.device.precision.unwrap_or(precision);
    let Some(mut job) = cluster.agree(prepare(&run, trainer, (&date, precision), output))? else {
        return Ok(ExitCode::SUCCESS);
    };
    let report = job.train(flags.device.checkpointing, output)?;

    let out = flags.out.as_deref().unwrap_or(Path::new("."));
    let kept = report.best().filter(|_| job.trainer.settings().keep_best);
    if let Some((step, loss)) = kept {
        output.note("Kept", format!("the adapter of step {step}, with held-out loss {loss:.4}"));
    }
    if kept.is_some_and(|(step, _)| step == 0) && report.eval_loss().is_some() {
        output.warning(format!("no step scored better than the start, so nothing of the training is kept; {ADVICE}"));
    }
    if let Some((loss, initial)) = kept.map(|(_, loss)| loss).or(report.eval_loss()).zip(report.initial_eval_loss())
        && initial < loss
    {
        output.warning(format!(
            "the held-out loss of {loss:.4} is worse than the {initial:.4} before training; {ADVICE}"
        ));
    }
    match (report.ending(), report.steps()) {
        (Ending::Interrupted, 0) => {}
        (Ending::Interrupted, _) => {
            let how = if job.trainer.settings().overwrite { "put --resume for --overwrite" } else { "add --resume" };
            output.note("Saved", format!("{}; {how} to go on", out.display()));
        }
        _ => {
            let (command, input) = tasks::way_to_ask(&job.model, job.dataset.usage().has_pairs);
            output.note("Saved", out.display());
            output
                .note("Try", format!("{} {command} --adapter {} {input}", shell_word(program_name()), shell_word(out)));
        }
    }
    let is_interrupted = report.ending() == Ending::Interrupted;
    output.json(json!({
        "out": out.display().to_string(),
        "steps": report.steps(),
        "loss": report.loss(),
        "initial_eval_loss": report.initial_eval_loss(),
        "eval_loss": report.eval_loss(),
        "best_step": report.best().map(|(step, _)| step),
        "interrupted": is_interrupted,
    }))?;
    Ok(if is_interrupted { ExitCode::from(INTERRUPTED) } else { ExitCode::SUCCESS })
}

/// Loads and checks everything, and says what it found. A dry run ends here.
fn prepare(
    run: &RunFile,
    trainer: Trainer,
    (date, precision): (&str, Precision),
    output: &Output,
) -> Result<Option<Job>> {
    let flags = &run.flags;
    let (evaluation, seed) = (&flags.evaluation, trainer.settings().seed);
    if evaluation.save_eval_split.is_some() && evaluation.eval_split.is_none() {
        return Err(Error::invalid("--save-eval-split needs --eval-split"));
    }
    let has_held_out = !evaluation.eval_data.is_empty() || evaluation.eval_split.is_some();
    if !flags.reading.dry_run {
        trainer.check_settings(has_held_out)?;
    }
    let data_options = flags.reading.options().date(date).random_crop(flags.random_crop).random_flip(flags.random_flip);
    let data_options = flags.objective.added_to(data_options).with(flags.max_tokens, DataOptions::max_tokens);
    let mut data_options = data_options;
    data_options.keeps_records = evaluation.save_eval_split.is_some();
    let rewards = flags.objective.rewards()?;
    // A run goes on with its task and its classes, whatever its data would be taken for now.
    let resumed = resumed_adapter(flags, &trainer);
    let task = flags.reading.task.or_else(|| heads::task_of_adapter(resumed.as_ref()?, None));
    let saved_classes = resumed.as_ref().map(|saved| saved.config.labels.clone()).filter(|labels| labels.len() > 1);
    let load_options = (flags.device.load_options()?.precision(precision).seed(seed).task(task))
        .class_names(flags.reading.classes.names().or(saved_classes))
        .base_dropout(flags.base_dropout);
    let data = DataFiles::open(&flags.data)?;
    let held_out_data = match &evaluation.eval_data[..] {
        [] => None,
        // A saved run goes on with what it has been scored on.
        locations if trainer.resumes_saved_run() => Some(DataFiles::open_held_out(locations)?),
        locations => Some(data.open_unseen(locations)?),
    };
    let adapter = flags.model.adapter.as_ref().map(|adapter| trainer.starting_adapter(adapter));
    let files = open(flags.model.model.as_deref(), adapter.as_deref(), flags.reading.chat_template.as_deref())?;
    let mut outputs = Outputs::default();
    std::iter::once(&data).chain(&held_out_data).try_for_each(|data| data.protect(&mut outputs))?;
    rewards.iter().for_each(|reward| reward.protect(&mut outputs));
    run.protect(&mut outputs);
    // The text of the settings comes later, but its file is checked before the long load.
    let trainer =
        trainer.sparing(&files, outputs.clone()).described(vec![(run_files::SETTINGS, Vec::new())], Vec::new());
    if !flags.reading.dry_run {
        trainer.check(has_held_out)?;
    }
    let files = flags.adapter.add_tokens.iter().try_fold(files, |files, tokens| files.with_added_tokens(tokens))?;
    let mut model = load_by(&files, load_options.clone(), output, |registry, options| {
        files.load_for_training(registry, options, &data, &data_options)
    })?;
    crate::ops::require_sound(model.device(), model.dtype())?;
    let tokens = files.added_tokens(&model);
    match &files.adapter {
        Some((_, saved)) => flags.adapter.check_against(&saved.config, &tokens)?,
        None => drop(model.inject(&flags.adapter.config(seed).trainable_tokens(tokens))?),
    }

    let whole = Dataset::from_files(&data, &model, &files.checkpoint, &data_options)?;
    let end_tokens = match &resumed {
        Some(saved) if saved.config.trainable_tokens.is_empty() => Vec::new(),
        _ => files.train_end_tokens(&mut model, &whole)?,
    };
    let (objective, data_options) = (whole.objective(), data_options.objective(whole.objective()));
    let trainer = flags.settings.applied_to(trainer.defaults_for(objective));
    let read = |data: &DataFiles| Dataset::from_files(data, &model, &files.checkpoint, &data_options);
    let data_hash = format!("{:016x}", whole.fingerprint());
    if let ([only], false) = (&model.labels()[..], model.task_name().is_some_and(|task| task.head().outputs.is_some()))
    {
        let message = format!("has only the class {only:?}; a classifier needs examples of at least 2");
        return Err(Error::file(&data.name, message));
    }
    let (dataset, held_out) = match evaluation.eval_split {
        Some(share) => whole.split(share, seed).map(|(dataset, held_out)| (dataset, Some(held_out)))?,
        None => (whole, held_out_data.as_ref().map(read).transpose()?),
    };
    let dataset =
        flags.class_weights.iter().try_fold(dataset, |dataset, weights| dataset.with_class_weights(weights))?;
    trainer.check_can_learn(&model, &dataset)?;
    let mut warnings = flags.reading.warnings(std::iter::once(&dataset).chain(&held_out));
    if run.data_hash.as_ref().is_some_and(|earlier| *earlier != data_hash) {
        warnings.push("the data does not give the tokens of the run that these settings are from".to_owned());
    }
    warnings.extend(trainer.warnings(trainer.total_steps(dataset.len())?));
    if objective != Objective::Sft && (flags.base_dropout || has_dropout(&model)) {
        warnings.push(format!("dropout has no effect under {objective}, which compares the probabilities of answers"));
    }
    warnings.iter().for_each(|warning| output.warning(warning));
    if flags.reading.dry_run {
        super::objective_flags::examples(&dataset, &rewards, false)?;
        return eval::preview(&dataset, held_out.as_ref(), &warnings, output).map(|()| None);
    }
    let trainer = match evaluation.save_eval_split.as_ref().zip(held_out.as_ref()) {
        Some((path, held_out)) => {
            files.protect(&mut outputs);
            if model.task().transcribes() {
                outputs.protect(data.questions_for(&model, &data_options)?.clips(), "a file of the data");
            }
            trainer.saving_split(path, (&held_out.records()?, &data), outputs)?
        }
        None => trainer,
    };
    let is_dated = std::iter::once(&dataset).chain(&held_out).any(|data| data.is_dated());
    let companions = |out| files.tokenizer_for(out, flags.reading.chat_template.is_some());
    let mut in_effect = in_effect(flags, &trainer, &model, dataset.len())?;
    in_effect.extend(dataset.settings().into_iter().map(|(name, value)| (name.name().to_owned(), value)));
    in_effect.insert("precision".to_owned(), precision.to_string());
    let settings = run.text(&in_effect, &data_hash, is_dated.then_some(date));
    let names =
        |paths: &[PathBuf]| Vec::from_iter(paths.iter().map(|it| public_name(&it.to_string_lossy()))).join(", ");
    let mut data_in_words =
        vec![("Files", names(&flags.data)), ("Hash", data_hash), ("Training", dataset.stats().to_string())];
    data_in_words.extend(held_out_data.map(|_| ("Held-out files", names(&evaluation.eval_data))));
    data_in_words.extend(held_out.as_ref().map(|held_out| ("Held out", held_out.stats().to_string())));
    let switches =
        [("base-dropout", flags.base_dropout), ("random-crop", flags.random_crop), ("random-flip", flags.random_flip)];
    let trainer = (switches.into_iter().filter(|(_, is_on)| *is_on))
        .fold(trainer, |trainer, (name, _)| trainer.setting(name, true))
        .described(vec![(run_files::SETTINGS, settings.into())], data_in_words)
        .with(flags.class_weights.as_ref(), |trainer, weights| trainer.setting("class-weights", weights))
        .with(flags.out.as_deref().map(companions).transpose()?, Trainer::companions)
        .with(is_dated.then_some(date), |trainer, date| trainer.further_setting(DATE, date))
        .further_setting(
            "the base model's checksum",
            format_args!("{:016x}", files.checkpoint.renamed(model.facts().tensor_name)?.fingerprint()?),
        )
        .setting("the model", identity(&model, &files.checkpoint))
        .with(flags.model.adapter.as_ref(), |trainer, adapter| trainer.setting("adapter", one_spelling(adapter)))
        .with(flags.reading.max_len, |trainer, max_len| trainer.setting("max-len", max_len))
        .setting("quantize", flags.device.quantization_name())
        .setting("dtype", model.dtype().as_str());
    trainer.check(has_held_out)?;
    let (base, data) = ((&model, &files.checkpoint), (&dataset, held_out.as_ref()));
    let estimate = Estimate::new(&trainer, base, data, flags.device.checkpointing)?;
    let job = Job { trainer, model, dataset, held_out, rewards };
    job.describe(&files.checkpoint, output)?;
    if !end_tokens.is_empty() {
        output.note("End token", format!("{} is trained too, since the base never learnt it", listed(&end_tokens)));
    }
    if precision == Precision::Fast {
        output.note("Products", "fast, in 16-bit integers; --precision exact gives f32's numbers");
    }
    memory::report(&estimate, &load_options, job.trainer.settings().batch_size, output);
    Ok(Some(job))
}

/// What the run that goes on has saved.
fn resumed_adapter(flags: &Flags, trainer: &Trainer) -> Option<SavedAdapter> {
    SavedAdapter::open(flags.out.as_ref().filter(|_| trainer.resumes_saved_run())?).ok()
}

/// The values that flags have by default. With them in its file, a run stays the same if a default changes.
fn in_effect(flags: &Flags, trainer: &Trainer, model: &Model, examples: usize) -> Result<BTreeMap<String, String>> {
    let mut values = BTreeMap::from_iter(trainer.all_settings());
    if trainer.settings().steps.is_none() {
        values.insert("epochs".to_owned(), trainer.total_epochs(examples)?.to_string());
    }
    values.insert("dtype".to_owned(), model.dtype().as_str().to_owned());
    values.extend(model.task_name().map(|task| ("task".to_owned(), task.to_string())));
    if let Some(config) = model.adapter_config(DEFAULT_ADAPTER).filter(|_| flags.model.adapter.is_none()) {
        let numbers =
            [("rank", config.rank as f64), ("alpha", config.alpha), ("dropout", config.dropout.map_or(0.0, f64::from))];
        values.extend(numbers.map(|(name, value)| (name.to_owned(), value.to_string())));
    }
    Ok(values)
}

/// The same text for `a`, `./a/` and its full path. It is relative where it can be, so that a project's folder may move.
fn one_spelling(location: &Path) -> String {
    let path = location.canonicalize().unwrap_or_else(|_| location.to_owned());
    let here = Path::new(".").canonicalize().unwrap_or_default();
    path.strip_prefix(here).unwrap_or(&path).display().to_string()
}

/// A hash of a few of the smallest matrices, which is all that the earliest states know of their base.
fn identity(model: &Model, checkpoint: &Checkpoint) -> String {
    const MATRICES: usize = 8;
    let size = |name| checkpoint.shape(name).filter(|shape| shape.len() == 2).map(|shape| (shape[0] * shape[1], name));
    let by_size: BTreeSet<(usize, &str)> = checkpoint.names().filter_map(size).collect();
    let values = |name| checkpoint.tensor(name).ok()?.to_dtype(DType::F32).ok()?.flatten_all().ok()?.to_vec1().ok();
    let values = by_size.iter().take(MATRICES).filter_map(|&(_, name)| values(name)).flatten();
    let mut hash = Fnv(0);
    values.for_each(|value: f32| hash.mix(value.to_bits().into()));
    format!("{} with fingerprint {:016x}", model.architecture(), hash.0)
}
