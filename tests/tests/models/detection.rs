//! Telling the built-in architectures apart, with a config and without.

use std::fs;

use lora_core::ArchRegistry;
use lora_core::checkpoint::{Checkpoint, LoadOptions};
use lora_tests::assert_close;
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

fn bare(name: &str, rename: impl Fn(&str) -> String) -> TempDir {
    let folder = with_names(name, |tensor| Some(rename(tensor)));
    fs::remove_file(folder.path().join("config.json")).unwrap();
    folder
}

#[test]
fn a_config_decides_the_architecture() {
    for name in DECODERS.into_iter().chain(CLASSIFIERS) {
        let expected = if name == "llama3" { "llama" } else { name };
        assert_eq!(ArchRegistry::linked().unwrap().detect(&checkpoint(name)).unwrap().id(), expected);
    }
}

#[test]
fn inspect_names_bare_weights_with_and_without_prefixes() {
    for name in DECODERS.into_iter().chain(CLASSIFIERS) {
        let expected = if ["llama3", "mistral"].contains(&name) { "llama" } else { name };
        let headless = |tensor: &str| {
            ["model.", "roberta.", "vit."].iter().fold(tensor, |t, p| t.trim_start_matches(p)).to_owned()
        };
        let folders =
            [bare(name, str::to_owned), bare(name, |t| format!("module._orig_mod.{t}")), bare(name, headless)];
        for folder in folders {
            let report = json_of(lora().arg("inspect").arg(folder.path().join("model.safetensors")));
            assert_eq!(report["architecture"], expected);
        }
    }
}

#[test]
fn what_bare_weights_cannot_tell_is_listed_and_never_guessed() {
    let folder = bare("llama", str::to_owned);
    let unknown = ["num_attention_heads", "rms_norm_eps", "rope_theta"];
    let report = json_of(lora().arg("inspect").arg(folder.path())).to_string();
    let refusal =
        failure_of(lora().arg("eval").arg("--model").arg(folder.path()).arg("--data").arg(peft("tokens.jsonl")));
    for setting in unknown {
        assert!(report.contains(setting) && refusal.contains(setting), "{setting}: {report} {refusal}");
    }
    assert!(report.contains("model.layers.1.mlp.down_proj") && refusal.contains("config.json"));
}

#[test]
fn inspect_lists_the_layers_of_a_model_with_no_head() {
    let report = json_of(lora().arg("inspect").arg(model_folder("bert"))).to_string();
    assert!(report.contains("bert.encoder.layer.1.attention.self.query") && !report.contains("classifier"), "{report}");
}

#[test]
fn detection_reads_no_weights() {
    let folder = copy_of("qwen3");
    let opened = Checkpoint::open(&folder).unwrap();
    fs::File::options().write(true).open(folder.path().join("model.safetensors")).unwrap().set_len(0).unwrap();
    let registry = ArchRegistry::linked().unwrap();
    assert_eq!(registry.detect(&opened).unwrap().id(), "qwen3");
    assert_refused(registry.load(&opened, &LoadOptions::default()), &["model.safetensors", "embed_tokens"]);
}

#[test]
fn a_look_alike_is_refused() {
    for (name, model_type) in [("llama", "gemma"), ("qwen3", "olmo2"), ("roberta", "electra"), ("vit", "deit")] {
        let folder = with_settings(name, json!({ "model_type": model_type }));
        assert_refused(try_load(&folder, LoadOptions::default()), &[model_type, "not supported"]);
    }
    let mislabelled = with_settings("gpt2", json!({ "model_type": "llama" }));
    assert_refused(try_load(&mislabelled, LoadOptions::default()), &["\"llama\"", "its tensors"]);
}

#[test]
fn shapes_that_clash_are_not_recognised() {
    let swapped = |name: &str| match name {
        _ if name.contains("gate_proj") => name.replace("gate_proj", "down_proj"),
        _ => name.replace("down_proj", "gate_proj"),
    };
    assert_refused(try_load(bare("llama", swapped), LoadOptions::default()), &["no architecture recognises"]);
}

#[test]
fn other_spellings_load_the_same_model() {
    type Rename = fn(&str) -> String;
    let spellings: [(&str, Rename); 4] = [
        ("llama", |name| name.replace("model.layers.0.", "model.layers.0._orig_mod.")),
        ("qwen2", |name| format!("_orig_mod.module.{name}")),
        ("gpt2", |name| format!("transformer.{name}")),
        ("bert", |name| format!("bert.{name}").replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")),
    ];
    for (name, rename) in spellings {
        let renamed = try_load(with_names(name, |tensor| Some(rename(tensor))), three_classes()).unwrap();
        assert_close(&logits(&renamed), &logits(&try_load(model_folder(name), three_classes()).unwrap()), 0.0);
    }
}

#[test]
fn a_training_scripts_pth_file_loads() {
    // It holds the ViT in bf16, under `state_dict`, `module.` and the names of transformers 5.
    let folder = copy_of("vit");
    fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    fs::copy(model_folder("pickles/vit.pth"), folder.path().join("epoch-3.pth")).unwrap();
    assert_close(&logits(&load(&folder)), &logits(&load(model_folder("vit"))), 0.02);
}
