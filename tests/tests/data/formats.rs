//! However a file was saved, it gives the tokens of the clean one.

use std::fs;

use lora_core::checkpoint::Checkpoint;
use lora_core::data::{DataOptions, Tokenizer};
use lora_tests::fixture;
use serde_json::json;

use crate::support::{Folder, assert_mentions, llama};

const LINES: &str = r#"{"prompt": "the cat, ", "completion": "sat \"on\" the mat"}
{"prompt": "café; €5?\n", "completion": "two\nlines"}
{"prompt": "6 x 7", "completion": "42"}
"#;

/// The same records as rows, with `¦` for the delimiter.
const ROWS: [&str; 3] = ["\"the cat, \"¦\"sat \"\"on\"\" the mat\"", "\"café; €5?\n\"¦\"two\nlines\"", "6 x 7¦42"];

fn table(header: &str, row: impl Fn(&str) -> String, delimiter: &str) -> String {
    format!("{header}\n{}\n", ROWS.map(row).join("\n")).replace('¦', delimiter)
}

fn texts() -> Vec<(&'static str, String)> {
    let plain = |header, delimiter| table(header, str::to_owned, delimiter);
    let array = format!("[{}]", LINES.trim().replace('\n', ",\n"));
    let pretty = serde_json::to_string_pretty(&serde_json::from_str::<serde_json::Value>(&array).unwrap()).unwrap();
    vec![
        ("clean.jsonl", LINES.to_owned()),
        ("blank-lines.jsonl", format!("\n{}{{}}\n", LINES.replace('\n', "\n \n"))),
        ("no-last-newline.jsonl", LINES.trim().to_owned()),
        ("joined.jsonl", LINES.replace("\n{", "\n\u{feff}{")),
        ("other-case.jsonl", LINES.replace("\"prompt\"", "\"id\": 1, \" Prompt\"")),
        ("number.jsonl", LINES.replace("\"42\"", "42")),
        ("wrapped.json", format!("{{\"data\": {array}}}")),
        ("pretty.json", pretty),
        ("array.jsonl", array),
        ("lines.csv", LINES.to_owned()),
        ("clean.csv", plain("prompt¦completion", ",")),
        ("table.json", plain("prompt¦completion", ",")),
        ("no-extension", plain("prompt¦completion", ",")),
        ("semicolons.csv", plain("prompt¦completion", ";")),
        ("tabs.csv", plain("prompt¦completion", "\t")),
        ("clean.tsv", plain("prompt¦completion", "\t")),
        ("bars.txt", plain("prompt¦completion", "|")),
        ("header.csv", plain("\" PROMPT \"¦ Completion ", ",")),
        ("title.csv", plain("[Draft] Pairs, first batch¦\nText\n\nprompt¦completion", ";")),
        ("spaced.csv", plain("prompt¦completion", ", ")),
        ("notes.csv", plain("# Exported: today\nValues¦\nprompt¦completion", ",")),
        ("hint.csv", plain("sep=;\nprompt¦completion", ";")),
        ("empty-rows.csv", table("prompt¦completion\n¦", |row| format!("{row}\n\n ¦"), ",")),
        ("extra-columns.csv", table("¦id¦prompt¦completion¦note¦", |row| format!("0¦1¦{row}¦x¦"), ",")),
        ("joined.csv", table("prompt¦completion", |row| format!("{row}\nprompt¦completion"), ",")),
    ]
}

fn encodings(text: &str) -> Vec<(&'static str, Vec<u8>)> {
    let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    let marked = format!("\u{feff}{text}");
    let western = text.chars().filter(|&c| c != '\u{feff}').map(|c| if c == '€' { 0x80 } else { c as u8 });
    vec![
        ("UTF-8", text.into()),
        ("byte-order mark", marked.clone().into()),
        ("CRLF", text.replace('\n', "\r\n").into()),
        ("CR", text.replace('\n', "\r").into()),
        ("UTF-16", utf16(&marked.replace('\n', "\r\n"), u16::to_le_bytes)),
        ("UTF-16 big-endian", utf16(&marked, u16::to_be_bytes)),
        ("UTF-16 without a mark", utf16(text, u16::to_le_bytes)),
        ("Windows-1252", western.collect()),
    ]
}

#[test]
fn every_layout_in_every_encoding_gives_the_clean_tokens() {
    let loaded = llama();
    let clean = loaded.read("clean.jsonl", LINES);
    assert_eq!(clean.len(), 3);
    for (name, text) in texts() {
        for (encoding, bytes) in encodings(&text) {
            let read = loaded.read_with(name, bytes, &DataOptions::default());
            let dataset = read.unwrap_or_else(|error| panic!("{encoding}: {error}"));
            assert_eq!(dataset.fingerprint(), clean.fingerprint(), "{name} in {encoding}");
            assert_eq!(dataset.stats().to_string().ends_with("read as Windows-1252"), encoding == "Windows-1252");
        }
    }
}

