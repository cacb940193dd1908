//! The rate, the batch size and the length that a run takes unless it is told. `tests/bench/rates.py` measures them.

use std::collections::BTreeMap;

use super::trainer::{Trainer, USUAL_MOST_EPOCHS};
use crate::config::USUAL_ALPHA;
use crate::layers::Kind;
use crate::model::{DEFAULT_ADAPTER, LoraOps, layers};
use crate::network::Model;
use crate::tasks::{Dataset, Objective, Records};

/// A declared rate holds for narrower models. It is halved at this width, and again each time that the width triples.
const WIDE: usize = 1024;
/// Fewer are repeated three times or more, and would be learnt by heart at the full rate.
const FEW_EXAMPLES: usize = 400;

impl Trainer {
    /// Sets the rate and the batch size that `objective` declares.
    pub fn defaults_for(self, objective: Objective) -> Self {
        self.lr(objective.entry().lr).batch_size(objective.entry().batch_size)
    }

    /// Sets the rate, the batch size and the length that `lora train` takes for `dataset` and for `model` with its adapter.
    pub fn tuned_for(mut self, model: &Model, dataset: &Dataset) -> Self {
        // With rsLoRA, the plain alpha that scales alike.
        let alpha = model.adapter_config(DEFAULT_ADAPTER).map(|it| it.scale(it.rank, it.alpha) * it.rank as f64);
        // Sampled answers are new in each epoch.
        let is_small = dataset.len() < FEW_EXAMPLES && dataset.objective().records() != Records::Sampled;
        // Supervised answers about images were overfitted at the rate that suits text.
        let sees = dataset.usage().has_images && dataset.objective() == Objective::Sft && model.vision().is_some();
        let lr = dataset.declared_lr() / if is_small { 2.0 } else { 1.0 } / if sees { 4.0 } else { 1.0 };
        self.most_epochs = dataset.most_epochs().unwrap_or(USUAL_MOST_EPOCHS);
        self.defaults_for(dataset.objective()).lr(lowered(lr, width(model), alpha.unwrap_or(USUAL_ALPHA)))
    }
}

/// Both factors take AdamW's steps, so four times the alpha calls for half the rate.
fn lowered(lr: f64, width: usize, alpha: f64) -> f64 {
    let for_width = (width / WIDE).checked_ilog(3).map_or(0, |triplings| 1 + triplings);
    let for_alpha = ((alpha.abs() / USUAL_ALPHA).log2() / 2.0).round().max(0.0);
    lr / 2f64.powf(f64::from(for_width) + for_alpha)
}

/// The commonest input size of its linear layers, which is the hidden size whatever the config calls it.
fn width(model: &Model) -> usize {
    let mut counts = BTreeMap::<usize, usize>::new();
    for named in layers(model).unwrap_or_default().iter().filter(|it| it.layer.kind() == Kind::Linear && !it.in_tower) {
        *counts.entry(named.layer.base_dims().last().copied().unwrap_or(0)).or_default() += 1;
    }
    counts.into_iter().max_by_key(|&(_, count)| count).map_or(0, |(width, _)| width)
}

#[cfg(test)]
#[test]
fn wide_models_and_large_alphas_lower_the_rate() {
    let by_width = [0, 960, 1024, 2048, 4096, 12288].map(|width| lowered(2e-3, width, 32.0));
    assert_eq!(by_width, [2e-3, 2e-3, 1e-3, 1e-3, 5e-4, 2.5e-4]);
    assert_eq!([0.0, 8.0, 48.0, 128.0, 512.0].map(|alpha| lowered(2e-3, 576, alpha)), [2e-3, 2e-3, 2e-3, 1e-3, 5e-4]);
}
