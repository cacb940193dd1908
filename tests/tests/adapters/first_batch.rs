//! The trainer checks the gradient of its first batch: it refuses each faulty op, and no sound loss.

use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::kv_cache::{ConcatKvCache, KvCache};
use candle_nn::{Linear, rotary_emb};
use lora_core::prelude::*;
use lora_core::train::{Examples, Loss, Trainer};
use lora_core::{Precision, ops};
use lora_tests::{random, values};

use crate::common::*;

type Layers = [Adapted<Linear>; 3];
type Op = fn(&Tensor) -> Result<Tensor>;

fn layers(seed: u64, dtype: DType, config: LoraConfig) -> Result<Layers> {
    let layer = |index: u64, inputs, outputs| {
        let weight = (random(&[outputs, inputs], 10 * seed + index) * (3.0 / inputs as f64).sqrt())?;
        Ok::<_, candle_core::Error>(Adapted::from(Linear::new(weight.to_dtype(dtype)?, None)))
    };
    let mut layers = [layer(0, 6, 16)?, layer(1, 16, 16)?, layer(2, 16, 4)?];
    layers.inject(&config.seed(seed))?;
    Ok(layers)
}

/// `between` stands before the last layer.
fn loss(layers: &Layers, x: &Tensor, between: Op) -> Result<Tensor> {
    let hidden = x.apply(&layers[0])?.tanh()?.apply(&layers[1])?;
    between(&hidden)?.apply(&layers[2])?.to_dtype(DType::F32)?.sqr()?.mean_all()
}

fn train(layers: &mut Layers, loss: impl Fn(&Layers) -> Result<Tensor>) -> lora_core::Result<()> {
    Trainer::new().steps(1).train(layers, &Examples::new(1, |layers, _| loss(layers)), |_| ()).map(drop)
}

fn ones(dims: &[usize]) -> Result<Tensor> {
    Tensor::ones(dims, DType::F32, &Device::Cpu)
}

fn rotated(x: &Tensor, rope: fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>, dims: &[usize]) -> Result<Tensor> {
    let angles = random(&[8, 8], 3);
    x + rope(&x.reshape(dims)?, &angles.cos()?, &angles.sin()?)?.reshape(x.shape())?
}

/// Each beside a residual, so that every tensor still gets a gradient.
const FAULTY: [(&str, Op); 16] = [
    ("softmax", |x| x + (candle_nn::ops::softmax_last_dim(x)? * 8.0)?),
    ("rms_norm", |x| x + candle_nn::ops::rms_norm(x, &ones(&[16])?, 1e-5)?),
    ("layer_norm", |x| x + candle_nn::ops::layer_norm(x, &ones(&[16])?, &ones(&[16])?, 1e-5)?),
    ("RmsNorm", |x| x + candle_nn::RmsNorm::new(ones(&[16])?, 1e-5).forward(x)?),
    ("LayerNorm", |x| x + candle_nn::LayerNorm::new(ones(&[16])?, ones(&[16])?, 1e-5).forward(x)?),
    ("rope", |x| rotated(x, rotary_emb::rope, &[1, 1, 8, 16])),
    ("rope_i", |x| rotated(x, rotary_emb::rope_i, &[1, 1, 8, 16])),
    ("rope_thd", |x| rotated(x, rotary_emb::rope_thd, &[1, 8, 1, 16])),
    ("KvCache", |x| x + KvCache::new(0, 8).append(x, x)?.0),
    ("ConcatKvCache", |x| x + ConcatKvCache::new(0).append(x, x)?.0),
    ("max_pool2d", |x| x.reshape((8, 1, 4, 4))?.max_pool2d(2)?.flatten_from(1)?.repeat((1, 4))),
    ("upsample", |x| {
        let small = x.narrow(1, 0, 4)?.reshape((8, 1, 2, 2))?;
        small.upsample_nearest2d(4, 4)?.flatten_from(1)? + small.flatten_from(1)?.repeat((1, 4))?
    }),
    ("scatter_add", |x| {
        let places = Tensor::arange(0u32, 16, &Device::Cpu)?.repeat((8, 1))?;
        x.scatter_add(&places, &x.sin()?, 1)
    }),
    ("to_vec", |x| x * Tensor::new(x.tanh()?.to_vec2::<f32>()?, &Device::Cpu)?),
    ("slice_set", |x| {
        let buffer = x.zeros_like()?;
        buffer.slice_set(x, 0, 0)?;
        x + buffer
    }),
    ("a tenth", |x| (x * 0.9)? + (x.detach() * 0.1)?),
];

