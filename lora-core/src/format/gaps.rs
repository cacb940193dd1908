//! What stands between the prompts of a data set and their completions.

use std::collections::BTreeMap;

/// Whether `completion` would run into the last word of `prompt`.
pub(super) fn is_glued(prompt: &str, completion: &str) -> bool {
    !(prompt.is_empty()
        || prompt.ends_with(char::is_whitespace)
        || ends_in_markup(prompt)
        || completion.starts_with(char::is_whitespace))
}

/// A prompt that someone has put through a chat template ends in one of its tokens, or in white space.
pub(super) fn ends_in_markup(prompt: &str) -> bool {
    let tag = prompt.strip_suffix('>').and_then(|rest| rest.rsplit_once('<')).map(|(_, tag)| tag);
    let is_name = |tag: &str| {
        tag.contains(char::is_alphabetic) && tag.chars().all(|it| it.is_alphanumeric() || "|｜_▁/".contains(it))
    };
    prompt.ends_with("[/INST]") || tag.is_some_and(is_name)
}

#[derive(Debug, Default)]
pub(crate) struct Gaps {
    pub(super) glued: usize,
    /// Those that are not.
    pub(super) parted: usize,
    /// The white space in which all of those end their prompts.
    common_end: Option<String>,
    line_ends: usize,
    /// For each white space that a completion starts with, how often it is all the gap.
    starts: BTreeMap<String, usize>,
}

impl Gaps {
    /// `completion` is empty where the record has none.
    pub(crate) fn add(&mut self, prompt: &str, completion: &str) {
        if is_glued(prompt, completion) {
            self.glued += 1;
            return;
        }
        let (end, start) =
            (&prompt[prompt.trim_end().len()..], &completion[..completion.len() - completion.trim_start().len()]);
        self.parted += 1;
        self.line_ends += usize::from(end.ends_with('\n'));
        self.common_end = Some(self.common_end.as_deref().map_or(end, |common| common_suffix(common, end)).to_owned());
        if end.is_empty() && !start.is_empty() {
            *self.starts.entry(start.to_owned()).or_default() += 1;
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.glued + self.parted == 0
    }

    /// Whether the records were written as plain text. A few odd ones do not decide that.
    pub(super) fn are_plain(&self) -> bool {
        self.parted > self.glued
    }

    /// The white space in which the prompts end, apart from a few odd ones.
    pub(super) fn prompt_end(&self) -> String {
        let is_line_break = self.line_ends > 0 && 10 * self.line_ends >= 9 * self.parted;
        self.common_end
            .clone()
            .filter(|end| !end.is_empty())
            .or(is_line_break.then(|| "\n".to_owned()))
            .unwrap_or_default()
    }

    /// What parts a prompt that ends in no white space from its completion.
    pub(super) fn answer_start(&self) -> String {
        self.starts.iter().max_by_key(|(_, count)| **count).map_or("\n", |(start, _)| start).to_owned()
    }
}

fn common_suffix<'a>(text: &'a str, other: &str) -> &'a str {
    let same = text.chars().rev().zip(other.chars().rev()).take_while(|(own, other)| own == other);
    &text[text.len() - same.map(|(own, _)| own.len_utf8()).sum::<usize>()..]
}
