//! The optimiser's f32 values, which stay where their variable is.

use std::borrow::Cow;

use candle_core::{DType, Result, Tensor, Var};

use super::backend::Backend;
use super::cpu::{self, math, pool, vectorized};

/// The values of `tensor`, which no later change of a variable reaches.
///
/// On Metal, `Tensor::copy` shares the buffer that `Var::set` writes into.
pub(crate) fn copy_of(tensor: &Tensor) -> Result<Tensor> {
    tensor.detach().force_contiguous()
}

/// A copy of a variable, its gradient or a moment of that.
#[derive(Clone, Debug)]
pub(crate) enum Buffer {
    /// For the CPU kernels.
    Floats(Vec<f32>),
    /// Flat, and never written into.
    Tensor(Tensor),
}

impl Buffer {
    pub(crate) fn copy_of(tensor: &Tensor) -> Result<Self> {
        let flat = tensor.detach().to_dtype(DType::F32)?.flatten_all()?;
        if Backend::of(&[&flat]) == Backend::Cpu {
            flat.to_vec1().map(Self::Floats)
        } else {
            copy_of(&flat).map(Self::Tensor)
        }
    }

    /// `values`, beside `var`.
    pub(crate) fn beside(var: &Var, values: Vec<f32>) -> Result<Self> {
        let len = values.len();
        if Backend::of(&[var]) == Backend::Cpu {
            Ok(Self::Floats(values))
        } else {
            Tensor::from_vec(values, len, var.device()).map(Self::Tensor)
        }
    }

    pub(crate) fn values(&self) -> Result<Cow<'_, [f32]>> {
        match self {
            Self::Floats(values) => Ok(values.into()),
            Self::Tensor(tensor) => Ok(tensor.to_vec1()?.into()),
        }
    }

    pub(crate) fn into_values(self) -> Result<Vec<f32>> {
        match self {
            Self::Floats(values) => Ok(values),
            Self::Tensor(tensor) => tensor.to_vec1(),
        }
    }

    pub(crate) fn write_to(self, var: &Var) -> Result<()> {
        match self {
            Self::Floats(values) => var.set(&Tensor::from_vec(values, var.shape(), var.device())?),
            Self::Tensor(tensor) => var.set(&tensor.reshape(var.shape())?),
        }
    }

    /// `sum + weight · self`.
    pub(crate) fn added_to(self, sum: Option<Self>, weight: f64) -> Result<Self> {
        Ok(match (self, sum) {
            (Self::Floats(mut values), None) => {
                values.iter_mut().for_each(|value| *value *= weight as f32);
                Self::Floats(values)
            }
            (Self::Floats(values), Some(sum)) => {
                let mut sum = sum.into_values()?;
                sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight as f32 * value);
                Self::Floats(sum)
            }
            (Self::Tensor(tensor), None) => Self::Tensor((tensor * weight)?),
            (Self::Tensor(tensor), Some(sum)) => Self::Tensor(((tensor * weight)? + sum.tensor()?)?),
        })
    }

    pub(super) fn tensor(&self) -> Result<Tensor> {
        match self {
            Self::Floats(values) => cpu::tensor(values.clone(), values.len()),
            Self::Tensor(tensor) => Ok(tensor.clone()),
        }
    }

    /// Over all of `buffers`. A device is asked once for all of its own.
    pub(crate) fn sum_of_squares<'a>(buffers: impl IntoIterator<Item = &'a Self>) -> Result<f64> {
        let (mut total, mut sums) = (0.0, Vec::new());
        for buffer in buffers {
            match buffer {
                Self::Floats(values) => total += squares_of(values),
                Self::Tensor(tensor) => sums.push(tensor.sqr()?.sum_all()?),
            }
        }
        for together in sums.chunk_by(|left, right| left.device().same_device(right.device())) {
            total += Tensor::stack(together, 0)?.to_vec1::<f32>()?.into_iter().map(f64::from).sum::<f64>();
        }
        Ok(total)
    }
}

fn squares_of(values: &[f32]) -> f64 {
    let parts: Vec<&[f32]> = values.chunks(pool::CHUNK).collect();
    let square = |index: usize| {
        vectorized(
            #[inline(always)]
            || f64::from(math::dot(parts[index], parts[index])),
        )
    };
    pool::map(parts.len(), square).iter().sum()
}
