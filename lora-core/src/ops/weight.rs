//! Quantised weights.

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Result, Tensor, bail};

/// Weights that share one scale.
pub(super) const BLOCK: usize = 32;

/// A format for frozen weights: llama.cpp's, in blocks of 32 with one f16 scale each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantization {
    /// 8.5 bits a weight.
    Q8_0,
    /// 4.5 bits a weight.
    Q4_0,
}

impl Quantization {
    /// The format of a weight that [`quantize`] returned.
    pub(crate) fn of(weight: &Tensor) -> Option<Self> {
        let (DType::U8, &[_, _, bytes]) = (weight.dtype(), weight.dims()) else { return None };
        [Self::Q8_0, Self::Q4_0].into_iter().find(|format| format.block_bytes() == bytes)
    }

    #[inline(always)]
    pub(crate) fn block_bytes(self) -> usize {
        match self {
            Self::Q8_0 => 2 + BLOCK,
            Self::Q4_0 => 2 + BLOCK / 2,
        }
    }

    /// The weights of the block that `bytes` starts with.
    #[inline(always)]
    pub(super) fn decode(self, bytes: &[u8]) -> [f32; BLOCK] {
        // A finite f16 is widened by moving its fields and rebiasing its exponent, which needs no branch.
        let bits = u32::from(u16::from_le_bytes([bytes[0], bytes[1]]));
        let scale = f32::from_bits((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * f32::from_bits((127 + 112) << 23);
        let mut values = [0.0; BLOCK];
        match self {
            Self::Q8_0 => {
                for (value, &level) in values.iter_mut().zip(&bytes[2..2 + BLOCK]) {
                    *value = f32::from(level as i8) * scale;
                }
            }
            Self::Q4_0 => {
                for (half, shift) in values.chunks_exact_mut(BLOCK / 2).zip([0, 4]) {
                    for (value, &pair) in half.iter_mut().zip(&bytes[2..2 + BLOCK / 2]) {
                        *value = ((i32::from(pair) >> shift & 15) - 8) as f32 * scale;
                    }
                }
            }
        }
        values
    }
}

/// Quantises an `[out, in]` weight, where `in` is a multiple of 32.
///
/// The result is a u8 tensor of `[out, in / 32, bytes in a block]`. A `Linear` carries it like any other weight,
/// and an adapted one computes with it, gradients included. Other uses of it fail on its type.
pub fn quantize(weight: &Tensor, format: Quantization) -> Result<Tensor> {
    let (outputs, inputs) = weight.dims2()?;
    if !inputs.is_multiple_of(BLOCK) {
        bail!("a weight with {inputs} inputs cannot be quantised: blocks need a multiple of {BLOCK}");
    }
    let ggml = match format {
        Quantization::Q8_0 => GgmlDType::Q8_0,
        Quantization::Q4_0 => GgmlDType::Q4_0,
    };
    // candle's quantiser reads a whole buffer, so a view into a larger one is copied first.
    let blocks = QTensor::quantize(&weight.detach().to_device(&Device::Cpu)?.force_contiguous()?, ggml)?;
    Tensor::from_slice(&blocks.data()?, (outputs, inputs / BLOCK, format.block_bytes()), weight.device())
}

/// A weight as an ordinary tensor of `dtype`, whether it is quantised or not.
pub fn dense(weight: &Tensor, dtype: DType) -> Result<Tensor> {
    let Some(format) = Quantization::of(weight) else { return weight.to_dtype(dtype) };
    let bytes = weight.flatten_all()?.to_vec1::<u8>()?;
    let blocks: Vec<_> = bytes.chunks_exact(format.block_bytes()).map(|block| format.decode(block)).collect();
    Tensor::from_vec(blocks.into_flattened(), weight_dims(weight)?, weight.device())?.to_dtype(dtype)
}

/// The `(out, in)` sizes of a linear weight, whether it is quantised or not.
pub(crate) fn weight_dims(weight: &Tensor) -> Result<(usize, usize)> {
    match Quantization::of(weight) {
        Some(_) => Ok((weight.dim(0)?, weight.dim(1)? * BLOCK)),
        None => weight.dims2(),
    }
}
