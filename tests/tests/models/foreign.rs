//! Adapters and heads that other tools wrote, or that were made for another task.

use std::fs;

use lora_core::checkpoint::LoadOptions;
use lora_core::prelude::*;
use lora_core::{ArchRegistry, Model, ModelFiles, TaskName};
use lora_tests::assert_close;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// A copy of one of PEFT's adapters, with other settings.
fn adapter_with(name: &str, settings: Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::copy(peft(name).join("adapter_model.safetensors"), folder.path().join("adapter_model.safetensors")).unwrap();
    let mut config = read_json(peft(name).join("adapter_config.json"));
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    fs::write(folder.path().join("adapter_config.json"), config.to_string()).unwrap();
    folder
}

fn open(model: impl AsRef<std::path::Path>, adapter: impl AsRef<std::path::Path>) -> lora_core::Result<Model> {
    ModelFiles::open(Some(model.as_ref()), Some(adapter.as_ref()))?
        .load(&ArchRegistry::linked()?, LoadOptions::default())
}

#[test]
fn unsloths_adapter_loads_on_the_original_base() {
    let settings = json!({
        "base_model_name_or_path": "unsloth/tiny-bnb-4bit", "revision": "unsloth", "unsloth_training_method": "qlora",
        "unsloth_load_in_4bit": true, "loftq_config": {"loftq_bits": 4}, "ensure_weight_tying": true,
    });
    let folder = adapter_with("llama-dora", settings);
    assert_refused(ModelFiles::open(None, Some(folder.path())), &["bitsandbytes", "original", "`model`"]);
    assert_close(
        &logits(&open(model_folder("llama"), &folder).unwrap()),
        &logits(&adapted("llama", "llama-dora")),
        0.0,
    );

    let tied = adapter_with("llama-head", json!({"ensure_weight_tying": true}));
    assert_refused(open(model_folder("llama"), tied), &["missing", "embed_tokens.lora_embedding_A"]);
}

#[test]
fn mlx_lms_adapter_gives_the_logits_of_its_peft_twin() {
    let (mut model, with_dora) = (load(model_folder("llama")), TempDir::new().unwrap());
    model.inject(&LoraConfig::new(3, 60.0, None).targets(["1.self_attn.v_proj", "embed_tokens"]).dora(true)).unwrap();
    model.trainable_vars().iter().for_each(|var| var.set(&lora_tests::random(var.dims(), 1)).unwrap());
    model.save_adapter(&with_dora).unwrap();

    for (twin, has_magnitudes) in [(peft("llama-end"), false), (with_dora.path().to_owned(), true)] {
        let (folder, config) = (TempDir::new().unwrap(), read_json(twin.join("adapter_config.json")));
        let expected = logits(&open(model_folder("llama"), &twin).unwrap());
        let convert = |(key, tensor): (String, candle_core::Tensor)| {
            let key = key.replace("base_model.model.", "").replace("lora_magnitude_vector", "m");
            let key = key.replace("lora_embedding_A", "lora_a").replace("lora_embedding_B", "lora_b");
            let key = key.replace("lora_A.weight", "lora_a").replace("lora_B.weight", "lora_b");
            (key, if tensor.rank() == 2 { tensor.t().unwrap().contiguous().unwrap() } else { tensor })
        };
        let tensors = read_tensors(twin.join("adapter_model.safetensors")).into_iter().map(convert).collect();
        let weights = folder.path().join("adapters.safetensors");
        candle_core::safetensors::save(&tensors, &weights).unwrap();
        assert_refused(open(model_folder("llama"), &folder), &["mlx-lm's adapter_config.json", "scale"]);

        let scale = config["lora_alpha"].as_f64().unwrap() / config["r"].as_f64().unwrap();
        let own =
            json!({"model": model_folder("llama"), "fine_tune_type": "lora", "lora_parameters": {"scale": scale}});
        fs::write(folder.path().join("adapter_config.json"), own.to_string()).unwrap();
        for location in [folder.path(), &weights] {
            assert_close(&logits(&open(model_folder("llama"), location).unwrap()), &expected, 1e-5);
        }
        let described = json_of(lora().arg("inspect").arg(folder.path()));
        assert_eq!(
            [&described["format"], &described["rank"], &described["dora"]],
            [&json!("mlx-lm"), &config["r"], &json!(has_magnitudes)]
        );

        // It trains on into PEFT's format, with the base that it names.
        let (mut train, out) = (lora(), folder.path().join("out"));
        train.args(["train", "--steps", "1", "--lr", "0", "--data"]).arg(peft("train.jsonl")).arg("--out").arg(&out);
        json_of(train.arg("--adapter").arg(folder.path()));
        assert_close(&logits(&open(model_folder("llama"), &out).unwrap()), &expected, 1e-5);
    }
}

#[test]
fn a_saved_head_loads_though_two_of_its_classes_have_one_name() {
    let (base, folder) =
        (with_settings("vit", json!({"id2label": {"0": "crane", "1": "cat", "2": "crane"}})), TempDir::new().unwrap());
    let mut model = load(&base);
    model.inject(&LoraConfig::new(2, 4.0, None)).unwrap();
    model.save_adapter(&folder).unwrap();
    // PEFT writes no names.
    let weights = folder.path().join("adapter_model.safetensors");
    candle_core::safetensors::save(&read_tensors(&weights), &weights).unwrap();
    let reopened = open(&base, &folder).unwrap();
    assert_eq!(reopened.labels(), ["crane", "cat", "crane"]);
    assert_close(&logits(&reopened), &logits(&model), 0.0);
}

#[test]
fn a_head_for_another_task_is_refused_or_replaced() {
    let tagger = with_settings("roberta", json!({"architectures": ["RobertaForTokenClassification"]}));
    let scorer = with_settings("roberta", json!({"id2label": {"0": "LABEL_0"}}));
    let weights = scorer.path().join("model.safetensors");
    let mut tensors = read_tensors(&weights);
    tensors
        .iter_mut()
        .filter(|(name, _)| name.contains("out_proj"))
        .for_each(|(_, it)| *it = it.narrow(0, 0, 1).unwrap());
    candle_core::safetensors::save(&tensors, &weights).unwrap();
    for (base, task) in [(&tagger, "token classification"), (&scorer, "one logit")] {
        assert_refused(try_load(base, LoadOptions::default().task(TaskName::Classify)), &[task, "new head"]);
        let with_seed =
            |seed| logits(&try_load(base, with_labels(&["negative", "neutral", "positive"]).seed(seed)).unwrap());
        assert!(lora_tests::max_difference(&with_seed(1), &with_seed(2)) > 1e-3);
    }

    let (mut classifier, of_tagger) = (
        try_load(model_folder("bert"), three_classes()).unwrap(),
        adapter_with("bert", json!({"task_type": "TOKEN_CLS"})),
    );
    assert_refused(classifier.load_adapter(of_tagger), &["TOKEN_CLS", "each token"]);
    let regression = adapter_with("bert", json!({}));
    let weights = regression.path().join("adapter_model.safetensors");
    let mut tensors = read_tensors(&weights);
    tensors
        .iter_mut()
        .filter(|(name, _)| name.contains("classifier"))
        .for_each(|(_, it)| *it = it.narrow(0, 0, 1).unwrap());
    candle_core::safetensors::save(&tensors, &weights).unwrap();
    assert_eq!(open(model_folder("bert"), regression).unwrap().task_name(), Some(TaskName::Regress));
}
