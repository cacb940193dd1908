//! Chooses which version of a kernel runs. No kernel looks at a device or a type for itself.

use candle_core::{DType, Device, Tensor};

use super::cpu;

/// A set of kernels. Those of a GPU would be one more variant, and one more arm of [`Backend::on`].
///
/// A kernel that has no version for a back end runs the one of [`Candle`](Self::Candle).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Backend {
    /// Fused, threaded and vectorised, on slices of f32.
    Cpu,
    /// Made of candle's ops, for any device and type.
    Candle,
}

impl Backend {
    /// For arithmetic in `dtype` on `device`.
    pub(crate) fn on(device: &Device, dtype: DType) -> Self {
        match (device, dtype) {
            (Device::Cpu, DType::F32) if cpu::is_enabled() => Self::Cpu,
            _ => Self::Candle,
        }
    }

    /// The one that takes all of `tensors`.
    pub(super) fn of(tensors: &[&Tensor]) -> Self {
        let of_one = |x: &&Tensor| if x.elem_count() > 0 { Self::on(x.device(), x.dtype()) } else { Self::Candle };
        tensors
            .iter()
            .map(of_one)
            .reduce(|one, other| if one == other { one } else { Self::Candle })
            .unwrap_or(Self::Candle)
    }
}
