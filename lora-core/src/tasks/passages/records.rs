//! Records of a query, the texts that belong with it and any that do not, or of two texts and how well they match.

use std::collections::HashSet;

use serde::Serialize;
use serde_json::Value;

use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::records::meaning::{self, Meaning};
use crate::records::values::{self, Refusal, same_name};
use crate::records::{Columns, Fields, Record};
use crate::setting::{LABEL_FIELD, PAIR_FIELD, TEXT_FIELD};
use crate::tasks::classes::labels;
use crate::tasks::text_fields::Names;
use crate::tasks::{DataOptions, Decode, Example, Input, Preview, Sequence, pairs, regression};
use crate::terminal::{quoted, with_commas};

const ANCHORS: [&str; 3] = ["anchor", "query", "question"];
pub(in crate::tasks) const POSITIVES: [&str; 3] = ["positive", "positives", "pos"];
/// Each positive's example repeats the negatives, so their product is bounded.
const MOST_TOKENS: usize = 1 << 24;

#[derive(Debug, Clone)]
pub(in crate::tasks) struct Text {
    pub(in crate::tasks) sequence: Sequence,
    /// Of the text without any prompt.
    pub(in crate::tasks) hash: u64,
}

impl Text {
    pub(in crate::tasks) fn new(text: &str, sequence: Sequence) -> Self {
        Self { sequence, hash: Fnv::of(text.trim().as_bytes()) }
    }
}

/// The fields that such records have.
pub(in crate::tasks) struct Layout<'a>(pub(in crate::tasks) &'a DataOptions);

pub(in crate::tasks) struct Texts {
    anchor: String,
    positives: Vec<String>,
    negatives: Vec<String>,
    /// How well the anchor and its one positive match, and the field that says so.
    pub(in crate::tasks) score: Option<(f32, String)>,
    /// Whether they are two texts of one kind, and not a query and its passage.
    pub(in crate::tasks) are_alike: bool,
}

/// The target of an example, whose sequences are its anchor, its positive, its negatives and perhaps a share of the corpus.
#[derive(Debug, Clone, Serialize)]
pub(in crate::tasks) struct Hashes {
    /// Of each text, which tells the same one under another prompt.
    pub(in crate::tasks) each: Vec<u64>,
    pub(in crate::tasks) score: Option<f32>,
    pub(in crate::tasks) are_alike: bool,
    /// How many of the last texts are only there to be ranked.
    pub(in crate::tasks) of_corpus: usize,
}

impl<'a> Layout<'a> {
    /// The fields of the anchor and of the positives, in a record that `has` some names.
    fn names(&self, has: impl Fn(&str) -> bool) -> [&'a str; 2] {
        let known = pairs::KNOWN_PAIRS.into_iter().chain([["text", "text_pair"]]);
        let of_pair =
            known.into_iter().find(|pair| pair.iter().all(|name| has(name)) && !POSITIVES.iter().any(|name| has(name)));
        [(&self.0.text_field, ANCHORS, 0), (&self.0.pair_field, POSITIVES, 1)].map(|(given, usual, side)| {
            let found = of_pair.map(|pair| pair[side]).or_else(|| usual.into_iter().find(|name| has(name)));
            given.as_deref().or(found).unwrap_or(usual[0])
        })
    }

    /// The field that says how well a record's two texts match.
    pub(in crate::tasks) fn score_field(&self, fields: &Fields) -> Option<&'a str> {
        let found =
            [labels::field(fields, self.0), "score"].into_iter().find(|name| values::find(fields, name).is_some());
        self.0.label_field.as_deref().or(found).filter(|_| !fields.keys().any(|name| is_negative(name)))
    }

    /// Whether a record has two texts, under names that are known or were given.
    pub(in crate::tasks) fn has_pair(&self, fields: &Fields) -> bool {
        let has = |name: &str| values::find(fields, name).is_some();
        self.names(has).into_iter().all(has)
    }

    pub(in crate::tasks) fn parse(&self, record: &Record<'_>) -> Result<Texts, Refusal> {
        if record.is_prose() {
            return Err("is plain text, but this task needs records with an \"anchor\" and a \"positive\"".to_owned());
        }
        let names = self.names(|name| values::find(record.fields, name).is_some());
        let anchor = values::text(names[0], record.need(names[0], TEXT_FIELD, names)?)?;
        let positives = passages(names[1], record.need(names[1], PAIR_FIELD, names)?)?;
        if positives.is_empty() {
            record.lacks(names[1]);
        }
        let is_glue = pairs::known(record.fields).is_some();
        record
            .fields
            .keys()
            .filter(|name| is_glue && pairs::describes_glue_record(name))
            .for_each(|name| _ = record.take(name));
        let mut negatives = Vec::new();
        for name in record.fields.keys().filter(|name| is_negative(name) && !names.contains(&name.as_str())) {
            negatives.extend(record.take(name).map(|value| passages(name, value)).transpose()?.unwrap_or_default());
        }
        let known = HashSet::<_>::from_iter(&positives);
        if negatives.iter().any(|negative| known.contains(negative)) {
            record.warn("a negative is the positive itself, and so does not count");
        }
        let score =
            |name: &str| match record.peek(name).filter(|it| values::number(it).is_none()).and_then(values::truth) {
                Some(is_match) => Ok((record.take(name).map_or(0.0, |_| is_match.into()), name.to_owned())),
                None => regression::number_in(record, name, names[0]).map(|score| (score, name.to_owned())),
            };
        let score = self.score_field(record.fields).map(score).transpose()?;
        if score.is_some() && positives.len() > 1 {
            return Err(format!("has one score for several texts in {}; give each pair a record", quoted(names[1])));
        }
        let are_alike = score.is_some() && !ANCHORS.iter().any(|name| same_name(name, names[0]));
        Ok(Texts { anchor, positives, negatives, score, are_alike })
    }

    /// The two texts of a record that is to be scored.
    pub(in crate::tasks) fn input(&self, record: &Record<'_>) -> Result<Input, Refusal> {
        let names = self.names(|name| values::find(record.fields, name).is_some());
        let [query, passage] = [(names[0], TEXT_FIELD), (names[1], PAIR_FIELD)]
            .map(|(name, setting)| values::text(name, record.require(name, setting, names)?));
        Ok(Input::new(&query?, Some(&passage?)))
    }

    /// Why a field that was not read cannot be left out.
    pub(in crate::tasks) fn objection(texts: &Texts, meaning: Meaning, name: &str) -> Option<String> {
        // A teacher's scores of passages that are sorted into positives and negatives already.
        let is_of_one_kind = meaning::words(name).iter().any(|word| is_negative(word) || POSITIVES.contains(&&**word));
        match meaning {
            Meaning::Score | Meaning::Label
                if texts.score.is_none() && !(is_of_one_kind && meaning == Meaning::Score) =>
            {
                let fix = format!("keep only the pairs that match, or learn the field with {} {name}", LABEL_FIELD);
                Some(format!("says how well these texts match, but every positive would be taken for a match; {fix}"))
            }
            Meaning::Rejected => Some("holds a text that does not match; call it \"negative\"".to_owned()),
            _ => None,
        }
    }
}

