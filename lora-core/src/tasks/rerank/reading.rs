//! Reads a reranker's data set.

use super::Reranker;
use crate::error::Result;
use crate::records::meaning::Meaning;
use crate::records::values::Refusal;
use crate::records::{Columns, Record};
use crate::setting::TASK;
use crate::tasks::passages::{HARD_NEGATIVES, Hashes, Layout, Text, Texts, read_corpus};
use crate::tasks::task::Completed;
use crate::tasks::{Encoder, Example, Reader, Sequence, Source};

/// From this label on, a passage is a positive of its query.
pub(super) const RELEVANT: f32 = 0.5;

struct Schema<'a> {
    layout: Layout<'a>,
    room: usize,
}

pub(super) fn read(source: &mut Source<'_>) -> Result<Completed<Reranker>> {
    // A model that takes no pairs is refused here.
    source.encoder.texts("a", Some("a"))?;
    let frame = source.encoder.tokenizer()?.pair_frame()?;
    let schema = Schema { layout: Layout(source.encoder.options), room: frame.room(source.encoder.max_len)? };
    let examples = source.examples(&schema)?;
    let corpus = read_corpus(source, |encoder, text| schema.text(encoder, text))?;

    let hard_negatives =
        Some(source.encoder.setting(HARD_NEGATIVES)?).filter(|it| it.is_finite()).unwrap_or(0.0) as usize;
    let borrows_negatives = !Hashes::are_scored(&examples)?;
    let has_own = hard_negatives > 0 || examples.iter().any(|example| example.sequences.len() > 2);
    (source.facts.least_batch, source.facts.usage.has_pairs) =
        (if borrows_negatives && !has_own { 2 } else { 1 }, true);
    let positives =
        examples.iter().map(|example| &example.target).filter(|it| it.score.is_none_or(|it| it >= RELEVANT));
    let matches = positives.map(|it| [it.each[0], it.each[1]]).collect::<std::collections::HashSet<_>>().into();
    Ok((Reranker { frame, room: schema.room, borrows_negatives, matches, hard_negatives, corpus }, examples))
}

impl Schema<'_> {
    fn text(&self, encoder: &Encoder<'_>, text: &str) -> Result<Text> {
        let mut ids = encoder.tokenizer()?.encode(text, false)?;
        let lost = ids.drain(ids.len().min(self.room)..).count();
        encoder.checked(Sequence::new(ids, lost)).map(|sequence| Text::new(text, sequence))
    }
}

impl Reader for Schema<'_> {
    type Typed = Texts;
    type Target = Hashes;

    fn columns(&self) -> &dyn Columns {
        &self.layout
    }

    fn parse(&self, record: &Record<'_>) -> Result<Texts, Refusal> {
        let texts = self.layout.parse(record)?;
        match texts.score.as_ref().filter(|(label, _)| !(0.0..=1.0).contains(label)) {
            Some((label, name)) => Err(format!(
                "{name:?} is {label}, but a reranker's label is from 0 to 1; scale it, or learn the number with {TASK} regress"
            )),
            None => Ok(texts),
        }
    }

    fn objection(&self, texts: &Texts, meaning: Meaning, name: &str) -> Option<String> {
        Layout::objection(texts, meaning, name)
    }

    fn encode(&self, texts: &Texts, encoder: &Encoder<'_>, _: &mut Vec<String>) -> Result<Vec<Example<Hashes>>> {
        let mut examples = texts.examples(|text, _| self.text(encoder, text))?;
        for Example { sequences, lost, .. } in &mut examples {
            *lost += (sequences[0].ids.len() + sequences[1].ids.len()).saturating_sub(self.room);
        }
        Ok(examples)
    }
}
