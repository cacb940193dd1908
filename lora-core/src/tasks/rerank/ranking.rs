//! How well each query's passages are sorted.

use std::collections::{BTreeMap, HashSet};

use crate::network::Scores;
use crate::tasks::Example;
use crate::tasks::passages::Hashes;

pub(super) const MRR: &str = "mrr";
pub(super) const NDCG: &str = "ndcg_at_10";
const CUT_OFF: usize = 10;

/// Adds the means over the queries that have a positive. A rival that ties with one comes first.
pub(super) fn score(outputs: &[(&Example<Hashes>, &[f32])], matches: &HashSet<[u64; 2]>, scores: &mut Scores) {
    // By query and passage, the logit and whether they match.
    let mut queries = BTreeMap::<u64, BTreeMap<u64, (f32, bool)>>::new();
    for (Example { target: Hashes { each, .. }, .. }, logits) in outputs {
        let is_match = |passage: u64| matches.contains(&[each[0], passage]);
        let rivals = each[2..].iter().copied().filter(|&passage| passage != each[0] && !is_match(passage));
        // Those that were borrowed from the batch are known only by their places.
        let passages = [each[1]].into_iter().chain(rivals).chain(0..);
        queries
            .entry(each[0])
            .or_default()
            .extend(passages.zip(*logits).map(|(passage, &logit)| (passage, (logit, is_match(passage)))));
    }
    let (mut sums, mut count) = ([0.0; 2], 0);
    for candidates in queries.into_values() {
        let mut sorted = Vec::from_iter(candidates.into_values());
        sorted.sort_by(|left, right| right.0.total_cmp(&left.0).then(left.1.cmp(&right.1)));
        let places = Vec::from_iter(sorted.iter().enumerate().filter(|(_, it)| it.1).map(|(place, _)| place));
        let Some(&first) = places.first() else { continue };
        let gain = |place: usize| if place < CUT_OFF { 1.0 / (place as f64 + 2.0).log2() } else { 0.0 };
        let ndcg = places.iter().copied().map(gain).sum::<f64>() / (0..places.len()).map(gain).sum::<f64>();
        (sums, count) = ([sums[0] + 1.0 / (first + 1) as f64, sums[1] + ndcg], count + 1);
    }
    let means = [MRR, NDCG].into_iter().zip(sums).filter(|_| count > 0);
    scores.metrics.extend(means.map(|(name, sum)| (name.to_owned(), sum / f64::from(count))));
}
