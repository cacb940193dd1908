//! Tells the tokens of an answer's syntax from text that only spells them.

use std::ops::RangeInclusive;

use super::syntax::AnswerSyntax;

/// In a decoded answer, one of these stands for each such token. Unicode sets them aside for a program's own use.
const MARKS: RangeInclusive<char> = '\u{fde0}'..='\u{fdef}';

#[derive(Debug)]
pub(crate) struct Markup {
    pub(crate) syntax: AnswerSyntax,
    tokens: Vec<Token>,
}

#[derive(Debug)]
struct Token {
    id: u32,
    mark: char,
    text: String,
    is_special: bool,
}

impl Markup {
    pub(crate) fn new(syntax: AnswerSyntax, tokenizer: &tokenizers::Tokenizer) -> Self {
        let (tags, added) = (syntax.tags(), tokenizer.get_added_vocabulary().get_added_tokens_decoder());
        let is_in_tag = |text: &str| is_tag(text) && tags.iter().any(|tag| tag.contains(text));
        let mut found = Vec::from_iter(added.iter().filter(|(_, token)| is_in_tag(&token.content)));
        found.sort_by_key(|(id, token)| (std::cmp::Reverse(token.content.len()), **id));
        let tokens = found.into_iter().zip(MARKS);
        let tokens = tokens.map(|((&id, token), mark)| Token {
            id,
            mark,
            text: token.content.clone(),
            is_special: token.special,
        });
        Self { syntax, tokens: tokens.collect() }
    }

    pub(crate) fn mark_of(&self, id: u32) -> Option<char> {
        self.tokens.iter().find(|token| token.id == id).map(|token| token.mark)
    }

    pub(crate) fn id_of(&self, mark: char) -> Option<u32> {
        self.tokens.iter().find(|token| token.mark == mark).map(|token| token.id)
    }

    pub(crate) fn is_mark(character: char) -> bool {
        MARKS.contains(&character)
    }

    /// A tag as a decoded answer has it.
    pub(crate) fn marked(&self, tag: &str) -> String {
        self.tokens.iter().fold(tag.to_owned(), |tag, token| tag.replace(&token.text, &token.mark.to_string()))
    }

    /// A part of an answer as it is shown: with no special tokens.
    pub(crate) fn shown(&self, marked: &str) -> String {
        let shown =
            |text: String, token: &Token| text.replace(token.mark, if token.is_special { "" } else { &token.text });
        self.tokens.iter().filter(|token| marked.contains(token.mark)).fold(marked.to_owned(), shown)
    }
}

/// Some vocabularies also add words and runs of white space.
pub(super) fn is_tag(token: &str) -> bool {
    token.len() > 2 && token.starts_with(['<', '[']) && token.ends_with(['>', ']'])
}
