//! The ways to turn text into ids: whole, as a prompt, or as the continuation of other text.

use std::ops::Range;

use super::Tokenizer;
use super::literal::{self, LITERAL};
use crate::error::{Error, Result};
use crate::setting::MAX_LEN;

/// A tokenizer takes over 150 bytes for each byte of text, so a longer text goes through it in pieces.
const PIECE_BYTES: usize = 128 << 10;

/// What a tokenizer adds to any text.
#[derive(Debug, Default)]
pub(super) struct Frame {
    pub(super) before: Vec<u32>,
    pub(super) after: Vec<u32>,
    /// Whether it puts a space before the first word.
    adds_space: bool,
}

impl Frame {
    pub(super) fn of(tokenizer: &Tokenizer) -> Result<Self> {
        let bare = tokenizer.ids("a")?;
        let framed = tokenizer.run(|| tokenizer.inner.encode_fast("a", true))?.get_ids().to_vec();
        let start = (0..framed.len()).find(|&at| framed[at..].starts_with(&bare)).unwrap_or(framed.len());
        let (before, after) = (framed[..start].to_vec(), framed.get(start + bare.len()..).unwrap_or_default().to_vec());
        Ok(Self { before, after, adds_space: !tokenizer.ids("\na")?.ends_with(&bare) })
    }
}

impl Tokenizer {
    /// The ids of `text`. With `special_tokens` they include those that the tokenizer puts around a text, though never
    /// a second start token.
    pub fn encode(&self, text: &str, special_tokens: bool) -> Result<Vec<u32>> {
        let ids = self.ids_in_pieces(text, false)?;
        Ok(if special_tokens { [self.start_of(&ids), &ids, &self.frame.after].concat() } else { ids })
    }

    /// The ids of `text` with no special tokens, each with the bytes that it stands for.
    pub fn encode_with_offsets(&self, text: &str) -> Result<Vec<(u32, Range<usize>)>> {
        let (mut tokens, mut start) = (Vec::new(), 0);
        while start < text.len() {
            let piece = &text[start..start + piece_length(&text[start..])];
            let encoded = self.run(|| self.inner.encode(piece, false))?;
            let offsets = encoded.get_offsets().iter().map(|&(first, end)| start + first..start + end);
            tokens.extend(encoded.get_ids().iter().copied().zip(offsets));
            start += piece.len();
        }
        Ok(tokens)
    }

    /// The ids of a text that the model is to go on from, and so with no end token after it.
    pub(crate) fn encode_start(&self, text: &str) -> Result<Vec<u32>> {
        let ids = self.ids_in_pieces(text, false)?;
        let after = self.end_token().ok().and_then(|end| self.frame.after.strip_suffix(&[end]));
        Ok([self.start_of(&ids), &ids, after.unwrap_or(&self.frame.after)].concat())
    }

    /// The ids of a text that follows another, and so with no space put before it.
    pub(crate) fn encode_continuation(&self, text: &str) -> Result<Vec<u32>> {
        self.ids_in_pieces(text, true)
    }

    /// Adds the end token, unless `text`, which `ids` ends with, has one at its end.
    pub(crate) fn end(&self, ids: &mut Vec<u32>, text: &str) -> Result<()> {
        let end = self.end_token()?;
        let mut endings = self.stop_tokens.iter().filter_map(|&id| self.inner.id_to_token(id));
        ids.extend((!endings.any(|token| text.trim_end().ends_with(&token))).then_some(end));
        Ok(())
    }

    /// What `more` adds to the `ids` of `text` when they are tokenised as one, unless that would change those ids.
    pub(crate) fn encode_after(&self, ids: &[u32], text: &str, more: &str) -> Result<Option<Vec<u32>>> {
        let joined = |ids: &[u32], text: &str| {
            Ok(self.ids_in_pieces(&format!("{text}{more}"), false)?.strip_prefix(ids).map(<[u32]>::to_vec))
        };
        // Tokenising starts afresh at an added token, so what stands before the last one need not be read again.
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let last = ids.iter().enumerate().rev().find_map(|(at, id)| Some((at, text.rfind(&added.get(id)?.content)?)));
        match last.map(|(at, offset)| joined(&ids[at..], &text[offset..])).transpose()?.flatten() {
            None => joined(ids, text),
            found => Ok(found),
        }
    }

