//! Data-parallel runs under a real `mpirun`, on this machine.

use std::fs;

use crate::command::{Outcome, TRAIN, Workspace, metrics};
use crate::toy::{assert_mentions, assert_near};

/// A job that hangs is ended after two minutes, with status 124.
fn mpirun(work: &Workspace, line: &str) -> Outcome {
    Outcome::of(&mut work.program("timeout", &format!("120 mpirun {line}")))
}

#[track_caller]
fn two_ranks(work: &Workspace, flags: &str) -> Outcome {
    let outcome = mpirun(work, &format!("-n 2 LORA {TRAIN} {flags}"));
    assert_eq!(outcome.status, Some(0), "{}", outcome.stderr);
    outcome
}

#[test]
fn ranks_accumulation_and_one_large_batch_give_the_same_adapter() {
    // Of 13 records, each epoch's third step has one, so the second rank then has none.
    let (work, flags) = (Workspace::new(), "--rank 2 --alpha 4 --lr 0.002 --epochs 2 --eval-data copy.jsonl");
    let outcome = two_ranks(&work, &format!("{flags} --batch-size 3 --out ranks --json"));
    work.succeeds(&format!("{TRAIN} {flags} --batch-size 2 --grad-accum 3 --out accumulated"));
    work.succeeds(&format!("{TRAIN} {flags} --batch-size 6 --out large"));

    for out in ["ranks", "accumulated"] {
        assert_near(&work.adapter(out), &work.adapter("large"), 2e-5);
        for key in ["step", "loss", "grad_norm", "tokens", "eval_loss"] {
            let [ours, large] =
                [out, "large"].map(|out| Vec::from_iter(metrics(&work.path(out), key).iter().map(|&it| it as f32)));
            assert_near(&ours, &large, 1e-4);
        }
    }
    assert_eq!(serde_json::from_str::<serde_json::Value>(&outcome.stdout).unwrap()["steps"], 6);
    assert_eq!(outcome.stderr.matches("Saved").count(), 1);
}

#[test]
fn ranks_resume_to_the_same_bytes_from_a_state_that_only_the_first_has() {
    let (work, flags) = (Workspace::new(), "--rank 2 --dropout 0.2 --schedule constant --batch-size 2 --resume");
    two_ranks(&work, &format!("{flags} --steps 5 --out whole"));
    two_ranks(&work, &format!("{flags} --steps 2 --out broken"));
    let rank = |out| format!("-n 1 LORA {TRAIN} {flags} --steps 5 --out {out}");
    assert_eq!(mpirun(&work, &format!("{} : {}", rank("broken"), rank("elsewhere"))).status, Some(0));
    let [broken, whole] = ["broken", "whole"].map(|out| fs::read(work.path(out).join("resume.state")).unwrap());
    assert!(broken == whole && !work.path("elsewhere").exists());
}

#[test]
fn a_failing_rank_ends_the_job_with_its_message() {
    let work = Workspace::new();
    let sound = format!("-n 1 LORA {TRAIN} --out out");
    for (second, expected) in [
        ("--data absent.jsonl", "rank 1: absent.jsonl"),
        ("--data train.jsonl --lr 0.5", "rank 1: compared with rank 0, lr was"),
        ("--data train.jsonl --dry-run", "rank 1 left"),
    ] {
        let outcome = mpirun(&work, &format!("{sound} : -n 1 LORA train --model @llama --out out {second}"));
        assert_eq!(outcome.status, Some(1), "{}", outcome.stderr);
        assert_eq!(outcome.stderr.matches("error:").count(), 1);
        assert_mentions(&outcome.stderr, &[expected]);
        assert!(!work.path("out").exists());
    }
}

#[test]
fn a_failure_in_mid_run_ends_the_job() {
    let work = Workspace::new();
    // Only the rank that writes meets this, at its first save.
    fs::create_dir_all(work.path("out/loss.svg/in-the-way")).unwrap();
    let outcome = mpirun(&work, &format!("-n 2 LORA {TRAIN} --out out --resume --save-every 1"));
    assert_eq!(outcome.status, Some(1));
    assert_mentions(&outcome.stderr, &["loss.svg"]);

    let outcome = mpirun(&work, &format!("-n 2 LORA {TRAIN} --out wild --lr 1e30"));
    assert_eq!(outcome.status, Some(1));
    assert_mentions(&outcome.stderr, &["not finite"]);
}

#[cfg(unix)]
#[test]
fn ctrl_c_saves_the_job() {
    let (work, flags) = (Workspace::new(), "--rank 2 --schedule constant --batch-size 1 --out broken --resume");
    let mut command = work.program("mpirun", &format!("-n 2 LORA {TRAIN} {flags} --steps 1000000"));
    let mut child = crate::killed::start_until(&work, &mut command, 2);
    crate::killed::send("INT", &child);
    child.wait().unwrap();
    let done = metrics(&work.path("broken"), "step").len();
    let resumed = two_ranks(&work, &format!("{flags} --steps {}", done + 1));
    assert_mentions(&resumed.stderr, &[&format!("resuming after step {done}\n")]);
}

#[test]
fn ranks_give_what_accumulation_gives_for_preferences_and_rewards() {
    let work = Workspace::new();
    for (data, flags, metric) in
        [("dpo", "", "margin"), ("kto", "", "kl"), ("dpo", "--reward regex:e --max-tokens 4", "reward")]
    {
        let job = format!(
            "train --model @llama --data %../preferences/{data}-chats.jsonl {flags} --lr 0.002 --steps 3 --batch-size 2 --overwrite"
        );
        let outcome = mpirun(&work, &format!("-n 2 LORA {job} --out ranks"));
        assert_eq!(outcome.status, Some(0), "{}", outcome.stderr);
        work.succeeds(&format!("{job} --grad-accum 2 --out accumulated"));
        assert_eq!(work.adapter("ranks"), work.adapter("accumulated"));
        assert_eq!(metrics(&work.path("ranks"), metric), metrics(&work.path("accumulated"), metric));
    }
}