#[test]
fn each_op_that_loses_a_gradient_is_refused_with_its_place() -> Result<()> {
    let mut missed = Vec::new();
    for ((name, between), seed) in FAULTY.into_iter().flat_map(|op| (0..3).map(move |seed| (op, seed))) {
        let (mut layers, x) = (layers(seed, DType::F32, config())?, random(&[8, 6], seed));
        let before = Vec::from_iter(layers.trainable_vars().iter().map(|var| values(var)));
        match train(&mut layers, |layers| loss(layers, &x, between)).map_err(|error| error.to_string()) {
            Err(error) if error.contains("lies after 1,") && error.contains("`no_gradient_check`") => {
                assert_eq!(Vec::from_iter(layers.trainable_vars().iter().map(|var| values(var))), before);
            }
            other => missed.push((name, seed, other.map_err(|error| error.lines().next().unwrap().to_owned()))),
        }
    }
    assert_eq!(missed, []);
    Ok(())
}

#[test]
fn a_fault_in_one_term_of_the_loss_is_refused_unless_the_check_is_off() -> Result<()> {
    let (mut layers, x) = (layers(0, DType::F32, config())?, random(&[8, 6], 1));
    let examples = Examples::new(1, |layers: &Layers, _| {
        let logits = layers.iter().try_fold(x.clone(), |x, layer| x.apply(layer))?;
        let entropy = candle_nn::ops::softmax_last_dim(&logits)?.sqr()?.sum(1)?.mean_all()?;
        candle_nn::loss::cross_entropy(&logits, &Tensor::zeros(8, DType::U32, &Device::Cpu)?)? + (entropy * 0.5)?
    });
    let parts = ["lies after 2,", "in the loss itself", "lora_core::ops::softmax_last_dim"];
    assert_fails(Trainer::new().steps(1).train(&mut layers, &examples, |_| ()), &parts);
    assert_eq!(Trainer::new().steps(2).no_gradient_check(true).train(&mut layers, &examples, |_| ())?.steps(), 2);
    Ok(())
}

const SOUND: [Op; 8] = [
    |x| x.relu(),
    |x| x.abs()?.broadcast_sub(&x.max_keepdim(D::Minus1)?),
    |x| (x * 40.0)?.sin()?.relu(),
    |x| x.clamp(-0.1, 0.1),
    // Routing: each row keeps what lies above its mean, so the loss jumps.
    |x| x * x.broadcast_gt(&x.mean_keepdim(1)?)?.to_dtype(x.dtype())?,
    |x| x.to_dtype(DType::BF16)?.tanh()?.to_dtype(x.dtype()),
    |x| ops::softmax_last_dim(&(x * 30.0)?),
    |x| x * 1e4,
];

#[test]
fn no_sound_loss_is_refused() -> Result<()> {
    let seeds = std::env::var("LORA_SEEDS").map_or(15, |seeds| seeds.parse().unwrap());
    for (seed, (index, between)) in (0..seeds).flat_map(|seed| SOUND.into_iter().enumerate().map(move |it| (seed, it)))
    {
        let dtype = [DType::F32, DType::BF16, DType::F16][seed as usize % 3];
        let config = LoraConfig::new(2, 4.0, (seed % 2 == 1).then_some(0.3)).dora(seed % 5 == 4);
        let mut layers = layers(seed, dtype, config)?;
        layers.set_precision(if seed % 4 < 2 { Precision::Exact } else { Precision::Fast })?;
        // Weights of 16 bits go with either arithmetic. The last op would overflow f16.
        let arithmetic = if seed % 7 < 4 && index < 7 { dtype } else { DType::F32 };
        let x = random(&[1 + seed as usize % 11, 6], seed).to_dtype(arithmetic)?;
        let outcome = train(&mut layers, |layers| loss(layers, &x, between));
        assert!(outcome.is_ok(), "op {index}, seed {seed}: {outcome:?}");
    }
    Ok(())
}

