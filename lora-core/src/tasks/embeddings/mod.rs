//! Embeddings: a vector for each text, which lies near those of the texts that belong with it.

mod pooling;
mod ranking;
mod records;
mod vectors;

use std::collections::{HashMap, HashSet};

use candle_core::Tensor;
use lora_derive::task;

use self::pooling::normalised;
use self::records::Schema;
use self::vectors::{MOST_TOKENS_AT_ONCE, Text};
use super::classes::labels;
use super::prediction::rows;
use super::{
    Batch, DataOptions, Decode, Encoder, Example, Input, Inputs, Metric, Prediction, Preview, Source, Stats,
    TrainingTask,
};
use crate::error::Result;
use crate::hash::Fnv;
use crate::heads::{Head, Recipe};
use crate::network::{Loss, Model, Scores};
use crate::ops;
use crate::records::{DataFiles, Fields, values};
use crate::terminal::counted;

/// The factor on cosines in sentence-transformers' `MultipleNegativesRankingLoss`.
const SCALE: f64 = 20.0;

/// An example's sequences are its anchor, its positive and its negatives.
#[derive(Debug)]
struct Embeddings {
    recipe: Recipe,
    /// The tokens that pooling leaves out of an anchor, and of a passage.
    skipped: [usize; 2],
}

#[task(id = "embed", before = ["multi-label"])]
impl TrainingTask for Embeddings {
    /// A hash of each text, which tells the same one under another prompt.
    type Target = Vec<u64>;

    const HEAD: Head = Head::STATES;
    const UNIT: &str = "anchor";
    const METRICS: &[Metric] = &[Metric::fraction("recall_at_1", 4), Metric::fraction("mrr", 4)];
    const COMPARES_IN_BATCH: bool = true;
    const FIELDS: &[&str] = &records::POSITIVES;

    fn read(source: &mut Source<'_>) -> Result<(Self, Vec<Example<Vec<u64>>>)> {
        let recipe = Recipe::read(source.encoder.checkpoint)?;
        recipe.doubts(false).iter().for_each(|doubt| source.warnings.add("", doubt));
        source.facts.max_len = recipe.limit(&source.encoder);
        let examples = source.examples(&Schema::new(source.encoder.options, &recipe))?;
        source.facts.least_batch = if examples.iter().any(|example| example.sequences.len() > 2) { 1 } else { 2 };
        let tokenizer = source.encoder.tokenizer()?;
        let [of_anchor, of_passage] = recipe.prompts_by_role()?.map(|prompt| recipe.skipped(tokenizer, prompt));
        Ok((Self { skipped: [of_anchor?, of_passage?], recipe }, examples))
    }

    /// Each anchor picks its positive from all passages of the batch. An example's outputs are its texts' vectors.
    fn loss(&self, batch: &Batch<'_, Vec<u64>>) -> Result<Loss> {
        let (examples, device) = (Vec::from_iter(batch.examples()), batch.model().device());
        let (texts, records) = self.distinct(&examples);
        let vectors = normalised(&self.recipe.vectors(batch.model(), &texts, &batch.pass())?)?.contiguous()?;
        let anchors = Vec::from_iter(records.iter().map(|own| own[0]));
        let negatives = records.iter().flat_map(|own| own[2..].iter().copied());
        let passages = Vec::from_iter(records.iter().map(|own| own[1]).chain(negatives));
        let belongs = HashSet::<_>::from_iter(records.iter().map(|own| (own[0], own[1])));
        let places = examples.iter().zip(&records).flat_map(|(it, own)| own.iter().copied().zip(&it.target));
        let hashes = HashMap::<_, _>::from_iter(places);
        let is_rival = |anchor, passage| !belongs.contains(&(anchor, passage)) && hashes[&anchor] != hashes[&passage];
        let hidden = anchors.iter().enumerate().flat_map(|(row, &anchor)| {
            let columns = passages.iter().enumerate();
            columns
                .map(move |(column, &passage)| if column == row || is_rival(anchor, passage) { 0.0 } else { -1e4_f32 })
        });
        let hidden = Tensor::from_iter(hidden, device)?.reshape((anchors.len(), passages.len()))?;
        let of = |places: &[u32]| vectors.index_select(&Tensor::new(places, device)?, 0);
        let scores = ((of(&anchors)?.matmul(&of(&passages)?.t()?)? * SCALE)? + hidden)?;
        let mean = ops::cross_entropy(&scores, &Tensor::arange(0, anchors.len() as u32, device)?)?;

        // As in sentence-transformers, the loss is of whole vectors, and the ranking of those that are given out.
        let values = match self.recipe.kept_dimensions {
            Some(_) => rows(&normalised(&self.recipe.truncated(&vectors.detach())?)?)?,
            None => rows(&vectors)?,
        };
        let outputs = |own: &Vec<u32>| own.iter().flat_map(|&place| &values[place as usize]).copied().collect();
        Ok(Loss::from(mean).outputs(records.iter().map(outputs).collect()))
    }

