//! Anchors with their passages, and the loss of picking each one's positive from all passages of a batch.

use std::collections::{HashMap, HashSet};

use candle_core::Tensor;

use super::pooling::normalised;
use super::recipe::Recipe;
use super::records::Schema;
use super::vectors::Text;
use super::{embedder, ranking};
use crate::config::{TaskName, Usage};
use crate::error::Result;
use crate::hash::Fnv;
use crate::network::{Loss, Model, Outcome, Verdict};
use crate::ops;
use crate::records::{DataFiles, Fields, Warnings};
use crate::setting::{ENCODING, MAX_LEN, PAIR_FIELD, TEXT_FIELD};
use crate::tasks::kind::{Examples, Origin, Reading, Size};
use crate::tasks::prediction::rows;
use crate::tasks::sequences::Sequences;
use crate::tasks::{DataOptions, Stats};
use crate::terminal::counted;
use crate::tokenizer::Tokenizer;

/// The factor on cosines in sentence-transformers' `MultipleNegativesRankingLoss`.
const SCALE: f64 = 20.0;

#[derive(Debug)]
pub(super) struct Matches {
    sequences: Sequences,
    recipe: Recipe,
    /// The tokens that pooling leaves out of an anchor, and of a passage.
    skipped: [usize; 2],
    usage: Usage,
}

impl Matches {
    pub(super) fn read(files: &DataFiles, reading: Reading<'_>, warnings: &mut Warnings) -> Result<Self> {
        let (recipe, tokenizer) = (Recipe::read(reading.checkpoint)?, Tokenizer::required(reading.checkpoint)?);
        recipe.doubts(false).iter().for_each(|doubt| warnings.add("", doubt));
        let own_limit = recipe.max_len.filter(|&limit| Some(limit) < reading.model.context_len());
        let options = &DataOptions { max_len: reading.options.max_len.or(own_limit), ..reading.options.clone() };
        let sequences =
            Sequences::read(files, Reading { options, ..reading }, &Schema::new(options, &recipe), warnings)?;
        options.warn_of_idle(&[MAX_LEN, ENCODING, TEXT_FIELD, PAIR_FIELD], warnings);
        let [of_anchor, of_passage] = recipe.prompts_by_role()?.map(|prompt| recipe.skipped(&tokenizer, prompt));
        let DataOptions { text_field, pair_field, .. } = options.clone();
        let usage = Usage { text_field, pair_field, task: Some(TaskName::Embed), ..Usage::default() };
        Ok(Self { sequences, skipped: [of_anchor?, of_passage?], recipe, usage })
    }

    /// The anchor, the positive and the negatives.
    fn texts(&self, index: usize) -> Vec<Text<'_>> {
        let sequence = &self.sequences.all[index];
        let layout = ops::Packing::new(sequence.targets.iter().map(|&length| length as usize));
        layout.ranges().enumerate().map(|(place, own)| (&sequence.ids[own], self.skipped[place.min(1)])).collect()
    }

    /// What tells the same of those texts, whatever prompts they have.
    fn hashes(&self, index: usize) -> std::slice::Chunks<'_, u32> {
        self.sequences.all[index].extra.chunks(2)
    }

    /// Each text of a batch once, and for each example the places of its own among those.
    fn distinct(&self, batch: &[usize]) -> (Vec<Text<'_>>, Vec<Vec<u32>>) {
        let (mut texts, mut places) = (Vec::new(), HashMap::new());
        let mut place = |text| {
            *places.entry(text).or_insert_with(|| {
                texts.push(text);
                texts.len() as u32 - 1
            })
        };
        let records = batch.iter().map(|&index| self.texts(index).into_iter().map(&mut place).collect()).collect();
        (texts, records)
    }
}

impl Examples for Matches {
    fn counts(&self) -> (usize, usize) {
        self.sequences.counts()
    }

    fn size(&self, index: usize) -> Size {
        Size { supervised: 1, ..self.sequences.all[index].size() }
    }

