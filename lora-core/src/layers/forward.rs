//! What an adapted layer computes.

use candle_core::{DType, Result, Tensor};

use super::custom::Custom;
use super::part::{Dora, Update};
use super::random::mix;
use super::{Kind, Layer, Part, RowAdapters, Slot};
use crate::ops::{self, Dropout, LowRank, Precision, Scoring};

/// An update with its weight and its dropout.
pub(super) type Weighted<'a> = (&'a Update, f64, Option<Dropout>);

impl Update {
    pub(super) fn low_rank(&self, weight: f64) -> LowRank<'_> {
        LowRank::new(self.a.tensor(), self.b.tensor(), weight * self.scale)
    }
}

impl Layer {
    pub(crate) fn forward(&self, x: &Tensor) -> Result<Tensor> {
        ops::capped(self.forward_with(x, self.masks.next())?, self.cap())
    }

    /// `masks` picks the dropout masks; without it nothing is dropped.
    fn forward_with(&self, x: &Tensor, masks: Option<u64>) -> Result<Tensor> {
        if let Some(adapters) = &self.rows {
            return self.forward_by_row(adapters, x, masks);
        }
        match self.tokens().filter(|_| self.merged.is_none()) {
            Some(tokens) => tokens.forward(self.kind, x, self.bias_like(x)?, |x| self.with_updates(x, masks)),
            None => self.with_updates(x, masks),
        }
    }

    fn with_updates(&self, x: &Tensor, masks: Option<u64>) -> Result<Tensor> {
        let mut updates = self.updates(masks);
        let mut first = updates.next();
        let fused = first.map(|update| self.with_one_update(x, update)).transpose()?.flatten();
        first.take_if(|_| fused.is_some());
        let y = fused.map_or_else(|| self.without_updates(x), Ok)?;
        self.add_updates(x, y, first.into_iter().chain(updates))
    }

    /// The base and one update as a fused op, if there is one for them.
    fn with_one_update(&self, x: &Tensor, (update, weight, dropout): Weighted<'_>) -> Result<Option<Tensor>> {
        if self.kind != Kind::Linear || self.own_forward().is_some() || update.bias.is_some() {
            return Ok(None);
        }
        let (low_rank, bias) = (update.low_rank(weight).dropout(dropout), self.bias_like(x)?);
        let (precision, bias) = (self.precision_now(), bias.as_ref());
        match &update.dora {
            None => ops::lora_linear_in(precision, x, self.weight(), bias, &low_rank).map(Some),
            Some(dora) if weight == 1.0 => {
                ops::dora_linear(precision, x, (self.weight(), bias), &low_rank, &self.dora_factor(update, dora)?)
            }
            Some(_) => Ok(None),
        }
    }

    /// A weight that an adapter brings is part of that adapter, and so is exact.
    pub(super) fn precision_now(&self) -> Precision {
        if self.replacement(Slot::Weight).is_some() { Precision::Exact } else { self.precision.unless_held_exact() }
    }

    /// The user's own forward, unless it only applies its weights, which the integer kernel then does.
    fn own_forward(&self) -> Option<&Custom> {
        self.custom.as_ref().filter(|custom| self.precision_now() == Precision::Exact || !custom.is_plain_dense())
    }

    /// One pass over the base weight, unless an adapter has its own in its place.
    fn forward_by_row(&self, adapters: &RowAdapters, x: &Tensor, masks: Option<u64>) -> Result<Tensor> {
        let runs = self.runs(adapters, x)?;
        let slots = || runs.iter().filter_map(|(_, part)| *part).flat_map(|part| part.params()).map(|(slot, _)| slot);
        if slots().any(|slot| matches!(slot, Slot::Weight | Slot::Bias | Slot::Tokens)) {
            return self.run_by_run(x, |layer, x| layer.forward_with(x, masks));
        }
        let is_plain = self.kind == Kind::Linear && self.custom.is_none() && masks.is_none() && x.rank() > 1;
        if is_plain && slots().all(|slot| matches!(slot, Slot::A | Slot::B)) {
            let updates = runs.iter().map(|(rows, part)| {
                let update = part.and_then(|part| part.update.as_ref());
                (rows.len(), update.map(|update| update.low_rank(1.0)))
            });
            let (precision, bias, updates) = (self.precision_now(), self.bias_like(x)?, Vec::from_iter(updates));
            if let Some(y) = ops::linear_with_row_updates(precision, x, self.weight(), bias.as_ref(), &updates)? {
                return Ok(y);
            }
        }
        let y = self.without_updates(x)?;
        let each = runs.iter().map(|(rows, part)| {
            let (layer, [x, y]) = (self.with_only(*part), [x, &y].map(|all| all.narrow(0, rows.start, rows.len())));
            layer.add_updates(&x?, y?, layer.updates(masks))
        });
        Tensor::cat(&each.collect::<Result<Vec<_>>>()?, 0)
    }

