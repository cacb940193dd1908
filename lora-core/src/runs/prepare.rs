//! The recipe of a run: from its spec to a trainer, a model and data sets.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use candle_core::DType;

use super::job::{Job, Trained};
use super::loading::{Warn, data_warnings, load_by, open};
use super::machine::Machine;
use super::new_adapter::NewAdapter;
use super::numbers::Numbers;
use super::samples::Probes;
use super::settings::{Purpose, Rewards, Sources, rows};
use super::spec::RunSpec;
use super::teaching::{TeacherFiles, Teaching};
use crate::adapter::{SavedAdapter, TrainedRecords, public_name};
use crate::checkpoint::{Checkpoint, LoadOptions};
use crate::error::{Error, Result};
use crate::format::PromptFormat;
use crate::hash::Fnv;
use crate::model::{LoraOps, has_dropout};
use crate::network::Model;
use crate::open::ModelFiles;
use crate::outputs::{Outputs, run_files};
use crate::records::DataFiles;
use crate::setting::{
    ADAPTER, ALLOW_OVERLAP, ALPHA, DRY_RUN, EVAL_DATA, EVAL_SPLIT, Kind, LR, SAVE_EVAL_SPLIT, Table, Word,
};
use crate::tasks::{DataOptions, Dataset, Objective, Records};
use crate::train::identity::{self, RunIdentity};
use crate::train::{Cluster, Step, Trainer};
use crate::{heads, ops, terminal};

impl RunSpec {
    /// Does what `lora train` does with these settings, and calls `on_step` after each update. Warnings go to standard
    /// error. It needs no `out`, and then writes nothing.
    pub fn run(&self, mut on_step: impl FnMut(&Step)) -> Result<Trained> {
        if self.table::<Purpose>()?.dry_run {
            return Err(Error::setting(DRY_RUN, "is for the command; a program has `Dataset::preview`"));
        }
        let cluster = Cluster::join()?;
        let warn = |warning: &str| {
            if cluster.rank() == 0 {
                terminal::warn(warning);
            }
        };
        let mut run = Checked::new(self.clone(), &cluster, &warn)?;
        cluster.agree(run.make_ready())?;
        run.fitted.iter().for_each(|fitted| warn(fitted));
        let report = run.job.train(&mut on_step)?;
        Ok(Trained { model: run.job.model, report, spec: run.spec })
    }
}

/// A run whose model and data have been loaded and checked. It has written nothing.
pub(crate) struct Checked {
    pub(crate) job: Job,
    pub(crate) files: ModelFiles,
    pub(crate) loading: LoadOptions,
    /// Those about its data and its settings.
    pub(crate) warnings: Vec<String>,
    /// The end tokens that it trains too.
    pub(crate) end_tokens: Vec<String>,
    /// What was done to make it fit in memory.
    pub(crate) fitted: Option<String>,
    pub(crate) is_dry: bool,
    pub(super) spec: RunSpec,
    data: DataFiles,
    reading: DataOptions,
    pub(super) outputs: Outputs,
    trained: TrainedRecords,
}

