//! Texts as tokens with their targets, and what a model makes of them.

use std::fmt::Debug;
use std::panic::{RefUnwindSafe, UnwindSafe};

use candle_core::Tensor;
use serde_json::Value;

use super::records::{Content, Names};
use super::{Head, classifier};
use crate::config::{TaskName, Usage};
use crate::error::Result;
use crate::hash::Fnv;
use crate::network::{Loss, Model, Outcome, Pass, TextClassifier, Verdict};
use crate::records::values::Refusal;
use crate::records::{Columns, DataFile, DataFiles, Fields, Place, Record, Warnings};
use crate::setting::{ENCODING, LABEL_FIELD, MAX_LEN, PAIR_FIELD, TEXT_FIELD};
use crate::tasks::classes::ClassIds;
use crate::tasks::kind::{Examples, Input, Origin, Reading, Size};
use crate::tasks::prediction::rows;
use crate::tasks::sequences::{Encoding, RecordReader, Sequence, Sequences, pack};
use crate::tasks::{DataOptions, Prediction, Stats};
use crate::tokenizer::Tokenizer;

/// What a task has the model give to a text. Each target is a list of numbers that is not empty, in its own coding.
pub(in crate::tasks) trait Target: Head + Debug + Send + UnwindSafe + RefUnwindSafe + Sized {
    /// The flags that only it heeds.
    const FLAGS: &'static [crate::Setting] = &[];

    /// Whether a label can be for no other task.
    fn recognises(_label: &Value) -> bool {
        false
    }

    fn classes_in(files: &DataFiles, options: &DataOptions) -> Result<Vec<String>>;

    /// For a model with these classes, and for these files if there are any.
    fn new(classes: Vec<String>, files: Option<&DataFiles>, options: &DataOptions) -> Result<Self>;

    /// `input` is the field that the target belongs to.
    fn read(
        &self,
        record: &Record<'_>,
        file: &DataFile,
        options: &DataOptions,
        input: &str,
    ) -> Result<Vec<u32>, Refusal>;

    fn loss(&self, logits: &Tensor, targets: &[&[u32]]) -> Result<Loss>;

    fn judge(&self, _outcomes: &[Outcome]) -> Verdict {
        Verdict::default()
    }

    fn prediction(&self, logits: Vec<f32>) -> Prediction;

    fn show(&self, target: &[u32]) -> String;

    /// Such as `in 3 classes`.
    fn describe(&self, targets: &[&[u32]]) -> String;

    /// The classes, if each target is one of them.
    fn one_of(&self) -> Option<&ClassIds> {
        None
    }
}

struct Reader<'a, T> {
    names: Names<'a>,
    options: &'a DataOptions,
    target: &'a T,
}

impl<T: Target> RecordReader for Reader<'_, T> {
    type Parsed = (Content, Vec<u32>);

    fn parse(&self, record: &Record<'_>, file: &DataFile, place: Place) -> Result<Self::Parsed, Refusal> {
        if matches!(place, Place::Document) {
            return Err("is plain text, but a classifier needs records with a \"text\" and a \"label\"".to_owned());
        }
        Ok((self.names.content(record)?, self.target.read(record, file, self.options, self.names.text())?))
    }

    fn encode(
        &self,
        encoding: &Encoding<'_>,
        (content, target): &Self::Parsed,
        _: &mut Vec<String>,
    ) -> Result<Vec<Sequence>> {
        Ok(vec![content.encode(target.clone(), (encoding.reading.model, encoding.max_len), || encoding.tokenizer())?])
    }
}

impl<T> Columns for Reader<'_, T> {
    fn is_wanted(&self, name: &str) -> bool {
        self.names.is_wanted(name)
    }

    fn make_a_record(&self, names: &[String]) -> bool {
        self.names.make_a_record(names)
    }
}

#[derive(Debug)]
pub(super) struct Texts<T> {
    sequences: Sequences,
    target: T,
    usage: Usage,
}

impl<T: Target> Texts<T> {
    pub(super) fn read(files: &DataFiles, reading: Reading<'_>, warnings: &mut Warnings) -> Result<Self> {
        let (options, target) = (reading.options, T::new(reading.model.labels(), Some(files), reading.options)?);
        let reader = Reader { names: Names::new(options), options, target: &target };
        let sequences = Sequences::read(files, reading, &reader, warnings)?;
        let flags = [MAX_LEN, ENCODING, TEXT_FIELD, PAIR_FIELD, LABEL_FIELD];
        options.warn_of_idle(&[&flags, T::FLAGS].concat(), warnings);
        let DataOptions { text_field, label_field, pair_field, .. } = options.clone();
        let has_pairs = sequences.all.iter().all(|sequence| !sequence.extra.is_empty());
        let task = Some(T::TASK).filter(|&task| task != TaskName::Classify);
        let usage = Usage { text_field, label_field, pair_field, has_pairs, task, ..Usage::default() };
        Ok(Self { sequences, target, usage })
    }

