//! What a batch costs.

use candle_core::Tensor;

/// The loss of one batch: a mean, and how many things it is the mean of.
///
/// A scalar [`Tensor`] converts into a loss that is a mean over the batch's examples.
#[derive(Debug, Clone)]
pub struct Loss {
    pub(crate) mean: Tensor,
    pub(crate) count: Option<usize>,
    pub(crate) tokens: Option<usize>,
    pub(crate) correct: Option<usize>,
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
    pub fn correct(self, correct: usize) -> Self {
        Self { correct: Some(correct), ..self }
    }

    /// The scalar to differentiate.
    pub fn mean(&self) -> &Tensor {
        &self.mean
    }
}

impl From<Tensor> for Loss {
    fn from(mean: Tensor) -> Self {
        Self { mean, count: None, tokens: None, correct: None }
    }
}
