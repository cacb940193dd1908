//! The examples that go through a model together.

use candle_core::Tensor;

use super::example::{Example, Sequence};
use super::objectives::Reference;
use crate::error::{Error, Result};
use crate::network::{Model, Pass, Task};
use crate::ops::Packing;

/// Some examples, and the model that is to run on them.
#[derive(Debug)]
pub struct Batch<'a, T> {
    pub(super) all: &'a [Example<T>],
    pub(super) run: Run<'a>,
}

/// All that a batch is, but for the examples themselves.
#[derive(Debug, Clone, Copy)]
pub(super) struct Run<'a> {
    pub(super) model: &'a Model,
    pub(super) checkpointing: bool,
    pub(super) reference: &'a Reference,
    pub(super) indices: &'a [usize],
    /// Those of all examples that are trained on, or scored, with these. They are sorted.
    pub(super) members: &'a [usize],
}

impl<'a, T> Batch<'a, T> {
    /// In their order.
    pub fn examples(&self) -> impl Iterator<Item = &'a Example<T>> + Clone + use<'a, T> {
        let all = self.all;
        self.run.indices.iter().map(move |&index| &all[index])
    }

    /// The model that is trained or scored.
    pub fn model(&self) -> &'a Model {
        self.run.model
    }

    /// What the head gives for the sequences of all examples, as [`Encoder::outputs`](super::Encoder::outputs) does, but
    /// with the dropout and the checkpointing of training.
    pub fn outputs(&self) -> Result<Tensor> {
        head_outputs(self.model(), &self.sequences(), &self.pass())
    }

    pub(super) fn sequences(&self) -> Vec<&'a Sequence> {
        self.examples().flat_map(|example| &example.sequences).collect()
    }

    /// Each call draws new dropout masks.
    pub(super) fn pass(&self) -> Pass {
        self.model().pass(self.run.checkpointing)
    }
}

/// Lays sequences end to end.
pub(super) fn pack(model: &Model, sequences: &[&Sequence], pass: &Pass) -> Result<(Tensor, Pass)> {
    let ids = Tensor::from_iter(sequences.iter().flat_map(|it| it.ids.iter().copied()), model.device())?;
    let types = sequences.iter().flat_map(|it| (0..it.ids.len()).map(|at| it.types.get(at).copied().unwrap_or(0)));
    let types = types.clone().any(|it| it != 0).then(|| Tensor::from_iter(types, model.device())).transpose()?;
    Ok((ids, pass.packed(Packing::new(sequences.iter().map(|it| it.ids.len()))).with_token_types(types)))
}

pub(super) fn head_outputs(model: &Model, sequences: &[&Sequence], pass: &Pass) -> Result<Tensor> {
    let (ids, pass) = pack(model, sequences, pass)?;
    match model.task() {
        Task::TextClassifier(classifier) => Ok(classifier.logits(&ids, &pass)?),
        Task::Tagger(encoder) | Task::Embedder(encoder) => Ok(encoder.encode(&ids, &pass)?),
        other => Err(Error::invalid(format!("this model does {other}, and has no head for texts"))),
    }
}
