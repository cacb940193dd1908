//! Embeddings: a vector for each text, which lies near those of the texts that belong with it.

mod losses;
mod mining;
mod pooling;
mod ranking;
mod reading;
mod vectors;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use lora_derive::task;

use self::pooling::normalised;
use self::vectors::Prompted;
use super::classes::{Census, labels};
use super::parts::tokens_in_part;
use super::passages::{self, HARD_NEGATIVES, Hashes, Layout, Text};
use super::prediction::rows;
use super::task::Completed;
use super::text_fields::Names;
use super::{
    Batch, DataOptions, Decode, Encoder, Example, Input, Inputs, Metric, Number, Prediction, Preview, Role, Source,
    Stats, TrainingTask, regression,
};
use crate::checkpoint::{Checkpoint, SENTENCE_FILES};
use crate::config::TaskName;
use crate::error::Result;
use crate::hash::Fnv;
use crate::heads::{Head, Recipe, task_of_checkpoint};
use crate::network::{Loss, Model, Scores};
use crate::records::{DataFiles, Fields, values};
use crate::terminal::counted;

// The kinds of text, each of which has its prompt. Two texts of one kind take the default prompt.
const ANCHOR: usize = 0;
const PASSAGE: usize = 1;
const ALIKE: usize = 2;

fn kind_of(are_alike: bool, is_anchor: bool) -> usize {
    match (are_alike, is_anchor) {
        (true, _) => ALIKE,
        (_, true) => ANCHOR,
        _ => PASSAGE,
    }
}

#[derive(Debug, Clone)]
struct Embeddings {
    recipe: Recipe,
    /// The tokens that pooling leaves out of each kind of text.
    skipped: [usize; 3],
    /// The sizes to which vectors are also cut for the loss.
    nested_sizes: Vec<usize>,
    hard_negatives: usize,
    corpus: Arc<[Text]>,
}

#[task(id = "embed", before = ["multi-label"])]
impl TrainingTask for Embeddings {
    type Target = Hashes;

    const HEAD: Head = Head::STATES;
    const UNIT: &str = "anchor";
    const LR: f64 = 5e-4;
    const METRICS: &[Metric] =
        &[Metric::fraction("recall_at_1", 4), Metric::fraction("mrr", 4), Metric::correlation("spearman")];
    const SETTINGS: &[Number] = &[HARD_NEGATIVES];
    const FIELDS: &[&str] = &passages::POSITIVES;

    fn read(source: &mut Source<'_>) -> Result<Completed<Self>> {
        reading::read(source)
    }

    /// An example's outputs are its texts' vectors.
    fn loss(&self, batch: &Batch<'_, Hashes>) -> Result<Loss> {
        let examples = Vec::from_iter(batch.examples());
        let (texts, places) = self.distinct(&examples);
        let most = batch.tokens_in_part(texts.iter().map(|(text, _)| text.ids.len()).sum());
        let vectors = self.recipe.vectors(batch.model(), (&texts, most), &batch.pass())?;
        let mean = losses::of_batch(&vectors, (&examples, &places), &self.nested_sizes)?;

        // As in sentence-transformers, the loss is of whole vectors, and the scores of those that are given out.
        let values = rows(&normalised(&self.recipe.truncated(&vectors.detach())?)?)?;
        let outputs = |own: &Vec<u32>| own.iter().flat_map(|&place| &values[place as usize]).copied().collect();
        Ok(Loss::from(mean).outputs(places.iter().map(outputs).collect()))
    }

    fn preview(&self, example: &Example<Hashes>, decode: Decode<'_>) -> Result<Preview> {
        example.target.preview(&example.sequences, decode)
    }

