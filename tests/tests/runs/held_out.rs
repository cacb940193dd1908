//! Held-out scores count nothing that was trained on, and say how sure they are.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::bad_input::fails;
use crate::command::{TRAIN, Workspace};
use crate::toy::assert_mentions;

const WORDS: [&str; 10] = ["cat", "dog", "film", "park", "music", "red", "green", "blue", "one", "two"];

fn answered(prompts: std::ops::Range<usize>, answers: usize) -> impl Iterator<Item = Value> {
    let record = move |at: usize| json!({"prompt": format!("the {}\n", WORDS[at / answers]), "completion": WORDS[(3 * at + at / 7) % 10]});
    (prompts.start * answers..prompts.end * answers).map(record)
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn records_that_were_trained_on_are_counted_and_left_out() {
    let work = Workspace::new();
    for (name, prompts) in [("first", 0..4), ("leaky", 2..8), ("clean", 4..8), ("second", 7..10), ("rest", 4..7)] {
        work.write_records(&format!("{name}.jsonl"), answered(prompts, 1));
    }
    let run = work.succeeds("train --model @llama --data first.jsonl --eval-data leaky.jsonl --rank 2 --out a --json");
    assert_mentions(&run.stderr, &["warning: the training data also has 2 of the 6 held-out records"]);
    let score = |flags: &str| work.json(&format!("eval {flags}"));
    let (leaky, clean) = (
        score("--adapter a --data leaky.jsonl --generate --max-tokens 3"),
        score("--adapter a --data clean.jsonl --generate --max-tokens 3"),
    );
    assert_eq!(json!([leaky["left_out"], clean["left_out"]]), json!([2, null]));
    assert!(["loss", "tokens", "rouge_l", "intervals"].iter().all(|key| leaky[key] == clean[key]));
    let in_run = number(&serde_json::from_str::<Value>(&run.stdout).unwrap()["eval_loss"]);
    assert!((in_run - number(&clean["loss"])).abs() < 1e-5);
    assert!(number(&score("--adapter a --data leaky.jsonl --allow-overlap")["tokens"]) > number(&clean["tokens"]));
    assert_mentions(&work.succeeds("eval --adapter a --data first.jsonl").stderr, &["only what was memorised"]);

    // An adapter that is trained on, or resized, still knows.
    work.succeeds("train --adapter a --data second.jsonl --steps 1 --out b");
    work.succeeds("resize --adapter b --rank 1 --out c");
    assert_eq!(score("--adapter c --data leaky.jsonl")["loss"], score("--adapter c --data rest.jsonl")["loss"]);
}

#[test]
fn a_split_keeps_one_prompt_or_passage_on_one_side() {
    let work = Workspace::new();
    work.write_records("prompts.jsonl", answered(0..10, 3));
    let passage = |at: usize| format!("the {} is good", WORDS[at % 10]);
    work.write_records(
        "pairs.jsonl",
        (0..30).map(|at| json!({"anchor": format!("{} {}", WORDS[at / 10], WORDS[at % 10]), "positive": passage(at)})),
    );
    work.write_records(
        "qa.jsonl",
        (0..30).map(|at| json!({"question": WORDS[at / 10], "context": passage(at), "answers": "good"})),
    );
    let held_out = |job: &str, field: &str| {
        work.succeeds(&format!(
            "train {job} --eval-split 0.2 --steps 1 --rank 1 --save-eval-split held.jsonl --overwrite --out out"
        ));
        let values = Vec::from_iter(
            work.text("held.jsonl").lines().map(|line| serde_json::from_str::<Value>(line).unwrap()[field].to_string()),
        );
        (values.len(), BTreeSet::from_iter(values).len())
    };
    assert_eq!(held_out("--model @llama --data prompts.jsonl", "prompt"), (6, 2));
    assert!(held_out("--model @llama --data prompts.jsonl --allow-overlap", "prompt").1 > 2);
    assert_eq!(held_out("--model @mpnet --data pairs.jsonl", "positive"), (6, 2));
    assert_eq!(held_out("--model @bert --data qa.jsonl", "context"), (6, 2));

    work.write_records("one.jsonl", answered(0..1, 5));
    fails(
        &work,
        "train --model @llama --data one.jsonl --eval-split 0.2 --out new",
        &["share a prompt", "--allow-overlap"],
    );
}

#[test]
fn an_interval_is_students_and_a_difference_is_judged_record_by_record() {
    let work = Workspace::new();
    work.write_records(
        "four.jsonl",
        (0..4).map(|at| json!({"input_ids": [10, 20 + at, 30 + 7 * at], "labels": [-100, -100, 30 + 7 * at]})),
    );
    let each = Vec::from_iter(work.text("four.jsonl").lines().map(|line| {
        std::fs::write(work.path("one.jsonl"), line).unwrap();
        number(&work.json("eval --model @llama --data one.jsonl")["loss"])
    }));
    let mean = each.iter().sum::<f64>() / 4.0;
    let reach = 3.182 * (each.iter().map(|loss| (loss - mean).powi(2)).sum::<f64>() / 12.0).sqrt();
    let ends = &work.json("eval --model @llama --data four.jsonl")["intervals"]["loss"];
    assert!((number(&ends[0]) - mean + reach).abs() < 1e-4 && (number(&ends[1]) - mean - reach).abs() < 1e-4, "{ends}");

    work.succeeds(&format!("{TRAIN} --rank 2 --lr 1e-4 --steps 4 --out slight"));
    let line = "eval --adapter slight --data train.jsonl --compare-base";
    let compared = work.json(line);
    // The intervals overlap, but nearly every record has gained.
    assert!(number(&compared["intervals"]["loss"][1]) > number(&compared["base"]["loss"]));
    assert_eq!(compared["difference"]["loss"]["significant"], true);
    assert_mentions(&work.succeeds(line).stdout, &["95% confidence intervals: loss", "significant: beyond chance"]);
    assert_eq!(
        work.json("eval --adapter slight --data four.jsonl --compare-base")["difference"]["loss"]["significant"],
        false
    );
}

#[test]
fn every_score_of_a_task_has_an_interval_around_it() {
    let work = Workspace::new();
    for (model, data) in [("bert", "pairs.jsonl"), ("mpnet", "triplets.jsonl"), ("modernbert", "tags.conll")] {
        work.succeeds(&format!("train --model @{model} --data %{data} --rank 1 --steps 1 --out {model}"));
        let scores = work.json(&format!("eval --adapter {model} --data %{data} --batch-size 2"));
        for (name, value) in scores.as_object().unwrap().iter().filter(|(_, value)| value.is_f64()) {
            let [low, high] = [0, 1].map(|end| number(&scores["intervals"][name][end]));
            assert!(low < high && (low..=high).contains(&number(value)), "{model}: {name}");
        }
    }
}

#[test]
fn a_run_says_where_its_held_out_loss_is_heading() {
    let work = Workspace::new();
    let said =
        |flags: &str| work.succeeds(&format!("train --model @llama --rank 4 --overwrite --out out {flags}")).stderr;
    let short = said("--data train.jsonl --eval-data copy.jsonl --batch-size 1 --epochs 1 --lr 1e-4");
    assert_mentions(&short, &["still falling fast", "after step 10", "--steps 26"]);
    assert_eq!(crate::command::metrics(&work.path("out"), "eval_loss").len(), 1);
    assert_mentions(
        &said("--data train.jsonl --eval-split 0.3 --steps 30 --lr 5e-2"),
        &["has turned upward", "--keep-best"],
    );
}
