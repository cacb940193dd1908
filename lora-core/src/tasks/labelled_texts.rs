//! What the tasks share that give a whole text, or a pair of texts, its target: classes, labels and numbers.

use super::encoder::Encoder;
use super::example::{Example, Sequence};
use super::inputs::Input;
use super::prediction::{Prediction, rows};
use super::source::{Reader, Source};
use super::task::{Decode, Preview};
use super::text_fields::{Content, Names};
use crate::error::{Error, Result};
use crate::records::meaning::Meaning;
use crate::records::values::Refusal;
use crate::records::{Columns, Record};

/// Reads each record's texts. `target` reads the rest, and is told the field of the text.
pub(super) fn examples<T: Clone + Send + Sync>(
    source: &mut Source<'_>,
    target: impl Fn(&Record<'_>, &str) -> Result<T, Refusal> + Sync,
) -> Result<Vec<Example<T>>> {
    source.examples(&Labelled { names: Names::new(source.encoder.options), target: &target })
}

type ReadTarget<'a, T> = &'a (dyn Fn(&Record<'_>, &str) -> Result<T, Refusal> + Sync);

struct Labelled<'a, T> {
    names: Names<'a>,
    target: ReadTarget<'a, T>,
}

impl<T: Clone + Send + Sync> Reader for Labelled<'_, T> {
    type Typed = (Content, T);
    type Target = T;

    fn columns(&self) -> &dyn Columns {
        &self.names
    }

    fn parse(&self, record: &Record<'_>) -> Result<Self::Typed, Refusal> {
        if record.is_prose() {
            return Err("is plain text, but a classifier needs records with a \"text\" and a \"label\"".to_owned());
        }
        Ok((self.names.content(record)?, (self.target)(record, self.names.text())?))
    }

    fn encode(
        &self,
        (content, target): &Self::Typed,
        encoder: &Encoder<'_>,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Example<T>>> {
        let sequence = match content {
            Content::Texts(input) => {
                let (sequence, unknown) = (encode(input, encoder)?, encoder.tokenizer()?.special_id("unk_token"));
                if 2 * sequence.ids.iter().filter(|&&id| Some(id) == unknown).count() > sequence.ids.len() {
                    warnings
                        .push("this model has no tokens for most of the text; choose one for its language".to_owned());
                }
                sequence
            }
            Content::Tokens(ids, _) if ids.is_empty() => return Err(Error::invalid("\"input_ids\" is empty")),
            Content::Tokens(ids, types) => {
                let is_pair = types.iter().any(|&it| it != 0);
                let [kept, types] = [ids, types].map(|list| list[..list.len().min(encoder.max_len)].to_vec());
                let types = if is_pair { types } else { Vec::new() }.into();
                encoder.checked(Sequence { types, ..Sequence::new(kept, ids.len().saturating_sub(encoder.max_len)) })?
            }
        };
        Ok(vec![Example::new([sequence], target.clone())])
    }

    /// Any other label or score is one more thing that could be learnt.
    fn objection(&self, _: &Self::Typed, _: Meaning, _: &str) -> Option<String> {
        None
    }
}

fn encode(input: &Input, encoder: &Encoder<'_>) -> Result<Sequence> {
    let sequence = encoder.texts(input.text(), input.pair())?;
    if sequence.ids.is_empty() {
        return Err(Error::invalid("both texts are empty, so there is nothing to classify"));
    }
    Ok(sequence)
}

pub(super) fn preview<T>(example: &Example<T>, target: &str, decode: Decode<'_>) -> Result<Preview> {
    Ok(format!("{} ⟦{target}⟧", decode(&example.sequences[0].ids)?).into())
}

/// What `prediction` makes of each input's logits.
pub(super) fn predict(
    batches: &[&[Input]],
    encoder: &Encoder<'_>,
    prediction: impl Fn(Vec<f32>) -> Prediction,
) -> Result<Vec<Prediction>> {
    let mut all = Vec::new();
    for batch in batches {
        let sequences = batch.iter().map(|input| encode(input, encoder)).collect::<Result<Vec<_>>>()?;
        let logits = rows(&encoder.outputs(&Vec::from_iter(&sequences))?)?;
        all.extend(logits.into_iter().zip(sequences).map(|(logits, it)| prediction(logits).having_lost(it.lost)));
    }
    Ok(all)
}
