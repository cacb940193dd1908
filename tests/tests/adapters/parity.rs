//! Every kind of layer against what real PEFT computed. `fixtures/layers/make_layers.py` wrote the fixtures.

use std::collections::HashMap;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{Conv1d, Conv1dConfig, Conv2d, Conv2dConfig, Embedding, LayerNorm, Linear, VarBuilder};
use lora_core::prelude::*;
use lora_tests::{assert_close, fixture, max_difference};

use crate::common::*;

const CASES: [&str; 6] = ["plain", "grouped", "dora", "patterns", "lora-only", "whole"];

#[replace_layer_fields]
#[derive(Clone, LoraModel)]
pub struct Layers {
    embed: Embedding,
    norm: LayerNorm,
    linear: Linear,
    unbiased: Linear,
    conv1d: Conv1d,
    grouped1d: Conv1d,
    conv2d: Conv2d,
    grouped2d: Conv2d,
}

fn read(name: &str) -> HashMap<String, Tensor> {
    candle_core::safetensors::load(fixture(&format!("layers/{name}.safetensors")), &Device::Cpu).unwrap()
}

#[replace_layer_fields]
impl Layers {
    pub fn new() -> Result<Self> {
        let vb = VarBuilder::from_tensors(read("base"), DType::F32, &Device::Cpu);
        let dilated = Conv1dConfig { stride: 2, padding: 2, dilation: 2, ..Default::default() };
        let strided = Conv2dConfig { stride: 2, padding: 1, ..Default::default() };
        Ok(Self {
            embed: candle_nn::embedding(11, 6, vb.pp("embed"))?,
            norm: candle_nn::layer_norm(6, 1e-5, vb.pp("norm"))?,
            linear: candle_nn::linear(6, 5, vb.pp("linear"))?,
            unbiased: candle_nn::linear_no_bias(5, 4, vb.pp("unbiased"))?,
            conv1d: candle_nn::conv1d(4, 6, 3, dilated, vb.pp("conv1d"))?,
            grouped1d: candle_nn::conv1d(
                6,
                4,
                2,
                Conv1dConfig { groups: 2, ..Default::default() },
                vb.pp("grouped1d"),
            )?,
            conv2d: candle_nn::conv2d(3, 4, 3, strided, vb.pp("conv2d"))?,
            grouped2d: candle_nn::conv2d(4, 6, 3, Conv2dConfig { groups: 2, ..strided }, vb.pp("grouped2d"))?,
        })
    }

    fn forward(&self, inputs: &HashMap<String, Tensor>) -> Result<Tensor> {
        let tokens = inputs["ids"].apply(&self.embed)?.apply(&self.norm)?.apply(&self.linear)?.tanh()?;
        let tokens = self.unbiased.forward(&tokens)?.transpose(1, 2)?;
        let sequence = tokens.apply(&self.conv1d)?.tanh()?.apply(&self.grouped1d)?;
        let picture = inputs["image"].apply(&self.conv2d)?.tanh()?.apply(&self.grouped2d)?;
        Tensor::cat(&[sequence.flatten_from(1)?, picture.flatten_from(1)?], 1)
    }

    pub fn output(&self) -> Tensor {
        self.forward(&read("expected")).unwrap()
    }
}

pub fn with_adapter(case: &str) -> Layers {
    let mut model = Layers::new().unwrap();
    model.load_adapter(fixture(&format!("layers/{case}"))).unwrap();
    model
}

#[test]
fn outputs_and_gradients_are_pefts() -> Result<()> {
    let expected = read("expected");
    for case in CASES {
        let model = with_adapter(case);
        let output = model.forward(&expected)?;
        assert_close(&output, &expected[&format!("{case}.output")], 1e-5);

        let gradients = (output * &expected["slope"])?.sum_all()?.backward()?;
        let vars = model.named_trainable_vars();
        for (name, var) in &vars {
            let pefts = &expected[&format!("{case}.gradient.{name}")];
            let size = pefts.abs()?.max_all()?.to_scalar::<f32>()?;
            assert!(max_difference(gradients.get(var).unwrap(), pefts) <= 1e-5 * size, "{case}: {name}");
        }
        let is_trained = |key: &&String| {
            key.starts_with(&format!("{case}.gradient.")) && !key.contains("original_") && !key.contains("_to_save")
        };
        assert_eq!(vars.len(), expected.keys().filter(is_trained).count(), "{case}");
    }
    Ok(())
}

