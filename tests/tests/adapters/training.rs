//! Gradients, dropout and candle's own optimiser.

use std::collections::HashSet;

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_nn::{AdamW, Embedding, Linear, Optimizer, VarBuilder, VarMap};
use lora_core::prelude::*;
use lora_core::{BiasMode, ops};
use lora_tests::{assert_close, random, values};

use crate::common::*;

fn dropping() -> LoraConfig {
    LoraConfig::new(2, 5.0, Some(0.5)).targets(["mix", "up", "down"])
}

#[test]
fn a_nested_model_trains_with_candles_adamw_and_survives_its_files() -> Result<()> {
    let mut model = net();
    model.inject(&everywhere())?;
    let mut optimizer = AdamW::new_lr(model.trainable_vars(), 0.02)?;
    let start = model.loss(false)?.to_scalar::<f32>()?;
    for _ in 0..100 {
        optimizer.backward_step(&model.loss(false)?)?;
    }
    let end = model.loss(false)?.to_scalar::<f32>()?;
    assert!(end < 0.05 * start, "from {start} to {end}");

    let mut loaded = net();
    loaded.load_adapter(saved(&model))?;
    assert_same(&loaded.output(), &model.output());
    loaded.merge()?;
    assert_close(&loaded.output(), &model.output(), 1e-4);
    loaded.unmerge()?;
    assert_same(&loaded.output(), &model.output());
    Ok(())
}

#[test]
fn weights_from_a_var_map_get_no_gradient() -> Result<()> {
    let map = VarMap::new();
    let mut model = Net::load(2, VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu))?;
    model.inject(&everywhere().dora(true).bias(BiasMode::All).modules_to_save(["blocks.0.norm"]))?;
    let gradients = model.loss(false)?.backward()?;
    assert!(map.all_vars().iter().all(|frozen| gradients.get(frozen).is_none()));
    assert!(model.trainable_vars().iter().all(|var| gradients.get(var).is_some()));
    Ok(())
}

#[test]
fn no_grad_builds_no_graph() -> Result<()> {
    let model = trained(&everywhere().dora(true).bias(BiasMode::All), 1);
    assert!(model.loss(false)?.track_op());
    assert!(!ops::no_grad(|| model.loss(false))?.track_op());
    Ok(())
}

#[test]
fn a_plain_adapted_linear_is_one_operation() -> Result<()> {
    let mut layer = Adapted::from(linear(4, 3, "hot"));
    layer.inject(&LoraConfig::new(2, 1.0, Some(0.1)))?;
    layer.set_training(true);
    let y = layer.forward(&random(&[2, 5, 4], 1))?;
    let mut expected: HashSet<_> = layer.trainable_vars().iter().map(|var| var.id()).collect();
    expected.insert(y.id());
    // A fused operation is its result and one scalar, which holds the backward function.
    let (scalars, tensors): (Vec<_>, Vec<_>) = y.sorted_nodes().into_iter().partition(|node| node.rank() == 0);
    assert_eq!(scalars.len(), 1);
    assert_eq!(tensors.iter().map(|node| node.id()).collect::<HashSet<_>>(), expected);
    Ok(())
}

#[test]
fn dropout_acts_only_in_training_and_follows_the_seed() {
    let (mut model, mut twin) = (trained(&dropping(), 1), trained(&dropping(), 1));
    let quiet = model.output();
    assert_same(&model.output(), &quiet);

    model.set_training(true);
    twin.set_training(true);
    let first = model.output();
    assert_differs(&first, &quiet);
    assert_differs(&first, &model.output());
    assert_same(&first, &twin.output());

    model.reseed_dropout(9);
    twin.reseed_dropout(9);
    assert_same(&model.output(), &twin.output());
    twin.reseed_dropout(10);
    assert_differs(&model.output(), &twin.output());

    model.set_training(false);
    assert_same(&model.output(), &quiet);
}

