//! Every setting of a run, as one value.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::PathBuf;

use serde::Serialize;
use serde_json::Value;

use super::settings::rows;
use crate::error::{Error, Result};
use crate::setting::{DATA, Kind, Row, Rule, Setting, Table};
use crate::terminal::quoted;

/// Every setting of a run, each under its key of `run.toml`, which is also the name of its flag.
///
/// ```no_run
/// use lora_core::RunSpec;
///
/// let spec = RunSpec::open("first/run.toml")?.set("rank", 32)?.set("out", "second")?;
/// let trained = spec.run(|step| println!("{}: {:.4}", step.number(), step.loss()))?;
/// assert!(trained.spec.get("alpha") == Some(32.into()) && !trained.spec.is_given("alpha"));
/// # Ok::<(), lora_core::Error>(())
/// ```
///
/// With serde, it is a map with the keys of that file.
#[derive(Debug, Clone, Default, PartialEq)]
#[must_use]
pub struct RunSpec {
    /// As they were typed. One with no words has been switched off.
    pub(super) values: BTreeMap<Setting, Vec<OsString>>,
    /// Those that a run has worked out.
    pub(super) derived: BTreeSet<Setting>,
    /// The time that the earlier run told its chat template.
    pub(super) date: Option<String>,
    /// The hash of the earlier run's data, unless other data has been asked for since.
    pub(super) data_hash: Option<String>,
    /// The file that it was read from, and whether a run wrote that.
    pub(super) source: Option<(PathBuf, bool)>,
}

impl RunSpec {
    /// One with no settings. A run needs `data`, and `model` or `adapter`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives a setting a number, a text, a path, a truth or a list. What was derived from it will be derived again.
    pub fn set(self, name: &str, value: impl Serialize) -> Result<Self> {
        let mut given = Self::new();
        given.insert(name, &serde_json::to_value(value).map_err(Error::invalid)?).map_err(Error::invalid)?;
        Ok(self.overridden_by(given))
    }

    /// The value of a setting, as `run.toml` has it.
    pub fn get(&self, name: &str) -> Option<Value> {
        let row = row_of(name).ok()?;
        let word = |word: &OsString| {
            let text = word.to_string_lossy().into_owned();
            // TOML has no whole number past those of i64.
            let is_whole = text.bytes().all(|byte| byte.is_ascii_digit());
            let float = || serde_json::Number::from_f64(text.parse().ok().filter(|_| !is_whole)?).map(Value::Number);
            let number = text.parse::<i64>().ok().map(Value::from).or_else(float);
            number.filter(|_| matches!(row.kind, Kind::Number)).unwrap_or(text.into())
        };
        match &self.words(row)[..] {
            words if matches!(row.kind, Kind::Switch) => Some((!words.is_empty()).into()),
            [] => None,
            words if row.is_list => Some(words.iter().map(word).collect()),
            [first, ..] => Some(word(first)),
        }
    }

    /// Whether the user gave this setting its value. If not, it has none, or the one that a run has derived.
    pub fn is_given(&self, name: &str) -> bool {
        row_of(name).is_ok_and(|row| !self.words(row).is_empty() && !self.derived.contains(&row.setting()))
    }

    /// With the words that `typed` has for each setting, which have been checked.
    pub(crate) fn of_words(typed: impl Fn(&Row) -> Vec<OsString>) -> Self {
        let values = rows().into_iter().map(|row| (row.setting(), typed(row))).filter(|(_, words)| !words.is_empty());
        Self { values: values.collect(), ..Self::new() }
    }

