//! The newer decoders, against what PEFT gave in tests/python/families.py, and however they are run.

use candle_core::{Device, Tensor};
use lora_core::checkpoint::LoadOptions;
use lora_core::ops::{self, Quantization};
use lora_core::prelude::*;
use lora_core::{Model, Pass, Precision};
use lora_tests::{assert_close, fixture, max_difference, relative_error};
use serde_json::json;
use tempfile::TempDir;

use crate::running::gradients;
use crate::support::*;

const FAMILIES: [&str; 7] = ["gemma3", "gemma4", "qwen3_5", "phi3", "smollm3", "qwen3_moe", "mixtral"];

fn with_pefts_adapter(name: &str, options: LoadOptions) -> Model {
    let mut model = try_load(model_folder(name), options).unwrap();
    model.load_adapter(fixture(&format!("families/{name}"))).unwrap();
    model
}

#[test]
fn pefts_adapter_gives_its_loss_and_its_six_steps_with_or_without_kernels() {
    let (cases, data, work) =
        (read_lines(fixture("families/expected.jsonl")), fixture("families/records.jsonl"), TempDir::new().unwrap());
    assert_eq!(Vec::from_iter(cases.iter().map(|case| &case["model"])), FAMILIES);
    for (case, name) in cases.iter().zip(FAMILIES) {
        let found = loss(&with_pefts_adapter(name, LoadOptions::default()), &data);
        assert!((found - case["loss"].as_f64().unwrap()).abs() < 1e-4, "{case}: {found}");
        for (kernels, steps) in [("", 6), ("plain", 2)] {
            let flags = format!(
                "--lr 0.005 --schedule constant --weight-decay 0.01 --batch-size 2 --steps {steps} --no-shuffle"
            );
            let mut train = lora();
            train
                .args(["train", "--precision", "exact", "--overwrite"])
                .args(flags.split(' '))
                .env("LORA_KERNELS", kernels);
            train.arg("--model").arg(model_folder(name)).arg("--adapter").arg(fixture(&format!("families/{name}")));
            json_of(train.arg("--data").arg(&data).arg("--out").arg(work.path()));
            let metrics = read_lines(work.path().join("metrics.jsonl"));
            assert_eq!(metrics.len(), steps);
            for (step, expected) in metrics.iter().zip(case["steps"].as_array().unwrap()) {
                assert!(
                    (step["loss"].as_f64().unwrap() - expected.as_f64().unwrap()).abs() < 1e-3,
                    "{name}: {step} for {expected}"
                );
            }
        }
    }
}

#[test]
fn decoding_with_the_cache_equals_one_whole_pass() {
    let ids = Tensor::from_iter((0..14u32).map(|index| index * 23), &Device::Cpu).unwrap();
    let ropes = [json!({ "rope_type": "yarn", "factor": 4.0 }), json!({ "rope_type": "dynamic", "factor": 2.0 })];
    let stretched = ropes.map(|rope| load(with_settings("llama", json!({ "rope_parameters": rope }))));
    for model in FAMILIES.map(|name| with_pefts_adapter(name, LoadOptions::default())).iter().chain(&stretched) {
        let (whole, pass) = (decoder(model).hidden_states(&ids, &Pass::default()).unwrap(), Pass::decoding());
        for (start, count) in [(0, 6), (6, 1), (7, 1), (8, 5), (13, 1)] {
            let states = ops::no_grad(|| decoder(model).hidden_states(&ids.narrow(0, start, count)?, &pass)).unwrap();
            assert_close(&states, &whole.narrow(0, start, count).unwrap(), 1e-4);
        }
    }
}

#[test]
fn a_cache_is_refused_once_its_rotation_no_longer_holds() {
    let (model, pass) = (load(model_folder("phi3")), Pass::decoding());
    let ids = Tensor::arange(0u32, 20, &Device::Cpu).unwrap();
    decoder(&model).hidden_states(&ids, &pass).unwrap();
    assert_refused(decoder(&model).hidden_states(&ids, &pass).map_err(Into::into), &["rotation changes"]);
}

#[test]
fn checkpointing_rounding_and_merging_keep_the_numbers() {
    for name in FAMILIES {
        let mut model = with_pefts_adapter(name, LoadOptions::default());
        let (expected, expected_gradients) = (logits(&model), gradients(&model, false));
        assert!(relative_error(&gradients(&model, true), &expected_gradients) < 1e-5, "{name}");
        let fast = with_pefts_adapter(name, LoadOptions::default().precision(Precision::Fast));
        assert!((1e-6..5e-3).contains(&relative_error(&gradients(&fast, false), &expected_gradients)), "{name}");
        let small = with_pefts_adapter(name, LoadOptions::default().quantization(Quantization::Q8_0));
        let errors =
            [relative_error(&logits(&small), &expected), relative_error(&gradients(&small, true), &expected_gradients)];
        // Gemma 4 does not scale its attention scores down, so rounding moves its gradient far. Finite differences check that.
        assert!((1e-4..0.1).contains(&errors[0]) && (errors[1] < 0.3 || name == "gemma4"), "{name}: {errors:?}");
        model.merge().unwrap();
        assert!(relative_error(&logits(&model), &expected) < 0.1, "{name}");
    }
}

#[test]
fn gradients_match_finite_differences() {
    for (name, quantization) in [("gemma4", None), ("gemma4", Some(Quantization::Q8_0)), ("qwen3_5", None)] {
        let model = with_pefts_adapter(name, LoadOptions::default().quantization(quantization));
        let report = lora_core::check_gradients(&model, |model| logits(model).sqr()?.mean_all()).unwrap();
        assert!(report.checked().len() >= 20, "{name}: {report:?}");
    }
}

#[test]
fn experts_combine_and_switch_by_row() {
    let mut model = with_pefts_adapter("mixtral", LoadOptions::default());
    let (base, expected) = (logits(&load(model_folder("mixtral"))), logits(&model));
    assert!(max_difference(&base, &expected) > 0.01);
    model.load_named_adapter("again", fixture("families/mixtral")).unwrap();
    model.combine_adapters("both", &[("default", 0.25), ("again", 0.75)]).unwrap();
    model.set_adapter("both").unwrap();
    assert_close(&logits(&model), &expected, 1e-4);

    model.set_packed_adapters(&[None, Some("again"), Some("both")], &ops::Packing::new([5, 2, 9])).unwrap();
    let by_row = Tensor::cat(&[base.narrow(0, 0, 5).unwrap(), expected.narrow(0, 5, 11).unwrap()], 0).unwrap();
    assert_close(&logits(&model), &by_row, 1e-4);
}

#[test]
fn what_peft_cannot_do_with_experts_is_refused() {
    let inject = |config: LoraConfig| load(model_folder("qwen3_moe")).inject(&config);
    assert_refused(inject(LoraConfig::new(2, 4.0, Some(0.1)).all_linear()), &["dropout", "experts"]);
    assert_refused(
        inject(LoraConfig::new(2, 4.0, None).targets(["up_proj"])),
        &["gate_proj and up_proj are one layer"],
    );
    assert_eq!(inject(LoraConfig::new(2, 4.0, Some(0.1))).unwrap().layers().len(), 8);
}
