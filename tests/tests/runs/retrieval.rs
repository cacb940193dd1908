//! Embedders and rerankers: their losses and scores by their definitions, mined negatives, and large batches.

use serde_json::{Value, json};

use crate::bad_input::fails;
use crate::command::{Workspace, metrics};
use crate::toy::{assert_mentions, assert_near};

const WORDS: [&str; 10] = ["cat", "dog", "film", "park", "music", "red", "green", "blue", "one", "two"];

fn query(at: usize) -> String {
    format!("what is the {} {}?", WORDS[at % 10], WORDS[at / 10])
}

fn passage(at: usize) -> String {
    format!("the {} {} is good{}", WORDS[at % 10], WORDS[at / 10], " and the dog ran".repeat(at % 3))
}

fn with_pairs(count: usize) -> Workspace {
    let work = Workspace::new();
    work.write_records("pairs.jsonl", (0..count).map(|at| json!({"anchor": query(at), "positive": passage(at)})));
    work
}

/// The unit vectors of `texts`, cut to `size`.
fn vectors(work: &Workspace, flags: &str, texts: impl Iterator<Item = String>, size: usize) -> Vec<Vec<f64>> {
    work.write_records("texts.jsonl", texts.map(|text| json!({"text": text})));
    let records = work.json(&format!("predict {flags} --task embed --data texts.jsonl"));
    let unit = |record: &Value| {
        let values = Vec::from_iter(record["embedding"].as_array().unwrap().iter().flat_map(Value::as_f64).take(size));
        Vec::from_iter(values.iter().map(|value| value / dot(&values, &values).sqrt()))
    };
    records.as_array().unwrap().iter().map(unit).collect()
}

fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

#[track_caller]
fn assert_score(scores: &Value, name: &str, expected: f64) {
    assert!((scores[name].as_f64().unwrap() - expected).abs() < 1e-4, "{name} of {scores} is not {expected}");
}

#[test]
fn a_cross_encoder_learns_labels_by_cross_entropy_and_is_scored_by_query() {
    let work = Workspace::new();
    let is_match = |at: usize| at % 4 == at / 4;
    let record = |at| json!({"query": query(at / 4), "passage": passage(at), "label": u8::from(is_match(at))});
    work.write_records("labelled.jsonl", (0..12).map(record));
    work.succeeds("train --model @bert --data labelled.jsonl --lr 0.01 --steps 3 --out first");
    // Its merged folder is a cross-encoder like any other.
    work.succeeds("merge --adapter first --dtype f32 --out merged");
    let logits = work.json("predict --model merged --data labelled.jsonl");
    let logits = Vec::from_iter(logits.as_array().unwrap().iter().map(|it| it["value"].as_f64().unwrap()));
    let scores = work.json("eval --model merged --data labelled.jsonl");
    let loss = |(at, logit): (usize, &f64)| (1.0 + if is_match(at) { -logit } else { *logit }.exp()).ln();
    assert_score(&scores, "loss", logits.iter().enumerate().map(loss).sum::<f64>() / 12.0);
    let ranks = || logits.chunks(4).enumerate().map(|(at, own)| own.iter().filter(|it| **it >= own[at]).count() as f64);
    assert_score(&scores, "mrr", ranks().map(f64::recip).sum::<f64>() / 3.0);
    assert_score(&scores, "ndcg_at_10", ranks().map(|rank| (rank + 1.0).log2().recip()).sum::<f64>() / 3.0);

    work.succeeds("train --model merged --data labelled.jsonl --lr 0.01 --steps 60 --out second");
    assert_score(&work.json("eval --adapter second --data labelled.jsonl"), "mrr", 1.0);
    work.write_records("graded.jsonl", [json!({"query": "one", "passage": "two", "label": 3})]);
    fails(&work, "eval --adapter second --data graded.jsonl", &["from 0 to 1", "--task regress"]);
}

