//! sentence-transformers' `MultipleNegativesRankingLoss`, `CoSENTLoss` and `MatryoshkaLoss`.

use std::collections::{BTreeSet, HashMap, HashSet};

use candle_core::Tensor;

use super::pooling::normalised;
use crate::error::{Error, Result};
use crate::ops;
use crate::setting::MATRYOSHKA_DIMS;
use crate::tasks::Example;
use crate::tasks::passages::Hashes;

/// The factor on cosines.
const SCALE: f64 = 20.0;
/// Added to a score, it takes that out of a softmax.
const HIDDEN: f32 = -1e4;

/// Some examples, and for each the rows of its texts' vectors.
type Placed<'a> = (&'a [&'a Example<Hashes>], &'a [Vec<u32>]);

/// The sum of the losses of the whole `vectors`, and of their first so many dimensions for each of `nested_sizes`.
pub(super) fn of_batch(vectors: &Tensor, placed: Placed<'_>, nested_sizes: &[usize]) -> Result<Tensor> {
    let whole = vectors.dim(1)?;
    if let Some(size) = nested_sizes.iter().find(|size| !(1..=whole).contains(size)) {
        return Err(Error::setting(MATRYOSHKA_DIMS, format!("has {size}; each must be from 1 to the model's {whole}")));
    }
    let loss = if placed.0[0].target.score.is_some() { cosent } else { multiple_negatives };
    let of_size = |size| loss(&normalised(&vectors.narrow(1, 0, size)?)?.contiguous()?, placed);
    let mut smaller = BTreeSet::from_iter(nested_sizes.iter().copied()).into_iter().filter(|&size| size < whole);
    smaller.try_fold(of_size(whole)?, |sum, size| Ok((sum + of_size(size)?)?))
}

fn rows_at(vectors: &Tensor, places: &[u32]) -> Result<Tensor> {
    Ok(vectors.index_select(&Tensor::new(places, vectors.device())?, 0)?)
}

/// Each anchor picks its positive from all passages of the batch.
fn multiple_negatives(vectors: &Tensor, (examples, records): Placed<'_>) -> Result<Tensor> {
    let anchors = Vec::from_iter(records.iter().map(|own| own[0]));
    let negatives = records.iter().zip(examples).flat_map(|(own, it)| &own[2..own.len() - it.target.of_corpus]);
    let passages = Vec::from_iter(records.iter().map(|own| own[1]).chain(negatives.copied()));
    let belongs = HashSet::<_>::from_iter(records.iter().map(|own| (own[0], own[1])));
    let hashes = HashMap::<_, _>::from_iter(
        examples.iter().zip(records).flat_map(|(it, own)| own.iter().copied().zip(&it.target.each)),
    );
    let is_rival = |anchor, passage| !belongs.contains(&(anchor, passage)) && hashes[&anchor] != hashes[&passage];
    let hidden = anchors.iter().enumerate().flat_map(|(row, &anchor)| {
        let columns = passages.iter().enumerate();
        columns.map(move |(column, &passage)| if column == row || is_rival(anchor, passage) { 0.0 } else { HIDDEN })
    });
    let hidden = Tensor::from_iter(hidden, vectors.device())?.reshape((anchors.len(), passages.len()))?;
    let scores = ((rows_at(vectors, &anchors)?.matmul(&rows_at(vectors, &passages)?.t()?)? * SCALE)? + hidden)?;
    Ok(ops::cross_entropy(&scores, &Tensor::arange(0, anchors.len() as u32, vectors.device())?)?)
}

/// `log(1 + Σ exp(cosine of the worse pair - that of the better))`, over all two pairs with unequal scores.
fn cosent(vectors: &Tensor, (examples, records): Placed<'_>) -> Result<Tensor> {
    let side = |side: usize| rows_at(vectors, &Vec::from_iter(records.iter().map(|own| own[side])));
    let (cosines, device) = (((side(0)? * side(1)?)?.sum_keepdim(1)? * SCALE)?, vectors.device());
    let scores = || examples.iter().map(|example| example.target.score);
    let hidden = scores().flat_map(|own| scores().map(move |other| if own < other { 0.0 } else { HIDDEN }));
    let gaps = (cosines.broadcast_sub(&cosines.t()?)?.flatten_all()? + Tensor::from_iter(hidden, device)?)?;
    let terms = Tensor::cat(&[Tensor::new(&[0f32], device)?, gaps], 0)?.unsqueeze(0)?;
    Ok(ops::cross_entropy(&terms, &Tensor::new(&[0u32], device)?)?)
}
