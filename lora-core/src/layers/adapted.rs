//! The type that an annotated struct's layers become.

use std::any::Any;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use candle_core::{DType, Module, Result, Tensor};
use candle_nn::{Conv1d, Conv1dConfig, Conv2d, Conv2dConfig, Embedding, Linear};

use super::custom::Custom;
use super::{
    Conv1dLayerLike, Conv2dLayerLike, EmbeddingLayerLike, ForwardPass, Kind, Layer, LinearLayerLike, OpaqueLinear,
};

/// A linear, convolution or embedding layer that can carry adapters. Without any it computes what its base does.
///
/// The base's weights are frozen and shared between clones. There is no `Deref` to the base, because a function that
/// takes `&Linear` would then skip the adapter unnoticed.
pub struct Adapted<L> {
    base: Arc<L>,
    pub(crate) layer: Layer,
}

/// A layer that [`Adapted`] can wrap: any that implements [`LinearLayerLike`], [`Conv1dLayerLike`],
/// [`Conv2dLayerLike`], [`EmbeddingLayerLike`] or [`OpaqueLinear`]. The parameter says which, and is inferred.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a layer that can be adapted",
    note = "if it holds its weight as a tensor, implement `LinearLayerLike`, `Conv1dLayerLike`, `Conv2dLayerLike`, `EmbeddingLayerLike` or `OpaqueLinear` for it",
    note = "only if it wraps one of candle's layers, annotate it too and mark this field as `nested`",
    note = "`lora annotate` tells the two apart, and makes the edit"
)]
pub trait BaseLayer<K>: Sized {
    #[doc(hidden)]
    fn layer(base: &Arc<Self>) -> Layer;
}

/// Describes a layer with a dense weight. candle's own run on this crate's ops; any other keeps its forward.
fn dense<L>(base: &Arc<L>, kind: Kind, weight: &Tensor, bias: Option<&Tensor>) -> Layer
where
    L: Module + Send + Sync + 'static,
{
    let mut layer = Layer::new(kind, weight, bias);
    let any: &dyn Any = &**base;
    if !(any.is::<Linear>() || any.is::<Conv1d>() || any.is::<Conv2d>() || any.is::<Embedding>()) {
        layer.custom = Some(Custom::dense(base.clone(), kind, layer.base.clone()));
    }
    layer
}

#[diagnostic::do_not_recommend]
impl<L: LinearLayerLike + 'static> BaseLayer<Linear> for L {
    fn layer(base: &Arc<Self>) -> Layer {
        dense(base, Kind::Linear, base.weight(), base.bias())
    }
}

#[diagnostic::do_not_recommend]
impl<L: Conv1dLayerLike + 'static> BaseLayer<Conv1d> for L {
    fn layer(base: &Arc<Self>) -> Layer {
        dense(base, Kind::Conv1d(*base.config()), base.weight(), base.bias())
    }
}

#[diagnostic::do_not_recommend]
impl<L: Conv2dLayerLike + 'static> BaseLayer<Conv2d> for L {
    fn layer(base: &Arc<Self>) -> Layer {
        dense(base, Kind::Conv2d(*base.config()), base.weight(), base.bias())
    }
}

#[diagnostic::do_not_recommend]
impl<L: EmbeddingLayerLike + 'static> BaseLayer<Embedding> for L {
    fn layer(base: &Arc<Self>) -> Layer {
        dense(base, Kind::Embedding, base.embeddings(), None)
    }
}

#[diagnostic::do_not_recommend]
impl<L: OpaqueLinear + 'static> BaseLayer<()> for L {
    fn layer(base: &Arc<Self>) -> Layer {
        // An empty tensor stands for the weight and remembers the device. A device that cannot hold even that fails at
        // the first forward pass, where there is a result to say so in.
        let empty = |device| Tensor::zeros((0, 0), DType::F32, device);
        let weight = empty(&base.device()).or_else(|_| empty(&candle_core::Device::Cpu));
        let mut layer = Layer::new(Kind::Linear, &weight.expect("the CPU can hold an empty tensor"), base.bias());
        layer.custom = Some(Custom::Opaque(base.clone()));
        layer
    }
}

impl<L> Adapted<L> {
    /// Wraps a layer, with no adapter yet.
    pub fn new<K>(base: L) -> Self
    where
        L: BaseLayer<K>,
    {
        let base = Arc::new(base);
        Self { layer: L::layer(&base), base }
    }

    /// The layer as it was given. Calling it skips every adapter.
    pub fn base(&self) -> &L {
        &self.base
    }

