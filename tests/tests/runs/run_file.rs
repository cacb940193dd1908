//! `run.toml`, and what else a run leaves to explain itself.

use std::fs;

use lora_tests::fixture;
use serde_json::json;

use crate::command::{LORA, Outcome, TRAIN, Workspace, metrics};
use crate::toy::assert_mentions;

const FLAGS: &str = "--rank 2 --dropout 0.1 --target q_proj,v_proj --lr 1e-2 --batch-size 2 --epochs 1.5 --warmup 0.25 \
    --eval-split 0.2 --keep-best --seed 18446744073709551615 --no-shuffle";

#[test]
fn a_run_is_repeated_varied_and_resumed_from_its_file() {
    let work = Workspace::new();
    work.succeeds(&format!("{TRAIN} {FLAGS} --out a"));
    assert_eq!(metrics(&work.path("a"), "lr")[..3], [0.0, 0.005, 0.01]);
    assert_eq!(metrics(&work.path("a"), "step").len(), 8);
    assert_mentions(
        &work.text("a/run.toml"),
        &["\nlr = 0.01\n", "\nalpha = 32\n", "\nschedule = \"linear\"\n", "\ndora = false\n", "\nversion = "],
    );
    assert_mentions(&work.text("a/README.md"), &["`train.jsonl`", "| lr | `0.01` |", "Held-out loss before training"]);
    assert_mentions(&work.text("a/loss.svg"), &["kept: step"]);

    let elsewhere = Outcome::of(work.program(LORA, "train --config run.toml --out ../b").current_dir(work.path("a")));
    assert!(elsewhere.status == Some(0) && !elsewhere.stderr.contains("does not give"), "{}", elsewhere.stderr);
    let bytes = |out: &str| fs::read(work.path(out).join("adapter_model.safetensors")).unwrap();
    assert!(bytes("a") == bytes("b"));
    assert_mentions(&work.run("train --config a/run.toml").stderr, &["already holds"]);

    work.succeeds("train --config a/run.toml --out c --steps 3 --schedule constant --warmup 0 --eval-data copy.jsonl");
    assert_eq!(metrics(&work.path("c"), "lr"), [0.01; 3]);
    assert_mentions(&work.succeeds("train --resume --out c --steps 5").stderr, &["resuming after step 3"]);
    work.succeeds("train --config c/run.toml --out d");
    assert!(bytes("c") == bytes("d"));
    assert_mentions(&work.run("train --resume --out c --lr 1").stderr, &["lr was 0.01 and is now 1"]);
    assert_mentions(&work.run("train --resume --out new").stderr, &["has no run.toml"]);

    fs::write(work.path("train.jsonl"), work.text("train.jsonl").replace("11", "12")).unwrap();
    assert_mentions(&work.succeeds("train --config a/run.toml --dry-run").stderr, &["warning: the data does not give"]);
}

#[test]
fn the_first_format_of_settings_and_of_an_adapters_usage_still_opens() {
    let (work, stored) = (Workspace::new(), fixture("formats/run-1"));
    work.copy_model("qwen3", "base");
    for name in ["run.toml", "data.csv", "adapter_model.safetensors"] {
        fs::copy(stored.join(name), work.path(name)).unwrap();
    }
    assert!(!work.succeeds("train --config run.toml --precision exact").stderr.contains("does not give"));
    crate::toy::assert_near(&work.adapter("out"), &work.adapter("."), 1e-4);
    let model = "--model base --adapter adapter_model.safetensors --data data.csv";
    assert_eq!(
        work.json(&format!("eval {model}")),
        work.json(&format!("eval {model} --prompt-field q --completion-field a --separator \\n"))
    );
}

#[test]
fn a_wrong_file_names_its_fault() {
    let work = Workspace::new();
    let cases = [
        ("rank = 2\nlr = = 1", "run.toml:2: is not TOML"),
        ("learning = 1\n", "\"learning\" is no setting"),
        ("batchsize = 1", "\"batch-size\""),
        ("dora = 1", "true or false"),
        ("rank = \"many\"", "'many' for '--rank"),
        ("[lr]\npeak = 1", "a number or a string"),
        ("format = 2", "later version"),
        ("warmup = 2.5", "share below 1"),
        ("\u{feff}epochs = -1\r\n", "epochs is -1"),
    ];
    for (text, fault) in cases {
        fs::write(work.path("run.toml"), text).unwrap();
        let outcome = work.run(&format!("{TRAIN} --out out --config run.toml"));
        assert_mentions(&outcome.stderr, &[fault]);
        assert!(outcome.status == Some(1) && !work.path("out").exists());
    }
}

#[test]
fn the_saved_rows_of_a_split_score_as_the_run_did() {
    let work = Workspace::new();
    work.write_records(
        "pairs.jsonl",
        (0..9).map(|n| json!({"prompt": format!("{n} "), "completion": "cat ".repeat(n % 4)})),
    );
    fs::write(work.path("book.txt"), "the cat, a dog; ".repeat(9)).unwrap();
    for data in ["pairs.jsonl", "book.txt --max-len 8"] {
        let flags = "--eval-split 0.4 --save-eval-split held.jsonl --steps 1 --out out --overwrite";
        let trained = work.json(&format!("train --model @qwen3 --data {data} {flags}"));
        // `eval` batches the records otherwise, and each batch's loss is an f32.
        let losses = [&work.json("eval --adapter out --data held.jsonl")["loss"], &trained["eval_loss"]];
        assert!((losses[0].as_f64().unwrap() - losses[1].as_f64().unwrap()).abs() < 1e-6);
    }
}
