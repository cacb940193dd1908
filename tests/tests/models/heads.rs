//! A classifier's head: kept, reordered or new.

use candle_core::Device;
use candle_core::Tensor;
use lora_core::checkpoint::LoadOptions;
use lora_core::prelude::*;
use lora_tests::{assert_close, max_difference};
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

#[test]
fn the_checkpoints_head_comes_with_its_labels() {
    assert_eq!(load(model_folder("vit")).labels(), ["blue", "green", "red"]);
    assert_eq!(load(with_settings("vit", json!({ "id2label": null }))).labels(), ["LABEL_0", "LABEL_1", "LABEL_2"]);
    let short = with_settings("vit", json!({ "id2label": { "0": "only" } }));
    assert_refused(try_load(&short, LoadOptions::default()), &["config.json", "id2label", "3 rows"]);
}

#[test]
fn known_classes_keep_their_rows_in_the_order_asked_for() {
    let picked = try_load(model_folder("roberta"), with_labels(&["positive", "negative"])).unwrap();
    let columns = Tensor::new(&[2u32, 0], &Device::Cpu).unwrap();
    assert_close(&logits(&picked), &logits(&load(model_folder("roberta"))).index_select(&columns, 1).unwrap(), 1e-6);
}

#[test]
fn as_many_classes_under_other_names_get_a_new_head() {
    let (own, moods) = (logits(&load(model_folder("roberta"))), ["glad", "calm", "sad"]);
    let is_kept =
        |folder: &std::path::Path, options| max_difference(&logits(&try_load(folder, options).unwrap()), &own) < 1e-6;
    assert!(!is_kept(&model_folder("roberta"), with_labels(&moods)));
    assert!(!is_kept(&model_folder("roberta"), with_labels(&["1", "2", "3"])));
    assert!(is_kept(&model_folder("roberta"), with_labels(&["NEGATIVE", "Neutral", "positive"])));

    let (unnamed, names) = (with_settings("roberta", json!({ "id2label": null })), moods.map(String::from).to_vec());
    assert!(!is_kept(unnamed.path(), with_labels(&moods)));
    assert!(is_kept(unnamed.path(), with_labels(&["0", "1", "2"])));
    assert!(is_kept(unnamed.path(), LoadOptions::default().class_names(names.clone())));
    assert_refused(try_load(model_folder("roberta"), LoadOptions::default().class_names(names)), &["and not \"glad\""]);
}

#[test]
fn a_new_head_follows_the_seed() {
    let with_seed = |seed| logits(&try_load(model_folder("bert"), with_labels(&["no", "yes"]).seed(seed)).unwrap());
    assert_eq!(with_seed(1).dims(), [3, 2]);
    assert_close(&with_seed(1), &with_seed(1), 0.0);
    assert!(max_difference(&with_seed(1), &with_seed(2)) > 1e-3);
}

#[test]
fn no_head_and_no_labels_is_refused() {
    assert_refused(try_load(model_folder("bert"), LoadOptions::default()), &["no classification head", "`adapter`"]);
    assert_refused(try_load(model_folder("bert"), with_labels(&["a", "a"])), &["labels that differ"]);
}

#[test]
fn every_new_layer_is_saved_with_the_adapter() {
    for (name, missing) in [("bert", "pooler"), ("roberta", "classifier"), ("vit", "classifier")] {
        let base = with_names(name, |tensor| (!tensor.contains(missing)).then(|| tensor.to_owned()));
        let (mut model, out) = (try_load(&base, with_labels(&["no", "yes"])).unwrap(), TempDir::new().unwrap());
        model.inject(&LoraConfig::new(2, 4.0, None).targets(["all-linear"])).unwrap();
        model.save_adapter(out.path()).unwrap();
        let keys = read_tensors(out.path().join("adapter_model.safetensors"));
        assert!(!keys.keys().any(|key| key.contains("classifier") && key.contains("lora_")), "{name} adapts its head");

        let mut other = try_load(&base, with_labels(&["no", "yes"]).seed(9)).unwrap();
        assert!(max_difference(&logits(&other), &logits(&model)) > 1e-3);
        other.load_adapter(out.path()).unwrap();
        assert_close(&logits(&other), &logits(&model), 1e-6);
    }
}

#[test]
fn the_labels_follow_the_active_adapter() {
    let (mut tuned, folder) =
        (try_load(model_folder("vit"), with_labels(&["cat", "dog"])).unwrap(), TempDir::new().unwrap());
    tuned.inject(&LoraConfig::new(2, 4.0, None)).unwrap();
    tuned.save_adapter(&folder).unwrap();
    let info = lora_core::AdapterInfo::open(&folder).unwrap();
    assert_eq!((info.labels(), info.rank(), info.alpha()), (&tuned.labels()[..], 2, 4.0));

    let mut served = std::sync::Arc::new(load(info.base_model().unwrap()));
    let base = served.clone();
    served.load_adapter(&folder).unwrap();
    assert_eq!(served.labels(), ["cat", "dog"]);
    assert_eq!(base.labels(), ["blue", "green", "red"]);
    served.disable_adapters().unwrap();
    assert_eq!(served.labels(), base.labels());
}
