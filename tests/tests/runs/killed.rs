//! Real signals, sent to the command.

use std::fs;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::command::{LORA, TRAIN, Workspace, metrics};

const STEPS: usize = 40;

fn line(out: &str) -> String {
    let flags = "--rank 2 --dropout 0.2 --lr 0.01 --schedule cosine --warmup 3 --batch-size 1 --grad-accum 2";
    format!("{TRAIN} {flags} --steps {STEPS} --eval-split 0.2 --eval-every 7 --keep-best --resume --out {out}")
}

/// Starts `command`, and returns once `broken` has logged `steps` steps or the run has ended.
pub(crate) fn start_until(work: &Workspace, command: &mut Command, steps: usize) -> Child {
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let logged = || fs::read_to_string(work.path("broken/metrics.jsonl")).unwrap_or_default().lines().count();
    let start = Instant::now();
    while logged() < steps && child.try_wait().unwrap().is_none() && start.elapsed() < Duration::from_secs(120) {
        sleep(Duration::from_millis(1));
    }
    child
}

pub(crate) fn send(signal: &str, child: &Child) {
    assert!(Command::new("sh").args(["-c", &format!("kill -{signal} {}", child.id())]).status().unwrap().success());
}

fn assert_ends_like_an_unbroken_run(work: &Workspace) {
    work.succeeds(&line("broken"));
    work.succeeds(&line("whole"));
    for name in ["adapter_model.safetensors", "adapter_config.json", "resume.state", "loss.svg"] {
        let [broken, whole] = ["broken", "whole"].map(|out| fs::read(work.path(out).join(name)).unwrap());
        assert!(broken == whole, "{name} differs");
    }
    assert_eq!(metrics(&work.path("broken"), "step"), Vec::from_iter((1..=STEPS).map(|step| step as f64)));
    for key in ["loss", "lr", "grad_norm", "eval_loss"] {
        assert_eq!(metrics(&work.path("broken"), key), metrics(&work.path("whole"), key));
    }
    let names = |out| fs::read_dir(work.path(out)).unwrap().count();
    assert_eq!(names("broken"), names("whole"), "a partial file is left");
}

#[test]
fn a_run_killed_at_random_moments_ends_with_the_same_bytes() {
    let (work, mut rng, mut kills) = (Workspace::new(), ChaCha8Rng::seed_from_u64(6), 0);
    for round in 0..7 {
        let mut command = work.program(LORA, &format!("{} --save-every {}", line("broken"), 1 + round % 3));
        let mut child = start_until(&work, &mut command, 4 * round);
        sleep(Duration::from_micros(rng.random_range(0..30_000)));
        child.kill().unwrap();
        kills += usize::from(child.wait().unwrap().code().is_none());
        if work.path("broken/resume.state").exists() {
            assert!(work.adapter("broken").iter().all(|value| value.is_finite()));
        }
    }
    assert!(kills >= 3, "only {kills} runs were still going");
    assert_ends_like_an_unbroken_run(&work);
}

#[test]
fn ctrl_c_and_a_polite_kill_save_every_finished_step() {
    let work = Workspace::new();
    let mut done = 0;
    for signal in ["INT", "TERM"] {
        let mut child = start_until(&work, &mut work.program(LORA, &line("broken")), done + 1);
        send(signal, &child);
        assert_eq!(child.wait().unwrap().code(), Some(130));
        done = metrics(&work.path("broken"), "step").len();
    }
    let stderr = work.succeeds(&line("broken")).stderr;
    assert!(done < STEPS && stderr.contains(&format!("resuming after step {done}\n")), "{stderr}");
    assert_ends_like_an_unbroken_run(&work);
}
