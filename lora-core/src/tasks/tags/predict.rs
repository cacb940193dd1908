//! Finds the entities in a text of any length.

use std::ops::Range;

use super::entities::Scheme;
use super::tagger;
use crate::error::Result;
use crate::network::Pass;
use crate::tasks::classes;
use crate::tasks::kind::{Input, Reading};
use crate::tasks::prediction::{Answer, Entity, Prediction, require_finite, rows};
use crate::tasks::sequences::{check_vocabulary, pack};
use crate::tokenizer::{Tokenizer, word_spans};

/// As many whole words of one text as the model reads at once.
struct Window {
    text: usize,
    ids: Vec<u32>,
    /// The bytes of each word, and the place of its first token.
    words: Vec<(Range<usize>, usize)>,
}

pub(super) fn entities(
    batches: &[&[Input<'_>]],
    Reading { model, checkpoint, options }: Reading<'_>,
) -> Result<Vec<Prediction>> {
    let Some(tagger) = tagger(model) else { return Ok(Vec::new()) };
    let (tokenizer, scheme, mut predictions) =
        (Tokenizer::required(checkpoint)?, Scheme::of(&model.labels()), Vec::new());
    let room = tokenizer.room_within(options.token_limit(tagger.context_len()))?;
    for batch in batches {
        let mut tagged = vec![Vec::new(); batch.len()];
        for windows in windows(batch, &tokenizer, room)?.chunks(batch.len()) {
            let framed = Vec::from_iter(windows.iter().map(|window| tokenizer.framed(&window.ids)));
            framed.iter().try_for_each(|ids| check_vocabulary(ids, model))?;
            let (ids, pass) = pack(framed.iter().map(Vec::as_slice), &Pass::default(), model.device())?;
            let (logits, mut start) = (rows(&tagger.encode(&ids, &pass)?)?, tokenizer.start_tokens().len());
            logits.iter().try_for_each(|row| require_finite(row))?;
            for (window, framed) in windows.iter().zip(&framed) {
                let tag = |first: usize| classes::best(&logits[start + first]) as u32;
                tagged[window.text].extend(window.words.iter().map(|(bytes, first)| (bytes.clone(), tag(*first))));
                start += framed.len();
            }
        }
        let found = batch.iter().zip(&tagged).map(|((text, _), words)| Answer::Entities(located(text, words, &scheme)));
        predictions.extend(found.map(|answer| Prediction::new(answer, Vec::new())));
    }
    Ok(predictions)
}

fn windows(batch: &[Input<'_>], tokenizer: &Tokenizer, room: usize) -> Result<Vec<Window>> {
    let mut windows: Vec<Window> = Vec::new();
    for (index, (text, _)) in batch.iter().enumerate() {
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
