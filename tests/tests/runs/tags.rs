//! Token classification through the command.

use std::fs;

use serde_json::json;

use crate::command::Workspace;

#[test]
fn a_tagger_finds_entities_at_their_characters_in_a_text_of_any_length() {
    let work = Workspace::new();
    fs::write(work.path("a.conll"), "é O\nred B-pet\ncat I-pet\n, O\npark B-place\n").unwrap();
    work.succeeds("train --model @bert --data a.conll --lr 0.02 --steps 40 --out out");
    fs::write(work.path("a.txt"), "é  red cat, park\n".to_owned() + &"é red cat, park ".repeat(30)).unwrap();
    let found = work.json("predict --adapter out --data a.txt --max-len 7");
    let pet = json!({ "text": "red cat", "label": "pet", "start": 3, "end": 10 });
    assert_eq!(found[0]["entities"], json!([pet, { "text": "park", "label": "place", "start": 12, "end": 16 }]));
    assert_eq!(found[1]["entities"].as_array().unwrap().len(), 60);
    assert_eq!(found[1]["entities"][59]["end"], 30 * 16 - 1);
}

#[test]
fn entities_are_counted_whole_in_any_scheme_and_at_any_length() {
    let work = Workspace::new();
    for (data, counts) in [
        ("bmes.conll", json!({"LOC": 1, "ORG": 1})),
        ("tag-long.jsonl --max-len 8", json!({"LOC": 3})),
        ("spans.jsonl", json!({"LOC": 2, "PER": 1})),
    ] {
        let data = format!("--data %../cases/records/{data}");
        work.succeeds(&format!("train --model @roberta {data} --lr 0.02 --steps 60 --out out --overwrite"));
        let scores = work.json(&format!("eval --adapter out {data}"));
        let found = scores["classes"].as_object().unwrap().iter().map(|(kind, it)| (kind.clone(), it["count"].clone()));
        assert_eq!((serde_json::Value::from_iter(found), &scores["f1"]), (counts, &json!(1.0)), "{data}");
    }
}

#[test]
fn an_adapter_remembers_its_column_of_tags() {
    let (work, data) = (Workspace::new(), "--data %../cases/records/two-layers.tsv");
    work.succeeds(&format!("train --model @bert {data} --label-field 3 --rank 2 --steps 1 --out out"));
    let scores = work.json(&format!("eval --adapter out {data}"));
    assert_eq!([&scores["classes"]["ORG"]["count"], &scores["classes"]["LOC"]["count"]], [1, 1]);
}
