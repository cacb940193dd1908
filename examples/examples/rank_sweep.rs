//! Sweeps an adapter's rank with `reinit_with`: `cargo run --example rank_sweep`.
//!
//! The task is to learn a change of rank 4 to a frozen layer, so the loss stops falling at that rank.

use candle_core::{Device, Module, Result, Tensor};
use candle_nn::{AdamW, Linear, Optimizer, ParamsAdamW};
use lora_core::prelude::*;

const WIDTH: usize = 16;

#[replace_layer_fields]
#[derive(LoraModel)]
struct Net {
    layer: Linear,
}

#[capture]
#[replace_layer_fields(Net)]
fn adapted(weight: &Tensor, rank: usize) -> Result<Net> {
    let mut net = Net { layer: Linear::new(weight.clone(), None) };
    net.inject(&LoraConfig::new(rank, rank as f64, None).targets(["layer"]).seed(0))?;
    Ok(net)
}

/// Trains the adapter, and returns the last loss.
fn train(net: &Net, inputs: &Tensor, targets: &Tensor) -> Result<f32> {
    let settings = ParamsAdamW { lr: 0.02, weight_decay: 0.0, ..Default::default() };
    let mut optimiser = AdamW::new(net.trainable_vars(), settings)?;
    let loss = || candle_nn::loss::mse(&net.layer.forward(inputs)?, targets);
    for _ in 0..400 {
        optimiser.backward_step(&loss()?)?;
    }
    loss()?.to_scalar()
}

fn main() -> Result<()> {
    let random = |rows, columns| Tensor::randn(0f32, 0.5, (rows, columns), &Device::Cpu);
    let (weight, inputs) = (random(WIDTH, WIDTH)?, random(128, WIDTH)?);
    let change = random(WIDTH, 4)?.matmul(&random(4, WIDTH)?)?;
    let targets = Linear::new((&weight + change)?, None).forward(&inputs)?;

    let first = adapted(&weight, 1)?;
    println!("rank  parameters    loss");
    for rank in [1, 2, 4, 8] {
        let net = first.reinit_with(|args| args.rank = rank)?;
        let loss = train(&net, &inputs, &targets)?;
        println!("{:4}  {:10}  {loss:.4}", net.args().rank, net.summary()?.trainable_parameters());
    }
    Ok(())
}
