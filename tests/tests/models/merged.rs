//! Merged folders. `tests/python/check_interop.py` loads them in transformers too.

use std::fs;

use candle_core::DType;
use lora_core::checkpoint::{Checkpoint, LoadOptions};
use lora_core::export::save_merged;
use lora_core::ops::Quantization;
use lora_core::prelude::*;
use lora_tests::{assert_close, max_difference};
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

fn merged(name: &str, adapter: &str, dtype: Option<DType>) -> TempDir {
    let out = TempDir::new().unwrap();
    save_merged(&adapted(name, adapter), &checkpoint(name), &out, dtype).unwrap();
    out
}

#[test]
fn a_merged_decoder_gives_pefts_loss() {
    for case in read_lines(peft("decoders.jsonl")) {
        let (name, Some(adapter)) = (case["model"].as_str().unwrap(), case["adapter"].as_str()) else { continue };
        let out = TempDir::new().unwrap();
        let saved = save_merged(&adapted(name, adapter), &checkpoint(name), &out, DType::F32);
        if adapter.ends_with("patterns") && !["llama3", "gpt2"].contains(&name) {
            assert_refused(saved, &["lora_bias", "unmerged"]);
            assert_eq!(fs::read_dir(&out).unwrap().count(), 0);
            continue;
        }
        saved.unwrap();
        let loss = loss(&load(&out), &peft(case["data"].as_str().unwrap()));
        assert!((loss - case["loss"].as_f64().unwrap()).abs() < 1e-4, "{case}: got {loss}");
    }
}

#[test]
fn a_tied_head_is_untied_only_if_the_adapter_changes_one_side() {
    let table = checkpoint("llama").tensor("model.embed_tokens.weight").unwrap();
    for (adapter, changed, kept) in [
        ("llama-head", "lm_head.weight", "model.embed_tokens.weight"),
        ("llama-embedding", "model.embed_tokens.weight", "lm_head.weight"),
    ] {
        let out = merged("llama", adapter, None);
        let tensors = read_tensors(out.path().join("model.safetensors"));
        assert_eq!(read_json(out.path().join("config.json"))["tie_word_embeddings"], false);
        assert_close(&tensors[kept], &table, 0.0);
        assert!(max_difference(&tensors[changed], &table) > 0.01);
    }
    let out = merged("llama", "llama-regex", None);
    assert_eq!(read_json(out.path().join("config.json"))["tie_word_embeddings"], true);
    assert!(!read_tensors(out.path().join("model.safetensors")).contains_key("lm_head.weight"));
}

#[test]
fn a_grown_vocabulary_is_recorded_with_the_adapters_tokenizer() {
    let (model, out) = (adapted("llama", "llama-grown"), TempDir::new().unwrap());
    assert_eq!(model.vocab_size(), Some(324));
    save_merged(&model, &checkpoint("llama").with_tokenizer_of(model_folder("roberta")).unwrap(), &out, None).unwrap();
    assert_eq!(read_json(out.path().join("config.json"))["vocab_size"], 324);
    assert_eq!(read_json(out.path().join("tokenizer.json")), read_json(model_folder("roberta/tokenizer.json")));
    assert_eq!(read_json(out.path().join("generation_config.json"))["eos_token_id"], 2);
}

#[test]
fn bf16_weights_are_summed_in_f32_and_rounded_once() {
    let (exact, rounded) = (merged("qwen3", "qwen3-dora", Some(DType::F32)), merged("qwen3", "qwen3-dora", None));
    assert_eq!(read_json(rounded.path().join("config.json"))["dtype"], "bfloat16");
    let rounded = read_tensors(rounded.path().join("model.safetensors"));
    for (name, exact) in read_tensors(exact.path().join("model.safetensors")) {
        assert_eq!(rounded[&name].dtype(), DType::BF16);
        assert_close(&rounded[&name], &exact.to_dtype(DType::BF16).unwrap(), 0.0);
    }
}

#[test]
fn a_merged_classifier_has_its_head_and_labels() {
    for (name, adapter, class, processor) in [
        ("bert", "bert", "BertForSequenceClassification", "tokenizer.json"),
        ("roberta", "roberta", "RobertaForSequenceClassification", "tokenizer.json"),
        ("vit", "vit-5", "ViTForImageClassification", "preprocessor_config.json"),
    ] {
        let out = merged(name, adapter, Some(DType::F32));
        let model = load(&out);
        assert_close(&logits(&model), &logits(&adapted(name, adapter)), 1e-4);
        assert_eq!(model.labels(), ["a", "b", "c"]);
        assert_eq!(read_json(out.path().join("config.json"))["architectures"], json!([class]));
        assert_eq!(read_json(out.path().join(processor)), read_json(model_folder(name).join(processor)));
    }
}

#[test]
fn a_model_that_is_merged_already_is_not_merged_twice() {
    let (mut model, out) = (adapted("llama", "llama-dora"), TempDir::new().unwrap());
    let expected = logits(&model);
    model.merge().unwrap();
    save_merged(&model, &checkpoint("llama"), &out, None).unwrap();
    assert_close(&logits(&load(&out)), &expected, 1e-4);
}

#[test]
fn what_would_lose_something_is_refused() {
    let (model, base, out) = (adapted("llama", "llama-regex"), copy_of("llama"), TempDir::new().unwrap());
    assert_refused(save_merged(&model, &Checkpoint::open(&base).unwrap(), &base, None), &["holds the base model"]);

    let mut small = try_load(&base, LoadOptions::default().quantization(Quantization::Q4_0)).unwrap();
    small.load_adapter(peft("llama-regex")).unwrap();
    assert_refused(save_merged(&small, &checkpoint("llama"), &out, None), &["quantised"]);

    model.save_adapter(&out).unwrap();
    assert_refused(save_merged(&model, &checkpoint("llama"), &out, None), &["holds an adapter"]);
}

#[test]
fn a_table_with_more_rows_than_the_tokenizer_is_not_resized() {
    assert!(read_json(model_folder("bert/tokenizer.json"))["model"]["vocab"].as_object().unwrap().len() < 200);
    let folder = TempDir::new().unwrap();
    let [data, adapter, out] = ["data.jsonl", "adapter", "merged"].map(|name| folder.path().join(name));
    fs::write(&data, "{\"text\": \"good film\", \"label\": \"up\"}\n{\"text\": \"bad\", \"label\": \"down\"}").unwrap();
    json_of(
        lora()
            .args(["train", "--steps", "2", "--model"])
            .arg(model_folder("bert"))
            .arg("--data")
            .arg(&data)
            .arg("--out")
            .arg(&adapter),
    );
    json_of(lora().arg("merge").arg("--adapter").arg(&adapter).arg("--out").arg(&out));
    let model = load(&out);
    assert_eq!((model.vocab_size(), model.labels()), (Some(320), ["down", "up"].map(String::from).to_vec()));
}
