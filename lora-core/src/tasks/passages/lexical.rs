//! BM25 over a model's own tokens: the first stage whose results a reranker sorts.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::pool::{Pool, highest};

/// Lucene's constants.
const SATURATION: f32 = 1.2;
const LENGTH_WEIGHT: f32 = 0.75;

pub(in crate::tasks) struct LexicalIndex<'a> {
    pool: &'a Pool,
    /// For each token, the passages that have it, and what it counts for in each.
    postings: HashMap<u32, Vec<(u32, f32)>>,
}

impl<'a> LexicalIndex<'a> {
    pub(in crate::tasks) fn of(pool: &'a Pool) -> Self {
        let texts = || pool.passages.iter().map(|text| text.sequence.ids());
        let (mean_length, mut postings) =
            (texts().map(<[u32]>::len).sum::<usize>() as f32 / texts().len() as f32, HashMap::<_, Vec<_>>::new());
        for (index, ids) in (0..).zip(texts()) {
            let (mut counts, damping) =
                (BTreeMap::new(), SATURATION * (1.0 - LENGTH_WEIGHT + LENGTH_WEIGHT * ids.len() as f32 / mean_length));
            ids.iter().for_each(|&id| *counts.entry(id).or_insert(0.0) += 1.0);
            counts.into_iter().for_each(|(id, count): (u32, f32)| {
                postings.entry(id).or_default().push((index, count / (count + damping)))
            });
        }
        Self { pool, postings }
    }

    /// The `count` passages that are most like a query, of those that are new to it.
    pub(in crate::tasks) fn nearest(&self, (ids, hash): (&[u32], u64), count: usize) -> Vec<usize> {
        let mut scores = vec![0.0; self.pool.passages.len()];
        for postings in BTreeSet::from_iter(ids).into_iter().filter_map(|id| self.postings.get(id)) {
            let rarity = ((scores.len() as f32 + 1.0) / (postings.len() as f32 + 0.5)).ln();
            postings.iter().for_each(|&(index, weight)| scores[index as usize] += rarity * weight);
        }
        highest(scores.into_iter().enumerate().filter(|&(index, _)| self.pool.is_new_to(hash, index)), count)
    }
}
