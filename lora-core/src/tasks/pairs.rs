//! The names that GLUE's files, and those of retrieval, give to a pair of texts and its label.

use crate::records::values::{Fields, find};

pub(super) const KNOWN_PAIRS: [[&str; 2]; 7] = [
    ["sentence1", "sentence2"],
    ["#1 String", "#2 String"],
    ["question1", "question2"],
    ["question", "sentence"],
    ["premise", "hypothesis"],
    ["query", "passage"],
    ["query", "document"],
];
pub(super) const GLUE_LABELS: [&str; 4] = ["gold_label", "is_duplicate", "quality", "score"];

/// The fields of the two texts, in a record that has no `text`.
pub(super) fn known(fields: &Fields) -> Option<[&'static str; 2]> {
    let has = |name: &str| find(fields, name).is_some();
    KNOWN_PAIRS.into_iter().find(|pair| pair.iter().all(|name| has(name)) && !has("text"))
}

/// Whether a field of such a record only tells where it is from, or repeats its texts or its label.
pub(super) fn describes_glue_record(name: &str) -> bool {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    ["genre", "year", "source", "promptID", "pairID"].contains(&stem)
        || name.ends_with("_parse")
        || (stem == "label" && stem != name)
}
