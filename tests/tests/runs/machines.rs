//! The path of other devices, `lora doctor`, and other launchers than `mpirun`.

use serde_json::Value;

use crate::command::{LORA, Outcome, TRAIN, Workspace, metrics};
use crate::toy::{assert_mentions, assert_near};

#[track_caller]
fn with_kernels(work: &Workspace, kernels: &str, line: &str) -> Value {
    let outcome = Outcome::of(work.program(LORA, &format!("{line} --json")).env("LORA_KERNELS", kernels));
    assert_eq!(outcome.status, Some(0), "{line}\n{}{}", outcome.stdout, outcome.stderr);
    serde_json::from_str(&outcome.stdout).unwrap()
}

#[test]
fn without_kernels_a_run_has_the_same_numbers_resumes_to_its_bytes_and_generates() {
    let work = Workspace::new();
    let losses = |out| Vec::from_iter(metrics(&work.path(out), "loss").into_iter().map(|loss| loss as f32));
    for flags in ["--dropout 0.2 --grad-accum 2", "--quantize q4_0 --dora --checkpointing"] {
        let job = format!("{TRAIN} {flags} --rank 2 --lr 0.01 --schedule constant --batch-size 3 --precision exact");
        work.succeeds(&format!("{job} --steps 5 --out fused --overwrite"));
        with_kernels(&work, "plain", &format!("{job} --steps 5 --out whole --overwrite"));
        with_kernels(&work, "plain", &format!("{job} --steps 2 --out parts --overwrite"));
        with_kernels(&work, "plain", "train --resume --out parts --steps 5");
        assert_eq!(work.adapter("parts"), work.adapter("whole"));
        assert_near(&losses("whole"), &losses("fused"), 1e-4);
        let ask = "generate --adapter whole --prompt hello --max-tokens 12";
        assert_eq!(with_kernels(&work, "plain", ask)["text"], work.json(ask)["text"]);
    }
}

#[test]
fn the_doctor_names_the_kernels_and_finds_them_sound() {
    let work = Workspace::new();
    for kernels in ["avx2", "portable", "plain"] {
        let report = with_kernels(&work, kernels, "doctor");
        let checks = report["checks"].as_array().unwrap();
        assert!(report["ok"] == true && checks.len() > 70, "{report}");
        let is_rounded = |check: &Value| check["op"].as_str().unwrap().ends_with("in integers");
        let exact = checks.iter().filter(|check| check["dtype"] == "f32" && !is_rounded(check));
        assert!(exact.map(|check| check["gradient_error"].as_f64().unwrap()).fold(0.0, f64::max) < 1e-5);
        let named = report["instructions"].as_str().unwrap().to_lowercase();
        assert!(named == kernels || (kernels == "avx2" && named != "avx-512"), "{named}");
    }
}

#[test]
fn one_of_several_processes_never_trains_alone() {
    let work = Workspace::new();
    let started = |variables: &str| {
        let variables = variables.split(' ').filter_map(|it| it.split_once('='));
        Outcome::of(work.program(LORA, &format!("{TRAIN} --steps 1 --out out")).envs(variables))
    };
    for variables in ["SLURM_JOB_ID=7 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0", "SLURM_NTASKS=2 SLURM_PROCID=1"] {
        assert_mentions(&started(variables).stderr, &["one of 2", "SLURM_"]);
    }
    assert_ne!(started("PMIX_RANK=0").status, Some(0));
    assert!(!work.path("out").exists());
    assert_eq!(started("SLURM_JOB_ID=7 SLURM_NTASKS=2 SLURM_PROCID=0").status, Some(0));
}
