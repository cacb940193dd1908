//! Labelled text.

use lora_core::checkpoint::LoadOptions;
use lora_core::data::{self, DataOptions};
use lora_core::train::{Examples, evaluate};
use lora_tests::fixture;
use serde_json::json;

use crate::support::{Folder, assert_logits, assert_mentions, llama, outputs};

#[test]
fn predictions_are_those_of_transformers_also_for_text_that_is_cut() {
    let loaded = Folder::of("roberta").load();
    let expected = outputs()["logits"].as_object().unwrap().clone();
    let texts = Vec::from_iter(expected.keys());
    let predictions = data::predict(&loaded.model, &loaded.checkpoint, &texts, &DataOptions::default(), 2).unwrap();
    assert_eq!(predictions.len(), 3);
    for (prediction, logits) in predictions.iter().zip(expected.values()) {
        assert_logits(prediction.logits(), logits);
        let class = loaded.model.labels().iter().position(|name| name == prediction.label()).unwrap();
        assert!(prediction.logits().iter().all(|&logit| logit <= prediction.logits()[class]));
    }
}

#[test]
fn loss_and_accuracy_follow_from_the_logits() {
    let loaded = Folder::of("roberta").load();
    let logits: Vec<f32> = serde_json::from_value(outputs()["logits"]["a good film"].clone()).unwrap();
    let dataset = loaded.read("a.csv", "text,label\na good film,positive\na good film,negative\na good film,neutral\n");
    let expected = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln() - (logits[2] + logits[0]) / 2.0;
    let first_two = dataset.loss(&loaded.model, &[0, 1], false).unwrap();
    assert!((first_two.mean().to_scalar::<f32>().unwrap() - expected).abs() < 1e-4);
    assert_eq!(evaluate(&loaded.model, &Examples::from_dataset(&dataset, false), 2).unwrap().accuracy(), Some(1. / 3.));
}

#[test]
fn a_run_does_not_resume_with_other_class_weights() {
    use lora_core::prelude::*;
    let (loaded, out) = (Folder::of("roberta").load(), tempfile::tempdir().unwrap());
    let dataset = loaded.read("a.csv", "text,label\na good film,positive\na bad film,negative\n");
    let resume = |weights: &str| {
        let (mut model, dataset) = (loaded.model.clone(), dataset.clone().with_class_weights(weights)?);
        model.inject(&LoraConfig::new(2, 4.0, None))?;
        let trainer = lora_core::train::Trainer::new().steps(1).out(&out).resume(true);
        trainer.train(&mut model, &Examples::from_dataset(&dataset, false), |_| ()).map(|report| report.steps())
    };
    assert_eq!([resume("positive=2").unwrap(), resume("positive=2").unwrap()], [1, 1]);
    let message = resume("positive=3").unwrap_err().to_string();
    assert!(message.contains("the weights of the classes was [1.0, 1.0, 2.0] and is now [1.0, 1.0, 3.0]"), "{message}");
}

#[test]
fn class_ids_follow_the_sorted_names() {
    let folder = Folder::of("bert");
    let labels = |text: &str| data::labels(folder.write("a.csv", text), &DataOptions::default()).unwrap();
    assert_eq!(labels("text,label\na,spam\nb, ham \nc,spam\n").unwrap(), ["ham", "spam"]);
    assert_eq!(labels("text,label\na,10\nb,2.0\nc,-1\nd,1E+01\n").unwrap(), ["-1", "2", "10"]);
    assert_eq!(labels("text,label\na,TRUE\nb,False\nc,true\n").unwrap(), ["false", "true"]);
    assert_eq!(labels("prompt,completion\na,b\n"), None);

    let options = DataOptions::default().text_field("review").label_field("mood").max_len(4);
    let path = folder.write("b.csv", "review;mood\na good film;up\nbad;down\n");
    let loaded = folder.load_with(&LoadOptions::default().labels(data::labels(&path, &options).unwrap()));
    let dataset = loaded.open(path, &options).unwrap();
    assert_eq!(loaded.model.labels(), ["down", "up"]);
    assert_mentions(dataset.preview(2).unwrap(), &["[CLS] a good [SEP] ⟦up⟧", "[CLS] bad [SEP] ⟦down⟧"]);
    assert_eq!(
        dataset.stats().to_string(),
        "2 records in 2 classes, 7 tokens; 1 cut at 4 tokens, 0 skipped; 1 token lost to the cut"
    );
}

#[test]
fn numbers_stand_for_the_classes_of_a_model_that_names_them() {
    let loaded = Folder::of("roberta").load();
    let numbered = loaded.open(fixture("data/parquet/labelled.parquet"), &DataOptions::default()).unwrap();
    let named = loaded.read("a.csv", "text,label\na good film,positive\na bad ending,negative\n");
    assert_eq!(numbered.fingerprint(), named.fingerprint());
}

#[test]
fn bad_labels_are_named() {
    let loaded = Folder::of("roberta").load();
    let cases = [
        (json!({"text": "a", "label": "glad"}), r#"no class "glad" (it has "negative", "neutral", "positive")"#),
        (json!({"text": "a", "label": "NaN"}), "missing value"),
        (json!({"text": "a", "label": 3}), r#"no class "3""#),
        (json!({"text": "a", "label": [0, 1]}), "each record has one class"),
        (json!({"text": "a", "stars": 1}), "pass `label_field` stars"),
    ];
    for (record, cause) in cases {
        assert_mentions(loaded.refusal("a.jsonl", record.to_string()), &["a.jsonl:1:", cause]);
    }
}

#[test]
fn a_language_model_has_no_classes() {
    let loaded = llama();
    let error = data::predict(&loaded.model, &loaded.checkpoint, &["a"], &DataOptions::default(), 1).unwrap_err();
    assert_mentions(error, &["lora generate"]);
    let labelled = Folder::of("roberta").load().read("a.csv", "text,label\na,neutral\n");
    assert_mentions(labelled.loss(&loaded.model, &[0], false).unwrap_err(), &["another kind of model"]);
}

#[test]
fn a_class_in_another_spelling_is_found_if_only_one_fits() {
    let named = |a, b, c| Folder::of("roberta").set("config.json", "id2label", json!({"0": a, "1": b, "2": c}));
    let loaded = named("True", "False", "1.0").load();
    let dataset = loaded.read("a.csv", "text,label\na,False\nb,TRUE\nc,1\n");
    assert_mentions(dataset.preview(3).unwrap(), &["⟦False⟧", "⟦True⟧", "⟦1.0⟧"]);
    assert_mentions(named("Up", "UP", "down").load().refusal("a.csv", "text,label\na,up\n"), &["no class"]);

    let sorted = LoadOptions::default().labels(["false", "maybe", "true"].map(String::from).to_vec());
    let reordered = named("True", "False", "Maybe").load_with(&sorted);
    let loss = |loaded: &crate::support::Loaded| loaded.loss(&loaded.read("a.csv", "text,label\na,True\n"));
    assert!((loss(&reordered) - loss(&loaded)).abs() < 1e-6);
}
