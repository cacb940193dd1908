//! The labels of a whole data set, and what they say of its classes and its task.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::rc::Rc;

use super::labels::{self, JOINERS, is_missing, may_be_missing};
use crate::config::TaskName;
use crate::error::Result;
use crate::heads::{folded, normalised};
use crate::records::{Columns, DataFile, DataFiles, Place, Record, Warnings, meaning, numbers, values};
use crate::setting::TASK;
use crate::tasks::DataOptions;
use crate::terminal::quoted;

/// With no more labels than this, one of them is no exception to the others.
const FEW: usize = 3;
/// Unlike a comma, these are seldom a part of a name or a number.
const PLAIN_JOINERS: [char; 2] = [';', '|'];

struct Seen {
    count: usize,
    first: (Rc<Path>, Place),
}

#[derive(Default)]
pub(in crate::tasks) struct Census {
    labels: BTreeMap<String, Seen>,
    /// How many labels are written with a decimal point, as `2.0` is.
    with_point: usize,
    field: String,
    /// The names that the file has for its numbers.
    declared: Vec<String>,
    expects_decimal_commas: bool,
}

impl Census {
    /// Of records that each have one label.
    pub(in crate::tasks) fn of_labels(files: &DataFiles, columns: &dyn Columns, options: &DataOptions) -> Result<Self> {
        Self::of(files, columns, options, |record| {
            let name = labels::field(record.fields, options);
            Some((name, Vec::from_iter(values::text(name, values::find(record.fields, name)?))))
        })
    }