impl Checked {
    /// Every rank gets an error if one does.
    pub(crate) fn new(spec: RunSpec, cluster: &Cluster, warn: Warn<'_>) -> Result<Self> {
        let start = spec.completed().and_then(|spec| {
            let trainer = Trainer::new().with_settings(spec.table()?).cluster(cluster);
            Ok((spec.table::<Sources>()?.out.iter().fold(trainer, Trainer::out), spec.table::<Machine>()?, spec))
        });
        let (trainer, machine, mut spec) = cluster.agree(start)?;
        // A run that goes on keeps the date and the precision of its start.
        let saved = trainer.saved_settings()?;
        let kept = |name| saved.as_ref().and_then(|saved| saved.get(name));
        let now = || chrono::Local::now().to_rfc3339();
        spec.date = Some(kept(identity::DATE).map(str::to_owned).or(spec.date).unwrap_or_else(now));
        let precision = kept(identity::PRECISION).and_then(|name| Word::parse(name.as_ref()).ok());
        let precision = if saved.is_some() { precision.unwrap_or_default() } else { machine.fastest_precision() };
        spec.derive(&Machine { precision: Some(precision), ..machine });
        let mut reading = DataOptions::default();
        reading.format = kept(identity::FORMAT).map(|_| PromptFormat::AsWritten);
        spec.derive(&reading);
        // It also keeps the defaults of its start, which another release may have chosen.
        for setting in [LR].into_iter().chain(spec.get(ADAPTER.name()).is_none().then_some(ALPHA)) {
            let number = kept(setting.name()).and_then(|word| word.parse::<f64>().ok());
            number.into_iter().for_each(|number| spec.derive_word(setting, &number.word().to_string_lossy()));
        }
        kept(ALLOW_OVERLAP.name()).into_iter().for_each(|word| spec.derive_word(ALLOW_OVERLAP, word));
        cluster.agree(Self::load(spec, trainer, saved.as_ref(), warn))
    }

