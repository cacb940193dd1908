//! A two-layer regression for the library's tests.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{Device, Module, Tensor};
use candle_nn::Linear;
use lora_core::Adapted;
use lora_core::prelude::*;
use lora_core::train::{Examples, Report, Step, Trainer};

pub(crate) type Toy = Vec<Adapted<Linear>>;

pub(crate) const EXAMPLES: usize = 10;

/// Values that are exact in f32, so that a Python script can make the same ones.
pub(crate) fn pattern(dims: &[usize], offset: usize) -> Tensor {
    let values =
        (0..dims.iter().product()).map(|index: usize| (((index * 37 + offset * 11) % 23) as f32 - 11.0) / 16.0);
    Tensor::from_vec(values.collect(), dims, &Device::Cpu).unwrap()
}

pub(crate) fn toy(dropout: Option<f32>) -> Toy {
    let mut model: Toy = [pattern(&[5, 4], 3), pattern(&[3, 5], 4)].map(|it| Linear::new(it, None).into()).into();
    model.inject(&LoraConfig::new(2, 3.0, dropout)).unwrap();
    for (index, var) in model.trainable_vars().iter().enumerate() {
        var.set(&pattern(var.dims(), 5 + index)).unwrap();
    }
    model
}

pub(crate) fn loss(model: &Toy, indices: &[usize]) -> candle_core::Result<Tensor> {
    let rows = Tensor::from_iter(indices.iter().map(|&index| index as u32), &Device::Cpu)?;
    let hidden = model[0].forward(&pattern(&[EXAMPLES, 4], 1).index_select(&rows, 0)?)?.tanh()?;
    candle_nn::loss::mse(&model[1].forward(&hidden)?, &pattern(&[EXAMPLES, 3], 2).index_select(&rows, 0)?)
}

pub(crate) fn examples() -> Examples<'static, Toy> {
    Examples::new(EXAMPLES, loss)
}

pub(crate) fn weights(model: &Toy) -> Vec<f32> {
    model.trainable_vars().iter().flat_map(|var| lora_tests::values(var)).collect()
}

pub(crate) fn saved_weights(folder: &Path) -> Vec<f32> {
    let mut model = toy(None);
    model.load_adapter(folder).unwrap();
    weights(&model)
}

pub(crate) fn train(trainer: &Trainer, model: &mut Toy) -> Vec<Step> {
    let mut steps = Vec::new();
    trainer.train(model, &examples(), |step| steps.push(step.clone())).unwrap();
    steps
}

/// Trains until the callback asks for a stop after step `last`.
pub(crate) fn train_until(last: usize, trainer: &Trainer, model: &mut Toy) -> Report {
    let flag = Arc::new(AtomicBool::new(false));
    let on_step = |step: &Step| flag.store(step.number() == last, Ordering::SeqCst);
    trainer.clone().stop_flag(flag.clone()).train(model, &examples(), on_step).unwrap()
}

#[track_caller]
pub(crate) fn assert_near(actual: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(actual.len(), expected.len());
    for (actual, expected) in actual.iter().zip(expected) {
        assert!((actual - expected).abs() <= tolerance, "{actual} is not within {tolerance} of {expected}");
    }
}

#[track_caller]
pub(crate) fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}
