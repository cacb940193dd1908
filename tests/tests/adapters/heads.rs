//! New heads are saved, and what PEFT could not load is left out or renamed.

use std::collections::BTreeSet;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{Embedding, Linear, VarBuilder, VarMap};
use lora_core::prelude::*;
use lora_tests::random;
use serde_json::json;

use crate::common::*;

fn keys(model: &impl LoraModel) -> BTreeSet<String> {
    tensors(saved(model)).into_keys().map(|key| key.replace("base_model.model.", "")).collect()
}

fn made_up() -> Linear {
    candle_nn::linear(8, 3, VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu)).unwrap()
}

fn drawn() -> Linear {
    Linear::new(Tensor::randn(0f32, 1.0, (3, 8), &Device::Cpu).unwrap(), None)
}

type Classifier = std::collections::BTreeMap<&'static str, Adapted<Linear>>;

#[test]
fn a_head_that_is_not_the_checkpoints_is_trained_and_saved() -> Result<()> {
    let cases: [(_, fn() -> Linear, _); 6] = [
        ("score", made_up, true),
        ("classifier", drawn, true),
        ("classifier", drawn, false),
        ("head", made_up, true),
        ("head", made_up, false),
        ("head", drawn, true),
    ];
    for (name, head, is_named) in cases {
        let build = |vb: VarBuilder| {
            Ok(Classifier::from([("body", candle_nn::linear(8, 8, vb.pp("body"))?.into()), (name, head().into())]))
        };
        let new =
            || if is_named { with_checkpoint_names(seeded(DType::F32), build) } else { build(seeded(DType::F32)) };
        let output = |model: &Classifier| model[name].forward(&model["body"].forward(&random(&[2, 8], 1))?);
        let (mut model, mut again) = (new()?, new()?);
        model.inject(&config().targets(["body"]))?;
        nudge(&model, 1);
        assert!(var_names(&model).contains(&format!("{name}.weight")), "{name}, {is_named}");
        again.load_adapter(saved(&model))?;
        assert_same(&output(&again)?, &output(&model)?);
    }
    Ok(())
}

#[test]
fn the_checkpoints_head_and_an_excluded_one_stay_frozen() -> Result<()> {
    let build = |is_stored: bool| {
        with_checkpoint_names(seeded(DType::F32), |vb| {
            let head = if is_stored { candle_nn::linear(8, 3, vb.pp("score"))? } else { made_up() };
            Ok(Classifier::from([("body", candle_nn::linear(8, 8, vb.pp("body"))?.into()), ("score", head.into())]))
        })
    };
    for (mut model, config) in [(build(true)?, config()), (build(false)?, config().exclude_modules(["score"]))] {
        model.inject(&config.targets(["body"]))?;
        assert_eq!(var_names(&model), ["body.lora_A.weight", "body.lora_B.weight"]);
    }
    Ok(())
}

#[test]
fn torchs_multihead_attention_is_left_out_unless_asked_for() -> Result<()> {
    let build = || {
        with_checkpoint_names(seeded(DType::F32), |vb| {
            let packed = vb.get((16, 8), "head.in_proj_weight")?.chunk(2, 0)?;
            let stored = |name: &str| candle_nn::linear(8, 8, vb.pp(name)).map(Adapted::from);
            let head =
                [("q_proj", Linear::new(packed[0].clone(), None).into()), ("out_proj", stored("head.out_proj")?)];
            let block = [("q_proj", stored("block.q_proj")?), ("out_proj", stored("block.out_proj")?)];
            Ok(std::collections::BTreeMap::from([("block", Classifier::from(block)), ("head", head.into())]))
        })
    };
    let adapted = |targets: &[&str]| -> Result<Vec<String>> {
        let mut model = build()?;
        let summary = model.inject(&config().targets(targets))?;
        assert!(summary.to_string().contains("MultiheadAttention"));
        build()?.load_adapter(saved(&model))?;
        Ok(summary.layers().into_iter().map(str::to_owned).collect())
    };
    assert_eq!(adapted(&["all-linear"])?, ["block.out_proj", "block.q_proj"]);
    assert_eq!(adapted(&["q_proj", "out_proj"])?, ["block.out_proj", "block.q_proj"]);
    assert_eq!(adapted(&["q_proj", "head.out_proj"])?, ["block.q_proj", "head.out_proj"]);

    let mut model = build()?;
    model.inject(&config().targets(["q_proj"]))?;
    let as_peft_writes = saved(&model);
    set_config(&as_peft_writes, "exclude_modules", json!(null));
    Ok(build()?.load_adapter(as_peft_writes)?)
}

#[test]
fn modules_that_transformers_renames_are_saved_under_its_names() -> Result<()> {
    let block = "segformer.encoder.block.1.0";
    let build = || {
        with_checkpoint_names(seeded(DType::F32), |vb| {
            let names = ["attention.self.query", "attention.output.dense", "mlp.dense1"];
            names.iter().map(|name| Ok(candle_nn::linear(8, 8, vb.pp(block).pp(name))?.into())).collect()
        })
    };
    let (mut model, mut again): (Vec<Adapted<Linear>>, _) = (build()?, build()?);
    model.inject(&config().targets(["query", "o_proj"]))?;
    nudge(&model, 1);
    let expected = ["o_proj.lora_A", "o_proj.lora_B", "q_proj.lora_A", "q_proj.lora_B"];
    assert_eq!(keys(&model), expected.map(|end| format!("segformer.stages.1.blocks.0.attention.{end}.weight")).into());
    assert_eq!(read_config(saved(&model))["target_modules"], json!(["o_proj", "q_proj"]));
    again.load_adapter(saved(&model))?;
    assert_same(&again[0].forward(&random(&[2, 8], 1))?, &model[0].forward(&random(&[2, 8], 1))?);
    Ok(())
}

#[test]
fn marians_tokens_are_saved_where_peft_looks_for_them() -> Result<()> {
    #[replace_layer_fields]
    #[derive(LoraModel)]
    struct Marian {
        #[lora(rename = "model.shared")]
        shared: Embedding,
        #[lora(rename = "model.encoder.embed_tokens")]
        embed_tokens: Embedding,
        up: Linear,
    }
    let build = || {
        let table = Embedding::new(random(&[13, 8], 1), 8);
        Marian { shared: table.clone().into(), embed_tokens: table.into(), up: linear(8, 8, "up").into() }
    };
    let (mut model, mut again) = (build(), build());
    model.inject(&config().trainable_tokens([3, 4]))?;
    nudge(&model, 1);
    let folder = saved(&model);
    assert_eq!(read_config(&folder)["trainable_token_indices"], json!([3, 4]));
    assert_eq!(keys(&model).first().unwrap(), "model.encoder.embed_tokens.token_adapter.trainable_tokens_delta");
    again.load_adapter(&folder)?;
    assert_same(&again.shared.forward(&ids())?, &model.embed_tokens.forward(&ids())?);

    rename_tensors(&folder, |key| key.replace("encoder.embed_tokens", "shared"));
    again.load_adapter(&folder)?;
    assert_same(&again.embed_tokens.forward(&ids())?, &model.shared.forward(&ids())?);
    Ok(())
}
