//! A task's columns, as the user's options change them.

use super::DataOptions;
use crate::error::{Error, Result};
use crate::format::Composer;
use crate::records::values::{Refusal, same_name};
use crate::records::{Columns, DataFiles, Fields};
use crate::setting::{PROMPT_FIELD, PROMPT_TEMPLATE};

pub(super) struct Chosen<'a>(&'a dyn Columns, &'a DataOptions, Vec<Composer<'a>>);

impl DataOptions {
    pub(super) fn columns<'a>(&'a self, of_task: &'a dyn Columns) -> Chosen<'a> {
        Chosen(of_task, self, self.composers().unwrap_or_default())
    }

    /// What makes one field of several columns.
    pub(super) fn composers(&self) -> Result<Vec<Composer<'_>>> {
        if self.prompt_template.is_some() && self.prompt_field.is_some() {
            return Err(Error::setting(PROMPT_TEMPLATE, format!("cannot be used with {PROMPT_FIELD}; choose one")));
        }
        let template = self.prompt_template.as_ref().map(|template| Composer::template("prompt", template));
        let template = template.transpose().map_err(|fault| Error::setting(PROMPT_TEMPLATE, fault))?;
        let texts = [&self.prompt_field, &self.text_field, &self.pair_field].into_iter().flatten();
        let answer = self.completion_field.as_deref().and_then(Composer::json);
        Ok(texts.filter_map(|names| Composer::lines(names)).chain(template).chain(answer).collect())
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
        self.0.is_wanted(name) || self.2.iter().any(|composer| composer.takes(name))
    }

    fn make_a_record(&self, names: &[String]) -> bool {
        let can_make =
            |composer: &&Composer<'_>| composer.columns.iter().all(|it| names.iter().any(|name| same_name(name, it)));
        let made = self.2.iter().filter(can_make).map(|composer| composer.name.to_owned());
        self.0.make_a_record(&Vec::from_iter(names.iter().cloned().chain(made)))
    }

    fn nested(&self) -> &[&str] {
        self.0.nested()
    }

    fn prepare(&self, record: &mut Fields) -> Result<(), Refusal> {
        let mut made = Vec::new();
        for composer in &self.2 {
            made.extend(composer.value(record)?.map(|value| (composer, value)));
        }
        let is_ignored = |name: &str| self.1.ignore_field.iter().any(|ignored| same_name(name, ignored));
        record.retain(|name, _| !is_ignored(name) && !made.iter().any(|(composer, _)| composer.takes(name)));
        for (composer, value) in made {
            // A column that is called so and is no part of it is still there, to be reported as unused.
            let namesake = record.keys().find(|name| same_name(name, composer.name)).cloned();
            let unused = namesake.and_then(|name| Some((format!("given {name}"), record.shift_remove(&name)?)));
            record.extend(unused.into_iter().chain([(composer.name.to_owned(), value)]));
        }
        self.0.prepare(record)
    }

    fn tag_column(&self) -> Option<&str> {
        self.1.label_field.as_deref()
    }
}
