//! What a batch costs.

use std::collections::BTreeMap;

use candle_core::{DType, Result, Tensor};
use serde_json::Value;

use super::confusion::ClassScore;

/// Numbers beside the loss, by name.
pub type Metrics = BTreeMap<String, f64>;

pub(crate) const ACCURACY: &str = "accuracy";
pub(crate) const F1: &str = "f1";
pub(crate) const MARGIN: &str = "margin";

/// How a model does on a whole set of examples, beside its loss.
#[derive(Debug, Default)]
pub struct Scores {
    /// Each reaches `eval` and `metrics.jsonl` under its name.
    pub metrics: Metrics,
    /// How well each label, or each type of entity, is found.
    pub(crate) classes: Vec<(String, ClassScore)>,
    pub(crate) confusion: Option<Value>,
    /// For metrics that are means, the value of each example.
    pub(crate) terms: BTreeMap<String, Vec<f64>>,
}

impl Scores {
    /// Adds a metric that is the mean of one value for each example, in their order. Where all of a task's metrics are
    /// added so, its confidence intervals need no further calls of `score`.
    pub fn mean_of(&mut self, name: &str, values: impl IntoIterator<Item = f64>) {
        let values = Vec::from_iter(values);
        self.metrics.insert(name.to_owned(), values.iter().sum::<f64>() / values.len() as f64);
        self.terms.insert(name.to_owned(), values);
    }
}

/// What a classifier made of a batch.
#[derive(Debug, Clone)]
pub(crate) struct Classified {
    pub(crate) logits: Tensor,
    pub(crate) truths: Vec<u32>,
    pub(crate) predicted: Vec<u32>,
}

/// The loss of one batch: a mean, and how many things it is the mean of.
///
/// A scalar [`Tensor`] converts into a loss that is a mean over the batch's examples.
#[derive(Debug, Clone)]
pub struct Loss {
    pub(crate) mean: Tensor,
    pub(crate) count: Option<usize>,
    pub(crate) tokens: Option<usize>,
    /// Each as a sum, and the number of its terms unless that is the count.
    pub(crate) metrics: BTreeMap<String, (f64, Option<usize>)>,
    /// What the mean was divided by, where the counted things have weights.
    pub(crate) weight: Option<f64>,
    pub(crate) classified: Option<Classified>,
    pub(crate) outputs: Vec<Vec<f32>>,
}

impl Loss {
    /// A mean over `count` things, such as supervised tokens. The batches of a step are weighted by their counts, so
    /// that accumulating them gives the update of one large batch.
    pub fn mean_over(mean: Tensor, count: usize) -> Self {
        Self { count: Some(count), ..mean.into() }
    }

    /// Sets how many tokens the model read, for [`Step::tokens`](crate::train::Step::tokens). The default is the count.
    pub fn tokens(self, tokens: usize) -> Self {
        Self { tokens: Some(tokens), ..self }
    }

    /// Sets how many of the counted things the model got right, for [`Score::accuracy`](crate::train::Score::accuracy).
    pub fn correct(mut self, correct: usize) -> Self {
        self.metrics.insert(ACCURACY.to_owned(), (correct as f64, None));
        self
    }

    /// The mean of `losses`, one for each pair of a better and a worse answer, with the metrics `margin` and `accuracy`.
    /// The latter is the share of `margins` that are above zero.
    pub fn of_pairs(losses: &Tensor, margins: &Tensor) -> Result<Self> {
        let loss = Self::mean_over(losses.mean_all()?, losses.elem_count());
        loss.metric(MARGIN, margins)?.metric(ACCURACY, &margins.gt(0.0)?)
    }

    /// Reports a metric, which is the mean of the `values` of all batches.
    pub fn metric(self, name: &str, values: &Tensor) -> Result<Self> {
        let values = values.detach().flatten_all()?.to_device(&candle_core::Device::Cpu)?;
        Ok(self.metric_of(name, values.to_dtype(DType::F64)?.to_vec1()?))
    }

    pub(crate) fn metric_of(mut self, name: &str, values: Vec<f64>) -> Self {
        if !values.is_empty() {
            self.metrics.insert(name.to_owned(), (values.iter().sum(), Some(values.len())));
        }
        self
    }

    /// Keeps what the model made of each example of the batch, for metrics that are no mean over batches.
    pub fn outputs(self, outputs: Vec<Vec<f32>>) -> Self {
        Self { outputs, ..self }
    }

    /// The scalar to differentiate.
    pub fn mean(&self) -> &Tensor {
        &self.mean
    }
}

impl From<Tensor> for Loss {
    fn from(mean: Tensor) -> Self {
        let (count, tokens, metrics, weight, classified, outputs) = Default::default();
        Self { mean, count, tokens, metrics, weight, classified, outputs }
    }
}