#[test]
fn dropout_spares_the_base_and_the_embedding() {
    let mut fresh = net();
    fresh.set_training(true);
    fresh.inject(&dropping().dora(true)).unwrap();
    assert_same(&fresh.output(), &net().output());

    let mut embedding = trained(&dropping().targets(["embed"]), 1);
    let quiet = embedding.output();
    embedding.set_training(true);
    assert_same(&embedding.output(), &quiet);
}

#[test]
fn dropout_keeps_the_mean_with_dora_too() -> Result<()> {
    for dora in [false, true] {
        let mut layer = Adapted::from(linear(4, 3, "mean"));
        layer.inject(&LoraConfig::new(2, 5.0, Some(0.3)).dora(dora))?;
        nudge(&layer, 1);
        let x = random(&[1, 4], 1);
        let quiet = layer.forward(&x)?;
        layer.set_training(true);
        let noisy = layer.forward(&x.repeat((5000, 1))?)?;
        assert_differs(&noisy, &quiet.repeat((5000, 1))?);
        assert_close(&noisy.mean_keepdim(0)?, &quiet, 0.01);
    }
    Ok(())
}

#[test]
fn half_and_quantised_bases_run_under_f32_adapters() -> Result<()> {
    let (weight, x) = (random(&[6, 32], 1), Var::from_tensor(&random(&[3, 32], 2))?);
    for stored in [weight.to_dtype(DType::BF16)?, ops::quantize(&weight, ops::Quantization::Q4_0)?] {
        for config in [config(), config().dora(true)] {
            let run = |weight: Tensor| -> Result<Vec<Tensor>> {
                let mut layer = Adapted::from(Linear::new(weight.clone(), None));
                layer.inject(&config)?;
                nudge(&layer, 1);
                assert_eq!(layer.weight().id(), weight.id());
                let y = layer.forward(&x)?;
                let gradients = y.sqr()?.mean_all()?.backward()?;
                let vars = layer.trainable_vars().into_iter().chain([x.clone()]);
                Ok(vars.map(|var| gradients.get(&var).unwrap().clone()).chain([y]).collect())
            };
            for (narrow, wide) in run(stored.clone())?.iter().zip(run(ops::dense(&stored, DType::F32)?)?) {
                assert_close(narrow, &wide, 1e-4);
            }
        }
    }
    Ok(())
}

#[test]
fn bf16_arithmetic_keeps_the_adapters_f32() -> Result<()> {
    let config = everywhere().bias(BiasMode::All);
    let mut half = Net::load(3, seeded(DType::BF16))?;
    half.inject(&config)?;
    nudge(&half, 1);
    assert_eq!(half.output().dtype(), DType::BF16);
    assert_close(&half.output(), &trained(&config, 1).output(), 0.15);
    let gradients = half.loss(false)?.backward()?;
    assert!(half.trainable_vars().iter().all(|var| gradients.get(var).unwrap().dtype() == DType::F32));

    let table = random(&[5, 4], 1).to_dtype(DType::BF16)?;
    let embedding = Adapted::from(Embedding::new(table.clone(), 4)).with_output_dtype(DType::F32);
    let row = embedding.forward(&Tensor::new(&[3u32], &Device::Cpu)?)?;
    assert_eq!((row.dtype(), values(&row)), (DType::F32, values(&table.get(3)?)));
    Ok(())
}

#[test]
fn a_heads_loss_is_that_of_its_logits_adapted_or_not() -> Result<()> {
    let (hidden, targets) = (random(&[3, WIDTH], 1), Tensor::new(&[12u32, 0, 4], &Device::Cpu)?);
    let mut merged = trained(&everywhere(), 1);
    merged.merge()?;
    for head in [net().lm_head, trained(&everywhere(), 1).lm_head, merged.lm_head] {
        let expected = candle_nn::loss::cross_entropy(&head.forward(&hidden)?, &targets)?;
        assert_close(&head.cross_entropy(&hidden, &targets)?, &expected, 1e-6);
    }
    Ok(())
}
