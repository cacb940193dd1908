//! What one forward pass needs besides its input.

use std::borrow::Cow;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, MutexGuard, OnceLock};

use candle_core::{Device, Result, Shape, Tensor, bail};

use super::cache::SequenceCache;
use super::vision::{ImageSpan, ImageTokens};
use crate::layers::mix;
use crate::model::{LoraModel, checkpointed};
use crate::ops::{self, Attention, Dropout, GatedDelta, Packing, PositionBias, Precision, Rope};

/// How a forward pass runs: where its sequences begin and end, whether blocks are recomputed in the backward pass,
/// and, when decoding, what came before.
///
/// A model that attends through [`attend`](Self::attend) and runs its blocks through [`block`](Self::block) trains
/// without padding, checkpoints and generates, with one forward function. By default the input is one sequence.
#[derive(Clone, Default)]
pub struct Pass {
    /// Without it the input is one sequence.
    packing: Option<Packing>,
    /// One for each sequence when decoding, and else none.
    pub(super) histories: Vec<SequenceCache>,
    checkpointing: bool,
    /// The rows that the head will read, unless it reads them all.
    scored: Option<Tensor>,
    token_types: Option<Tensor>,
    bias: Option<PositionBias>,
    rope: Option<Rope>,
    /// Of the angles that the model itself turns by.
    pub(super) cos_and_sin: Option<[Tensor; 2]>,
    /// The length of the longest sequence, where the input is not all of it.
    longest: Option<usize>,
    /// An encoder's output, and where each sequence's part of it lies.
    source: Option<(Tensor, Packing)>,
    /// The key of the base's dropout masks, and how many have been drawn.
    masks: Option<(u64, Arc<AtomicU64>)>,
    images: Option<Arc<ImageTokens>>,
    /// Of attention's products.
    precision: Precision,
}

impl Pass {
    /// A pass over sequences that are laid end to end.
    pub fn new(packing: Packing) -> Self {
        Self::default().packed(packing)
    }

    /// A pass over one growing sequence: each forward call takes only the new tokens. Clones share what it remembers.
    pub fn decoding() -> Self {
        Self { histories: vec![SequenceCache::default()], ..Self::default() }
    }

    /// A pass in which each sequence of `packing` goes on from its own cache.
    pub(crate) fn continuing(packing: Packing, histories: Vec<SequenceCache>) -> Self {
        Self { histories, ..Self::new(packing) }
    }

    /// Whether blocks keep only their input and run again in the backward pass, which trades time for memory.
    #[must_use]
    pub fn checkpointing(self, checkpointing: bool) -> Self {
        Self { checkpointing, ..self }
    }

    pub(crate) fn is_checkpointing(&self) -> bool {
        self.checkpointing
    }

    /// This pass over other sequences, for a model that makes its own tokens, such as an image's patches.
    #[must_use]
    pub fn packed(&self, packing: Packing) -> Self {
        let (checkpointing, source, masks) = (self.checkpointing, self.source.clone(), self.masks.clone());
        Self { packing: Some(packing), checkpointing, source, masks, precision: self.precision, ..Self::default() }
    }

    /// This pass with a term added to each score of [`attend`](Self::attend), as T5 and MPNet have.
    ///
    /// `table` is `[2 n + 1, heads]`, with a row for each key from `n` before the query to `n` after it. Keys that are
    /// further away take the first row or the last.
    pub fn with_position_bias(&self, table: &Tensor) -> Result<Self> {
        Ok(Self { bias: Some(PositionBias::new(table)?), ..self.clone() })
    }

    /// This pass with `rope` in the place of each attention's own, for a rotation that depends on the
    /// [length](Self::longest).
    #[must_use]
    pub fn with_rope(&self, rope: Rope) -> Self {
        Self { rope: Some(rope), ..self.clone() }
    }

    pub(crate) fn of_length(self, longest: Option<usize>) -> Self {
        Self { longest, ..self }
    }

    /// The length of the longest sequence that the input's `tokens` are a part of. Ask before any layer attends.
    pub fn longest(&self, tokens: usize) -> Result<usize> {
        let (packing, seen) =
            (self.packing(tokens)?, |sequence| self.histories.get(sequence).map_or(0, SequenceCache::tokens));
        let lengths = (0..packing.ranges().len()).map(|sequence| seen(sequence) + packing.own_positions(sequence).end);
        Ok(lengths.chain(self.longest).max().unwrap_or(0))
    }

