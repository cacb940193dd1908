//! Giving each text, or pair of texts, any number of labels.

use super::classes::ClassIds;
use super::labelled_texts::Head;
use crate::config::TaskName;

#[derive(Debug)]
pub(super) struct Labels {
    classes: ClassIds,
    threshold: f64,
    /// Whether each record has a 0 or a 1 for every label, instead of their names.
    is_multi_hot: bool,
}

impl Head for Labels {
    const TASK: TaskName = TaskName::MultiLabel;
    const PROBLEM_TYPE: Option<&'static str> = Some("multi_label_classification");
}

#[cfg(feature = "text")]
mod target {
    use std::collections::{BTreeMap, BTreeSet};

    use candle_core::{DType, Tensor};
    use serde_json::{Value, json};

    use super::{ClassIds, Labels};
    use crate::error::{Error, Result};
    use crate::network::{ClassScore, F1, Loss, Outcome, Verdict};
    use crate::records::values::{self, Refusal};
    use crate::records::{DataFile, DataFiles, Record};
    use crate::setting::{LABEL_FIELD, THRESHOLD};
    use crate::tasks::classes::{Census, labels, normalised};
    use crate::tasks::labelled_texts::{Names, Target};
    use crate::tasks::prediction::{Answer, rows, sigmoid};
    use crate::tasks::{DataOptions, Prediction};
    use crate::terminal::{counted, quoted};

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

    impl Labels {
        fn chosen(&self, logits: &[f32]) -> Vec<u32> {
            (0..).zip(logits).filter(|&(_, &logit)| sigmoid(logit) > self.threshold).map(|(id, _)| id).collect()
        }

        fn names(&self, ids: &[u32]) -> Vec<String> {
            ids.iter().map(|&id| self.classes.name(id).to_owned()).collect()
        }
    }

    /// A target is the number of labels and then their sorted ids. An outcome is that, and then the model's ids.
    impl Target for Labels {
        const FLAGS: &'static [crate::Setting] = &[THRESHOLD];

        fn recognises(label: &Value) -> bool {
            is_list(label)
        }

        fn classes_in(files: &DataFiles, options: &DataOptions) -> Result<Vec<String>> {
            Ok(survey(files, options)?.0)
        }

        fn new(classes: Vec<String>, files: Option<&DataFiles>, options: &DataOptions) -> Result<Self> {
            let threshold = options.threshold.unwrap_or(0.5);
            if !(threshold > 0.0 && threshold < 1.0) {
                return Err(Error::setting(
                    THRESHOLD,
                    format!("must be between 0 and 1, such as 0.5, not {threshold}"),
                ));
            }
            let is_multi_hot = files.map(|files| survey(files, options)).transpose()?.is_some_and(|found| found.1);
            Ok(Self { classes: ClassIds::new(classes), threshold, is_multi_hot })
        }

        fn read(
            &self,
            record: &Record<'_>,
            file: &DataFile,
            options: &DataOptions,
            input: &str,
        ) -> Result<Vec<u32>, Refusal> {
            let (name, count) = (labels::field(record.fields, options), self.classes.names().len());
            let entries = match values::find(record.fields, name) {
                Some(Value::Null) => Vec::new(),
                _ => entries(name, record.require(name, LABEL_FIELD, [input, name])?)?,
            };
            if self.is_multi_hot && entries.is_empty() {
                record.lacks(name);
            }
            let ids: BTreeSet<u32> = if !self.is_multi_hot {
                let id = |entry: &String| labels::id(record, entry, file.class_names(name), &self.classes);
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
            Ok([ids.len() as u32].into_iter().chain(ids).collect())
        }

        /// The mean binary cross-entropy over all labels.
        fn loss(&self, logits: &Tensor, targets: &[&[u32]]) -> Result<Loss> {
            let (logits, values) = (logits.to_dtype(DType::F32)?, rows(logits)?);
            let has = targets
                .iter()
                .flat_map(|it| (0..values[0].len() as u32).map(|id| f32::from(it[1..].binary_search(&id).is_ok())));
            let has = Tensor::from_iter(has, logits.device())?.reshape(logits.shape())?;
            // ln(1 + eˣ) about a constant, which neither overflows nor has a kink at zero.
            let shift = logits.detach().relu()?;
            let softplus = (((&logits - &shift)?.exp()? + shift.neg()?.exp()?)?.log()? + shift)?;
            let chosen = Vec::from_iter(values.iter().map(|logits| self.chosen(logits)));
            let correct = targets.iter().zip(&chosen).filter(|(target, chosen)| target[1..] == chosen[..]).count();
            let outcomes = targets.iter().zip(&chosen).map(|(target, chosen)| [*target, chosen].concat()).collect();
            Ok(Loss { outcomes, ..Loss::from((softplus - (logits * has)?)?.mean_all()?).correct(correct) })
        }

        fn judge(&self, outcomes: &[Outcome]) -> Verdict {
            let mut counts = vec![[0; 3]; self.classes.names().len()];
            for outcome in outcomes {
                let (wanted, chosen) = outcome[1..].split_at(outcome[0] as usize);
                let right = Vec::from_iter(chosen.iter().copied().filter(|id| wanted.binary_search(id).is_ok()));
                for (kind, ids) in [&right, chosen, wanted].into_iter().enumerate() {
                    ids.iter().for_each(|&id| counts[id as usize][kind] += 1);
                }
            }
            let scores = counts.iter().map(|&[right, given, count]| ClassScore::new(right, given, count));
            let f1 = scores.clone().map(|score| score.f1).sum::<f64>() / counts.len() as f64;
            // For each label, the true answer by the given one, with "no" first.
            let matrix = |&[right, given, count]: &[usize; 3]| {
                json!([[outcomes.len() + right - given - count, given - right], [count - right, right]])
            };
            Verdict {
                metrics: [(F1.to_owned(), f1)].into(),
                classes: self.classes.names().iter().cloned().zip(scores).collect(),
                confusion: Some(counts.iter().map(matrix).collect()),
            }
        }

        fn prediction(&self, logits: Vec<f32>) -> Prediction {
            Prediction::new(Answer::Labels(self.names(&self.chosen(&logits))), logits)
        }

        fn show(&self, target: &[u32]) -> String {
            self.names(&target[1..]).join(", ")
        }

        fn describe(&self, targets: &[&[u32]]) -> String {
            let labels = counted(BTreeSet::from_iter(targets.iter().flat_map(|it| &it[1..])).len(), "label");
            format!("with any of {labels} ({} with none)", targets.iter().filter(|target| target[0] == 0).count())
        }
    }
}
