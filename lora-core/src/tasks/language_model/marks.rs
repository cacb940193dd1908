//! Answers that are each marked good or bad.

use std::collections::HashMap;

use serde_json::Value;

use super::judging_fields::MARKS;
use super::records::Transcripts;
use crate::records::values::{self, Refusal, same_name};
use crate::records::{DataFiles, Fields, Record, how_to_ignore, meaning};
use crate::setting::LABEL_FIELD;
use crate::terminal::quoted;

impl<'a> Transcripts<'a> {
    fn answer<'f>(&self, fields: &'f Fields) -> Option<&'f Value> {
        let names = [self.completion, "messages", "conversations", "output", "response"];
        names.into_iter().find_map(|name| values::present(fields, name))
    }

    /// The fields that may mark the record's answer, even if they are empty.
    fn mark_fields(&self, fields: &Fields) -> Vec<&'a str> {
        let names = self.options.label_field.as_deref().map_or(MARKS.to_vec(), |name| vec![name]);
        let is_mark = |name: &&str| !same_name(name, self.completion) && values::find(fields, name).is_some();
        names.into_iter().filter(|_| self.answer(fields).is_some()).filter(is_mark).collect()
    }

    /// Whether a label only says again what the answer is, as in a classifier's data that was rewritten as text.
    fn repeats_answer(&self, fields: &Fields, label: &Value) -> bool {
        let text = |value: &Value| values::text("", value).ok().map(|text| text.trim().to_lowercase());
        self.answer(fields).and_then(text).is_some_and(|answer| Some(answer) == text(label))
    }

    /// The field that marks the record's answer as bad, if one plainly does.
    pub(super) fn bad_mark(&self, record: &Record<'_>) -> Option<&'a str> {
        let verdict = if self.options.label_field.is_some() { meaning::verdict } else { meaning::plain_verdict };
        let is_bad = |label: &Value| verdict(label) == Some(false) && !self.repeats_answer(record.fields, label);
        self.mark_fields(record.fields).into_iter().find(|name| record.peek(name).is_some_and(is_bad))
    }

    /// Uses the marks that agree with learning the answer as a right one.
    pub(super) fn take_harmless_marks(&self, record: &Record<'_>) {
        for name in self.mark_fields(record.fields) {
            record.heed(LABEL_FIELD);
            let is_good = |label: &Value| self.options.label_field.is_some() && meaning::verdict(label) == Some(true);
            let is_harmless = |label: &&Value| {
                is_good(label)
                    || meaning::plain_verdict(label) == Some(true)
                    || self.repeats_answer(record.fields, label)
            };
            record.peek(name).filter(is_harmless).and_then(|_| record.take(name));
        }
    }

    /// Whether the answer is good, for KTO.
    pub(super) fn mark(&self, record: &Record<'_>) -> Result<bool, Refusal> {
        let names = self.mark_fields(record.fields);
        let missing = format!(
            "has no \"label\" by which KTO tells good answers from bad ones; {LABEL_FIELD} names another field"
        );
        let first = names.first().ok_or(missing)?;
        record.heed(LABEL_FIELD);
        let verdict = |(name, label): (&str, &Value)| {
            meaning::verdict(label).ok_or_else(|| {
                let (field, label, choice) = (quoted(name), values::describe(label), how_to_ignore(&[name]));
                format!("{field} is {label}, but KTO needs good or bad, true or false, or 1 or 0; correct it. {choice}")
            })
        };
        let filled = names.iter().filter_map(|&name| Some((name, record.take(name)?)));
        let verdicts: Vec<bool> = filled.map(verdict).collect::<Result<_, _>>()?;
        if verdicts.is_empty() {
            record.lacks(first);
        }
        Ok(!verdicts.contains(&false))
    }

    /// Whether some answers are marked bad. Labels that only number two answers, given again and again, are classes.
    pub(super) fn has_bad_answers(&self, files: &DataFiles, first: &Fields) -> bool {
        if self.mark_fields(first).is_empty() {
            return false;
        }
        let (mut answers, mut records, mut has_bad, mut is_varied) = (HashMap::new(), 0, false, false);
        self.options.find_record(files, self, |fields| {
            let (is_bad, answer) = (self.bad_mark(&Record::new(fields)).is_some(), self.answer(fields).cloned());
            is_varied |= *answers.entry(is_bad).or_insert_with(|| answer.clone()) != answer;
            (records, has_bad) = (records + 1, has_bad || is_bad);
            has_bad && is_varied
        });
        has_bad && (is_varied || records <= 2 || answers.len() < 2)
    }
}