    /// This pass with an encoder's output for [`attend_source`](Self::attend_source). Each of its sequences reads
    /// one of `packing`. A decoding pass needs it in its first call only.
    #[must_use]
    pub fn with_source(&self, encoded: Tensor, packing: Packing) -> Self {
        Self { source: Some((encoded, packing)), ..self.clone() }
    }

    pub(crate) fn showing(self, images: Option<ImageTokens>) -> Self {
        Self { images: images.map(Arc::new), ..self }
    }

    /// The `embeddings` of the input's tokens, `[tokens, hidden]`, with those of its images in their places.
    pub fn with_images(&self, embeddings: &Tensor) -> Result<Tensor> {
        self.images.as_ref().map_or_else(|| Ok(embeddings.clone()), |images| images.put_into(embeddings))
    }

    /// For each sequence, where it has image tokens so far. It is empty if none has any.
    pub fn image_spans(&self) -> &[Vec<ImageSpan>] {
        self.images.as_ref().map_or(&[], |images| &images.spans)
    }

    pub(crate) fn with_token_types(self, token_types: Option<Tensor>) -> Self {
        Self { token_types, ..self }
    }

    pub(crate) fn at_precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    pub(crate) fn dropping(self, key: Option<u64>) -> Self {
        Self { masks: key.map(|key| (key, Arc::default())), ..self }
    }

    /// The key of the next mask, if the base's dropout is on.
    pub(crate) fn next_key(&self) -> Option<u64> {
        self.masks.as_ref().map(|(key, drawn)| mix(*key, drawn.fetch_add(1, Ordering::Relaxed)))
    }

    /// Whether each sequence's tokens see only their own sequence's earlier ones, and so equal starts give equal states.
    pub(crate) fn may_share_starts(&self) -> bool {
        self.source.is_none() && self.masks.is_none()
    }

    /// For a pair of texts, which of the two each token belongs to, as `u32`. `None` means that all are 0.
    pub fn token_types(&self) -> Option<&Tensor> {
        self.token_types.as_ref()
    }

    /// Drops a share of `x`, in training with [`base_dropout`](crate::checkpoint::LoadOptions::base_dropout).
    pub fn dropout(&self, x: &Tensor, probability: f64) -> Result<Tensor> {
        self.mask(probability).map_or_else(|| Ok(x.clone()), |mask| ops::dropout(x, mask))
    }

    fn mask(&self, probability: f64) -> Option<Dropout> {
        (probability != 0.0).then(|| Some(Dropout::new(probability, self.next_key()?))).flatten()
    }

