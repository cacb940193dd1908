//! The name of a task that one and the same checkpoint can be trained for.

use std::fmt;

/// What a model that is not to write text is trained for. It parses from the id of any task that is linked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TaskName(pub(crate) &'static str);

#[allow(non_upper_case_globals, reason = "they read, and match, as an enum's variants")]
impl TaskName {
    /// Classification: one class for each text, pair of texts or image.
    pub const Classify: Self = Self("classify");
    /// Multi-label classification: any number of labels for each text.
    pub const MultiLabel: Self = Self("multi-label");
    /// Regression: a number for each text or pair of texts.
    pub const Regress: Self = Self("regress");
    /// A logit for a query with a passage, by which passages are sorted.
    pub const Rerank: Self = Self("rerank");
    /// Token classification, such as NER.
    pub const Tag: Self = Self("tag");
    /// A vector for each text.
    pub const Embed: Self = Self("embed");
}

impl fmt::Display for TaskName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.0)
    }
}
