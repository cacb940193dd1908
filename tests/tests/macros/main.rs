//! The macros, used as another crate would use them.

// Whatever the macros emit must pass the lints that a strict crate turns on.
#![deny(unused, nonstandard_style, private_bounds, private_interfaces, non_local_definitions)]

mod allocations;
mod capture;
mod compile_errors;
mod fields;
mod hygiene;
mod literals;
mod ops;
mod own_model;
mod paths;
mod shapes;
mod spec_properties;
mod specs;

use candle_nn::{Linear, Module};
use lora_core::prelude::*;
use lora_tests::random;

/// A seeded layer from 4 to 4 features.
fn linear(seed: u64) -> Linear {
    Linear::new(random(&[4, 4], seed), None)
}

/// What `layer` makes of a fixed input.
fn output(layer: &impl Module) -> candle_core::Tensor {
    layer.forward(&random(&[2, 4], 99)).unwrap()
}

/// Adapts every layer, and returns their paths in the order of the traversal.
fn adapt_all(model: &mut impl LoraModel) -> Vec<String> {
    let summary = model.inject(&LoraConfig::new(2, 4.0, None).target_regex(".*")).unwrap();
    summary.layers().into_iter().map(str::to_owned).collect()
}

/// Moves the adapters away from their start, where they change nothing.
fn perturb(model: &impl LoraModel) {
    for (seed, var) in (100..).zip(model.trainable_vars()) {
        var.set(&random(var.dims(), seed)).unwrap();
    }
}
