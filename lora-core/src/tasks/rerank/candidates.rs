//! The passages that a reranker sees each query with.

use std::collections::HashSet;

use candle_core::DType;

use super::Reranker;
use super::reading::RELEVANT;
use crate::error::Result;
use crate::network::Model;
use crate::tasks::batch::head_outputs;
use crate::tasks::passages::{Hashes, LexicalIndex, Pool, highest};
use crate::tasks::{Example, Sequence};

/// How many passages a query takes from the others of its batch, as in sentence-transformers.
const BORROWED: usize = 4;
/// How many a held-out query takes from BM25.
const RIVALS: usize = 9;
/// To find hard negatives, the model sorts twice as many from BM25, and at least so many.
const LEAST_SHORTLIST: usize = 16;
const PAIRS_AT_ONCE: usize = 8;

impl Reranker {
    pub(super) fn joined(&self, query: &Sequence, passage: &Sequence) -> Sequence {
        let ([ids, types], lost) = self.frame.joined_within([query.ids(), passage.ids()], self.room);
        Sequence { types: types.into(), ..Sequence::new(ids, lost) }
    }

    /// Whether a passage is neither a positive of the query, nor the query itself.
    pub(super) fn is_rival(&self, query: u64, passage: u64) -> bool {
        query != passage && !self.matches.contains(&[query, passage])
    }

    /// For each example: its first passage, its negatives, and any that it borrows from the examples that follow it.
    pub(super) fn candidates<'a>(&self, examples: &[&'a Example<Hashes>]) -> Vec<Vec<&'a Sequence>> {
        let texts = |example: &&'a Example<Hashes>| example.sequences.iter().zip(&example.target.each).skip(1);
        let of_example = |(index, example): (usize, &&'a Example<Hashes>)| {
            let (query, mut own) = (example.target.each[0], vec![&example.sequences[1]]);
            own.extend(texts(example).skip(1).filter(|(_, hash)| self.is_rival(query, **hash)).map(|(text, _)| text));
            let mut seen = HashSet::<_>::from_iter(&example.target.each);
            let others = examples[index + 1..].iter().chain(&examples[..index]).flat_map(texts);
            let others = others.filter(|(_, hash)| self.is_rival(query, **hash) && seen.insert(hash));
            own.extend(others.take(if self.borrows_negatives { BORROWED } else { 0 }).map(|(text, _)| text));
            own
        };
        examples.iter().enumerate().map(of_example).collect()
    }

    pub(super) fn with_hard_negatives(
        &self,
        examples: &[&Example<Hashes>],
        model: &Model,
    ) -> Result<Vec<Example<Hashes>>> {
        let pool = Pool::of(examples, &[]);
        let (index, wanted) = (LexicalIndex::of(&pool), (2 * self.hard_negatives).max(LEAST_SHORTLIST));
        let mine = |example: &&Example<Hashes>| {
            let (shortlist, mut logits) = (shortlist(&index, example, wanted), Vec::new());
            for some in shortlist.chunks(PAIRS_AT_ONCE) {
                let pairs = Vec::from_iter(
                    some.iter().map(|&at| self.joined(&example.sequences[0], &pool.passages[at].sequence)),
                );
                let given = head_outputs(model, &Vec::from_iter(&pairs), &model.pass(false))?;
                logits.extend(given.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>()?);
            }
            Ok(pool.added_to(example, &highest(shortlist.into_iter().zip(logits), self.hard_negatives)))
        };
        examples.iter().map(mine).collect()
    }

    /// They depend on no model, so that any two are scored on the same lists.
    pub(super) fn with_rivals(&self, examples: &[&Example<Hashes>]) -> Vec<Example<Hashes>> {
        let pool = Pool::of(examples, &self.corpus);
        let index = LexicalIndex::of(&pool);
        let wanted =
            |example: &Example<Hashes>| if example.sequences.len() > 2 && self.corpus.is_empty() { 0 } else { RIVALS };
        examples.iter().map(|example| pool.added_to(example, &shortlist(&index, example, wanted(example)))).collect()
    }
}

/// Nothing for a pair that is labelled as no match, since its query gets them beside its positive.
fn shortlist(index: &LexicalIndex<'_>, example: &Example<Hashes>, count: usize) -> Vec<usize> {
    let is_wanted = count > 0 && example.target.score.is_none_or(|label| label >= RELEVANT);
    if is_wanted { index.nearest((example.sequences[0].ids(), example.target.each[0]), count) } else { Vec::new() }
}
