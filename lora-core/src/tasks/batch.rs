//! The examples that go through a model together.

use candle_core::Tensor;

use super::example::{Example, Sequence};
use super::objectives::Reference;
use super::parts::{in_parts, pack, tokens_in_part};
use crate::error::{Error, Result};
use crate::network::{Model, Pass, Task};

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
    /// For examples that are compared with each other, how many may go through the model together.
    pub(super) at_once: Option<usize>,
    pub(super) reference: &'a Reference,
    pub(super) teacher: Option<&'a Model>,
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
        self.outputs_of(&self.sequences())
    }

    /// The same for sequences that are made of the examples, such as a query with another's passage.
    pub fn outputs_of(&self, sequences: &[&Sequence]) -> Result<Tensor> {
        let (tokens, pass) = (sequences.iter().map(|sequence| sequence.ids.len()).sum(), self.pass());
        match self.tokens_in_part(tokens) {
            most if most < tokens => {
                in_parts(self.model(), (sequences, most), &pass, |model, ids, pass, _| Ok(of_packed(model, ids, pass)?))
            }
            _ => head_outputs(self.model(), sequences, &pass),
        }
    }

    /// How many of its `tokens` go through the model together.
    pub(super) fn tokens_in_part(&self, tokens: usize) -> usize {
        self.run.at_once.map_or(tokens, |at_once| tokens_in_part(tokens, self.run.indices.len(), at_once))
    }

    pub(super) fn sequences(&self) -> Vec<&'a Sequence> {
        self.examples().flat_map(|example| &example.sequences).collect()
    }

    /// Each call draws new dropout masks.
    pub(super) fn pass(&self) -> Pass {
        self.model().pass(self.run.checkpointing)
    }
}

pub(super) fn head_outputs(model: &Model, sequences: &[&Sequence], pass: &Pass) -> Result<Tensor> {
    let (ids, pass) = pack(model, sequences, pass)?;
    of_packed(model, &ids, &pass)
}

fn of_packed(model: &Model, ids: &Tensor, pass: &Pass) -> Result<Tensor> {
    match model.task() {
        Task::TextClassifier(classifier) => Ok(classifier.logits(ids, pass)?),
        Task::Tagger(encoder) | Task::Embedder(encoder) => Ok(encoder.encode(ids, pass)?),
        other => Err(Error::invalid(format!("this model does {other}, and has no head for texts"))),
    }
}