#[test]
fn a_kink_at_the_new_adapter_and_candles_own_dropout_pass() -> Result<()> {
    let (mut layers, x) = (layers(0, DType::F32, config())?, random(&[8, 6], 1));
    let through = |layers: &Layers| layers.iter().try_fold(x.clone(), |x, layer| x.apply(layer));
    let of_base = through(&layers)?.detach();
    train(&mut layers, |layers| (through(layers)? - &of_base)?.abs()?.mean_all())?;
    train(&mut layers, |layers| loss(layers, &x, |x| candle_nn::ops::dropout(x, 0.3)))?;
    assert_differs(&(through(&layers)? * 100.0)?, &(of_base * 100.0)?);
    Ok(())
}

#[test]
fn the_check_takes_a_few_passes_and_leaves_the_run_as_it_was() -> Result<()> {
    let run = |skips: bool| -> Result<_> {
        let (mut model, calls) = (net(), std::cell::Cell::new(0));
        model.inject(&LoraConfig::new(2, 5.0, Some(0.2)).targets(["embed", "up", "lm_head"]).dora(true))?;
        let examples = Examples::new(1, |model: &Net, _| {
            calls.set(calls.get() + 1);
            model.loss(true)
        });
        Trainer::new().steps(3).no_gradient_check(skips).train(&mut model, &examples, |_| ())?;
        Ok((std::fs::read(saved(&model).path().join(WEIGHTS))?, calls.get()))
    };
    let ((checked, calls), (unchecked, steps)) = (run(false)?, run(true)?);
    assert!(checked == unchecked);
    assert_eq!((steps, calls - steps), (3, 7));
    Ok(())
}

#[test]
fn a_losss_metrics_reach_each_step_the_log_and_the_score() -> Result<()> {
    let (mut layers, folder) = (layers(0, DType::F32, config())?, tempfile::TempDir::new()?);
    let named = |name: &'static str| {
        Examples::new(4, move |layers: &Layers, indices: &[usize]| {
            let places = Tensor::from_iter(indices.iter().map(|&index| index as f32), &Device::Cpu)?;
            let loss = Loss::from(loss(layers, &random(&[8, 6], 1), Tensor::tanh)?);
            loss.metric(name, &places)?.metric("broken", &(places * f64::NAN)?)
        })
    };
    let (trainer, mut lines) = (Trainer::new().batch_size(2).epochs(1).shuffle(false), Vec::new());
    trainer.clone().out(&folder).train_with_eval(&mut layers, &named("place"), &named("place"), |step| {
        lines.push((step.metric("place"), step.to_string()));
    })?;
    assert_eq!((lines[0].0, lines[1].0), (Some(0.5), Some(2.5)));
    assert!(lines[1].1.ends_with(", eval_place 1.5000, place 2.5000"), "{lines:?}");
    let log = std::fs::read_to_string(folder.path().join("metrics.jsonl"))?;
    assert!(log.ends_with("\"eval_place\":1.5,\"place\":2.5}\n"), "{log}");
    assert_eq!(lora_core::train::metrics(&layers, &named("place"), 3)?["place"], 1.5);
    assert_fails(trainer.train(&mut layers, &named("lr"), |_| ()), &["\"lr\"", "rename that metric"]);
    Ok(())
}

#[test]
fn a_run_does_not_resume_on_another_base() -> Result<()> {
    let (folder, x) = (tempfile::TempDir::new()?, random(&[8, 6], 1));
    let resume = |base: u64, steps: usize| -> lora_core::Result<usize> {
        let mut layers = layers(base, DType::F32, config())?;
        let trainer = Trainer::new().schedule(lora_core::train::Schedule::Constant).out(&folder).resume(true);
        let examples = Examples::new(1, |layers, _| loss(layers, &x, Tensor::tanh));
        Ok(trainer.steps(steps).train(&mut layers, &examples, |_| ())?.steps())
    };
    assert_eq!((resume(0, 1)?, resume(0, 2)?), (1, 2));
    assert_fails(resume(1, 3), &["the checksum of the base model's weights was"]);
    Ok(())
}
