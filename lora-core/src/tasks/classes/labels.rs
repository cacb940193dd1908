//! The label of a record.

use crate::heads::{ClassIds, normalised};
use crate::records::values::{self, Refusal, present};
use crate::records::{Fields, Record};
use crate::setting::{LABEL_FIELD, TASK};
use crate::tasks::{DataOptions, pairs};
use crate::terminal::quoted;

/// What stands between the labels in one cell.
pub(in crate::tasks) const JOINERS: [char; 3] = [',', ';', '|'];

/// The name of the field that holds the record's label.
pub(in crate::tasks) fn field<'a>(fields: &Fields, options: &'a DataOptions) -> &'a str {
    let of_glue = if pairs::known(fields).is_some() { &pairs::GLUE_LABELS[..] } else { &[] };
    let mut usual = ["label", "labels"].iter().chain(of_glue);
    let found = usual.clone().find(|name| present(fields, name).is_some());
    let found = found.or_else(|| usual.find(|name| values::find(fields, name).is_some()));
    options.label_field.as_deref().unwrap_or(found.unwrap_or(&"label"))
}

/// Whether a label can only stand for a missing value.
pub(super) fn is_missing(label: &str) -> bool {
    matches!(label, "nan" | "NaN" | "#N/A" | "#DIV/0!" | "#NAME?" | "#REF!" | "#VALUE!" | "#NUM!" | "#NULL!")
}

/// Whether it may.
pub(super) fn may_be_missing(label: &str) -> bool {
    let words = ["na", "n/a", "n.a.", "<na>", "null", "none", "nil", "?", "-", "--", "–", "—", "."];
    is_missing(label) || words.iter().any(|word| word.eq_ignore_ascii_case(label))
}

/// `input` is the field that the label belongs to.
fn read(record: &Record<'_>, options: &DataOptions, input: &str, classes: &ClassIds) -> Result<String, Refusal> {
    let name = field(record.fields, options);
    let value = record.need(name, LABEL_FIELD, [input, name])?;
    let label = values::text(name, value)
        .map_err(|why| format!("{why}; each record has one class, unless you pass {TASK} multi-label"))?;
    let label = normalised(&label);
    if label.is_empty() {
        return Err(format!("{} is empty; fill it in or remove the record", quoted(name)));
    } else if is_missing(&label) || (may_be_missing(&label) && classes.get(&label).is_err()) {
        let fix = "fill it in, or empty it to skip the record";
        return Err(format!("{} is {label}, which stands for a missing value; {fix}", quoted(name)));
    }
    if may_be_missing(&label) && !label.eq_ignore_ascii_case("none") {
        record.warn(format!(
            "the label {} is taken for a class, though it may stand for a missing value",
            quoted(&label)
        ));
    } else if label.parse::<f64>().is_ok_and(|number| number.is_finite() && number.fract() != 0.0) {
        record.warn(
            format!("the label is a number with a fraction, yet each value is taken for a class; {TASK} regress learns the number"),
        );
    } else if label.contains(JOINERS) {
        record.warn(format!(
            "the label looks like a list of labels, yet it is taken for one class; {TASK} multi-label parts them"
        ));
    }
    Ok(label)
}

/// The model's id for a record's label, by the name that its file has for a number if the model knows that.
pub(in crate::tasks) fn class(
    record: &Record<'_>,
    options: &DataOptions,
    input: &str,
    classes: &ClassIds,
) -> Result<u32, Refusal> {
    id(record, &read(record, options, input, classes)?, record.class_names(field(record.fields, options)), classes)
}

/// The same for any one label, with the names that its file has `declared`.
pub(in crate::tasks) fn id(
    record: &Record<'_>,
    label: &str,
    declared: &[String],
    classes: &ClassIds,
) -> Result<u32, Refusal> {
    let named =
        label.parse::<usize>().ok().and_then(|number| declared.get(number)).filter(|it| it.parse::<i64>().is_err());
    let id = named.and_then(|name| classes.get(name).ok()).map_or_else(|| classes.get(label), Ok)?;
    let own = classes.name(id);
    if named.is_none() && normalised(own) != label && own.to_lowercase() == label.to_lowercase() {
        record.warn(format!("the label {} is read as {}", quoted(label), quoted(own)));
    }
    Ok(id)
}
