//! How a frozen weight is stored: as a float tensor, or in one of the quantised formats.

use std::ops::Range;

use candle_core::quantized::QTensor;
use candle_core::{DType, Device, Result, Tensor, bail};

use super::backend::Backend;
use super::formats::Quantization;
use super::lean::decode;

/// A linear layer's weight, by how it is stored.
#[derive(Clone, Copy)]
pub(crate) enum Weight<'a> {
    Dense(&'a Tensor),
    /// u8 blocks of `[out, blocks in a row, bytes in a block]`.
    Quantized(&'a Tensor, Quantization),
}

impl<'a> Weight<'a> {
    /// candle's layers carry nothing but a tensor, so this is the one place that reads a format off its shape.
    pub(crate) fn of(tensor: &'a Tensor) -> Self {
        match (tensor.dtype(), tensor.dims()) {
            (DType::U8, &[_, _, bytes]) if let Some(format) = Quantization::with_block_bytes(bytes) => {
                Self::Quantized(tensor, format)
            }
            _ => Self::Dense(tensor),
        }
    }

    pub(crate) fn format(self) -> Option<Quantization> {
        if let Self::Quantized(_, format) = self { Some(format) } else { None }
    }

    /// Its outputs and inputs.
    pub(crate) fn dims(self) -> Result<(usize, usize)> {
        match self {
            Self::Dense(weight) => weight.dims2(),
            Self::Quantized(blocks, format) => Ok((blocks.dim(0)?, blocks.dim(1)? * format.block_size())),
        }
    }
}

/// Cuts the first of `dims` into runs of rows that take at most 16 MB in f32, unless one row is larger.
pub(crate) fn row_slices(dims: &[usize]) -> Vec<Range<usize>> {
    const VALUES_AT_ONCE: usize = if cfg!(test) { 12 } else { 1 << 22 };
    let (rows, each) = (dims[0], (VALUES_AT_ONCE / dims[1..].iter().product::<usize>().max(1)).max(1));
    (0..rows.max(1)).step_by(each).map(|start| start..rows.min(start + each)).collect()
}

/// Quantises an `[out, in]` weight, whose rows are whole blocks: of 32 weights, or of 256 in a K format.
///
/// The result is a u8 tensor of `[out, blocks, bytes in a block]`. A `Linear` carries it like any other weight,
/// and an adapted one computes with it, gradients included. Other uses of it fail on its type.
pub fn quantize(weight: &Tensor, format: Quantization) -> Result<Tensor> {
    let ((outputs, inputs), size) = (weight.dims2()?, format.block_size());
    if !inputs.is_multiple_of(size) {
        bail!("a weight with {inputs} inputs cannot be quantised: blocks need a multiple of {size}");
    }
    // candle's quantiser reads a whole buffer, so a view into a larger one is copied first.
    let blocks = QTensor::quantize(&weight.detach().to_device(&Device::Cpu)?.force_contiguous()?, format.ggml())?;
    Tensor::from_slice(&blocks.data()?, (outputs, inputs / size, format.bytes_for(size)), weight.device())
}

/// A weight as an ordinary tensor of `dtype`, whether it is quantised or not.
pub fn dense(weight: &Tensor, dtype: DType) -> Result<Tensor> {
    let stored @ Weight::Quantized(blocks, format) = Weight::of(weight) else { return weight.to_dtype(dtype) };
    let (outputs, inputs) = stored.dims()?;
    if Backend::on(weight.device(), DType::F32) != Backend::Cpu {
        return decode(&blocks.flatten_to(1)?, format)?.reshape((outputs, inputs))?.to_dtype(dtype);
    }
    let mut values = vec![0.0; outputs * inputs];
    format.decode(&blocks.flatten_all()?.to_vec1::<u8>()?, 0..values.len(), &mut values);
    Tensor::from_vec(values, (outputs, inputs), weight.device())?.to_dtype(dtype)
}
