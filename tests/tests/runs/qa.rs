//! Extractive question answering. tests/python/check_qa.py compares it with transformers.

use std::fs;

use serde_json::{Value, json};

use crate::command::Workspace;
use crate::toy::assert_mentions;

const CONTEXT: &str = "A cat sat on the sea. Two old dogs ran in the rain, and then é bread fell on the moon.";
const ASKED: [(&str, &str); 3] = [("Cat?", "the sea"), ("Bread?", "moon"), ("Who is tea?", "")];

fn start(answer: &str) -> usize {
    CONTEXT[..CONTEXT.find(answer).unwrap()].chars().count()
}

fn rows(answers: impl Fn(&str) -> Value) -> Vec<Value> {
    let answers = |answer: &str| if answer.is_empty() { json!([]) } else { answers(answer) };
    ASKED.map(|(question, answer)| json!({"question": question, "context": CONTEXT, "answers": answers(answer)})).into()
}

#[test]
fn answers_in_any_window_are_learnt_and_so_is_their_lack() {
    let work = Workspace::new();
    work.write_records("qa.jsonl", rows(|answer| json!({"text": [answer], "answer_start": [start(answer)]})));
    let data = "--data qa.jsonl --max-len 40";
    let trained = work.succeeds(&format!("train --model @bert {data} --doc-stride 8 --lr 0.01 --steps 150 --out out"));
    assert_mentions(&trained.stderr, &["qa", "3 records as", "1 with no answer", "--null-threshold 0"]);
    let scores = work.json(&format!("eval --adapter out {data}"));
    assert_eq!([&scores["exact_match"], &scores["f1"]], [1.0; 2]);

    work.succeeds("merge --adapter out --out merged");
    for asked in ["--adapter out", "--model merged"] {
        let predicted = work.json(&format!("predict {asked} {data}"));
        for (one, (_, answer)) in predicted.as_array().unwrap().iter().zip(ASKED) {
            assert_eq!(
                json!([one["answer"], one["start"], one["end"]]),
                json!([answer, start(answer), start(answer) + answer.len()])
            );
            assert!((0.5..=1.0).contains(&one["score"].as_f64().unwrap()), "{one}");
        }
    }
    assert_ne!(work.json(&format!("predict --adapter out {data} --null-threshold 1000"))[2]["answer"], "");

    // "the sea" against "sea. Two", "moon" against itself, and no answer against one.
    let other = ["sea. Two", "moon", "rain"];
    let changed = ASKED
        .iter()
        .zip(other)
        .map(|((question, _), answer)| json!({"question": question, "context": CONTEXT, "answer": answer}));
    work.write_records("qa.jsonl", changed);
    let scores = work.json(&format!("eval --adapter out {data} --allow-overlap"));
    assert_eq!([&scores["exact_match"], &scores["f1"]], [1.0 / 3.0, (2.0 / 3.0 + 1.0) / 3.0]);
}

#[test]
fn every_layout_gives_the_same_examples() {
    let work = Workspace::new();
    let preview = |name: &str| work.json(&format!("train --model @bert --data {name} --dry-run"));
    let listed = rows(|answer| json!([{"text": answer, "answer_start": start(answer)}]));
    work.write_records("listed.jsonl", listed.clone());
    let expected = preview("listed.jsonl");
    assert_mentions(expected["preview"].as_str().unwrap(), &["⟦the sea⟧", "⟦moon⟧", "⟦no answer⟧"]);
    assert_eq!(expected["warnings"], json!([]));

    let asked = |row: &Value| json!({"id": "a1", "question": row["question"], "answers": row["answers"]});
    let paragraph = json!({"context": CONTEXT, "qas": Value::from_iter(listed.iter().map(asked))});
    work.write_records(
        "squad.json",
        [json!({"version": "v2.0", "data": [{"title": "A tale", "paragraphs": [paragraph]}]})],
    );
    work.write_records("bare.jsonl", rows(|answer| json!(answer)));
    work.write_records("shifted.jsonl", rows(|answer| json!({"text": [answer], "answer_start": [start(answer) + 2]})));
    let line = |(question, answer): (&str, &str)| {
        format!("{question},\"{CONTEXT}\",{}\n", if answer.is_empty() { "[]" } else { answer })
    };
    fs::write(work.path("table.csv"), format!("Question,Context,Answer\n{}", ASKED.map(line).concat())).unwrap();
    for name in ["squad.json", "bare.jsonl", "shifted.jsonl", "table.csv"] {
        assert_eq!(preview(name), expected, "{name}");
    }
}

#[test]
fn what_cannot_be_a_span_is_refused() {
    let work = Workspace::new();
    let refusal = |model: &str, answers: Value| {
        work.write_records("qa.jsonl", rows(|_| answers.clone()));
        let outcome = work.run(&format!("train --model @{model} --task qa --data qa.jsonl --dry-run"));
        assert_eq!(outcome.status, Some(1), "{}", outcome.stderr);
        outcome.stderr
    };
    assert_mentions(&refusal("bert", json!("a horse")), &["qa.jsonl:1", "is not in \"context\""]);
    assert_mentions(&refusal("bert", json!([{"span": 1}])), &["qa.jsonl:1", "\"answer_start\""]);
    for model in ["llama", "t5", "vit"] {
        assert_mentions(&refusal(model, json!("moon")), &["--task qa"]);
    }
    fs::write(work.path("qa.csv"), "question,answer\nWho?,Ann\n").unwrap();
    let lacking = work.run("train --model @bert --task qa --data qa.csv --dry-run");
    assert_mentions(&lacking.stderr, &["no \"context\" field", "--pair-field NAME"]);
}
