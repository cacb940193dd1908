//! What a run takes unless it is told.

use serde_json::json;

use crate::command::{LORA, Outcome, TRAIN, Workspace};
use crate::toy::{assert_mentions, assert_near};

#[test]
fn the_rate_and_the_length_follow_the_task_and_alpha() {
    let work = Workspace::new();
    let plan = |line: &str| {
        let plan = work.json(&format!("{line} --dry-run"));
        json!([plan["lr"], plan["epochs"]])
    };
    assert_eq!(plan(&format!("{TRAIN} --rank 64")), json!([1e-3, 3.0]));
    work.write_records("many.jsonl", (0..400).map(|at| json!({"input_ids": [at % 300, at / 300, 5]})));
    assert_eq!(plan("train --model @llama --data many.jsonl"), json!([2e-3, 2.0]));
    assert_eq!(plan(&format!("{TRAIN} --alpha 128")), json!([5e-4, 3.0]));
    assert_eq!(plan(&format!("{TRAIN} --rslora")), json!([5e-4, 3.0]));
    work.succeeds(&format!("{TRAIN} --rank 2 --out first"));
    assert_eq!(work.config("first")["lora_alpha"], 32);
    assert_eq!(plan("train --config first/run.toml --alpha 512"), json!([2.5e-4, 3.0]));
    assert_eq!(plan("train --config first/run.toml --model @bert --data %pairs.jsonl"), json!([5e-4, 5.0]));
}

#[test]
fn a_resumed_run_keeps_the_values_that_it_had() {
    let work = Workspace::new();
    work.succeeds(&format!("{TRAIN} --rank 2 --alpha 4 --lr 5e-4 --schedule constant --steps 2 --out broken"));
    work.succeeds(&format!("{TRAIN} --rank 2 --schedule constant --steps 4 --resume --out broken"));
    work.succeeds(&format!("{TRAIN} --rank 2 --alpha 4 --lr 5e-4 --schedule constant --steps 4 --out whole"));
    assert_eq!(work.adapter("broken"), work.adapter("whole"));
}

#[cfg(target_os = "linux")]
#[test]
fn a_run_that_would_not_fit_is_made_to_with_the_same_result() {
    let work = Workspace::new();
    work.write_records(
        "long.jsonl",
        (0..8).map(|record| json!({"input_ids": Vec::from_iter((0..40 + record).map(|at| (7 * at + record) % 300))})),
    );
    let train = |limit: &str, flags: &str| {
        let line = format!(
            "ulimit -d {limit}; exec \"$0\" train --data long.jsonl --rank 2 --steps 2 --precision exact {flags} \"$@\""
        );
        let mut command = work.program("sh", "-c");
        let outcome = Outcome::of(command.args([&line, LORA, "--model"]).arg(lora_tests::fixture("models/llama")));
        assert_eq!(outcome.status, Some(0), "{}", outcome.stderr);
        outcome.stderr
    };
    assert!(!train("unlimited", "--out free").contains("is available"));
    // That is less than any estimate, and more than a tiny model takes.
    let said = train("68000", "--out tight");
    assert_mentions(&said, &["gradient accumulation over batches of 1 in place of 8, and checkpointing"]);
    assert_near(&work.adapter("tight"), &work.adapter("free"), 2e-5);
    assert_eq!(work.text("tight/run.toml").replace("tight", "free"), work.text("free/run.toml"));
    assert_mentions(&train("68000", "--dropout 0.1 --out dropping"), &["so the run uses checkpointing;"]);
}