    fn load(mut spec: RunSpec, trainer: Trainer, saved: Option<&RunIdentity>, warn: Warn<'_>) -> Result<Self> {
        let (sources, purpose, machine): (Sources, Purpose, Machine) = (spec.table()?, spec.table()?, spec.table()?);
        let (new_adapter, seed) = (spec.table::<NewAdapter>()?, trainer.settings().seed);
        let has_held_out = check_sources(&sources)?;
        if !purpose.dry_run {
            trainer.check_settings(has_held_out)?;
        }
        let mut reading = spec.table::<Numbers>()?.added_to(spec.table()?);
        (reading.date, reading.keeps_records, reading.is_for_training) =
            (spec.date.clone(), sources.save_eval_split.is_some(), true);
        let (reading, rewards) = spec.table::<Rewards>()?.parsed(reading, &machine)?;
        // A run goes on with its task and its classes, whatever its data would be taken for now.
        let resumed =
            sources.out.as_ref().filter(|_| trainer.resumes_saved_run()).and_then(|out| SavedAdapter::open(out).ok());
        let task = purpose.task.or_else(|| heads::task_of_adapter(resumed.as_ref()?, None));
        let saved_classes = resumed.as_ref().map(|saved| saved.config.labels.clone()).filter(|labels| labels.len() > 1);
        let loading = machine.load_options()?.seed(seed).task(task).base_dropout(sources.base_dropout);
        let mut loading = loading.class_names(purpose.classes().or(saved_classes));

        let data = DataFiles::open(&sources.data)?;
        let held_out_data = match &sources.eval_data[..] {
            [] => None,
            // A saved run goes on with what it has been scored on.
            locations if trainer.resumes_saved_run() => Some(DataFiles::open_held_out(locations)?),
            locations => Some(data.open_unseen(locations)?),
        };
        let adapter = sources.adapter.as_ref().map(|adapter| trainer.starting_adapter(adapter));
        let files = open(sources.model.as_deref(), adapter.as_deref(), purpose.chat_template.as_deref())?;
        let teacher = spec.table::<Teaching>()?.open(&files, &mut loading)?;
        let reading = reading.recalling(&TeacherFiles::usage(teacher.as_ref(), &files), &data);
        let mut outputs = Outputs::default();
        teacher.iter().for_each(|teacher| teacher.protect(&mut outputs));
        reading.protect(&mut outputs)?;
        std::iter::once(&data).chain(&held_out_data).try_for_each(|data| data.protect(&mut outputs))?;
        rewards.iter().for_each(|reward| reward.protect(&mut outputs));
        spec.protect(sources.out.as_deref(), &mut outputs);
        // The text of the settings comes later, but its file is checked before the long load.
        let trainer =
            trainer.sparing(&files, outputs.clone()).described(vec![(run_files::SETTINGS, Vec::new())], Vec::new());
        if !purpose.dry_run {
            trainer.check(has_held_out)?;
        }

        let files =
            if new_adapter.add_tokens.is_empty() { files } else { files.with_added_tokens(&new_adapter.add_tokens)? };
        // A run on text alone need not hold a tower, unless that would lose a part of its adapter.
        let has_tower = files.checkpoint.config().is_some_and(|config| config["vision_config"].is_object());
        let is_text_only = has_tower
            && files.adapter.is_none()
            && !std::iter::once(&data).chain(&held_out_data).any(|data| reading.may_find_images(data));
        let loading = LoadOptions { is_text_only, ..loading };
        let mut model = load_by(&files, loading.clone(), warn, |registry, options| {
            files.load_for_training(registry, options, &data, &reading)
        })?;
        ops::require_sound(model.device(), model.dtype())?;
        let reading =
            teacher.iter().try_fold(reading, |reading, teacher| teacher.teaching(reading, is_text_only, warn))?;
        let trainer = match teacher.filter(|_| !purpose.dry_run) {
            Some(teacher) => trainer.setting("the teacher's checksum", format_args!("{:016x}", teacher.checksum()?)),
            None => trainer,
        };
        let tokens = files.added_tokens(&model);
        if let Some((_, saved)) = &files.adapter {
            new_adapter.check_against(&saved.config, &tokens)?;
        } else {
            model.inject(&new_adapter.config().seed(seed).trainable_tokens(tokens))?;
            spec.derive(&new_adapter.with_defaults());
        }

        let whole = Dataset::from_files(&data, &model, &files.checkpoint, &reading)?;
        let end_tokens = match &resumed {
            Some(saved) if saved.config.trainable_tokens.is_empty() => Vec::new(),
            _ => files.train_end_tokens(&mut model, &whole)?,
        };
        if let ([only], None) = (&model.labels()[..], model.task_name().and_then(|task| task.head().outputs)) {
            let why = format!("has only the class {only:?}; a classifier needs examples of at least 2");
            return Err(Error::file(&data.name, why));
        }
        let (objective, data_hash) = (whole.objective(), format!("{:016x}", whole.fingerprint()));
        // Held-out data is read as the rest was, whatever it would be taken for by itself.
        let mut as_read =
            whole.numbers().fold(reading.clone().objective(objective), |all, (it, value)| all.number(it.name(), value));
        as_read.format_of_training = Some(whole.format().clone());
        let read = |data: &DataFiles| Dataset::from_files(data, &model, &files.checkpoint, &as_read);
        let split = if sources.allow_overlap { Dataset::split_by_record } else { Dataset::split };
        let (dataset, held_out) = match sources.eval_split {
            Some(share) => split(&whole, share, seed).map(|(dataset, held_out)| (dataset, Some(held_out)))?,
            None => (whole, held_out_data.as_ref().map(read).transpose()?),
        };
        let mut trained = adapter.as_deref().map(TrainedRecords::of).transpose()?.unwrap_or_default();
        trained.add(dataset.record_hashes());
        let (held_out, overlap) =
            match held_out.as_ref().filter(|_| !sources.allow_overlap).map(|it| it.without(&trained)) {
                Some((unseen, _, warning)) => (Some(unseen), warning),
                None => (held_out, None),
            };
        let (dataset, held_out) =
            (dataset.for_training(&model)?, held_out.map(|it| it.for_scoring(&model)).transpose()?);
        let dataset = sources.class_weights.iter().try_fold(dataset, |all, weights| all.with_class_weights(weights))?;
        let trainer = saved.into_iter().fold(trainer.tuned_for(&model, &dataset), Trainer::with_length_of);
        let trainer = trainer.clone().with_settings(spec.applied_to(trainer.settings().clone())?);
        trainer.check_can_learn(&model, &dataset)?;

        let all = Vec::from_iter(std::iter::once(&dataset).chain(&held_out));
        let mut warnings = data_warnings(&all, purpose.chat_template.is_some());
        warnings.extend(overlap);
        if spec.data_hash.replace(data_hash.clone()).is_some_and(|earlier| earlier != data_hash) {
            warnings.push("the data does not give the tokens of the run that these settings are from".to_owned());
        }
        warnings.extend(trainer.warnings(trainer.total_steps(dataset.len())?));
        if objective.records() != Records::Supervised && (sources.base_dropout || has_dropout(&model)) {
            warnings
                .push(format!("dropout has no effect under {objective}, which compares the probabilities of answers"));
        }
        warnings.iter().for_each(|warning| warn(warning));
        spec.date = spec.date.filter(|_| all.iter().any(|dataset| dataset.is_dated()));

        let shown = (held_out.as_ref().unwrap_or(&dataset), held_out_data.as_ref().unwrap_or(&data));
        let probes = (sources.out.is_some() && !purpose.dry_run)
            .then(|| Probes::of(shown, (&model, &files.checkpoint), &as_read, held_out.is_some()))
            .flatten();
        let job = Job { trainer, model, dataset, held_out, rewards, checkpointing: machine.checkpointing, probes };
        let (is_dry, fitted) = (purpose.dry_run, None);
        Ok(Self { job, files, loading, warnings, end_tokens, fitted, is_dry, spec, data, reading, outputs, trained })
    }

