//! Cross-entropy and log-probabilities, alone and fused with the output head.

use candle_core::{D, DType, Result, Tensor, bail};

use super::backend::Backend;
use super::cpu::{self, Floats, WeightView, math, pool, vectorized_with};
use super::dropout::dropout;
use super::graph::{Apply, Node};
use super::head::{Head, Rows};
use super::linear::{LowRank, frozen, linear, plain_linear, sizes};
use super::norm::wide_dtype;
use super::precision::Precision;
use super::recompute::recompute;
use super::softmax::plain_softmax_last_dim;
use super::tape::Fused;

/// How many logits a head holds at a time, if no kernel takes it.
const LOGITS_PER_CHUNK: usize = 1 << 22;
/// With fewer rows, reading the weight again for each chunk would take most of the time.
const LEAST_CHUNK_ROWS: usize = 128;

/// How many rows a head of so many `classes` takes at a time.
pub(crate) fn chunk_rows(classes: usize) -> usize {
    (LOGITS_PER_CHUNK / classes.max(1)).max(LEAST_CHUNK_ROWS)
}

/// What is wanted of some rows' targets.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Scoring {
    MeanLoss,
    LogProbs,
}

/// The mean of `-log softmax(logits)[target]`, for `logits` of `[rows, classes]` and integer `targets` of `[rows]`.
pub fn cross_entropy(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    Scoring::MeanLoss.of_logits(logits, targets)
}

/// [`cross_entropy`] of [`linear`](super::linear()), for `hidden` of `[rows, in]`.
///
/// With a frozen head it works through the logits a tile at a time, and keeps only the gradient of `hidden`.
pub fn linear_cross_entropy(
    hidden: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    targets: &Tensor,
) -> Result<Tensor> {
    Scoring::MeanLoss.of_linear(hidden, weight, bias, targets)
}

/// Each target's log-probability under [`linear`](super::linear()), `[rows]`, for `hidden` of `[rows, in]`.
///
/// With a frozen head it never holds the logits. For a head with adapters, call [`Adapted::log_probs`](crate::Adapted::log_probs).
pub fn linear_log_probs(hidden: &Tensor, weight: &Tensor, bias: Option<&Tensor>, targets: &Tensor) -> Result<Tensor> {
    Scoring::LogProbs.of_linear(hidden, weight, bias, targets)
}

/// `cap · tanh(logits / cap)`.
pub(crate) fn capped(logits: Tensor, cap: Option<f64>) -> Result<Tensor> {
    let Some(cap) = cap else { return Ok(logits) };
    (logits / cap)?.tanh()? * cap
}

