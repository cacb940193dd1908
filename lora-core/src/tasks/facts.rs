//! What reading a data set finds out, beside its examples.

use std::sync::Arc;

use super::encoder::Encoder;
use super::objectives::Objective;
use super::sampling::Sampling;
use super::teacher::Teacher;
use crate::checkpoint::Checkpoint;
use crate::config::Usage;
use crate::format::Decided;
use crate::setting::Setting;

#[derive(Debug)]
pub(super) struct Facts {
    /// Where the tokenizer is found again.
    pub(super) checkpoint: Checkpoint,
    /// How much of the input was left out.
    pub(super) skipped: usize,
    pub(super) max_len: usize,
    /// The files' text encodings other than UTF-8.
    pub(super) encodings: Vec<String>,
    /// What an adapter that trains on the data should remember of it.
    pub(super) usage: Usage,
    pub(super) format: Decided,
    /// Whether some prompts or texts came as words, and not as tokens.
    pub(super) has_text: bool,
    pub(super) has_chats: bool,
    /// Whether a chat template has written the date into the prompts.
    pub(super) is_dated: bool,
    pub(super) objective: Objective,
    /// The values of the task's and the objective's own settings.
    pub(super) settings: Vec<(Setting, f64)>,
    /// The fewest examples that a batch needs to teach anything.
    pub(super) least_batch: usize,
    /// The names of the classes, and the class of each example, if examples have one.
    pub(super) classes: Option<(Vec<String>, Vec<u32>)>,
    pub(super) teacher: Option<Arc<Teacher>>,
    /// The examples as prompts, if their answers are to be sampled.
    pub(super) sampling: Option<Arc<Sampling>>,
    /// Each record as JSON, if they were to be kept.
    pub(super) records: Option<Vec<Box<str>>>,
}

impl Facts {
    pub(super) fn new(encoder: &Encoder<'_>) -> Self {
        Self {
            checkpoint: encoder.checkpoint.clone(),
            skipped: 0,
            max_len: encoder.max_len,
            encodings: Vec::new(),
            usage: Usage::default(),
            format: Decided::default(),
            has_text: false,
            has_chats: false,
            is_dated: false,
            objective: Objective::Sft,
            settings: Vec::new(),
            least_batch: 1,
            classes: None,
            teacher: encoder.options.teacher.clone(),
            sampling: None,
            records: encoder.options.keeps_records.then(Vec::new),
        }
    }

    pub(super) fn set(&mut self, setting: Setting, value: f64) {
        match self.settings.iter_mut().find(|(known, _)| *known == setting) {
            Some((_, known)) => *known = value,
            None => self.settings.push((setting, value)),
        }
    }
}
