//! Exit statuses, and that a failure loses nothing.

use std::fs;

use serde_json::json;

use crate::command::{TRAIN, Workspace, files};
use crate::toy::assert_mentions;

#[track_caller]
pub(crate) fn fails(work: &Workspace, line: &str, expected: &[&str]) {
    let before = files(&work.path(""));
    let outcome = work.run(line);
    assert_eq!((outcome.status, outcome.stdout.as_str()), (Some(1), ""), "{line}\n{}", outcome.stderr);
    assert_eq!(outcome.stderr.matches("error:").count(), 1, "{}", outcome.stderr);
    assert_mentions(&outcome.stderr, expected);
    assert!(files(&work.path("")) == before, "{line} changed a file");
}

#[test]
fn wrong_usage_exits_with_two() {
    let work = Workspace::new();
    let flags =
        ["--schedule steep", "--lr fast", "--resume --overwrite", "--quantize q2", "--device tpu", "--threads 0"];
    let lines = flags.map(|flags| format!("{TRAIN} --out out {flags}"));
    let others = ["", "fly", TRAIN, "eval --data train.jsonl", "export --model @llama --out x.gguf --adapter-only"];
    for line in lines.iter().map(String::as_str).chain(others) {
        assert_eq!(work.run(line).status, Some(2), "{line}");
    }
}

#[test]
fn bad_settings_create_nothing() {
    let work = Workspace::new();
    for (flags, expected) in [
        ("--rank 0", "rank"),
        ("--rank 99999999999", "rank"),
        ("--dropout 1.5", "dropout"),
        ("--target nowhere", "q_proj"),
        ("--batch-size 0", "batch-size is 0"),
        ("--lr inf", "lr is inf"),
        ("--patience 2", "--eval-data"),
        ("--eval-split 1.5", "1.5"),
        ("--eval-data absent.jsonl", "absent.jsonl"),
        ("--max-len 2", "train.jsonl"),
        ("--adapter ./absent", "absent"),
    ] {
        fails(&work, &format!("{TRAIN} --out out --json {flags}"), &[expected]);
    }
    fails(&work, &format!("{TRAIN} --out train.jsonl/out"), &["train.jsonl", "is a file"]);
    fails(&work, "eval --model @llama --data train.jsonl --batch-size 0", &["batch size"]);
    if !candle_core::utils::cuda_is_available() {
        fails(&work, &format!("{TRAIN} --out out --device cuda:1"), &["--features cuda"]);
    }
}

#[test]
fn bad_input_spares_the_run_that_was_to_be_overwritten() {
    let work = Workspace::new();
    work.succeeds(&format!("{TRAIN} --out out --steps 1 --rank 2"));
    work.write_records("wide.jsonl", [json!({ "input_ids": [1, 2] }), json!({ "input_ids": [1, 999] })]);
    fails(&work, &format!("{TRAIN} --out out"), &["--resume", "--overwrite"]);
    fails(&work, "train --model @llama --data wide.jsonl --out out --overwrite", &["wide.jsonl:2", "999"]);
    fails(&work, "train --model nobody/nothing --data train.jsonl --out out --overwrite", &["nobody/nothing"]);
    fails(&work, &format!("{TRAIN} --adapter out --rank 8 --out next"), &["r = 2", "leave out --rank"]);
    fails(&work, &format!("{TRAIN} --adapter out --target q_proj --out next"), &["leave out --target"]);
    fails(&work, "merge --adapter out --out out", &["the adapter's folder"]);
    fails(&work, "export --adapter out --out train.jsonl", &["--overwrite"]);
    fails(&work, "merge --model @gpt2 --adapter out --out merged", &["out"]);
    fails(&work, "predict --adapter out hello", &["generate"]);
}

#[test]
fn resuming_names_what_changed() {
    let work = Workspace::new();
    let run = "--out out --steps 2 --rank 2 --resume";
    work.succeeds(&format!("{TRAIN} {run}"));
    for (flags, expected) in [
        ("--alpha 9", "alpha was 32"),
        ("--quantize q8_0", "quantize was off and is now q8_0"),
        ("--max-len 4", "max-len"),
        ("--target q_proj", "tensors"),
    ] {
        fails(&work, &format!("{TRAIN} {run} {flags}"), &[expected]);
    }
    fails(&work, &format!("train --model @mistral --data train.jsonl {run}"), &["the model was llama"]);
    let data = fs::read_to_string(work.path("train.jsonl")).unwrap();
    fs::write(work.path("train.jsonl"), data.replacen("10", "99", 1)).unwrap();
    fails(&work, &format!("{TRAIN} {run}"), &["the data was"]);
}

#[test]
fn a_diverging_run_fails_and_keeps_a_usable_adapter() {
    let work = Workspace::new();
    let outcome = work.run(&format!("{TRAIN} --out out --lr 1e30 --save-every 1"));
    assert_eq!(outcome.status, Some(1));
    assert_mentions(&outcome.stderr, &["not finite", "last good state"]);
    assert!(work.loss("--adapter out").is_finite());
}

#[cfg(not(feature = "mpi"))]
#[test]
fn a_build_without_mpi_refuses_to_be_one_of_several() {
    use crate::command::{LORA, Outcome};

    let work = Workspace::new();
    let outcome = Outcome::of(work.program(LORA, &format!("{TRAIN} --out out")).env("PMI_SIZE", "2"));
    assert_eq!(outcome.status, Some(1));
    assert_mentions(&outcome.stderr, &["--features mpi"]);
}
