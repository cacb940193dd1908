//! A linear layer under DoRA, which multiplies each output of the adapted layer by a trained factor.

use candle_core::{Result, Tensor};

use super::add::add;
use super::backend::Backend;
use super::cpu::{self, Floats, pool, vectorized};
use super::dropout::remade_dropout;
use super::linear::{LowRank, lora_linear_in, remade_lora_linear};
use super::precision::Precision;
use super::tape::{Fused, keep};

/// `x Wᵀ + bias + (factor − 1) · d Wᵀ + factor · scale · d Aᵀ Bᵀ`, where `d` is `x` after dropout.
///
/// It keeps no more for the backward pass than plain LoRA does. The result is `None` if the kernels do not apply.
pub(crate) fn dora_linear(
    precision: Precision,
    x: &Tensor,
    (weight, bias): (&Tensor, Option<&Tensor>),
    update: &LowRank<'_>,
    factor: &Tensor,
) -> Result<Option<Tensor>> {
    if Backend::beside(weight, &[x, factor]) != Backend::Cpu {
        return Ok(None);
    }
    // Both forms leave the result exactly as it is for a factor of one.
    let with_update = lora_linear_in(precision, x, weight, bias, update)?;
    let Some(mask) = update.dropout else {
        let shift = bias.map_or_else(|| factor.zeros_like(), |bias| bias * factor.affine(-1.0, 1.0)?)?;
        return scale_columns(&with_update, factor, &shift, true).map(Some);
    };
    let of_dropped = remade_lora_linear(precision, &remade_dropout(x, mask)?, weight, &update.dropout(None))?;
    add(&with_update, &scale_columns(&of_dropped, &(factor - 1.0)?, &factor.zeros_like()?, false)?).map(Some)
}

/// `x · factor + shift`, with one factor and one shift for each column. If `is_remade`, no later op keeps the result.
fn scale_columns(x: &Tensor, factor: &Tensor, shift: &Tensor, is_remade: bool) -> Result<Tensor> {
    let (factors, shifts) = (factor.to_vec1::<f32>()?, shift.to_vec1::<f32>()?);
    let mut op = Fused::new("scale-columns", [x, factor, shift], affine(x, &factors, &shifts)?, x.shape());
    if is_remade {
        let (x, factors) = (x.detach(), factors.clone());
        op = op.remade_by(move || cpu::tensor(affine(&x, &factors, &shifts)?, x.shape()));
    }
    let input = keep(x);
    op.record(move |[x, factor, shift], grad| {
        let (input, width) = (input()?, factors.len());
        let x_grad = affine(grad, &factors, &vec![0.0; width])?;
        let (input, grad) = (Floats::of(&input)?, Floats::of(grad)?);
        let (input, grad) = (input.as_slice(), grad.as_slice());
        Ok([
            x.gradient(|| x_grad)?,
            factor.gradient(|| column_sums([input, grad], width, |input, grad| input * grad))?,
            shift.gradient(|| column_sums([grad, grad], width, |_, grad| grad))?,
        ])
    })
}

fn affine(x: &Tensor, factors: &[f32], shifts: &[f32]) -> Result<Vec<f32>> {
    let x = Floats::of(x)?;
    let x = x.as_slice();
    Ok(pool::build_rows(x.len(), factors.len(), |row, output| {
        vectorized(
            #[inline(always)]
            || {
                for (((output, x), factor), shift) in output.iter_mut().zip(&x[row]).zip(factors).zip(shifts) {
                    *output = x * factor + shift;
                }
            },
        );
    }))
}

/// The sum of `term` down each column of two matrices, in an order that depends on their shape alone.
fn column_sums([left, right]: [&[f32]; 2], width: usize, term: impl Fn(f32, f32) -> f32 + Sync) -> Vec<f32> {
    const ROWS_IN_A_TASK: usize = 64;
    let chunks = Vec::from_iter(left.chunks(ROWS_IN_A_TASK * width).zip(right.chunks(ROWS_IN_A_TASK * width)));
    let parts = pool::map(chunks.len(), |index| {
        let mut sums = vec![0.0; width];
        for (left, right) in chunks[index].0.chunks(width).zip(chunks[index].1.chunks(width)) {
            sums.iter_mut().zip(left).zip(right).for_each(|((sum, &left), &right)| *sum += term(left, right));
        }
        sums
    });
    (0..width).map(|column| parts.iter().map(|sums| sums[column]).sum()).collect()
}
