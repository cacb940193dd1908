//! The command on language models.

use std::fs;

use serde_json::json;

use crate::command::{TRAIN, Workspace, metrics};
use crate::toy::{assert_mentions, assert_near};

#[test]
fn trains_scores_and_merges() {
    let work = Workspace::new();
    let before = work.json("eval --model @llama --data train.jsonl");
    assert_eq!(before["tokens"], 39);
    assert_eq!(Vec::from_iter(before.as_object().unwrap().keys()), ["loss", "tokens", "intervals"]);

    let flags = "--lr 0.02 --batch-size 13 --epochs 4 --precision exact";
    let summary = work.json(&format!("{TRAIN} --eval-data copy.jsonl --out out {flags}"));
    let out = work.path("out");
    assert_eq!(metrics(&out, "step"), [1., 2., 3., 4.]);
    assert_eq!(metrics(&out, "tokens"), [65.; 4]);
    assert_eq!(metrics(&out, "lr"), [0.02, 0.015, 0.01, 0.005]);
    assert!(metrics(&out, "seconds").iter().chain(&metrics(&out, "grad_norm")).filter(|&&it| it > 0.0).count() == 8);
    // A step's loss is from before its update, and its score from after it.
    let scores = [vec![before["loss"].as_f64().unwrap()], metrics(&out, "eval_loss")].concat();
    assert!(metrics(&out, "loss").iter().zip(&scores).all(|(loss, score)| (loss - score).abs() < 1e-5), "{scores:?}");
    assert!(scores[4] < scores[0] - 1.0, "{scores:?}");
    assert_eq!((&summary["steps"], &summary["eval_loss"]), (&json!(4), &json!(scores[4])));

    assert!((work.loss("--adapter out --batch-size 3") - scores[4]).abs() < 1e-5);
    work.succeeds("merge --adapter out --out merged");
    assert!((work.loss("--model merged") - scores[4]).abs() < 1e-4);
    work.succeeds("merge --adapter out --out merged --dtype bf16 --overwrite");
    assert!((1e-6..0.05).contains(&(work.loss("--model merged") - scores[4]).abs()));
}

#[test]
fn one_seed_fixes_initialisation_dropout_and_order() {
    let work = Workspace::new();
    let adapter = |flags: &str| {
        work.succeeds(&format!("{TRAIN} --out out --overwrite --rank 2 --dropout 0.2 --batch-size 3 {flags}"));
        work.adapter("out")
    };
    assert_eq!(adapter("--steps 2 --seed 1"), adapter("--steps 2 --seed 1 --threads 1"));
    assert_ne!(adapter("--steps 2 --seed 1"), adapter("--steps 2 --seed 1 --no-shuffle"));
    assert_ne!(adapter("--steps 0 --seed 1"), adapter("--steps 0 --seed 2"));
}

#[test]
fn one_two_and_three_threads_give_the_same_bytes() {
    let work = Workspace::new();
    // Long enough that the kernels split their work.
    let record =
        |record: usize| json!({ "input_ids": Vec::from_iter((0..90 + record).map(|at| (7 * at + record) % 300)) });
    work.write_records("train.jsonl", (0..8).map(record));
    let [one, two, three] = [1, 2, 3].map(|threads| {
        work.succeeds(&format!("{TRAIN} --out {threads} --rank 4 --dropout 0.1 --steps 2 --threads {threads}"));
        ["adapter_model.safetensors", "resume.state"]
            .map(|name| fs::read(work.path(&format!("{threads}/{name}"))).unwrap())
    });
    assert!(one == two && one == three);
}

#[test]
fn accumulation_and_checkpointing_give_the_adapter_of_one_large_batch() {
    let work = Workspace::new();
    let adapter = |flags: &str| {
        work.succeeds(&format!("{TRAIN} --out out --overwrite --rank 2 --lr 0.002 --epochs 1 {flags}"));
        work.adapter("out")
    };
    assert_near(&adapter("--batch-size 2 --grad-accum 3"), &adapter("--batch-size 6"), 2e-5);
    assert_near(&adapter("--dropout 0.2 --checkpointing"), &adapter("--dropout 0.2"), 2e-5);
}

#[test]
fn adapter_flags_reach_the_config_and_a_saved_adapter_trains_on() {
    let work = Workspace::new();
    let flags = "--rank 4 --alpha 6 --dropout 0.25 --dora --rslora --target q_proj,up_proj";
    work.succeeds(&format!("{TRAIN} --out first --lr 0.02 --steps 2 {flags}"));
    let config = work.config("first");
    let settings = ["r", "lora_alpha", "lora_dropout"].map(|key| config[key].as_f64().unwrap());
    assert_eq!((settings, &config["use_dora"], &config["use_rslora"]), ([4.0, 6.0, 0.25], &json!(true), &json!(true)));

    work.succeeds(&format!("train --adapter first --data train.jsonl --out same --lr 0 --steps 1 {flags}"));
    assert_eq!(work.adapter("same"), work.adapter("first"));
    work.succeeds("train --adapter first --data train.jsonl --out second --lr 0.01 --steps 2");
    assert_eq!(work.config("second"), config);
    assert!(work.loss("--adapter second") < work.loss("--adapter first"));
}