    /// At most `max_len` ids that keep their closing special tokens, and how many were cut to fit.
    pub(crate) fn encode_within(&self, text: &str, max_len: usize) -> Result<(Vec<u32>, usize)> {
        let Frame { before, after, .. } = &self.frame;
        let (room, ids) = (self.room_within(max_len)?, self.ids_in_pieces(text, false)?);
        let (kept, lost) = ids.split_at(room.min(ids.len()));
        match [before, kept, after].concat() {
            framed if framed.is_empty() => Err(Error::invalid("the text is empty, so there is nothing to classify")),
            framed => Ok((framed, lost.len())),
        }
    }

    /// How many ids fit beside the special tokens around a text.
    pub(crate) fn room_within(&self, max_len: usize) -> Result<usize> {
        room(max_len, self.frame.before.len() + self.frame.after.len())
    }

    /// `ids` with the special tokens around them.
    pub(crate) fn framed(&self, ids: &[u32]) -> Vec<u32> {
        [&self.frame.before, ids, &self.frame.after].concat()
    }

    /// The special tokens that go before any text.
    pub(crate) fn start_tokens(&self) -> &[u32] {
        &self.frame.before
    }

    fn start_of(&self, ids: &[u32]) -> &[u32] {
        let before = &self.frame.before[..];
        let own = self.special_id("bos_token").filter(|start| ids.first() == Some(start));
        own.and_then(|start| before.strip_suffix(&[start])).unwrap_or(before)
    }

    pub(super) fn ids_in_pieces(&self, text: &str, is_continuation: bool) -> Result<Vec<u32>> {
        let (mut ids, mut rest) = (Vec::new(), text);
        while !rest.is_empty() {
            let (piece, later) = rest.split_at(piece_length(rest));
            let follows_text = is_continuation || rest.len() < text.len();
            ids.extend(if follows_text && self.frame.adds_space {
                self.ids_without_space(piece)?
            } else {
                self.ids(piece)?
            });
            rest = later;
        }
        Ok(ids)
    }

    /// The space goes to a first character that merges with nothing, whose tokens are then taken off.
    fn ids_without_space(&self, text: &str) -> Result<Vec<u32>> {
        for first in ["\n", "\u{1}"] {
            if let Some(ids) = self.ids(&format!("{first}{text}"))?.strip_prefix(&self.ids(first)?[..]) {
                return Ok(ids.to_vec());
            }
        }
        self.ids(text)
    }

    fn ids(&self, text: &str) -> Result<Vec<u32>> {
        if text.contains(LITERAL) {
            return self.run(|| literal::ids(&self.inner, text));
        }
        Ok(self.run(|| self.inner.encode_fast(text, false))?.get_ids().to_vec())
    }
}

pub(super) fn room(max_len: usize, special: usize) -> Result<usize> {
    let too_short = || Error::setting(MAX_LEN, format!("must be more than this model's {special} special tokens"));
    max_len.checked_sub(special).filter(|&room| room > 0).ok_or_else(too_short)
}

/// A piece ends between a word and the space after it, which no token spans. Failing that, it ends at punctuation.
fn piece_length(text: &str) -> usize {
    if text.len() <= PIECE_BYTES {
        return text.len();
    }
    let (earliest, latest) = (text.floor_char_boundary(PIECE_BYTES / 2), text.floor_char_boundary(PIECE_BYTES));
    let word_end = |is_boundary: fn(char) -> bool| {
        let mut places = text[earliest..latest].rmatch_indices(is_boundary).map(|(at, _)| earliest + at);
        places.find(|&at| text[..at].ends_with(char::is_alphanumeric))
    };
    word_end(|c| c == ' ').or_else(|| word_end(|c| matches!(c, '\n' | ',' | '。' | '，'))).unwrap_or(latest)
}
