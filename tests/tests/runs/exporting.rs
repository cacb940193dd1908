//! `merge` and `export` keep what was learnt, or write nothing.

use std::fs;

use candle_core::{Device, safetensors};
use lora_tests::fixture;
use serde_json::{Value, json};

use crate::bad_input::fails;
use crate::command::{TRAIN, Workspace};

/// Multiplies each tensor of `file` that has `part` in its name.
fn scale(work: &Workspace, file: &str, part: &str, factor: f64) {
    let mut tensors = safetensors::load(work.path(file), &Device::Cpu).unwrap();
    for (_, tensor) in tensors.iter_mut().filter(|(name, _)| name.contains(part)) {
        *tensor = (&*tensor * factor).unwrap();
    }
    safetensors::save(&tensors, work.path(file)).unwrap();
}

#[test]
fn the_default_type_keeps_the_update() {
    let work = Workspace::new();
    work.succeeds("train --model @qwen3 --data train.jsonl --lr 2e-5 --steps 1 --out faint");
    work.succeeds("train --model @qwen3 --data train.jsonl --lr 0.01 --steps 5 --out strong");
    for (command, adapter, dtype) in [
        ("merge", "faint", "f32"),
        ("merge", "strong", "bf16"),
        ("export", "faint", "f32"),
        ("export", "strong", "f16"),
    ] {
        let out = format!("{command}-{adapter}");
        let report = work.json(&format!("{command} --adapter {adapter} --out {out}"));
        assert!(report["dtype"] == dtype && report["kept"].as_f64().unwrap() > 0.9, "{out}: {report}");
        let [base, adapted, written] =
            ["--model @qwen3", &format!("--adapter {adapter}"), &format!("--model {out}")].map(|it| work.loss(it));
        assert!((written - adapted).abs() < 0.05 * (base - adapted).abs(), "{out}: {base}, {adapted}, {written}");
    }
}

#[test]
fn values_that_are_not_finite_are_one_error_and_spare_the_old_result() {
    let work = Workspace::new();
    work.succeeds(&format!("{TRAIN} --rank 2 --lr 0.02 --steps 1 --out lora"));
    let lines = ["merge --out merged", "export --out a.gguf", "export --adapter-only --out b.gguf"];
    let lines = lines.map(|line| format!("{line} --adapter lora --overwrite"));
    lines.iter().for_each(|line| drop(work.succeeds(line)));

    scale(&work, "lora/adapter_model.safetensors", "0.self_attn.v_proj.lora_B", 1e9);
    for line in &lines {
        fails(&work, &format!("{line} --dtype f16"), &["not finite in f16", "--dtype f32"]);
        assert_eq!(work.json(line)["dtype"], "f32");
    }
    // Each factor is finite, and their product is not.
    scale(&work, "lora/adapter_model.safetensors", "0.self_attn.v_proj.lora_A", 1e36);
    lines.iter().for_each(|line| fails(&work, line, &["not finite"]));
    fails(&work, "merge --adapter lora --out new/merged", &["not finite"]);
}

#[test]
fn a_weight_that_is_not_finite_is_the_same_error_in_every_command() {
    let work = Workspace::new();
    for model in ["llama", "roberta", "mpnet"] {
        work.copy(fixture("models").join(model), model);
        scale(&work, &format!("{model}/model.safetensors"), ".1.", f64::NAN);
    }
    for line in [
        "embed --model mpnet hello",
        "predict --model roberta hello",
        "export --model llama --out a.gguf",
        "generate --model llama --prompt hello",
        "eval --model llama --data train.jsonl",
        "train --model llama --data %../preferences/dpo-texts.jsonl --out out",
    ] {
        fails(&work, line, &["model.safetensors", "not finite"]);
    }
}

#[test]
fn preferences_and_rewards_say_what_is_not_finite() {
    let work = Workspace::new();
    work.succeeds(&format!("{TRAIN} --rank 2 --lr 0.02 --steps 1 --out lora"));
    scale(&work, "lora/adapter_model.safetensors", "lora_", 1e30);
    work.copy(fixture("preferences"), "data");
    work.write_records("prompts.jsonl", [json!({"prompt": "a"})]);
    for data in ["data/dpo-texts.jsonl", "data/kto-texts.jsonl", "prompts.jsonl --reward json --max-tokens 4"] {
        for command in ["train --out out", "eval"] {
            fails(&work, &format!("{command} --adapter lora --data {data}"), &["not finite"]);
        }
    }
}

#[test]
fn a_merged_speech_model_keeps_its_language() {
    let work = Workspace::new();
    work.copy(fixture("tasks/clips"), "clips");
    work.write_records("clips/metadata.jsonl", [json!({"file_name": "0.flac", "text": "a cat"})]);
    work.succeeds("train --model @whisper --data clips --language de --rank 2 --lr 0.02 --steps 1 --out lora");
    work.succeeds("merge --adapter lora --out merged");
    let settings: Value =
        serde_json::from_slice(&fs::read(work.path("merged/generation_config.json")).unwrap()).unwrap();
    assert_eq!((&settings["language"], &settings["task"]), (&json!("de"), &json!("transcribe")));
    let [merged, adapted] = ["--model merged", "--adapter lora"]
        .map(|model| work.json(&format!("generate {model} --data clips/0.flac --max-tokens 6")));
    assert_eq!(merged, adapted);
}
