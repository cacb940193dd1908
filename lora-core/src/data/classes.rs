//! The names of a data set's classes, and their ids in a model.

use std::collections::HashMap;
use std::path::Path;

use super::DataOptions;
use super::terminal::{listed, quoted};
use crate::error::Result;

/// The sorted class names of labelled text or of a folder of `CLASS/image`, or `None` for data with no classes.
///
/// A model needs these to be loaded with a new head. Labels in a file that are all whole numbers sort by value.
#[cfg_attr(not(feature = "text"), allow(unused_variables))]
pub fn labels(path: impl AsRef<Path>, options: &DataOptions) -> Result<Option<Vec<String>>> {
    let path = path.as_ref();
    let names = match path.is_dir() {
        #[cfg(feature = "image")]
        true => super::images::class_names(path)?,
        #[cfg(feature = "text")]
        false => super::text::class_names(path, options)?,
        #[cfg(not(all(feature = "text", feature = "image")))]
        folder => return Err(super::needs_feature(path, if folder { "image" } else { "text" })),
    };
    Ok((!names.is_empty()).then_some(names))
}

/// Finds the model's id for a class that the data names.
pub(super) struct ClassIds {
    names: Vec<String>,
    ids: HashMap<String, u32>,
    /// Whether a number can only mean a position, as with data labelled 0 and 1 for NEGATIVE and POSITIVE.
    numbers_are_ids: bool,
}

impl ClassIds {
    pub(super) fn new(names: Vec<String>) -> Self {
        let ids = names.iter().enumerate().rev().map(|(id, name)| (name.clone(), id as u32)).collect();
        Self { numbers_are_ids: names.iter().all(|name| name.parse::<i64>().is_err()), names, ids }
    }

    pub(super) fn get(&self, name: &str) -> Result<u32, String> {
        let by_number = || name.parse().ok().filter(|&id| self.numbers_are_ids && (id as usize) < self.names.len());
        self.ids.get(name).copied().or_else(by_number).ok_or_else(|| {
            let (name, known) = (quoted(name), listed(&self.names));
            format!("the model has no class {name} (it has {known}); correct the label, or train a head that has it")
        })
    }
}
