//! A run that replaces another, or that is saved among its own data.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use lora_tests::fixture;
use serde_json::json;

use crate::bad_input::fails;
use crate::command::{LORA, TRAIN, Workspace, files, metrics};
use crate::killed::send;
use crate::toy::assert_mentions;

/// Sends `signal` to a run once it has taken a step, and gives its exit status.
fn signalled(work: &Workspace, line: &str, signal: &str) -> Option<i32> {
    let mut child = work.program(LORA, line).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.starts_with("Step")), "{line}");
    send(signal, &child);
    child.wait().unwrap().code()
}

#[test]
fn an_earlier_run_stays_whole_until_the_first_save() {
    let work = Workspace::new();
    work.succeeds(&format!("{TRAIN} --rank 2 --steps 2 --out out"));
    let (before, line) = (files(&work.path("")), format!("{TRAIN} --rank 4 --schedule constant --out out --overwrite"));
    for flags in ["", "--save-every 900000"] {
        assert_eq!(signalled(&work, &format!("{line} --steps 1000000 {flags}"), "KILL"), None);
        assert!(files(&work.path("")) == before, "{flags}");
    }
    fails(&work, &format!("{line} --lr 1e30"), &["not finite", "keeps the earlier run"]);

    work.succeeds(&format!("{line} --steps 3 --save-every 2"));
    work.succeeds(&format!("{TRAIN} --rank 4 --schedule constant --steps 3 --out fresh"));
    assert_eq!(work.adapter("out"), work.adapter("fresh"));
    assert_eq!(metrics(&work.path("out"), "loss"), metrics(&work.path("fresh"), "loss"));
    let names = |out| Vec::from_iter(files(&work.path(out)).into_keys().map(|it| it.file_name().unwrap().to_owned()));
    assert_eq!(names("out"), names("fresh"));
}

#[test]
fn a_run_that_replaces_its_starting_adapter_resumes() {
    let work = Workspace::new();
    for name in ["dpo", "kto"] {
        work.copy(fixture("preferences").join(format!("{name}-texts.jsonl")), &format!("{name}.jsonl"));
    }
    work.write_records("grpo.jsonl", [json!({"prompt": "a"}), json!({"prompt": "the"})]);
    work.succeeds(&format!("{TRAIN} --rank 2 --lr 0.02 --steps 2 --out start"));
    for (name, flags) in [("dpo", ""), ("kto", ""), ("grpo", "--reward regex:e --beta 0.1 --max-tokens 4")] {
        work.copy(work.path("start"), name);
        let line = format!("train --data {name}.jsonl {flags} --schedule constant --lr 0.01");
        let in_place = format!("{line} --adapter {name} --out {name}");
        assert_eq!(signalled(&work, &format!("{in_place} --overwrite --steps 1000000"), "INT"), Some(130));
        let steps = metrics(&work.path(name), "step").len() + 2;
        work.succeeds(&format!("{in_place} --resume --steps {}", steps - 1));
        work.succeeds(&format!("train --resume --out {name} --steps {steps}"));

        work.succeeds(&format!("{line} --adapter start --out whole --overwrite --steps {steps}"));
        assert_eq!(work.adapter(name), work.adapter("whole"), "{name}");
        assert_eq!(work.adapter(&format!("{name}/resume.start")), work.adapter("start"));
        assert_ne!(work.adapter(name), work.adapter("start"));
    }
}

