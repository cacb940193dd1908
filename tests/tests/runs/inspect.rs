//! `lora inspect`.

use std::collections::HashMap;

use lora_tests::fixture;
use serde_json::json;

use crate::command::{TRAIN, Workspace};
use crate::toy::assert_mentions;

#[test]
fn names_each_architecture_as_transformers_does() {
    let work = Workspace::new();
    for name in ["llama", "mistral", "qwen2", "qwen3", "gpt2", "bert", "roberta", "vit"] {
        assert_eq!(work.json(&format!("inspect @{name}"))["architecture"], name);
    }
}

#[test]
fn lists_a_checkpoints_layers_and_sizes() {
    let work = Workspace::new();
    let found = work.json("inspect @llama");
    assert_eq!((&found["parameters"], &found["unknown_settings"]), (&json!(28_832), &json!([])));
    let layer = json!({ "name": "model.layers.1.self_attn.k_proj", "kind": "linear", "shape": [16, 32] });
    assert!(found["layers"].as_array().unwrap().contains(&layer), "{found}");
    let text = work.succeeds("inspect @llama").stdout;
    assert_mentions(&text, &["28,832", "model.layers.*.self_attn.k_proj", "2 x linear [16, 32]"]);
}

#[test]
fn describes_bare_weights_that_the_other_commands_refuse() {
    let work = Workspace::new();
    let tensors = candle_core::safetensors::load(fixture("models/llama/model.safetensors"), &candle_core::Device::Cpu);
    for prefix in ["", "module.", "_orig_mod."] {
        let renamed =
            tensors.as_ref().unwrap().iter().map(|(name, tensor)| (format!("{prefix}{name}"), tensor.clone()));
        candle_core::safetensors::save(&renamed.collect::<HashMap<_, _>>(), work.path("bare.safetensors")).unwrap();
        let found = work.json("inspect bare.safetensors");
        assert_eq!(found["architecture"], "llama");
        assert_mentions(&found["unknown_settings"].to_string(), &["num_attention_heads"]);

        let refused = work.run("eval --model bare.safetensors --data train.jsonl");
        assert_eq!(refused.status, Some(1));
        assert_mentions(&refused.stderr, &["num_attention_heads"]);
    }
}

#[test]
fn describes_an_adapter() {
    let work = Workspace::new();
    work.succeeds(&format!("{TRAIN} --out out --steps 1 --rank 3 --alpha 5 --target v_proj"));
    for location in ["out", "out/adapter_model.safetensors"] {
        let found = work.json(&format!("inspect {location}"));
        let facts = ["kind", "architecture", "rank", "alpha", "parameters"].map(|key| found[key].clone());
        assert_eq!(facts, [json!("adapter"), json!("llama"), json!(3), json!(5.0), json!(2 * 3 * (32 + 16))]);
        assert_eq!(found["layers"][1], json!({ "name": "model.layers.1.self_attn.v_proj", "rank": 3 }));
    }
    assert_mentions(&work.succeeds("inspect out").stdout, &["LoRA, rank 3, alpha 5", "2 x rank 3"]);
}