#[test]
fn quotes_and_commas_are_text_where_a_table_has_no_quoting() {
    let loaded = llama();
    let preview = |name, text| loaded.read(name, text).preview(9).unwrap();
    let tabs = preview("a.tsv", "prompt\tcompletion\n\"Hi\" she said\ta\n\"open\tb\n");
    assert_mentions(tabs, &["\"Hi\" she said⟦a<", "\"open⟦b<"]);
    assert_mentions(preview("a.csv", "text\na cat, the dog\n\"a cat, sat\"\n"), &["a⟦ cat, the dog<", "a⟦ cat, sat<"]);
}

#[test]
fn a_space_that_starts_a_cell_is_text() {
    assert_mentions(llama().read("a.csv", "prompt,completion\na, cat\n").preview(1).unwrap(), &["a⟦ cat<"]);
}

#[test]
fn parquet_gives_the_tokens_of_the_same_records() {
    let loaded = Folder::of("llama").with_tokenizer("chatml").load();
    let parquet =
        |name: &str| loaded.read("no-extension", fs::read(fixture(&format!("data/parquet/{name}.parquet"))).unwrap());
    for codec in ["none", "snappy", "zstd", "gzip"] {
        assert_eq!(parquet(&format!("pairs-{codec}")).fingerprint(), loaded.read("a.jsonl", LINES).fingerprint());
    }
    let records = fs::read_to_string(loaded.folder.path("records.jsonl")).unwrap();
    let chats: String = records.split_inclusive('\n').take(4).collect();
    assert_eq!(parquet("chats").fingerprint(), loaded.read("a.jsonl", chats).fingerprint());
    let tokens = r#"{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]} {"input_ids": [8, 9]}"#;
    assert_eq!(parquet("tokens").fingerprint(), loaded.read("a.jsonl", tokens).fingerprint());
}

#[test]
fn a_parquet_error_names_the_row_and_all_columns() {
    let options = DataOptions::default().completion_field("answer");
    let error = llama().open(fixture("data/parquet/pairs-zstd.parquet"), &options).unwrap_err();
    assert_mentions(error, &["pairs-zstd.parquet: row 1: no \"answer\" field", "\"blob\"", "\"completion\""]);
}

#[test]
fn windows_1252_may_hold_pairs_that_are_valid_utf8() {
    let loaded = llama();
    let cases: [(&[u8], &str); 2] =
        [(b"\x84Viel Spa\xdf\x93", "„Viel Spaß“"), (b"\xab\xa0caf\xe9\xa0\xbb", "«\u{a0}café\u{a0}»")];
    for (western, text) in cases {
        let read = loaded.read("a.csv", [b"text\n", western].concat());
        assert_eq!(read.fingerprint(), loaded.read("a.csv", format!("text\n{text}")).fingerprint());
    }
    let damaged = ["text\né é é é ".as_bytes(), b"\xc3"].concat();
    assert_mentions(loaded.refusal("a.csv", damaged), &["not UTF-8"]);
}

#[test]
fn a_row_that_looks_like_a_header_hides_no_rows_above_it() {
    let loaded = llama();
    for text in [
        "text\nfirst\nsecond\n\"Columns:\nprompt,completion\na,b\"\n",
        "prompt,completion\nfirst,a\nsecond,b\n\"Convert:\ninstruction,input,output\na,b,c\",done\n",
        "text,source\nfirst,a\nsecond,b\ninput,output\n",
    ] {
        assert_eq!(loaded.read("a.csv", text).len(), 3, "{text}");
    }
}

#[test]
fn a_turn_of_no_weight_is_not_supervised() {
    let user = json!({"role": "user", "content": "a"});
    let answer = |content, weight| json!({"role": "assistant", "content": content, "weight": weight});
    let chat = json!({"messages": [user, answer("cat", 0), user, answer("dog", 1)]});
    let shown = Folder::of("llama").with_tokenizer("chatml").load().shown(chat);
    assert!(shown.contains("cat") && shown.contains("⟦dog") && shown.matches('⟦').count() == 1, "{shown}");
}

#[test]
fn the_tokenizer_config_overrides_case_and_prefix_space() {
    let ids = |model, class: &str, key, value: bool, text| {
        let folder = Folder::of(model).set("tokenizer_config.json", "tokenizer_class", class.into());
        let folder = folder.set("tokenizer_config.json", key, value.into());
        let checkpoint = Checkpoint::open(folder.path("")).unwrap();
        Tokenizer::from_checkpoint(&checkpoint).unwrap().unwrap().encode(text, false).unwrap()
    };
    for (model, class) in [("gpt2", "GPT2Tokenizer"), ("roberta", "RobertaTokenizerFast")] {
        let spaced = |value, text| ids(model, class, "add_prefix_space", value, text);
        assert_eq!(spaced(true, "good"), spaced(false, " good"));
        assert_ne!(spaced(true, "good"), spaced(false, "good"));
    }
    for (key, text, plain) in [
        ("do_lower_case", "GOOD", "good"),
        ("strip_accents", "góod", "good"),
        ("tokenize_chinese_chars", "a中", "a 中"),
    ] {
        let bert = |value, text| ids("bert", "BertTokenizer", key, value, text);
        assert_eq!(bert(true, text), bert(true, plain), "{key}");
        assert_ne!(bert(false, text), bert(false, plain), "{key}");
    }
}