#[test]
fn a_run_inside_its_folder_of_data_is_not_read_as_data() {
    let work = Workspace::new();
    work.copy(work.path("train.jsonl"), "records/a.jsonl");
    work.copy(fixture("tasks/images"), "images");
    for (model, data) in [("@llama", "records"), ("@vit", "images")] {
        let line = format!("train --model {model} --data {data} --rank 2 --schedule constant");
        work.succeeds(&format!("{line} --steps 3 --out whole --overwrite"));
        work.succeeds(&format!("{line} --steps 1 --out {data}/run"));
        let resumed = work.succeeds(&format!("{line} --steps 3 --out {data}/run --resume")).stderr;
        assert!(resumed.contains("resuming after step 1") && !resumed.contains("warning"), "{resumed}");
        assert_eq!(work.adapter(&format!("{data}/run")), work.adapter("whole"));
    }
    let line = "train --model @llama --data records/*.jsonl --rank 2 --schedule constant --out records --resume";
    work.succeeds(&format!("{line} --steps 1"));
    assert_mentions(&work.succeeds(&format!("{line} --steps 2")).stderr, &["resuming after step 1"]);
}

#[test]
fn the_start_is_kept_if_every_step_is_worse_also_after_a_resume() {
    let work = Workspace::new();
    let greedy = work.json("generate --model @llama --raw --prompt the --max-tokens 8")["text"].clone();
    work.write_records("other.jsonl", [json!({ "prompt": "the", "completion": greedy })]);
    let line = format!("{TRAIN} --rank 2 --lr 5 --schedule constant --eval-data other.jsonl --eval-every 1 --out out");
    let of_base = work.json("eval --model @llama --data other.jsonl")["loss"].clone();
    for steps in [1, 3] {
        let report = work.json(&format!("{line} --keep-best --resume --steps {steps}"));
        assert_eq!((&report["best_step"], &report["steps"]), (&json!(0), &json!(steps)));
        assert!(report["eval_loss"].as_f64() > of_base.as_f64());
        assert_eq!(work.json("eval --adapter out --data other.jsonl")["loss"], of_base);
    }
    assert_mentions(&work.succeeds("train --resume --out out").stderr, &["step 0", "no step scored better"]);
}

#[test]
fn what_is_trained_on_is_not_held_out() {
    let work = Workspace::new();
    fs::hard_link(work.path("train.jsonl"), work.path("alias.jsonl")).unwrap();
    work.copy(work.path("train.jsonl"), "set/data/train-00000-of-00001.jsonl");
    let repository = "hub/datasets--tiny--set";
    work.copy(work.path("train.jsonl"), &format!("{repository}/snapshots/abc123/train.jsonl"));
    for (name, text) in [
        ("refs/main", "abc123"),
        (".listings/abc123", r#"{"sha": "abc123", "siblings": [{"rfilename": "train.jsonl"}]}"#),
    ] {
        fs::create_dir_all(work.path(repository).join(name).parent().unwrap()).unwrap();
        fs::write(work.path(repository).join(name), text).unwrap();
    }
    for (data, why) in [
        ("train.jsonl --eval-data ./train.jsonl", "is trained on"),
        ("copy.jsonl train.jsonl --eval-data alias.jsonl", "is trained on"),
        ("set --eval-data set:train", "is trained on"),
        ("set --eval-data set", "only the split \"train\""),
        ("train.jsonl --eval-data set", "set:train"),
        ("tiny/set --eval-data tiny/set", "only the split \"train\""),
    ] {
        fails(&work, &format!("train --model @llama --out out --data {data}"), &[why, "--eval-split"]);
    }
    fails(&work, "train --model @vit --data %images --eval-data %images --out out", &["is trained on"]);
    assert_eq!(work.json(&format!("{TRAIN} --eval-data set:train --dry-run"))["held_out"], 13);
    assert_eq!(work.json("eval --model @llama --data tiny/set")["tokens"], 39);
}

#[test]
fn settings_that_cannot_learn_are_refused() {
    let work = Workspace::new();
    fails(&work, &format!("{TRAIN} --alpha 0 --out out"), &["alpha is 0", "--alpha"]);
    work.write_records("pairs.jsonl", [("a", "b"), ("c", "d")].map(|(a, b)| json!({"anchor": a, "positive": b})));
    fails(&work, "train --model @bert --data pairs.jsonl --batch-size 1 --out out", &["must be at least 2"]);
}
