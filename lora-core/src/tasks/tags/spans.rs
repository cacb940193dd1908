//! Entities as spans of a text, as annotation tools save them.

use std::ops::Range;

use serde_json::Value;

use crate::records::values::{self, Refusal, describe};
use crate::terminal::quoted;
use crate::tokenizer::word_spans;

/// One entity, at the characters of its text.
pub(super) struct Span {
    characters: Range<usize>,
    pub(super) kind: String,
    /// The entity's own text, where the record has it.
    text: Option<String>,
}

impl Span {
    /// doccano's and spaCy's `[start, end, label]`, or an object such as Prodigy's or Label Studio's.
    pub(super) fn of(value: &Value) -> Option<Self> {
        let part =
            |place: usize, keys: &[&str]| value.get(place).or_else(|| keys.iter().find_map(|key| value.get(key)));
        let offset = |place, keys| part(place, keys)?.as_u64().map(|offset| offset as usize);
        let kind = part(2, &["label", "labels", "type", "entity_group", "entity"])?;
        let kind = kind.as_array().filter(|kinds| kinds.len() == 1).map_or(kind, |kinds| &kinds[0]).as_str()?;
        Some(Self {
            characters: offset(0, &["start", "start_offset"])?..offset(1, &["end", "end_offset"])?,
            kind: kind.trim().to_owned(),
            text: value["text"].as_str().map(str::to_owned),
        })
    }

    pub(super) fn all(name: &str, value: &Value) -> Result<Vec<Self>, Refusal> {
        let span = |entry: &Value| {
            let why =
                || format!("{} has {}, but each entity must be [start, end, label]", quoted(name), describe(entry));
            Self::of(entry).ok_or_else(why)
        };
        values::list(name, value)?.iter().map(span).collect()
    }
}

/// The words of `text` as `predict` parts them, and further at the ends of entities, each with its IOB2 tag.
pub(super) fn tagged_words(text: &str, mut spans: Vec<Span>) -> Result<Vec<(String, String)>, Refusal> {
    spans.sort_by_key(|span| (span.characters.start, span.characters.end));
    spans.dedup_by(|later, earlier| (&later.characters, &later.kind) == (&earlier.characters, &earlier.kind));
    let bytes = Vec::from_iter(text.char_indices().map(|(byte, _)| byte).chain([text.len()]));
    let (mut words, mut done) = (Vec::new(), 0);
    let mut add = |piece: &str, kind: Option<&str>| {
        for (place, word) in word_spans(piece).map_err(|error| error.to_string())?.into_iter().enumerate() {
            let tag =
                kind.map_or_else(|| "O".to_owned(), |kind| format!("{}-{kind}", if place == 0 { 'B' } else { 'I' }));
            words.push((piece[word].to_owned(), tag));
        }
        Ok::<_, Refusal>(())
    };
    for Span { characters, kind, text: own } in &spans {
        let refusal =
            |why: &str| format!("the entity {} from {} to {} {why}", quoted(kind), characters.start, characters.end);
        let found = bytes.get(characters.start).zip(bytes.get(characters.end)).and_then(|(&start, &end)| {
            text.get(start..end).filter(|found| !found.trim().is_empty()).map(|found| (start, found))
        });
        let (start, found) =
            found.ok_or_else(|| refusal("covers no word of the text; offsets count characters from 0"))?;
        if own.as_ref().is_some_and(|own| own.trim() != found.trim()) {
            return Err(refusal(&format!("covers {}, and not its own text; offsets count characters", quoted(found))));
        }
        let before =
            text.get(done..start).ok_or_else(|| refusal("overlaps another, but a word has one tag; keep one"))?;
        add(before, None).and_then(|()| add(found, Some(kind)))?;
        done = start + found.len();
    }
    add(&text[done..], None).map(|()| words)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(23), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn spans_keep_every_character_or_are_refused(text in "[aé港🙂. ]{0,12}", ends in prop::collection::vec((0..14_usize, 0..14_usize), 0..3)) {
            let spans = ends.iter().map(|&(start, end)| Span { characters: start..end, kind: "x".into(), text: None });
            if let Ok(words) = tagged_words(&text, spans.collect()) {
                let is_inside = |at: &usize| ends.iter().any(|&(start, end)| (start..end).contains(at));
                let expected = text.chars().enumerate().filter(|(_, c)| *c != ' ').map(|(at, c)| (c, is_inside(&at)));
                let found = words.iter().flat_map(|(word, tag)| word.chars().map(move |c| (c, tag != "O")));
                prop_assert_eq!(Vec::from_iter(found), Vec::from_iter(expected));
            }
        }
    }
}