#[test]
fn scored_pairs_train_by_cosent_in_each_nested_size() {
    let work = Workspace::new();
    let record = |at| json!({"sentence1": query(at), "sentence2": passage(at), "score": (at % 3) as f64 / 2.0});
    work.write_records("scored.jsonl", (0..6).map(record));
    let cosent = |size| {
        let [first, second] = [query, passage].map(|text| vectors(&work, "--model @bert", (0..6).map(text), size));
        let cosine = |at: usize| 20.0 * dot(&first[at], &second[at]);
        let ordered =
            (0..6).flat_map(|low| (0..6).map(move |high| (low, high))).filter(|(low, high)| low % 3 < high % 3);
        ordered.map(|(low, high)| (cosine(low) - cosine(high)).exp()).sum::<f64>().ln_1p()
    };
    let job = "train --model @bert --task embed --data scored.jsonl --precision exact --steps 1";
    work.succeeds(&format!("{job} --matryoshka-dims 8,32 --out nested"));
    assert_near(&[metrics(&work.path("nested"), "loss")[0] as f32], &[(cosent(32) + cosent(8)) as f32], 1e-3);
    fails(&work, &format!("{job} --matryoshka-dims 64 --out new"), &["from 1 to the model's 32"]);
    fails(&work, &format!("{job} --hard-negatives 1 --out new"), &["these pairs have scores"]);
}

#[test]
fn hard_negatives_are_the_nearest_passages_that_do_not_belong() {
    let work = Workspace::new();
    // Each query has two positives.
    work.write_records("pairs.jsonl", (0..8).map(|at| json!({"anchor": query(at / 2), "positive": passage(at)})));
    let queries = vectors(&work, "--model @bert", (0..4).map(query), 32);
    let passages = vectors(&work, "--model @bert", (0..8).map(passage), 32);
    let with_negatives = |at: usize| {
        let mut wrong = Vec::from_iter((0..8).filter(|other| other / 2 != at / 2));
        let cosine = |other: usize| dot(&queries[at / 2], &passages[other]);
        wrong.sort_by(|&left, &right| cosine(right).total_cmp(&cosine(left)));
        json!({"anchor": query(at / 2), "positive": passage(at), "negatives": [passage(wrong[0]), passage(wrong[1])]})
    };
    work.write_records("given.jsonl", (0..8).map(with_negatives));
    let job = "train --model @bert --precision exact --batch-size 1 --steps 8";
    work.succeeds(&format!("{job} --data pairs.jsonl --hard-negatives 2 --out mined"));
    work.succeeds(&format!("{job} --data given.jsonl --out given"));
    assert_eq!(work.adapter("mined"), work.adapter("given"));
}

#[test]
fn a_batch_that_runs_in_parts_has_the_gradient_of_the_whole() {
    let work = with_pairs(64);
    let job = "train --model @bert --data pairs.jsonl --precision exact --steps 3";
    work.succeeds(&format!("{job} --batch-size 64 --out whole"));
    work.succeeds(&format!("{job} --batch-size 4 --grad-accum 16 --out parts"));
    for key in ["loss", "grad_norm"] {
        let [whole, parts] = ["whole", "parts"].map(|run| metrics(&work.path(run), key));
        assert!(
            whole.iter().zip(&parts).all(|(whole, parts)| (parts / whole - 1.0).abs() < 1e-4),
            "{whole:?} {parts:?}"
        );
    }
    assert_near(&work.adapter("parts"), &work.adapter("whole"), 1e-4);
}

#[test]
fn a_decoder_embeds_and_is_ranked_against_a_corpus() {
    let work = with_pairs(6);
    work.write_records("corpus.jsonl", (3..40).map(|at| json!({"text": passage(at)})));
    let run = work.succeeds("train --model @llama --data pairs.jsonl --lr 0.01 --steps 3 --out out");
    assert_mentions(&run.stderr, &["its last token"]);
    let queries = vectors(&work, "--adapter out", (0..6).map(query), 32);
    let passages = vectors(&work, "--adapter out", (0..40).map(passage), 32);
    let rank =
        |at: usize| passages.iter().filter(|it| dot(it, &queries[at]) >= dot(&passages[at], &queries[at])).count();
    let mrr = (0..6).map(|at| 1.0 / rank(at) as f64).sum::<f64>() / 6.0;
    work.succeeds("merge --adapter out --dtype f32 --out merged");
    for source in ["--adapter out", "--model merged"] {
        assert_score(&work.json(&format!("eval {source} --data pairs.jsonl --corpus corpus.jsonl")), "mrr", mrr);
    }
    work.write_records("corpus.jsonl", [json!({"id": 1, "text": ""})]);
    fails(&work, "eval --adapter out --data pairs.jsonl --corpus corpus.jsonl", &["only blank passages"]);
}
