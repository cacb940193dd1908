//! Between PEFT's `A` and `B`, and the plain matrices that they hold: one for each expert, or each group of a convolution.

use candle_core::{DType, Device, Tensor};

use super::svd::LowRank;
use crate::adapter::contents::Layout;
use crate::error::{Error, Result};
use crate::layers::{Draws, salt};
use crate::setting::RANK;

impl Layout {
    /// The rank of each matrix in a layer of this `rank`.
    pub(super) fn rank_of_each(&self, path: &str, rank: usize) -> Result<usize> {
        let why = format!("must be a multiple of {}, the groups of {}", self.groups, crate::terminal::quoted(path));
        if rank.is_multiple_of(self.groups) { Ok(rank / self.groups) } else { Err(Error::setting(RANK, why)) }
    }

    pub(super) fn matrices(&self, [a, b]: &[Tensor; 2], scale: f64) -> Result<Vec<LowRank>> {
        let (count, b) = (self.groups * self.experts, (b.flatten_from(1)? * scale)?);
        let a = a.reshape((count, (), self.inputs.iter().product::<usize>()))?;
        let b = match self.experts {
            1 => b.reshape((count, self.outputs / count, ()))?,
            _ => b.reshape((self.outputs, (), count))?.permute((2, 0, 1))?,
        };
        (0..count).map(|index| Ok(LowRank { a: a.get(index)?, b: b.get(index)?.contiguous()? })).collect()
    }

    /// The factors that give `matrices` at this `rank` and `scale`. Directions that they lack start as in a new adapter.
    pub(super) fn factors(&self, path: &str, matrices: &[LowRank], (rank, scale): (usize, f64)) -> Result<[Tensor; 2]> {
        let (each, mut draws, (mut downs, mut ups)) =
            (self.rank_of_each(path, rank)?, Draws::new(salt(0, path)), (Vec::new(), Vec::new()));
        for matrix in matrices {
            let (mut a, mut b) = (matrix.a.clone(), (&matrix.b / scale)?);
            if let (lacking @ 1.., inputs) = (each - matrix.rank(), a.dim(1)?) {
                a = Tensor::cat(
                    &[a, draws.uniform((inputs as f32).sqrt().recip(), &[lacking, inputs], &Device::Cpu)?],
                    0,
                )?;
                b = Tensor::cat(&[&b, &Tensor::zeros((b.dim(0)?, lacking), DType::F32, &Device::Cpu)?], 1)?;
            }
            downs.push(a);
            ups.push(b);
        }
        let b = if self.experts > 1 { Tensor::stack(&ups, 2)? } else { Tensor::cat(&ups, 0)? };
        let b_dims = [&[self.outputs, each * self.experts][..], &vec![1; self.inputs.len() - 1]].concat();
        Ok([Tensor::cat(&downs, 0)?.reshape([&[rank * self.experts], &self.inputs[..]].concat())?, b.reshape(b_dims)?])
    }
}

/// The sum of the squares of an f32 tensor.
pub(super) fn squares(tensor: &Tensor) -> Result<f64> {
    let rows = tensor.reshape((tensor.dims().first().copied().unwrap_or(1), ()))?;
    let of_row =
        |row| Ok(rows.get(row)?.to_vec1::<f32>()?.into_iter().map(|value| f64::from(value).powi(2)).sum::<f64>());
    (0..rows.dim(0)?).map(of_row).sum()
}
