//! Compares each operation on this machine with its reference implementation, which runs in f64 on the CPU.

use std::sync::Mutex;

use candle_core::{DType, Device, DeviceLocation, Result, Tensor, Var, bail};
use candle_nn::{Activation, Conv2dConfig};
use rand::{Rng, SeedableRng};

use super::adamw::{AdamWStep, adamw_update};
use super::attention::{Attention, Packing, Rope};
use super::buffer::{Buffer, copy_of};
use super::cpu::{self, Method};
use super::delta::GatedDelta;
use super::dropout::{Dropout, dropout};
use super::experts::expert_linear;
use super::formats::Quantization;
use super::graph::{Frozen, with_frozen};
use super::linear::{LowRank, linear, linear_in, lora_linear};
use super::mutex::lock;
use super::precision::Precision;
use super::weight::{dense, quantize};
use super::{activation, add, clamp, conv, loss, norm, plain, rope, softmax};
use crate::setting::{DEVICE, DTYPE};

/// How far one operation is from its reference implementation.
#[derive(Clone, Debug)]
pub struct OpCheck {
    name: String,
    /// Of the values and of the gradients, or why the operation could not run.
    errors: std::result::Result<[f64; 2], String>,
    tolerance: f64,
}

impl OpCheck {
    /// What was run.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The largest errors of its values and of its gradients, as shares of the largest expected one, if it ran.
    pub fn errors(&self) -> Option<[f64; 2]> {
        self.errors.as_ref().ok().copied()
    }

    /// What is wrong, if anything is.
    pub fn fault(&self) -> Option<String> {
        match self.errors {
            Err(ref why) => Some(why.clone()),
            Ok([error, _]) if error > self.tolerance => Some(format!("its values are off by {error:.1e}")),
            Ok([_, error]) => (error > self.tolerance).then(|| format!("its gradient is off by {error:.1e}")),
        }
    }
}

/// The processor's instructions that the CPU kernels use, such as `AVX2`, or `plain` if they are switched off.
pub fn instructions() -> &'static str {
    if cpu::is_enabled() { cpu::isa_in_use().0 } else { "plain" }
}

/// Runs every operation on `device` in `dtype`, forward and backward, on small seeded inputs.
pub fn check_ops(device: &Device, dtype: DType) -> Vec<OpCheck> {
    with_frozen(Frozen::None, || cases().iter().map(|case| case.check(device, dtype)).collect())
}

/// Checks a path that this project's own tests may not have reached, once in a process.
pub(crate) fn require_sound(device: &Device, dtype: DType) -> Result<()> {
    static SOUND: Mutex<Vec<(DeviceLocation, DType)>> = Mutex::new(Vec::new());
    let (path, mut sound) = ((device.location(), dtype), lock(&SOUND));
    if !(sound.contains(&path) || (device.is_cpu() && cpu::isa_in_use().1)) {
        refuse_faults(&check_ops(device, dtype), device)?;
        sound.push(path);
    }
    Ok(())
}

fn refuse_faults(checks: &[OpCheck], device: &Device) -> Result<()> {
    let Some((name, fault)) = checks.iter().find_map(|check| Some((check.name(), check.fault()?))) else {
        return Ok(());
    };
    let fix = match instructions() {
        _ if !device.is_cpu() => &format!("try another {DTYPE}, or {DEVICE} cpu"),
        "AVX-512" => "set LORA_KERNELS=avx2",
        "portable" => "set LORA_KERNELS=plain",
        _ => "set LORA_KERNELS=portable",
    };
    bail!("{name} is wrong on this machine: {fault}; {fix}. `lora doctor` lists all operations")
}

/// Its second argument says whether to run the reference implementation.
type Op = Box<dyn Fn(&[Tensor], bool) -> Result<Tensor>>;

struct Case {
    name: String,
    /// The shapes of the inputs, each of which gets a gradient.
    inputs: Vec<Vec<usize>>,
    op: Op,
    /// For f32 arithmetic.
    tolerance: f64,
}

/// Values in -1..1 that every float type holds exactly.
fn random(dims: &[usize], seed: u64) -> Result<Tensor> {
    let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
    let values = (0..dims.iter().product()).map(|_| f32::from(rng.random::<i8>() | 1) / 128.0);
    Tensor::from_iter(values, &Device::Cpu)?.reshape(dims)
}

/// A frozen tensor on the device of `like`, and in its type.
fn constant(dims: &[usize], seed: u64, like: &Tensor) -> Result<Tensor> {
    random(dims, seed)?.to_dtype(like.dtype())?.to_device(like.device())
}

