//! Turns tokens into text as they arrive.

use crate::data::Tokenizer;
use crate::error::Result;

type Sink<'a> = &'a mut dyn FnMut(&str) -> Result<()>;

/// A token's text depends on its neighbours: it may be part of a character, or lose its space at the start. So new
/// tokens are decoded together with the last ones shown, which also keeps the work for each token constant.
pub(super) struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    ids: Vec<u32>,
    text: String,
    /// `ids[context..shown]` gave the last piece of text, and `ids[shown..]` have not been shown.
    context: usize,
    shown: usize,
}

impl<'a> TextStream<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, ids: Vec::new(), text: String::new(), context: 0, shown: 0 }
    }

    pub(super) fn push(&mut self, id: u32, sink: Sink<'_>) -> Result<()> {
        self.ids.push(id);
        let piece = self.unshown()?;
        if piece.ends_with(char::REPLACEMENT_CHARACTER) { Ok(()) } else { self.show(&piece, sink) }
    }

    /// The whole text and its tokens.
    pub(super) fn finish(mut self, sink: Sink<'_>) -> Result<(String, Vec<u32>)> {
        self.show(&self.unshown()?, sink)?;
        Ok((self.text, self.ids))
    }

    fn unshown(&self) -> Result<String> {
        let decode = |ids| self.tokenizer.decode(ids, true);
        let before = decode(&self.ids[self.context..self.shown])?;
        match decode(&self.ids[self.context..])?.strip_prefix(&before) {
            Some(piece) => Ok(piece.to_owned()),
            None => decode(&self.ids[self.shown..]),
        }
    }

    fn show(&mut self, piece: &str, sink: Sink<'_>) -> Result<()> {
        if piece.is_empty() {
            return Ok(());
        }
        (self.context, self.shown) = (self.shown, self.ids.len());
        self.text += piece;
        sink(piece)
    }
}
