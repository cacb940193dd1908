//! What a data set holds, and what reading it left out.

use std::fmt;

use crate::terminal::{counted, with_commas};

/// The size of a data set, and how much of its file was cut or skipped. It prints as one line.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Stats {
    pub(super) records: usize,
    pub(super) examples: usize,
    pub(super) lost: usize,
    pub(super) tokens: usize,
    pub(super) supervised: usize,
    pub(super) cut: usize,
    pub(super) skipped: usize,
    pub(super) max_len: usize,
    /// The files' text encodings other than UTF-8.
    pub(super) encodings: Vec<String>,
    /// The same in its task's words.
    pub(super) line: String,
}

impl Stats {
    /// How many records or images are used. Each chunk of a long text counts as a record.
    pub fn records(&self) -> usize {
        self.records
    }

    /// How many examples they make. A chat makes several if its template rewrites earlier turns.
    pub fn examples(&self) -> usize {
        self.examples
    }

    /// How many tokens the length limit cut off the used records.
    pub fn lost_tokens(&self) -> usize {
        self.lost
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

    /// The usual line of counts, with what a task has to say after the records and after the tokens.
    pub fn with_details(&self, of_records: &str, of_tokens: &str) -> String {
        let (records, tokens) = (counted(self.records, "record"), counted(self.tokens, "token"));
        let [cut, max_len, skipped] = [self.cut, self.max_len, self.skipped].map(with_commas);
        let reason = if self.skipped > 0 { " with nothing to supervise" } else { "" };
        let examples = if self.examples > self.records {
            format!(" as {}", counted(self.examples, "example"))
        } else {
            String::new()
        };
        let mut line = format!(
            "{records}{examples}{of_records}, {tokens}{of_tokens}; {cut} cut at {max_len} tokens, {skipped} skipped{reason}"
        );
        if self.lost > 0 {
            line += &format!("; {} lost to the cut", counted(self.lost, "token"));
        }
        if !self.encodings.is_empty() {
            line += &format!("; read as {}", self.encodings.join(" and "));
        }
        line
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.line)
    }
}
