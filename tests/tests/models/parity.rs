//! The models against numbers from transformers and PEFT, which `tests/python/make_adapters.py` recorded.

use candle_core::{Device, Tensor};
use lora_core::prelude::*;
use lora_tests::{assert_close, values};
use tempfile::TempDir;

use crate::support::*;

#[test]
fn decoders_give_pefts_loss_with_its_adapters() {
    let cases = read_lines(peft("decoders.jsonl"));
    assert!(DECODERS.iter().all(|&name| cases.iter().filter(|case| case["model"] == name).count() >= 7));
    let disagreeing = cases.iter().filter_map(|case| {
        let mut model = load(model_folder(case["model"].as_str().unwrap()));
        if let Some(Err(error)) = case["adapter"].as_str().map(|adapter| model.load_adapter(peft(adapter))) {
            return Some(format!("{case}: {error}"));
        }
        let loss = loss(&model, &peft(case["data"].as_str().unwrap()));
        let agrees = (loss - case["loss"].as_f64().unwrap()).abs() < 1e-4;
        (!agrees).then(|| format!("{case}: got {loss}"))
    });
    assert_eq!(disagreeing.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn classifiers_give_pefts_logits_with_its_adapters() {
    let cases = read_lines(peft("classifiers.jsonl"));
    assert_eq!(cases.len(), 4);
    for case in cases {
        let model = adapted(case["model"].as_str().unwrap(), case["adapter"].as_str().unwrap());
        let expected: Vec<Vec<f32>> = serde_json::from_value(case["logits"].clone()).unwrap();
        assert_close(&logits(&model), &Tensor::new(expected, &Device::Cpu).unwrap(), 1e-4);
    }
}

#[test]
fn vit_takes_targets_in_either_spelling_and_saves_the_new_one() {
    let saved_keys = |targets: [&str; 2]| {
        let (mut model, out) = (load(model_folder("vit")), TempDir::new().unwrap());
        model.inject(&LoraConfig::new(2, 4.0, None).targets(targets)).unwrap();
        model.save_adapter(out.path()).unwrap();
        let mut keys: Vec<String> = read_tensors(out.path().join("adapter_model.safetensors")).into_keys().collect();
        keys.sort();
        keys
    };
    let keys = saved_keys(["query", "intermediate.dense"]);
    assert_eq!(keys, saved_keys(["q_proj", "fc1"]));
    assert_eq!(keys.len(), 10);
    assert_eq!(keys[2], "base_model.model.vit.layers.0.attention.q_proj.lora_A.weight");
}

fn assert_follows_peft(name: &str) {
    let case = read_lines(peft("training.jsonl")).into_iter().find(|case| case["model"] == name).unwrap();
    let folder = TempDir::new().unwrap();
    let (start, out) = (peft(&format!("{name}-start")), folder.path().join("out"));
    let flags = "--lr 0.01 --schedule constant --warmup 0 --weight-decay 0.01 --clip 1 --batch-size 2 --steps 6";
    let mut train = lora();
    train.args(["train", "--no-shuffle"]).args(flags.split(' ')).arg("--model").arg(model_folder(name));
    json_of(train.arg("--adapter").arg(&start).arg("--data").arg(peft("train.jsonl")).arg("--out").arg(&out));

    let metrics = read_lines(out.join("metrics.jsonl"));
    assert_eq!(metrics.len(), 6);
    for (step, expected) in metrics.iter().zip(case["losses"].as_array().unwrap()) {
        assert!((step["loss"].as_f64().unwrap() - expected.as_f64().unwrap()).abs() < 1e-3, "{step} for {expected}");
    }
    let [start, theirs, ours] =
        [start, peft(&format!("{name}-end")), out].map(|folder| read_tensors(folder.join("adapter_model.safetensors")));
    assert_eq!(ours.len(), theirs.len());
    let distance = |from: &Tensor, to: &Tensor| values(&(from - to).unwrap()).iter().map(|x| x * x).sum::<f32>().sqrt();
    for (key, theirs) in &theirs {
        let (error, change) = (distance(&ours[key], theirs), distance(&start[key], theirs));
        assert!(error < 0.01 * change, "{key} is {error} away after a change of {change}");
    }
}

#[test]
fn six_steps_on_llama_follow_peft() {
    assert_follows_peft("llama");
}

#[test]
fn six_steps_of_dora_on_qwen3_follow_peft() {
    assert_follows_peft("qwen3");
}

#[test]
fn six_steps_on_gpt2_follow_peft() {
    assert_follows_peft("gpt2");
}