    /// The active updates that are not merged.
    pub(super) fn updates(&self, masks: Option<u64>) -> impl Iterator<Item = Weighted<'_>> {
        let live = if self.merged.is_some() { &[] } else { &self.active[..] };
        live.iter().filter_map(move |(part, weight)| Some((part.update.as_ref()?, *weight, self.dropout(part, masks))))
    }

    fn add_updates<'a>(
        &self,
        x: &Tensor,
        mut y: Tensor,
        updates: impl Iterator<Item = Weighted<'a>>,
    ) -> Result<Tensor> {
        for (update, weight, dropout) in updates {
            let dropped = dropout.map(|dropout| ops::dropout(x, dropout)).transpose()?;
            let input = dropped.as_ref().unwrap_or(x);
            let input = if self.kind == Kind::Embedding { input.clone() } else { input.to_dtype(DType::F32)? };
            let hidden = self.kind.down(&input, update.a.tensor())?;
            let bias = update.bias.as_ref().map(|bias| bias.tensor());
            let mut change = (self.kind.up(&hidden, update.b.tensor(), bias)? * (weight * update.scale))?;
            if let Some(dora) = &update.dora {
                // With dropout, the base's share of the change sees the same inputs as the update.
                let so_far = dropped.map_or_else(|| Ok(y.clone()), |dropped| self.without_updates(&dropped))?;
                change = self.rescale(update, dora, weight, &so_far, &change)?;
            }
            y = (&y + change.to_dtype(y.dtype())?)?;
        }
        Ok(y)
    }

    fn dropout(&self, part: &Part, masks: Option<u64>) -> Option<Dropout> {
        let probability = part.adapter.config.dropout.filter(|&p| p > 0.0 && self.kind != Kind::Embedding)?;
        Some(Dropout::new(probability.into(), mix(part.update.as_ref()?.salt, masks?)))
    }

    /// A trained bias is f32 whatever the arithmetic's type.
    pub(super) fn bias_like(&self, x: &Tensor) -> Result<Option<Tensor>> {
        self.bias().map(|bias| bias.to_dtype(x.dtype())).transpose()
    }

    /// The weight that low-rank updates are added to.
    pub(crate) fn unmerged_weight(&self) -> Result<Tensor> {
        self.replacement(Slot::Weight).map_or_else(|| self.base_weight(), |weight| Ok(weight.detach()))
    }

    fn without_updates(&self, x: &Tensor) -> Result<Tensor> {
        let own_weight = self.merged.is_none() && self.replacement(Slot::Weight).is_none() && self.tokens().is_none();
        let y = match self.own_forward().filter(|_| own_weight) {
            Some(custom) => self.with_trained_bias(custom.forward(x)?)?,
            None => self.kind.apply_in(self.precision_now(), x, self.weight(), self.bias_like(x)?.as_ref())?,
        };
        if self.kind == Kind::Embedding { y.to_dtype(self.output_dtype) } else { Ok(y) }
    }

    /// Swaps the bias that a custom layer has added for an adapter's.
    fn with_trained_bias(&self, y: Tensor) -> Result<Tensor> {
        let (Some(trained), Some(base)) = (self.replacement(Slot::Bias), &self.base.bias) else { return Ok(y) };
        let shift = (trained - base.to_dtype(trained.dtype())?)?;
        y.broadcast_add(&self.kind.per_output(&shift)?.to_dtype(y.dtype())?)
    }

    /// DoRA's `f`, magnitude over norm, shaped to multiply the output.
    fn dora_factor(&self, update: &Update, dora: &Dora) -> Result<Tensor> {
        self.kind.per_output(&(dora.magnitude.tensor().flatten_all()? / update.row_norms(dora, self)?)?)
    }

    /// DoRA's change in general, `weight · (f − 1) · (y − b) + f · change`.
    fn rescale(&self, update: &Update, dora: &Dora, weight: f64, y: &Tensor, change: &Tensor) -> Result<Tensor> {
        let factor = self.dora_factor(update, dora)?;
        let mut unbiased = y.to_dtype(DType::F32)?;
        if let Some(bias) = self.bias_like(&unbiased)? {
            unbiased = unbiased.broadcast_sub(&self.kind.per_output(&bias)?)?;
        }
        unbiased.broadcast_mul(&factor.affine(weight, -weight)?)? + change.broadcast_mul(&factor)?
    }

    /// Scores this layer's outputs as logits, without holding them all.
    pub(super) fn score(&self, scoring: Scoring, hidden: &Tensor, targets: &Tensor) -> Result<Tensor> {
        if self.rows.is_some() {
            return scoring.of_logits(&self.forward(hidden)?, targets);
        }
        let chunk = ops::chunk_rows(self.dims().first().copied().unwrap_or(1));
        self.score_fused(scoring, hidden, targets)?
            .map_or_else(|| self.score_in_chunks(scoring, hidden, targets, chunk), Ok)
    }

    fn score_fused(&self, scoring: Scoring, hidden: &Tensor, targets: &Tensor) -> Result<Option<Tensor>> {
        let (bias, how) = (self.bias_like(hidden)?, (scoring, self.precision_now()));
        let fused = |update: Option<&LowRank<'_>>| {
            ops::score_head(how, hidden, (self.weight(), bias.as_ref()), (update, self.cap()), targets)
        };
        if self.merged.is_some() || (self.active.is_empty() && self.own_forward().is_none()) {
            return fused(None);
        }
        if let (Some(tokens), 1) = (self.tokens(), self.active.len()) {
            return tokens.as_update(self.weight(), |update| fused(Some(update)));
        }
        let is_low_rank = self.active.len() == 1 && self.own_forward().is_none() && self.is_only_low_rank();
        match is_low_rank.then(|| self.updates(self.masks.next()).next()).flatten() {
            Some((update, weight, dropout)) => fused(Some(&update.low_rank(weight).dropout(dropout))),
            None => Ok(None),
        }
    }

    fn score_in_chunks(&self, scoring: Scoring, hidden: &Tensor, targets: &Tensor, chunk: usize) -> Result<Tensor> {
        let params: Vec<Tensor> = self.vars().map(|var| var.as_tensor().clone()).collect();
        scoring.in_chunks((hidden, targets), chunk, &params, || {
            let (layer, masks) = (self.clone(), self.masks.next());
            move |hidden: &Tensor| ops::capped(layer.forward_with(hidden, masks)?, layer.cap())
        })
    }

    /// The mean divergence between this head's distribution for `hidden`, and that of a `teacher` for its own. Only the
    /// classes that both have count.
    pub(super) fn divergence(
        &self,
        hidden: &Tensor,
        (teacher, of_teacher): (&Self, &Tensor),
        direction: ops::Divergence,
    ) -> Result<Tensor> {
        let classes = self.dims()[0].min(teacher.dims()[0]);
        let params: Vec<Tensor> = self.vars().map(|var| var.as_tensor().clone()).collect();
        ops::mean_in_chunks(hidden, (ops::chunk_rows(classes), &params), |rows| {
            let (layers, masks, of_teacher) = ([self, teacher].map(Self::clone), self.masks.next(), of_teacher.clone());
            move |hidden: &Tensor| {
                let logits = |layer: &Self, hidden: &Tensor, masks| {
                    ops::capped(layer.forward_with(hidden, masks)?, layer.cap())?.narrow(1, 0, classes)?.contiguous()
                };
                let wanted = ops::no_grad(|| logits(&layers[1], &of_teacher.narrow(0, rows.start, rows.len())?, None))?;
                ops::kl_divergence(&logits(&layers[0], hidden, masks)?, &wanted, direction)
            }
        })
    }

    /// The variables that a forward pass uses.
    pub(crate) fn vars(&self) -> impl Iterator<Item = &candle_core::Var> {
        let by_row = self.parts().filter(|_| self.rows.is_some());
        let live = self.active_parts().filter(|_| self.merged.is_none()).chain(by_row);
        live.flat_map(Part::params).filter_map(|(_, param)| param.var.as_ref())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use candle_core::{Device, Var};

    use super::*;
    use crate::config::LoraConfig;
    use crate::layers::{Adapter, Draws, Role};

    fn random(dims: &[usize]) -> Result<Tensor> {
        Draws::new(dims[0] as u64).uniform(1.0, dims, &Device::Cpu)
    }

    /// A biased layer of four inputs, in training.
    fn trained(outputs: usize, config: LoraConfig, role: Role) -> Result<Layer> {
        let mut layer = Layer::new(Kind::Linear, &random(&[outputs, 4])?, Some(&random(&[outputs])?));
        let (b, magnitude) = (random(&[outputs, 2])?, random(&[outputs])?);
        let saved =
            |slot| [(Slot::B, &b), (Slot::Magnitude, &magnitude)].iter().find(|it| it.0 == slot).map(|it| it.1.clone());
        layer.add(Part::new(&layer, "layer", &Arc::new(Adapter::new("a", config)), role, saved)?);
        layer.activate(&[("a", 1.0)])?;
        layer.masks.set_training(true);
        Ok(layer)
    }

    fn low_rank() -> Role {
        Role { low_rank: Some((2, 3.0)), ..Role::default() }
    }

    /// Compares two losses, and their gradients for `x` and the layer's variables.
    fn assert_twins([actual, expected]: [Tensor; 2], layer: &Layer, x: &Var, tolerance: f32) -> Result<()> {
        let gap = |left: &Tensor, right: &Tensor| (left - right)?.abs()?.max_all()?.to_scalar::<f32>();
        assert!(gap(&actual, &expected)? < tolerance);
        let (actual, expected) = (actual.backward()?, expected.backward()?);
        for var in layer.vars().chain([x]) {
            assert!(gap(actual.get(var).unwrap(), expected.get(var).unwrap())? < tolerance);
        }
        Ok(())
    }

    #[test]
    fn fused_dora_has_the_gradients_of_the_plain_graph() -> Result<()> {
        for (rows, dropout) in [(1, None), (70, None), (1, Some(0.3)), (70, Some(0.3))] {
            let layer = trained(9, LoraConfig::new(2, 3.0, dropout).dora(true), low_rank())?;
            let (x, masks) = (Var::from_tensor(&random(&[rows, 4])?)?, Some(5));
            let fused = layer.with_one_update(&x, layer.updates(masks).next().unwrap())?.unwrap();
            let plain = layer.add_updates(&x, layer.without_updates(&x)?, layer.updates(masks))?;
            assert_twins([fused.sin()?.mean_all()?, plain.sin()?.mean_all()?], &layer, &x, 1e-6)?;
        }
        Ok(())
    }

    #[test]
    fn a_fused_adapted_head_has_the_gradients_of_the_plain_graph() -> Result<()> {
        for (rows, classes, dropout) in [(7, 9, Some(0.3)), (520, 40, None), (5, 3700, Some(0.3)), (30, 2100, None)] {
            let mut head = trained(classes, LoraConfig::new(2, 3.0, dropout), low_rank())?;
            head.cap = if classes == 2100 { 1.5 } else { head.cap };
            let (hidden, copy) = (Var::from_tensor(&random(&[rows, 4])?)?, head.clone());
            let targets = Tensor::from_iter((0..rows).map(|row| (row * 701 % classes) as u32), &Device::Cpu)?;
            let plain = ops::cross_entropy(&copy.forward(&hidden)?, &targets)?;
            assert_twins([head.score(Scoring::MeanLoss, &hidden, &targets)?, plain], &head, &hidden, 2e-6)?;
        }
        Ok(())
    }

    #[test]
    fn a_fused_head_with_trained_tokens_has_the_gradients_of_the_plain_graph() -> Result<()> {
        let config = LoraConfig::new(2, 3.0, None).trainable_tokens([7, 2]);
        let head = trained(9, config, Role { tokens: Some(0), ..Role::default() })?;
        head.vars().try_for_each(|rows| rows.set(&random(&[2, 4])?))?;
        let (hidden, targets) = (Var::from_tensor(&random(&[7, 4])?)?, Tensor::arange(2u32, 9, &Device::Cpu)?);
        let plain = ops::cross_entropy(&head.forward(&hidden)?, &targets)?;
        assert_twins([head.score(Scoring::MeanLoss, &hidden, &targets)?, plain], &head, &hidden, 2e-6)
    }

    #[test]
    fn a_loss_in_chunks_has_the_gradients_of_the_plain_graph_with_dropout() -> Result<()> {
        let (hidden, targets) = (Var::from_tensor(&random(&[7, 4])?)?, Tensor::arange(2u32, 9, &Device::Cpu)?);
        for role in [low_rank(), Role { trains_weight: true, trains_bias: true, ..Role::default() }] {
            let head = trained(9, LoraConfig::new(2, 3.0, Some(0.3)), role)?;
            let copy = head.clone();
            let logits = [(0, 3), (3, 3), (6, 1)].map(|(start, rows)| copy.forward(&hidden.narrow(0, start, rows)?));
            let logits = Tensor::cat(&logits.into_iter().collect::<Result<Vec<_>>>()?, 0)?;
            let plain = ops::cross_entropy(&logits, &targets)?;
            assert_twins(
                [head.score_in_chunks(Scoring::MeanLoss, &hidden, &targets, 3)?, plain],
                &head,
                &hidden,
                1e-6,
            )?;
            let logits = [(0, 3), (3, 3), (6, 1)].map(|(start, rows)| copy.forward(&hidden.narrow(0, start, rows)?));
            let plain =
                candle_nn::ops::log_softmax(&Tensor::cat(&logits.into_iter().collect::<Result<Vec<_>>>()?, 0)?, 1)?;
            let both = [
                head.score_in_chunks(Scoring::LogProbs, &hidden, &targets, 3)?,
                plain.gather(&targets.unsqueeze(1)?, 1)?,
            ];
            assert_twins([both[0].sin()?.mean_all()?, both[1].sin()?.mean_all()?], &head, &hidden, 2e-6)?;
        }
        Ok(())
    }
}
