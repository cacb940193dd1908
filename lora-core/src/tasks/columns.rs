//! A task's columns, as the user's options change them.

use super::DataOptions;
use crate::records::values::same_name;
use crate::records::{Columns, DataFiles, Fields};

pub(super) struct Chosen<'a>(&'a dyn Columns, &'a DataOptions);

impl DataOptions {
    pub(super) fn columns<'a>(&'a self, of_task: &'a dyn Columns) -> Chosen<'a> {
        Chosen(of_task, self)
    }

    pub(super) fn ignores(&self, name: &str) -> bool {
        self.ignore_field.iter().any(|ignored| same_name(name, ignored))
    }

    /// The first record that `is_it`. What is wrong with the files is reported when they are read in earnest.
    pub(super) fn find_record(
        &self,
        files: &DataFiles,
        of_task: &dyn Columns,
        is_it: impl FnMut(&Fields) -> bool,
    ) -> Option<Fields> {
        files.find_record(&self.columns(of_task), self.encoding.as_deref(), is_it)
    }
}

impl Columns for Chosen<'_> {
    fn is_wanted(&self, name: &str) -> bool {
        self.0.is_wanted(name)
    }

    fn make_a_record(&self, names: &[String]) -> bool {
        self.0.make_a_record(names)
    }

    fn nested(&self) -> &[&str] {
        self.0.nested()
    }

    fn is_ignored(&self, name: &str) -> bool {
        self.1.ignores(name)
    }

    fn tag_column(&self) -> Option<&str> {
        self.1.label_field.as_deref()
    }
}
