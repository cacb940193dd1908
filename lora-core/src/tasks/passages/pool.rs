//! The distinct passages of a data set, and which of them are no rivals of a query's own.

use std::collections::{HashMap, HashSet};

use super::records::{Hashes, Text};
use crate::tasks::{Example, Number};

pub(in crate::tasks) const HARD_NEGATIVES: Number = Number::new(
    "hard-negatives",
    f64::INFINITY,
    "Give each query so many of the wrong passages that the model ranks highest",
)
.whole(0, 256);

#[derive(Debug, Default)]
pub(in crate::tasks) struct Pool {
    pub(in crate::tasks) passages: Vec<Text>,
    /// By query, the hashes of the passages that the data has already placed for it.
    placed: HashMap<u64, HashSet<u64>>,
}

impl Pool {
    /// The passages of `examples`, and then those of `corpus` that they lack.
    pub(in crate::tasks) fn of(examples: &[&Example<Hashes>], corpus: &[Text]) -> Self {
        let (mut pool, mut seen) = (Self::default(), HashSet::new());
        for Example { sequences, target, .. } in examples {
            pool.placed.entry(target.each[0]).or_default().extend(&target.each);
            let texts = sequences.iter().zip(&target.each).skip(1).filter(|(_, hash)| seen.insert(**hash));
            pool.passages.extend(texts.map(|(sequence, &hash)| Text { sequence: sequence.clone(), hash }));
        }
        pool.passages.extend(corpus.iter().filter(|text| seen.insert(text.hash)).cloned());
        pool
    }

    /// Whether the passage at `index` is neither the query itself, nor any passage that a record gives it.
    pub(in crate::tasks) fn is_new_to(&self, query: u64, index: usize) -> bool {
        self.placed.get(&query).is_none_or(|own| !own.contains(&self.passages[index].hash))
    }

    /// `example` with the passages at `indices` after its own.
    pub(in crate::tasks) fn added_to(&self, example: &Example<Hashes>, indices: &[usize]) -> Example<Hashes> {
        let texts = indices.iter().map(|&index| &self.passages[index]);
        let each = example.target.each.iter().copied().chain(texts.clone().map(|text| text.hash)).collect();
        example.extended(texts.map(|text| text.sequence.clone()), Hashes { each, ..example.target.clone() })
    }
}

/// The `count` indices with the highest scores, from the highest on. The lower index wins a tie.
pub(in crate::tasks) fn highest(scored: impl Iterator<Item = (usize, f32)>, count: usize) -> Vec<usize> {
    let (mut scored, order) = (Vec::from_iter(scored), |left: &(usize, f32), right: &(usize, f32)| {
        right.1.total_cmp(&left.1).then(left.0.cmp(&right.0))
    });
    if count < scored.len() {
        scored.select_nth_unstable_by(count, order);
        scored.truncate(count);
    }
    scored.sort_by(order);
    scored.into_iter().map(|(index, _)| index).collect()
}
