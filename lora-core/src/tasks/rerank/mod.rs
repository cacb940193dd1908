//! Rerankers: one logit for a query with a passage, by which a query's passages are sorted.

mod candidates;
mod losses;
mod ranking;
mod reading;

use std::collections::HashSet;
use std::sync::Arc;

use candle_core::DType;
use lora_derive::task;

use super::classes::Census;
use super::parts::tokens_in_part;
use super::passages::{self, HARD_NEGATIVES, Hashes, Layout, Text};
use super::task::Completed;
use super::text_fields::Names;
use super::{
    Batch, DataOptions, Decode, Encoder, Example, Input, Inputs, Metric, Number, Prediction, Preview, Role, Sequence,
    Source, Stats, TrainingTask, labelled_texts, pairs,
};
use crate::checkpoint::Checkpoint;
use crate::config::TaskName;
use crate::error::Result;
use crate::hash::Fnv;
use crate::heads::{Head, task_of_checkpoint};
use crate::network::{Loss, Model, Scores};
use crate::records::values::{self, same_name};
use crate::records::{DataFiles, Fields, meaning};
use crate::terminal::counted;
use crate::tokenizer::pair::PairFrame;

/// An example's sequences are the bare tokens of its query and its passages, which a batch joins into pairs.
#[derive(Debug, Clone)]
struct Reranker {
    frame: PairFrame,
    /// The most tokens of a pair's two texts.
    room: usize,
    /// Whether a query also meets the passages of others in its batch.
    borrows_negatives: bool,
    /// The hashes of each query with each of its positives.
    matches: Arc<HashSet<[u64; 2]>>,
    hard_negatives: usize,
    corpus: Arc<[Text]>,
}

#[task(id = "rerank")]
impl TrainingTask for Reranker {
    type Target = Hashes;

    const HEAD: Head = Head::LOGIT;
    const UNIT: &str = "example";
    const LR: f64 = 2.5e-4;
    const METRICS: &[Metric] = &[Metric::fraction(ranking::MRR, 4), Metric::fraction(ranking::NDCG, 4)];
    const SETTINGS: &[Number] = &[HARD_NEGATIVES];
    const FIELDS: &[&str] = &["query", "passage", "document", "anchor", "question", "text", "text_pair", "label"];

    fn read(source: &mut Source<'_>) -> Result<Completed<Self>> {
        reading::read(source)
    }

    /// An example's outputs are the logits of its candidates.
    fn loss(&self, batch: &Batch<'_, Hashes>) -> Result<Loss> {
        let examples = Vec::from_iter(batch.examples());
        let candidates = self.candidates(&examples);
        let pairs = examples
            .iter()
            .zip(&candidates)
            .flat_map(|(it, own)| own.iter().map(|passage| self.joined(&it.sequences[0], passage)));
        let pairs = Vec::from_iter(pairs);
        let logits = batch.outputs_of(&Vec::from_iter(&pairs))?.to_dtype(DType::F32)?.flatten_all()?;
        let counts = Vec::from_iter(candidates.iter().map(Vec::len));
        let loss = match examples.iter().map(|example| example.target.score).collect::<Option<Vec<f32>>>() {
            Some(labels) => losses::binary_cross_entropy(&logits, &counts, &labels)?,
            None => losses::multiple_negatives(&logits, &counts)?,
        };
        let mut values = logits.to_vec1::<f32>()?.into_iter();
        let outputs = counts.iter().map(|&count| values.by_ref().take(count).collect()).collect();
        Ok(loss.tokens(pairs.iter().map(|pair| pair.ids.len()).sum()).outputs(outputs))
    }

    fn preview(&self, example: &Example<Hashes>, decode: Decode<'_>) -> Result<Preview> {
        example.target.preview(&example.sequences, decode)
    }

    fn score(&self, outputs: &[(&Example<Hashes>, &[f32])], scores: &mut Scores) -> Result<()> {
        ranking::score(outputs, &self.matches, scores);
        Ok(())
    }

    fn compares_in_batch(&self) -> bool {
        self.borrows_negatives
    }

    fn completed(&self, examples: &[&Example<Hashes>], model: &Model, role: Role) -> Result<Option<Completed<Self>>> {
        let done = Self { hard_negatives: 0, corpus: Arc::default(), ..self.clone() };
        Ok(match role {
            Role::Training if self.hard_negatives > 0 => Some((done, self.with_hard_negatives(examples, model)?)),
            Role::HeldOut if self.borrows_negatives || !self.corpus.is_empty() => {
                Some((Self { borrows_negatives: false, ..done }, self.with_rivals(examples)))
            }
            _ => None,
        })
    }

    fn describe(&self, examples: &[&Example<Hashes>], stats: &Stats) -> String {
        let count =
            |of: fn(&Hashes) -> &[u64]| HashSet::<_>::from_iter(examples.iter().flat_map(|it| of(&it.target))).len();
        let (queries, passages) = (count(|it| &it.each[..1]), counted(count(|it| &it.each[1..]), "passage"));
        stats.with_details(
            &format!(" with {queries} {} and {passages}", if queries == 1 { "query" } else { "queries" }),
            "",
        )
    }

    fn recognises(record: &Fields, options: &DataOptions) -> bool {
        let label = Layout(options).score_field(record).filter(|name| !meaning::names_a_score(name));
        let is_binary =
            |value| values::truth(value).is_some() || values::number(value).is_some_and(|it| it == 0.0 || it == 1.0);
        pairs::known(record).is_some_and(|[first, _]| same_name(first, "query") && options.text_field.is_none())
            && label.and_then(|name| values::find(record, name)).is_some_and(is_binary)
    }

    /// A cross-encoder stays one. Its logit is no estimate of a label from 0 to 1, so the squared error would ruin it.
    fn suits(checkpoint: &Checkpoint, record: &Fields, files: &DataFiles, options: &DataOptions) -> bool {
        let is_regression =
            checkpoint.setting::<String>("problem_type").is_ok_and(|it| it.as_deref() == Some("regression"));
        let own = task_of_checkpoint(checkpoint).ok().flatten();
        let has_logits = || match Layout(options).score_field(record) {
            Some(name) => {
                let options = options.clone().label_field(name);
                Census::of_labels(files, &Names::new(&options), &options).is_ok_and(|census| census.are_probabilities())
            }
            None => passages::has_positive(record),
        };
        (own == Some(TaskName::Rerank) || (own == Some(TaskName::Regress) && !is_regression))
            && Layout(options).has_pair(record)
            && has_logits()
    }

    fn inputs(files: &DataFiles, options: &DataOptions) -> Result<Inputs<Input>> {
        let layout = Layout(options);
        Inputs::read(files, options, &layout, "text", |record| layout.input(record))
    }

    fn predict(batches: &[&[Input]], encoder: &Encoder<'_>) -> Result<Vec<Prediction>> {
        labelled_texts::predict(batches, encoder, |logits| Prediction::of_value(logits[0]))
    }

    fn fingerprint(&self, example: &Example<Hashes>, hash: &mut Fnv) {
        example.target.add_to(example, hash);
    }

    fn tokens_at_once(&self, examples: &[&Example<Hashes>], _: &Model) -> usize {
        let of_query = |(example, own): (&&Example<Hashes>, Vec<&Sequence>)| {
            own.into_iter()
                .map(|passage| (example.sequences[0].ids.len() + passage.ids.len()).min(self.room))
                .sum::<usize>()
        };
        let tokens = examples.iter().zip(self.candidates(examples)).map(of_query).sum();
        if self.borrows_negatives { tokens_in_part(tokens, examples.len(), usize::MAX) } else { tokens }
    }
}
