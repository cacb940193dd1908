//! What the trainer learns from: numbered examples and their loss.

use std::collections::BTreeMap;
use std::fmt::{self, Debug, Display};

use candle_core::{DType, Tensor};

use super::cluster::Cluster;
use super::metrics::check_metric_name;
use super::page::Samples;
use crate::config::Usage;
use crate::error::{Error, Result};
use crate::model::{Finding, LoraModel, spot_check, with_empty_caches};
use crate::network::{Confusion, F1, Loss, Metrics, Scores};
use crate::ops;
use crate::setting::Setting;

type Sampler<'a, M> = Box<dyn Fn(&M) -> Option<Samples> + 'a>;

type LossFn<'a, M> = Box<dyn Fn(Access<'_, M>, &[usize], Occasion) -> Result<Loss> + 'a>;
/// The loss whose gradient is checked, given the first batch.
type CheckedLoss<'a, M> = Box<dyn Fn(&M, &[usize], bool) -> Result<Tensor> + 'a>;
/// Sees the model as a run starts. It may give a checksum of that, which a resumed run must match.
type Begin<'a, M> = Box<dyn Fn(&M) -> Result<Option<u64>> + 'a>;
/// Adds what follows from the outputs of all examples, each after its index.
type Judge<'a> = Box<dyn Fn(&[(usize, Vec<f32>)], &mut Scores) -> Result<()> + 'a>;

/// What a loss is told beside its batch.
#[derive(Debug, Clone, Copy)]
pub(super) struct Occasion {
    /// That of the step's random choices.
    pub(super) key: u64,
    /// How many examples of a pooled batch may go through the model together.
    pub(super) at_once: usize,
}

impl Occasion {
    pub(super) fn keyed(key: u64) -> Self {
        Self { key, at_once: usize::MAX }
    }
}

/// A model as its owner lends it.
pub(super) enum Access<'m, M: ?Sized> {
    Shared(&'m M),
    Mutable(&'m mut M),
}

impl<M: ?Sized> Access<'_, M> {
    pub(super) fn again(&mut self) -> Access<'_, M> {
        match self {
            Self::Shared(model) => Access::Shared(model),
            Self::Mutable(model) => Access::Mutable(model),
        }
    }
}

/// How examples must be trained.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Regime {
    Supervised,
    /// Answers are compared by their probabilities, so there is no dropout.
    Compared,
    /// They are compared with the others of their step, whose batches are therefore pooled.
    Pooled,
    /// Answers are also compared with the others of their batch, which therefore stays the same in every epoch.
    ComparedInFixedBatches,
}

/// Examples for a model of type `M`, and the way to compute the loss of a batch of them.
pub struct Examples<'a, M: ?Sized> {
    pub(super) count: usize,
    pub(super) fingerprint: Option<String>,
    pub(super) is_from_text: bool,
    /// What the adapter is to remember of them.
    pub(super) usage: Usage,
    pub(super) judge: Judge<'a>,
    pub(super) begin: Begin<'a, M>,
    pub(super) regime: Regime,
    /// What must stay the same when a run is resumed.
    pub(super) settings: Vec<(Setting, String)>,
    pub(super) class_weights: Option<String>,
    /// Stands in for the loss of the whole batch. It is told whether to checkpoint, whatever the run does.
    pub(super) checked_loss: Option<CheckedLoss<'a, M>>,
    /// What the trained model makes of a few records, for the report.
    pub(crate) samples: Option<Sampler<'a, M>>,
    is_batched: bool,
    loss: LossFn<'a, M>,
}

impl<'a, M: ?Sized> Examples<'a, M> {
    /// `count` examples, which the trainer shuffles and batches. `loss` gets the indices of one batch.
    pub fn new<L: Into<Loss>>(count: usize, loss: impl Fn(&M, &[usize]) -> candle_core::Result<L> + 'a) -> Self {
        Self::with_loss(count, move |model, indices, _| Ok(loss(model, indices)?.into()))
    }

    pub(super) fn with_loss(count: usize, loss: impl Fn(&M, &[usize], Occasion) -> Result<Loss> + 'a) -> Self {
        Self::with_access(count, move |model, indices, occasion| match model {
            Access::Shared(model) => loss(model, indices, occasion),
            Access::Mutable(model) => loss(model, indices, occasion),
        })
    }

    /// Scores preferences against `reference`, and not against the base. Returns its checksum, as an adapter remembers it.
    pub(crate) fn refer_to(&self, reference: &M) -> Result<Option<String>> {
        Ok((self.begin)(reference)?.map(|checksum| format!("{checksum:016x}")))
    }

