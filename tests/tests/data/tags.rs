//! Words and their tags, as records and as CoNLL files.

use lora_core::TaskName;
use lora_core::data::DataOptions;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

use crate::labels::case;
use crate::support::{assert_mentions, assert_warns, examples};
use crate::targets::{assert_reads, read};

const SHOWN: [&str; 2] = ["[CLS] red⟦B-a⟧ cat⟦I-a⟧ ##s [SEP]", "[CLS] #⟦O⟧ [SEP]"];

#[test]
fn each_layout_gives_the_same_sentences() {
    for (name, text) in [
        ("a.conll", "red\tB-a\ncats\tI-a\n\t\n#\tO\n"),
        ("a.txt", "-DOCSTART- O\r\n\r\nred B-a\r\ncats  I-a \r\n\r\n\r\n# O"),
        ("a.tsv", "word\ttag\nred\tB-a\ncats\tI-a\n\n#\tO\n"),
        ("a.iob2", "# sent_id = 1\n1\tred\tB-a\n2\tcats\tI-a\n\n# text = #\n1\t#\tO\n"),
        (
            "a.jsonl",
            "{\"tokens\": [\"red\", \"cats\"], \"ner_tags\": [\"B-a\", \"I-a\"]}\n{\"tokens\": [\"#\"], \"tags\": [\"O\"]}",
        ),
        ("a.csv", "tokens,tags\n\"['red', 'cats']\",['B-a' 'I-a']\n#,O\n"),
    ] {
        assert_reads(name, text, TaskName::Tag, &SHOWN);
    }
}

#[test]
fn what_is_chosen_or_lost_is_said() {
    let tagged = |text: &str, options| read("a.conll", text, &options).map(|(_, dataset)| dataset);
    let wide = tagged("red JJ B-a\ncats NNS I-a\n\n# SYM O\n", DataOptions::default()).unwrap();
    assert_eq!(examples(&wide), SHOWN);
    assert_warns(&wide, &[&["3 columns", "column 3"]]);
    let lossy = tagged("\u{200b}\tO\nred\tB-a\ncats\tO\none\tO\n", DataOptions::default().max_len(4)).unwrap();
    assert_eq!(examples(&lossy), ["[CLS] red⟦B-a⟧ [SEP]", "[CLS] cat⟦O⟧ ##s [SEP]", "[CLS] one⟦O⟧ [SEP]"]);
    assert_warns(&lossy, &[&["a word has no token"]]);
    assert_mentions(
        tagged("red\tO\ncat\tB-a\n\nno\tO\nsat\n", DataOptions::default()).unwrap_err(),
        &["a.conll:5:", "its tag"],
    );
    let uneven = read("a.jsonl", r#"{"tokens": ["a", "b"], "tags": ["O"]}"#, &DataOptions::default());
    assert_mentions(uneven.unwrap_err(), &["a.jsonl:1:", "has 2 entries"]);
}

/// The tags of each example, without its words.
fn tags(name: &str, text: &str, options: &DataOptions) -> lora_core::Result<Vec<String>> {
    let only = |shown: &String| Vec::from_iter(shown.split(['⟦', '⟧']).skip(1).step_by(2)).join(" ");
    Ok(examples(&read(name, text, options)?.1).iter().map(only).collect())
}

#[test]
fn one_of_two_columns_of_entities_is_chosen_by_number_or_heading() {
    let (file, column) = (case("two-layers.tsv"), |name| DataOptions::default().label_field(name));
    assert_mentions(
        tags("a.tsv", &file, &DataOptions::default()).unwrap_err(),
        &["`label_field` 3 or `label_field` 4"],
    );
    assert_eq!(tags("a.tsv", &file, &column("3")).unwrap(), ["O B-ORG I-ORG O", "O B-LOC O O"]);
    assert_eq!(tags("a.tsv", &file, &column("4")).unwrap(), ["O O B-LOC O", "O O O O"]);
    assert_mentions(tags("a.conll", &file, &column("9")).unwrap_err(), &["a number from 3 to 4"]);
    let headed = "word pos ner\nred JJ B-a\n\ncat NN O\n";
    assert_eq!(tags("a.conll", headed, &column("pos")).unwrap(), ["JJ", "NN"]);
}

#[test]
fn spans_of_a_text_are_read_as_entities() {
    let plain = DataOptions::default();
    assert_eq!(tags("a.jsonl", &case("spans.jsonl"), &plain).unwrap(), ["B-PER O B-LOC O", "B-LOC O O O"]);
    for (field, span) in [
        ("entities", json!({"start_offset": 2, "end_offset": 10, "label": "pet"})),
        ("spans", json!({"start": 2, "end": 9, "label": "pet", "text": "red cat"})),
    ] {
        let file = format!("{}\n{}", json!({"text": "no", field: []}), json!({"text": "é red cat sat", field: [span]}));
        assert_eq!(tags("a.jsonl", &file, &plain).unwrap(), ["O", "O B-pet I-pet O"]);
    }
    for (spans, cause) in [(json!([[0, 7, "a"], [4, 7, "b"]]), "overlaps"), (json!([[4, 8, "a"]]), "covers no word")] {
        let refusal = tags("a.jsonl", &json!({"text": "red cat", "label": spans}).to_string(), &plain).unwrap_err();
        assert_mentions(refusal, &["a.jsonl:1:", cause]);
    }
}

#[test]
fn a_table_of_single_words_is_no_conll_file() {
    assert_reads(
        "a.tsv",
        "text\tlabel\nred\ta\n\none\tb\n",
        TaskName::Classify,
        &["[CLS] red [SEP] ⟦a⟧", "[CLS] one [SEP] ⟦b⟧"],
    );
}

proptest! {
    #![proptest_config(Config { cases: 40, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_conll_file_gives_what_its_records_give(
        sentences in prop::collection::vec(prop::collection::vec(("[a-z0-9#\"',{\\[=]{1,4}", select(&["O", "B-a", "I-a"][..])), 1..6), 1..5),
        gap in "\t| {1,2}",
        line_end in "\r?\n",
        blank in "[ \t]?",
    ) {
        let sentences = [vec![vec![("the".to_owned(), "O")]], sentences].concat();
        let lines = |words: &Vec<(String, &str)>| String::from_iter(words.iter().map(|(word, tag)| format!("{word}{gap}{tag}{line_end}")));
        let conll = Vec::from_iter(sentences.iter().map(lines)).join(&format!("{blank}{line_end}"));
        let record = |words: &Vec<(String, &str)>| {
            let (tokens, tags): (Vec<_>, Vec<_>) = words.iter().cloned().unzip();
            format!("{}\n", json!({ "tokens": tokens, "tags": tags }))
        };
        let shown = |name, text: String| read(name, &text, &DataOptions::default()).map(|(_, dataset)| examples(&dataset));
        prop_assert_eq!(shown("a.conll", conll)?, shown("a.jsonl", sentences.iter().map(record).collect())?);
    }

    #[test]
    fn any_lines_give_sentences_or_name_their_file(text in "([a1#.-]{0,2}[ \t]{0,2}){0,11}(\n([a1#.-]{0,2}[ \t]{0,2}){0,11}){0,6}") {
        match read("a.conll", &text, &DataOptions::default()) {
            Ok((_, dataset)) => prop_assert!(dataset.stats().supervised() >= dataset.len()),
            Err(error) => assert_mentions(error, &["a.conll"]),
        }
    }
}
