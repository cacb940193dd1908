//! The fields that judge an answer, by the names that data sets give them.

use crate::records::{Fields, values};

/// Each may say whether an answer is good.
pub(in crate::tasks) const MARKS: [&str; 2] = ["label", "kto_tag"];
pub(in crate::tasks) const CHOSEN: [&str; 6] =
    ["chosen", "chosen_response", "response_chosen", "chosen_messages", "preferred_output", "preferred"];
pub(in crate::tasks) const REJECTED: [&str; 6] =
    ["rejected", "rejected_response", "response_rejected", "rejected_messages", "non_preferred_output", "dispreferred"];

/// The first of `names` that holds an answer, which may be blank.
fn answer_field(fields: &Fields, names: [&'static str; 6]) -> Option<&'static str> {
    names.into_iter().find(|name| values::present(fields, name).is_some_and(|value| !value.is_boolean()))
}

pub(in crate::tasks) fn rejected_field(fields: &Fields) -> Option<&'static str> {
    answer_field(fields, REJECTED)
}

pub(in crate::tasks) fn chosen_field(fields: &Fields) -> Option<&'static str> {
    answer_field(fields, CHOSEN)
}
