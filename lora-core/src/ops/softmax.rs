//! Softmax, and attention over padded batches with a mask of the caller's.

use candle_core::{D, Result, Tensor, bail};

use super::backend::Backend;
use super::cpu::{Floats, math, pool, vectorized, vectorized_with};
use super::norm::wide_dtype;
use super::tape::Fused;

/// Softmax over the last dimension. It stands in for `candle_nn::ops::softmax_last_dim`, which drops the gradient.
pub fn softmax_last_dim(x: &Tensor) -> Result<Tensor> {
    if Backend::of(&[x]) != Backend::Cpu {
        let op = Fused::of_tensor("softmax", [x], plain_softmax_last_dim(&x.detach())?);
        return op.record_keeping_result(|[x], probabilities, grad| {
            Ok([x.tensor(|| softmax_gradient(probabilities, grad))?])
        });
    }
    let width = x.dim(D::Minus1)?;
    let output = {
        let logits = Floats::of(x)?;
        let logits = logits.as_slice();
        pool::build_rows(logits.len(), width, |row, output| {
            output.copy_from_slice(&logits[row]);
            vectorized_with(
                #[inline(always)]
                |fma| math::softmax(fma, output),
            );
        })
    };
    Fused::new("softmax", [x], output, x.shape()).record_keeping_result(move |[x], probabilities, grad| {
        let (probabilities, grad) = (Floats::of(probabilities)?, Floats::of(grad)?);
        let (probabilities, grad) = (probabilities.as_slice(), grad.as_slice());
        let x_grad = pool::build_rows(grad.len(), width, |row, output| {
            let (probabilities, grad) = (&probabilities[row.clone()], &grad[row]);
            vectorized(
                #[inline(always)]
                || {
                    let expected = math::dot(probabilities, grad);
                    for ((output, probability), grad) in output.iter_mut().zip(probabilities).zip(grad) {
                        *output = probability * (grad - expected);
                    }
                },
            );
        });
        Ok([x.gradient(|| x_grad)?])
    })
}

/// The logits' gradient, in the wide type.
pub(super) fn softmax_gradient(probabilities: &Tensor, grad: &Tensor) -> Result<Tensor> {
    let (probabilities, grad) = (probabilities.to_dtype(wide_dtype(grad))?, grad.to_dtype(wide_dtype(grad))?);
    grad.broadcast_sub(&(&probabilities * &grad)?.sum_keepdim(D::Minus1)?)? * probabilities
}

/// The reference implementation of [`softmax_last_dim`](super::softmax_last_dim).
pub fn plain_softmax_last_dim(x: &Tensor) -> Result<Tensor> {
    let wide = x.to_dtype(wide_dtype(x))?;
    let weights = wide.broadcast_sub(&wide.detach().max_keepdim(D::Minus1)?)?.exp()?;
    weights.broadcast_div(&weights.sum_keepdim(D::Minus1)?)?.to_dtype(x.dtype())
}

/// `softmax(q kᵀ · scale + mask) v` over `[batch, heads, length, dim]`, with fewer key heads if they are shared.
///
/// It stands in for `candle_nn::ops::sdpa`, which drops the gradient. A `softcapping` other than 1 bounds the
/// scores with `tanh`. This holds all the scores at once; [`Attention`](super::Attention) does not.
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    let (queries, keys) = (q.dims4()?.2, k.dims4()?.2);
    let causal = do_causal.then(|| additive_mask(queries, keys, q, |query, key| key + queries <= query + keys));
    let causal = causal.transpose()?;
    let masks: Vec<_> = mask.into_iter().chain(&causal).collect();
    attend(q, k, v, &masks, scale, (softcapping != 1.0).then_some(softcapping))
}

/// [`sdpa`] with any number of additive masks.
pub(super) fn attend(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    masks: &[&Tensor],
    scale: f32,
    softcap: Option<f32>,
) -> Result<Tensor> {
    mix(&attention_weights(q, k, masks, scale, softcap)?, v)
}

/// `[batch, heads, queries, keys]`.
pub(super) fn attention_weights(
    q: &Tensor,
    k: &Tensor,
    masks: &[&Tensor],
    scale: f32,
    softcap: Option<f32>,
) -> Result<Tensor> {
    let ((batch, heads, queries, dim), (_, kv_heads, keys, _)) = (q.dims4()?, k.dims4()?);
    if kv_heads == 0 || !heads.is_multiple_of(kv_heads) {
        bail!("{heads} query heads cannot share {kv_heads} key heads evenly");
    }
    // The queries of the heads that share a key head form one tall matrix, so keys need no repeating.
    let tall = heads / kv_heads * queries;
    let scores = q.reshape((batch, kv_heads, tall, dim))?.matmul(&k.contiguous()?.t()?)?;
    let mut scores = (scores.reshape((batch, heads, queries, keys))?.to_dtype(wide_dtype(q))? * f64::from(scale))?;
    if let Some(cap) = softcap.map(f64::from) {
        scores = ((scores / cap)?.tanh()? * cap)?;
    }
    for mask in masks {
        scores = scores.broadcast_add(&mask.to_dtype(scores.dtype())?)?;
    }
    softmax_last_dim(&scores)
}

/// Each query's sum of the values, by its weights.
pub(super) fn mix(weights: &Tensor, v: &Tensor) -> Result<Tensor> {
    let ((batch, heads, queries, keys), kv_heads) = (weights.dims4()?, v.dim(1)?);
    let weights = weights.to_dtype(v.dtype())?.reshape((batch, kv_heads, heads / kv_heads * queries, keys))?;
    weights.matmul(&v.contiguous()?)?.reshape((batch, heads, queries, v.dim(3)?))
}

/// Zero where a query sees a key and minus infinity elsewhere, on the device of `like`.
pub(super) fn additive_mask(
    queries: usize,
    keys: usize,
    like: &Tensor,
    sees: impl Fn(usize, usize) -> bool,
) -> Result<Tensor> {
    let entries = (0..queries * keys).map(|at| if sees(at / keys, at % keys) { 0.0 } else { f32::NEG_INFINITY });
    Tensor::from_vec(entries.collect(), (queries, keys), like.device())
}