    fn preview(&self, example: &Example<Vec<u64>>, decode: Decode<'_>) -> Result<Preview> {
        let mut lines = example.sequences.iter().map(|text| decode(&text.ids)).collect::<Result<Vec<_>>>()?;
        lines[1] = format!("⟦{}⟧", lines[1]);
        lines[2..].iter_mut().for_each(|line| line.insert_str(0, "not: "));
        Ok(lines.join("\n").into())
    }

    fn score(&self, outputs: &[(&Example<Vec<u64>>, &[f32])], scores: &mut Scores) -> Result<()> {
        let records = outputs.iter().map(|(Example { sequences, target, .. }, vectors)| {
            let all = sequences.iter().zip(target).zip(vectors.chunks(vectors.len() / sequences.len()));
            all.map(|((text, &hash), vector)| ranking::Embedded { ids: &text.ids, hash, vector }).collect()
        });
        ranking::score(&Vec::from_iter(records), scores)
    }

    fn describe(&self, examples: &[&Example<Vec<u64>>], stats: &Stats) -> String {
        let passages = HashSet::<_>::from_iter(examples.iter().flat_map(|it| &it.sequences[1..]).map(|it| it.ids()));
        stats.with_details(&format!(" with {}", counted(passages.len(), "passage")), "")
    }

    fn recognises(record: &Fields, options: &DataOptions) -> bool {
        records::has_positive(record) && values::find(record, labels::field(record, options)).is_none()
    }

    fn inputs(files: &DataFiles, options: &DataOptions) -> Result<Inputs<Input>> {
        Inputs::texts(files, options)
    }

    fn predict(batches: &[&[Input]], encoder: &Encoder<'_>) -> Result<Vec<Prediction>> {
        vectors::embed(batches, encoder)
    }

    fn fingerprint(&self, example: &Example<Vec<u64>>, hash: &mut Fnv) {
        example.add_to(hash, example.sequences.iter().map(|text| text.ids.len() as u32));
    }

    fn tokens_at_once(&self, examples: &[&Example<Vec<u64>>], _: &Model) -> usize {
        let tokens = self.distinct(examples).0.iter().map(|(ids, _)| ids.len()).sum();
        if tokens > MOST_TOKENS_AT_ONCE { MOST_TOKENS_AT_ONCE / 2 } else { tokens }
    }
}

impl Embeddings {
    /// Each text once, and for each example the places of its own among those.
    fn distinct<'a>(&self, examples: &[&'a Example<Vec<u64>>]) -> (Vec<Text<'a>>, Vec<Vec<u32>>) {
        let (mut texts, mut places) = (Vec::new(), HashMap::new());
        let mut place = |text| {
            *places.entry(text).or_insert_with(|| {
                texts.push(text);
                texts.len() as u32 - 1
            })
        };
        let own = |example: &&'a Example<_>| {
            example
                .sequences
                .iter()
                .enumerate()
                .map(|(at, text)| place((text.ids(), self.skipped[at.min(1)])))
                .collect()
        };
        let records = examples.iter().map(own).collect();
        (texts, records)
    }
}
