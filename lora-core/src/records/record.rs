//! One record as a task reads it, which remembers the fields that were used and the warnings that arose.

use std::cell::{OnceCell, RefCell};
use std::path::Path;

use serde_json::Value;

use super::Fields;
use super::file::{DataFile, Place};
use super::meaning::{Meaning, has_content, is_among};
use super::values::{self, Refusal, same_name};
use crate::setting::{COMPLETION_FIELD, IGNORE_FIELD, LABEL_FIELD, PAIR_FIELD, PROMPT_FIELD, Setting, TEXT_FIELD};
use crate::terminal::{listed, quoted, shell_word};

/// For the setting of each part of a record, the names that data sets give that part. Advice names no other field.
const USUAL_NAMES: [(Setting, &str); 5] = [
    (PROMPT_FIELD, "question query instruction input request problem user human q"),
    (COMPLETION_FIELD, "answer response output reply solution target assistant summary translation a"),
    (
        TEXT_FIELD,
        "sentence review content body message comment tweet document description question query transcript \
         transcription words",
    ),
    (PAIR_FIELD, "hypothesis passage answer context document"),
    (LABEL_FIELD, "class category sentiment intent emotion mood topic stars rating score target value tag"),
];

static BLANK: Value = Value::String(String::new());

/// Where a record's images may come from.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) enum ImagesFrom<'a> {
    /// Its model reads only text.
    #[default]
    Nowhere,
    /// It is a request, and must not reach a file.
    Itself,
    /// Also from files, whose paths start at this folder.
    Beside(&'a Path),
}

/// One row as a task reads it. Names are matched in any case, and a field with content that goes unused gets a warning.
pub struct Record<'a> {
    pub(crate) fields: &'a Fields,
    origin: Option<(&'a DataFile, Place)>,
    pub(crate) images: ImagesFrom<'a>,
    /// The settings that have made a difference to it.
    heeded: RefCell<Vec<Setting>>,
    used: RefCell<Vec<&'a Value>>,
    warnings: RefCell<Vec<String>>,
    /// The first field that it cannot do without, and that is empty.
    lacking: OnceCell<String>,
}

impl<'a> Record<'a> {
    pub(crate) fn new(fields: &'a Fields) -> Self {
        let (origin, images, heeded, used, warnings, lacking) = Default::default();
        Self { fields, origin, images, heeded, used, warnings, lacking }
    }

    pub(crate) fn with_images(self, images: ImagesFrom<'a>) -> Self {
        Self { images, ..self }
    }

    pub(crate) fn in_file(fields: &'a Fields, file: &'a DataFile, place: Place) -> Self {
        Self { origin: Some((file, place)), ..Self::new(fields) }
    }

    /// Whether it is a whole file of prose, in its field `text`.
    pub(crate) fn is_prose(&self) -> bool {
        matches!(self.origin, Some((_, Place::Document)))
    }