    /// With the values of `given` in place of its own, and without those that were derived from any of them.
    pub(crate) fn overridden_by(mut self, given: Self) -> Self {
        let rows = rows();
        let (mut changed, mut replaced) = (BTreeSet::new(), Vec::new());
        for row in rows.iter().filter(|row| given.values.contains_key(&row.setting())) {
            replaced.extend(
                row.rules.iter().filter_map(|rule| if let Rule::Replaces(other) = rule { Some(*other) } else { None }),
            );
            let is_new = given.words(row) != self.words(row);
            changed.extend(is_new.then_some(&*row.name));
            let shapes_data =
                row.heading == "Data" && !row.has(Rule::Once) || ["model", "adapter"].contains(&&*row.name);
            changed.extend((is_new && shapes_data).then_some(DATA.name()));
        }
        let is_stale = |row: &Row, changed: &BTreeSet<&str>| {
            let follows =
                |rule: &Rule| matches!(rule, Rule::Follows(others) if others.iter().any(|it| changed.contains(it)));
            !changed.contains(&*row.name) && row.rules.iter().any(follows)
        };
        while let Some(row) = rows.iter().find(|row| self.derived.contains(&row.setting()) && is_stale(row, &changed)) {
            changed.insert(&row.name);
            replaced.push(&row.name);
        }
        self.values.retain(|setting, _| !replaced.contains(&setting.name()));
        self.derived.retain(|setting| self.values.contains_key(setting) && !given.values.contains_key(setting));
        self.values.extend(given.values);
        Self { data_hash: self.data_hash.filter(|_| !changed.contains(DATA.name())), ..self }
    }

    /// `defaults`, with the values that this has for their settings.
    pub(super) fn applied_to<T: Table>(&self, defaults: T) -> Result<T> {
        defaults.filled(|row| self.words(row)).map_err(|(setting, fault)| Error::setting(setting, fault))
    }

    pub(super) fn table<T: Table>(&self) -> Result<T> {
        self.applied_to(T::default())
    }

    /// Takes the values of `in_effect` for the settings that have none yet.
    pub(super) fn derive<T: Table>(&mut self, in_effect: &T) {
        for (row, words) in T::rows().iter().zip(in_effect.words()) {
            if !words.is_empty() && self.words(row).is_empty() {
                self.values.insert(row.setting(), words);
                self.derived.insert(row.setting());
            }
        }
    }

    /// Takes `word` for a setting that has no value yet.
    pub(super) fn derive_word(&mut self, setting: Setting, word: &str) {
        if self.values.get(&setting).is_none_or(Vec::is_empty) {
            self.values.insert(setting, vec![word.into()]);
            self.derived.insert(setting);
        }
    }

    pub(super) fn without(mut self, settings: &[Setting]) -> Self {
        self.values.retain(|setting, _| !settings.contains(setting));
        self.derived.retain(|setting| !settings.contains(setting));
        self
    }

    pub(super) fn words(&self, row: &Row) -> Vec<OsString> {
        self.values
            .iter()
            .find(|(setting, _)| setting.name() == row.name)
            .map(|(_, words)| words.clone())
            .unwrap_or_default()
    }

    pub(super) fn insert(&mut self, key: &str, value: &Value) -> Result<Setting, String> {
        let (row, refused) = (row_of(key)?, |why| format!("{} {why}", quoted(key)));
        let word = |value: &Value| match value {
            Value::String(text) => Ok(OsString::from(text)),
            Value::Number(number) => Ok(number.to_string().into()),
            _ => Err(refused("must be a number or a string")),
        };
        let words: Vec<OsString> = match (row.kind, value) {
            (Kind::Switch, Value::Bool(is_on)) => crate::setting::Value::words(is_on),
            (Kind::Switch, _) => return Err(refused("must be true or false")),
            (_, Value::Array(values)) => values.iter().map(word).collect::<Result<_, _>>()?,
            (_, value) => vec![word(value)?],
        };
        if let (Err(why), [first, ..]) = ((row.check)(&words), &words[..]) {
            return Err(format!("invalid value '{}' for '{}': {why}", first.display(), row.setting()));
        }
        self.values.insert(row.setting(), words);
        Ok(row.setting())
    }
}

fn row_of(key: &str) -> Result<&'static Row, String> {
    let name = key.replace('_', "-");
    match rows().into_iter().min_by_key(|row| strsim::levenshtein(&row.name, &name)) {
        Some(row) if row.name == name => Ok(row),
        nearest => {
            let nearest = nearest.map_or("", |row| &row.name);
            Err(format!("{} is no setting of a run; the nearest is {nearest:?}", quoted(key)))
        }
    }
}