impl Case {
    fn new(name: &str, inputs: &[&[usize]], op: impl Fn(&[Tensor], bool) -> Result<Tensor> + 'static) -> Self {
        Self {
            name: name.to_owned(),
            inputs: inputs.iter().map(|dims| dims.to_vec()).collect(),
            op: Box::new(op),
            tolerance: 1e-4,
        }
    }

    /// The result, and then the gradient of each input under a random weighting of that.
    fn run(&self, device: &Device, dtype: DType) -> Result<Vec<Vec<f32>>> {
        let input = |(seed, dims): (u64, &Vec<usize>)| {
            Var::from_tensor(&random(dims, seed)?.to_dtype(dtype)?.to_device(device)?)
        };
        let inputs = (1..).zip(&self.inputs).map(|it| input(it).map(Var::into_inner)).collect::<Result<Vec<_>>>()?;
        let result = (self.op)(&inputs, dtype == DType::F64)?;
        let found = (&result * constant(result.dims(), 0, &result)?)?.sum_all()?.backward()?;
        let gradients =
            inputs.iter().map(|input| found.get(input).map_or_else(|| input.zeros_like(), |it| Ok(it.clone())));
        std::iter::once(Ok(result))
            .chain(gradients)
            .map(|it| it?.to_dtype(DType::F32)?.flatten_all()?.to_vec1())
            .collect()
    }

    fn check(&self, device: &Device, dtype: DType) -> OpCheck {
        let error = |(found, expected): (&Vec<f32>, &Vec<f32>)| {
            let gaps = found.iter().zip(expected).map(|(found, expected)| f64::from(found - expected).abs());
            let gap = gaps.map(|gap| if gap.is_nan() { f64::INFINITY } else { gap }).fold(0.0, f64::max);
            gap / expected.iter().fold(1e-6, |most: f64, &value| most.max(value.abs().into()))
        };
        let errors = self.run(device, dtype).and_then(|found| {
            let errors = Vec::from_iter(found.iter().zip(&self.run(&Device::Cpu, DType::F64)?).map(error));
            Ok([errors[0], errors[1..].iter().copied().fold(0.0, f64::max)])
        });
        let errors =
            errors.map_err(|cause| format!("it failed: {}", cause.to_string().lines().next().unwrap_or_default()));
        OpCheck { name: self.name.clone(), errors, tolerance: if dtype == DType::F32 { self.tolerance } else { 0.05 } }
    }
}

/// A case whose two implementations take the same arguments.
macro_rules! twins {
    ($name:expr, $inputs:expr, $own:path, $reference:path, |$x:ident| ($($argument:expr),*)) => {
        Case::new($name, $inputs, move |$x, is_reference| if is_reference { $reference($($argument),*) } else { $own($($argument),*) })
    };
}

fn linear_cases() -> Vec<Case> {
    let weight = |x: &Tensor, dtype| random(&[37, 70], 9)?.to_dtype(dtype)?.to_device(x.device());
    let mut cases = vec![
        twins!("linear, trained", &[&[13, 70], &[37, 70], &[37]], linear, plain::linear, |x| (
            &x[0],
            &x[1],
            Some(&x[2])
        )),
        twins!("linear with an update", &[&[13, 70], &[3, 70], &[37, 3]], lora_linear, plain::lora_linear, |x| (
            &x[0],
            &constant(&[37, 70], 9, &x[0])?,
            Some(&constant(&[37], 8, &x[0])?),
            &LowRank::new(&x[1], &x[2], 0.5)
        )),
        Case {
            tolerance: 2e-3,
            ..Case::new("linear in integers", &[&[40, 70]], move |x, is_reference| match is_reference {
                true => plain::linear(&x[0], &weight(&x[0], DType::F32)?, None),
                false => linear_in(Precision::Fast, &x[0], &weight(&x[0], DType::F32)?, None),
            })
        },
        // The reference takes one expert at a time.
        Case::new("experts", &[&[4, 70], &[4, 70], &[9, 4]], |x, _| {
            let (weight, updates) = (constant(&[18, 70], 9, &x[0])?, [LowRank::new(&x[1], &x[2], 0.5)]);
            expert_linear(Precision::Exact, (&x[0], &[1, 0, 0, 1]), (&weight, 2), &updates)
        }),
    ];
    let halves = [DType::F16, DType::BF16].map(|dtype| (dtype.as_str(), Err(dtype)));
    for (name, storage) in halves.into_iter().chain(Quantization::ALL.iter().map(|&format| (format.name(), Ok(format))))
    {
        cases.push(Case::new(&format!("linear, {name} weights"), &[&[7, 256]], move |x, is_reference| {
            let weight = random(&[5, 256], 9)?;
            let weight = storage
                .map_or_else(|dtype| weight.to_dtype(dtype), |format| quantize(&weight, format))?
                .to_device(x[0].device())?;
            let one = |method: Method| match is_reference {
                true => plain::linear(&x[0], &dense(&weight, DType::F64)?, None),
                false => method.during(|| linear(&x[0], &weight, None)),
            };
            Tensor::cat(&[one(Method::Tiles)?, one(Method::Dots)?], 0)
        }));
    }
    cases
}

