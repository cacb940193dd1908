//! Folding the active adapters into new weights.

use std::ops::Range;

use candle_core::{DType, Tensor};

use super::part::{Dora, Update};
use super::{Kind, Layer, Slot, Weights};
use crate::error::{Error, Result};
use crate::ops;

/// A layer's weight with its active adapters, ready to be summed some rows at a time.
struct Merging<'a> {
    layer: &'a Layer,
    weight: Tensor,
    updates: Vec<Scaled>,
}

/// The step from `W` to `kept · W + b a`.
struct Scaled {
    kept: Option<Tensor>,
    b: Tensor,
    a: Tensor,
}

impl Merging<'_> {
    /// In f32, and apart from the adapters' variables. Only a linear layer or an embedding gives a part of its rows.
    fn rows(&self, rows: Range<usize>) -> Result<Tensor> {
        let (kind, known) = (self.layer.kind, self.weight.dim(0)?);
        let (start, count) = (rows.start.min(known), rows.end.min(known) - rows.start.min(known));
        let mut weight = ops::dense(&self.weight.narrow(0, start, count)?, DType::F32)?;
        if !self.updates.is_empty() && count > 0 {
            let mut matrix = kind.as_matrix(&weight)?;
            // An embedding's rows are its inputs.
            let outputs =
                |all: &Tensor| if kind == Kind::Embedding { Ok(all.clone()) } else { all.narrow(0, start, count) };
            for Scaled { kept, b, a } in &self.updates {
                if let Some(kept) = kept {
                    matrix = matrix.broadcast_mul(&outputs(kept)?.unsqueeze(1)?)?;
                }
                let a = if kind == Kind::Embedding { a.narrow(1, start, count)?.contiguous()? } else { a.clone() };
                matrix = (matrix + outputs(b)?.matmul(&a)?)?;
            }
            weight = kind.as_weight(&matrix, weight.dims())?;
        } else if self.layer.replacement(Slot::Weight).is_some() {
            weight = ops::copy_of(&weight)?;
        }
        Ok(self.layer.tokens().map_or_else(|| Ok(weight.clone()), |tokens| tokens.written_into(&weight, rows))?)
    }
}

impl Layer {
    /// The weight and bias of the plain layer that computes what this one does with its active adapters, in f32.
    pub(crate) fn merged_f32(&self) -> Result<Weights> {
        let weight = match self.kind.is_experts() {
            true => Tensor::cat(&self.merged_slices()?.collect::<Result<Vec<_>>>()?, 0)?,
            false => self.merging()?.rows(0..self.dims()[0])?,
        };
        Ok(Weights { weight, bias: self.merged_bias()? })
    }

