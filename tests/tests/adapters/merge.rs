//! Merging, and going back.

use candle_core::{DType, Module, Result};
use candle_nn::Linear;
use lora_core::prelude::*;
use lora_core::{BiasMode, ops};
use lora_tests::{assert_close, max_difference, random};

use crate::common::*;

#[test]
fn dora_gives_the_same_output_through_merge_unmerge_merge() -> Result<()> {
    let mut model = trained(&everywhere().dora(true), 1);
    let unmerged = model.output();
    model.merge()?;
    let merged = model.output();
    assert_close(&merged, &unmerged, 1e-5);
    model.unmerge()?;
    assert_same(&model.output(), &unmerged);
    model.merge()?;
    model.merge()?;
    assert_same(&model.output(), &merged);
    Ok(())
}

#[test]
fn bf16_is_summed_in_f32_rounded_once_and_restored_bit_for_bit() -> Result<()> {
    let weight = random(&[16, 16], 1).to_dtype(DType::BF16)?;
    let mut layer = Adapted::from(Linear::new(weight.clone(), None));
    layer.inject(&LoraConfig::new(2, 4.0, None))?;
    nudge(&layer, 1);
    let change = (var(&layer, "lora_B.weight") * 2.0)?.matmul(&var(&layer, "lora_A.weight"))?;
    let once = (weight.to_dtype(DType::F32)? + &change)?.to_dtype(DType::BF16)?;
    assert!(max_difference(&once, &(&weight + change.to_dtype(DType::BF16)?)?) > 0.0);

    layer.merge()?;
    assert_eq!(layer.weight().dtype(), DType::BF16);
    assert_same(layer.weight(), &once);
    layer.unmerge()?;
    assert_eq!(layer.weight().id(), weight.id());
    assert_same(&weight, &random(&[16, 16], 1).to_dtype(DType::BF16)?);
    Ok(())
}

#[test]
fn merging_into_a_tied_head_leaves_the_embedding_and_other_clones_alone() -> Result<()> {
    let base = net();
    let mut model = base.clone();
    model.inject(&config().targets(["lm_head"]))?;
    nudge(&model, 1);
    let unmerged = model.output();
    model.merge()?;
    assert_close(&model.output(), &unmerged, 1e-5);
    assert_differs(model.lm_head.weight(), model.embed.embeddings());
    assert_same(model.embed.embeddings(), net().embed.embeddings());
    assert_same(&base.output(), &net().output());
    Ok(())
}

#[test]
fn biases_and_saved_modules_merge_even_where_the_base_has_no_bias() -> Result<()> {
    let mut model = trained(&config().lora_bias(true).bias(BiasMode::All).modules_to_save(["norm", "embed"]), 1);
    let unmerged = model.output();
    model.merge()?;
    nudge(&model, 2);
    assert_close(&model.output(), &unmerged, 1e-5);
    assert!(model.blocks[0].down.bias().is_some());
    model.unmerge()?;
    assert!(model.blocks[0].down.bias().is_none());
    Ok(())
}

#[test]
fn switching_or_removing_a_merged_adapter_leaves_none_of_it() -> Result<()> {
    let mut model = trained(&everywhere(), 1);
    model.merge()?;
    let mut removed = model.clone();
    removed.remove_adapter("default")?;
    model.disable_adapters()?;
    assert_same(&model.output(), &net().output());
    assert_same(&removed.output(), &net().output());
    assert_fails(model.merge(), &["no active adapter"]);
    Ok(())
}

#[test]
fn a_quantised_base_is_refused_and_nothing_is_merged() -> Result<()> {
    let quantised = Linear::new(ops::quantize(&random(&[4, 32], 1), ops::Quantization::Q8_0)?, None);
    let dense = linear(3, 32, "dense");
    let mut pair = [Adapted::from(dense.clone()), quantised.into()];
    pair.inject(&config())?;
    nudge(&pair, 1);
    let before = pair[0].forward(&random(&[1, 3], 2))?;
    assert_fails(pair.merge(), &["1: ", "without quantisation"]);
    assert_eq!(pair[0].weight().id(), dense.weight().id());
    assert_same(&pair[0].forward(&random(&[1, 3], 2))?, &before);
    Ok(())
}
