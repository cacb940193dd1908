//! Feeds a checkpoint's tensors to candle's layer constructors, each in the form that is cheapest to keep.

use std::sync::PoisonError;

use candle_core::{CpuStorage, DType, Device, Shape, Storage, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use super::{Checkpoint, LoadOptions};
use crate::error::Result;
use crate::model::heads;
use crate::ops;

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

#[derive(Debug, Clone, Copy, PartialEq)]
enum WeightKind {
    Linear,
    Embedding,
    Other,
}

impl WeightKind {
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
    fn load(
        &self,
        name: &str,
        wanted: Option<&[usize]>,
        kind: WeightKind,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let Some(shared) = self.options.shared.as_ref().filter(|_| !self.options.shapes_only) else {
            return self.read(name, wanted, kind, dtype, device);
        };
        let (key, shared) =
            (format!("{name} {wanted:?} {kind:?} {dtype:?}"), || shared.lock().unwrap_or_else(PoisonError::into_inner));
        let known = shared().get(&key).cloned();
        let tensor = known.map_or_else(|| self.read(name, wanted, kind, dtype, device), Ok)?;
        Ok(shared().entry(key).or_insert(tensor).clone())
    }

    fn read(
        &self,
        name: &str,
        wanted: Option<&[usize]>,
        kind: WeightKind,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let checkpoint = &self.checkpoint;
        let (Some(stored_shape), Some(stored_dtype)) = (checkpoint.shape(name), checkpoint.dtype(name)) else {
            return Err(checkpoint.tensor_error(name, "is missing; do config.json and the weights belong together?"));
        };
        let transposed = kind == WeightKind::Linear && (self.transposed)(name) && checkpoint.gguf_file().is_none();
        let mut expected = wanted.unwrap_or(stored_shape).to_vec();
        if transposed {
            expected.reverse();
        }
        // Experts may be stored in one tensor, and are wanted one above another.
        let is_stack = kind == WeightKind::Linear
            && matches!(*stored_shape, [count, rows, inputs] if expected == [count * rows, inputs]);
        if expected != stored_shape && !is_stack {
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

        let tensor = if is_stack { checkpoint.tensor(name)?.flatten_to(1)? } else { checkpoint.tensor(name)? };
        if matches!(checkpoint.storage(name), Some((Some(_), _))) && tensor.dtype() == DType::U8 {
            let kept = if kind == WeightKind::Other { ops::dense(&tensor, dtype)? } else { tensor };
            return Ok(kept.to_device(device)?);
        }
        if !is_finite(&tensor)? {
            let why = "has values that are not finite (NaN or infinite); download the model again, or save it anew";
            return Err(checkpoint.tensor_error(name, why));
        }
        let stored_dtype = tensor.dtype();
        let upright = |tensor: Tensor| if transposed { tensor.t() } else { Ok(tensor) };
        // A head loses too much by quantisation.
        if let (Some(quantization), WeightKind::Linear, Some(&[_, inputs])) = (self.options.quantization, kind, wanted)
            && !heads::is_in_head(name)
            && inputs.is_multiple_of(quantization.block_size())
        {
            return Ok(ops::quantize(&upright(tensor)?, quantization)?.to_device(device)?);
        }
        // The CPU kernels widen a 16-bit weight tile by tile, which is exact and halves its memory.
        let as_stored =
            kind != WeightKind::Other && device.is_cpu() && dtype == DType::F32 && stored_dtype.size_in_bytes() == 2;
        Ok(upright(tensor.to_dtype(if as_stored { stored_dtype } else { dtype })?.to_device(device)?)?)
    }
}

/// Goes by the exponents' bits, and copies nothing: it sees every weight of a model.
fn is_finite(tensor: &Tensor) -> Result<bool> {
    fn all_below<T: bytemuck::Pod + Ord + std::ops::BitAnd<Output = T>>(bits: &[T], exponent: T) -> bool {
        bits.iter().map(|&value| value & exponent).max().is_none_or(|highest| highest < exponent)
    }
    let tensor = tensor.contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    let own = layout.start_offset()..layout.start_offset() + tensor.elem_count();
    Ok(match &*storage {
        Storage::Cpu(CpuStorage::BF16(values)) => all_below(bytemuck::cast_slice(&values[own]), 0x7f80_i16),
        Storage::Cpu(CpuStorage::F16(values)) => all_below(bytemuck::cast_slice(&values[own]), 0x7c00_i16),
        Storage::Cpu(CpuStorage::F32(values)) => all_below(bytemuck::cast_slice(&values[own]), 0x7f80_0000_i32),
        Storage::Cpu(CpuStorage::F64(values)) => values[own].iter().all(|value| value.is_finite()),
        _ => true,
    })
}

impl SimpleBackend for Backend {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        Ok(self.load(name, Some(shape.dims()), WeightKind::of(&shape, init), dtype, device)?)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        Ok(self.load(name, None, WeightKind::Other, dtype, device)?)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.checkpoint.shape(name).is_some()
    }
}