    /// That weight, some rows at a time, so that memory does not follow its size.
    pub(crate) fn merged_slices(&self) -> Result<Box<dyn Iterator<Item = Result<Tensor>> + '_>> {
        if self.kind.is_experts() {
            return Ok(Box::new((0..self.kind.experts()).map(|expert| Ok(self.merged_expert(expert)?))));
        }
        let (merging, dims) = (self.merging()?, self.dims());
        let slices = match self.kind {
            Kind::Linear | Kind::Embedding => ops::row_slices(&dims),
            _ => std::iter::once(0..dims[0]).collect(),
        };
        Ok(Box::new(slices.into_iter().map(move |rows| merging.rows(rows))))
    }

    /// Up to so many of a linear layer's first merged `rows`, and the change that the adapters make to them.
    pub(crate) fn merged_sample(&self, rows: usize) -> Result<(Tensor, Tensor)> {
        let merging = self.merging()?;
        let merged = merging.rows(0..rows.min(merging.weight.dim(0)?))?;
        self.change_to(&merged).map(|change| (merged, change))
    }

    pub(crate) fn merged_bias(&self) -> Result<Option<Tensor>> {
        let mut added = None::<Tensor>;
        for (update, share) in self.active_updates() {
            if let Some((bias, dora)) = added.as_mut().zip(update.dora.as_ref()) {
                *bias = (&*bias * kept_by(&self.frozen_factor(update, dora)?, share)?)?;
            }
            added = sum(added, update.bias.as_ref().map(|bias| &bias.frozen * (share * update.scale)).transpose()?)?;
        }
        // A copy, so that further training does not reach the result.
        sum(self.bias_before_merge().map(|bias| ops::copy_of(&bias.to_dtype(DType::F32)?)).transpose()?, added)
    }

    fn merging(&self) -> Result<Merging<'_>> {
        let mut updates = Vec::new();
        for (update, share) in self.active_updates() {
            self.check_ungrouped()?;
            let (mut kept, mut b) = (None, (update.b.frozen.flatten_from(1)? * (share * update.scale))?);
            if let Some(dora) = &update.dora {
                let factor = self.frozen_factor(update, dora)?;
                (kept, b) = (Some(kept_by(&factor, share)?), b.broadcast_mul(&factor.unsqueeze(1)?)?);
            }
            updates.push(Scaled { kept, b, a: update.a.frozen.flatten_from(1)? });
        }
        Ok(Merging { layer: self, weight: self.unmerged_weight()?, updates })
    }

    /// Each with its adapter's share.
    fn active_updates(&self) -> impl Iterator<Item = (&Update, f64)> {
        self.active.iter().filter_map(|(part, share)| Some((part.update.as_ref()?, *share)))
    }

    /// DoRA's magnitude over its norm, outside the graph.
    fn frozen_factor(&self, update: &Update, dora: &Dora) -> Result<Tensor> {
        Ok((dora.magnitude.frozen.flatten_all()? / update.row_norms(dora, self)?)?)
    }

    fn check_ungrouped(&self) -> Result<()> {
        if self.kind.groups() == 1 {
            return Ok(());
        }
        Err(Error::invalid(
            "an adapter on a grouped convolution reads channels that the layer's weight does not, so it cannot be \
             merged; run the model unmerged",
        ))
    }

    /// The low-rank updates as one change to the weight in effect.
    pub(crate) fn delta_weight(&self) -> Result<Tensor> {
        self.change_to(&self.merged_f32()?.weight)
    }

    /// What takes the first rows of the weight in effect to `merged`.
    fn change_to(&self, merged: &Tensor) -> Result<Tensor> {
        Ok((merged - ops::dense(&self.unmerged_weight()?.narrow(0, 0, merged.dim(0)?)?, DType::F32)?)?)
    }

    pub(crate) fn is_merged(&self) -> bool {
        self.merged.is_some()
    }

    /// Sums in f32 and rounds once to the base's type.
    pub(crate) fn merge(&mut self) -> Result<()> {
        if self.is_merged() || !self.is_changed() {
            return Ok(());
        }
        let replaced = self.replacement(Slot::Weight);
        if self.is_quantized() && replaced.is_none() {
            return Err(Error::invalid(
                "its weight is quantised, and rounding to that again would lose most of the adapter; load the base \
                 without quantisation to merge",
            ));
        }
        self.check_plain_forward()?;
        let dtype = replaced.unwrap_or(&self.base.weight).dtype();
        let bias_dtype = self.base.bias.as_ref().map_or(DType::F32, Tensor::dtype);
        let keeps_weight = replaced.is_none() && self.factors().is_empty() && self.tokens().is_none();
        let Weights { weight, bias } = self.merged_f32()?;
        self.merged = Some(Weights {
            weight: if keeps_weight { self.base.weight.clone() } else { weight.to_dtype(dtype)? },
            bias: bias.map(|bias| bias.to_dtype(bias_dtype)).transpose()?,
        });
        Ok(())
    }

    pub(crate) fn unmerge(&mut self) {
        self.merged = None;
    }
}

/// What DoRA's `factor` leaves of the layer before it, at its adapter's `share`.
fn kept_by(factor: &Tensor, share: f64) -> Result<Tensor> {
    Ok(factor.affine(share, 1.0 - share)?)
}

fn sum(left: Option<Tensor>, right: Option<Tensor>) -> Result<Option<Tensor>> {
    Ok(match (left, right) {
        (Some(left), Some(right)) => Some((left + right)?),
        (left, right) => left.or(right),
    })
}

#[cfg(test)]
#[test]
fn slices_make_up_a_weight_that_computes_what_the_layer_does() -> Result<()> {
    use super::{Adapter, Draws, Part, Role};
    use crate::config::LoraConfig;

    let device = &candle_core::Device::Cpu;
    let random = |seed, dims: &[usize]| Draws::new(seed).uniform(1.0, dims, device);
    let low_rank = (LoraConfig::new(2, 3.0, None).dora(true), Role { low_rank: Some((2, 3.0)), ..Role::default() });
    let tokens = (
        LoraConfig::new(2, 3.0, None).trainable_tokens([4, 11, 12, 13, 14, 15]),
        Role { tokens: Some(0), ..Role::default() },
    );
    for (kind, x) in [(Kind::Linear, random(1, &[3, 4])?), (Kind::Embedding, Tensor::new(&[0u32, 4, 10], device)?)] {
        for (config, role) in [low_rank.clone(), tokens.clone()] {
            let mut layer = Layer::new(kind, &random(2, &[11, 4])?, None);
            layer.add(Part::new(&layer, "layer", &Adapter::new("a", config).into(), role, |_| None)?);
            layer.activate(&[("a", 1.0)])?;
            layer.vars().zip(3..).try_for_each(|(var, seed)| var.set(&random(seed, var.dims())?))?;

            let slices = layer.merged_slices()?.collect::<Result<Vec<_>>>()?;
            let weight = Tensor::cat(&slices, 0)?;
            assert!(slices.len() > 3 && weight.dims() == layer.dims());
            let gap = (kind.apply(&x, &weight, None)? - layer.forward(&x)?)?;
            assert!(gap.abs()?.max_all()?.to_scalar::<f32>()? < 1e-5, "{kind}");
        }
    }
    Ok(())
}