#[test]
fn merged_weights_are_pefts() -> Result<()> {
    let expected = read("expected");
    for case in CASES.into_iter().filter(|&case| case != "grouped") {
        let mut model = with_adapter(case);
        model.merge()?;
        assert_close(&model.forward(&expected)?, &expected[&format!("{case}.output")], 1e-5);
        for (name, ours) in [
            ("embed.weight", model.embed.embeddings()),
            ("norm.bias", model.norm.bias().unwrap()),
            ("linear.weight", model.linear.weight()),
            ("linear.bias", model.linear.bias().unwrap()),
            ("conv1d.weight", model.conv1d.weight()),
            ("conv2d.weight", model.conv2d.weight()),
            ("conv2d.bias", model.conv2d.bias().unwrap()),
        ] {
            assert_close(ours, &expected[&format!("{case}.merged.{name}")], 2e-6);
        }
    }
    Ok(())
}

#[test]
fn saving_gives_pefts_tensors_and_settings_back() {
    for case in CASES {
        let (theirs, ours) = (fixture(&format!("layers/{case}")), saved(&with_adapter(case)));
        let (mut original, written) = (tensors(&theirs), tensors(&ours));
        original.retain(|key, _| !key.contains("original_module") && !key.contains("modules_to_save"));
        assert_eq!(original.len(), written.len(), "{case}");
        original.iter().for_each(|(key, tensor)| assert_same(&written[key], tensor));
        let pefts = read_config(&theirs);
        for (field, value) in read_config(&ours).as_object().unwrap() {
            assert_eq!(value, &pefts[field], "{case}: {field}");
        }
    }
}

#[test]
fn a_bin_file_in_bf16_loads_as_f32() -> Result<()> {
    let folder = tempfile::tempdir()?;
    std::fs::copy(fixture("layers/plain/bf16.bin"), folder.path().join("adapter_model.bin"))?;
    std::fs::copy(fixture("layers/plain").join(CONFIG), folder.path().join(CONFIG))?;
    let mut model = Layers::new()?;
    model.load_adapter(&folder)?;
    let exact = tensors(fixture("layers/plain"));
    for (name, var) in model.named_trainable_vars() {
        assert_eq!(var.dtype(), DType::F32);
        assert_same(&var, &exact[&format!("base_model.model.{name}")].to_dtype(DType::BF16)?);
    }
    Ok(())
}

#[test]
fn every_case_passes_finite_differences() -> Result<()> {
    let inputs = read("expected");
    for case in CASES {
        let loss = |model: &Layers| (model.forward(&inputs)? * &inputs["slope"])?.sum_all();
        let report = check_gradients(&with_adapter(case), loss)?;
        assert!(report.unchecked().is_empty(), "{case}: {report}");
    }
    Ok(())
}

#[test]
fn what_peft_cannot_do_on_a_layer_is_refused_by_name() -> Result<()> {
    let mut model = Layers::new()?;
    let grouped = |rank| LoraConfig::new(rank, 1.0, None).targets(["linear", "grouped2d"]);
    assert_fails(model.inject(&grouped(3)), &["grouped2d", "rank 3", "2 groups"]);
    assert_fails(model.inject(&grouped(2).dora(true)), &["grouped2d", "DoRA"]);
    assert_fails(model.inject(&config().targets(["embed"]).lora_bias(true)), &["embed", "lora_bias"]);
    assert!(model.adapter_names().is_empty());

    let mut model = with_adapter("grouped");
    let before = model.output();
    assert_fails(model.merge(), &["grouped1d", "cannot be merged"]);
    assert_same(&model.output(), &before);
    Ok(())
}