    /// The names of the classes that the numbers in a field stand for, where its file has them.
    pub(crate) fn class_names(&self, field: &str) -> &'a [String] {
        self.origin.map_or(&[], |(file, _)| file.class_names(field))
    }

    pub(crate) fn expects_decimal_commas(&self) -> bool {
        self.origin.is_some_and(|(file, _)| file.expects_decimal_commas())
    }

    /// Notes that `setting` makes a difference to it.
    pub(crate) fn heed(&self, setting: Setting) {
        self.heeded.borrow_mut().push(setting);
    }

    pub(crate) fn heeded(&self) -> Vec<Setting> {
        self.heeded.take()
    }

    /// The field called `name`, without which the record teaches nothing. If it is empty, the record is skipped. If it is
    /// missing, the refusal advises `setting`, which names another.
    pub fn field(&self, name: &str, setting: Setting) -> Result<&'a Value, Refusal> {
        self.need(name, setting, [name; 2])
    }

    /// The same as text.
    pub fn text(&self, name: &str, setting: Setting) -> Result<String, Refusal> {
        values::text(name, self.field(name, setting)?)
    }

    /// Whether it has a field called `name`, even an empty one.
    pub fn has(&self, name: &str) -> bool {
        values::find(self.fields, name).is_some()
    }

    /// The field called `name` unless it is null or blank, without counting it as used.
    pub fn peek(&self, name: &str) -> Option<&'a Value> {
        values::filled(self.fields, name)
    }

    /// The same, and counts it as used.
    pub fn take(&self, name: &str) -> Option<&'a Value> {
        self.peek(name).inspect(|value| self.used.borrow_mut().push(value))
    }

    pub(crate) fn take_text(&self, name: &str) -> Result<Option<String>, Refusal> {
        self.take(name).map(|value| values::text(name, value)).transpose()
    }

    /// The field called `name`, or a refusal that suggests `setting` with a field that is not `in_use`.
    pub(crate) fn require(&self, name: &str, setting: Setting, in_use: [&str; 2]) -> Result<&'a Value, Refusal> {
        let value = values::present(self.fields, name).ok_or_else(|| self.missing(name, setting, in_use))?;
        self.used.borrow_mut().push(value);
        self.heed(setting);
        Ok(value)
    }

    /// The same for a field without which the record teaches nothing. If it is empty, the record is to be skipped.
    pub(crate) fn need(&self, name: &str, setting: Setting, in_use: [&str; 2]) -> Result<&'a Value, Refusal> {
        if values::find(self.fields, name).is_some() && self.peek(name).is_none() {
            self.lacks(name);
            return Ok(&BLANK);
        }
        self.require(name, setting, in_use)
    }

    pub(crate) fn lacks(&self, name: &str) {
        self.lacking.get_or_init(|| name.to_owned());
    }

    /// Why the record is to be skipped, if it is.
    pub(crate) fn reason_to_skip(&self) -> Option<String> {
        self.lacking.get().map(|name| format!("skipped, since its {} is empty", quoted(name)))
    }

    /// The refusal for a field that is not there. `setting` is the one that names another.
    pub(crate) fn missing(&self, name: &str, setting: Setting, in_use: [&str; 2]) -> Refusal {
        self.missing_beside(name, ("", setting), in_use)
    }

    /// The same where that setting works only beside those that the advice starts with.
    pub(crate) fn missing_beside(&self, name: &str, (start, setting): (&str, Setting), in_use: [&str; 2]) -> Refusal {
        if values::find(self.fields, name).is_some() {
            return format!("{} is null or NaN; fill it in or remove the record", quoted(name));
        }
        let usual = USUAL_NAMES.into_iter().find(|(own, _)| *own == setting).map_or("", |(_, names)| names);
        let is_used = |key: &str| in_use.into_iter().chain(start.split(' ')).any(|used| same_name(key, used));
        let free = self.unused().into_iter().map(|(key, _)| key).filter(|key| !is_used(key));
        let fitting = Vec::from_iter(free.filter(|key| is_among(key, usual)));
        let fix = match fitting[..] {
            [only] => format!("pass {start}{setting} {}", shell_word(only)),
            _ => format!("add it, or if it has another name, pass {start}{setting} NAME"),
        };
        format!("no {} field (found {}); {fix}", quoted(name), listed(self.fields.keys()))
    }

    pub(crate) fn warn(&self, text: impl Into<String>) {
        self.warnings.borrow_mut().push(text.into());
    }

    fn unused(&self) -> Vec<(&'a String, &'a Value)> {
        let used = self.used.borrow();
        self.fields.iter().filter(|(_, value)| !used.iter().any(|&other| std::ptr::eq(other, *value))).collect()
    }

    /// Whether the field called `name` has content that the task has not used.
    pub(crate) fn is_unused(&self, name: &str) -> bool {
        let is_used = |value| self.used.borrow().iter().any(|&other| std::ptr::eq(other, value));
        self.peek(name).is_some_and(|value| has_content(name, value) && !is_used(value))
    }

    /// What the task has `parsed`, unless that leaves the record's images, audio or video unused. For a model that reads
    /// only text that comes before any other fault, since no advice on fields would help.
    pub(crate) fn with_all_media<T>(&self, parsed: Result<T, Refusal>) -> Result<T, Refusal> {
        match self.images {
            ImagesFrom::Nowhere => self.refuse_unused_media().and(parsed),
            _ => parsed.and_then(|parsed| self.refuse_unused_media().map(|()| parsed)),
        }
    }

    fn refuse_unused_media(&self) -> Result<(), Refusal> {
        self.refuse_unused(|meaning, _| {
            let Meaning::Media(kind) = meaning else { return None };
            Some(match (self.images, kind) {
                (ImagesFrom::Nowhere, _) => {
                    format!("names {kind}, but this model reads only text; choose a model that takes {kind}")
                }
                (_, "images") => "names images that the model would not see; list them in \"images\", in a record \
                                  with a prompt, a text or messages"
                    .to_owned(),
                _ => format!("names {kind}, but this model takes only text and images"),
            })
        })
    }

    /// Refuses a record with an unused field for which `objection` says what it does and how to use it.
    pub(crate) fn refuse_unused(&self, objection: impl Fn(Meaning, &str) -> Option<String>) -> Result<(), Refusal> {
        let objected = |(name, value): (&'a String, _)| Some((&**name, objection(Meaning::of(name, value)?, name)?));
        let all = Vec::from_iter(self.unused().into_iter().filter_map(objected));
        let Some((name, why)) = all.first() else { return Ok(()) };
        let names = Vec::from_iter(all.iter().map(|(name, _)| *name));
        Err(format!("the field {} {why}. {}", quoted(name), how_to_ignore(&names)))
    }

    /// The warnings, with one for each field of real content that was not used.
    pub(crate) fn finish(self) -> Vec<String> {
        let unused = self.unused().into_iter().filter(|(name, value)| has_content(name, value));
        let unused = unused.map(|(name, _)| format!("the field {} is not used", quoted(name)));
        self.warnings.take().into_iter().chain(unused).collect()
    }
}

/// The last choice of a refusal for fields that would change what is learnt.
pub(crate) fn how_to_ignore(names: &[&str]) -> String {
    format!("Only if it has no bearing on what is to be learnt, pass {IGNORE_FIELD} {}", shell_word(names.join(",")))
}
