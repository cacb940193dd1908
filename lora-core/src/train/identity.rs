//! What must stay the same for a run to be resumed, or for ranks to train together.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde::{Deserialize, Serialize};

pub(crate) const DATA: &str = "the data";
pub(crate) const HELD_OUT_DATA: &str = "the held-out data";
pub(super) const REFERENCE: &str = "the reference adapter";
/// Present for a run that began before prompts had a format.
pub(crate) const FORMAT: &str = "format";
pub(crate) const BASE_CHECKSUM: &str = "the base model's checksum";
/// Of the layers themselves, where a program has built the model.
pub(super) const BASE_WEIGHTS: &str = "the checksum of the base model's weights";
pub(super) const CLASS_WEIGHTS: &str = "the weights of the classes";
/// Of a run with no length given. Absent when it is the usual number.
pub(super) const MOST_EPOCHS: &str = "the most epochs by default";
/// The time that chat templates are told.
pub(crate) const DATE: &str = "the date";
/// Absent when it is exact.
pub(crate) const PRECISION: &str = "precision";

/// Values by name. A setting that is off is absent, so one that a later release adds leaves older states valid.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct RunIdentity(BTreeMap<String, String>);

impl RunIdentity {
    pub(crate) fn set(&mut self, name: &str, value: impl Display) {
        self.0.insert(name.to_owned(), value.to_string());
    }

    pub(super) fn set_if(&mut self, name: &str, value: Option<impl Display>) {
        value.into_iter().for_each(|value| self.set(name, value));
    }

    pub(super) fn extend(&mut self, other: &Self) {
        self.0.extend(other.0.clone());
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub(super) fn remove(&mut self, name: &str) -> Option<String> {
        self.0.remove(name)
    }

    pub(super) fn each(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (&**name, &**value))
    }

    /// Describes how these settings differ from `earlier`, if they do.
    pub(crate) fn changes_from(&self, earlier: &Self) -> Option<String> {
        let names = earlier.0.keys().chain(self.0.keys().filter(|name| !earlier.0.contains_key(*name)));
        let changes: Vec<String> = names
            .filter(|name| earlier.0.get(*name) != self.0.get(*name))
            .map(|name| format!("{name} was {} and is now {}", earlier.shown(name), self.shown(name)))
            .collect();
        (!changes.is_empty()).then(|| changes.join("; "))
    }

    fn shown(&self, name: &str) -> &str {
        self.get(name).unwrap_or(if name == PRECISION { "exact" } else { "not set" })
    }
}
