//! Swapping channels and positions, which candle does an element at a time and on one thread.

use candle_core::{Result, Tensor};

use super::backend::Backend;
use super::cpu::{Floats, LANES, pool};
use super::tape::Fused;

/// `x.transpose(1, 2)?.contiguous()`, for `x` of three dimensions.
pub(super) fn transposed(x: &Tensor) -> Result<Tensor> {
    let (batch, rows, columns) = x.dims3()?;
    if Backend::of(&[x]) != Backend::Cpu || !x.is_contiguous() {
        return x.transpose(1, 2)?.contiguous();
    }
    let output = transpose_each(Floats::of(x)?.as_slice(), rows, columns);
    Fused::new("transpose", [x], output, (batch, columns, rows)).record(move |[x], grad| {
        let grad = Floats::of(grad)?;
        Ok([x.gradient(|| transpose_each(grad.as_slice(), columns, rows))?])
    })
}

/// Transposes each of the row-major matrices that fill `values`.
fn transpose_each(values: &[f32], rows: usize, columns: usize) -> Vec<f32> {
    // A task's columns span a cache line, and it finishes with this many lines before it reads the next.
    const BLOCK_ROWS: usize = 64;
    let [output] = pool::build(values.len(), LANES * rows, |range, [output]| {
        for first in (0..rows).step_by(BLOCK_ROWS) {
            for (index, output) in (range.start / rows..).zip(output.chunks_exact_mut(rows)) {
                let column = &values[(index / columns * rows + first) * columns + index % columns..];
                for (row, output) in output[first..rows.min(first + BLOCK_ROWS)].iter_mut().enumerate() {
                    *output = column[row * columns];
                }
            }
        }
    });
    output
}

#[cfg(test)]
mod tests {
    use candle_core::{Device, Var};

    use super::*;

    #[test]
    fn values_and_gradients_go_where_candle_puts_them() -> Result<()> {
        for (batch, rows, columns) in [(1, 1, 1), (3, 5, 7), (2, 130, 75), (2, 700, 17)] {
            let counting = Tensor::arange(0f32, (batch * rows * columns) as f32, &Device::Cpu)?;
            let x = Var::from_tensor(&counting.reshape((batch, rows, columns))?)?;
            let (output, weights) = (transposed(&x)?, counting.reshape((batch, columns, rows))?);
            assert_eq!(output.to_vec3::<f32>()?, x.t()?.to_vec3::<f32>()?);
            let gradients = (output * &weights)?.sum_all()?.backward()?;
            assert_eq!(gradients.get(&x).unwrap().to_vec3::<f32>()?, weights.t()?.to_vec3::<f32>()?);
        }
        Ok(())
    }
}
