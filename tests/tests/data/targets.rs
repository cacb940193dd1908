//! Pairs, labels, numbers and passages, as people save them.

use lora_core::checkpoint::LoadOptions;
use lora_core::data::{DataFiles, DataOptions, Dataset};
use lora_core::prelude::*;
use lora_core::train::Examples;
use lora_core::{ArchRegistry, ModelFiles, Result, TaskName};
use lora_tests::{fixture, random, values};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

use crate::support::{Folder, assert_mentions, assert_warns, examples};

/// The task that the command would take a file for, and its examples.
pub(crate) fn read(name: &str, text: &str, options: &DataOptions) -> Result<(TaskName, Dataset)> {
    let folder = Folder::of("bert");
    let (data, files) =
        (DataFiles::open([folder.write(name, text)])?, ModelFiles::open(Some(&fixture("models/bert")), None)?);
    let model = files.load_for_training(&ArchRegistry::linked()?, LoadOptions::default(), &data, options)?;
    Ok((model.task_name().unwrap(), Dataset::from_text(name, text, &model, files.checkpoint(), options)?))
}

#[track_caller]
pub(crate) fn assert_reads(name: &str, text: &str, task: TaskName, expected: &[&str]) {
    let (found, dataset) = read(name, text, &DataOptions::default()).unwrap();
    assert_eq!((found, examples(&dataset)), (task, Vec::from_iter(expected.iter().map(|it| it.to_string()))), "{text}");
    assert_warns(&dataset, &[]);
}

#[test]
fn the_files_of_glue_are_read_as_they_are() {
    let both = ["[CLS] \" red [SEP] blue [SEP] ⟦1⟧", "[CLS] one [SEP] two \" [SEP] ⟦0⟧"];
    for text in [
        "\u{feff}Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t7\t8\t\"red\tblue\n0\t9\t10\tone\ttwo\"\n",
        "id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n0\t1\t2\t\"red\tblue\t1\n1\t3\t4\tone\ttwo\"\t0\n",
        "index\tquestion\tsentence\tlabel\n0\t\"red\tblue\t1\n1\tone\ttwo\"\t0\n",
        "genre\tsentence1_parse\tsentence1\tsentence2\tlabel1\tgold_label\nfiction\t(a b)\t\"red\tblue\tneutral\t1\nslate\t(c d)\tone\ttwo\"\tneutral\t0\n",
    ] {
        let (_, dataset) = read("train.tsv", text, &DataOptions::default()).unwrap();
        assert_eq!(examples(&dataset), both, "{text}");
        assert!(dataset.warnings().iter().all(|warning| warning.contains("quote")), "{:?}", dataset.warnings());
    }
    let scored =
        "index\tgenre\tyear\tsource1\tsentence1\tsentence2\tscore\n0\tnews\t2012test\tnone\tred\tblue\t3.800\n";
    assert_reads("train.tsv", scored, TaskName::Regress, &["[CLS] red [SEP] blue [SEP] ⟦3.8⟧"]);
}

#[test]
fn the_longer_text_of_a_pair_is_cut_first() {
    for (lengths, kept) in [([9, 2], [4, 2]), ([1, 9], [1, 5]), ([9, 9], [3, 3]), ([2, 3], [2, 3])] {
        let record = |label| json!({ "a": "red ".repeat(lengths[0]), "b": "one ".repeat(lengths[1]), "label": label });
        let options = DataOptions::default().text_field("a").pair_field("b").max_len(9);
        let (_, dataset) = read("a.jsonl", &format!("{}\n{}", record(0), record(1)), &options).unwrap();
        assert_eq!(
            examples(&dataset)[0],
            format!("[CLS] {}[SEP] {}[SEP] ⟦0⟧", "red ".repeat(kept[0]), "one ".repeat(kept[1]))
        );
    }
}

#[test]
fn token_types_of_a_token_record_count() {
    let loaded = Folder::of("bert").load_with(&LoadOptions::default().labels(vec!["a".into(), "b".into()]));
    let loss = |record: serde_json::Value| loaded.loss(&loaded.read("a.jsonl", record.to_string()));
    let tokenizer = lora_core::data::Tokenizer::from_checkpoint(&loaded.checkpoint).unwrap().unwrap();
    let [a, b] = ["a", "b"].map(|word| tokenizer.encode(word, false).unwrap()[0]);
    let typed = json!({ "input_ids": [2, a, 3, b, 3, 0], "token_type_ids": [0, 0, 0, 1, 1, 0], "attention_mask": [1, 1, 1, 1, 1, 0], "label": "a" });
    assert_eq!(loss(typed), loss(json!({ "text": "a", "text_pair": "b", "label": "a" })));
    assert_ne!(
        loss(json!({ "input_ids": [2, a, 3, b, 3], "label": "a" })),
        loss(json!({ "text": "a", "text_pair": "b", "label": "a" }))
    );
}