fn cases() -> Vec<Case> {
    let (rows, heads): (&[&[usize]], &[&[usize]]) = (&[&[7, 45]], &[&[2, 3, 3, 8]]);
    let targets = |x: &Tensor| Tensor::new(&[3u32, 0, 44, 7, 7, 20, 9], x.device());
    let table = |seed, x: &Tensor| constant(&[3, 4], seed, x);
    let mut cases = linear_cases();
    cases.extend([
        twins!("RMS norm", rows, norm::rms_norm, plain::rms_norm, |x| (&x[0], &constant(&[45], 9, &x[0])?, 1e-5)),
        twins!("layer norm", rows, norm::layer_norm, plain::layer_norm, |x| (
            &x[0],
            &constant(&[45], 9, &x[0])?,
            &constant(&[45], 8, &x[0])?,
            1e-5
        )),
        twins!("softmax", rows, softmax::softmax_last_dim, plain::softmax_last_dim, |x| (&x[0])),
        twins!("rope", heads, rope::rope, plain::rope, |x| (&x[0], &table(8, &x[0])?, &table(9, &x[0])?)),
        twins!("rope, interleaved", heads, rope::rope_i, plain::rope_i, |x| (
            &x[0],
            &table(8, &x[0])?,
            &table(9, &x[0])?
        )),
        twins!("cross-entropy", rows, loss::cross_entropy, plain::cross_entropy, |x| (&x[0], &targets(&x[0])?)),
        twins!("head with its loss", rows, loss::linear_cross_entropy, plain::linear_cross_entropy, |x| (
            &x[0],
            &constant(&[300, 45], 9, &x[0])?,
            None,
            &targets(&x[0])?
        )),
        twins!("log-probabilities", rows, loss::linear_log_probs, plain::linear_log_probs, |x| (
            &x[0],
            &constant(&[300, 45], 9, &x[0])?,
            None,
            &targets(&x[0])?
        )),
        twins!("divergence", &[&[7, 45]], super::kl_divergence, plain::kl_divergence, |x| (
            &x[0],
            &constant(&[7, 45], 9, &x[0])?,
            super::Divergence::Forward
        )),
        twins!("reverse divergence", &[&[7, 45]], super::kl_divergence, plain::kl_divergence, |x| (
            &x[0],
            &constant(&[7, 45], 9, &x[0])?,
            super::Divergence::Reverse
        )),
        twins!("add", &[&[7, 45], &[7, 45]], add::add, Tensor::add, |x| (&x[0], &x[1])),
        // Each kind of device has masks of its own, so the mask that this one gives is taken out again.
        Case::new("dropout", &[&[64, 64]], |x, is_reference| {
            let (mask, ones) = (Dropout::new(0.5, 1), x[0].ones_like()?);
            let (factors, gain) =
                (dropout(&ones, mask)?, dropout(&ones, mask)?.to_dtype(DType::F32)?.mean_all()?.to_scalar::<f32>()?);
            if (gain - 1.0).abs() > 0.1 {
                bail!("it changes the mean by a factor of {gain}");
            }
            if is_reference { Ok(x[0].clone()) } else { dropout(&x[0], mask)? + (&x[0] * (ones - factors)?)? }
        }),
        Case::new("convolution", &[&[2, 3, 5, 5], &[4, 3, 3, 3]], |x, is_reference| match is_reference {
            true => x[0].conv2d(&x[1], 1, 1, 1, 1),
            false => conv::conv2d(&x[0], &x[1], None, &Conv2dConfig { padding: 1, ..Conv2dConfig::default() }),
        }),
        Case::new("gated delta rule", &[&[6, 16], &[6, 2], &[6, 2]], |x, _| {
            let frozen = |dims: &[usize], seed| random(dims, seed)?.to_device(x[0].device());
            let layer = GatedDelta::new((1, 4), (2, 4), &frozen(&[16, 3], 7)?, [&frozen(&[2], 8)?, &frozen(&[2], 9)?])?;
            layer.forward(&x[0], &x[1], &x[2], &Packing::new([4, 2]))
        }),
        // A reference model and the best step are such copies.
        Case::new("copies of a variable", rows, |x, is_reference| {
            let start = x[0].detach().to_dtype(DType::F32)?;
            if is_reference {
                return Tensor::cat(&[&start, &start], 0);
            }
            let var = Var::from_tensor(&start)?;
            let (copy, buffer) = (copy_of(&var)?, Buffer::copy_of(&var)?);
            var.set(&start.neg()?)?;
            Tensor::cat(&[copy, buffer.tensor()?.to_device(var.device())?.reshape(var.shape())?], 0)
        }),
        Case::new("AdamW", &[&[7, 45], &[7, 45]], |x, is_reference| {
            let (start, gradient) = (x[0].detach().to_dtype(DType::F32)?, x[1].detach().to_dtype(DType::F32)?);
            if is_reference {
                // A first step moves each weight by the rate.
                return (start * 0.95)? - (gradient.sign()? * 0.5)?;
            }
            let (var, zeros) = (Var::from_tensor(&start)?, Buffer::copy_of(&start.zeros_like()?)?);
            let step = AdamWStep { lr: 0.5, weight_decay: 0.1, step: 1, gradient_scale: 0.7 };
            adamw_update(&var, &Buffer::copy_of(&gradient)?, &mut [zeros.clone(), zeros], &step)
                .map(|()| var.as_detached_tensor())
        }),
    ]);
    cases.push(twins!("clamp", rows, clamp::clamp, plain::clamp, |x| (&x[0], -0.25, 0.5)));
    for curve in [Activation::Silu, Activation::Gelu, Activation::NewGelu, Activation::Relu] {
        cases.push(twins!(&format!("activation, {curve:?}"), rows, activation::activate, plain::activate, |x| (
            &x[0], curve
        )));
        cases.push(twins!(
            &format!("gated activation, {curve:?}"),
            &[&[7, 45], &[7, 45]],
            activation::gated,
            plain::gated,
            |x| (&x[0], &x[1], curve)
        ));
    }
    let causal = Attention::new(4, 2, 8).causal().window(19).rope(Rope::new(vec![1.0, 0.3, 0.1, 0.03]));
    for (name, attention) in [("attention", Attention::new(4, 2, 8)), ("causal attention", causal)] {
        let (inputs, packing): (&[&[usize]], _) = (&[&[40, 32], &[40, 16], &[40, 16]], Packing::new([33, 7]));
        cases.push(twins!(name, inputs, Attention::forward, plain::attention, |x| (
            &attention, &x[0], &x[1], &x[2], &packing
        )));
    }
    let rounded = Attention::new(2, 1, 32).precision(Precision::Fast);
    let (inputs, packing): (&[&[usize]], _) = (&[&[70, 64], &[70, 32], &[70, 32]], Packing::new([70]));
    let case = twins!("attention in integers", inputs, Attention::forward, plain::attention, |x| (
        &rounded, &x[0], &x[1], &x[2], &packing
    ));
    cases.push(Case { tolerance: 2e-3, ..case });
    cases
}

#[cfg(test)]
#[test]
fn a_gradient_that_is_slightly_wrong_or_missing_is_caught_and_stops_training() {
    let skewed = Case::new("skewed", &[&[7, 45]], |x, is_reference| {
        let slope = if is_reference { 1.0 } else { 1.001 };
        super::graph::attach(&x[0], &x[0].sin()?, move |x, grad| (x.cos()? * grad)? * slope)
    });
    let of_candle = twins!("candle's norm", &[&[7, 45]], candle_nn::ops::rms_norm, plain::rms_norm, |x| (
        &x[0],
        &constant(&[45], 9, &x[0])?,
        1e-5
    ));
    let checks = [skewed, of_candle].map(|case| case.check(&Device::Cpu, DType::F32));
    assert_eq!(
        checks.each_ref().map(|check| check.fault().unwrap()),
        ["its gradient is off by 1.0e-3", "its gradient is off by 1.0e0"]
    );
    let refusal = refuse_faults(&checks, &Device::Cpu).unwrap_err().to_string();
    assert!(refusal.contains("skewed is wrong on this machine") && refusal.contains("LORA_KERNELS="), "{refusal}");
}
