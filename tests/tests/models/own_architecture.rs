//! The example of a user's own architecture trains, saves and merges like a built-in one.

#[allow(dead_code, reason = "its main is the command")]
#[path = "../../../examples/examples/own_architecture.rs"]
mod example;

use candle_core::{Device, Tensor};
use candle_nn::{AdamW, Optimizer};
use lora_core::export::save_merged;
use lora_core::prelude::*;
use lora_core::{Model, ops};
use lora_tests::assert_close;
use tempfile::TempDir;

use crate::support::*;

#[test]
fn the_example_learns_through_its_convolutions() {
    let mut model = try_load(model_folder("convnet"), with_labels(&["first", "second"])).unwrap();
    let summary = model.inject(&LoraConfig::new(2, 4.0, None).seed(0)).unwrap();
    assert_eq!(summary.trainable_parameters(), 2 * (27 + 8) + 2 * (72 + 16) + 2 * (16 + 1));

    let classes = Tensor::new(&[0u32, 1], &Device::Cpu).unwrap();
    let loss = |model: &Model| ops::cross_entropy(&logits(model), &classes).unwrap();
    let mut optimizer = AdamW::new_lr(model.trainable_vars(), 0.02).unwrap();
    assert!(loss(&model).to_scalar::<f32>().unwrap() > 0.6);
    for _ in 0..60 {
        optimizer.backward_step(&loss(&model)).unwrap();
    }
    assert!(loss(&model).to_scalar::<f32>().unwrap() < 0.1);

    let out = TempDir::new().unwrap();
    save_merged(&model, &checkpoint("convnet"), &out, None).unwrap();
    assert_close(&logits(&load(&out)), &logits(&model), 1e-3);
}
