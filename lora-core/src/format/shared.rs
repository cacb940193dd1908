//! The format that all records of a data set have in common.

use std::sync::{Mutex, PoisonError};

use crate::config::Usage;

/// Records may come in any order, from any thread.
#[derive(Debug, Default)]
pub(crate) struct Shared(Mutex<Option<Usage>>);

impl Shared {
    /// Keeps what the records so far share with one more.
    pub(crate) fn meet(&self, record: Usage) {
        let mut shared = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(shared) = &mut *shared else { return *shared = Some(record) };
        shared.format.take_if(|format| Some(*format) != record.format);
        shared.separator.take_if(|separator| Some(&*separator) != record.separator.as_ref());
        shared.system.take_if(|system| Some(&*system) != record.system.as_ref());
        for (own, other) in
            [(&mut shared.prompt_end, record.prompt_end), (&mut shared.answer_start, record.answer_start)]
        {
            if *own != other {
                own.clear();
            }
        }
        shared.thinking.take_if(|thinking| Some(*thinking) != record.thinking);
        shared.has_reasoning |= record.has_reasoning;
        shared.has_system |= record.has_system;
        shared.has_history |= record.has_history;
        shared.takes_prompts |= record.takes_prompts;
    }

    pub(crate) fn usage(&self) -> Usage {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone().unwrap_or_default()
    }
}
