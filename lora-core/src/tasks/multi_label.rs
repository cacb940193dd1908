//! Multi-label classification: any number of labels for each text, or pair of texts.

use std::collections::{BTreeMap, BTreeSet};

use candle_core::{DType, Tensor};
use lora_derive::task;
use serde_json::{Value, json};

use super::classes::{self, Census, labels};
use super::prediction::{Answer, rows, sigmoid};
use super::text_fields::Names;
use super::{
    Batch, DataOptions, Decode, Encoder, Example, Input, Metric, Prediction, Preview, Source, Stats, TrainingTask,
    labelled_texts,
};
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::heads::{ClassIds, Head, normalised};
use crate::network::{ClassScore, F1, Loss, Scores};
use crate::ops::log_sigmoid;
use crate::records::values::{self, Refusal};
use crate::records::{DataFiles, Fields, Record};
use crate::setting::{LABEL_FIELD, THRESHOLD};
use crate::terminal::{counted, quoted};

#[derive(Debug)]
struct MultiLabel {
    classes: ClassIds,
    threshold: f64,
}

#[task(id = "multi-label")]
impl TrainingTask for MultiLabel {
    /// The labels' ids, sorted.
    type Target = Vec<u32>;

    const HEAD: Head = Head::LABELS;
    const METRICS: &[Metric] = classes::METRICS;

    fn read(source: &mut Source<'_>) -> Result<(Self, Vec<Example<Vec<u32>>>)> {
        let (task, options) = (Self::new(&source.encoder)?, source.encoder.options);
        let (_, is_multi_hot) = survey(source.files, options)?;
        source.heeded.insert(THRESHOLD);
        let examples = labelled_texts::examples(source, |record, text| task.ids(record, options, text, is_multi_hot))?;
        Ok((task, examples))
    }

    /// The mean binary cross-entropy over all labels.
    fn loss(&self, batch: &Batch<'_, Vec<u32>>) -> Result<Loss> {
        let logits = batch.outputs()?.to_dtype(DType::F32)?;
        let (values, count) = (rows(&logits)?, logits.dim(1)? as u32);
        let sign = |ids: &Vec<u32>, id| if ids.binary_search(&id).is_ok() { 1_f32 } else { -1.0 };
        let signs = batch.examples().flat_map(|example| (0..count).map(|id| sign(&example.target, id)));
        let signs = Tensor::from_iter(signs, logits.device())?.reshape(logits.shape())?;
        let correct = batch.examples().zip(&values).filter(|(it, logits)| it.target == self.chosen(logits)).count();
        Ok(Loss::from(log_sigmoid(&(logits * signs)?)?.mean_all()?.neg()?).correct(correct).outputs(values))
    }

    fn preview(&self, example: &Example<Vec<u32>>, decode: Decode<'_>) -> Result<Preview> {
        labelled_texts::preview(example, &self.names(&example.target).join(", "), decode)
    }

    fn score(&self, outputs: &[(&Example<Vec<u32>>, &[f32])], scores: &mut Scores) -> Result<()> {
        let mut counts = vec![[0; 3]; self.classes.names().len()];
        for (Example { target: wanted, .. }, logits) in outputs {
            let chosen = self.chosen(logits);
            let right = Vec::from_iter(chosen.iter().copied().filter(|id| wanted.binary_search(id).is_ok()));
            for (kind, ids) in [&right, &chosen, wanted].into_iter().enumerate() {
                ids.iter().for_each(|&id| counts[id as usize][kind] += 1);
            }
        }
        let each = counts.iter().map(|&[right, given, count]| ClassScore::new(right, given, count));
        // For each label, the true answer by the given one, with "no" first.
        let matrix = |&[right, given, count]: &[usize; 3]| {
            json!([[outputs.len() + right - given - count, given - right], [count - right, right]])
        };
        scores.metrics.insert(F1.to_owned(), each.clone().map(|score| score.f1).sum::<f64>() / counts.len() as f64);
        scores.classes = self.classes.names().iter().cloned().zip(each).collect();
        scores.confusion = Some(counts.iter().map(matrix).collect());
        Ok(())
    }

    fn describe(&self, examples: &[&Example<Vec<u32>>], stats: &Stats) -> String {
        let labels = counted(BTreeSet::from_iter(examples.iter().flat_map(|it| &it.target)).len(), "label");
        let bare = examples.iter().filter(|example| example.target.is_empty()).count();
        stats.with_details(&format!(" with any of {labels} ({bare} with none)"), "")
    }

    fn recognises(record: &Fields, options: &DataOptions) -> bool {
        values::find(record, labels::field(record, options)).is_some_and(is_list)
    }

    fn classes(files: &DataFiles, options: &DataOptions) -> Result<Vec<String>> {
        Ok(survey(files, options)?.0)
    }

