//! The type that each tensor of a GGUF file gets.

use candle_core::{DType, Tensor};

use crate::error::Result;
use crate::ops::{self, Quantization};
use crate::parallel;

const ROWS_AT_ONCE: usize = 256;

/// How a GGUF file stores its matrices. Norms and biases are always f32.
///
/// A matrix whose rows are not whole blocks of a type gets the next larger one, as with `llama-quantize`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[allow(non_camel_case_types, reason = "these are llama.cpp's names")]
pub enum GgufType {
    /// Exact.
    F32,
    /// Half the size.
    F16,
    /// About a quarter of the size.
    Q8_0,
    /// 4.5 bits a weight, and more for the head.
    Q4_0,
    /// About 4.8 bits a weight: llama.cpp's mix of 4 and 6 bits, which loses less than [`Q4_0`](Self::Q4_0).
    Q4_K_M,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Storage {
    F32,
    F16,
    Quantized(Quantization),
}

impl crate::setting::Choice for GgufType {
    fn all() -> Vec<(&'static str, Self)> {
        [Self::F32, Self::F16, Self::Q8_0, Self::Q4_0, Self::Q4_K_M].map(|it| (it.name(), it)).into()
    }
}

impl GgufType {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Q8_0 => "q8_0",
            Self::Q4_0 => "q4_0",
            Self::Q4_K_M => "q4_k_m",
        }
    }

    /// llama.cpp's number for a file that is mostly of this type.
    pub(super) fn file_type(self) -> u32 {
        match self {
            Self::F32 => 0,
            Self::F16 => 1,
            Self::Q4_0 => 2,
            Self::Q8_0 => 7,
            Self::Q4_K_M => 15,
        }
    }

    /// For the layer `name` in a model of `depth` blocks.
    pub(super) fn storage(self, name: &str, dims: &[usize], depth: usize, is_head: bool) -> Storage {
        use Quantization::{Q4_0, Q4_K, Q5_0, Q6_K, Q8_0};
        let is_sensitive = match Vec::from_iter(name.split('.'))[..] {
            ["blk", block, "attn_v" | "attn_qkv" | "ffn_down" | "ffn_down_exps"]
                if let Ok(block) = block.parse::<usize>() =>
            {
                block < depth / 8 || block >= 7 * depth / 8 || (block - depth / 8) % 3 == 2
            }
            _ => false,
        };
        let choices: &[Quantization] = match self {
            _ if dims.len() < 2 || name.ends_with("ffn_gate_inp") => return Storage::F32,
            Self::F32 => return Storage::F32,
            Self::F16 => &[],
            Self::Q8_0 => &[Q8_0],
            _ if is_head => &[Q6_K, Q8_0],
            Self::Q4_0 => &[Q4_0],
            Self::Q4_K_M if is_sensitive => &[Q6_K, Q8_0],
            Self::Q4_K_M => &[Q4_K, Q5_0],
        };
        let fitting = choices.iter().find(|format| dims[dims.len() - 1].is_multiple_of(format.block_size()));
        fitting.map_or(Storage::F16, |&format| Storage::Quantized(format))
    }
}

impl Storage {
    pub(super) fn number(self) -> u32 {
        match self {
            Self::F32 => 0,
            Self::F16 => 1,
            Self::Quantized(format) => format.number(),
        }
    }

    pub(super) fn bytes_for(self, weights: usize) -> usize {
        match self {
            Self::F32 => 4 * weights,
            Self::F16 => 2 * weights,
            Self::Quantized(format) => format.bytes_for(weights),
        }
    }

    /// The bytes of an f32 matrix.
    pub(super) fn encode(self, rows: &Tensor) -> Result<Vec<u8>> {
        let count = rows.dim(0)?;
        let encoded = parallel::try_map(&Vec::from_iter((0..count).step_by(ROWS_AT_ONCE)), 1, |&start| {
            let rows = rows.narrow(0, start, ROWS_AT_ONCE.min(count - start))?;
            Ok(match self {
                Self::F32 => Vec::from_iter(rows.flatten_all()?.to_vec1()?.into_iter().flat_map(f32::to_le_bytes)),
                Self::F16 => Vec::from_iter(
                    rows.to_dtype(DType::F16)?.flatten_all()?.to_vec1()?.into_iter().flat_map(half::f16::to_le_bytes),
                ),
                Self::Quantized(format) => ops::quantize(&rows, format)?.flatten_all()?.to_vec1()?,
            })
        })?;
        Ok(encoded.concat())
    }
}