    /// `attention` with what this pass adds to it.
    pub(super) fn prepared<'a>(&self, attention: &'a Attention, bias: Option<&PositionBias>) -> Cow<'a, Attention> {
        let (mask, mut attention) = (self.mask(attention.dropout), Cow::Borrowed(attention));
        if self.precision != Precision::Exact {
            attention.to_mut().precision = self.precision;
        }
        if mask.is_some() || bias.is_some() {
            let own = attention.to_mut();
            (own.mask, own.bias) = (mask, bias.cloned());
        }
        if self.rope.is_some() && attention.rope.is_some() {
            attention.to_mut().rope.clone_from(&self.rope);
        }
        attention
    }

    pub(crate) fn scoring(self, rows: Option<Tensor>) -> Self {
        Self { scored: rows, ..self }
    }

    /// The position of each of the input's `tokens` in its own sequence, as `u32`. Ask before any layer attends.
    pub fn positions(&self, tokens: usize, device: &Device) -> Result<Tensor> {
        let (packing, seen) = (self.packing(tokens)?, self.histories.iter().map(SequenceCache::tokens));
        let mut positions = packing.positions();
        for (rows, seen) in packing.ranges().zip(seen) {
            positions[rows].iter_mut().for_each(|position| *position += seen as u32);
        }
        Tensor::new(positions, device)
    }

    /// The rows of `x` that begin a sequence, which is where classifiers look.
    pub fn first_tokens(&self, x: &Tensor) -> Result<Tensor> {
        let packing = self.packing_to_classify(x.dim(0)?)?;
        x.index_select(&Tensor::from_iter(packing.ranges().map(|range| range.start as u32), x.device())?, 0)
    }

    /// The mean of each sequence's rows of `x`.
    pub fn mean_tokens(&self, x: &Tensor) -> Result<Tensor> {
        let packing = self.packing_to_classify(x.dim(0)?)?;
        let shares = packing.ranges().flat_map(|rows| std::iter::repeat_n(1.0 / rows.len() as f32, rows.len()));
        ops::weighted_sums(x, &Vec::from_iter(shares), &packing)
    }

    /// The rows of `x` that a language model's head will read: all of them, unless the loss leaves out a prompt.
    ///
    /// Past the last attention no token reaches another, so a model may go on with only these.
    pub fn scored_tokens(&self, x: &Tensor) -> Result<Tensor> {
        self.scored.as_ref().map_or_else(|| Ok(x.clone()), |rows| x.contiguous()?.index_select(rows, 0))
    }

    /// Attention within each sequence. `layer` counts the model's attention layers from 0, to tell their caches apart.
    pub fn attend(&self, attention: &Attention, layer: usize, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let (packing, attention) = (self.packing(q.dim(0)?)?, self.prepared(attention, self.bias.as_ref()));
        if self.histories.is_empty() {
            return attention.forward(q, k, v, &packing);
        }
        let mut histories: Vec<_> = self.histories.iter().map(SequenceCache::layers).collect();
        attention.append_each([q, k, v], &packing, &mut caches_of(&mut histories, layer))
    }

    /// [`GatedDelta::forward`] within each sequence. `layer` tells the layers' states apart, as for
    /// [`attend`](Self::attend).
    pub fn recur(
        &self,
        rule: &GatedDelta,
        layer: usize,
        qkv: &Tensor,
        steps: &Tensor,
        strengths: &Tensor,
    ) -> Result<Tensor> {
        let packing = self.packing(qkv.dim(0)?)?;
        if self.histories.is_empty() {
            return rule.forward(qkv, steps, strengths, &packing);
        }
        let mut histories: Vec<_> = self.histories.iter().map(SequenceCache::recurrent_layers).collect();
        rule.append([qkv, steps, strengths], &packing, &mut caches_of(&mut histories, layer))
    }

    /// Attention from each sequence to its [source](Self::with_source). `project` makes the keys and the values from
    /// the encoder's output, which decoding needs only once.
    pub fn attend_source(
        &self,
        attention: &Attention,
        layer: usize,
        q: &Tensor,
        project: impl FnOnce(&Tensor) -> Result<[Tensor; 2]>,
    ) -> Result<Tensor> {
        attention.check_unordered()?;
        let (packing, attention) = (self.packing(q.dim(0)?)?, self.prepared(attention, None));
        let mut histories: Vec<_> = self.histories.iter().map(SequenceCache::source_layers).collect();
        let mut caches = caches_of(&mut histories, layer);
        if caches.iter().all(|cache| cache.is_empty()) {
            let Some((encoded, of_source)) = &self.source else {
                bail!("this decoder reads an encoder's output; give it with Pass::with_source");
            };
            let [k, v] = project(encoded)?;
            if caches.is_empty() {
                return attention.across([q, &k, &v], &packing, of_source);
            }
            attention.remember([&k, &v], of_source, &mut caches)?;
        }
        attention.attend_to_caches(q, (&packing, &vec![0; caches.len()]), &caches)
    }

    /// The [first tokens](Self::first_tokens) of [`attend`](Self::attend), from a `q` of only those rows.
    ///
    /// It is all that a classifier needs of its last attention layer. It keeps no cache.
    pub fn attend_first(&self, attention: &Attention, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let packing = self.packing_to_classify(k.dim(0)?)?;
        self.prepared(attention, self.bias.as_ref()).across(
            [q, k, v],
            &Packing::new(packing.ranges().map(|_| 1)),
            &packing,
        )
    }

    /// Runs `forward` on one block of a model, checkpointed if this pass is.
    pub fn block<B>(&self, block: &B, x: &Tensor, forward: fn(&B, &Tensor, &Self) -> Result<Tensor>) -> Result<Tensor>
    where
        B: LoraModel + Clone + Send + Sync + 'static,
    {
        // Each run of a block draws the same masks.
        let key = self.next_key();
        if !self.checkpointing || !self.histories.is_empty() {
            return forward(block, x, &self.clone().dropping(key));
        }
        let pass = Self { source: None, ..self.clone() };
        let Some((encoded, packing)) = self.source.clone() else {
            return checkpointed(block, x, move |block, x| forward(block, x, &pass.clone().dropping(key)));
        };
        // The source needs its gradient too, so it goes in as a part of the input.
        let outputs = checkpointed_together(block, &[x.clone(), encoded], move |block, inputs| {
            let pass = pass.with_source(inputs[1].clone(), packing.clone()).dropping(key);
            Ok(vec![forward(block, &inputs[0], &pass)?])
        })?;
        Ok(outputs[0].clone())
    }

    /// As [`block`](Self::block), for a block that takes or gives several tensors of one type. It must use each input.
    pub fn block_with<B>(&self, block: &B, inputs: &[Tensor], forward: Forward<B>) -> Result<Vec<Tensor>>
    where
        B: LoraModel + Clone + Send + Sync + 'static,
    {
        let (key, pass) = (self.next_key(), self.clone());
        if !self.checkpointing || !self.histories.is_empty() {
            return forward(block, inputs, &pass.dropping(key));
        }
        checkpointed_together(block, inputs, move |block, inputs| forward(block, inputs, &pass.clone().dropping(key)))
    }

    fn packing_to_classify(&self, tokens: usize) -> Result<Packing> {
        let packing = self.packing(tokens)?;
        if packing.ranges().any(|range| range.is_empty()) {
            bail!("a sequence has no tokens, so it cannot be classified");
        }
        Ok(packing)
    }

    pub(crate) fn packing(&self, tokens: usize) -> Result<Packing> {
        match &self.packing {
            Some(packing) if packing.tokens() == tokens => Ok(packing.clone()),
            Some(packing) => {
                bail!("the input has {tokens} tokens, but the pass's sequences have {}", packing.tokens())
            }
            None => Ok(Packing::new([tokens])),
        }
    }
}

