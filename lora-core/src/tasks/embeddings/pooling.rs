//! From the states of a text's tokens to one vector.

use candle_core::{Result, Tensor};

use crate::heads::Pooling;
use crate::ops::{self, Packing};

impl Pooling {
    /// `[texts, hidden]`. Each text's first tokens are left out, as many as `skipped` has for it.
    pub(super) fn apply(self, states: &Tensor, packing: &Packing, skipped: &[usize]) -> Result<Tensor> {
        let texts = packing.ranges().zip(skipped).map(|(rows, &skipped)| (skipped.min(rows.len() - 1), rows));
        if self == Self::Max {
            let each = texts.map(|(skipped, rows)| {
                // candle's own maximum would give its gradient to every value that ties.
                let own = states.narrow(0, rows.start + skipped, rows.len() - skipped)?.contiguous()?;
                own.gather(&own.detach().argmax_keepdim(0)?, 0)
            });
            return Tensor::cat(&each.collect::<Result<Vec<_>>>()?, 0);
        }
        let weights = texts.flat_map(|(skipped, rows)| {
            let (length, count) = (rows.len(), (rows.len() - skipped) as f32);
            (0..length).map(move |at| match self {
                _ if at < skipped => 0.0,
                Self::First => f32::from(at == skipped),
                Self::Last => f32::from(at + 1 == length),
                Self::SumByRoot => count.sqrt().recip(),
                Self::WeightedMean => (2 * (at + 1)) as f32 / (count * (length + skipped + 1) as f32),
                Self::Mean | Self::Max => count.recip(),
            })
        });
        ops::weighted_sums(states, &Vec::from_iter(weights), packing)
    }
}

/// Each row at a length of 1.
pub(super) fn normalised(vectors: &Tensor) -> Result<Tensor> {
    vectors.broadcast_div(&(vectors.sqr()?.sum_keepdim(1)? + 1e-24)?.sqrt()?)
}
