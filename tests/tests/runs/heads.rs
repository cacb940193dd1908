//! A run keeps a head only if it is for the data's classes, and trains what the data needs beside it.

use std::collections::BTreeMap;

use candle_core::{Device, safetensors};
use lora_tests::values;
use serde_json::json;

use crate::bad_input::fails;
use crate::command::{TRAIN, Workspace};
use crate::toy::assert_mentions;

const MOODS: &str = "--data %../cases/records/moods.jsonl";

/// The A and B of each layer.
fn updates(work: &Workspace, folder: &str) -> BTreeMap<String, Vec<f32>> {
    let tensors = safetensors::load(work.path(folder).join("adapter_model.safetensors"), &Device::Cpu).unwrap();
    let in_layers = |name: &str| Some(name[name.find("layer")?..].to_owned()).filter(|name| name.contains("lora_"));
    tensors.iter().filter_map(|(name, tensor)| Some((in_layers(name)?, values(tensor)))).collect()
}

#[test]
fn labelled_texts_make_a_decoder_a_classifier() {
    let work = Workspace::new();
    work.succeeds(&format!("train --model @llama {MOODS} --rank 2 --lr 0.02 --steps 12 --out out"));
    assert_eq!(work.json(&format!("eval --adapter out {MOODS}"))["accuracy"], 1.0);
    let as_text = work.json(&format!("train --model @llama {MOODS} --objective sft --dry-run"));
    assert_mentions(as_text["preview"].as_str().unwrap(), &["lovely day."]);
    assert!(!as_text["preview"].as_str().unwrap().contains("happy"));
}

#[test]
fn an_adapter_of_another_task_gives_its_layers_to_a_new_head() {
    let work = Workspace::new();
    for (index, first) in [
        "@bert --data %pairs.jsonl",
        "@bert --data %triplets.jsonl",
        "@bert --data %tags.conll",
        "@llama --data train.jsonl",
    ]
    .into_iter()
    .enumerate()
    {
        let [start, next] = ["start", "next"].map(|name| format!("{name}{index}"));
        work.succeeds(&format!("train --model {first} --rank 2 --lr 0.02 --steps 2 --out {start}"));
        let line = format!("train --adapter {start} --task regress --data %numbers.jsonl");
        work.succeeds(&format!("{line} --steps 0 --out {next}"));
        assert!(updates(&work, &next) == updates(&work, &start) && !updates(&work, &start).is_empty(), "{first}");

        let loss = || work.json(&format!("eval --adapter {next} --data %numbers.jsonl"))["loss"].as_f64().unwrap();
        let before = loss();
        work.succeeds(&format!("{line} --lr 0.02 --steps 25 --out {next} --overwrite"));
        assert!(loss() < before / 2.0, "{first}: {before} and then {}", loss());
    }
}

#[test]
fn numbers_stand_for_a_heads_classes_only_if_it_knows_them() {
    let work = Workspace::new();
    let texts = [("good", "up"), ("bad", "down"), ("very good", "up"), ("very bad", "down")];
    work.write_records("named.jsonl", texts.map(|(text, label)| json!({"text": text, "label": label})));
    work.succeeds("train --model @bert --data named.jsonl --rank 2 --alpha 4 --lr 0.02 --steps 12 --out named");
    work.succeeds("merge --adapter named --out merged --dtype f32");
    let first_loss = |up: u32| {
        let number = |label| if label == "up" { up } else { 1 - up };
        work.write_records("a.jsonl", texts.map(|(text, label)| json!({"text": text, "label": number(label)})));
        work.json("train --model merged --data a.jsonl --steps 1 --out out --overwrite")["loss"].as_f64().unwrap()
    };
    // The other way round, the old head would start far above chance.
    assert!(first_loss(1) < 0.2 && (first_loss(0) - 2_f64.ln()).abs() < 0.1);
}

#[test]
fn a_run_with_given_class_names_resumes_and_repeats() {
    let work = Workspace::new();
    work.write_records("a.jsonl", [("good", 1), ("bad", 0)].map(|(text, label)| json!({"text": text, "label": label})));
    let line = "train --model @bert --data a.jsonl --class-names no,yes --rank 2 --lr 0.02 --schedule constant";
    work.succeeds(&format!("{line} --steps 12 --out whole"));
    work.succeeds(&format!("{line} --steps 5 --out parts"));
    work.succeeds("train --resume --out parts --steps 12");
    work.succeeds("train --config whole/run.toml --out again");
    assert!(work.adapter("parts") == work.adapter("whole") && work.adapter("again") == work.adapter("whole"));
    assert_eq!(work.json("predict --adapter whole good")[0]["label"], "yes");
}

#[test]
fn thousands_of_classes_are_scored_without_a_matrix() {
    let work = Workspace::new();
    let record = |class: usize| json!({"text": "a", "label": format!("class {class}")});
    work.write_records("all.jsonl", (0..8000).map(record));
    work.write_records("ten.jsonl", (0..10).map(record));
    work.succeeds("train --model @bert --data all.jsonl --task classify --rank 2 --steps 0 --out out");
    let scores = work.json("eval --adapter out --data ten.jsonl");
    let wrong: u64 = scores["mistakes"].as_array().unwrap().iter().map(|it| it["count"].as_u64().unwrap()).sum();
    assert_eq!(wrong as f64, (10.0 * (1.0 - scores["accuracy"].as_f64().unwrap())).round());
    assert!(scores["confusion"].is_null() && scores["classes"]["class 9"]["count"] == 1);
}

#[test]
fn an_end_token_that_the_base_never_trained_is_learnt() {
    let work = Workspace::new();
    work.copy_model("llama", "base");
    let path = work.path("base/model.safetensors");
    let mut tensors = safetensors::load(&path, &Device::Cpu).unwrap();
    // The end token's rows become those of the token before it, as unused rows are all alike.
    for table in tensors.values_mut().filter(|tensor| tensor.dims().first() == Some(&320)) {
        *table = table.slice_assign(&[2..3, 0..table.dim(1).unwrap()], &table.narrow(0, 1, 1).unwrap()).unwrap();
    }
    safetensors::save(&tensors, path).unwrap();
    work.write_records("a.jsonl", [json!({"prompt": "a\n", "completion": "cat"})]);
    let line = "train --model base --data a.jsonl --lr 0.02 --schedule constant";
    assert_mentions(&work.succeeds(&format!("{line} --steps 30 --out out")).stderr, &["End token"]);
    work.succeeds(&format!("{line} --steps 60 --out out --resume"));
    let answer = work.json("generate --adapter out --prompt a --max-tokens 30");
    assert!(answer["text"] == "cat" && answer["tokens"].as_u64().unwrap() < 5, "{answer}");

    assert!(!work.succeeds(&format!("{TRAIN} --steps 1 --out sound")).stderr.contains("End token"));
}

#[test]
fn records_that_name_images_are_refused_by_a_text_model_until_the_field_is_ignored() {
    let work = Workspace::new();
    work.write_records("a.jsonl", [json!({"file_name": "scan.jpg", "prompt": "Is it sound?\n", "completion": "yes"})]);
    for command in ["train --out out", "eval", "generate"] {
        fails(
            &work,
            &format!("{command} --model @llama --data a.jsonl"),
            &["names images", "--ignore-field file_name"],
        );
    }
    work.succeeds("train --model @llama --data a.jsonl --ignore-field file_name --lr 0.02 --steps 40 --out out");
    assert_eq!(work.json("generate --adapter out --data a.jsonl")[0]["generated"], "yes");
}