#[test]
fn trains_on_a_quantised_or_half_precision_base() {
    let work = Workspace::new();
    let exact = work.loss("--model @llama");
    for (flags, tolerance) in [("--quantize q8_0", 0.03), ("--quantize q4_0", 0.3), ("--dtype bf16", 0.05)] {
        let before = work.loss(&format!("--model @llama {flags}"));
        assert!((1e-7..tolerance).contains(&(before - exact).abs()), "{flags}: {before} against {exact}");
        work.succeeds(&format!(
            "{TRAIN} --out out --overwrite --device cpu --lr 0.02 --batch-size 13 --steps 3 {flags}"
        ));
        // The adapter is an ordinary one: it also works on the exact base.
        assert!(work.loss("--adapter out") < exact - 0.5, "{flags}");
        let tensors = fs::read(work.path("out/adapter_model.safetensors")).unwrap();
        let tensors = safetensors::SafeTensors::deserialize(&tensors).unwrap();
        assert!(tensors.iter().all(|(_, tensor)| tensor.dtype() == safetensors::Dtype::F32));
    }
}

#[test]
fn holds_out_a_share_and_keeps_the_best() {
    let work = Workspace::new();
    let split = work.json(&format!("{TRAIN} --eval-split 0.3 --dry-run"));
    assert_eq!((&split["records"], &split["held_out"]), (&json!(9), &json!(4)));

    // Training teaches that 11 follows 10, so this gets worse.
    work.write_records("other.jsonl", [json!({ "input_ids": [10, 11, 200, 201, 202] })]);
    work.succeeds(&format!(
        "{TRAIN} --eval-data other.jsonl --eval-every 1 --keep-best --patience 2 --lr 0.02 --steps 40 --out out"
    ));
    let scores = metrics(&work.path("out"), "eval_loss");
    let best = scores.iter().copied().fold(f64::INFINITY, f64::min);
    assert!(scores.len() < 40 && scores[scores.len() - 3] == best, "{scores:?}");
    assert_eq!(work.json("eval --adapter out --data other.jsonl")["loss"], best);
}

#[test]
fn a_dry_run_shows_the_examples_and_writes_nothing() {
    let work = Workspace::new();
    fs::write(work.path("qa.csv"), "question,answer\nwhere,here\n").unwrap();
    let line =
        "train --model @llama --data qa.csv --prompt-field question --completion-field answer --out out --dry-run";
    assert_mentions(
        &work.succeeds(line).stdout,
        &["where<|im_end|>\n<|im_start|>assistant\n⟦here", "1 record", "Format: chat"],
    );
    assert!(!work.path("out").exists());
}

#[test]
fn generates_what_it_was_taught() {
    let work = Workspace::new();
    work.write_records("one.jsonl", [json!({ "prompt": "ping", "completion": " pong" })]);
    work.succeeds("train --model @llama --data one.jsonl --out out --lr 0.01 --steps 30");
    let line = "generate --adapter out --prompt ping --raw --temperature 0";
    assert_eq!(work.succeeds(line).stdout, " pong\n");
    let cut = work.json(&format!("{line} --max-tokens 2"));
    assert!(" pong".starts_with(cut["text"].as_str().unwrap()) && cut["seconds"].as_f64().unwrap() > 0.0);
    assert_eq!(cut["tokens"], 2);

    let sampled = |seed: u64| {
        let line = "generate --model @llama --prompt ping --temperature 1.5 --top-p 0.95 --max-tokens 8";
        work.json(&format!("{line} --seed {seed}"))["text"].take()
    };
    assert_eq!(sampled(1), sampled(1));
    assert_ne!(sampled(1), sampled(2));
}

#[test]
fn exports_the_model_or_the_adapter_alone() {
    let work = Workspace::new();
    work.succeeds(&format!("{TRAIN} --out out --steps 1 --rank 2 --lr 0.02"));
    let exported = |flags: &str, tensor: &str| {
        work.succeeds(&format!("export --adapter out --out file.gguf --overwrite {flags}"));
        let content =
            candle_core::quantized::gguf_file::Content::read(&mut fs::File::open(work.path("file.gguf")).unwrap());
        format!("{:?}", content.unwrap().tensor_infos[tensor].ggml_dtype)
    };
    assert_eq!(exported("", "blk.0.attn_q.weight"), "F16");
    assert_eq!(exported("--dtype q8_0", "blk.0.attn_q.weight"), "Q8_0");
    assert_eq!(exported("--adapter-only --dtype f32", "blk.0.attn_q.weight.lora_a"), "F32");
}

#[test]
fn the_demo_shows_an_answer_before_and_after() {
    let work = Workspace::new();
    let demo = work.json("demo --model @llama --steps 2 --out out");
    assert_eq!(metrics(&work.path("out"), "step"), [1., 2.]);
    let mut command = work.program(crate::command::LORA, "generate --adapter out --max-tokens 60 --json --prompt");
    let answer = crate::command::Outcome::of(command.arg(demo["prompt"].as_str().unwrap())).stdout;
    assert_eq!(serde_json::from_str::<serde_json::Value>(&answer).unwrap()["text"], demo["after"]);
    assert_ne!(demo["before"], demo["after"]);
}
