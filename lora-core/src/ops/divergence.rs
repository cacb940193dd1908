//! The KL divergence between a student's and a teacher's distributions, alone and fused with their output heads.

use std::ops::Range;

use candle_core::{D, DType, Result, Tensor, Var, bail};

use super::backend::Backend;
use super::cpu::{Floats, math, pool, vectorized_with};
use super::graph::{grad_enabled, no_grad};
use super::norm::wide_dtype;
use super::recompute::recompute;
use super::tape::Fused;

/// Which distribution a divergence is the expectation under.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Divergence {
    /// KL(teacher ‖ student): the student is to cover all that the teacher may say.
    Forward,
    /// KL(student ‖ teacher): it is to say nothing that the teacher would not.
    Reverse,
}

/// The mean over the rows of the divergence between the softmaxes of `logits` and of `teacher`, both `[rows, classes]`.
/// The teacher gets no gradient.
pub fn kl_divergence(logits: &Tensor, teacher: &Tensor, direction: Divergence) -> Result<Tensor> {
    let ((rows, classes), teacher) = (logits.dims2()?, &teacher.detach());
    if teacher.dims() != logits.dims() || rows * classes == 0 {
        bail!("a divergence needs logits of one shape, and some; got {:?} and {:?}", logits.dims(), teacher.dims());
    }
    if Backend::of(&[logits, teacher]) != Backend::Cpu {
        return plain_kl_divergence(logits, teacher, direction);
    }
    let (mut grad, mut losses) = (pool::zeros(rows * classes), vec![0.0; rows]);
    {
        let (own, other) = (Floats::of(logits)?, Floats::of(teacher)?);
        let each = own.as_slice().chunks(classes).zip(other.as_slice().chunks(classes));
        pool::for_each(each.zip(grad.chunks_mut(classes)).zip(&mut losses), |(((own, other), grad), loss)| {
            *loss = pool::with_scratch([classes], |[scratch]| of_row([own, other], direction, [grad, scratch]));
        });
    }
    let mean = losses.iter().sum::<f64>() / rows as f64;
    Fused::new("divergence", [logits], vec![mean as f32], ()).record(move |[logits], upstream| {
        let factor = upstream.to_scalar::<f32>()? / rows as f32;
        Ok([logits.gradient(|| {
            let [scaled] = pool::map_elements([&grad[..]], |_, [value]| [value * factor]);
            scaled
        })?])
    })
}

/// One row's divergence. Its gradient is left in `grad`.
fn of_row([own, other]: [&[f32]; 2], direction: Divergence, [grad, of_other]: [&mut [f32]; 2]) -> f64 {
    grad.copy_from_slice(own);
    of_other.copy_from_slice(other);
    vectorized_with(
        #[inline(always)]
        |fma| {
            // The log-probabilities differ by what the logits do, less this.
            let shift = math::softmax(fma, grad) - math::softmax(fma, of_other);
            let gaps = || own.iter().zip(other).map(|(own, other)| f64::from(own - other) - shift);
            let mean_gap =
                |weights: &[f32]| weights.iter().zip(gaps()).map(|(&it, gap)| f64::from(it) * gap).sum::<f64>();
            if direction == Divergence::Forward {
                grad.iter_mut().zip(&*of_other).for_each(|(own, other)| *own -= other);
                return -mean_gap(of_other);
            }
            let loss = mean_gap(grad);
            grad.iter_mut().zip(gaps()).for_each(|(own, gap)| *own *= (gap - loss) as f32);
            loss
        },
    )
}

/// The reference implementation of [`kl_divergence`](super::kl_divergence).
pub fn plain_kl_divergence(logits: &Tensor, teacher: &Tensor, direction: Divergence) -> Result<Tensor> {
    let log_probs = |logits: &Tensor| {
        let logits = logits.to_dtype(wide_dtype(logits))?;
        let shifted = logits.broadcast_sub(&logits.detach().max_keepdim(D::Minus1)?)?;
        shifted.broadcast_sub(&shifted.exp()?.sum_keepdim(D::Minus1)?.log()?)
    };
    let (own, other) = (log_probs(logits)?, log_probs(&teacher.detach())?);
    let (first, second) = if direction == Divergence::Forward { (other, own) } else { (own, other) };
    (first.exp()? * (first - second)?)?.sum(D::Minus1)?.mean_all()
}

/// The mean of a `loss` of the logits for `hidden`, of which only `chunk` rows exist at a time. `loss` gives the function
/// for some rows, which uses the head's variables in `params`.
///
/// A frozen head takes each chunk's gradient at once, so that neither head runs twice.
pub(crate) fn mean_in_chunks<F: Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static>(
    hidden: &Tensor,
    (chunk, params): (usize, &[Tensor]),
    loss: impl Fn(Range<usize>) -> F,
) -> Result<Tensor> {
    let (rows, mut sum, mut grads) = (hidden.dim(0)?, Tensor::zeros((), DType::F32, hidden.device())?, Vec::new());
    let (chunk, is_frozen) = (rows.div_ceil(rows.div_ceil(chunk).max(1)).max(1), params.is_empty());
    for range in (0..rows).step_by(chunk).map(|start| start..rows.min(start + chunk)) {
        let (own, share) = (hidden.narrow(0, range.start, range.len())?, range.len() as f64 / rows as f64);
        let part = match is_frozen && grad_enabled() && hidden.track_op() {
            true => {
                let leaf = Var::from_tensor(&own.detach())?;
                let part = loss(range)(&leaf)?;
                let grad =
                    part.backward()?.remove(&leaf).map_or_else(|| leaf.zeros_like(), |grad| Ok(grad.detach()))?;
                grads.push((grad * share)?);
                part.detach()
            }
            false if is_frozen => no_grad(|| loss(range)(&own))?,
            false => recompute(&own, params, loss(range))?,
        };
        sum = (sum + (part.to_dtype(DType::F32)? * share)?)?;
    }
    if grads.is_empty() {
        return Ok(sum);
    }
    let grad = Tensor::cat(&grads, 0)?;
    Fused::of_tensor("head-divergence", [hidden], sum).record(move |[hidden], upstream| {
        Ok([hidden.tensor(|| grad.broadcast_mul(&upstream.to_dtype(grad.dtype())?))?])
    })
}
