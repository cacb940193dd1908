//! The names of a data set's classes, and their ids in a model.

use std::collections::HashMap;

use crate::setting::CLASS_NAMES;
use crate::terminal::{listed, quoted};

/// pandas and spreadsheets write 1 as 1.0 or 1E+00, and each program has its own spelling of true.
pub(crate) fn normalised(label: &str) -> String {
    let label = label.trim();
    let may_be_whole = label.ends_with(".0") || label.ends_with(".00") || label.contains("E+");
    match label.parse::<f64>() {
        Ok(number) if may_be_whole && number.fract() == 0.0 => number.to_string(),
        _ if matches!(label, "True" | "TRUE" | "False" | "FALSE") => label.to_lowercase(),
        _ => label.to_owned(),
    }
}

/// The same for all spellings of a label: in any case, with its accents or widths in any form, and with a full stop.
pub(crate) fn folded(label: &str) -> String {
    #[cfg(feature = "text")]
    let label = &String::from_iter(unicode_normalization::UnicodeNormalization::nfkc(label));
    let label = normalised(label).to_lowercase();
    label.strip_suffix('.').filter(|word| word.ends_with(char::is_alphabetic)).map_or(label.clone(), str::to_owned)
}

/// What transformers calls the classes of a head that has no names for them.
pub(super) fn unnamed(classes: usize) -> Vec<String> {
    (0..classes).map(|class| format!("LABEL_{class}")).collect()
}

/// Finds the model's id for a class that the data names.
#[derive(Debug)]
pub(crate) struct ClassIds {
    names: Vec<String>,
    ids: HashMap<String, u32>,
    /// By [`folded`] name; `None` where several classes share it.
    loose_ids: HashMap<String, Option<u32>>,
    /// Whether a number can only mean a position, as with data labelled 0 and 1 for NEGATIVE and POSITIVE.
    numbers_are_ids: bool,
}

impl ClassIds {
    pub(crate) fn new(names: Vec<String>) -> Self {
        let ids = names.iter().enumerate().rev().map(|(id, name)| (name.clone(), id as u32)).collect();
        let mut loose_ids = HashMap::new();
        for (name, id) in names.iter().zip(0..) {
            loose_ids.entry(folded(name)).and_modify(|shared| *shared = None).or_insert(Some(id));
        }
        let numbers_are_ids = loose_ids.keys().all(|name| name.parse::<i64>().is_err());
        Self { names, ids, loose_ids, numbers_are_ids }
    }

    pub(crate) fn names(&self) -> &[String] {
        &self.names
    }

    pub(crate) fn name(&self, id: u32) -> &str {
        self.names.get(id as usize).map_or("?", String::as_str)
    }

    /// Whether the classes have no names but transformers' `LABEL_0` and so on, or their numbers.
    pub(crate) fn are_unnamed(&self) -> bool {
        let is_number = |name: &String| name.trim_start_matches("LABEL_").parse::<usize>().is_ok();
        self.names.iter().all(is_number)
    }

    /// The class of this name in any spelling, and not of this number.
    pub(crate) fn named(&self, name: &str) -> Option<u32> {
        self.ids.get(name).copied().or_else(|| *self.loose_ids.get(&folded(name))?)
    }

    pub(crate) fn get(&self, name: &str) -> Result<u32, String> {
        let by_number = || name.parse().ok().filter(|&id| self.numbers_are_ids && (id as usize) < self.names.len());
        self.named(name).or_else(by_number).ok_or_else(|| {
            let fix = match self.names == unnamed(self.names.len()) {
                true => &format!("name its classes in their order with {CLASS_NAMES}"),
                false => "correct the label, or train a head that has it",
            };
            format!("the model has no class {} (it has {}); {fix}", quoted(name), listed(&self.names))
        })
    }
}
