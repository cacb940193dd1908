//! Records of a text, a pair of texts or their tokens, with a target.

use super::classifier;
use crate::error::{Error, Result};
use crate::network::Model;
use crate::records::values::{self, Refusal, same_name};
use crate::records::{Columns, DataFiles, Record};
use crate::setting::{PAIR_FIELD, TEXT_FIELD};
use crate::tasks::pairs::{self, GLUE_LABELS, GLUE_PAIRS};
use crate::tasks::sequences::{Sequence, check_vocabulary};
use crate::tasks::{DataOptions, Inputs};
use crate::tokenizer::Tokenizer;

pub(in crate::tasks) enum Content {
    Texts(String, Option<String>),
    /// With their types, or none if all are 0.
    Tokens(Vec<u32>, Vec<u32>),
}

/// The field names in force.
#[derive(Clone, Copy)]
pub(in crate::tasks) struct Names<'a> {
    options: &'a DataOptions,
    text: &'a str,
    pair: &'a str,
    needs_label: bool,
}

impl<'a> Names<'a> {
    pub(in crate::tasks) fn new(options: &'a DataOptions) -> Self {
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
            return self.texts(record).map(|(text, pair)| Content::Texts(text, pair));
        };
        let attention = record.take("attention_mask");
        let types = record.take("token_type_ids").map(|types| values::beside("token_type_ids", types, ids, attention));
        Ok(Content::Tokens(values::tokens(ids, None, attention, &[])?.0, types.transpose()?.unwrap_or_default()))
    }

    fn texts(&self, record: &Record<'_>) -> Result<(String, Option<String>), Refusal> {
        let of_glue = pairs::of_glue(record.fields).filter(|_| !self.names_texts());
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
        Ok((text, pair))
    }
}

impl Content {
    pub(super) fn is_pair(&self) -> bool {
        match self {
            Self::Texts(_, pair) => pair.is_some(),
            Self::Tokens(_, types) => types.iter().any(|&it| it != 0),
        }
    }

    /// A sequence whose `extra` is its token types, if it is a pair.
    pub(super) fn encode<'a>(
        &self,
        targets: Vec<u32>,
        (model, max_len): (&Model, usize),
        tokenizer: impl FnOnce() -> Result<&'a Tokenizer>,
    ) -> Result<Sequence> {
        if self.is_pair() && !classifier(model).is_some_and(|it| it.takes_pairs()) {
            let fix = "join them in one text, or have it use Pass::token_types and return true from `takes_pairs`";
            return Err(Error::invalid(format!("this is a pair of texts, but this architecture reads one; {fix}")));
        }
        let ([ids, types], lost) = match self {
            Self::Texts(text, Some(pair)) => tokenizer()?.encode_pair_within([text, pair], max_len)?,
            Self::Texts(text, None) => {
                tokenizer()?.encode_within(text, max_len).map(|(ids, lost)| ([ids, Vec::new()], lost))?
            }
            Self::Tokens(ids, _) if ids.is_empty() => return Err(Error::invalid("\"input_ids\" is empty")),
            Self::Tokens(ids, types) => {
                let kept = [ids, types].map(|list| list[..list.len().min(max_len)].to_vec());
                (kept, ids.len().saturating_sub(max_len))
            }
        };
        check_vocabulary(&ids, model)?;
        if ids.is_empty() {
            return Err(Error::invalid("both texts are empty, so there is nothing to classify"));
        }
        Ok(Sequence::new(ids, targets, lost).with_extra(if self.is_pair() { types } else { Vec::new() }))
    }
}

impl Columns for Names<'_> {
    fn is_wanted(&self, name: &str) -> bool {
        let own = [self.text, self.pair, self.label(), "labels", "input_ids", "attention_mask", "token_type_ids"];
        own.iter().chain(GLUE_PAIRS.as_flattened()).chain(&GLUE_LABELS).any(|wanted| same_name(name, wanted))
    }

    fn make_a_record(&self, names: &[String]) -> bool {
        let has = |wanted: &&str| names.iter().any(|name| same_name(name, wanted));
        let is_glue = GLUE_PAIRS.iter().any(|pair| pair.iter().all(has));
        let has_label = [self.label(), "labels"].iter().any(has) || (is_glue && GLUE_LABELS.iter().any(has));
        ([self.text, "input_ids"].iter().any(has) || is_glue) && (has_label || !self.needs_label)
    }
}

pub(super) fn inputs(files: &DataFiles, options: &DataOptions) -> Result<Inputs<String>> {
    let names = Names { needs_label: false, ..Names::new(options) };
    Ok(Inputs::read(files, options.encoding.as_deref(), (&names, names.text), |record| names.texts(record))?
        .into_texts())
}
