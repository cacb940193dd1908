//! The linear layer, with and without a low-rank update.

use std::sync::Arc;

use candle_core::{Result, Shape, Tensor, bail};

use super::backend::Backend;
use super::cpu::{
    Block, Floats, Left, Right, Start, Term, WeightView, math, multiply, pool, product, sum_outer_products,
};
use super::dropout::{Dropout, plain_dropout};
use super::graph::Gradients;
use super::norm::wide_dtype;
use super::precision::Precision;
use super::tape::{Fused, Input, Kept, keep};
use super::weight::{Weight, dense};
use super::{ending, lean};

/// The update `scale · B A` of a linear layer.
#[derive(Clone, Copy, Debug)]
pub struct LowRank<'a> {
    pub(super) a: &'a Tensor,
    pub(super) b: &'a Tensor,
    pub(super) scale: f64,
    pub(super) dropout: Option<Dropout>,
}

impl<'a> LowRank<'a> {
    /// An update from `a`, of `[rank, in]`, and `b`, of `[out, rank]`.
    pub fn new(a: &'a Tensor, b: &'a Tensor, scale: f64) -> Self {
        Self { a, b, scale, dropout: None }
    }

    /// Applies dropout to the update's input. The base's input stays whole.
    #[must_use]
    pub fn dropout(self, dropout: Option<Dropout>) -> Self {
        Self { dropout, ..self }
    }
}

/// `x Wᵀ + bias`, for `x` of `[.., in]`. The result has the type of `x`.
///
/// Only tracked arguments have their gradient computed, so a frozen weight costs nothing in the backward pass.
pub fn linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    linear_in(Precision::Exact, x, weight, bias)
}

/// [`linear`], with a `precision` for the weight.
pub(crate) fn linear_in(precision: Precision, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let (outputs, inputs, shape) = sizes(x, weight, bias)?;
    if x.elem_count() == 0 || outputs == 0 {
        return plain_linear(x, weight, bias);
    }
    // A weight that trains must be f32 too.
    if Backend::beside(weight, &[x, if weight.track_op() { weight } else { x }]) != Backend::Cpu {
        return add_trained(lean::linear(x, (weight, bias.filter(|bias| !bias.track_op())), shape.dims())?, bias);
    }
    let output = if is_skipped(x, weight, bias) {
        pool::zeros(shape.elem_count())
    } else {
        let (x, weight, bias) = (Floats::of(x)?, WeightView::of(weight), frozen(bias)?);
        let matrix = weight.matrix()?.in_integers(precision.is_integer());
        product(&[(Left::new(x.as_slice(), inputs), matrix.t())], bias.as_ref().map(Floats::as_slice))
    };
    let (stored, input) = (weight.detach(), weight.track_op().then(|| keep(x)));
    let op = Fused::new("linear", [x, weight], output, shape).rounded(precision.is_integer());
    let output = op.record(move |[x, weight], grad| {
        let (grad, stored) = (Floats::of(grad)?, WeightView::of(&stored));
        let (grad, matrix) = (grad.as_slice(), stored.matrix()?.in_integers(precision.is_integer()));
        let x_grad = input_gradient(x, inputs, &[(Left::new(grad, outputs), matrix)])?;
        let Some(input) = input.as_ref().map(|kept| kept()).transpose()? else { return Ok([x_grad, None]) };
        let input = Floats::of(&input)?;
        Ok([x_grad, weight.gradient(|| outer_products(grad, outputs, input.as_slice(), inputs))?])
    })?;
    ending::note_product(x, weight, &output);
    add_trained(output, bias)
}

/// `x Wᵀ + bias + scale · dropout(x) Aᵀ Bᵀ`, as one operation.
pub fn lora_linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, update: &LowRank<'_>) -> Result<Tensor> {
    lora_linear_in(Precision::Exact, x, weight, bias, update)
}

/// [`lora_linear`], with a `precision` for the weight.
pub(crate) fn lora_linear_in(
    precision: Precision,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    update: &LowRank<'_>,
) -> Result<Tensor> {
    fused_lora_linear(precision, x, (weight, bias), update, None)
}

/// The same with no bias, for a result that the backward pass computes again instead of keeping it.
pub(super) fn remade_lora_linear(
    precision: Precision,
    x: &Tensor,
    weight: &Tensor,
    update: &LowRank<'_>,
) -> Result<Tensor> {
    let LowRank { a, b, scale, dropout } = *update;
    let (input, frozen, a, b) = (keep(x), weight.detach(), a.detach(), b.detach());
    let remake =
        move || lora_linear_in(precision, &input()?, &frozen, None, &LowRank::new(&a, &b, scale).dropout(dropout));
    fused_lora_linear(precision, x, (weight, None), update, Some(Arc::new(remake)))
}

