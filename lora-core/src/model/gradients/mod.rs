//! Backpropagation against finite differences: layer by layer on request, and in a few directions before training.

mod by_layer;
mod probe;
mod spot;

use std::fmt;
use std::ops::Deref;

use candle_core::Tensor;

use self::probe::Restore;
pub(crate) use self::spot::Finding;
use super::recompute::MaskPositions;
use super::{LoraModel, NamedLayer, layers, with_empty_caches};
use crate::error::{Error, Result};
use crate::layers::without_input_rounding;
use crate::ops;

/// Gives the loss at the variables' present values, with the same dropout masks each time.
type Loss<'a> = &'a mut dyn FnMut() -> Result<Tensor>;

const KNOWN_FAULTS: &str = "\
candle drops or miscomputes the gradients below.
#[replace_layer_fields] on the struct, and on the impl or function that holds the call, fixes these:
  RmsNorm, LayerNorm                   become lora_core::RmsNorm, LayerNorm
  rms_norm, layer_norm                 become lora_core::ops::rms_norm, layer_norm
  softmax_last_dim, sdpa               become lora_core::ops::softmax_last_dim, sdpa
  rope, rope_i, rope_thd               become lora_core::ops::rope, rope_i, rope_thd
  conv1d, conv2d                       become lora_core::ops::conv1d, conv2d
  pooling, upsampling, scatter         become versions with a right gradient
  transposed convolutions, flash_attn  become versions with a right gradient
  a key-value cache's append           becomes a version with a right gradient
These need an edit:
  arithmetic on a layer's weight()     call the layer's forward, or leave it out of the targets
  those, if renamed, boxed or skipped  use its replacement directly
  flash attention on a GPU             use lora_core::ops::sdpa or Attention
  to_vec, as in routing to experts     keep the weights as a tensor, and gather them
  QMatMul                              mark the field #[lora(layer)]
  slice_set, a cache's k() and v()     use Tensor::cat, or what append returns";

/// What [`check_gradients`] found when no layer disagreed. Print it for a line of text.
#[derive(Debug, Clone)]
pub struct GradientReport {
    checked: Vec<String>,
    unchecked: Vec<String>,
    largest_error: f64,
}

impl GradientReport {
    /// The layers whose gradients agree with finite differences.
    pub fn checked(&self) -> &[String] {
        &self.checked
    }

    /// The layers that move this loss too little or too unevenly to tell, such as an expert that no input reached.
    pub fn unchecked(&self) -> &[String] {
        &self.unchecked
    }

    /// The largest difference that was accepted, as a share of its gradient's size. It is at most 0.02.
    pub fn largest_error(&self) -> f64 {
        self.largest_error
    }
}

impl fmt::Display for GradientReport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (count, error) = (crate::terminal::counted(self.checked.len(), "layer"), 100.0 * self.largest_error);
        write!(formatter, "the gradients of {count} agree with finite differences, within {error:.2}%")?;
        if !self.unchecked.is_empty() {
            write!(
                formatter,
                "; too little or too uneven an effect on the loss to check: {}",
                self.unchecked.join(", ")
            )?;
        }
        Ok(())
    }
}

/// Compares the gradients of `loss`, a scalar, with finite differences for every layer that the active adapters train.
///
/// candle drops or miscomputes several gradients without an error, and a falling loss does not show it. The error names
/// the layers that disagree, and those that the loss never uses, and lists the known causes with their fixes.
///
/// A fresh adapter's `B` is zero, which would hide any fault in `A`'s gradient, so the check runs at small random values.
/// Every variable is restored exactly; until then, clones that share them see the changes. It takes about six forward
/// passes a layer, so keep the input small, and use f32. It runs at the exact precision, whatever the model's.
pub fn check_gradients<M: LoraModel + ?Sized>(
    model: &M,
    mut loss: impl FnMut(&M) -> candle_core::Result<Tensor>,
) -> Result<GradientReport> {
    let unused = model.conventions().unused;
    perturbing(model, |model| Ok(loss(model)?), |layers, loss| by_layer::compare(layers, &unused, loss))
}

/// [`check_gradients`] for a model whose forward pass takes `&mut self`. Its caches are emptied as by
/// [`Examples::new_mut`](crate::train::Examples::new_mut).
pub fn check_gradients_mut<M: LoraModel + ?Sized>(
    model: &mut M,
    mut loss: impl FnMut(&mut M) -> candle_core::Result<Tensor>,
) -> Result<GradientReport> {
    let unused = model.conventions().unused;
    perturbing(
        model,
        |model| with_empty_caches(&mut **model, |model| Ok(loss(model)?)),
        |layers, loss| by_layer::compare(layers, &unused, loss),
    )
}

/// Compares the gradient of all trained layers at once, along a few random directions.
pub(crate) fn spot_check<M: LoraModel + ?Sized>(
    model: &mut M,
    mut loss: impl FnMut(&mut M) -> Result<Tensor>,
) -> Result<Finding> {
    perturbing(model, |model| loss(model), spot::compare)
}

/// Lets `compare` move the trained layers' variables, and puts all back.
fn perturbing<M: LoraModel + ?Sized, H: Deref<Target = M>, T>(
    mut model: H,
    mut loss: impl FnMut(&mut H) -> Result<Tensor>,
    compare: impl FnOnce(&[NamedLayer], Loss<'_>) -> Result<T>,
) -> Result<T> {
    let mut trained = layers(&*model)?;
    trained.retain(|named| named.layer.vars().next().is_some());
    if trained.is_empty() {
        return Err(Error::invalid("the model has nothing to train; inject or load an adapter, or unmerge it"));
    }
    let masks = MaskPositions::of(&*model)?;
    let _restore = Restore::new(&trained)?;
    let mut scalar_loss = || {
        masks.restore(&*model)?;
        let value = without_input_rounding(|| ops::keep_cache_gradients(|| loss(&mut model)))?;
        match value.elem_count() {
            1 => Ok(value.reshape(())?),
            _ => Err(Error::invalid(format!("the loss has shape {:?}; reduce it to one number", value.dims()))),
        }
    };
    let outcome = ops::with_deep_stack(|| ops::exactly(|| compare(&trained, &mut scalar_loss)));
    masks.restore(&*model)?;
    outcome
}
