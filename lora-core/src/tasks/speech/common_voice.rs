//! Common Voice's layout: tables of `path` and `sentence` beside a folder of `clips`.

use std::path::{Path, PathBuf};

use crate::records::{Fields, values};

pub(super) const CLIPS: &str = "clips";
/// Its columns about the speaker and the votes.
pub(super) const DESCRIPTIONS: [&str; 10] = [
    "client_id",
    "sentence_id",
    "sentence_domain",
    "age",
    "gender",
    "accent",
    "accents",
    "variant",
    "locale",
    "segment",
];
/// Its tables of rejected or unchecked clips, and those that list no transcripts.
const OTHER_TABLES: [&str; 7] =
    ["invalidated", "other", "reported", "clip_durations", "times", "validated_sentences", "unvalidated_sentences"];
/// It repeats the records of the splits.
const ALL_CHECKED: &str = "validated";

/// Whether a table that was found in a folder, among `tables`, is one that must not be read with them.
pub(super) fn is_left_out(table: &Path, tables: &[PathBuf]) -> bool {
    let is = |path: &Path, name: &str| path.file_name().is_some_and(|it| *it == *format!("{name}.tsv"));
    let is_other = |path: &Path| OTHER_TABLES.iter().any(|name| is(path, name));
    let has_split = || tables.iter().any(|it| it != table && it.parent() == table.parent() && !is_other(it));
    is_split(table) && (is_other(table) || (is(table, ALL_CHECKED) && has_split()))
}

/// Whether the table lists only some of the clips beside it.
pub(super) fn is_split(table: &Path) -> bool {
    table.extension().is_some_and(|it| it == "tsv") && table.with_file_name(CLIPS).is_dir()
}

pub(super) fn locale(fields: &Fields) -> Option<&str> {
    values::filled(fields, "locale")?.as_str()
}
