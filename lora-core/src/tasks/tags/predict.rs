//! Finds the entities in a text of any length.

use std::ops::Range;

use super::entities::Scheme;
use crate::error::Result;
use crate::tasks::prediction::{Answer, Entity, Prediction, require_finite, rows};
use crate::tasks::{Encoder, Input, Sequence, classes};
use crate::tokenizer::{Tokenizer, word_spans};

/// As many whole words of one text as the model reads at once.
struct Window {
    text: usize,
    ids: Vec<u32>,
    /// The bytes of each word, and the place of its first token.
    words: Vec<(Range<usize>, usize)>,
}

pub(super) fn entities(batches: &[&[Input]], encoder: &Encoder<'_>) -> Result<Vec<Prediction>> {
    let (tokenizer, scheme, mut predictions) = (encoder.tokenizer()?, Scheme::of(&encoder.model.labels()), Vec::new());
    let room = tokenizer.room_within(encoder.max_len)?;
    for batch in batches {
        let texts = batch.iter().map(|input| input.single(encoder.model)).collect::<Result<Vec<_>>>()?;
        let mut tagged = vec![Vec::new(); batch.len()];
        for windows in windows(&texts, tokenizer, room)?.chunks(batch.len()) {
            let framed = windows.iter().map(|window| encoder.checked(Sequence::new(tokenizer.framed(&window.ids), 0)));
            let framed = framed.collect::<Result<Vec<_>>>()?;
            let (logits, mut start) =
                (rows(&encoder.outputs(&Vec::from_iter(&framed))?)?, tokenizer.start_tokens().len());
            logits.iter().try_for_each(|row| require_finite(row))?;
            for (window, framed) in windows.iter().zip(&framed) {
                let tag = |first: usize| classes::best(&logits[start + first]) as u32;
                tagged[window.text].extend(window.words.iter().map(|(bytes, first)| (bytes.clone(), tag(*first))));
                start += framed.ids.len();
            }
        }
        let found = texts.iter().zip(&tagged).map(|(text, words)| Answer::Entities(located(text, words, &scheme)));
        predictions.extend(found.map(|answer| Prediction::new(answer, Vec::new())));
    }
    Ok(predictions)
}

fn windows(texts: &[&str], tokenizer: &Tokenizer, room: usize) -> Result<Vec<Window>> {
    let mut windows: Vec<Window> = Vec::new();
    for (index, text) in texts.iter().enumerate() {
        for bytes in word_spans(text)? {
            let mut ids = tokenizer.encode_word(&text[bytes.clone()])?;
            ids.truncate(room);
            match windows.last_mut().filter(|last| last.text == index && last.ids.len() + ids.len() <= room) {
                _ if ids.is_empty() => {}
                Some(last) => {
                    last.words.push((bytes, last.ids.len()));
                    last.ids.extend(ids);
                }
                None => windows.push(Window { text: index, ids, words: vec![(bytes, 0)] }),
            }
        }
    }
    Ok(windows)
}

fn located(text: &str, words: &[(Range<usize>, u32)], scheme: &Scheme) -> Vec<Entity> {
    let (mut bytes_passed, mut characters) = (0, 0);
    let mut character_at = |byte: usize| {
        characters += text[std::mem::replace(&mut bytes_passed, byte)..byte].chars().count();
        characters
    };
    let entity = |(own, label): (Range<usize>, &str)| {
        let (start, end) = (words[own.start].0.start, words[own.end - 1].0.end);
        Entity {
            text: text[start..end].to_owned(),
            label: label.to_owned(),
            span: character_at(start)..character_at(end),
        }
    };
    scheme.entities(words.iter().map(|word| word.1)).into_iter().map(entity).collect()
}