    fn targets(&self, indices: &[usize]) -> Vec<&[u32]> {
        indices.iter().map(|&index| &self.sequences.all[index].targets[..]).collect()
    }
}

impl<T: Target> Examples for Texts<T> {
    fn counts(&self) -> (usize, usize) {
        self.sequences.counts()
    }

    fn size(&self, index: usize) -> Size {
        Size { supervised: 1, ..self.sequences.all[index].size() }
    }

    fn feed(&self, index: usize, hash: &mut Fnv) {
        self.sequences.all[index].feed(hash);
    }

    fn loss(&self, model: &Model, batch: &[usize], checkpointing: bool) -> Result<Option<Loss>> {
        let Some(classifier) = classifier(model).filter(|_| model.task_name() == Some(T::TASK)) else {
            return Ok(None);
        };
        let sequences = Vec::from_iter(batch.iter().map(|&index| &self.sequences.all[index]));
        self.target
            .loss(&logits(classifier, &sequences, model, &model.pass(checkpointing))?, &self.targets(batch))
            .map(Some)
    }

    fn judge(&self, outcomes: &[Outcome]) -> Result<Verdict> {
        Ok(self.target.judge(outcomes))
    }

    fn preview(&self, indices: &[usize]) -> Result<Vec<[String; 2]>> {
        let decode = self.sequences.decoder()?;
        let show = |&index: &usize| {
            let Sequence { ids, targets, .. } = &self.sequences.all[index];
            Ok([format!(": {} tokens", ids.len()), format!("{} ⟦{}⟧", decode(ids)?, self.target.show(targets))])
        };
        indices.iter().map(show).collect()
    }

    fn describe(&self, indices: &[usize], stats: &Stats) -> String {
        self.sequences.describe(stats, &format!(" {}", self.target.describe(&self.targets(indices))), "")
    }

    fn origin(&self) -> Origin {
        Origin { is_interpreted: true, ..Origin::default() }
    }

    fn usage(&self) -> Usage {
        self.usage.clone()
    }

    fn classes(&self) -> Option<(Vec<String>, Vec<u32>)> {
        Some((self.target.one_of()?.names().to_vec(), self.sequences.all.iter().map(|it| it.targets[0]).collect()))
    }

    fn records(&self, indices: &[usize], files: &DataFiles, options: &DataOptions) -> Result<Vec<Fields>> {
        let found = self.sequences.records(indices, files, &Names::new(options), options)?;
        // A number may have had its name from the file that it leaves.
        let named = |(index, mut fields): (usize, Fields)| {
            let name = self.target.one_of().map(|classes| classes.name(self.sequences.all[index].targets[0]));
            let label = fields.get_mut(options.label_field.as_deref().unwrap_or("label")).filter(|it| it.is_number());
            if let Some((label, name)) = label.zip(name.filter(|name| name.parse::<f64>().is_err())) {
                *label = name.into();
            }
            fields
        };
        Ok(found.into_iter().map(named).collect())
    }
}

fn logits(classifier: &dyn TextClassifier, batch: &[&Sequence], model: &Model, pass: &Pass) -> Result<Tensor> {
    let (ids, pass) = pack(batch.iter().map(|sequence| &sequence.ids[..]), pass, model.device())?;
    let types = batch.iter().flat_map(|it| (0..it.ids.len()).map(|at| it.extra.get(at).copied().unwrap_or(0)));
    let types = types.clone().any(|it| it != 0).then(|| Tensor::from_iter(types, model.device())).transpose()?;
    Ok(classifier.logits(&ids, &pass.with_token_types(types))?)
}

pub(super) fn predict<T: Target>(batches: &[&[Input<'_>]], reading: Reading<'_>) -> Result<Vec<Prediction>> {
    let Reading { model, checkpoint, options } = reading;
    let Some(classifier) = classifier(model) else { return Ok(Vec::new()) };
    let (tokenizer, max_len) = (Tokenizer::required(checkpoint)?, options.token_limit(classifier.context_len()));
    let (target, mut predictions) = (T::new(model.labels(), None, options)?, Vec::new());
    for batch in batches {
        let encode = |&(text, pair): &Input<'_>| {
            Content::Texts(text.to_owned(), pair.map(str::to_owned))
                .encode(Vec::new(), (model, max_len), || Ok(&tokenizer))
        };
        let sequences = batch.iter().map(encode).collect::<Result<Vec<_>>>()?;
        let logits = rows(&logits(classifier, &Vec::from_iter(&sequences), model, &Pass::default())?)?;
        predictions.extend(
            logits.into_iter().zip(sequences).map(|(logits, it)| target.prediction(logits).having_lost(it.lost)),
        );
    }
    Ok(predictions)
}
