//! Turns tokens into text as they arrive.

use crate::error::Result;
use crate::tokenizer::{Markup, Tokenizer};

pub(super) struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    pub(super) ids: Vec<u32>,
    /// How many of them have become text.
    decoded: usize,
    /// Whether text has come before. SentencePiece takes the space off the start of any text, so there a word is put first.
    follows_text: bool,
    word: Option<(Vec<u32>, String)>,
}

impl<'a> TextStream<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer, follows_text: bool) -> Self {
        Self { tokenizer, ids: Vec::new(), decoded: 0, follows_text, word: None }
    }

    /// The text that is whole now, with the tokens of the answer's syntax [marked](Markup::marked).
    pub(super) fn push(&mut self, id: u32) -> Result<String> {
        if let Some(mark) = self.tokenizer.markup().mark_of(id) {
            let text = self.flush(false)?;
            self.ids.push(id);
            (self.decoded, self.follows_text) = (self.ids.len(), true);
            return Ok(format!("{text}{mark}"));
        }
        self.ids.push(id);
        let text = self.pending()?;
        if text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.follows_text |= !text.is_empty() || (self.tokenizer.has_token(id) && !self.tokenizer.is_special(id));
        self.decoded = self.ids.len();
        Ok(text)
    }

    /// What is held back. If the answer `is_cut`, that is without the character that it ends inside of.
    pub(super) fn flush(&mut self, is_cut: bool) -> Result<String> {
        let text = self.pending()?;
        self.decoded = self.ids.len();
        Ok(if is_cut { text.trim_end_matches(char::REPLACEMENT_CHARACTER).to_owned() } else { text })
    }

    fn pending(&mut self) -> Result<String> {
        let (tokenizer, pending) = (self.tokenizer, &self.ids[self.decoded..]);
        if self.follows_text && self.word.is_none() {
            let ids = tokenizer.encode("a", false)?;
            self.word = Some((ids.clone(), tokenizer.decode(&ids, true)?));
        }
        let after_word = self.word.as_ref().map(|(ids, word)| {
            tokenizer.decode(&[ids, pending].concat(), true).map(|text| text.strip_prefix(word).map(str::to_owned))
        });
        let text = after_word.transpose()?.flatten().map_or_else(|| tokenizer.decode(pending, true), Ok)?;
        Ok(text.replace(Markup::is_mark, ""))
    }
}
