//! Small inputs of the kinds that people's files show, each with its right result.

use std::fs;

use lora_core::Result;
use lora_core::checkpoint::LoadOptions;
use lora_core::data::{self, DataOptions, Dataset, Objective};
use lora_tests::fixture;
use serde_json::json;

use crate::support::{Folder, Loaded, assert_mentions, assert_warns, base_llama, examples, llama};

fn with_template(name: &str) -> Loaded {
    Folder::of("llama")
        .with_template(&fs::read_to_string(fixture(&format!("cases/templates/{name}.jinja"))).unwrap())
        .load()
}

fn open(loaded: &Loaded, name: &str) -> Result<Dataset> {
    loaded.open(fixture("cases").join(name), &DataOptions::default())
}

/// With ChatML's marks shortened.
#[track_caller]
fn shown(loaded: &Loaded, name: &str) -> String {
    examples(&open(loaded, name).unwrap()).join("¦").replace("<|im_start|>", "^").replace("<|im_end|>", "$")
}

fn classified(name: &str, options: &DataOptions) -> Result<Dataset> {
    let path = fixture("cases").join(name);
    Folder::of("bert").load_with(&LoadOptions::default().labels(data::labels(&path, options)?)).open(path, options)
}

#[test]
fn tool_calls_take_the_templates_form_or_are_refused() {
    let (loaded, call) = (
        with_template("tools"),
        "^user\nTide at Brest?$\n^assistant\n⟦<tool_call>tide {\"port\": \"Brest\"}</tool_call>$⟧\n",
    );
    assert_eq!(shown(&loaded, "records/openai-call.jsonl"), call);
    assert_eq!(
        shown(&loaded, "records/sharegpt-call.jsonl"),
        format!("{call}^tool\n06:10$\n^assistant\n⟦At 06:10.$⟧\n")
    );
    let refusal = open(&llama(), "records/openai-call.jsonl").unwrap_err();
    assert_mentions(refusal, &["openai-call.jsonl:1:", "cannot show a tool call", "`chat_template`"]);
}

#[test]
fn what_a_template_rewrites_is_there_as_when_the_model_is_asked() {
    let reasoning = shown(&with_template("strips-reasoning"), "records/reasoning.jsonl");
    assert_eq!(reasoning, "^user\n3+4?$\n^assistant\n<think>\n⟦Three and four make seven.\n</think>\n\n7$⟧");
    let system = shown(&with_template("system-last"), "records/system.jsonl");
    assert_eq!(system, "^[INST] Answer in French. A colour?[/INST]⟦ Bleu.$⟧");
    assert_mentions(open(&with_template("doubles"), "records/system.jsonl").unwrap_err(), &["limit of 512 MiB"]);
}

#[test]
fn every_part_of_a_record_is_used_with_no_warning() {
    let loaded = llama();
    for (name, expected) in [
        ("system-field", "^system\nYou are a pirate.$\n^user\nHi$\n^assistant\n⟦Arr$⟧\n"),
        (
            "alpaca-history",
            "^system\nBe brief.$\n^user\nCapital of France?$\n^assistant\n⟦Paris.$⟧\n^user\nAnd its river?$\n^assistant\n⟦The Seine.$⟧\n",
        ),
        ("dolly", "^user\nWhen did it open?\n\nThe bridge opened in 1932.$\n^assistant\n⟦In 1932.$⟧\n"),
        ("masks", "#$%&⟦'(⟧¦#$%&⟦'(⟧"),
        ("already-ended", "^⟦user\nHi$\n^assistant\nYo$\n⟧¦Y⟦o$⟧¦Q\n⟦A$⟧"),
        ("numbers", "price ⟦19.90$⟧¦25! ⟦15511210043330985984000000$⟧¦tiny ⟦0.000001$⟧"),
        ("parts", "^user\nHi$\n^assistant\n⟦Hello.$⟧\n"),
    ] {
        let name = format!("records/{name}.jsonl");
        assert_eq!(shown(&loaded, &name), expected);
        assert_warns(&open(&loaded, &name).unwrap(), &[]);
    }
}

#[test]
fn a_turn_may_be_switched_off_in_several_ways() {
    let loaded = llama();
    for (key, off) in [("loss_weight", json!(0)), ("train", json!(false)), ("weight", json!(0.0))] {
        let user = json!({"role": "user", "content": "a"});
        let turns = json!([user, {"role": "assistant", "content": "cat", key: off}, user, {"role": "assistant", "content": 1.50}]);
        let dataset = loaded.read("a.jsonl", json!({"messages": turns}).to_string().replace("1.5", "1.50"));
        assert_mentions(&examples(&dataset)[0], &["assistant\ncat<", "⟦1.50<"]);
    }
}

