//! Moves variables a little, and puts them back.

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};

use super::Loss;
use crate::error::Result;
use crate::layers::Draws;
use crate::model::NamedLayer;
use crate::ops;

/// Puts the variables back however the check ends, a panic in the user's loss included.
pub(super) struct Restore<'a> {
    layers: &'a [NamedLayer],
    values: Vec<(&'a Var, Tensor)>,
}

impl<'a> Restore<'a> {
    pub(super) fn new(layers: &'a [NamedLayer]) -> Result<Self> {
        let vars = layers.iter().flat_map(|named| named.layer.vars());
        Ok(Self { layers, values: vars.map(|var| Ok((var, crate::ops::copy_of(var)?))).collect::<Result<_>>()? })
    }
}

impl Drop for Restore<'_> {
    fn drop(&mut self) {
        // Neither can fail: each value has its variable's shape, and unpinning computes nothing.
        for (var, value) in &self.values {
            let _ = var.set(value);
        }
        for named in self.layers {
            let _ = named.layer.active_parts().try_for_each(|part| part.pin_norms(&named.layer, false));
        }
    }
}

pub(super) fn number(tensor: &Tensor) -> Result<f64> {
    Ok(tensor.to_device(&candle_core::Device::Cpu)?.to_dtype(DType::F64)?.to_scalar()?)
}

pub(super) fn norm(tensor: &Tensor) -> Result<f64> {
    let values = tensor.flatten_all()?.to_vec1::<f32>()?;
    Ok(values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt())
}

/// A variable at the point where it is checked.
pub(super) struct Probe<'a> {
    pub(super) var: &'a Var,
    pub(super) origin: Tensor,
    pub(super) gradient: Option<Tensor>,
    /// The typical size of an entry.
    pub(super) size: f64,
}

impl<'a> Probe<'a> {
    pub(super) fn new(var: &'a Var, gradients: &GradStore) -> Result<Self> {
        let origin = crate::ops::copy_of(var)?;
        let size = typical_size(&origin)?;
        let gradient = gradients.get(var).map(|gradient| gradient.detach().to_dtype(DType::F32)).transpose()?;
        Ok(Self { var, origin, gradient, size })
    }

    pub(super) fn signs(&self, seed: u64) -> Result<Tensor> {
        Ok(Draws::new(seed).uniform(1.0, self.origin.dims(), self.origin.device())?.sign()?)
    }
}

pub(super) fn typical_size(tensor: &Tensor) -> Result<f64> {
    Ok((norm(tensor)? / (tensor.elem_count() as f64).sqrt()).max(0.02))
}

/// The losses at a `multiple` of the steps ahead and behind. The variables end where they were.
pub(super) fn either_side(loss: Loss<'_>, probes: &[Probe<'_>], steps: &[Tensor], multiple: f64) -> Result<[f64; 2]> {
    let mut at = |multiple: f64| {
        for (probe, step) in probes.iter().zip(steps) {
            probe.var.set(&(&probe.origin + (step * multiple)?)?)?;
        }
        number(&ops::no_grad(&mut *loss)?)
    };
    let losses = [at(multiple)?, at(-multiple)?];
    probes.iter().try_for_each(|probe| probe.var.set(&probe.origin))?;
    Ok(losses)
}