type Forward<B> = fn(&B, &[Tensor], &Pass) -> Result<Vec<Tensor>>;

/// [`checkpointed`], with the inputs laid end to end in one tensor, and likewise the outputs.
fn checkpointed_together<B: LoraModel + Clone + Send + Sync + 'static>(
    block: &B,
    inputs: &[Tensor],
    forward: impl Fn(&B, &[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
) -> Result<Vec<Tensor>> {
    let shapes_of = |tensors: &[Tensor]| Vec::from_iter(tensors.iter().map(|tensor| tensor.shape().clone()));
    let join =
        |tensors: &[Tensor]| Tensor::cat(&tensors.iter().map(Tensor::flatten_all).collect::<Result<Vec<_>>>()?, 0);
    let split = |joined: &Tensor, shapes: &[Shape]| {
        let mut end = 0;
        let part = |shape: &Shape| {
            end += shape.elem_count();
            joined.narrow(0, end - shape.elem_count(), shape.elem_count())?.reshape(shape)
        };
        shapes.iter().map(part).collect::<Result<Vec<_>>>()
    };
    let (of_inputs, of_outputs) = (shapes_of(inputs), Arc::<OnceLock<Vec<Shape>>>::default());
    let noted = of_outputs.clone();
    let joined = checkpointed(block, &join(inputs)?, move |block, joined| {
        let outputs = forward(block, &split(joined, &of_inputs)?)?;
        noted.get_or_init(|| shapes_of(&outputs));
        join(&outputs)
    })?;
    split(&joined, of_outputs.wait())
}

/// One layer's cache in each cache.
fn caches_of<'a, T: Default>(histories: &'a mut [MutexGuard<'_, Vec<T>>], layer: usize) -> Vec<&'a mut T> {
    for caches in histories.iter_mut().filter(|caches| caches.len() <= layer) {
        caches.resize_with(layer + 1, T::default);
    }
    histories.iter_mut().map(|caches| &mut caches[layer]).collect()
}

impl std::fmt::Debug for Pass {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let decoding = !self.histories.is_empty();
        formatter.debug_struct("Pass").field("decoding", &decoding).field("checkpointing", &self.checkpointing).finish()
    }
}
