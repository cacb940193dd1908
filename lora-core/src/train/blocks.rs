//! Scores a data set block by block, for confidence intervals.

use std::collections::BTreeSet;

use super::cluster::Cluster;
use super::examples::{Access, Examples, Totals};
use super::intervals::{Blocks, Replicates};
use super::score::{Evaluation, sum_losses};
use crate::error::{Error, Result};
use crate::network::{Metrics, Model};
use crate::ops;
use crate::tasks::Dataset;

/// The name of the loss among the replicates.
pub(crate) const LOSS: &str = "loss";

impl Blocks {
    /// Of the examples of `dataset`. Those that are about one thing stay together, and so does a batch whose examples are
    /// compared with each other.
    pub(crate) fn of_examples(dataset: &Dataset, batch_size: usize) -> Result<Self> {
        if batch_size == 0 {
            return Err(Error::invalid("the batch size must be at least 1"));
        }
        let batches = || Vec::from_iter(0..dataset.len()).chunks(batch_size).map(Vec::from).collect();
        Ok(Self::of(if dataset.compares_in_batch() { batches() } else { dataset.groups() }))
    }

    /// These blocks of the examples of `dataset`, as blocks of its records.
    pub(crate) fn of_records(&self, dataset: &Dataset) -> Self {
        self.map(|block| Vec::from_iter(BTreeSet::from_iter(block.iter().map(|&index| dataset.record_of(index)))))
    }

    /// These blocks of records, as blocks of the examples of `dataset`.
    pub(crate) fn in_dataset(&self, dataset: &Dataset) -> Self {
        let records = Vec::from_iter((0..dataset.len()).map(|index| dataset.record_of(index)));
        let examples =
            |&record: &usize| records.partition_point(|&it| it < record)..records.partition_point(|&it| it <= record);
        self.map(|block| block.iter().flat_map(examples).collect())
    }
}

/// Scores the examples in `blocks`, and tells `on_batch` how many each finished batch held.
pub(crate) fn evaluate(
    model: &Model,
    examples: &Examples<'_, Model>,
    (blocks, batch_size): (&Blocks, usize),
    on_batch: impl Fn(usize),
) -> Result<(Evaluation, Replicates)> {
    let go_on = |done| {
        on_batch(done);
        true
    };
    let of_block =
        |block: &Vec<usize>| sum_losses(Access::Shared(model), examples, block, batch_size, &Cluster::alone(), go_on);
    let parts = ops::with_deep_stack(|| blocks.each.iter().map(of_block).collect::<Result<Vec<_>>>())?;
    let all = Totals::sum(&parts, true);
    let whole = Evaluation::of(&all, examples)?;

    let with_loss =
        |loss: f64, metrics: Metrics| Metrics::from_iter(metrics.into_iter().chain([(LOSS.to_owned(), loss)]));
    let (terms, of_means) = (&whole.scores.terms, all.mean_metrics());
    let are_all_means = !terms.is_empty()
        && whole.scores.metrics.keys().all(|name| terms.contains_key(name) || of_means.contains_key(name))
        && terms.values().all(|values| values.len() == all.outputs.len());
    let without = |left_out: usize| {
        let others = parts.iter().enumerate().filter(|(block, _)| *block != left_out).map(|(_, part)| part);
        let totals = Totals::sum(others, !are_all_means);
        if !are_all_means {
            return Evaluation::of(&totals, examples)
                .map(|it| with_loss(it.loss, it.scores.metrics))
                .unwrap_or_default();
        }
        let mut metrics = totals.mean_metrics();
        for (name, values) in terms {
            let is_kept = |((index, _), _): &(&(usize, _), _)| blocks.each[left_out].binary_search(index).is_err();
            let kept = Vec::from_iter(all.outputs.iter().zip(values).filter(is_kept).map(|(_, value)| *value));
            metrics.insert(name.clone(), kept.iter().sum::<f64>() / kept.len() as f64);
        }
        with_loss(totals.mean_loss(), metrics)
    };
    let replicates = blocks.replicates(with_loss(whole.loss, whole.scores.metrics.clone()), without);
    Ok((whole, replicates))
}
