//! Activation functions, alone and as the gate of a feed-forward block.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use candle_core::{Module, Result, Tensor};
use candle_nn::Activation;

use super::backend::Backend;
use super::cpu::math::{decay, exp};
use super::cpu::pool::Values;
use super::cpu::{self, Fma, pool};
use super::lean::replayed;
use super::operand::Operand;
use super::tape::Fused;

/// `activation(x)`. SiLU, ReLU and both GELUs are fused.
pub fn activate(x: &Tensor, activation: Activation) -> Result<Tensor> {
    let Some(curve) = Curve::of(activation).filter(|_| Backend::of(&[x]) == Backend::Cpu) else {
        return replayed("activation", [x], move |x| plain_activate(&x[0], activation));
    };
    let forward = move |x: &Operand| curve.map([x], |[_], value, _| [value]).map(|[output]| output);
    let (output, input) = (forward(&Operand::of(x))?, Operand::keep(x)?);
    let (again, shape) = (input.clone(), x.shape().clone());
    let op = Fused::new("activation", [x], output, x.shape()).remade_by(move || cpu::tensor(forward(&again)?, &shape));
    op.record(move |[x], grad| {
        let [x_grad] = curve.map([&input, &Operand::of(grad)], |[_, grad], _, derivative| [grad * derivative])?;
        Ok([x.gradient(|| x_grad)?])
    })
}

/// `ln σ(x)`, which neither overflows nor has a kink at zero.
pub fn log_sigmoid(x: &Tensor) -> Result<Tensor> {
    // The result does not depend on the shift, so that needs no gradient.
    let shift = x.detach().neg()?.relu()?;
    ((x.neg()? - &shift)?.exp()? + shift.neg()?.exp()?)?.log()?.add(&shift)?.neg()
}

/// `activation(gate) · up`, as in SwiGLU, without keeping the activated gate.
pub fn gated(gate: &Tensor, up: &Tensor, activation: Activation) -> Result<Tensor> {
    let Some(curve) =
        Curve::of(activation).filter(|_| Backend::of(&[gate, up]) == Backend::Cpu && gate.shape() == up.shape())
    else {
        return replayed("gated-activation", [gate, up], move |both| plain_gated(&both[0], &both[1], activation));
    };
    let forward =
        move |inputs: &[Operand; 2]| curve.map(inputs.each_ref(), |[_, up], value, _| [value * up]).map(|[it]| it);
    let (output, inputs) = (forward(&[gate, up].map(Operand::of))?, [Operand::keep(gate)?, Operand::keep(up)?]);
    let (again, shape) = (inputs.clone(), gate.shape().clone());
    let op = Fused::new("gated-activation", [gate, up], output, gate.shape());
    op.remade_by(move || cpu::tensor(forward(&again)?, &shape)).record(move |[gate, up], grad| {
        let derivatives = |[_, up, grad]: [f32; 3], value, derivative| [grad * up * derivative, grad * value];
        let [gate_grad, up_grad] = curve.map([&inputs[0], &inputs[1], &Operand::of(grad)], derivatives)?;
        Ok([gate.gradient(|| gate_grad)?, up.gradient(|| up_grad)?])
    })
}

/// The reference implementation of [`activate`](super::activate).
pub fn plain_activate(x: &Tensor, activation: Activation) -> Result<Tensor> {
    activation.forward(x)
}

/// The reference implementation of [`gated`](super::gated).
pub fn plain_gated(gate: &Tensor, up: &Tensor, activation: Activation) -> Result<Tensor> {
    activation.forward(gate)? * up
}

#[derive(Clone, Copy)]
enum Curve {
    Silu,
    Gelu,
    GeluTanh,
    Relu,
}

impl Curve {
    fn of(activation: Activation) -> Option<Self> {
        match activation {
            Activation::Silu | Activation::Swish => Some(Self::Silu),
            Activation::Gelu => Some(Self::Gelu),
            Activation::NewGelu | Activation::GeluPytorchTanh => Some(Self::GeluTanh),
            Activation::Relu => Some(Self::Relu),
            _ => None,
        }
    }

    /// Maps the elements of `inputs`, with the curve's value and derivative at the first of them, to `M` outputs.
    fn map<const N: usize, const M: usize>(
        self,
        inputs: [&Operand; N],
        combine: impl Fn([f32; N], f32, f32) -> [f32; M] + Sync,
    ) -> Result<[Vec<f32>; M]> {
        Operand::read(inputs, |inputs| match self {
            Self::Silu => apply(inputs, silu, combine),
            Self::Gelu => apply(inputs, gelu, combine),
            Self::GeluTanh => apply(inputs, gelu_tanh, combine),
            Self::Relu => apply(inputs, relu, combine),
        })
    }
}

fn apply<const N: usize, const M: usize>(
    inputs: [Values<'_>; N],
    curve: impl Fn(Fma, f32) -> (f32, f32) + Sync,
    combine: impl Fn([f32; N], f32, f32) -> [f32; M] + Sync,
) -> [Vec<f32>; M] {
    pool::map_elements(
        inputs,
        #[inline(always)]
        |fma, elements| {
            let (value, derivative) = curve(fma, elements[0]);
            combine(elements, value, derivative)
        },
    )
}

/// The value and derivative of `x · sigmoid(inner)`.
#[inline(always)]
fn self_gated(fma: Fma, x: f32, inner: f32, inner_derivative: f32) -> (f32, f32) {
    let sigmoid = 1.0 / (1.0 + exp(fma, -inner));
    (x * sigmoid, sigmoid + x * sigmoid * (1.0 - sigmoid) * inner_derivative)
}

#[inline(always)]
fn silu(fma: Fma, x: f32) -> (f32, f32) {
    self_gated(fma, x, x, 1.0)
}

/// `(1 + tanh z) / 2` is `sigmoid(2z)`.
#[inline(always)]
fn gelu_tanh(fma: Fma, x: f32) -> (f32, f32) {
    const GAIN: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    const CUBIC: f32 = 0.044715;
    self_gated(fma, x, GAIN * x * (1.0 + CUBIC * x * x), GAIN * (1.0 + 3.0 * CUBIC * x * x))
}

/// `x Φ(x)`, with erf by Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
#[inline(always)]
fn gelu(fma: Fma, x: f32) -> (f32, f32) {
    const SERIES: [f32; 5] = [0.254_829_6, -0.284_496_72, 1.421_413_8, -1.453_152_1, 1.061_405_4];
    let bell = decay(fma, -0.5 * x * x);
    let t = 1.0 / fma.mul_add(x.abs(), 0.327_591_1 * FRAC_1_SQRT_2, 1.0);
    let tail = fma.polynomial(t, SERIES) * (0.5 * t * bell);
    let below = if x < 0.0 { tail } else { 1.0 - tail };
    (x * below, fma.mul_add(x * bell, 0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2, below))
}

#[inline(always)]
fn relu(_: Fma, x: f32) -> (f32, f32) {
    if x <= 0.0 { (0.0, 0.0) } else { (x, 1.0) }
}