    fn predict(batches: &[&[Input]], encoder: &Encoder<'_>) -> Result<Vec<Prediction>> {
        let task = Self::new(encoder)?;
        let prediction = |logits: Vec<f32>| Prediction::new(Answer::Labels(task.names(&task.chosen(&logits))), logits);
        labelled_texts::predict(batches, encoder, prediction)
    }

    fn fingerprint(&self, example: &Example<Vec<u32>>, hash: &mut Fnv) {
        example.add_to(hash, [example.target.len() as u32].into_iter().chain(example.target.iter().copied()));
    }
}

impl MultiLabel {
    fn new(encoder: &Encoder<'_>) -> Result<Self> {
        let threshold = encoder.options.threshold.unwrap_or(0.5);
        if !(threshold > 0.0 && threshold < 1.0) {
            return Err(Error::setting(THRESHOLD, format!("must be between 0 and 1, such as 0.5, not {threshold}")));
        }
        Ok(Self { classes: ClassIds::new(encoder.model.labels()), threshold })
    }

    /// `input` is the field that the labels belong to. A multi-hot record has a 0 or a 1 for every label.
    fn ids(
        &self,
        record: &Record<'_>,
        options: &DataOptions,
        input: &str,
        is_multi_hot: bool,
    ) -> Result<Vec<u32>, Refusal> {
        let (name, count) = (labels::field(record.fields, options), self.classes.names().len());
        let entries = match values::find(record.fields, name) {
            Some(Value::Null) => Vec::new(),
            _ => entries(name, record.require(name, LABEL_FIELD, [input, name])?)?,
        };
        if is_multi_hot && entries.is_empty() {
            record.lacks(name);
        }
        let ids: BTreeSet<u32> = if !is_multi_hot {
            let id = |entry: &String| labels::id(record, entry, record.class_names(name), &self.classes);
            entries.iter().map(id).collect::<Result<_, _>>()?
        } else if entries.len() == count && entries.iter().all(|entry| entry == "0" || entry == "1") {
            (0..).zip(&entries).filter(|(_, entry)| *entry == "1").map(|(id, _)| id).collect()
        } else {
            return Err(format!(
                "{} must have a 0 or a 1 for each of {}, or name them",
                quoted(name),
                counted(count, "label")
            ));
        };
        Ok(ids.into_iter().collect())
    }

    fn chosen(&self, logits: &[f32]) -> Vec<u32> {
        (0..).zip(logits).filter(|&(_, &logit)| sigmoid(logit) > self.threshold).map(|(id, _)| id).collect()
    }

    fn names(&self, ids: &[u32]) -> Vec<String> {
        ids.iter().map(|&id| self.classes.name(id).to_owned()).collect()
    }
}

fn is_list(value: &Value) -> bool {
    value.is_array()
        || value.as_str().is_some_and(|cell| cell.trim_start().starts_with('[') && values::texts("", value).is_ok())
}

/// The entries of a list, or of a cell that joins them.
fn entries(name: &str, value: &Value) -> Result<Vec<String>, Refusal> {
    let entries = match value {
        Value::Null => Vec::new(),
        _ if is_list(value) => values::texts(name, value)?,
        _ => values::text(name, value)?.split(labels::JOINERS).map(str::to_owned).collect(),
    };
    Ok(entries.iter().map(|entry| normalised(entry)).filter(|entry| !entry.is_empty()).collect())
}

/// The labels in the files, and whether those hold a 0 or a 1 for each.
fn survey(files: &DataFiles, options: &DataOptions) -> Result<(Vec<String>, bool)> {
    // For each length of a list, how many have it. Beside that, how many lists hold only shares.
    let (mut lengths, mut of_shares) = (BTreeMap::<usize, usize>::new(), 0);
    let is_share = |name: &String| name.parse().is_ok_and(|share| (0.0..=1.0).contains(&share));
    let census = Census::of(files, &Names::new(options), options, |record| {
        let name = labels::field(record.fields, options);
        let entries = entries(name, values::find(record.fields, name)?).unwrap_or_default();
        if !entries.is_empty() {
            *lengths.entry(entries.len()).or_default() += 1;
            of_shares += usize::from(entries.iter().all(is_share) && entries.len() > 1);
        }
        Some((name, entries))
    })?;
    // Most lists decide, so that one with a slip is an error at its own record.
    let usual = lengths.iter().max_by_key(|&(_, count)| count).map_or(0, |(&length, _)| length);
    let are_ids = usual <= 2 && lengths.contains_key(&1);
    Ok(match 2 * of_shares > lengths.values().sum::<usize>() && !are_ids {
        true => ((0..usual).map(|at| at.to_string()).collect(), true),
        false => (census.classes(), false),
    })
}
