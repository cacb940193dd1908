//! The settings that the linked tasks and objectives declare, as one table.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::LazyLock;

use crate::setting::{Kind, Row, Rule, Table, Value};
use crate::tasks::{DataOptions, Dataset, Number, ObjectiveEntry, Records, SAMPLING_SETTINGS, TaskEntry};

#[derive(Debug, Clone, Default)]
pub(crate) struct Numbers(BTreeMap<String, f64>);

impl Numbers {
    pub(super) fn of(dataset: &Dataset) -> Self {
        Self(dataset.numbers().map(|(setting, value)| (setting.name().to_owned(), value)).collect())
    }

    pub(crate) fn added_to(&self, options: DataOptions) -> DataOptions {
        self.0.iter().fold(options, |options, (name, &value)| options.number(name, value))
    }
}

/// A setting, the id of its owner, and the heading of its help.
type Declared = (Number, &'static str, &'static str);

fn declared() -> Vec<Declared> {
    let of_objective = |entry: &'static ObjectiveEntry| {
        let sampling = SAMPLING_SETTINGS.into_iter().filter(|usual| {
            entry.records == Records::Sampled && entry.settings.iter().all(|own| own.setting != usual.setting)
        });
        entry.settings.iter().copied().chain(sampling).map(|number| (number, entry.id, "Preferences and rewards"))
    };
    let of_task = |entry: &'static TaskEntry| entry.settings.iter().map(|&number| (number, entry.id, "Data"));
    let of_objectives = ObjectiveEntry::linked().into_iter().flat_map(of_objective);
    of_objectives.chain(TaskEntry::linked().into_iter().flat_map(of_task)).collect()
}

/// The groups of equal `key`, in the order of their first members.
fn grouped<K: PartialEq>(all: &[Declared], key: impl Fn(&Number) -> K) -> Vec<Vec<Declared>> {
    let is_first = |&(index, own): &(usize, &Declared)| all[..index].iter().all(|other| key(&other.0) != key(&own.0));
    let group = |(_, first): (usize, &Declared)| all.iter().filter(|it| key(&it.0) == key(&first.0)).copied().collect();
    all.iter().enumerate().filter(is_first).map(group).collect()
}

/// Several owners may give one name other meanings, and other defaults.
fn help(namesakes: &[Declared]) -> String {
    let of_default = |alike: Vec<Declared>| {
        let default =
            Some(alike[0].0.default).filter(|it| it.is_finite()).map_or("none".to_owned(), |it| it.to_string());
        format!("{default} for {}", Vec::from_iter(alike.iter().map(|(_, owner, _)| *owner)).join(", "))
    };
    let of_meaning = |alike: Vec<Declared>| {
        let defaults = Vec::from_iter(grouped(&alike, |number| number.default).into_iter().map(of_default));
        format!("{} [default: {}]", alike[0].0.help, defaults.join("; "))
    };
    Vec::from_iter(grouped(namesakes, |number| number.help).into_iter().map(of_meaning)).join(". ")
}

impl Table for Numbers {
    fn rows() -> &'static [Row] {
        static ROWS: LazyLock<Vec<Row>> = LazyLock::new(|| {
            let row = |namesakes: Vec<Declared>| Row {
                name: namesakes[0].0.setting.name().to_owned(),
                heading: namesakes[0].2,
                help: help(&namesakes),
                value_name: "NUMBER",
                kind: Kind::Number,
                is_list: false,
                // The examples record the values that hold.
                rules: &[Rule::MayChange, Rule::Follows(&["task", "objective", "data", "reward", "teacher"])],
                check: |words| f64::read(words).map(drop),
            };
            grouped(&declared(), |number| number.setting).into_iter().map(row).collect()
        });
        &ROWS
    }

    fn words(&self) -> Vec<Vec<OsString>> {
        Self::rows().iter().map(|row| self.0.get(&row.name).copied().words()).collect()
    }

    fn set(&mut self, row: &Row, words: &[OsString]) -> Result<(), String> {
        self.0.insert(row.name.clone(), f64::read(words)?);
        Ok(())
    }
}
