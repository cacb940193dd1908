//! `--precision`.

use std::fs;

use lora_core::Precision;
use serde_json::json;

use crate::command::{TRAIN, Workspace, metrics};
use crate::toy::assert_mentions;

const FLAGS: &str = "--rank 2 --dropout 0.1 --target all-linear,lm_head --lr 0.01 --schedule constant --warmup 0";

fn bytes(work: &Workspace, out: &str) -> Vec<u8> {
    fs::read(work.path(out).join("adapter_model.safetensors")).unwrap()
}

#[test]
fn training_takes_the_faster_precision_and_says_so() {
    let (work, fastest) = (Workspace::new(), Precision::fastest());
    let said = work.succeeds(&format!("{TRAIN} {FLAGS} --steps 2 --out default")).stderr;
    assert_eq!(said.contains("in 16-bit integers"), fastest == Precision::Fast, "{said}");
    assert_mentions(&work.text("default/run.toml"), &[&format!("\nprecision = \"{fastest}\"\n")]);
    for precision in ["fast", "exact"] {
        work.succeeds(&format!("{TRAIN} {FLAGS} --steps 2 --out {precision} --precision {precision}"));
    }
    assert!(bytes(&work, "default") == bytes(&work, &fastest.to_string()));
    assert!(bytes(&work, "fast") != bytes(&work, "exact"));
    for (fast, exact) in metrics(&work.path("fast"), "loss").iter().zip(metrics(&work.path("exact"), "loss")) {
        assert!((fast - exact).abs() < 2e-3, "{fast} and {exact}");
    }
}

#[test]
fn scoring_is_exact_unless_it_is_told_otherwise() {
    let work = Workspace::new();
    let trained = work.json(&format!("{TRAIN} {FLAGS} --steps 2 --out out --precision fast --eval-data copy.jsonl"));
    let [default, exact, fast] =
        ["", "--precision exact", "--precision fast"].map(|flag| work.loss(&format!("--adapter out {flag}")));
    let in_run = (trained["eval_loss"].as_f64().unwrap() - exact).abs();
    assert!(default == exact && in_run < 5e-7);
    assert!((fast - exact).abs() > 2.0 * in_run && (fast - exact).abs() < 1e-3, "{fast} and {exact}");
}

#[test]
fn a_run_keeps_its_precision_and_its_bytes_when_it_is_resumed_on_other_threads() {
    let work = Workspace::new();
    for (precision, other) in [("fast", "exact"), ("exact", "fast")] {
        let train = format!("{TRAIN} {FLAGS} --batch-size 13");
        work.succeeds(&format!("{train} --steps 4 --out whole --overwrite --precision {precision} --threads 1"));
        work.succeeds(&format!("{train} --steps 2 --out parts --overwrite --precision {precision} --threads 2"));
        let refusal = work.run(&format!("{train} --steps 4 --out parts --resume --precision {other}")).stderr;
        assert_mentions(&refusal, &[&format!("precision was {precision} and is now {other}")]);
        work.succeeds(&format!("{train} --steps 4 --out parts --resume --threads 3"));
        assert!(bytes(&work, "whole") == bytes(&work, "parts"), "{precision}");
    }
}

#[test]
fn attention_in_integers_has_the_same_bytes_on_other_threads_and_when_resumed() {
    let (work, mut weights) = (Workspace::new(), std::collections::HashMap::new());
    let linears = ["q", "k", "v", "o"]
        .map(|name| format!("self_attn.{name}_proj"))
        .into_iter()
        .chain(["gate", "up", "down"].map(|name| format!("mlp.{name}_proj")));
    let norms = ["layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"]
        .map(|name| (name.to_owned(), &[32][..]));
    let matrices = linears
        .map(|name| format!("layers.0.{name}"))
        .chain(["embed_tokens".to_owned()])
        .map(|name| (name, &[32, 32][..]));
    for ((name, dims), seed) in matrices.chain(norms).zip(0..) {
        weights.insert(format!("model.{name}.weight"), (lora_tests::random(dims, seed) * 0.5).unwrap());
    }
    fs::create_dir(work.path("wide")).unwrap();
    work.write_records(
        "wide/config.json",
        [json!({"model_type": "llama", "num_attention_heads": 1, "tie_word_embeddings": true})],
    );
    candle_core::safetensors::save(&weights, work.path("wide/model.safetensors")).unwrap();
    let record = |length: usize| json!({"input_ids": Vec::from_iter((0..length).map(|at| (at * at + length) % 32))});
    work.write_records("long.jsonl", [150, 171].map(record));

    let train = "train --model wide --data long.jsonl --batch-size 2 --schedule constant --warmup 0 --checkpointing";
    work.succeeds(&format!("{train} --steps 2 --out whole --precision fast --threads 1"));
    work.succeeds(&format!("{train} --steps 1 --out parts --precision fast --threads 2"));
    work.succeeds(&format!("{train} --steps 2 --out parts --resume --threads 3"));
    assert!(bytes(&work, "whole") == bytes(&work, "parts"));
}