#[test]
fn judged_answers_and_pairs_of_texts_are_read() {
    for (name, objective, refusal, judged) in [
        (
            "records/pairs.jsonl",
            Objective::Dpo,
            "preference pair",
            ["⟦4<|im_end|>\n⟧\n--- and rejected", "⟦5<|im_end|>\n⟧"],
        ),
        ("records/thumbs.jsonl", Objective::Kto, "marks this answer as bad", ["tokens, bad", "⟦5<|im_end|>\n⟧"]),
    ] {
        let (loaded, path) = (llama(), lora_tests::fixture("cases").join(name));
        let read = |options: DataOptions| Dataset::load(&path, &loaded.model, &loaded.checkpoint, &options);
        let (dataset, preview) = read(DataOptions::default()).map(|it| (it.clone(), it.preview(1).unwrap())).unwrap();
        assert_eq!(
            (dataset.objective(), preview.matches('⟦').count()),
            (objective, 2 + usize::from(objective == Objective::Dpo))
        );
        assert_mentions(preview, &judged);
        assert_mentions(read(DataOptions::default().objective(Objective::Sft)).unwrap_err(), &[".jsonl:1:", refusal]);
    }
    let pairs = classified("records/text-pair.jsonl", &DataOptions::default()).unwrap();
    assert_eq!(examples(&pairs), ["2 43 3 44 3 ⟦0⟧", "2 43 3 45 3 ⟦1⟧"]);
}

#[test]
fn each_layout_gives_the_same_five_records() {
    let loaded = llama();
    for name in ["pandas-columns.json", "dict-of-lists.json", "wrapped.json", "row-names.tsv", "brotli.parquet"] {
        let expected = "What is the capital of Peru?⟦ Lima is the capital.$⟧¦Name a colour, please.⟦ Blue, like the sky.$⟧¦\
                        Who wrote Hamlet?⟦ William Shakespeare$⟧¦Say hello⟦ Hello there friend$⟧¦Count to three⟦ One two three$⟧";
        assert_eq!(shown(&loaded, &format!("files/{name}")), expected, "{name}");
    }
}

#[test]
fn files_are_read_as_they_were_meant() {
    let loaded = base_llama();
    for (name, expected) in [
        ("czech.csv", "Jak se máš?\n⟦Děkuji, dobře. Příliš čerstvé$⟧"),
        ("turkish.csv", "Nasılsın?\n⟦Teşekkürler, çok iyiyim. Yağmur$⟧"),
        ("blank-answer.csv", "Who?\n⟦me$⟧"),
        ("float32.parquet", "a ⟦0.1$⟧¦b ⟦4.7$⟧¦c ⟦3.0$⟧"),
        ("nan.jsonl", "a\n⟦b$⟧"),
        ("boolean-mask.parquet", "#⟦$⟧"),
    ] {
        assert_eq!(shown(&loaded, &format!("files/{name}")), expected);
    }
    assert_eq!(open(&loaded, "files/one-column.csv").unwrap().len(), 6);
    let blank = open(&loaded, "files/blank-answer.csv").unwrap();
    assert_eq!(blank.stats().skipped(), 1);
    assert_mentions(&blank.warnings()[0], &["blank-answer.csv:2: skipped", "1 record"]);
    assert_eq!(
        examples(&loaded.read("a.jsonl", r#"{"text": "a \"NaN\": NaN", "id": NaN}"#)),
        ["a⟦ \"NaN\": NaN<|im_end|>⟧"]
    );
    assert_mentions(loaded.refusal("a.jsonl", r#"{"text": NaN, "id": 1}"#), &["is null or NaN"]);
}

#[test]
fn a_classifiers_files_are_read_or_say_what_is_wrong() {
    let stray = classified("files/stray-quotes.tsv", &DataOptions::default().text_field("sentence")).unwrap();
    assert_eq!(stray.len(), 6);
    assert_warns(&stray, &[&["stray-quotes.tsv:3:", "quote"]]);
    let refusal = classified("files/other-column.tsv", &DataOptions::default()).unwrap_err();
    assert_mentions(refusal, &["pass `text_field` sentence"]);
    let doubtful = classified("files/na-label.csv", &DataOptions::default()).unwrap();
    assert_warns(&doubtful, &[&[":2:", "\"NA\"", "missing value"], &["is read as"]]);
}

#[test]
fn a_tiff_that_cannot_be_read_is_named_by_its_kind() {
    let loaded = Folder::of("vit").load();
    let predict = |name: &str| {
        let path = fixture(&format!("cases/files/{name}.tif")).display().to_string();
        data::predict(&loaded.model, &loaded.checkpoint, &[path], &DataOptions::default(), 1)
    };
    assert_mentions(predict("palette").unwrap_err(), &["TIFF with a palette", "convert it to PNG"]);
    assert_eq!(predict("grey-alpha").unwrap().len(), 1);
}
