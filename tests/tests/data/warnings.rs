//! What is left out or guessed is said once, with a count and its first line.

use lora_core::checkpoint::LoadOptions;
use lora_core::data::{self, DataOptions};
use lora_tests::fixture;
use serde_json::json;

use crate::support::{Folder, assert_warns, llama};

#[test]
fn an_unused_field_is_warned_of_unless_it_is_bookkeeping() {
    let (loaded, plain) =
        (llama(), json!({"text": "a cat", "id": "x1", "words": 2, "Source URL": "https://example.org", "note": ""}));
    let more = json!({"text": "a cat", "hint": "purr", "source": "Le chat est sur le tapis"});
    let dataset = loaded.read("a.jsonl", format!("{plain}\n{more}\n{more}"));
    assert_warns(&dataset, &[&["a.jsonl:2: the field \"hint\" is not used", "2 records"], &["\"source\""]]);
    assert_warns(
        &loaded.read("a.csv", "text,,text2\na cat,1,\na cat,stray words,\n"),
        &[&["a.csv:3:", "\"column 2\""]],
    );
    let other =
        loaded.open(fixture("data/parquet/pairs-none.parquet"), &DataOptions::default().text_field("prompt")).unwrap();
    assert_warns(&other, &[&["row 1: the field \"completion\" is not used", "3 records"]]);
    let wrapped = loaded.read("a.json", json!({"about": "Two cats.", "data": [{"text": "a cat"}]}).to_string());
    assert_warns(&wrapped, &[&["\"about\" stands outside the records"]]);
}

#[test]
fn an_option_with_no_effect_is_warned_of() {
    let options = DataOptions::default().max_len(999).label_field("l").separator(" ").chunk(true);
    let dataset = llama().read_with("a.jsonl", r#"{"input_ids": [5, 6]}"#, &options).unwrap();
    assert_warns(
        &dataset,
        &[&["`max_len` has no effect past", "256"], &["`label_field`"], &["`separator`"], &["`chunk`"]],
    );
}

#[test]
fn labels_that_may_not_be_classes_are_warned_of() {
    let folder = Folder::of("bert");
    let path = folder.write("a.csv", "text,label\na,3.5\nb,4.25\nc,\"art,news\"\n");
    let options = DataOptions::default().prompt_field("p");
    let dataset =
        folder.load_with(&LoadOptions::default().labels(data::labels(&path, &options).unwrap())).open(&path, &options);
    assert_warns(
        &dataset.unwrap(),
        &[&["a.csv:2:", "fraction", "2 records"], &["a.csv:4:", "a list of labels"], &["`prompt_field`"]],
    );
}
