//! The reward model and the objectives that `examples/` declares, against what TRL gave in tests/python/trl_runs.py.

use std::fs;

use lora_tests::fixture;
use serde_json::{Value, json};

use crate::command::{Workspace, metrics};
use crate::toy::{assert_mentions, assert_near};

const STEPS: &str = "--lr 0.005 --schedule constant --weight-decay 0.01 --precision exact --steps 6 --no-shuffle";

#[test]
fn six_steps_follow_trl() {
    let work = Workspace::new();
    for line in fs::read_to_string(fixture("preferences/declared.jsonl")).unwrap().lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let [data, flags] = ["data", "flags"].map(|key| case[key].as_str().unwrap());
        let start = if flags.contains("reward") { "preferences/reward-start" } else { "peft/llama-start" };
        let job = format!("--model @llama --adapter %../{start} --data %../preferences/{data}.jsonl {flags}");
        let trained = work.succeeds(&format!("train {job} {STEPS} --batch-size 3 --out out --overwrite"));
        assert!(!trained.stderr.contains("warning"), "{}", trained.stderr);
        for key in ["loss", "grad_norm"] {
            let ours = Vec::from_iter(metrics(&work.path("out"), key).into_iter().map(|value| value as f32));
            assert_near(&ours, &serde_json::from_value::<Vec<f32>>(case[key].clone()).unwrap(), 1e-3);
        }
    }
}

#[test]
fn a_declared_setting_is_a_flag_a_key_and_a_part_of_the_resume_check() {
    let work = Workspace::new();
    let train = "train --model @llama --data %../preferences/dpo-texts.jsonl --steps 1 --out out";
    work.succeeds(&format!("{train} --objective simpo --simpo-gamma 0.25"));
    assert_mentions(&work.text("out/run.toml"), &["\nsimpo-gamma = 0.25\n", "\nbeta = 2\n"]);
    assert_mentions(&work.text("out/README.md"), &["| simpo-gamma | `0.25` |"]);
    assert_mentions(
        &work.run("train --resume --out out --simpo-gamma 1").stderr,
        &["simpo-gamma was 0.25 and is now 1"],
    );
    assert_mentions(
        &work.run("train --resume --out out --simpo-gamma -1").stderr,
        &["--simpo-gamma must be 0 or more"],
    );
    let other = work.succeeds("train --config out/run.toml --objective orpo --out other");
    assert_mentions(&other.stderr, &["orpo, --beta 0.1", "--simpo-gamma has no effect"]);
    assert_mentions(&work.succeeds("train --help").stdout, &["--simpo-gamma", "orpo", "--doc-stride"]);
}

#[test]
fn a_reward_model_is_scored_asked_merged_and_taken_by_grpo() {
    let work = Workspace::new();
    for (model, form) in [("llama", "chats"), ("llama", "texts"), ("bert", "texts")] {
        let data = format!("--data %../preferences/dpo-{form}.jsonl");
        work.succeeds(&format!(
            "train --model @{model} {data} --task reward --lr 0.01 --steps 30 --out judge --overwrite"
        ));
        let scores = work.json(&format!("eval --adapter judge {data}"));
        assert_eq!(scores["accuracy"], 1.0);
        let values = |asked: &str, answer: &str| {
            let all = work.json(&format!("predict {asked} {data} --pair-field {answer}"));
            Vec::from_iter(all.as_array().unwrap().iter().map(|one| one["value"].as_f64().unwrap() as f32))
        };
        let [chosen, rejected] = ["chosen", "rejected"].map(|answer| values("--adapter judge", answer));
        let margin = chosen.iter().zip(&rejected).map(|(chosen, rejected)| chosen - rejected).sum::<f32>() / 8.0;
        assert_near(&[margin], &[scores["margin"].as_f64().unwrap() as f32], 1e-4);
        assert_mentions(
            &work.run(&format!("predict --adapter judge {data}")).stderr,
            &["two answers", "--pair-field chosen"],
        );
        work.succeeds("merge --adapter judge --out merged --overwrite");
        assert_near(&values("--model merged", "chosen"), &chosen, 1e-3);

        // GRPO's rewards are what `predict` gives for the same answers.
        let prompt = if form == "chats" { json!([{"role": "user", "content": "Hi"}]) } else { json!("Hi") };
        work.write_records("prompts.jsonl", [json!({ "prompt": prompt })]);
        fs::write(work.path("keep.sh"), "tee answers.jsonl | sed 's/.*/0/'").unwrap();
        let sampling = "--model @llama --data prompts.jsonl --generations 3 --max-tokens 5 --reward model:judge";
        let mut grpo =
            work.program(crate::command::LORA, &format!("train {sampling} --steps 1 --out policy --overwrite"));
        assert!(grpo.args(["--reward", "program:sh keep.sh"]).output().unwrap().status.success());
        let answers = work.json("predict --adapter judge --data answers.jsonl --pair-field generated");
        let mean = answers.as_array().unwrap().iter().map(|one| one["value"].as_f64().unwrap()).sum::<f64>() / 3.0;
        assert_near(&[metrics(&work.path("policy"), "reward")[0] as f32], &[mean as f32], 1e-4);
        assert_mentions(
            &work.run(&format!("train {sampling} --out judge --overwrite")).stderr,
            &["the adapter's folder"],
        );
    }
    let refused = work.run("train --model @llama --data prompts.jsonl --reward model:policy --out never");
    assert_mentions(&refused.stderr, &["--reward", "--task reward"]);
}
