//! Records of an anchor, the texts that belong with it, and any that do not.

use std::collections::HashSet;

use serde_json::Value;

use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::heads::Recipe;
use crate::records::meaning::{self, Meaning};
use crate::records::values::{self, Refusal, same_name};
use crate::records::{Columns, Fields, Record};
use crate::setting::{PAIR_FIELD, TASK, TEXT_FIELD};
use crate::tasks::DataOptions;
use crate::tasks::{Encoder, Example, Reader};
use crate::terminal::with_commas;

const ANCHORS: [&str; 3] = ["anchor", "query", "question"];
pub(super) const POSITIVES: [&str; 3] = ["positive", "positives", "pos"];
/// Each positive's example repeats the negatives, so their product is bounded.
const MOST_TOKENS: usize = 1 << 24;

pub(super) struct Schema<'a> {
    options: &'a DataOptions,
    recipe: &'a Recipe,
}

pub(super) struct Texts {
    anchor: String,
    positives: Vec<String>,
    negatives: Vec<String>,
}

impl<'a> Schema<'a> {
    pub(super) fn new(options: &'a DataOptions, recipe: &'a Recipe) -> Self {
        Self { options, recipe }
    }

    /// The fields of the anchor and of the positives, in a record that `has` some names.
    fn names(&self, has: impl Fn(&str) -> bool) -> [&'a str; 2] {
        [(&self.options.text_field, ANCHORS), (&self.options.pair_field, POSITIVES)].map(|(given, usual)| {
            given.as_deref().unwrap_or_else(|| usual.into_iter().find(|name| has(name)).unwrap_or(usual[0]))
        })
    }
}

/// Whether a record has a text that belongs with another. `pos` alone may be parts of speech.
pub(super) fn has_positive(fields: &Fields) -> bool {
    let has = |name: &&str| values::find(fields, name).is_some();
    POSITIVES[..2].iter().any(has) || (has(&POSITIVES[2]) && ANCHORS.iter().any(has))
}

/// `negative`, `negatives`, `neg` or `hard_negative`, also as `negative_1` and so on.
fn is_negative(name: &str) -> bool {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    meaning::is_among(stem, "negative negatives neg negs hardnegative hardnegatives")
}

/// A text, or a list of them, without those that are blank.
fn passages(name: &str, value: &Value) -> Result<Vec<String>, Refusal> {
    let mut texts = match value {
        Value::Array(_) => values::texts(name, value)?,
        _ => values::texts(name, value).or_else(|_| values::text(name, value).map(|text| vec![text]))?,
    };
    texts.retain(|text| !text.trim().is_empty());
    Ok(texts)
}

impl Reader for Schema<'_> {
    type Typed = Texts;
    type Target = Vec<u64>;

    fn columns(&self) -> &dyn Columns {
        self
    }

    fn parse(&self, record: &Record<'_>) -> Result<Texts, Refusal> {
        if record.is_prose() {
            return Err("is plain text, but an embedder needs records with an \"anchor\" and a \"positive\"".to_owned());
        }
        let names = self.names(|name| values::find(record.fields, name).is_some());
        let anchor = values::text(names[0], record.need(names[0], TEXT_FIELD, names)?)?;
        let positives = passages(names[1], record.need(names[1], PAIR_FIELD, names)?)?;
        if positives.is_empty() {
            record.lacks(names[1]);
        }
        let mut negatives = Vec::new();
        for name in record.fields.keys().filter(|name| is_negative(name) && !names.contains(&name.as_str())) {
            negatives.extend(record.take(name).map(|value| passages(name, value)).transpose()?.unwrap_or_default());
        }
        let known = HashSet::<_>::from_iter(&positives);
        if negatives.iter().any(|negative| known.contains(negative)) {
            record.doubt("a negative is the positive itself, and so does not count");
        }
        Ok(Texts { anchor, positives, negatives })
    }

    fn objection(&self, _: &Texts, meaning: Meaning, name: &str) -> Option<String> {
        let learn = |task| {
            let fix = format!("keep only the pairs that match, or learn the field with {TASK} {task}");
            Some(format!("says how well these texts match, but an embedder takes every pair for a match; {fix}"))
        };
        match meaning {
            // A teacher's scores of passages that are sorted into positives and negatives already.
            Meaning::Score
                if meaning::words(name).iter().any(|word| is_negative(word) || POSITIVES.contains(&&**word)) =>
            {
                None
            }
            Meaning::Score => learn("regress"),
            Meaning::Label => learn("classify"),
            Meaning::Rejected => Some("holds a text that does not match; call it \"negative\"".to_owned()),
            _ => None,
        }
    }

    /// An example for each positive.
    fn encode(&self, texts: &Texts, encoder: &Encoder<'_>, _: &mut Vec<String>) -> Result<Vec<Example<Vec<u64>>>> {
        let prompts = self.recipe.prompts_by_role()?;
        let encode = |prompt: &str, text: &String| {
            let mut hash = Fnv::new();
            hash.add_bytes(text.trim().as_bytes());
            self.recipe.encode(encoder, prompt, text).map(|sequence| (sequence, hash.0))
        };
        let anchor = encode(prompts[0], &texts.anchor)?;
        let [positives, negatives] = [&texts.positives, &texts.negatives]
            .map(|passages| passages.iter().map(|text| encode(prompts[1], text)).collect::<Result<Vec<_>>>());
        let (positives, negatives) = (positives?, negatives?);
        let shared: usize = negatives.iter().chain([&anchor]).map(|(text, _)| text.ids.len()).sum();
        if (positives.len() - 1).saturating_mul(shared) > MOST_TOKENS {
            let limit = with_commas(MOST_TOKENS);
            return Err(Error::invalid(format!("its pairs pass the limit of {limit} tokens; give it fewer passages")));
        }
        let example = |(index, positive): (usize, _)| {
            let (sequences, hashes): (Vec<_>, _) = [&anchor, positive].into_iter().chain(&negatives).cloned().unzip();
            let example = Example::new(sequences, hashes).about([&*texts.anchor, &*texts.positives[index]]);
            // What the others have lost is counted once.
            if index == 0 { example } else { Example { lost: example.sequences[1].lost, ..example } }
        };
        Ok(positives.iter().enumerate().map(example).collect())
    }
}

impl Columns for Schema<'_> {
    fn is_wanted(&self, name: &str) -> bool {
        is_negative(name) || self.names(|usual| same_name(name, usual)).iter().any(|wanted| same_name(name, wanted))
    }

    fn make_a_record(&self, names: &[String]) -> bool {
        let has = |wanted: &str| names.iter().any(|name| same_name(name, wanted));
        self.names(has).into_iter().all(has)
    }
}
