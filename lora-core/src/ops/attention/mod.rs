//! Attention over packed sequences, a tile of scores at a time.

mod backward;
mod bias;
mod cache;
mod chunked;
mod fast;
mod forward;
mod packing;
mod pages;
mod plain;
mod rotary;
mod shares;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor, bail};

pub(crate) use bias::PositionBias;
pub use cache::KvCache;
pub(crate) use chunked::CHUNK as QUERIES_AT_ONCE;
pub use packing::Packing;
pub use plain::plain_attention;
use rotary::Angles;
pub use rotary::Rope;

use super::backend::Backend;
use super::cpu::Floats;
use super::dropout::Dropout;
use super::precision::Precision;
use super::tape::{Fused, Input, keep};

/// Multi-head attention, `softmax(q kᵀ · scale) v`, with memory that grows with the length and not its square.
///
/// It takes the projections as the linear layers give them, `[tokens, heads · dim]`, so nothing is transposed.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use lora_core::ops::{Attention, Packing};
///
/// // Two sequences, of two tokens and of one. Equal scores make each token the mean of those that it sees.
/// let zeros = Tensor::new(&[[0f32], [0.], [0.]], &Device::Cpu)?;
/// let values = Tensor::new(&[[2f32], [4.], [9.]], &Device::Cpu)?;
/// let mixed = Attention::new(1, 1, 1).causal().forward(&zeros, &zeros, &values, &Packing::new([2, 1]))?;
/// assert_eq!(mixed.to_vec2::<f32>()?, [[2.], [3.], [9.]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Attention {
    heads: usize,
    kv_heads: usize,
    dim: usize,
    scale: f32,
    causal: bool,
    window: usize,
    pub(crate) rope: Option<Rope>,
    pub(crate) dropout: f64,
    pub(crate) precision: Precision,
    /// These two are set by a pass, for one call.
    pub(crate) bias: Option<PositionBias>,
    pub(crate) mask: Option<Dropout>,
}

