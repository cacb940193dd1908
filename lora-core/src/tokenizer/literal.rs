//! Keeps the text of a message from becoming control tokens, so that only a template can start a turn.
//!
//! A mark inside such a text hides it from the template and from the search for added tokens. It is taken out before the
//! rest of tokenising.

use regex::Regex;
use serde_json::Value;
use tokenizers::{Model, OffsetType, PreTokenizer, Token};

/// Unicode sets it aside for a program's own use.
pub(super) const LITERAL: char = '\u{fdd5}';

/// The texts that are to be hidden.
#[derive(Debug)]
pub(super) struct Literals(Option<Regex>);

impl Literals {
    pub(super) fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Self, String> {
        let patterns =
            Vec::from_iter(texts.into_iter().filter(|text| text.chars().nth(1).is_some()).map(regex::escape));
        let any =
            (!patterns.is_empty()).then(|| regex::RegexBuilder::new(&patterns.join("|")).size_limit(1 << 28).build());
        any.transpose().map(Self).map_err(|_| "the tokenizer has too many special tokens".to_owned())
    }

    pub(super) fn text(&self, text: &str) -> String {
        let (mut hidden, mut done) = (String::with_capacity(text.len()), 0);
        while let Some(found) = self.0.as_ref().and_then(|any| any.find_at(text, done)) {
            let after_first = text.ceil_char_boundary(found.start() + 1);
            hidden.extend([&text[done..after_first], LITERAL.encode_utf8(&mut [0; 4])]);
            done = after_first;
        }
        hidden + &text[done..]
    }

    /// Every string of `value`, and every key.
    pub(super) fn all(&self, value: &mut Value) {
        let is_found = |text: &str| self.0.as_ref().is_some_and(|any| any.is_match(text));
        match value {
            Value::String(text) if is_found(text) => *text = self.text(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.all(item)),
            Value::Object(fields) => {
                if fields.keys().any(|key| is_found(key)) {
                    *fields = std::mem::take(fields).into_iter().map(|(key, value)| (self.text(&key), value)).collect();
                }
                fields.values_mut().for_each(|field| self.all(field));
            }
            _ => {}
        }
    }
}

/// The ids of a text that has such marks.
pub(super) fn ids(tokenizer: &tokenizers::Tokenizer, text: &str) -> tokenizers::Result<Vec<u32>> {
    let (added, model) = (tokenizer.get_added_vocabulary(), tokenizer.get_model());
    let mut pieces = added.extract_and_normalize(tokenizer.get_normalizer(), text);
    pieces.normalize(|piece| {
        piece.filter(|character| character != LITERAL);
        Ok(())
    })?;
    tokenizer.get_pre_tokenizer().map_or(Ok(()), |splitter| splitter.pre_tokenize(&mut pieces))?;
    pieces.tokenize(|piece| {
        let mut tokens = Vec::new();
        for token in model.tokenize(piece.get())? {
            // A vocabulary may have a control token as an ordinary word too.
            if added.is_special_token(&token.value) && piece.get().contains(&token.value) {
                let letters = token.value.chars().map(|letter| model.tokenize(&letter.to_string()));
                let letters = letters.collect::<tokenizers::Result<Vec<_>>>()?.into_iter().flatten();
                tokens.extend(letters.map(|letter| Token { offsets: token.offsets, ..letter }));
            } else {
                tokens.push(token);
            }
        }
        Ok(tokens)
    })?;
    Ok(pieces.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
}
