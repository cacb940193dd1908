//! Warnings about the data, each said once, with its count and its first place.

use std::fmt::Display;

use crate::terminal::counted;

/// Past this many kinds, the rest are counted together.
const MAX_KINDS: usize = 40;

#[derive(Debug, Clone, Default)]
pub(crate) struct Warnings(Vec<Warning>);

#[derive(Debug, Clone)]
struct Warning {
    text: String,
    place: String,
    /// How many records it is about, if it is about records.
    records: usize,
}

impl Warnings {
    /// About a whole file or folder, or with an empty `place` about the settings.
    pub(crate) fn add(&mut self, place: impl Display, text: impl Display) {
        let (place, text) = (place.to_string(), text.to_string());
        if !self.0.iter().any(|known| known.text == text) {
            self.0.push(Warning { text, place, records: 0 });
        }
    }

    /// About one more record.
    pub(crate) fn count(&mut self, place: impl FnOnce() -> String, text: &str) {
        let is_known = self.0.iter().any(|known| known.text == text);
        let text =
            if is_known || self.0.len() < MAX_KINDS { text } else { "there are further warnings like those above" };
        match self.0.iter_mut().find(|known| known.text == text) {
            Some(known) => known.records += 1,
            None => self.0.push(Warning { text: text.to_owned(), place: place(), records: 1 }),
        }
    }

    pub(super) fn append(&mut self, other: &Self) {
        self.0.extend_from_slice(&other.0);
    }

    pub(crate) fn lines(&self) -> Vec<String> {
        let line = |Warning { text, place, records }: &Warning| match records {
            0 if place.is_empty() => text.clone(),
            0 => format!("{place}: {text}"),
            1 => format!("{place}: {text} (1 record)"),
            _ => format!("{place}: {text} ({}, of which this is the first)", counted(*records, "record")),
        };
        self.0.iter().map(line).collect()
    }
}