    fn with_access(count: usize, loss: impl Fn(Access<'_, M>, &[usize], Occasion) -> Result<Loss> + 'a) -> Self {
        Self {
            count,
            fingerprint: None,
            is_from_text: false,
            usage: Usage::default(),
            judge: Box::new(|_, _| Ok(())),
            begin: Box::new(|_| Ok(None)),
            regime: Regime::Supervised,
            settings: Vec::new(),
            class_weights: None,
            checked_loss: None,
            samples: None,
            is_batched: false,
            loss: Box::new(loss),
        }
    }

    /// Batches that you have made yourself. The trainer shuffles them and ignores its own batch size.
    pub fn batches<B, L: Into<Loss>>(batches: &'a [B], loss: impl Fn(&M, &B) -> candle_core::Result<L> + 'a) -> Self {
        Self { is_batched: true, ..Self::new(batches.len(), move |model, index| loss(model, &batches[index[0]])) }
    }

    /// Identifies the content, with a hash for example, so that resuming on other data is refused. Without it only
    /// the number of examples is compared.
    pub fn fingerprint(self, fingerprint: impl Display) -> Self {
        Self { fingerprint: Some(fingerprint.to_string()), ..self }
    }

    pub(super) fn batch_size(&self, wanted: usize) -> usize {
        if self.is_batched { 1 } else { wanted }
    }

    /// Runs one batch and adds it to `totals`. Returns its mean loss and its weight, unless it counts for nothing.
    pub(super) fn run(
        &self,
        model: Access<'_, M>,
        indices: &[usize],
        occasion: Occasion,
        totals: &mut Totals,
    ) -> Result<Option<(Tensor, f64)>> {
        let Loss { mean, count, tokens, metrics, weight, classified, outputs } =
            ops::keep_cache_gradients(|| (self.loss)(model, indices, occasion))?;
        if mean.elem_count() != 1 {
            let dims = mean.dims();
            return Err(Error::invalid(format!("the loss has shape {dims:?}; return one number, as `mean_all` does")));
        }
        let count = count.unwrap_or(indices.len());
        totals.tokens += tokens.unwrap_or(count) as f64;
        if count == 0 {
            return Ok(None);
        }
        let value = mean.detach().to_device(&candle_core::Device::Cpu)?.to_dtype(DType::F64)?.reshape(())?;
        let weight = weight.unwrap_or(count as f64);
        totals.loss += value.to_scalar::<f64>()? * weight;
        totals.count += count as f64;
        totals.weight += weight;
        for (&truth, &predicted) in classified.iter().flat_map(|batch| batch.truths.iter().zip(&batch.predicted)) {
            totals.confusion.add([truth as usize, predicted as usize], 1);
        }
        if !outputs.is_empty() && outputs.len() != indices.len() {
            return Err(Error::invalid(format!("a loss has {} outputs for {} examples", outputs.len(), indices.len())));
        }
        totals.outputs.extend(indices.iter().copied().zip(outputs));
        for (name, (sum, terms)) in metrics {
            check_metric_name(&name)?;
            totals.add_metric(name, [sum, terms.unwrap_or(count) as f64]);
        }
        Ok(Some((mean, weight)))
    }
}

impl<'a, M: LoraModel + ?Sized> Examples<'a, M> {
    /// As [`new`](Self::new), for a model whose forward pass takes `&mut self`.
    ///
    /// Each batch starts with empty caches. Those are candle's `KvCache` and its like, each `Option` of tensors that the
    /// forward pass fills, and each `Option<(Tensor, Tensor)>` that it replaces. A field under `#[lora(skip)]` is left
    /// alone, so `loss` must clear that itself, as it must any other state.
    pub fn new_mut<L: Into<Loss>>(
        count: usize,
        loss: impl Fn(&mut M, &[usize]) -> candle_core::Result<L> + 'a,
    ) -> Self {
        Self::with_access(count, move |model, indices, _| match model {
            Access::Mutable(model) => with_empty_caches(model, |model| Ok(loss(model, indices)?.into())),
            Access::Shared(_) => {
                Err(Error::invalid("these examples need the model as `&mut`; call `evaluate_mut` or `metrics_mut`"))
            }
        })
    }

    /// As [`batches`](Self::batches), for such a model.
    pub fn batches_mut<B, L: Into<Loss>>(
        batches: &'a [B],
        loss: impl Fn(&mut M, &B) -> candle_core::Result<L> + 'a,
    ) -> Self {
        Self { is_batched: true, ..Self::new_mut(batches.len(), move |model, index| loss(model, &batches[index[0]])) }
    }

