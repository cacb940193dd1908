//! `lora sweep`.

use std::fs;
use std::process::Stdio;

use lora_core::RunSpec;
use lora_tests::fixture;
use serde_json::{Value, json};

use crate::bad_input::fails;
use crate::command::{LORA, Workspace};
use crate::toy::assert_mentions;

const SWEEP: &str = "sweep --model @llama --data train.jsonl --eval-data copy.jsonl --allow-overlap --steps 10";

fn column(result: &Value, key: &str) -> Value {
    result["runs"].as_array().unwrap().iter().map(|run| run[key].clone()).collect()
}

#[test]
fn the_best_trial_is_left_as_the_run_that_its_settings_repeat() {
    let work = Workspace::new();
    let result = work.json(&format!("{SWEEP} --lr 1e-2,1e-5,1e-3 --rank 4,1 --out best"));
    assert_eq!(column(&result, "lr"), json!([1e-5, 1e-3, 1e-2, 1e-5, 1e-3, 1e-2]));
    assert_eq!(column(&result, "rank"), json!([1, 1, 1, 4, 4, 4]));
    let mut steps = Vec::from_iter(column(&result, "steps").as_array().unwrap().iter().map(|it| it.as_u64().unwrap()));
    steps.sort_unstable();
    assert_eq!((steps, &result["best"]["lr"]), (vec![2, 2, 2, 5, 5, 10], &json!(1e-2)));

    let again = work.json("train --config best/run.toml --out again");
    assert!(again["eval_loss"] == result["best"]["eval_loss"] && work.adapter("again") == work.adapter("best"));
    assert_eq!(work.text("again/run.toml").replace("again", "best"), work.text("best/run.toml"));
    assert_mentions(&work.text("best/sweep.csv"), &["lr,rank,steps,eval_loss,outcome\n0.00001,1,2,", ",best\n"]);
    assert_eq!(work.text("best/sweep.svg").matches("r=\"3.5\"").count(), 10 + 5);
    assert!(!work.path("best/.sweep/0").exists());

    assert_eq!(work.json("sweep --resume --out best"), result);
    assert_mentions(&work.succeeds("train --resume --out best").stderr, &["resuming after step 10"]);
    fails(&work, &format!("{SWEEP} --out best"), &["already holds a sweep"]);
    fails(&work, "sweep --resume --out best --batch-size 3", &["batch-size was 8 and is now 3"]);
    fails(&work, &format!("{SWEEP} --resume --out again"), &["already holds a run"]);
    fails(&work, "sweep --model @llama --data train.jsonl --out new", &["--eval-split"]);
    fails(&work, &format!("{SWEEP} --lr 0.1,-1 --out new"), &["above 0"]);
    fails(&work, &format!("{SWEEP} --rank 2,0 --out new"), &["rank 0"]);
}

#[test]
fn it_searches_around_the_default_and_outlives_a_trial_that_diverges() -> lora_core::Result<()> {
    let work = Workspace::new();
    let around = work.json(&format!("{SWEEP} --target v_proj --out around"));
    assert_eq!(column(&around, "lr"), json!([2.5e-4, 5e-4, 1e-3, 2e-3, 4e-3]));

    // Each trial starts from the loaded adapter, and measures preferences against it.
    let spec =
        RunSpec::new().set("adapter", work.path("around"))?.set("data", fixture("preferences/dpo-chats.jsonl"))?;
    let spec = spec.set("eval-split", 0.3)?.set("steps", 4)?.set("format", "chat")?;
    let swept = spec.clone().set("out", work.path("best"))?.sweep(&[1e-4, 1e-3, 1e38], &[], |_| ())?;
    let best = &swept.trials[swept.best.unwrap()];
    assert!(swept.trials[2].has_diverged && swept.trials[2].eval_loss().is_none());
    assert_eq!(spec.set("lr", best.lr)?.run(|_| ())?.report.eval_loss(), best.eval_loss());
    assert!(work.path("best/reference.safetensors").exists());
    Ok(())
}

#[test]
fn a_killed_sweep_ends_as_an_unbroken_one() {
    let work = Workspace::new();
    let line = |out| format!("{SWEEP} --lr 1e-3,3e-3,1e-2 --rank 2 --resume --out {out}");
    let whole = work.json(&line("whole"));
    for scores in [1, 3, 5] {
        let mut child =
            work.program(LORA, &line("broken")).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let logged = || {
            let log: Value = serde_json::from_slice(&fs::read(work.path("broken/.sweep/trials.json")).ok()?).ok()?;
            log["trials"].as_array()?.iter().map(|trial| Some(trial["scores"].as_array()?.len())).sum::<Option<usize>>()
        };
        while logged() < Some(scores) && child.try_wait().unwrap().is_none() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    assert_eq!(work.json("sweep --resume --out broken")["runs"], whole["runs"]);
    assert_eq!(work.adapter("broken"), work.adapter("whole"));
}