impl Attention {
    /// Attention in which every token sees its whole sequence, scaled by `1 / √head_dim`.
    ///
    /// With fewer `kv_heads` than `heads`, consecutive query heads share their keys and values.
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        let scale = (head_dim as f64).sqrt().recip() as f32;
        let (causal, rope, dropout, bias, mask, precision) = Default::default();
        Self { heads, kv_heads, dim: head_dim, scale, causal, window: usize::MAX, rope, dropout, bias, mask, precision }
    }

    /// Hides later tokens.
    #[must_use]
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// Hides tokens that are `window` or more positions away.
    #[must_use]
    pub fn window(self, window: usize) -> Self {
        Self { window, ..self }
    }

    /// Replaces the factor on the scores.
    #[must_use]
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: scale as f32, ..self }
    }

    /// Rotates queries and keys by their position in their sequence.
    #[must_use]
    pub fn rope(self, rope: Rope) -> Self {
        Self { rope: Some(rope), ..self }
    }

    /// Drops this share of the attention weights in a pass that has [dropout](crate::Pass::dropout).
    #[must_use]
    pub fn dropout(self, probability: f64) -> Self {
        Self { dropout: probability, ..self }
    }

    /// At [`Precision::Fast`], long sequences are multiplied in 16-bit integers. A run's pass sets that by itself.
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Attends within each sequence of `packing`.
    ///
    /// `q` and the result are `[tokens, heads · dim]`; `k` and `v` are `[tokens, kv_heads · dim]`.
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor, packing: &Packing) -> Result<Tensor> {
        self.across([q, k, v], packing, packing)
    }

    /// Each sequence of `queries` attends to its sequence of `keys`, and counts its positions from the same start.
    pub(crate) fn across(&self, [q, k, v]: [&Tensor; 3], queries: &Packing, keys: &Packing) -> Result<Tensor> {
        let mut pairs = queries.ranges().zip(keys.ranges());
        if queries.ranges().len() != keys.ranges().len() || pairs.any(|(q, k)| k.is_empty() && !q.is_empty()) {
            bail!("attention needs one sequence of keys, which is not empty, for each sequence of queries");
        }
        // Only the reference implementation gives a position bias its gradient.
        match Backend::of(&[q, k, v]) {
            _ if self.bias.as_ref().is_some_and(|bias| bias.table.track_op()) => {
                plain::across(self, [q, k, v], queries, keys)
            }
            Backend::Cpu => self.fused([q, k, v], queries, keys),
            Backend::Candle => chunked::across(self, [q, k, v], queries, keys),
        }
    }

    /// Refuses what makes no sense between two sequences.
    pub(crate) fn check_unordered(&self) -> Result<()> {
        if self.causal || self.window != usize::MAX || self.rope.is_some() {
            bail!("attention to an encoder's output cannot be causal, have a window or rotate");
        }
        Ok(())
    }

    fn fused(&self, [q, k, v]: [&Tensor; 3], queries: &Packing, packing: &Packing) -> Result<Tensor> {
        self.check([q, k, v], queries.tokens(), packing.tokens())?;
        self.check_sharing(packing)?;
        let lengths = (0..packing.ranges().len()).map(|sequence| packing.own_positions(sequence).end);
        let angles = self.angles(lengths.max().unwrap_or(0));
        let mut is_fast = self.precision.unless_held_exact().is_integer() && fast::suits(self, [queries, packing]);
        let (output, normalisers) = {
            let (q, k, v) = (Floats::of(q)?, Floats::of(k)?, Floats::of(v)?);
            let (slices, packings) = ([q.as_slice(), k.as_slice(), v.as_slice()], [queries, packing]);
            let rounded = is_fast.then(|| fast::attend_batch(self, &angles, slices, packings)).flatten();
            is_fast = rounded.is_some();
            rounded.unwrap_or_else(|| forward::attend_batch(self, &angles, slices, packings))
        };
        let (attention, packings, kept) = (self.clone(), [queries.clone(), packing.clone()], [q, k, v].map(keep));
        Fused::new("attention", [q, k, v], output, q.shape()).record_keeping_result(move |[q, k, v], output, grad| {
            let tensors = [kept[0]()?, kept[1]()?, kept[2]()?, output.clone(), grad.clone()];
            let floats = tensors.iter().map(Floats::of).collect::<Result<Vec<_>>>()?;
            let slices = std::array::from_fn(|index| floats[index].as_slice());
            let wanted = [q, k, v].map(Input::is_tracked);
            let rounded =
                is_fast.then(|| fast::gradients(&attention, &angles, slices, &normalisers, &packings, wanted));
            let [q_grad, k_grad, v_grad] = rounded
                .flatten()
                .unwrap_or_else(|| backward::gradients(&attention, &angles, slices, &normalisers, &packings, wanted));
            Ok([q.gradient(|| q_grad)?, k.gradient(|| k_grad)?, v.gradient(|| v_grad)?])
        })
    }

    fn check(&self, [q, k, v]: [&Tensor; 3], queries: usize, tokens: usize) -> Result<()> {
        let &Self { heads, kv_heads, dim, .. } = self;
        if heads == 0 || dim == 0 || self.window == 0 || tokens == 0 {
            bail!("attention needs at least one head, dimension, token and position in its window");
        }
        if !heads.is_multiple_of(kv_heads) {
            bail!("{heads} query heads cannot share {kv_heads} key heads evenly");
        }
        if let Some(rope) = self.rope.as_ref().filter(|rope| rope.dim() != dim) {
            bail!("a rotary embedding of {} dimensions does not fit heads of {dim}", rope.dim());
        }
        if let Some(bias) = self.bias.as_ref().filter(|bias| bias.table.dims()[1] != heads) {
            bail!("a position bias of {:?} does not fit {heads} heads", bias.table.dims());
        }
        self.mask.map_or(Ok(()), Dropout::check)?;
        let expected = [("q", q, queries, heads), ("k", k, tokens, kv_heads), ("v", v, tokens, kv_heads)];
        for (name, tensor, tokens, heads) in expected {
            if tensor.dims() != [tokens, heads.saturating_mul(dim)] {
                bail!("attention: {name} is {:?}, not {tokens} tokens of {heads} heads × {dim}", tensor.dims());
            }
        }
        Ok(())
    }

    fn check_sharing(&self, packing: &Packing) -> Result<()> {
        if packing.shares_starts() && !self.causal {
            bail!("a model whose `shares_starts` is true must be causal in every attention layer");
        }
        Ok(())
    }

    fn angles(&self, positions: usize) -> Arc<Angles> {
        self.rope.as_ref().map_or_else(Arc::default, |rope| rope.angles(positions))
    }

    /// The keys, out of `len`, that the query at `position` sees.
    #[inline(always)]
    fn visible(&self, position: usize, len: usize) -> Range<usize> {
        let end = if self.causal { position + 1 } else { position.saturating_add(self.window).min(len) };
        (position + 1).saturating_sub(self.window)..end
    }

    /// The index of a query head's keys and values, among those of all sequences.
    fn kv_index(&self, sequence: usize, head: usize) -> usize {
        sequence * self.kv_heads + head / self.sharing_heads()
    }

    /// How many query heads read each key head.
    #[inline(always)]
    fn sharing_heads(&self) -> usize {
        self.heads / self.kv_heads
    }
}