    /// Looks for a fault in the gradient of one batch, and leaves the model as it was.
    pub(super) fn check_gradient(&self, model: &mut M, indices: &[usize], key: u64) -> Result<Finding> {
        let Some(loss) = &self.checked_loss else {
            return spot_check(model, |model| {
                Ok((self.loss)(Access::Mutable(model), indices, Occasion::keyed(key))?.mean)
            });
        };
        // The check's activations are f32, so without checkpointing they could set the run's peak. But a fault may look
        // different under it, so only a clean result stands.
        match spot_check(model, |model| loss(model, indices, true)) {
            Ok(Finding::NoFault) => Ok(Finding::NoFault),
            _ => spot_check(model, |model| loss(model, indices, false)),
        }
    }
}

impl<M: ?Sized> Debug for Examples<'_, M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Examples").field("count", &self.count).finish_non_exhaustive()
    }
}

/// Sums over batches. All are floats, so that one reduction adds them up across ranks.
#[derive(Debug, Default)]
pub(super) struct Totals {
    pub(super) loss: f64,
    pub(super) count: f64,
    /// The count, unless what is counted has weights.
    weight: f64,
    pub(super) confusion: Confusion,
    pub(super) outputs: Vec<(usize, Vec<f32>)>,
    pub(super) tokens: f64,
    /// The ranks that left batches undone because they were told to stop.
    pub(super) stopped: f64,
    /// The ranks whose clock says that it is time to save.
    pub(super) save_due: f64,
    /// For each name, its sum and the number of things that it was summed over.
    metrics: BTreeMap<String, [f64; 2]>,
}

impl Totals {
    pub(super) fn mean_loss(&self) -> f64 {
        self.loss / self.divisor()
    }

    /// What turns the sums into means.
    pub(super) fn divisor(&self) -> f64 {
        if self.weight > 0.0 { self.weight } else { 1.0 }
    }

    pub(super) fn mean_metrics(&self) -> Metrics {
        let means = self.metrics.iter().map(|(name, [sum, count])| (name.clone(), sum / count));
        means.chain(self.confusion.macro_f1().map(|f1| (F1.to_owned(), f1))).collect()
    }

    /// Those of separate examples as one, perhaps without their outputs.
    pub(super) fn sum<'a>(parts: impl IntoIterator<Item = &'a Self>, has_outputs: bool) -> Self {
        let mut sum = Self::default();
        for part in parts {
            (sum.loss, sum.count, sum.weight) =
                (sum.loss + part.loss, sum.count + part.count, sum.weight + part.weight);
            part.metrics.iter().for_each(|(name, &terms)| sum.add_metric(name.clone(), terms));
            part.confusion.cells().for_each(|(cell, count)| sum.confusion.add(cell, count));
            sum.outputs.extend(part.outputs.iter().filter(|_| has_outputs).cloned());
        }
        sum.outputs.sort_by_key(|&(index, _)| index);
        sum
    }

    /// Drops what only a score of all examples needs.
    pub(super) fn of_step(self) -> Self {
        Self { confusion: Confusion::default(), outputs: Vec::new(), ..self }
    }

    /// Sums all but the metrics.
    fn summed_over(self, cluster: &Cluster) -> Self {
        let mut sums = [self.loss, self.count, self.weight, self.tokens, self.stopped, self.save_due];
        cluster.sum(&mut sums);
        let [loss, count, weight, tokens, stopped, save_due] = sums;
        Self { loss, count, weight, tokens, stopped, save_due, ..Self::default() }
    }

    pub(super) fn summed_with_metrics(mut self, cluster: &Cluster) -> Result<Self> {
        // As bits, since JSON has no number that is not finite.
        let own = Vec::from_iter(self.metrics.iter().map(|(name, part)| (name.clone(), part.map(f64::to_bits))));
        let of_each_rank = cluster.gather(&(own, Vec::from_iter(self.confusion.cells())))?;
        let mut outputs = std::mem::take(&mut self.outputs);
        let mut sums = self.summed_over(cluster);
        for (metrics, cells) in of_each_rank {
            metrics.into_iter().for_each(|(name, part)| sums.add_metric(name, part.map(f64::from_bits)));
            cells.into_iter().for_each(|(cell, count)| sums.confusion.add(cell, count));
        }
        if cluster.size() > 1 {
            let own = Vec::from_iter(
                outputs.iter().map(|(index, own)| (*index, bytemuck::cast_slice::<_, u32>(own).to_vec())),
            );
            let all = cluster.gather(&own)?.into_iter().flatten();
            outputs = all.map(|(index, bits)| (index, bits.into_iter().map(f32::from_bits).collect())).collect();
        }
        outputs.sort_by_key(|&(index, _)| index);
        Ok(Self { outputs, ..sums })
    }

    fn add_metric(&mut self, name: String, [sum, count]: [f64; 2]) {
        let total = self.metrics.entry(name).or_default();
        *total = [total[0] + sum, total[1] + count];
    }
}
