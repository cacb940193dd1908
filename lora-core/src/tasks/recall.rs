//! Reads data the way that an adapter's training data was read.

use super::DataOptions;
use crate::config::{TaskName, Usage};
use crate::error::Result;
use crate::model::Snapshot;
use crate::network::Model;
use crate::records::values::{find, same_name};
use crate::records::{AnyOf, DataFiles};
use crate::setting::{COMPLETION_FIELD, LABEL_FIELD, LANGUAGE, PAIR_FIELD, PROMPT_FIELD, SEPARATOR, TEXT_FIELD};

impl DataOptions {
    /// Fills in the separator and the field names that the active adapter was trained with. A name is taken only if
    /// the data has that field, and if none was given.
    pub fn as_trained(self, model: &Model, files: &DataFiles) -> Result<Self> {
        Ok(self.recalling(&Snapshot::of(model)?.usage(), files))
    }

    pub(crate) fn recalling(mut self, usage: &Usage, files: &DataFiles) -> Self {
        let trained =
            Self { label_field: usage.label_field.clone(), encoding: self.encoding.clone(), ..Self::default() };
        let names_input = self.prompt_field.is_some() || self.text_field.is_some();
        let fields = [
            (PROMPT_FIELD, usage.prompt_field.as_ref().filter(|_| !names_input), &mut self.prompt_field),
            (TEXT_FIELD, usage.text_field.as_ref().filter(|_| !names_input), &mut self.text_field),
            (COMPLETION_FIELD, usage.completion_field.as_ref(), &mut self.completion_field),
            (LABEL_FIELD, usage.label_field.as_ref(), &mut self.label_field),
            (PAIR_FIELD, usage.pair_field.as_ref(), &mut self.pair_field),
        ];
        let mut names: Vec<&str> = fields.iter().filter_map(|(_, name, _)| Some(name.as_ref()?.as_str())).collect();
        // A tagger's field may be a column of a CoNLL file.
        names.extend((usage.task.as_deref() == Some(TaskName::Tag.0) && !names.is_empty()).then_some("tokens"));
        let first = (!names.is_empty()).then(|| trained.find_record(files, &AnyOf(&names), |_| true)).flatten();
        for (flag, name, option) in fields.into_iter().filter(|(_, _, option)| option.is_none()) {
            *option = name.filter(|name| first.as_ref().is_some_and(|first| find(first, name).is_some())).cloned();
            self.recalled.push(flag);
        }
        let named = [&self.prompt_field, &self.completion_field, &self.text_field, &self.label_field, &self.pair_field];
        let is_unnamed = |ignored: &&String| !named.iter().copied().flatten().any(|name| same_name(name, ignored));
        self.ignore_field.extend(usage.ignored_fields.iter().filter(is_unnamed).cloned());
        if self.separator.is_none() {
            self.separator.clone_from(&usage.separator);
            self.recalled.push(SEPARATOR);
        }
        if self.language.is_none() {
            self.language.clone_from(&usage.language);
            self.recalled.push(LANGUAGE);
        }
        self
    }
}
