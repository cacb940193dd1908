//! Reads data the way that an adapter's training data was read.

use super::DataOptions;
use super::language_model::judging_fields::{MARKS, REJECTED, rejected_field};
use crate::config::{TaskName, Usage};
use crate::error::Result;
use crate::format::{Composer, PromptFormat};
use crate::network::Model;
use crate::records::values::{find, same_name};
use crate::records::{AnyOf, DataFiles, Fields};
use crate::setting::{
    COMPLETION_FIELD, IMAGE_SIZE, INSTRUCTION, LABEL_FIELD, LANGUAGE, PAIR_FIELD, PROMPT_FIELD, PROMPT_TEMPLATE,
    SEPARATOR, TEXT_FIELD,
};

/// The columns that a field's name stands for.
fn columns_of(names: &str) -> Vec<String> {
    Composer::lines(names).map_or(vec![names.to_owned()], |composer| composer.columns)
}

impl DataOptions {
    /// Fills in the separator and the field names that the active adapter was trained with. A name is taken only if
    /// the data has that field, and if none was given.
    pub fn as_trained(self, model: &Model, files: &DataFiles) -> Result<Self> {
        Ok(self.recalling(&model.usage()?, files))
    }

    pub(crate) fn recalling(mut self, usage: &Usage, files: &DataFiles) -> Self {
        if self.is_for_training && self.format == Some(PromptFormat::AsWritten) {
            return self;
        }
        let template =
            usage.prompt_template.as_ref().and_then(|it| Composer::template("", it).ok()).map(|it| it.columns);
        let stored =
            [&usage.prompt_field, &usage.text_field, &usage.completion_field, &usage.label_field, &usage.pair_field];
        let names = stored.into_iter().flatten().flat_map(|names| columns_of(names).into_iter().chain([names.clone()]));
        let names = Vec::from_iter(names.chain(template.clone().unwrap_or_default()));
        let first = self.first_record(usage, files, names).unwrap_or_default();
        let has_all = |columns: &[String]| columns.iter().all(|column| find(&first, column).is_some());
        // After training on the chosen answers alone, the same file is one of pairs.
        let takes_pairs = self.is_for_training || usage.objective.is_some();
        let is_pair = takes_pairs && rejected_field(&first).is_some();

        let names_input = self.prompt_field.is_some() || self.text_field.is_some() || self.prompt_template.is_some();
        if !names_input && template.is_some_and(|columns| has_all(&columns)) {
            self.prompt_template.clone_from(&usage.prompt_template);
            self.recalled.push(PROMPT_TEMPLATE);
        }
        let fields = [
            (PROMPT_FIELD, usage.prompt_field.as_ref().filter(|_| !names_input), &mut self.prompt_field),
            (TEXT_FIELD, usage.text_field.as_ref().filter(|_| !names_input), &mut self.text_field),
            (COMPLETION_FIELD, usage.completion_field.as_ref().filter(|_| !is_pair), &mut self.completion_field),
            (LABEL_FIELD, usage.label_field.as_ref(), &mut self.label_field),
            (PAIR_FIELD, usage.pair_field.as_ref(), &mut self.pair_field),
        ];
        for (setting, names, option) in fields.into_iter().filter(|(_, _, option)| option.is_none()) {
            *option = names.filter(|names| find(&first, names).is_some() || has_all(&columns_of(names))).cloned();
            self.recalled.push(setting);
        }
        let named = [&self.prompt_field, &self.completion_field, &self.text_field, &self.label_field, &self.pair_field];
        let is_named = |name: &str| named.iter().copied().flatten().any(|other| same_name(name, other));
        let is_needed = |name: &str| takes_pairs && REJECTED.iter().chain(&MARKS).any(|other| same_name(name, other));
        self.ignore_field
            .extend(usage.ignored_fields.iter().filter(|name| !is_named(name) && !is_needed(name)).cloned());
        if self.separator.is_none() {
            self.separator.clone_from(&usage.separator);
            self.recalled.push(SEPARATOR);
        }
        if self.instruction.is_none() {
            self.instruction.clone_from(&usage.instruction);
            self.recalled.push(INSTRUCTION);
        }
        if self.image_size.is_none() {
            self.image_size = usage.image_size;
            self.recalled.push(IMAGE_SIZE);
        }
        if self.language.is_none() && !self.is_for_training {
            self.language.clone_from(&usage.language);
            self.recalled.push(LANGUAGE);
        }
        self
    }

    /// With those of `names` that the data has, if there are any to look for.
    fn first_record(&self, usage: &Usage, files: &DataFiles, names: Vec<String>) -> Option<Fields> {
        let trained =
            Self { label_field: usage.label_field.clone(), encoding: self.encoding.clone(), ..Self::default() };
        // A tagger's field may be a column of a CoNLL file.
        let further = (usage.task.as_deref() == Some(TaskName::Tag.0)).then_some("tokens").into_iter().chain(REJECTED);
        let wanted = Vec::from_iter(names.iter().map(String::as_str).chain(further));
        (!names.is_empty()).then(|| trained.find_record(files, &AnyOf(&wanted), |_| true)).flatten()
    }
}
