//! What a data set holds, and what reading it left out.

use std::fmt;

use crate::model::with_commas;

/// The size of a data set, and how much of its file was cut or skipped. It prints as one line.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Stats {
    pub(super) records: usize,
    pub(super) tokens: usize,
    pub(super) supervised: usize,
    pub(super) cut: usize,
    pub(super) skipped: usize,
    /// The length that records were cut at, or `None` for images.
    pub(super) max_len: Option<usize>,
    pub(super) classes: Option<usize>,
    /// An encoding that had to be guessed.
    pub(super) encoding: Option<&'static str>,
}

impl Stats {
    /// How many records or images are used.
    pub fn records(&self) -> usize {
        self.records
    }

    /// How many tokens they hold. An image counts as one.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// How many targets the loss is taken over. A class counts as one.
    pub fn supervised(&self) -> usize {
        self.supervised
    }

    /// How many of the used records lost their end to the length limit.
    pub fn cut(&self) -> usize {
        self.cut
    }

    /// How many records had nothing to supervise, or how many files in an image folder were not used.
    pub fn skipped(&self) -> usize {
        self.skipped
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |count: usize, one: &str, many: &str| {
            format!("{} {}", with_commas(count), if count == 1 { one } else { many })
        };
        let classes = self.classes.map(|classes| format!(" in {}", count(classes, "class", "classes")));
        let classes = classes.unwrap_or_default();
        let Some(max_len) = self.max_len else {
            let (images, files) = (count(self.records, "image", "images"), count(self.skipped, "file", "files"));
            return write!(f, "{images}{classes}; {files} skipped");
        };
        write!(f, "{}{classes}, {}", count(self.records, "record", "records"), count(self.tokens, "token", "tokens"))?;
        if self.classes.is_none() {
            write!(f, ", {} supervised", with_commas(self.supervised))?;
        }
        write!(
            f,
            "; {} cut at {} tokens, {} skipped",
            with_commas(self.cut),
            with_commas(max_len),
            with_commas(self.skipped)
        )?;
        if self.skipped > 0 {
            write!(f, " with nothing to supervise")?;
        }
        self.encoding.map_or(Ok(()), |encoding| write!(f, "; read as {encoding}"))
    }
}
