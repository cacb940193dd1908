//! sentence-transformers' losses for a cross-encoder. `logits` has each example's candidates in turn, as many as its count.

use candle_core::Tensor;

use crate::error::Result;
use crate::network::Loss;
use crate::ops::{self, log_sigmoid};

/// The factor on the probabilities, before their softmax.
const SCALE: f64 = 10.0;

/// `BinaryCrossEntropyLoss`. Each example's first candidate has its label, and the others have 0.
pub(super) fn binary_cross_entropy(logits: &Tensor, counts: &[usize], labels: &[f32]) -> Result<Loss> {
    let each = labels
        .iter()
        .zip(counts)
        .flat_map(|(&label, &count)| (0..count).map(move |at| if at == 0 { label } else { 0.0 }));
    let labels = Tensor::from_iter(each, logits.device())?;
    let losses = ((logits * (1.0 - labels)?)? - log_sigmoid(logits)?)?;
    Ok(Loss::mean_over(losses.mean_all()?, losses.elem_count()))
}

/// `MultipleNegativesRankingLoss`: each example picks its first candidate.
pub(super) fn multiple_negatives(logits: &Tensor, counts: &[usize]) -> Result<Loss> {
    let (device, padding, widest) = (logits.device(), logits.elem_count(), counts.iter().copied().max().unwrap_or(1));
    let scores = Tensor::cat(&[(log_sigmoid(logits)?.exp()? * SCALE)?, Tensor::new(&[-1e4f32], device)?], 0)?;
    let rows = ops::Packing::new(counts.iter().copied());
    let places = rows.ranges().flat_map(|own| own.chain(std::iter::repeat(padding)).take(widest)).map(|at| at as u32);
    let scores = scores.index_select(&Tensor::from_iter(places, device)?, 0)?.reshape((counts.len(), widest))?;
    Ok(ops::cross_entropy(&scores, &Tensor::from_vec(vec![0u32; counts.len()], counts.len(), device)?)?.into())
}
