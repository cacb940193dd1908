//! However a file was saved, it gives the tokens of the clean one.

use std::fs;

use lora_core::checkpoint::Checkpoint;
use lora_core::data::{DataOptions, Tokenizer};
use lora_tests::fixture;
use serde_json::json;

use crate::support::{Folder, assert_mentions, assert_warns, base_llama, examples, llama};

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
    let loaded = base_llama();
    let preview = |name, text| loaded.read(name, text).preview(9).unwrap();
    let tabs = preview("a.tsv", "prompt\tcompletion\n\"Hi\" she said\ta\n\"open\tb\n");
    assert_mentions(tabs, &["\"Hi\" she said\n⟦a<", "\"open\n⟦b<"]);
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
    let cases: [(&[u8], &str); 4] = [
        (b"\x84Viel Spa\xdf\x93", "„Viel Spaß“"),
        (b"\xa35", "£5"),
        (b"na\xefve", "naïve"),
        (b"\xab\xa0caf\xe9\xa0\xbb", "«\u{a0}café\u{a0}»"),
    ];
    for (western, text) in cases {
        let read = loaded.read("a.csv", [b"text\n", western].concat());
        assert_eq!(read.fingerprint(), loaded.read("a.csv", format!("text\n{text}")).fingerprint());
    }
    let damaged = ["text\né é é é ".as_bytes(), b"\xc3"].concat();
    assert_warns(&loaded.read("a.csv", &damaged), &[&["a.csv:2: is not UTF-8", "`encoding`"]]);
    let refusal = loaded.read_with("a.csv", damaged, &DataOptions::default().encoding("utf_8")).unwrap_err();
    assert_mentions(refusal, &["a.csv:2: this line is not UTF-8"]);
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

#[test]
fn other_code_pages_are_detected_or_named() {
    let loaded = llama();
    let cases: [(&[u8], &str, &str); 3] = [
        (
            b"Dzi\xeakuj\xea, za\xbf\xf3\xb3\xe6 g\xea\x9cl\xb9 ja\x9f\xf1",
            "Dziękuję, zażółć gęślą jaźń",
            "Windows-1250",
        ),
        (b"\xef\xf0\xe8\xe2\xe5\xf2, \xea\xe0\xea \xe4\xe5\xeb\xe0", "привет, как дела", "Windows-1251"),
        (b"\x82\xb1\x82\xf1\x82\xc9\x82\xbf\x82\xcd\x90\xa2\x8aE", "こんにちは世界", "Shift_JIS"),
    ];
    for (bytes, text, name) in cases {
        let read = loaded.read("a.csv", [b"text\n", bytes].concat());
        assert_eq!(read.fingerprint(), loaded.read("a.csv", format!("text\n{text}")).fingerprint());
        assert_warns(&read, &[&["a.csv:2:", name, "`encoding`"]]);
    }
    let named = |label| loaded.read_with("a.csv", b"text\na D\xeckuji", &DataOptions::default().encoding(label));
    assert_mentions(&examples(&named("cp1250").unwrap())[0], &["Děkuji"]);
    assert_warns(&named("windows-1250").unwrap(), &[]);
    assert_mentions(named("klingon").unwrap_err(), &["`encoding` \"klingon\" is not known"]);
}

#[test]
fn a_workbook_and_packed_files_give_the_clean_tokens() {
    use std::io::Write;

    let loaded = llama();
    let clean = loaded.read("a.jsonl", LINES).fingerprint();
    let workbook = loaded.open(fixture("data/pairs.xlsx"), &DataOptions::default()).unwrap();
    assert_eq!(workbook.fingerprint(), clean);
    assert_warns(&workbook, &[&["only \"Pairs\" is read"], &["leaves out 1 line above"]]);

    let gzip = |part: &str| {
        let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        packer.write_all(part.as_bytes()).and_then(|()| packer.finish()).unwrap()
    };
    let members: Vec<u8> = LINES.split_inclusive('\n').flat_map(gzip).collect();
    assert_eq!(loaded.read("a.jsonl.gz", &members).fingerprint(), clean);
    assert_mentions(loaded.refusal("a.jsonl.gz", &members[..members.len() - 9]), &["cut off or damaged"]);
    let parquet = fs::read(fixture("data/parquet/pairs-none.parquet")).unwrap();
    assert_eq!(loaded.read("a.zst", zstd::encode_all(&parquet[..], 1).unwrap()).fingerprint(), clean);
}

#[test]
fn the_header_is_never_a_row_below_data() {
    let loaded = llama();
    let refusal = loaded.refusal("a.csv", "question,answer\nWhy?,So.\ntext,A string.\nWho?,Me.\n");
    assert_mentions(refusal, &["a.csv:2:", r#"found "question", "answer""#]);
    assert_mentions(loaded.refusal("a.csv", "review\ngood\ntext\nbad\n"), &[r#"found "review""#]);
    assert_eq!(loaded.read("a.csv", "text\nfirst\nText, and more.\nWell, then.\n").len(), 3);
    assert_mentions(loaded.refusal("a.csv", "text\nfirst\nprompt,completion\na,b\n"), &["both look like the header"]);
}

#[test]
fn records_that_hold_lists_are_not_taken_for_a_wrapper_or_for_columns() {
    let loaded = llama();
    let record = r#"{"data": [{"text": "inner"}], "text": "a cat", "rows": [{"a": 1}]}"#;
    for copies in [1, 2] {
        assert_eq!(
            examples(&loaded.read("a.jsonl", vec![record; copies].join("\n"))),
            vec!["a⟦ cat<|im_end|>⟧"; copies]
        );
    }
    let turns = json!([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]);
    let one = loaded.shown(json!({"messages": turns, "tags": ["x", "y"], "meta": {"id": "z"}}));
    assert_eq!(examples(&loaded.read("a.json", json!({"messages": [turns, turns]}).to_string())), [&*one; 2]);
    for layout in [
        json!({"columns": ["text"], "index": [0, 1], "data": [["a cat"], ["a cat"]]}),
        json!({"0": {"text": "a cat"}, "1": {"text": "a cat"}}),
    ] {
        assert_eq!(examples(&loaded.read("a.json", layout.to_string())), ["a⟦ cat<|im_end|>⟧"; 2]);
    }
    assert_mentions(loaded.refusal("a.json", r#"{"prompt": ["a", "b"], "completion": ["c"]}"#), &["unequal length"]);
    assert_mentions(
        loaded.refusal("a.json", r#"{"train": [{"text": "a"}], "test": [{"text": "b"}]}"#),
        &["several lists"],
    );
}