/// Scores a frozen head that may have a low-rank update and a [cap](capped), or gives `None` if the kernel does not apply.
pub(crate) fn score_head(
    (scoring, precision): (Scoring, Precision),
    hidden: &Tensor,
    (weight, bias): (&Tensor, Option<&Tensor>),
    (update, cap): (Option<&LowRank<'_>>, Option<f64>),
    targets: &Tensor,
) -> Result<Option<Tensor>> {
    let is_frozen = !weight.track_op() && !bias.is_some_and(Tensor::track_op);
    let operands = Vec::from_iter(update.iter().flat_map(|update| [update.a, update.b]).chain([hidden]));
    // The gradient of `B` is summed over the rows before their weights are known.
    let sums_early = scoring == Scoring::LogProbs && update.is_some_and(|update| update.b.track_op());
    if sums_early || Backend::beside(weight, &operands) != Backend::Cpu || !weight.is_contiguous() || !is_frozen {
        return Ok(None);
    }
    let ((classes, width, _), (rows, _)) = (sizes(hidden, weight, bias)?, hidden.dims2()?);
    let targets = checked_targets(targets, rows, classes)?;
    let (reduced, up) = match update {
        Some(&LowRank { a, b, scale, dropout: mask }) => {
            let input = mask.map_or_else(|| Ok(hidden.clone()), |mask| dropout(hidden, mask))?;
            ((linear(&input, a, None)? * scale)?, b.clone())
        }
        None => (cpu::tensor(Vec::new(), (rows, 0))?, cpu::tensor(Vec::new(), (classes, 0))?),
    };
    let (inputs, rank) = ([hidden, &reduced, &up], reduced.dim(1)?);
    if up.dims() != [classes, rank] {
        bail!("a factor of {:?} does not fit a head of {classes} classes and rank {rank}", up.dims());
    }
    let scored = {
        let (hidden, reduced, up) = (Floats::of(hidden)?, Floats::of(&reduced)?, Floats::of(&up)?);
        let (weight, bias) = (WeightView::of(weight), frozen(bias)?);
        let (weight, bias) =
            (weight.matrix()?.in_integers(precision.is_integer()), bias.as_ref().map(Floats::as_slice));
        let needs_gradient = inputs.iter().any(|input| input.track_op());
        let cap = cap.map(|cap| cap as f32);
        let head = Head { weight, bias, up: up.as_slice(), classes, width, rank, cap, needs_gradient };
        head.score(Rows { hidden: hidden.as_slice(), reduced: reduced.as_slice(), targets: &targets })
    };
    scoring.record(inputs, &scored.losses, [scored.hidden, scored.reduced, scored.up]).map(Some)
}

/// The reference implementation of [`cross_entropy`](super::cross_entropy).
pub fn plain_cross_entropy(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    plain_losses(logits, targets)?.mean_all()
}

fn plain_losses(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    let (rows, classes) = logits.dims2()?;
    let targets = Tensor::from_vec(checked_targets(targets, rows, classes)?, (rows, 1), logits.device())?;
    let logits = logits.to_dtype(wide_dtype(logits))?;
    let shifted = logits.broadcast_sub(&logits.detach().max_keepdim(D::Minus1)?)?;
    (shifted.exp()?.sum_keepdim(D::Minus1)?.log()? - shifted.gather(&targets, 1)?)?.squeeze(1)
}

/// Keeps nothing but the logits.
fn lean_losses(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    let (losses, kept) = (plain_losses(&logits.detach(), targets)?, logits.detach());
    let targets = targets.to_device(logits.device())?.to_dtype(DType::U32)?.contiguous()?.unsqueeze(1)?;
    Fused::of_tensor("cross-entropy", [logits], losses).record(move |[logits], grad| {
        let grad = grad.contiguous()?.unsqueeze(1)?;
        let expected = || plain_softmax_last_dim(&kept.to_dtype(grad.dtype())?)?.broadcast_mul(&grad);
        Ok([logits.tensor(|| expected()?.scatter_add(&targets, &grad.neg()?, 1))?])
    })
}

/// The reference implementation of [`linear_log_probs`](super::linear_log_probs).
pub fn plain_linear_log_probs(
    hidden: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    targets: &Tensor,
) -> Result<Tensor> {
    plain_losses(&plain_linear(hidden, weight, bias)?, targets)?.neg()
}

/// The reference implementation of [`linear_cross_entropy`](super::linear_cross_entropy).
pub fn plain_linear_cross_entropy(
    hidden: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    targets: &Tensor,
) -> Result<Tensor> {
    plain_cross_entropy(&plain_linear(hidden, weight, bias)?, targets)
}

fn checked_targets(targets: &Tensor, rows: usize, classes: usize) -> Result<Vec<u32>> {
    if rows == 0 || targets.dims() != [rows] || !targets.dtype().is_int() {
        bail!("cross-entropy over {rows} rows needs an integer target for each, and at least one; got {targets:?}");
    }
    let class = |target: i64| match u32::try_from(target) {
        Ok(class) if (class as usize) < classes => Ok(class),
        _ => bail!("target {target} is not one of the {classes} classes; leave out the rows that have no target"),
    };
    targets.to_dtype(DType::I64)?.to_vec1()?.into_iter().map(class).collect()
}

/// The loss of each row of `logits`, which becomes the gradient of that.
fn score(logits: &mut [f32], classes: usize, targets: &[u32]) -> Vec<f64> {
    let mut losses = vec![0.0; targets.len()];
    pool::for_each(logits.chunks_mut(classes).zip(targets).zip(&mut losses), |((row, &target), loss)| {
        let chosen = f64::from(row[target as usize]);
        let normaliser = vectorized_with(
            #[inline(always)]
            |fma| math::softmax(fma, row),
        );
        *loss = normaliser - chosen;
        row[target as usize] -= 1.0;
    });
    losses
}

impl Scoring {
    pub(crate) fn of_logits(self, logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
        if Backend::of(&[logits]) != Backend::Cpu {
            let losses = lean_losses(logits, targets)?;
            return if self == Self::MeanLoss { losses.mean_all() } else { losses.neg() };
        }
        let (rows, classes) = logits.dims2()?;
        let targets = checked_targets(targets, rows, classes)?;
        let mut grad = Floats::of(logits)?.as_slice().to_vec();
        let losses = score(&mut grad, classes, &targets);
        self.record([logits], &losses, [grad])
    }

    fn of_linear(self, hidden: &Tensor, weight: &Tensor, bias: Option<&Tensor>, targets: &Tensor) -> Result<Tensor> {
        let fused = score_head((self, Precision::Exact), hidden, (weight, bias), (None, None), targets)?;
        let head = || {
            let (weight, bias) = (weight.clone(), bias.cloned());
            move |hidden: &Tensor| linear(hidden, &weight, bias.as_ref())
        };
        fused.map_or_else(|| self.in_chunks((hidden, targets), chunk_rows(weight.dim(0)?), &[], head), Ok)
    }

    /// Makes the logits of `chunk` rows at a time, and again in the backward pass. `head` gives the function for each
    /// chunk, which uses the variables in `params`.
    pub(crate) fn in_chunks<F: Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static>(
        self,
        (hidden, targets): (&Tensor, &Tensor),
        chunk: usize,
        params: &[Tensor],
        head: impl Fn() -> F,
    ) -> Result<Tensor> {
        let (rows, _) = hidden.dims2()?;
        if rows <= chunk || targets.dims() != [rows] {
            return self.of_logits(&head()(hidden)?, targets);
        }
        let part = |start: usize| {
            let length = chunk.min(rows - start);
            let (logits, targets) = (head(), targets.narrow(0, start, length)?);
            let part = recompute(&hidden.narrow(0, start, length)?, params, move |hidden: &Tensor| {
                self.of_logits(&logits(hidden)?, &targets)
            })?;
            if self == Self::MeanLoss { (part * (length as f64 / rows as f64))?.unsqueeze(0) } else { Ok(part) }
        };
        let parts = Tensor::cat(&(0..rows).step_by(chunk).map(part).collect::<Result<Vec<_>>>()?, 0)?;
        if self == Self::MeanLoss { parts.sum_all() } else { Ok(parts) }
    }

    /// The result for `losses`, given the gradient of their sum with respect to each input.
    fn record<const N: usize>(self, inputs: [&Tensor; N], losses: &[f64], grads: [Vec<f32>; N]) -> Result<Tensor>
    where
        Node<N>: Apply<N>,
    {
        let rows = losses.len();
        let (fused, divisor) = match self {
            Self::MeanLoss => {
                let mean = losses.iter().sum::<f64>() / rows as f64;
                (Fused::new("cross-entropy", inputs, vec![mean as f32], ()), rows as f32)
            }
            Self::LogProbs => {
                (Fused::new("log-probs", inputs, losses.iter().map(|&loss| -loss as f32).collect(), rows), -1.0)
            }
        };
        fused.record(move |inputs, upstream| {
            let (upstream, mut scaled) = (upstream.flatten_all()?.to_vec1::<f32>()?, [const { None }; N]);
            for ((scaled, input), grad) in scaled.iter_mut().zip(inputs).zip(&grads) {
                *scaled = input.gradient(|| {
                    let parts = grad.chunks((grad.len() / upstream.len()).max(1)).zip(&upstream);
                    parts.flat_map(|(part, upstream)| part.iter().map(move |it| it * (upstream / divisor))).collect()
                })?;
            }
            Ok(scaled)
        })
    }
}
