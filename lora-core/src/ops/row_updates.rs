//! A linear layer whose rows each have a low-rank update of their own.

use candle_core::{Result, Tensor};

use super::backend::Backend;
use super::cpu::{self, Block, Floats, Left, Method, Right, Start, WeightView, math, pool, product};
use super::linear::{LowRank, frozen, sizes};
use super::precision::Precision;

/// Runs of up to this many rows are too small to share out, so each is one thread's task.
const SHORT_RUN: usize = 4;

/// `runs` divide the first dimension of `x`. The result is `None` if a gradient is wanted or the kernels do not apply.
pub(crate) fn linear_with_row_updates(
    precision: Precision,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    runs: &[(usize, Option<LowRank<'_>>)],
) -> Result<Option<Tensor>> {
    let updates = || runs.iter().filter_map(|(_, update)| update.as_ref());
    let operands: Vec<&Tensor> = updates().flat_map(|update| [update.a, update.b]).chain([x]).collect();
    let is_tracked = operands.iter().copied().chain([weight]).chain(bias).any(Tensor::track_op);
    if is_tracked || Backend::beside(weight, &operands) != Backend::Cpu {
        return Ok(None);
    }
    let (outputs, inputs, shape) = sizes(x, weight, bias)?;
    let rows_each = x.elem_count() / inputs / x.dim(0)?;
    let (x, weight, bias) = (Floats::of(x)?, WeightView::of(weight), frozen(bias)?);
    let matrix = weight.matrix()?.in_integers(precision.is_integer());
    let mut y = product(&[(Left::new(x.as_slice(), inputs), matrix.t())], bias.as_ref().map(Floats::as_slice));

    let factors = updates().flat_map(|update| [update.a, update.b]).map(Floats::of).collect::<Result<Vec<_>>>()?;
    let (mut pairs, mut x_left, mut y_left) = (factors.chunks(2), x.as_slice(), &mut y[..]);
    let mut tasks = Vec::new();
    for (length, update) in runs {
        let rows = length * rows_each;
        let (x, y) = (x_left.split_off(..rows * inputs), y_left.split_off_mut(..rows * outputs));
        if let (Some(update), Some(x), Some(y)) = (update, x, y)
            && let Some([a, b]) = pairs.next()
        {
            let (x, y) = (Left::new(x, inputs), Block::new(y, rows, outputs, outputs));
            tasks.push(Task { x, y, inputs, a: a.as_slice(), b: b.as_slice(), scale: update.scale as f32 });
        }
    }
    let (short, long): (Vec<_>, Vec<_>) = tasks.into_iter().partition(|task| task.y.rows() <= SHORT_RUN);
    let method = Method::current();
    pool::for_each(short.into_iter(), |task| method.during(|| task.run(cpu::multiply_on_this_thread)));
    long.into_iter().for_each(|task| task.run(cpu::multiply));
    cpu::tensor(y, shape).map(Some)
}

struct Task<'a> {
    x: Left<'a>,
    y: Block<'a>,
    inputs: usize,
    a: &'a [f32],
    b: &'a [f32],
    scale: f32,
}

impl Task<'_> {
    fn run(self, multiply: fn(Block<'_>, Start<'_>, &[cpu::Term<'_>])) {
        let (rows, rank) = (self.y.rows(), self.a.len() / self.inputs);
        let mut hidden = vec![0.0; rows * rank];
        multiply(
            Block::new(&mut hidden, rows, rank, rank),
            Start::Zero,
            &[(self.x, Right::new(self.a, self.inputs).t())],
        );
        math::scale(&mut hidden, self.scale);
        multiply(self.y, Start::Output, &[(Left::new(&hidden, rank), Right::new(self.b, rank).t())]);
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Device};

    use super::*;
    use crate::ops::{Attention, KvCache, lora_linear};

    fn wavy(rows: usize, columns: usize) -> Result<Tensor> {
        Tensor::arange(0f32, (rows * columns) as f32, &Device::Cpu)?.sin()?.reshape((rows, columns))
    }

    #[test]
    fn with_one_method_a_row_has_the_same_bits_in_any_batch() -> Result<()> {
        let (x, weight, a, b) = (wavy(13, 810)?, wavy(37, 810)?.to_dtype(DType::BF16)?, wavy(5, 810)?, wavy(37, 5)?);
        let update = LowRank::new(&a, &b, 0.3);
        for method in [Method::Dots, Method::Tiles] {
            let runs = [(1, Some(update)), (3, None), (9, Some(update))];
            let together =
                method.during(|| linear_with_row_updates(Precision::Exact, &x, &weight, None, &runs))?.unwrap();
            for row in [0, 4, 12] {
                let alone = method.during(|| lora_linear(&x.narrow(0, row, 1)?, &weight, None, &update))?;
                assert_eq!(alone.get(0)?.to_vec1::<f32>()?, together.get(row)?.to_vec1::<f32>()?);
            }
        }
        Ok(())
    }

    #[test]
    fn attention_has_the_same_bits_after_any_cached_start() -> Result<()> {
        let (attention, x, mut whole) =
            (Attention::new(2, 2, 16).causal().window(150), wavy(300, 32)?, KvCache::default());
        let expected = attention.append(&x, &x, &x, &mut whole)?.to_vec2::<f32>()?;
        for start in [1, 127, 128, 131, 299] {
            let (rest, mut cache) = (x.narrow(0, start, 300 - start)?, whole.clone());
            cache.truncate(start)?;
            assert!(attention.append(&rest, &rest, &rest, &mut cache)?.to_vec2::<f32>()? == expected[start..]);
        }
        Ok(())
    }
}