    fn score(&self, outputs: &[(&Example<Hashes>, &[f32])], scores: &mut Scores) -> Result<()> {
        let records = outputs.iter().map(|(Example { sequences, target, .. }, vectors)| {
            let all = sequences.iter().zip(&target.each).zip(vectors.chunks(vectors.len() / sequences.len()));
            Vec::from_iter(all.map(|((text, &hash), vector)| ranking::Embedded { ids: &text.ids, hash, vector }))
        });
        let Some(wanted) = outputs.iter().map(|(example, _)| example.target.score).collect::<Option<Vec<f32>>>() else {
            return ranking::score(&Vec::from_iter(records), scores);
        };
        let cosines =
            records.map(|texts| texts[0].vector.iter().zip(texts[1].vector).map(|(left, right)| left * right).sum());
        regression::add_correlations(wanted.into_iter().zip(cosines), scores);
        Ok(())
    }

    fn compares_in_batch(&self) -> bool {
        true
    }

    fn completed(&self, examples: &[&Example<Hashes>], model: &Model, role: Role) -> Result<Option<Completed<Self>>> {
        let completed = match role {
            Role::Training if self.hard_negatives > 0 => self.with_hard_negatives(examples, model)?,
            Role::HeldOut if !self.corpus.is_empty() => self.with_corpus(examples),
            _ => return Ok(None),
        };
        Ok(Some((Self { hard_negatives: 0, corpus: Arc::default(), ..self.clone() }, completed)))
    }

    fn describe(&self, examples: &[&Example<Hashes>], stats: &Stats) -> String {
        let passages = HashSet::<_>::from_iter(examples.iter().flat_map(|it| &it.sequences[1..]).map(|it| it.ids()));
        let is_scored = examples.iter().any(|example| example.target.score.is_some());
        let details = if is_scored {
            " of two texts and a score".to_owned()
        } else {
            format!(" with {}", counted(passages.len(), "passage"))
        };
        stats.with_details(&details, "")
    }

    fn recognises(record: &Fields, options: &DataOptions) -> bool {
        passages::has_positive(record) && values::find(record, labels::field(record, options)).is_none()
    }

    /// A model that was made for embeddings stays one, also on pairs with a score.
    fn suits(checkpoint: &Checkpoint, record: &Fields, files: &DataFiles, options: &DataOptions) -> bool {
        let has_scores = || {
            Census::of_labels(files, &Names::new(options), options)
                .is_ok_and(|it| it.task(None) == Ok(TaskName::Regress))
        };
        Layout(options).has_pair(record)
            && matches!((task_of_checkpoint(checkpoint), checkpoint.file(SENTENCE_FILES[0])), (Ok(None), Ok(Some(_))))
            && has_scores()
    }

    fn inputs(files: &DataFiles, options: &DataOptions) -> Result<Inputs<Input>> {
        Inputs::texts(files, options)
    }

    fn predict(batches: &[&[Input]], encoder: &Encoder<'_>) -> Result<Vec<Prediction>> {
        vectors::embed(batches, encoder)
    }

    fn fingerprint(&self, example: &Example<Hashes>, hash: &mut Fnv) {
        example.target.add_to(example, hash);
    }

    fn tokens_at_once(&self, examples: &[&Example<Hashes>], _: &Model) -> usize {
        tokens_in_part(
            self.distinct(examples).0.iter().map(|(text, _)| text.ids.len()).sum(),
            examples.len(),
            usize::MAX,
        )
    }
}

impl Embeddings {
    /// Each text once, and for each example the places of its own among those.
    fn distinct<'a>(&self, examples: &[&'a Example<Hashes>]) -> (Vec<Prompted<'a>>, Vec<Vec<u32>>) {
        let (mut texts, mut places) = (Vec::new(), HashMap::new());
        let mut place = |(text, skipped): Prompted<'a>| {
            *places.entry((text.ids(), skipped)).or_insert_with(|| {
                texts.push((text, skipped));
                texts.len() as u32 - 1
            })
        };
        let own = |example: &&'a Example<Hashes>| {
            let skipped = |at| self.skipped[kind_of(example.target.are_alike, at == 0)];
            example.sequences.iter().enumerate().map(|(at, text)| place((text, skipped(at)))).collect()
        };
        let records = examples.iter().map(own).collect();
        (texts, records)
    }
}