    /// Tells the trainer what to write, and what must stay the same if the run is resumed.
    pub(crate) fn make_ready(&mut self) -> Result<()> {
        self.derive_settings()?;
        let (Job { model, dataset, held_out, .. }, files) = (&self.job, &self.files);
        let (sources, mut trainer) = (self.spec.table::<Sources>()?, self.job.trainer.clone());
        if let Some((path, held_out)) = sources.save_eval_split.as_ref().zip(held_out.as_ref()) {
            files.protect(&mut self.outputs);
            if model.task().transcribes() || dataset.usage().has_images {
                self.outputs.protect(self.data.questions_for(model, &self.reading)?.media(), "a file of the data");
            }
            trainer = trainer.saving_split(path, (&held_out.records()?, &self.data), self.outputs.clone())?;
        }
        if let Some(out) = &sources.out {
            let tokenizer = files.tokenizer_for(out, self.spec.table::<Purpose>()?.chat_template.is_some())?;
            trainer = trainer.companions(tokenizer.into_iter().chain(self.trained.file()).collect());
        }
        let names =
            |paths: &[PathBuf]| Vec::from_iter(paths.iter().map(|it| public_name(&it.to_string_lossy()))).join(", ");
        let data_in_words = [
            ("Files", Some(names(&sources.data))),
            ("Teacher", self.spec.table::<Teaching>()?.teacher.map(|teacher| names(&[teacher]))),
            ("Hash", self.spec.data_hash.clone()),
            ("Training", Some(dataset.stats().to_string())),
            ("Held-out files", Some(names(&sources.eval_data)).filter(|names| !names.is_empty())),
            ("Held out", held_out.as_ref().map(|held_out| held_out.stats().to_string())),
        ];
        let data_in_words = data_in_words.into_iter().filter_map(|(name, text)| Some((name, text?))).collect();
        trainer = trainer.described(vec![(run_files::SETTINGS, self.spec.text()?.into())], data_in_words);

        let (adapter, machine) = (self.spec.table::<NewAdapter>()?, self.spec.table::<Machine>()?);
        let others = [
            self.spec.table::<Purpose>()?.values(),
            self.spec.table::<Rewards>()?.values(),
            self.spec.table::<Teaching>()?.values(),
            adapter.values(),
        ];
        let values = [sources.values(), self.reading.values(), machine.values()].into_iter().chain(others).flatten();
        for (row, value) in values.filter(|(row, _)| row.is_compared()) {
            trainer = match row.kind {
                Kind::Path => trainer.setting(&row.name, one_spelling(value.as_ref())),
                _ => trainer.public_setting(row.setting(), value),
            };
        }
        if self.reading.format == Some(PromptFormat::AsWritten) {
            trainer = trainer.setting(identity::FORMAT, "as-written");
        }
        let checksum = files.checkpoint.renamed(model.facts().tensor_name)?.fingerprint()?;
        trainer = self.spec.date.iter().fold(trainer, |trainer, date| trainer.setting(identity::DATE, date));
        trainer = trainer.setting(identity::BASE_CHECKSUM, format_args!("{checksum:016x}"));
        self.job.trainer = trainer.setting("the model", model_in_words(model, &files.checkpoint));
        (self.job.trainer.watches_trend, self.job.trainer.starts_from_base) = (true, files.adapter.is_none());
        self.fitted = self.job.fit_in_memory(&files.checkpoint)?;
        // Answering takes a tokenizer and caches, for which there may be no room.
        self.job.probes.take_if(|_| self.fitted.is_some());
        self.job.trainer.check(self.job.held_out.is_some())
    }

