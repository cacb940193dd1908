//! The best approximation of a given rank. candle does the large matrix multiplications, and faer the small factorisations.

use candle_core::{DType, Device, Tensor};
use faer::{Mat, MatRef, Side};

use crate::error::{Error, Result};
use crate::layers::Draws;

/// A matrix whose shorter side is longer than this is not factorised whole, but by subspace iteration.
const LARGEST_WHOLE: usize = 1024;
const ITERATIONS: usize = 6;
/// That iterates on twice the rank's directions, and at least on this many more.
const SPARE_DIRECTIONS: usize = 48;
/// Below this share of the largest singular value, f32 holds only noise.
const NOISE: f32 = 1e-6;

/// The matrix `b a`, in f32.
#[derive(Debug, Clone)]
pub(super) struct LowRank {
    pub(super) a: Tensor,
    pub(super) b: Tensor,
}

impl LowRank {
    pub(super) fn rank(&self) -> usize {
        self.a.dims()[0]
    }

    pub(super) fn dense(&self) -> Result<Tensor> {
        Ok(self.b.matmul(&self.a)?)
    }

    /// The sum of the matrix's squares.
    pub(super) fn squares(&self) -> Result<f64> {
        let (a, b) = (self.a.to_dtype(DType::F64)?, self.b.to_dtype(DType::F64)?);
        Ok((a.matmul(&a.t()?)? * b.t()?.matmul(&b)?)?.sum_all()?.to_scalar()?)
    }

    pub(super) fn transposed(&self) -> Result<Self> {
        Ok(Self { a: self.b.t()?.contiguous()?, b: self.a.t()?.contiguous()? })
    }

    /// Of at most `rank`, without ever making the matrix.
    pub(super) fn truncated(self, rank: usize) -> Result<Self> {
        if self.rank() <= rank {
            return Ok(self);
        }
        let basis = orthonormal(&self.a.t()?)?;
        within(&self.b.matmul(&self.a.matmul(&basis)?)?, &basis, rank)
    }

    /// The nearest to `matrix` of at most `rank`.
    pub(super) fn nearest(matrix: &Tensor, rank: usize) -> Result<Self> {
        Self::nearest_by(matrix, rank, LARGEST_WHOLE)
    }

    fn nearest_by(matrix: &Tensor, rank: usize, largest_whole: usize) -> Result<Self> {
        let (rows, columns) = matrix.dims2()?;
        if columns > rows {
            return Self::nearest_by(&matrix.t()?, rank, largest_whole)?.transposed()?.balanced();
        }
        let directions = rank + rank.max(SPARE_DIRECTIONS);
        if columns <= largest_whole.max(2 * directions) {
            let leading = leading_eigenvectors(&matrix.t()?.matmul(matrix)?, rank)?;
            return Ok(Self { b: matrix.matmul(&leading)?, a: leading.t()?.contiguous()? });
        }
        let mut basis = Draws::new(0).normal(1.0, &[columns, directions], &Device::Cpu)?;
        for _ in 0..ITERATIONS {
            basis = orthonormal(&matrix.t()?.matmul(&matrix.matmul(&basis)?)?)?;
        }
        within(&matrix.matmul(&basis)?, &basis, rank)
    }

    /// With rows of `a` that have a length of 1, which is about what training starts from.
    fn balanced(self) -> Result<Self> {
        let lengths = self.a.sqr()?.sum(1)?.sqrt()?;
        let least = (NOISE * lengths.max_all()?.to_scalar::<f32>()?).max(f32::MIN_POSITIVE);
        let lengths = lengths.maximum(least)?;
        Ok(Self { a: self.a.broadcast_div(&lengths.unsqueeze(1)?)?, b: self.b.broadcast_mul(&lengths)? })
    }
}

/// The nearest of at most `rank` to the matrix that has these `coordinates` in the orthonormal columns of `basis`.
fn within(coordinates: &Tensor, basis: &Tensor, rank: usize) -> Result<LowRank> {
    let wide = coordinates.to_dtype(DType::F64)?;
    let leading = leading_eigenvectors(&wide.t()?.matmul(&wide)?, rank)?;
    Ok(LowRank { a: basis.matmul(&leading)?.t()?.contiguous()?, b: coordinates.matmul(&leading)? })
}

/// As columns, from that of the largest eigenvalue on.
fn leading_eigenvectors(symmetric: &Tensor, count: usize) -> Result<Tensor> {
    let failed = |_| Error::invalid("an update has values that are too large to factorise; check the weights");
    let eigen = to_matrix(symmetric)?.self_adjoint_eigen(Side::Lower).map_err(failed)?;
    to_tensor(eigen.U().reverse_cols().subcols(0, count.min(eigen.U().ncols())))
}

/// Orthonormal columns that span those of `tensor`.
fn orthonormal(tensor: &Tensor) -> Result<Tensor> {
    to_tensor(to_matrix(tensor)?.qr().compute_thin_Q().as_ref())
}

fn to_matrix(tensor: &Tensor) -> Result<Mat<f64>> {
    let ((rows, columns), values) = (tensor.dims2()?, tensor.to_dtype(DType::F64)?.flatten_all()?.to_vec1::<f64>()?);
    Ok(Mat::from_fn(rows, columns, |row, column| values[row * columns + column]))
}

fn to_tensor(matrix: MatRef<'_, f64>) -> Result<Tensor> {
    let values = matrix.row_iter().flat_map(|row| row.iter().map(|&value| value as f32));
    Ok(Tensor::from_vec(values.collect(), matrix.shape(), &Device::Cpu)?)
}

#[cfg(test)]
#[test]
fn every_way_finds_the_leading_singular_vectors() -> Result<()> {
    let mut draws = Draws::new(1);
    let [left, right] = [120, 130].map(|size| orthonormal(&draws.normal(1.0, &[size, 60], &Device::Cpu)?));
    let values = Tensor::from_iter((0..60).map(|index| 0.9f32.powi(index)), &Device::Cpu)?;
    let whole = LowRank { b: left?.broadcast_mul(&values)?, a: right?.t()?.contiguous()? };
    let expected = LowRank { a: whole.a.narrow(0, 0, 3)?, b: whole.b.narrow(1, 0, 3)?.contiguous()? }.dense()?;
    let dense = whole.dense()?;
    for found in [whole.truncated(3)?, LowRank::nearest(&dense, 3)?, LowRank::nearest_by(&dense, 3, 0)?] {
        assert!((found.dense()? - &expected)?.abs()?.max_all()?.to_scalar::<f32>()? < 1e-5);
        assert!((found.squares()? - (1.0 + 0.81 + 0.6561)).abs() < 1e-4);
    }
    Ok(())
}