fn fused_lora_linear(
    precision: Precision,
    x: &Tensor,
    (weight, bias): (&Tensor, Option<&Tensor>),
    update: &LowRank<'_>,
    remake: Option<Kept>,
) -> Result<Tensor> {
    let LowRank { a, b, scale, dropout } = *update;
    if weight.track_op() || [x, weight, a, b].iter().any(|tensor| tensor.elem_count() == 0) {
        return plain_lora_linear(x, weight, bias, update);
    }
    let (outputs, inputs, shape) = sizes(x, weight, bias)?;
    let rank = a.dim(0)?;
    if a.dims() != [rank, inputs] || b.dims() != [outputs, rank] {
        bail!("factors of {:?} and {:?} do not fit a weight of [{outputs}, {inputs}]", a.dims(), b.dims());
    }
    dropout.map(Dropout::check).transpose()?;
    if Backend::beside(weight, &[x, a, b]) != Backend::Cpu {
        let base = (weight, bias.filter(|bias| !bias.track_op()));
        return add_trained(lean::lora_linear(x, base, ([a, b], scale, dropout), shape.dims())?, bias);
    }

    let is_skipped = is_skipped(x, weight, bias);
    let (output, hidden) = {
        let (x, a, b) = (Floats::of(x)?, Floats::of(a)?, Floats::of(b)?);
        let (weight, bias) = (WeightView::of(weight), frozen(bias)?);
        let dropped = dropout.map(|mask| mask.apply(x.as_slice()));
        let input = Left::new(dropped.as_deref().unwrap_or(x.as_slice()), inputs);
        let mut hidden = product(&[(input, Right::new(a.as_slice(), inputs).t())], None);
        math::scale(&mut hidden, scale as f32);
        let base = (Left::new(x.as_slice(), inputs), weight.matrix()?.in_integers(precision.is_integer()).t());
        let update = (Left::new(&hidden, rank), Right::new(b.as_slice(), rank).t());
        let bias = bias.as_ref().map(Floats::as_slice);
        (if is_skipped { pool::zeros(shape.elem_count()) } else { product(&[base, update], bias) }, hidden)
    };
    let factors = [a.detach(), b.detach()];
    let (input, scale) = (keep(x), scale as f32);
    let saved = Saved { input, weight: weight.clone(), precision, factors, hidden, scale, dropout };
    let mut op = Fused::new("lora-linear", [x, a, b], output, shape).rounded(precision.is_integer());
    if let Some(remake) = remake {
        op = op.remade_by(move || remake());
    }
    let output = op.record(move |inputs, grad| saved.backward(inputs, grad))?;
    ending::note_product(x, weight, &output);
    add_trained(output, bias)
}

