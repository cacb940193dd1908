//! How high each anchor ranks its positive among all passages of a data set.

use std::collections::{HashMap, HashSet};

use candle_core::{Device, Tensor};

use crate::error::Result;
use crate::network::Scores;
use crate::ops;

/// The scores of this many anchors are held at once.
const ANCHORS_AT_ONCE: usize = 64;

pub(super) struct Embedded<'a> {
    pub(super) ids: &'a [u32],
    /// Of the text without its prompt.
    pub(super) hash: u64,
    /// It is normalised.
    pub(super) vector: &'a [f32],
}

/// Each record is an anchor, its positive and its negatives. Neither another positive of the same anchor nor the
/// anchor's own text is a rival.
pub(super) fn score(records: &[Vec<Embedded<'_>>], results: &mut Scores) -> Result<()> {
    let (mut places, mut places_by_hash, mut passages) = (HashMap::new(), HashMap::new(), Vec::new());
    for passage in records.iter().flat_map(|texts| &texts[1..]) {
        let place = places.entry(passage.ids).or_insert_with(|| {
            passages.push(passage.vector);
            passages.len() - 1
        });
        places_by_hash.insert(passage.hash, *place);
    }
    let mut friends = HashMap::<_, HashSet<usize>>::new();
    for texts in records {
        let own_text = places_by_hash.get(&texts[0].hash).copied();
        friends.entry(texts[0].ids).or_default().extend([places[texts[1].ids]].into_iter().chain(own_text));
    }
    let matrix = |vectors: &[&[f32]]| Tensor::new(vectors.concat(), &Device::Cpu)?.reshape((vectors.len(), ()));
    let (passages, mut ranks) = (matrix(&passages)?, Vec::new());
    for records in records.chunks(ANCHORS_AT_ONCE) {
        let anchors = matrix(&Vec::from_iter(records.iter().map(|texts| texts[0].vector)))?;
        for (texts, scores) in records.iter().zip(ops::linear(&anchors, &passages, None)?.to_vec2::<f32>()?) {
            let (own, friends) = (scores[places[texts[1].ids]], &friends[texts[0].ids]);
            ranks.push(1 + (0..scores.len()).filter(|other| scores[*other] >= own && !friends.contains(other)).count());
        }
    }
    results.mean_of("recall_at_1", ranks.iter().map(|&rank| f64::from(rank == 1)));
    results.mean_of("mrr", ranks.iter().map(|&rank| 1.0 / rank as f64));
    Ok(())
}