    #[cfg(feature = "cli")]
    fn tokens_run(&self, _: &Model, batch: &[usize]) -> usize {
        let (tokens, most) =
            (self.distinct(batch).0.iter().map(|(ids, _)| ids.len()).sum(), super::vectors::MOST_TOKENS_AT_ONCE);
        if tokens > most { most / 2 } else { tokens }
    }

    fn feed(&self, index: usize, hash: &mut Fnv) {
        self.sequences.all[index].feed_without_extra(hash);
    }

    /// An outcome is the example's index, and then the bits of its texts' vectors.
    fn loss(&self, model: &Model, batch: &[usize], checkpointing: bool) -> Result<Option<Loss>> {
        if embedder(model).is_none() {
            return Ok(None);
        }
        let ((texts, records), device) = (self.distinct(batch), model.device());
        let vectors = normalised(&self.recipe.vectors(model, &texts, &model.pass(checkpointing))?)?.contiguous()?;
        let anchors = Vec::from_iter(records.iter().map(|own| own[0]));
        let negatives = records.iter().flat_map(|own| own[2..].iter().copied());
        let passages = Vec::from_iter(records.iter().map(|own| own[1]).chain(negatives));
        let belongs = HashSet::<_>::from_iter(records.iter().map(|own| (own[0], own[1])));
        let places = batch.iter().zip(&records).flat_map(|(&index, own)| own.iter().copied().zip(self.hashes(index)));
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
        let outcome = |(&index, own): (&usize, &Vec<u32>)| {
            let bits = own.iter().flat_map(|&place| &values[place as usize]).map(|value| value.to_bits());
            [index as u32].into_iter().chain(bits).collect()
        };
        Ok(Some(Loss { outcomes: batch.iter().zip(&records).map(outcome).collect(), ..mean.into() }))
    }

    fn judge(&self, outcomes: &[Outcome]) -> Result<Verdict> {
        let records = outcomes.iter().map(|outcome| {
            let (index, vectors) = (outcome[0] as usize, &outcome[1..]);
            let (texts, hashes) = (self.texts(index), self.hashes(index));
            let all = texts.iter().zip(hashes).zip(vectors.chunks(vectors.len() / texts.len()));
            all.map(|((&(ids, _), hash), vector)| ranking::Embedded { ids, hash, vector }).collect()
        });
        ranking::judge(&Vec::from_iter(records))
    }

    fn preview(&self, indices: &[usize]) -> Result<Vec<[String; 2]>> {
        let decode = self.sequences.decoder()?;
        let show = |&index: &usize| {
            let mut lines = self.texts(index).iter().map(|(ids, _)| decode(ids)).collect::<Result<Vec<_>>>()?;
            lines[1] = format!("⟦{}⟧", lines[1]);
            lines[2..].iter_mut().for_each(|line| line.insert_str(0, "not: "));
            Ok([format!(": {} tokens", self.size(index).tokens), lines.join("\n")])
        };
        indices.iter().map(show).collect()
    }

    fn describe(&self, indices: &[usize], stats: &Stats) -> String {
        let passages = HashSet::<_>::from_iter(indices.iter().flat_map(|&index| self.texts(index).into_iter().skip(1)));
        self.sequences.describe(stats, &format!(" with {}", counted(passages.len(), "passage")), "")
    }

    fn least_batch(&self) -> usize {
        if self.sequences.all.iter().any(|sequence| sequence.targets.len() > 2) { 1 } else { 2 }
    }

    fn origin(&self) -> Origin {
        Origin { is_interpreted: true, ..Origin::default() }
    }

    fn usage(&self) -> Usage {
        self.usage.clone()
    }

    fn records(&self, indices: &[usize], files: &DataFiles, options: &DataOptions) -> Result<Vec<Fields>> {
        self.sequences.fields(indices, files, &Schema::new(options, &self.recipe), options)
    }
}
