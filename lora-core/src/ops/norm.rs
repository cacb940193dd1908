//! RMS and layer normalisation over the last dimension.

use candle_core::{D, DType, Result, Tensor, bail};

use super::backend::Backend;
use super::cpu::{Floats, math, pool, prefetch, vectorized};
use super::tape::Fused;

/// `x / √(mean(x²) + eps) · weight`. It stands in for `candle_nn::ops::rms_norm`, which drops the gradient.
pub fn rms_norm(x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
    Norm { centred: false, eps }.fused(x, weight, None)
}

/// `(x - mean) / √(variance + eps) · weight + bias`. It stands in for `candle_nn::ops::layer_norm`, which drops
/// the gradient.
pub fn layer_norm(x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<Tensor> {
    Norm { centred: true, eps }.fused(x, weight, Some(bias))
}

/// The reference implementation of [`rms_norm`](super::rms_norm).
pub fn plain_rms_norm(x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
    Norm { centred: false, eps }.plain(x, weight, None)
}

/// The reference implementation of [`layer_norm`](super::layer_norm).
pub fn plain_layer_norm(x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<Tensor> {
    Norm { centred: true, eps }.plain(x, weight, Some(bias))
}

/// The type that statistics of `x` are computed in: half precision is too coarse for a sum.
pub(super) fn wide_dtype(x: &Tensor) -> DType {
    if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 }
}

#[derive(Clone, Copy)]
struct Norm {
    centred: bool,
    eps: f32,
}

impl Norm {
    /// `x` in the wide type before the weight, and what each row was divided by.
    fn standardised(self, x: &Tensor) -> Result<(Tensor, Tensor)> {
        let wide = self.less_mean(x.to_dtype(wide_dtype(x))?)?;
        let deviation = (wide.sqr()?.mean_keepdim(D::Minus1)? + f64::from(self.eps))?.sqrt()?;
        Ok((wide.broadcast_div(&deviation)?, deviation))
    }

    fn less_mean(self, x: Tensor) -> Result<Tensor> {
        if self.centred { x.broadcast_sub(&x.mean_keepdim(D::Minus1)?) } else { Ok(x) }
    }

    /// For frozen parameters, on any device.
    fn lean(self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let (input, weight) = (x.detach(), weight.clone());
        let again = (input.clone(), weight.clone(), bias.cloned());
        let op = Fused::of_tensor("norm", [x], self.plain(&input, &weight, bias)?);
        op.remade_by(move || self.plain(&again.0, &again.1, again.2.as_ref())).record(move |[x], grad| {
            let (unit, deviation) = self.standardised(&input)?;
            let grad = grad.to_dtype(unit.dtype())?.broadcast_mul(&weight.to_dtype(unit.dtype())?)?;
            let along_row = unit.broadcast_mul(&(&grad * &unit)?.mean_keepdim(D::Minus1)?)?;
            Ok([x.tensor(|| (self.less_mean(grad)? - along_row)?.broadcast_div(&deviation))?])
        })
    }

    fn plain(self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let (wide, _) = self.standardised(x)?;
        let mut output = wide.broadcast_mul(&weight.to_dtype(wide.dtype())?)?;
        if let Some(bias) = bias {
            output = output.broadcast_add(&bias.to_dtype(wide.dtype())?)?;
        }
        output.to_dtype(x.dtype())
    }

    fn fused(self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let width = x.dim(D::Minus1)?;
        let parameters = || std::iter::once(weight).chain(bias);
        if let Some(misfit) = parameters().find(|parameter| parameter.elem_count() != width) {
            bail!("a norm of size {:?} was given a tensor of {:?}", misfit.dims(), x.dims());
        }
        if parameters().any(Tensor::track_op) {
            return self.plain(x, weight, bias);
        }
        if Backend::of(&[x]) != Backend::Cpu {
            return self.lean(x, weight, bias);
        }
        let output = {
            let (x, weight, bias) = (Floats::of(x)?, Floats::of(weight)?, bias.map(Floats::of).transpose()?);
            let (x, weight, bias) = (x.as_slice(), weight.as_slice(), bias.as_ref().map(Floats::as_slice));
            pool::build_rows(x.len(), width, |row, output| {
                vectorized(
                    #[inline(always)]
                    || self.forward(&x[row], weight, bias, output),
                );
            })
        };
        let (input, weight) = (x.detach(), weight.clone());
        let again = (input.clone(), weight.clone(), bias.cloned());
        let op = Fused::new("norm", [x], output, x.shape());
        op.remade_by(move || self.fused(&again.0, &again.1, again.2.as_ref())).record(move |[x], grad| {
            let (input, weight, grad) = (Floats::of(&input)?, Floats::of(&weight)?, Floats::of(grad)?);
            let (input, weight, grad) = (input.as_slice(), weight.as_slice(), grad.as_slice());
            let backward = |earlier: Option<&[f32]>| {
                pool::build_rows(input.len(), width, |row, output| {
                    let earlier = earlier.map_or(&[][..], |earlier| &earlier[row.clone()]);
                    vectorized(
                        #[inline(always)]
                        || {
                            prefetch(earlier.as_ptr(), earlier.len());
                            self.backward(&input[row.clone()], weight, &grad[row], output);
                            output.iter_mut().zip(earlier).for_each(|(output, earlier)| *output += earlier);
                        },
                    );
                })
            };
            Ok([x.gradient_with_earlier(backward)?])
        })
    }

    /// A row's centre, and one over its deviation from it.
    #[inline(always)]
    fn statistics(self, x: &[f32]) -> (f32, f32) {
        let mean = if self.centred { math::sum(x) / x.len() as f32 } else { 0.0 };
        let variance = math::sum_of(x, x, |x, _| (x - mean) * (x - mean)) / x.len() as f32;
        (mean, (variance + self.eps).sqrt().recip())
    }

    #[inline(always)]
    fn forward(self, x: &[f32], weight: &[f32], bias: Option<&[f32]>, output: &mut [f32]) {
        let (mean, gain) = self.statistics(x);
        for ((output, x), weight) in output.iter_mut().zip(x).zip(weight) {
            *output = (x - mean) * gain * weight;
        }
        for (output, bias) in output.iter_mut().zip(bias.unwrap_or_default()) {
            *output += bias;
        }
    }

    #[inline(always)]
    fn backward(self, x: &[f32], weight: &[f32], grad: &[f32], output: &mut [f32]) {
        let (mean, gain) = self.statistics(x);
        for ((output, grad), weight) in output.iter_mut().zip(grad).zip(weight) {
            *output = grad * weight;
        }
        // Normalising hides any change along the row itself, and centring any change of its mean.
        let along_mean = if self.centred { math::sum(output) / x.len() as f32 } else { 0.0 };
        let along_row = math::sum_of(output, x, |grad, x| grad * (x - mean)) * gain * gain / x.len() as f32;
        for (output, x) in output.iter_mut().zip(x) {
            *output = (*output - along_mean - (x - mean) * along_row) * gain;
        }
    }
}

/// What a `candle_nn::LayerNorm` of these parts computes, which covers an `RmsNorm` too.
pub(crate) fn normalize(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    eps: f64,
    remove_mean: bool,
) -> Result<Tensor> {
    let (weight, eps) = (weight.to_dtype(x.dtype())?, eps as f32);
    match (remove_mean, bias.map(|bias| bias.to_dtype(x.dtype())).transpose()?) {
        (true, Some(bias)) => layer_norm(x, &weight, &bias, eps),
        (true, None) => layer_norm(x, &weight, &weight.zeros_like()?, eps),
        (false, Some(bias)) => rms_norm(x, &weight, eps)?.broadcast_add(&bias),
        (false, None) => rms_norm(x, &weight, eps),
    }
}
