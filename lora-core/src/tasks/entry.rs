//! The tasks that are linked into the program, without their types.

use std::fmt::Debug;

use super::batch::{Batch, Run};
use super::encoder::Encoder;
use super::example::Example;
use super::inputs::{Input, Inputs};
use super::number::Number;
use super::source::Source;
use super::task::{Decode, Preview, Role, TrainingTask};
use super::{DataOptions, Metric, Prediction, Stats};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::heads::{Head, HeadEntry};
use crate::network::{Loss, Model, Scores};
use crate::records::{DataFiles, Fields};

type Predict = fn(&[&[Input]], &Encoder<'_>) -> Result<Vec<Prediction>>;

/// A [`TrainingTask`] under its id.
#[derive(Debug)]
pub struct TaskEntry {
    pub(crate) id: &'static str,
    before: &'static [&'static str],
    pub(super) head: Head,
    pub(super) unit: &'static str,
    pub(super) lr: f64,
    pub(super) most_epochs: usize,
    pub(super) metrics: &'static [Metric],
    pub(crate) settings: &'static [Number],
    pub(super) fields: &'static [&'static str],
    pub(super) read: fn(&mut Source<'_>) -> Result<Box<dyn Examples>>,
    recognises: fn(&Fields, &DataOptions) -> bool,
    suits: fn(&Checkpoint, &Fields, &DataFiles, &DataOptions) -> bool,
    pub(super) classes: fn(&DataFiles, &DataOptions) -> Result<Vec<String>>,
    pub(super) inputs: fn(&DataFiles, &DataOptions) -> Result<Inputs<Input>>,
    pub(super) predict: Predict,
}

inventory::collect!(TaskEntry);

impl TaskEntry {
    /// What `#[task]` submits.
    pub const fn declared<T: TrainingTask>(id: &'static str, before: &'static [&'static str]) -> Self {
        Self {
            id,
            before,
            head: T::HEAD,
            unit: T::UNIT,
            lr: T::LR,
            most_epochs: T::MOST_EPOCHS,
            metrics: T::METRICS,
            settings: T::SETTINGS,
            fields: T::FIELDS,
            read: |source| T::read(source).map(|(task, all)| Box::new(Typed { task, all }) as _),
            recognises: T::recognises,
            suits: T::suits,
            classes: T::classes,
            inputs: T::inputs,
            predict: T::predict,
        }
    }

    /// What it submits for the loading of models.
    pub const fn head(self) -> HeadEntry {
        HeadEntry(self.id, self.head)
    }

    /// In the order of their ids.
    pub(crate) fn linked() -> Vec<&'static Self> {
        let mut all = Vec::from_iter(inventory::iter::<Self>);
        all.sort_by_key(|entry| (entry.id, entry.fields));
        all
    }

    /// The one that `model` was loaded for.
    pub(super) fn of(model: &Model) -> Result<&'static Self> {
        let is_named = |entry: &Self| model.task_name().is_none_or(|task| task.0 == entry.id);
        let found =
            Vec::from_iter(Self::linked().into_iter().filter(|it| is_named(it) && (it.head.is_run_by)(model.task())));
        match found[..] {
            [only] => Ok(only),
            [] if model.task().transcribes() => Err(Error::invalid("speech needs the `audio` feature of lora-core")),
            [] => Err(Error::invalid("images need the `image` feature of lora-core")),
            [first, ..] => Err(Error::invalid(format!("two tasks have the id {:?}; give one another", first.id))),
        }
    }

    /// The one that `checkpoint` calls for, on data with this first `record`.
    pub(super) fn suiting(
        checkpoint: &Checkpoint,
        record: &Fields,
        files: &DataFiles,
        options: &DataOptions,
    ) -> Option<&'static Self> {
        Self::linked().into_iter().find(|entry| (entry.suits)(checkpoint, record, files, options))
    }

    /// The one that `record` is for: the first that recognises it, unless another that does is to come before.
    pub(super) fn recognising(record: &Fields, options: &DataOptions) -> Option<&'static Self> {
        let all = Vec::from_iter(Self::linked().into_iter().filter(|entry| (entry.recognises)(record, options)));
        all.iter().copied().find(|entry| !all.iter().any(|other| other.before.contains(&entry.id)))
    }
}

/// A task with all the examples that it has read, each known by its index.
pub(super) trait Examples: Debug + Send + Sync {
    fn count(&self) -> usize;
    fn get(&self, index: usize) -> &Example<dyn Debug>;
    fn loss(&self, run: Run<'_>) -> Result<Loss>;
    fn preview(&self, index: usize, decode: Decode<'_>) -> Result<Preview>;
    fn score(&self, outputs: &[(usize, &[f32])], scores: &mut Scores) -> Result<()>;
    fn describe(&self, indices: &[usize], stats: &Stats) -> String;
    fn fingerprint(&self, index: usize, hash: &mut Fnv);
    fn tokens_at_once(&self, indices: &[usize], model: &Model) -> usize;
    fn compares_in_batch(&self) -> bool;
    fn completed(&self, indices: &[usize], model: &Model, role: Role) -> Result<Option<Box<dyn Examples>>>;
}

#[derive(Debug)]
struct Typed<T: TrainingTask> {
    task: T,
    all: Vec<Example<T::Target>>,
}

impl<T: TrainingTask> Typed<T> {
    fn at(&self, indices: &[usize]) -> Vec<&Example<T::Target>> {
        indices.iter().map(|&index| &self.all[index]).collect()
    }
}

impl<T: TrainingTask> Examples for Typed<T> {
    fn count(&self) -> usize {
        self.all.len()
    }

    fn get(&self, index: usize) -> &Example<dyn Debug> {
        &self.all[index]
    }

    fn loss(&self, run: Run<'_>) -> Result<Loss> {
        self.task.loss(&Batch { all: &self.all, run })
    }

    fn preview(&self, index: usize, decode: Decode<'_>) -> Result<Preview> {
        self.task.preview(&self.all[index], decode)
    }

    fn score(&self, outputs: &[(usize, &[f32])], scores: &mut Scores) -> Result<()> {
        self.task.score(&Vec::from_iter(outputs.iter().map(|&(index, own)| (&self.all[index], own))), scores)
    }

    fn describe(&self, indices: &[usize], stats: &Stats) -> String {
        self.task.describe(&self.at(indices), stats)
    }

    fn fingerprint(&self, index: usize, hash: &mut Fnv) {
        self.task.fingerprint(&self.all[index], hash);
    }

    fn tokens_at_once(&self, indices: &[usize], model: &Model) -> usize {
        self.task.tokens_at_once(&self.at(indices), model)
    }

    fn compares_in_batch(&self) -> bool {
        self.task.compares_in_batch()
    }

    fn completed(&self, indices: &[usize], model: &Model, role: Role) -> Result<Option<Box<dyn Examples>>> {
        match self.task.completed(&self.at(indices), model, role)? {
            Some((_, all)) if all.len() != indices.len() => {
                Err(Error::invalid("a task must complete each example once"))
            }
            completed => Ok(completed.map(|(task, all)| Box::new(Self { task, all }) as _)),
        }
    }
}
