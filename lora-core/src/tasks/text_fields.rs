//! The fields of a text, a pair of texts or their tokens.

use super::DataOptions;
use super::inputs::{Input, Inputs};
use super::pairs::{self, GLUE_LABELS, KNOWN_PAIRS};
use crate::error::Result;
use crate::records::values::{self, Refusal, same_name};
use crate::records::{Columns, DataFiles, Record};
use crate::setting::{PAIR_FIELD, TEXT_FIELD};

pub(super) enum Content {
    Texts(Input),
    /// With their types, or none if all are 0.
    Tokens(Vec<u32>, Vec<u32>),
}

/// The field names in force.
#[derive(Clone, Copy)]
pub(super) struct Names<'a> {
    options: &'a DataOptions,
    text: &'a str,
    pair: &'a str,
    needs_label: bool,
}

impl<'a> Names<'a> {
    pub(super) fn new(options: &'a DataOptions) -> Self {
        let (text, pair) = (options.text_field.as_deref(), options.pair_field.as_deref());
        Self { options, text: text.unwrap_or("text"), pair: pair.unwrap_or("text_pair"), needs_label: true }
    }

    pub(super) fn text(&self) -> &'a str {
        self.text
    }

    fn label(&self) -> &'a str {
        self.options.label_field.as_deref().unwrap_or("label")
    }

    fn names_texts(&self) -> bool {
        self.options.text_field.is_some() || self.options.pair_field.is_some()
    }

    pub(super) fn content(&self, record: &Record<'_>) -> Result<Content, Refusal> {
        let Some(ids) = (!self.names_texts()).then(|| record.take("input_ids")).flatten() else {
            return self.texts(record).map(Content::Texts);
        };
        let attention = record.take("attention_mask");
        let types = record.take("token_type_ids").map(|types| values::beside("token_type_ids", types, ids, attention));
        Ok(Content::Tokens(values::tokens(ids, None, attention, &[])?.0, types.transpose()?.unwrap_or_default()))
    }

    fn texts(&self, record: &Record<'_>) -> Result<Input, Refusal> {
        let of_glue = pairs::known(record.fields).filter(|_| !self.names_texts());
        for name in record.fields.keys().filter(|name| of_glue.is_some() && pairs::describes_glue_record(name)) {
            record.take(name);
        }
        let [first, second] = of_glue.unwrap_or([self.text, self.pair]);
        let text = values::text(first, record.need(first, TEXT_FIELD, [first, self.label()])?)?;
        let is_pair = of_glue.is_some() || self.options.pair_field.is_some();
        if is_pair && values::find(record.fields, second).is_none() {
            return Err(record.missing(second, PAIR_FIELD, [first, self.label()]));
        }
        let pair = if is_pair || !same_name(first, second) { record.take_text(second)? } else { None };
        if is_pair && pair.is_none() {
            record.lacks(second);
        }
        record.heed(PAIR_FIELD);
        Ok(Input::new(&text, pair.as_deref()))
    }
}

impl Columns for Names<'_> {
    fn is_wanted(&self, name: &str) -> bool {
        let own = [self.text, self.pair, self.label(), "labels", "input_ids", "attention_mask", "token_type_ids"];
        own.iter().chain(KNOWN_PAIRS.as_flattened()).chain(&GLUE_LABELS).any(|wanted| same_name(name, wanted))
    }

    fn make_a_record(&self, names: &[String]) -> bool {
        let has = |wanted: &&str| names.iter().any(|name| same_name(name, wanted));
        let is_glue = KNOWN_PAIRS.iter().any(|pair| pair.iter().all(has));
        let has_label = [self.label(), "labels"].iter().any(has) || (is_glue && GLUE_LABELS.iter().any(has));
        ([self.text, "input_ids"].iter().any(has) || is_glue) && (has_label || !self.needs_label)
    }
}

/// The text of each record, or its pair of texts.
pub(super) fn inputs(files: &DataFiles, options: &DataOptions) -> Result<Inputs<Input>> {
    let names = Names { needs_label: false, ..Names::new(options) };
    Inputs::read(files, options, &names, names.text, |record| names.texts(record))
}