/// A bias that trains is added apart, so the result would not be zero.
fn is_skipped(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> bool {
    !bias.is_some_and(Tensor::track_op) && ending::is_skipped(x, weight)
}

/// What the backward pass of [`lora_linear`] needs.
struct Saved {
    input: Kept,
    weight: Tensor,
    precision: Precision,
    factors: [Tensor; 2],
    /// `scale · dropout(x) Aᵀ`.
    hidden: Vec<f32>,
    scale: f32,
    dropout: Option<Dropout>,
}

impl Saved {
    fn backward(&self, [x, a, b]: &[Input; 3], grad: &Tensor) -> Gradients<3> {
        let (input, [down, up]) = ((self.input)()?, &self.factors);
        let ((rank, inputs), outputs) = (down.dims2()?, up.dim(0)?);
        let (grad, input, down, up) = (Floats::of(grad)?, Floats::of(&input)?, Floats::of(down)?, Floats::of(up)?);
        let (grad, input, weight) = (grad.as_slice(), input.as_slice(), WeightView::of(&self.weight));

        let mut hidden_grad = product(&[(Left::new(grad, outputs), Right::new(up.as_slice(), rank))], None);
        math::scale(&mut hidden_grad, self.scale);
        let b_grad = b.gradient(|| outer_products(grad, outputs, &self.hidden, rank))?;
        let a_grad = a.gradient(|| {
            let dropped = self.dropout.map(|mask| mask.apply(input));
            outer_products(&hidden_grad, rank, dropped.as_deref().unwrap_or(input), inputs)
        })?;

        let base = (Left::new(grad, outputs), weight.matrix()?.in_integers(self.precision.is_integer()));
        let update = (Left::new(&hidden_grad, rank), Right::new(down.as_slice(), inputs));
        let x_grad = match self.dropout {
            None => input_gradient(x, inputs, &[base, update])?,
            Some(mask) => x.gradient(|| {
                let mut x_grad = mask.apply(&product(&[update], None));
                multiply(Block::new(&mut x_grad, input.len() / inputs, inputs, inputs), Start::Output, &[base]);
                x_grad
            })?,
        };
        Ok([x_grad, a_grad, b_grad])
    }
}

/// The sum of `terms`, which is `width` wide. Layers that read one input, as `q`, `k` and `v` do, share one buffer.
fn input_gradient(x: &Input, width: usize, terms: &[Term<'_>]) -> Result<Option<Tensor>> {
    x.gradient_or_add(
        || product(terms, None),
        |sum| {
            let rows = sum.len() / width;
            multiply(Block::new(sum, rows, width, width), Start::Output, terms);
        },
    )
}

/// `leftᵀ · right`, for row-major matrices with as many rows.
pub(super) fn outer_products(left: &[f32], left_width: usize, right: &[f32], right_width: usize) -> Vec<f32> {
    let (left_matrix, right_matrix) = ((left, left_width), (right, right_width));
    let (narrow, wide) =
        if left_width <= right_width { (left_matrix, right_matrix) } else { (right_matrix, left_matrix) };
    if let Some(sums) = sum_outer_products(narrow, wide, left_width > right_width) {
        return sums;
    }
    if left_width <= right_width {
        return product(&[(Left::new(left, left_width).t(), Right::new(right, right_width))], None);
    }
    // The left operand is read down its columns, which only suits the cache when it is the narrow one.
    let transposed = outer_products(right, right_width, left, left_width);
    let mut output = vec![0.0; transposed.len()];
    for (index, row) in output.chunks_exact_mut(right_width).enumerate() {
        row.iter_mut().zip(transposed.chunks_exact(left_width)).for_each(|(out, column)| *out = column[index]);
    }
    output
}

/// The layer's outputs and inputs, and the shape of its result.
pub(super) fn sizes(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<(usize, usize, Shape)> {
    let (outputs, inputs) = Weight::of(weight).dims()?;
    let Some((_, batch)) = x.dims().split_last().filter(|(width, _)| **width == inputs) else {
        bail!("a linear layer with {inputs} inputs was given a tensor of {:?}", x.dims());
    };
    if let Some(bias) = bias.filter(|bias| bias.elem_count() != outputs) {
        bail!("a linear layer with {outputs} outputs has a bias of {:?}", bias.dims());
    }
    Ok((outputs, inputs, Shape::from([batch, &[outputs]].concat())))
}

/// A bias that the product can start from, because it needs no gradient.
pub(super) fn frozen(bias: Option<&Tensor>) -> Result<Option<Floats<'_>>> {
    bias.filter(|bias| !bias.track_op()).map(Floats::of).transpose()
}

fn add_trained(output: Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    add_bias(output, bias.filter(|bias| bias.track_op()))
}

fn add_bias(output: Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    match bias {
        Some(bias) => output.broadcast_add(&bias.to_dtype(output.dtype())?),
        None => Ok(output),
    }
}

/// The reference implementation of [`linear`](super::linear()).
pub fn plain_linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let (_, inputs, shape) = sizes(x, weight, bias)?;
    let rows = x.dims()[..x.rank() - 1].iter().product::<usize>();
    let weight = dense(weight, x.dtype())?.contiguous()?;
    add_bias(x.reshape((rows, inputs))?.contiguous()?.matmul(&weight.t()?)?.reshape(shape)?, bias)
}

/// The reference implementation of [`lora_linear`](super::lora_linear). The update is computed in the type of its
/// factors.
pub fn plain_lora_linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, update: &LowRank<'_>) -> Result<Tensor> {
    let LowRank { a, b, scale, dropout } = *update;
    let input = x.to_dtype(a.dtype())?;
    let input = dropout.map_or_else(|| Ok(input.clone()), |mask| plain_dropout(&input, mask))?;
    let update = plain_linear(&(plain_linear(&input, a, None)? * scale)?, b, None)?;
    let wide = wide_dtype(x);
    (plain_linear(x, weight, bias)?.to_dtype(wide)? + update.to_dtype(wide)?)?.to_dtype(x.dtype())
}
