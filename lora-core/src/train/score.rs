//! Scores examples without training.

use super::cluster::Cluster;
use super::examples::{Access, Examples, Occasion, Totals};
use crate::error::{Error, Result};
use crate::network::{ACCURACY, Confusion, Metrics, Scores};
use crate::ops;

/// How well a model does on a set of examples.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Score {
    loss: f64,
    count: usize,
    accuracy: Option<f64>,
}

impl Score {
    fn of(Evaluation { loss, count, scores, .. }: Evaluation) -> Self {
        Self { loss, count, accuracy: scores.metrics.get(ACCURACY).copied() }
    }

    /// The mean loss over everything counted.
    pub fn loss(&self) -> f64 {
        self.loss
    }

    /// How many things the loss is a mean of: supervised tokens for a language model, examples for a classifier.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The share that the model got right, if the losses [reported it](super::Loss::correct).
    pub fn accuracy(&self) -> Option<f64> {
        self.accuracy
    }
}

/// A score with all of its metrics.
#[derive(Debug)]
pub(crate) struct Evaluation {
    pub(crate) loss: f64,
    pub(crate) count: usize,
    pub(crate) confusion: Confusion,
    pub(crate) scores: Scores,
}

impl Evaluation {
    pub(super) fn of<M: ?Sized>(totals: &Totals, examples: &Examples<'_, M>) -> Result<Self> {
        if totals.count == 0.0 {
            return Err(Error::invalid("there is nothing to score: the examples are empty or supervise nothing"));
        }
        let mut scores = Scores { metrics: totals.mean_metrics(), ..Scores::default() };
        if totals.loss.is_finite() {
            (examples.judge)(&totals.outputs, &mut scores)?;
        }
        Ok(Self { loss: totals.mean_loss(), count: totals.count as usize, confusion: totals.confusion.clone(), scores })
    }
}

/// Scores every example, `batch_size` at a time. No gradient is tracked; dropout stays as the model has it.
pub fn evaluate<M: ?Sized>(model: &M, examples: &Examples<'_, M>, batch_size: usize) -> Result<Score> {
    evaluation(Access::Shared(model), examples, batch_size).map(Score::of)
}

/// [`evaluate`] for examples that take the model as `&mut`.
pub fn evaluate_mut<M: ?Sized>(model: &mut M, examples: &Examples<'_, M>, batch_size: usize) -> Result<Score> {
    evaluation(Access::Mutable(model), examples, batch_size).map(Score::of)
}

/// [`metrics`] for examples that take the model as `&mut`.
pub fn metrics_mut<M: ?Sized>(model: &mut M, examples: &Examples<'_, M>, batch_size: usize) -> Result<Metrics> {
    Ok(evaluation(Access::Mutable(model), examples, batch_size)?.scores.metrics)
}

/// The [metrics](super::Loss::metric) of all examples, by name. For a data set they are those that `lora eval` gives,
/// such as `f1`, `spearman` or `mrr`.
pub fn metrics<M: ?Sized>(model: &M, examples: &Examples<'_, M>, batch_size: usize) -> Result<Metrics> {
    Ok(evaluation(Access::Shared(model), examples, batch_size)?.scores.metrics)
}

/// Which class a classifier gives to the examples of each class, for examples that come from a data set.
pub fn confusion<M: ?Sized>(model: &M, examples: &Examples<'_, M>, batch_size: usize) -> Result<Confusion> {
    let confusion = evaluation(Access::Shared(model), examples, batch_size)?.confusion;
    if confusion == Confusion::default() {
        Err(Error::invalid("these examples have no classes"))
    } else {
        Ok(confusion)
    }
}

fn evaluation<M: ?Sized>(model: Access<'_, M>, examples: &Examples<'_, M>, batch_size: usize) -> Result<Evaluation> {
    if batch_size == 0 {
        return Err(Error::invalid("the batch size must be at least 1"));
    }
    let indices: Vec<usize> = (0..examples.count).collect();
    let totals =
        ops::with_deep_stack(|| sum_losses(model, examples, &indices, batch_size, &Cluster::alone(), |_| true))?;
    Evaluation::of(&totals, examples)
}

/// Sums the losses of `indices`, which the ranks share out. After each batch `go_on` is told how many examples the
/// ranks have just done, and may end the work.
pub(super) fn sum_losses<M: ?Sized>(
    mut model: Access<'_, M>,
    examples: &Examples<'_, M>,
    indices: &[usize],
    batch_size: usize,
    cluster: &Cluster,
    mut go_on: impl FnMut(usize) -> bool,
) -> Result<Totals> {
    let mut totals = Totals::default();
    let outcome = ops::no_grad(|| {
        for (_, batch) in cluster.share(indices.chunks(examples.batch_size(batch_size))) {
            examples.run(model.again(), batch, Occasion::keyed(0), &mut totals)?;
            if !go_on(batch.len() * cluster.size()) {
                totals.stopped = 1.0;
                break;
            }
        }
        Ok(())
    });
    cluster.agree(outcome)?;
    totals.summed_with_metrics(cluster)
}