    /// The weight in effect: the merged one, an adapter's saved copy, or the base's.
    ///
    /// Unmerged low-rank updates and tokens' rows are not in it. Nor are merged ones inside an annotated function that takes a tensor,
    /// so that merging does not change what a forward pass computes. For an [`OpaqueLinear`] it is empty.
    pub fn weight(&self) -> &Tensor {
        self.layer.active_parts().for_each(|part| part.readers.note());
        if ForwardPass::is_running() { self.layer.weight_before_merge() } else { self.layer.weight() }
    }

    /// The bias in effect, chosen as for [`weight`](Self::weight).
    pub fn bias(&self) -> Option<&Tensor> {
        if ForwardPass::is_running() { self.layer.bias_before_merge() } else { self.layer.bias() }
    }
}

impl<L: LinearLayerLike> Adapted<L> {
    /// The mean cross-entropy of this head's logits for `hidden`, `[rows, inputs]`, against u32 `targets`, `[rows]`.
    ///
    /// It works in chunks, so the logits of a large vocabulary are never all in memory.
    pub fn cross_entropy(&self, hidden: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.layer.score(crate::ops::Scoring::MeanLoss, hidden, targets)
    }

    /// Each target's log-probability, `[rows]`, with its gradient. The logits are never all in memory here either.
    pub fn log_probs(&self, hidden: &Tensor, targets: &Tensor) -> Result<Tensor> {
        self.layer.score(crate::ops::Scoring::LogProbs, hidden, targets)
    }

    /// The mean KL divergence between this head's distribution for `hidden` and that of a `teacher` for its own hidden states,
    /// with as many rows. Neither head's logits are ever all in memory.
    pub fn divergence(
        &self,
        hidden: &Tensor,
        teacher: (&Self, &Tensor),
        direction: crate::ops::Divergence,
    ) -> Result<Tensor> {
        self.layer.divergence(hidden, (&teacher.0.layer, &teacher.1.detach()), direction)
    }

    /// Makes this head give `cap · tanh(logit / cap)`, adapters included, as Gemma's does.
    #[must_use]
    pub fn with_logit_cap(mut self, cap: impl Into<Option<f64>>) -> Self {
        self.layer.cap = cap.into().map_or(f32::INFINITY, |cap| cap as f32);
        self
    }
}

impl Adapted<Conv1d> {
    /// Stride, padding, dilation and groups.
    pub fn config(&self) -> &Conv1dConfig {
        self.base.config()
    }
}

impl Adapted<Conv2d> {
    /// Stride, padding, dilation and groups.
    pub fn config(&self) -> &Conv2dConfig {
        self.base.config()
    }
}

impl<L: EmbeddingLayerLike> Adapted<L> {
    /// The table in effect, chosen as for [`weight`](Self::weight).
    ///
    /// A call that took the table before a merge goes on getting it without the update, also in code that has no
    /// attribute. So a head that is tied through this method computes the same afterwards.
    #[track_caller]
    pub fn embeddings(&self) -> &Tensor {
        let (caller, is_merged) = (Location::caller(), self.layer.is_merged());
        let is_head = self.layer.active_parts().any(|part| part.readers.takes_table_unmerged(caller, is_merged));
        let _forward_pass = is_head.then(ForwardPass::enter);
        self.weight()
    }

    /// How many ids it takes, with any that an adapter adds.
    pub fn vocab_size(&self) -> usize {
        self.layer.dims().first().copied().unwrap_or(0)
    }

    /// The length of each vector.
    pub fn hidden_size(&self) -> usize {
        self.base.hidden_size()
    }

    /// Returns vectors of this type whatever the table's, so that a bf16 table can feed f32 arithmetic.
    #[must_use]
    pub fn with_output_dtype(mut self, dtype: DType) -> Self {
        self.layer.set_output_dtype(dtype);
        self
    }
}

impl<L: LinearLayerLike + 'static> From<L> for Adapted<L> {
    fn from(base: L) -> Self {
        Self::new::<Linear>(base)
    }
}

macro_rules! from_candle {
    ($($layer:ty),*) => {$(
        impl From<$layer> for Adapted<$layer> {
            fn from(base: $layer) -> Self {
                Self::new(base)
            }
        }
    )*};
}

from_candle!(Conv1d, Conv2d, Embedding, candle_core::quantized::QMatMul);

impl<L> Module for Adapted<L> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.layer.forward(x)
    }
}

impl<L> Clone for Adapted<L> {
    fn clone(&self) -> Self {
        Self { base: Arc::clone(&self.base), layer: self.layer.clone() }
    }
}

impl<L> fmt::Debug for Adapted<L> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let adapters: Vec<_> = self.layer.parts().map(|part| &part.adapter.name).collect();
        formatter
            .debug_struct("Adapted")
            .field("kind", &format_args!("{}", self.layer.kind))
            .field("shape", &self.layer.dims())
            .field("adapters", &adapters)
            .field("merged", &self.layer.is_merged())
            .finish()
    }
}
