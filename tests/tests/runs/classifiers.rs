//! The command on classifiers, whose heads are new.

use std::fs;

use candle_core::Device;
use serde_json::{Value, json};

use crate::bad_input::fails;
use crate::command::{Workspace, metrics};
use crate::toy::{assert_mentions, assert_near};

fn logits(predictions: &Value) -> Vec<f32> {
    let each = predictions.as_array().unwrap().iter();
    each.flat_map(|it| serde_json::from_value::<Vec<f32>>(it["logits"].clone()).unwrap()).collect()
}

/// Trains on `data`, and checks that `inputs` get `labels` from the adapter and from the merged model.
fn learns(work: &Workspace, model: &str, data: &str, inputs: &str, labels: [&str; 2]) {
    work.copy(work.path(data), &format!("copy-{data}"));
    work.succeeds(&format!(
        "train --model {model} --data {data} --eval-data copy-{data} --out out --rank 2 --lr 0.02 --steps 12"
    ));
    let score = work.json(&format!("eval --adapter out --data {data}"));
    assert_eq!((&score["accuracy"], &score["tokens"]), (&json!(1.0), &json!(4)));
    assert_eq!(metrics(&work.path("out"), "eval_accuracy").last(), Some(&1.0));

    let predictions = work.json(&format!("predict --adapter out {inputs}"));
    assert_eq!([&predictions[0]["label"], &predictions[1]["label"]], labels);
    let lines = work.succeeds(&format!("predict --adapter out --batch-size 1 {inputs}")).stdout;
    assert_eq!(lines.lines().map(|line| line.split('\t').next().unwrap()).collect::<Vec<_>>(), labels);

    work.succeeds("merge --adapter out --out merged --dtype f32");
    let merged = work.json(&format!("predict --model merged {inputs}"));
    assert_eq!(merged[0]["label"], labels[0]);
    assert_near(&logits(&merged), &logits(&predictions), 1e-4);
}

fn reviews() -> Workspace {
    let work = Workspace::new();
    let reviews = [("good", "up"), ("bad", "down"), ("very good", "up"), ("very bad", "down")];
    work.write_records("reviews.jsonl", reviews.map(|(text, label)| json!({ "text": text, "label": label })));
    work
}

#[test]
fn a_text_encoder_with_no_head_learns_classes() {
    let work = reviews();
    learns(&work, "@bert", "reviews.jsonl", "good bad", ["up", "down"]);
    assert_eq!(work.json("inspect out")["labels"], json!(["down", "up"]));
}

#[test]
fn a_vision_model_learns_other_classes_than_its_own() {
    let work = Workspace::new();
    for (index, (class, shade)) in [("dark", 10), ("light", 240), ("dark", 40), ("light", 200)].into_iter().enumerate()
    {
        fs::create_dir_all(work.path("photos").join(class)).unwrap();
        let picture = image::GrayImage::from_pixel(20, 12, image::Luma([shade]));
        picture.save(work.path(&format!("photos/{class}/{index}.png"))).unwrap();
    }
    learns(&work, "@vit", "photos", "photos/light/1.png photos/dark/0.png", ["light", "dark"]);
}

#[test]
fn a_head_saved_without_class_names_takes_only_those_that_are_given() {
    let work = reviews();
    work.succeeds("train --model @bert --data reviews.jsonl --out out --rank 2 --steps 1");
    let named = work.json("eval --adapter out --data reviews.jsonl");

    // All that PEFT itself would have written.
    fs::create_dir(work.path("peft")).unwrap();
    let tensors = candle_core::safetensors::load(work.path("out/adapter_model.safetensors"), &Device::Cpu);
    candle_core::safetensors::save(&tensors.unwrap(), work.path("peft/adapter_model.safetensors")).unwrap();
    let config = work.config("out");
    let keys = ["peft_type", "task_type", "r", "lora_alpha", "target_modules", "modules_to_save"];
    let config: Value = keys.into_iter().map(|key| (key, config[key].clone())).collect();
    fs::write(work.path("peft/adapter_config.json"), config.to_string()).unwrap();

    let job = "--model @bert --adapter peft";
    fails(&work, &format!("eval {job} --data reviews.jsonl"), &["LABEL_0", "--class-names"]);
    assert_eq!(work.json(&format!("eval {job} --data reviews.jsonl --class-names down,up")), named);
    let own = work.json("predict --adapter out good");
    assert_eq!(work.json(&format!("predict {job} good --class-names down,up")), own);
    work.succeeds(&format!("merge {job} --class-names down,up --dtype f32 --out merged"));
    assert_eq!(work.json("predict --model merged good")[0]["label"], own[0]["label"]);
    fails(&work, &format!("predict {job} good --class-names a,b,c"), &["its head has the classes"]);
    assert_mentions(&work.succeeds("predict --model @bert --adapter peft good").stdout, &["LABEL_"]);
    assert_mentions(&work.run("predict --adapter peft good").stderr, &["does not name its base", "--model"]);
}

#[test]
fn no_head_stays_random_or_has_one_class() {
    let work = reviews();
    work.succeeds("train --model @roberta --data reviews.jsonl --out out --rank 2 --target query --steps 0");
    let mut tensors = candle_core::safetensors::load(work.path("out/adapter_model.safetensors"), &Device::Cpu).unwrap();
    tensors.retain(|name, _| name.contains("lora_"));
    candle_core::safetensors::save(&tensors, work.path("out/adapter_model.safetensors")).unwrap();
    let mut config = work.config("out");
    (config["modules_to_save"], config["task_type"]) = (Value::Null, Value::Null);
    fs::write(work.path("out/adapter_config.json"), config.to_string()).unwrap();
    work.succeeds("train --adapter out --data reviews.jsonl --out renewed --steps 0");
    assert_eq!(work.json("inspect renewed")["labels"], json!(["down", "up"]));

    work.write_records("one.jsonl", [json!({ "text": "good", "label": "positive" })]);
    work.succeeds("train --adapter out --data one.jsonl --out more --steps 0");
    assert_eq!(work.json("predict --adapter more good"), work.json("predict --model @roberta good"));
    assert_mentions(&work.run("train --model @bert --data one.jsonl --out new").stderr, &["at least 2"]);

    work.succeeds("train --model @bert --data reviews.jsonl --out pooled --rank 2 --steps 0");
    work.copy_model("bert", "base");
    let mut tensors = candle_core::safetensors::load(work.path("base/model.safetensors"), &Device::Cpu).unwrap();
    tensors.retain(|name, _| !name.contains("pooler"));
    candle_core::safetensors::save(&tensors, work.path("base/model.safetensors")).unwrap();
    assert_mentions(&work.run("predict --model base --adapter pooled good").stderr, &["neither", "pooler"]);
}
