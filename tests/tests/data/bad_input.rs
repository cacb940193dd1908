//! A bad file is refused with its name, the place and the cause.

use std::fs::{self, File};

use lora_core::data::DataOptions;
use lora_tests::fixture;
use serde_json::json;

use crate::support::{assert_mentions, llama};

const GOOD: &str = "{\"text\": \"the cat\"}\n";

#[test]
fn a_missing_field_suggests_the_flag() {
    let error = llama().refusal("train.jsonl", format!("{GOOD}{}", json!({"prompt": "a", "answer": "b"})));
    let expected = r#"train.jsonl:2: no "completion" field (found "prompt", "answer"); pass `completion_field` answer"#;
    assert_eq!(error, expected);
}

#[test]
fn a_broken_record_is_named_by_its_line() {
    let loaded = llama();
    let deep = format!("{{\"text\": {}", "[".repeat(100_000));
    let turns = json!({"messages": vec![json!({"role": "user", "content": "a"}); 2001]}).to_string();
    let cases = [
        (r#"{"text": "a""#, "not valid JSON"),
        (r#"{"text": "a"#, "a string is not closed"),
        ("{'text': 'a'}", "not valid JSON"),
        ("```json", r#"not "```json""#),
        (r#"{"instruction": "a", "reply": "b"}"#, "pass `prompt_field` instruction `completion_field` reply"),
        (r#"{"instruction": null, "output": "b"}"#, r#""instruction" is null"#),
        (r#"{"text": null, "id": 1}"#, r#""text" is null"#),
        ("17", "must be a JSON object"),
        (r#"{"text": ["a"]}"#, r#""text" must be text, not a list"#),
        (r#"{"question": "a"}"#, r#"no known fields (found "question")"#),
        (r#"{"input_ids": [5, 320]}"#, "token id 320 is past the model's vocabulary of 320"),
        (r#"{"input_ids": [5, 6], "labels": [5, 999]}"#, "token id 999"),
        (r#"{"input_ids": [5, -100]}"#, "input_ids[1] is -100"),
        (r#"{"input_ids": [5, 1.5]}"#, "input_ids[1] is 1.5"),
        (r#"{"input_ids": [5, 99999999999]}"#, "input_ids[1] is 99999999999"),
        (r#"{"input_ids": [5, 6], "labels": [5]}"#, r#""labels" has 1 entries, but "input_ids" has 2"#),
        (r#"{"messages": "hello"}"#, "must be a list"),
        (r#"{"messages": [{"role": "asistant", "content": "a"}]}"#, r#"messages[0] has the role "asistant""#),
        (r#"{"messages": [{"role": "user"}]}"#, r#"messages[0] has no "content""#),
        (r#"{"messages": [{"role": "user", "content": [{"type": "image"}]}]}"#, "not text"),
        (&deep, "limit of 128 levels"),
        (&turns, "limit of 2000 messages"),
    ];
    for (record, cause) in cases {
        assert_mentions(loaded.refusal("a.jsonl", format!("{GOOD}\n{record}\n{GOOD}")), &["a.jsonl:3: ", cause]);
    }
}

#[test]
fn a_broken_row_is_named_by_its_line() {
    let loaded = llama();
    let cases = [
        ("a,b,c", "the header has 2 columns, but this row has 3"),
        ("a", "this row has 1"),
        ("a,\"never closed", "quoted cell is not closed"),
        ("a,\"open\nb,\"c\"", "quoted cell is not closed"),
    ];
    for (row, cause) in cases {
        let file = format!("prompt,completion\n\"two\nlines\",b\n\n{row}\nc,d\n");
        assert_mentions(loaded.refusal("a.csv", file), &["a.csv:5: ", cause]);
    }
    assert_mentions(loaded.refusal("a.csv", "text,Text\na,b\n"), &["a.csv:1: two columns are named"]);
    assert_mentions(loaded.refusal("a.csv", "Export, May\nmr;ref\na;b\nc;d\n"), &["a.csv:3:", r#"found "mr", "ref""#]);
}

#[test]
fn a_file_that_is_not_records_says_what_it_is() {
    let loaded = llama();
    let parquet = fs::read(fixture("data/parquet/chats.parquet")).unwrap();
    let cases: [(&[u8], &str); 13] = [
        (b"", "holds no records"),
        (b"[]", "holds no records"),
        (b"prompt,completion\n", "holds no records"),
        (br#"{"input_ids": [5, 6], "labels": [5, -100]}"#, "nothing to supervise"),
        (br#"{"messages": [{"role": "user", "content": "a"}]}"#, "nothing to supervise"),
        (br#"[{"text": "a"}, "#, "cut off"),
        (br#"{"text": "a"#, "cut off"),
        (&parquet[..parquet.len() / 2], "Parquet"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\x1f\x8b\x08\0", "compressed"),
        (b"PK\x03\x04", "spreadsheet"),
        (b"\xef\xbb\xbftext\ncaf\xc3\xa9\nbroken \xc3\n", ":3: this line is not UTF-8"),
        (b"\x89PNG\r\n\x1a\n\0\0", "not text"),
    ];
    for (bytes, cause) in cases {
        assert_mentions(loaded.refusal("data", bytes), &["data:", cause]);
    }
    assert_mentions(loaded.open("no/such.jsonl", &DataOptions::default()).unwrap_err(), &["no/such.jsonl"]);
    assert_mentions(
        loaded.open(fixture("data/templates"), &DataOptions::default()).unwrap_err(),
        &["is a folder with no"],
    );
}

#[test]
fn size_limits_are_stated() {
    let loaded = llama();
    let record = format!("{{\"text\": \"{}\"}}", "a".repeat(16 << 20));
    assert_mentions(loaded.refusal("a.jsonl", record), &["a.jsonl:1:", "limit of 16 MiB"]);
    let sparse = loaded.folder.path("huge.jsonl");
    File::create(&sparse).unwrap().set_len(5 << 30).unwrap();
    assert_mentions(loaded.open(sparse, &DataOptions::default()).unwrap_err(), &["huge.jsonl", "limit of 4096 MiB"]);
}

#[test]
fn a_broken_tokenizer_is_named() {
    let loaded = llama();
    loaded.folder.write("tokenizer.json", "{\"model\": ");
    assert_mentions(loaded.refusal("a.jsonl", GOOD), &["tokenizer.json: is not a valid tokenizer"]);
}

#[test]
fn control_characters_are_spelt_out_in_previews_and_errors() {
    let loaded = llama();
    let text = "\u{1b}[2J\u{7}\r\u{9b}\u{202e}";
    assert_eq!(
        loaded.shown(json!({"prompt": text, "completion": " a"})),
        r"\u{1b}[2J\u{7}\r\u{9b}\u{202e}⟦ a<|im_end|>⟧"
    );
    for record in [json!({text: 1}), json!({"prompt": "a", text: 1}), json!({"messages": [{"role": text}]})] {
        let error = loaded.refusal("a.jsonl", record.to_string());
        assert!(error.is_ascii() && !error.contains(char::is_control) && error.contains(r"\u{1b}[2J"), "{error:?}");
    }
}