#[test]
fn several_labels_are_read_in_every_usual_form() {
    let expected = ["[CLS] red [SEP] ⟦a, b⟧", "[CLS] one [SEP] ⟦⟧", "[CLS] two [SEP] ⟦b⟧"];
    for cells in
        [[r#""[""b"", ""a""]""#, "[]", r#""[""b""]""#], [r#""['a', 'b']""#, "[]", "['b']"], ["['a' 'b']", "", "b"]]
    {
        let text = format!("text,labels\nred,{}\none,{}\ntwo,{}\n", cells[0], cells[1], cells[2]);
        assert_reads("a.csv", &text, TaskName::MultiLabel, &expected);
    }
    let numbered = ["[CLS] red [SEP] ⟦0, 1⟧", "[CLS] one [SEP] ⟦1⟧"];
    for lists in
        [[json!([0, 1]), json!([1])], [json!([1, 1]), json!([0, 1])], [json!([1.0, 1.0, 0.0]), json!([0.0, 1.0, 0.0])]]
    {
        let text = format!(
            "{}\n{}",
            json!({ "text": "red", "labels": lists[0] }),
            json!({ "text": "one", "labels": lists[1] })
        );
        assert_reads("a.jsonl", &text, TaskName::MultiLabel, &numbered);
    }
    let soft = read("a.jsonl", r#"{"text": "a", "labels": [0.3, 1, 0]}"#, &DataOptions::default());
    assert_mentions(soft.unwrap_err(), &["a.jsonl:1:", "a 0 or a 1 for each of 3 labels"]);
}

#[test]
fn a_regression_needs_finite_numbers() {
    assert_reads(
        "a.csv",
        "text,label\nred,-1.5\none,2\n",
        TaskName::Regress,
        &["[CLS] red [SEP] ⟦-1.5⟧", "[CLS] one [SEP] ⟦2⟧"],
    );
    for cell in ["NaN", "1e30"] {
        assert_mentions(
            read("a.csv", &format!("text,label\nred,0.5\none,{cell}\n"), &DataOptions::default()).unwrap_err(),
            &["a.csv:3:", "a number"],
        );
    }
}

#[test]
fn negatives_are_one_text_a_list_or_several_columns() {
    let expected = "[CLS] red [SEP]\n⟦[CLS] blue [SEP]⟧\nnot: [CLS] one [SEP]\nnot: [CLS] two [SEP]";
    let listed = json!({ "anchor": "red", "positive": "blue", "negative": ["one", "two"] }).to_string();
    for (name, text) in [("a.jsonl", &*listed), ("a.csv", "Anchor,Positive,negative_1,negative_2\nred,blue,one,two\n")]
    {
        let (task, dataset) = read(name, text, &DataOptions::default()).unwrap();
        assert_eq!((task, &examples(&dataset)[0][..]), (TaskName::Embed, expected));
        assert_warns(&dataset, &[&["no modules.json", "mean"]]);
    }
}

#[test]
fn each_positive_of_a_query_makes_a_pair_and_a_scored_pair_keeps_its_score() {
    let (task, dataset) =
        read("a.jsonl", &crate::labels::case("query-pos-neg.jsonl"), &DataOptions::default()).unwrap();
    assert_eq!((task, dataset.stats().records(), dataset.len()), (TaskName::Embed, 2, 3));
    let pair = |positive| json!({"anchor": "train times", "positive": positive, "negative": "Simmer it."}).to_string();
    let pairs = read("a.jsonl", &["Every hour.", "Hourly."].map(pair).join("\n"), &DataOptions::default()).unwrap().1;
    assert_eq!(examples(&dataset)[1..], examples(&pairs));

    let loaded = Folder::of("bert").load_with(&LoadOptions::default().task(TaskName::Embed));
    let named = DataOptions::default().text_field("sentence1").pair_field("sentence2");
    let scored = loaded.open(fixture("cases/records/embed-scored.jsonl"), &named).unwrap();
    assert_mentions(&examples(&scored)[1], &["⟦0.05⟧"]);
    assert_mentions(&examples(&loaded.read("a.csv", "anchor,positive,label\na,b,1\na,c,0\n"))[1], &["⟦0⟧"]);
    let rated = loaded.refusal("a.csv", "anchor,positive,rating\na,b,5\na,c,1\n");
    assert_mentions(rated, &["keep only the pairs that match", "`label_field` rating"]);
}

#[test]
fn an_anchors_own_text_is_no_candidate() -> Result<()> {
    // The second has prompts, under which the same text has other tokens.
    for model in ["bert", "mpnet"] {
        let loaded = Folder::of(model).load_with(&LoadOptions::default().task(TaskName::Embed));
        let both_ways = loaded.read("a.csv", "anchor,positive\nred cat,one\none,red cat\n");
        let scores = lora_core::train::metrics(&loaded.model, &Examples::from_dataset(&both_ways, false), 2)?;
        assert_eq!((loaded.loss(&both_ways), scores["recall_at_1"]), (0.0, 1.0), "{model}");
    }
    Ok(())
}

#[test]
fn vectors_keep_the_dimensions_that_the_checkpoint_asks_for() -> Result<()> {
    let vector = |size: serde_json::Value| {
        let loaded = Folder::of("mpnet").set("config_sentence_transformers.json", "truncate_dim", size).load();
        let found = lora_core::data::predict(&loaded.model, &loaded.checkpoint, &["red"], &DataOptions::default(), 1);
        found.map(|found| found[0].embedding().unwrap().to_vec())
    };
    assert_eq!(vector(json!(3))?, vector(json!(null))?[..3]);
    assert_eq!(vector(json!(9999))?, vector(json!(null))?);
    assert_mentions(vector(json!(0)).unwrap_err(), &["truncate_dim"]);
    Ok(())
}

/// So many tokens go through the model in parts, whose gradients come from a second run.
#[test]
fn a_large_batch_of_embeddings_has_the_gradient_of_its_loss() -> Result<()> {
    let files = ModelFiles::open(Some(&fixture("models/mpnet")), Some(&fixture("tasks/adapters/mpnet-triplets")))?;
    let model = files.load(&ArchRegistry::linked()?, LoadOptions::default())?;
    let record = |index: usize| {
        json!({ "anchor": format!("the {index}"), "positive": format!("{index} ").repeat(30) }).to_string()
    };
    let text = Vec::from_iter((10..70).map(record)).join("\n");
    let data = Dataset::from_text("a.jsonl", &text, &model, files.checkpoint(), &DataOptions::default())?;
    assert!(data.stats().tokens() > 4096);
    let loss = || data.loss(&model, &Vec::from_iter(0..60), false).map(|loss| loss.mean().clone());
    let (gradients, var) = (loss()?.backward()?, &model.trainable_vars()[5]);
    let (start, direction) = (var.as_tensor().detach().force_contiguous()?, random(var.dims(), 1));
    let slope = values(&(gradients.get(var).unwrap() * &direction)?.sum_all()?)[0];
    let moved = |step: f64| -> Result<f32> {
        var.set(&(&start + (&direction * step)?)?)?;
        Ok(lora_core::ops::no_grad(loss)?.to_scalar()?)
    };
    let measured = (moved(0.02)? - moved(-0.02)?) / 0.04;
    assert!((slope - measured).abs() < 0.03 * slope.abs(), "{slope} is not {measured}");
    Ok(())
}

proptest! {
    #![proptest_config(Config { cases: 40, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_list_as_python_prints_it_gives_its_entries(labels in prop::collection::btree_set("[a-c][a-c '\",\\\\\\[\\]]{0,4}[a-c]", 2..5), gap in "(, | |\n )") {
        let quoted = |label: &String| format!("'{}'", label.replace('\\', "\\\\").replace('\'', "\\'"));
        let cell = format!("[{}]", Vec::from_iter(labels.iter().map(quoted)).join(&gap));
        let fingerprint = |labels| read("a.jsonl", &json!({ "text": "a", "labels": labels }).to_string(), &DataOptions::default()).map(|it| examples(&it.1));
        prop_assert_eq!(fingerprint(json!(cell))?, fingerprint(json!(labels))?);
    }
}
