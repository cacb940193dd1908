//! What all records of a data set have in common.

use std::sync::{Mutex, PoisonError};

use crate::config::{Format, Usage};

/// Records may come in any order, from any thread.
#[derive(Debug, Default)]
pub(super) struct Shared(Mutex<Option<Usage>>);

impl Shared {
    /// Keeps what the records so far share with one more.
    pub(super) fn meet(&self, record: Usage) {
        let mut shared = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(shared) = &mut *shared else { return *shared = Some(record) };
        shared.format.take_if(|format| Some(*format) != record.format);
        shared.separator.take_if(|separator| Some(&*separator) != record.separator.as_ref());
        shared.system.take_if(|system| Some(&*system) != record.system.as_ref());
        let ends = shared.prompt_end.chars().rev().zip(record.prompt_end.chars().rev());
        let common: usize = ends.take_while(|(own, other)| own == other).map(|(own, _)| own.len_utf8()).sum();
        shared.prompt_end.drain(..shared.prompt_end.len() - common);
    }

    pub(super) fn usage(&self) -> Usage {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone().unwrap_or_default()
    }
}

/// The usage of one prompt, which ends in its `separator`.
pub(in crate::tasks) fn of_completion(prompt: &str, separator: Option<&str>) -> Usage {
    let prompt = separator.and_then(|separator| prompt.strip_suffix(separator)).unwrap_or(prompt);
    let (prompt_end, separator) = (prompt[prompt.trim_end().len()..].to_owned(), separator.map(str::to_owned));
    Usage { format: Some(Format::Completion), prompt_end, separator, ..Usage::default() }
}
