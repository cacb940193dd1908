//! Feeds a checkpoint's tensors to candle's layer constructors, each in the form that is cheapest to keep.

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use super::{Checkpoint, LoadOptions};
use crate::error::Result;
use crate::ops;

/// Output heads, which lose too much by quantisation.
const HEADS: [&str; 3] = ["lm_head", "classifier", "score"];
const QUANTIZATION_BLOCK: usize = 32;

impl Checkpoint {
    /// A builder over this checkpoint. The linear weights that `transposed` accepts are stored as `[in, out]`.
    pub(crate) fn var_builder(&self, options: &LoadOptions, transposed: fn(&str) -> bool) -> VarBuilder<'static> {
        let backend = Backend { checkpoint: self.clone(), options: options.clone(), transposed };
        VarBuilder::from_backend(Box::new(backend), options.dtype, options.device.clone())
    }
}

struct Backend {
    checkpoint: Checkpoint,
    options: LoadOptions,
    transposed: fn(&str) -> bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Linear,
    Embedding,
    Other,
}

impl Role {
    /// candle's constructors give a layer away by how they would initialise it.
    fn of(shape: &Shape, init: Init) -> Self {
        match (shape.rank(), init) {
            (2, Init::Kaiming { .. }) => Self::Linear,
            (2, Init::Randn { mean: 0.0, stdev: 1.0 }) => Self::Embedding,
            _ => Self::Other,
        }
    }
}

impl Backend {
    fn load(&self, name: &str, wanted: Option<&[usize]>, role: Role, dtype: DType, device: &Device) -> Result<Tensor> {
        let checkpoint = &self.checkpoint;
        let (Some(stored_shape), Some(stored_dtype)) = (checkpoint.shape(name), checkpoint.dtype(name)) else {
            return Err(checkpoint.tensor_error(name, "is missing; do config.json and the weights belong together?"));
        };
        let transposed = role == Role::Linear && (self.transposed)(name);
        let mut expected = wanted.unwrap_or(stored_shape).to_vec();
        if transposed {
            expected.reverse();
        }
        if expected != stored_shape {
            let message = format!("has shape {stored_shape:?}, but the model's settings call for {expected:?}");
            return Err(checkpoint.tensor_error(name, message));
        }
        if dtype.is_float() && !stored_dtype.is_float() {
            let message = format!("has type {stored_dtype:?}; use a checkpoint in f32, f16 or bf16");
            return Err(checkpoint.tensor_error(name, message));
        }
        if self.options.shapes_only {
            return Ok(Tensor::zeros((), dtype, device)?.broadcast_as(wanted.unwrap_or(stored_shape))?);
        }

        let tensor = checkpoint.tensor(name)?;
        let upright = |tensor: Tensor| if transposed { tensor.t() } else { Ok(tensor) };
        let is_head = name.split('.').any(|part| HEADS.contains(&part));
        if let (Some(quantization), Role::Linear, Some(&[_, inputs])) = (self.options.quantization, role, wanted)
            && !is_head
            && inputs.is_multiple_of(QUANTIZATION_BLOCK)
        {
            return Ok(ops::quantize(&upright(tensor)?, quantization)?.to_device(device)?);
        }
        // The CPU kernels widen a 16-bit weight tile by tile, which is exact and halves its memory.
        let as_stored =
            role != Role::Other && device.is_cpu() && dtype == DType::F32 && stored_dtype.size_in_bytes() == 2;
        Ok(upright(tensor.to_dtype(if as_stored { stored_dtype } else { dtype })?.to_device(device)?)?)
    }
}

impl SimpleBackend for Backend {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        Ok(self.load(name, Some(shape.dims()), Role::of(&shape, init), dtype, device)?)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        Ok(self.load(name, None, Role::Other, dtype, device)?)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.checkpoint.shape(name).is_some()
    }
}
