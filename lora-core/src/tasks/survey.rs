//! Tells from a data set what it is for, before there is a model to read it with.

use std::path::Path;

use super::classes::{Census, labels};
use super::entry::TaskEntry;
use super::text_fields::Names;
use super::{DataOptions, language_model};
use crate::checkpoint::Checkpoint;
use crate::config::TaskName;
use crate::error::Result;
use crate::heads::task_of_checkpoint;
use crate::records::{AnyOf, Columns, DataFiles, Fields, is_pipe, meaning, values};

#[derive(Debug)]
pub(crate) struct Survey {
    /// The one task that the data can be for with this checkpoint, if any, or why it could be either of two.
    pub(crate) task: Result<Option<TaskName>, String>,
    pub(crate) classes: Option<Vec<String>>,
    /// Whether the records are texts with labels and nothing to write, so that a decoder too needs a head for them.
    pub(crate) has_labelled_texts: bool,
}

impl Survey {
    pub(crate) fn of(
        files: &DataFiles,
        options: &DataOptions,
        checkpoint: &Checkpoint,
        stated: Option<TaskName>,
    ) -> Result<Self> {
        let first = stated.is_none().then(|| telling_record(files, options)).flatten();
        let is_labelled = first.as_ref().is_some_and(|first| {
            let names = Vec::from_iter(first.keys().cloned());
            Names::new(options).make_a_record(&names) && !language_model::is_for_writing(first, options)
        });
        let recognised = || {
            let suiting = TaskEntry::suiting(checkpoint, first.as_ref()?, files, options);
            Some(TaskName(suiting.or(TaskEntry::recognising(first.as_ref()?, options))?.id))
        };
        let task = match stated.or_else(recognised) {
            #[cfg(feature = "image")]
            None if !super::image_classes::folder_names(files)?.is_empty() => Some(TaskName::Classify),
            task => task,
        };
        if let Some(task) = task {
            let classes = files.classes_for(task, options)?;
            return Ok(Self { task: Ok(Some(task)), classes, has_labelled_texts: is_labelled });
        }
        let census = Census::of_labels(files, &Names::new(options), options)?;
        if census.is_empty() {
            return Ok(Self { task: Ok(None), classes: None, has_labelled_texts: false });
        }
        let task = census.task(task_of_checkpoint(checkpoint)?);
        let classes = match task {
            Ok(task) if task != TaskName::Classify => files.classes_for(task, options)?,
            _ => Some(census.classes()),
        };
        Ok(Self { task: task.map(Some), classes, has_labelled_texts: is_labelled && !census.is_prose() })
    }

    /// Whether just one of many records has this label.
    pub(crate) fn is_stray(label: &str, files: &DataFiles, options: &DataOptions) -> Result<bool> {
        Ok(Census::of_labels(files, &Names::new(options), options)?.is_stray(label))
    }
}

impl DataFiles {
    /// The class names in the data, as [`labels`](super::labels) gives them.
    pub fn labels(&self, options: &DataOptions) -> Result<Option<Vec<String>>> {
        self.classes_for(TaskName::Classify, options)
    }

    fn classes_for(&self, task: TaskName, options: &DataOptions) -> Result<Option<Vec<String>>> {
        // Images have no fields and so come first, since a folder of them may hold a table too.
        let mut found =
            TaskEntry::linked().into_iter().filter(|it| it.id == task.0).map(|it| (it.classes)(self, options));
        found.find(|names| !names.as_ref().is_ok_and(Vec::is_empty)).transpose()
    }
}

/// The sorted class names of labelled records or of a folder of `CLASS/image`, or `None` for data with no classes.
///
/// A model needs these to be loaded with a new head. Labels in a file that are all whole numbers sort by value.
/// A pipe gives `None` and is left unread, since it can be read only once; [`DataFiles`] keeps its content.
pub fn labels(path: impl AsRef<Path>, options: &DataOptions) -> Result<Option<Vec<String>>> {
    let is_piped = is_pipe(path.as_ref()) || path.as_ref() == Path::new("-");
    if is_piped { Ok(None) } else { DataFiles::open([path])?.labels(options) }
}

/// The first record whose label, if it has that field, is not empty.
fn telling_record(files: &DataFiles, options: &DataOptions) -> Option<Fields> {
    let given = [&options.text_field, &options.label_field].into_iter().flatten().map(String::as_str);
    let usual = TaskEntry::linked().into_iter().flat_map(|task| task.fields).copied().chain(super::pairs::GLUE_LABELS);
    let columns = AnyOf(&Vec::from_iter(usual.chain(given)));
    let is_telling = |fields: &Fields| {
        let label = values::find(fields, labels::field(fields, options));
        !label.or_else(|| super::tags::spans_of(fields, options)).is_some_and(meaning::is_empty)
    };
    options.find_record(files, &columns, is_telling).or_else(|| options.find_record(files, &columns, |_| true))
}