    /// With its defaults in its file, a run stays the same if a default changes.
    fn derive_settings(&mut self) -> Result<()> {
        let Job { trainer, model, dataset, .. } = &self.job;
        self.spec.derive(&trainer.settings_for(dataset.len())?);
        self.spec.derive(&Purpose { task: model.task_name(), ..Purpose::default() });
        self.spec.derive(&Numbers::of(dataset));
        if dataset.objective() != Objective::Sft {
            self.spec.derive(&DataOptions::default().objective(dataset.objective()));
        }
        Ok(())
    }
}

/// Returns whether any data is held out.
fn check_sources(sources: &Sources) -> Result<bool> {
    let mut names = BTreeSet::new();
    if let Some(twice) = rows().into_iter().find(|row| !names.insert(&row.name)) {
        return Err(Error::setting(
            twice.setting(),
            "is declared by a task or an objective, but every run has it; rename that",
        ));
    }
    match (&sources.eval_data[..], sources.eval_split) {
        ([_, ..], Some(_)) => Err(Error::setting(EVAL_SPLIT, format!("cannot be used with {EVAL_DATA}; choose one"))),
        (_, None) if sources.save_eval_split.is_some() => {
            Err(Error::setting(SAVE_EVAL_SPLIT, format!("needs {EVAL_SPLIT}")))
        }
        (files, share) => Ok(!files.is_empty() || share.is_some()),
    }
}

/// The same text for `a`, `./a/` and its full path. It is relative where it can be, so that a project's folder may move.
fn one_spelling(location: &Path) -> String {
    let path = location.canonicalize().unwrap_or_else(|_| location.to_owned());
    let here = Path::new(".").canonicalize().unwrap_or_default();
    path.strip_prefix(here).unwrap_or(&path).display().to_string()
}

/// Its architecture, and a hash of a few of its smallest matrices.
fn model_in_words(model: &Model, checkpoint: &Checkpoint) -> String {
    const MATRICES: usize = 8;
    let size = |name| checkpoint.shape(name).filter(|shape| shape.len() == 2).map(|shape| (shape[0] * shape[1], name));
    let by_size: BTreeSet<(usize, &str)> = checkpoint.names().filter_map(size).collect();
    let values = |name| checkpoint.tensor(name).ok()?.to_dtype(DType::F32).ok()?.flatten_all().ok()?.to_vec1().ok();
    let values = by_size.iter().take(MATRICES).filter_map(|&(_, name)| values(name)).flatten();
    let mut hash = Fnv(0);
    values.for_each(|value: f32| hash.mix(value.to_bits().into()));
    format!("{} with fingerprint {:016x}", model.architecture(), hash.0)
}