impl Texts {
    /// An example for each positive. `encode` is told whether a text is the anchor.
    pub(in crate::tasks) fn examples(
        &self,
        encode: impl Fn(&str, bool) -> Result<Text>,
    ) -> Result<Vec<Example<Hashes>>> {
        let all = |texts: &[String]| texts.iter().map(|text| encode(text, false)).collect::<Result<Vec<_>>>();
        let (anchor, positives, negatives) =
            (encode(&self.anchor, true)?, all(&self.positives)?, all(&self.negatives)?);
        let shared: usize = negatives.iter().chain([&anchor]).map(|text| text.sequence.ids.len()).sum();
        if (positives.len() - 1).saturating_mul(shared) > MOST_TOKENS {
            let limit = with_commas(MOST_TOKENS);
            return Err(Error::invalid(format!("its pairs pass the limit of {limit} tokens; give it fewer passages")));
        }
        let score = self.score.as_ref().map(|(score, _)| *score);
        let example = |(index, positive): (usize, &Text)| {
            let (sequences, each): (Vec<_>, _) =
                [&anchor, positive].into_iter().chain(&negatives).map(|it| (it.sequence.clone(), it.hash)).unzip();
            // A passage that does not match may stand beside any number of queries.
            let subjects =
                [&*self.anchor].into_iter().chain(score.is_none_or(|it| it > 0.0).then_some(&*self.positives[index]));
            let example = Example::new(sequences, Hashes { each, score, are_alike: self.are_alike, of_corpus: 0 })
                .about(subjects);
            // What the others have lost is counted once.
            if index == 0 { example } else { Example { lost: example.sequences[1].lost, ..example } }
        };
        Ok(positives.iter().enumerate().map(example).collect())
    }
}

impl Hashes {
    pub(in crate::tasks) fn preview(&self, sequences: &[Sequence], decode: Decode<'_>) -> Result<Preview> {
        let mut lines = sequences.iter().map(|text| decode(&text.ids)).collect::<Result<Vec<_>>>()?;
        lines[1] = self.score.map_or(format!("⟦{}⟧", lines[1]), |score| format!("{} ⟦{score}⟧", lines[1]));
        lines[2..].iter_mut().for_each(|line| line.insert_str(0, "not: "));
        Ok(lines.join("\n").into())
    }

    pub(in crate::tasks) fn add_to(&self, example: &Example<Self>, hash: &mut Fnv) {
        example.add_to(
            hash,
            example.sequences.iter().map(|text| text.ids.len() as u32).chain(self.score.map(f32::to_bits)),
        );
    }

    /// Whether the examples have scores. It is an error if only some do.
    pub(in crate::tasks) fn are_scored(examples: &[Example<Self>]) -> Result<bool> {
        match examples.iter().filter(|example| example.target.score.is_some()).count() {
            count if count == 0 || count == examples.len() => Ok(count > 0),
            _ => Err(Error::invalid("only some of these pairs have a score or a label; give all one, or none")),
        }
    }
}

/// Whether a record has a text that belongs with another. `pos` alone may be parts of speech.
pub(in crate::tasks) fn has_positive(fields: &Fields) -> bool {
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

impl Columns for Layout<'_> {
    fn is_wanted(&self, name: &str) -> bool {
        let is_own = self.names(|usual| same_name(name, usual)).iter().any(|wanted| same_name(name, wanted));
        is_own || is_negative(name) || Names::new(self.0).is_wanted(name)
    }

    fn make_a_record(&self, names: &[String]) -> bool {
        let has = |wanted: &str| names.iter().any(|name| same_name(name, wanted));
        self.names(has).into_iter().all(has)
    }
}