    /// Of the labels that `of_record` gives with the name of their field. It is empty if the first record has no such field.
    pub(in crate::tasks) fn of<'a>(
        files: &DataFiles,
        columns: &dyn Columns,
        options: &DataOptions,
        mut of_record: impl FnMut(&Record<'_>) -> Option<(&'a str, Vec<String>)>,
    ) -> Result<Self> {
        let (mut census, unheard) = (None::<Self>, &mut Warnings::default());
        // What is wrong with data that has shown no label is reported when it is loaded, in the terms of its own task.
        for entry in files.entries(unheard).unwrap_or_default() {
            let path = Rc::<Path>::from(&*entry.path);
            let scanned = DataFile::open(&entry, options.encoding.as_deref(), unheard).and_then(|file| {
                file.for_each(&options.columns(columns), unheard, |place, fields| {
                    let Some((field, labels)) = of_record(&Record::new(&fields)) else { return Ok(census.is_some()) };
                    let census = census.get_or_insert_with(|| Self {
                        field: field.to_owned(),
                        declared: file.class_names(field).to_vec(),
                        expects_decimal_commas: file.expects_decimal_commas(),
                        ..Self::default()
                    });
                    for label in labels.iter().filter(|label| !label.trim().is_empty()) {
                        let unseen = || Seen { count: 0, first: (path.clone(), place) };
                        census.labels.entry(normalised(label)).or_insert_with(unseen).count += 1;
                        census.with_point += usize::from(label.contains('.'));
                    }
                    Ok(true)
                })
            });
            if census.is_none() {
                break;
            }
            scanned?;
        }
        Ok(census.unwrap_or_default())
    }

    pub(in crate::tasks) fn is_empty(&self) -> bool {
        self.labels.is_empty()
    }

    /// Whether every label is a number from 0 to 1, or a truth.
    pub(in crate::tasks) fn are_probabilities(&self) -> bool {
        let is_one = |label: &str| {
            numbers::decimal(label, self.expects_decimal_commas).is_some_and(|it| (0.0..=1.0).contains(&it))
        };
        self.labels.keys().all(|label| is_one(label) || ["true", "false"].contains(&&**label) || may_be_missing(label))
    }

    fn count(&self, is_it: impl Fn(&str) -> bool) -> usize {
        self.labels.iter().filter(|(label, _)| is_it(label)).map(|(_, seen)| seen.count).sum()
    }

    pub(in crate::tasks) fn is_stray(&self, label: &str) -> bool {
        self.count(|other| other == label) == 1 && self.count(|_| true) > FEW * self.labels.len()
    }

    /// Whether so many labels all differ that they are answers, and no classes.
    pub(in crate::tasks) fn is_prose(&self) -> bool {
        self.labels.len() > 20 && self.labels.iter().all(|(label, seen)| seen.count == 1 && label.contains(' '))
    }

    /// The first label that `is_it`, with its place, as the start of a message.
    fn first(&self, is_it: impl Fn(&str) -> bool) -> Option<String> {
        let (label, Seen { first: (path, place), .. }) = self.labels.iter().find(|(label, _)| is_it(label))?;
        Some(format!("{}: the label {}", place.name(path), quoted(label)))
    }

    /// The distinct labels in order. Spellings of one label are the commonest of them, and what stands for a
    /// missing value among numbers is no class.
    pub(in crate::tasks) fn classes(&self) -> Vec<String> {
        let are_numbers = self.count(|it| may_be_missing(it) || numbers::looks_like_one(it)) == self.count(|_| true);
        let is_class = |label: &str| !(is_missing(label) || (are_numbers && may_be_missing(label)));
        let mut commonest = HashMap::<String, (&String, usize)>::new();
        for (label, seen) in self.labels.iter().filter(|(label, _)| is_class(label)) {
            // In the recognition of characters, `a` and `A` are two classes.
            let key = if label.chars().nth(1).is_some() { folded(label) } else { label.clone() };
            let best = commonest.entry(key).or_insert((label, seen.count));
            *best = if seen.count > best.1 { (label, seen.count) } else { *best };
        }
        let mut names = Vec::from_iter(commonest.into_values().map(|(label, _)| label.clone()));
        names.sort();
        if names.iter().all(|name| name.parse::<i64>().is_ok()) {
            names.sort_by_key(|name| name.parse::<i64>().ok());
        }
        let is_position = |name: &String| name.parse().is_ok_and(|position: usize| position < self.declared.len());
        let distinct = BTreeSet::from_iter(self.declared.iter().filter(|it| it.parse::<i64>().is_err()));
        let are_declared = !names.is_empty() && names.iter().all(is_position) && distinct.len() == self.declared.len();
        if are_declared { self.declared.clone() } else { names }
    }

    /// The task that most labels are for, beside a checkpoint that has its `own`. Where one odd label would decide it,
    /// or the labels fit two tasks, the error names the choice.
    pub(in crate::tasks) fn task(&self, own: Option<TaskName>) -> Result<TaskName, String> {
        let numeric = self.count(numbers::looks_like_one);
        match own {
            Some(task @ TaskName::MultiLabel) if self.count(|label| label.contains('.')) == 0 => Ok(task),
            _ if 2 * numeric > self.count(|label| !may_be_missing(label)) => self.task_of_numbers(numeric, own),
            _ => self.task_of_words(),
        }
    }

    fn task_of_numbers(&self, numeric: usize, own: Option<TaskName>) -> Result<TaskName, String> {
        self.refuse_joined(|label| label.contains(PLAIN_JOINERS))?;
        let is_list = |label: &str| label.contains(',') && label.split(',').all(|id| id.trim().parse::<u32>().is_ok());
        let has_decimal_commas = (self.expects_decimal_commas || meaning::names_a_score(&self.field))
            && !values::same_name(&self.field, "labels")
            && self.count(|label| is_list(label) && label.matches(',').count() > 1) == 0;
        if let Some(label) = self.first(is_list).filter(|_| !has_decimal_commas && own != Some(TaskName::Regress)) {
            return Err(format!(
                "{label} may be a number or a list of labels; pass {TASK} regress or {TASK} multi-label"
            ));
        }
        let has_fraction = |label: &str| numbers::looks_like_one(label) && label.parse::<i64>().is_err();
        let fractions = self.count(has_fraction);
        if own == Some(TaskName::Regress)
            || fractions > 1
            || (fractions == 1 && (numeric <= FEW || self.with_point > 1))
        {
            return Ok(TaskName::Regress);
        }
        if let Some(label) = self.first(has_fraction) {
            return Err(format!("{label} is the only one that is no whole number; correct it, or pass {TASK} regress"));
        }
        let is_word = |label: &str| !numbers::looks_like_one(label) && !may_be_missing(label);
        match self.first(is_word).filter(|_| self.count(is_word) == 1) {
            Some(label) => {
                Err(format!("{label} is the only one that is no number; correct it, or pass {TASK} classify"))
            }
            None => Ok(TaskName::Classify),
        }
    }

    fn refuse_joined(&self, is_joined: impl Fn(&str) -> bool) -> Result<(), String> {
        self.first(is_joined).map_or(Ok(()), |label| {
            Err(format!("{label} may be a list of labels or one class; pass {TASK} multi-label or {TASK} classify"))
        })
    }

    fn task_of_words(&self) -> Result<TaskName, String> {
        // A class may have a comma in its name, but hardly one whose parts are in other classes too.
        let parts = |label: &str| Vec::from_iter(label.split(JOINERS).map(|part| folded(part.trim())));
        let classes = BTreeSet::from_iter(self.labels.keys().map(|label| parts(label)));
        let mut seen = HashSet::new();
        let repeated = HashSet::<_>::from_iter(classes.iter().flatten().filter(|part| !seen.insert(*part)));
        let is_plural = values::same_name(&self.field, "labels");
        self.refuse_joined(|label| {
            label.contains(PLAIN_JOINERS)
                || (label.contains(',') && (is_plural || parts(label).iter().any(|part| repeated.contains(part))))
        })?;
        // "none" is as often a class.
        match self.first(|label| may_be_missing(label) && !is_missing(label) && !label.eq_ignore_ascii_case("none")) {
            Some(label) => Err(format!(
                "{label} may be a class or a missing value; empty it to skip its record, or pass {TASK} classify"
            )),
            None => Ok(TaskName::Classify),
        }
    }

    /// The label of a row that sums up all the others, if there may be one.
    pub(in crate::tasks) fn total(&self) -> Option<f64> {
        let weighed = |(label, seen): (&String, &Seen)| {
            Some(numbers::decimal(label, self.expects_decimal_commas)? * seen.count as f64)
        };
        (self.count(|_| true) > 2).then(|| self.labels.iter().filter_map(weighed).sum::<f64>() / 2.0)
    }

    /// Refuses numbers in which a point may part thousands, since others have a decimal comma.
    pub(in crate::tasks) fn check_decimal_marks(&self) -> Result<(), String> {
        let has_comma = self.count(|label| label.contains(',') && numbers::decimal(label, true).is_some()) > 0;
        self.first(|label| has_comma && numbers::may_part_thousands(label, '.')).map_or(Ok(()), |label| {
            Err(format!("{label} may have a point between thousands, since others have a decimal comma; remove it"))
        })
    }
}
