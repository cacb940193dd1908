//! The trainable tensors, with AdamW's state for each.

use candle_core::{DType, Tensor, Var};

use crate::error::{Error, Result};
use crate::model::{LoraModel, LoraOps};
use crate::ops::Buffer;

#[derive(Debug)]
pub(super) struct Parameter {
    pub(super) name: String,
    pub(super) var: Var,
    pub(super) moments: [Buffer; 2],
    /// Counted for each tensor, as torch does, since a step that gives one no gradient leaves it alone.
    pub(super) updates: usize,
    /// The values at the best evaluation. Empty unless the run keeps the best.
    pub(super) best: Vec<f32>,
}

impl Parameter {
    pub(super) fn all<M: LoraModel + ?Sized>(model: &M) -> Result<Vec<Self>> {
        let vars = model.named_trainable_vars();
        if vars.is_empty() {
            return Err(Error::invalid("the model has nothing to train; call `inject` or `load_adapter` first"));
        }
        let parameter = |(name, var): (String, Var)| {
            if var.dtype() != DType::F32 {
                return Err(Error::invalid(format!("{name} is {:?}; trainable tensors must be f32", var.dtype())));
            }
            let zeros = || Buffer::beside(&var, vec![0.0; var.elem_count()]);
            Ok(Self { moments: [zeros()?, zeros()?], updates: 0, best: Vec::new(), name, var })
        };
        vars.into_iter().map(parameter).collect()
    }

    pub(super) fn values(&self) -> Result<Vec<f32>> {
        Ok(self.var.as_detached_tensor().flatten_all()?.to_vec1()?)
    }

    pub(super) fn set_moments(&mut self, [first, second]: [Vec<f32>; 2]) -> Result<()> {
        self.moments = [Buffer::beside(&self.var, first)?, Buffer::beside(&self.var, second)?];
        Ok(())
    }

    pub(super) fn set_values(&self, values: Vec<f32>) -> Result<()> {
        Ok(self.var.set(&Tensor::from_vec(values, self.var.shape(), self.var.device())?)?)
    }

    /// Exchanges the present values with the best ones, if there are any.
    pub(super) fn swap_best(&mut self) -> Result<()> {
        if self.best.is_empty() {
            return Ok(());
        }
        let present = self.values()?;
        let best = std::mem::replace(&mut self.best, present);
        self.set_values(best)
    }
}

pub(super) fn all_finite(parameters: &[Parameter]) -> Result<bool> {
    for parameter in parameters {
        if !Buffer::sum_of_squares([&Buffer::copy_of(&parameter.var)?])?.is_finite() {
            return Ok(false);
        }
    }
    Ok(true)
}
