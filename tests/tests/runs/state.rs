//! The file that a run resumes from.

use std::fs;
use std::path::Path;

use lora_core::train::Trainer;
use lora_tests::fixture;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};

use crate::command::{LORA, Outcome, Workspace, metrics};
use crate::toy::*;

/// The flags of tests/fixtures/formats/resume-v1/make.sh.
const FLAGS: &str = "--rank 2 --target q_proj,v_proj --dropout 0.1 --lr 0.01 --schedule constant --batch-size 2";

#[test]
fn a_state_of_version_one_still_resumes() {
    let work = Workspace::new();
    fs::create_dir(work.path("old")).unwrap();
    for (name, to) in [("resume.state", "old/resume.state"), ("data.jsonl", "data.jsonl")] {
        fs::copy(fixture("formats/resume-v1").join(name), work.path(to)).unwrap();
    }
    let train = format!("train --model @llama --data data.jsonl {FLAGS} --steps 7");
    assert_mentions(&work.succeeds(&format!("{train} --out old --resume")).stderr, &["resuming after step 4"]);
    work.succeeds(&format!("{train} --out new --alpha 4 --precision exact"));
    assert_mentions(&work.text("old/run.toml"), &["precision = \"exact\""]);
    assert_near(&work.adapter("old"), &work.adapter("new"), 1e-5);
    assert_eq!(metrics(&work.path("old"), "step"), [5., 6., 7.]);
}

#[test]
fn a_run_of_each_task_and_objective_that_a_release_stopped_ends_as_it_did_then() {
    ["formats/runs-e1165f4", "formats/runs-a509694"].map(fixture).iter().for_each(|it| resume_each_run_in(it));
}

#[test]
fn a_stored_sweep_ends_as_it_did_then_and_stored_hashes_still_name_their_records() {
    let (work, stored) = (Workspace::new(), fixture("formats/runs-a509694"));
    work.copy(stored.join("sweep"), "sweep");
    let in_fixtures = |line: &str, folder: &str| {
        let outcome = Outcome::of(work.program(LORA, line).arg(work.path(folder)).current_dir(fixture("")));
        assert_eq!(outcome.status, Some(0), "{}", outcome.stderr);
        outcome
    };
    let now: Value = serde_json::from_str(&in_fixtures("sweep --resume --json --out", "sweep").stdout).unwrap();
    let then: Value = serde_json::from_str(&work.text("sweep/ended.json")).unwrap();
    for trial in 0..2 {
        let (now, then) = (&now["runs"][trial], &then["runs"][trial]);
        assert_eq!((&now["steps"], &now["outcome"]), (&then["steps"], &then["outcome"]));
        assert!((now["eval_loss"].as_f64().unwrap() - then["eval_loss"].as_f64().unwrap()).abs() < 1e-4);
    }
    work.copy(stored.join("sweep/.sweep/0/trained.hashes"), "sweep/trained.hashes");
    let scored = in_fixtures("eval --data peft/train.jsonl --adapter", "sweep");
    assert_mentions(&scored.stderr, &["also has 8 of the 12 held-out records"]);
}

fn resume_each_run_in(stored: &Path) {
    let work = Workspace::new();
    for case in fs::read_to_string(stored.join("cases.txt")).unwrap().lines() {
        let name = case.split(' ').next().unwrap();
        work.copy(stored.join(name), name);
        work.copy(stored.join(name).join("ended.safetensors"), &format!("{name}-then/adapter_model.safetensors"));
        let mut resume = work.program(LORA, "train --resume --steps 4 --out");
        let outcome = Outcome::of(resume.arg(work.path(name)).current_dir(fixture("")));
        assert_mentions(&outcome.stderr, &["resuming after step 2", "Trained"]);
        assert!(!outcome.stderr.contains("does not give"), "{name}: {}", outcome.stderr);
        assert_near(&work.adapter(name), &work.adapter(&format!("{name}-then")), 1e-4);
    }
}

/// A stopped run, and a way to resume it from other bytes.
struct Stopped {
    out: tempfile::TempDir,
    bytes: Vec<u8>,
}

impl Stopped {
    fn new() -> Self {
        let out = tempfile::tempdir().unwrap();
        train_until(2, &Trainer::new().steps(3).out(&out), &mut toy(None));
        Self { bytes: fs::read(out.path().join("resume.state")).unwrap(), out }
    }

    /// A refusal must name the file, and leave it and the model alone.
    fn resume(&self, bytes: &[u8]) -> Result<usize, String> {
        let (path, mut model) = (self.out.path().join("resume.state"), toy(None));
        fs::write(&path, bytes).unwrap();
        let outcome = Trainer::new().steps(3).out(&self.out).resume(true).train(&mut model, &examples(), |_| ());
        outcome.map(|report| report.steps()).map_err(|error| {
            assert_mentions(&error.to_string(), &["resume.state"]);
            assert!(fs::read(&path).unwrap() == bytes && weights(&model) == weights(&toy(None)));
            error.to_string()
        })
    }

    /// The state with an edited header and a checksum to match.
    fn with_header(&self, edit: impl FnOnce(&mut Value)) -> Vec<u8> {
        let end = 24 + u64::from_le_bytes(self.bytes[16..24].try_into().unwrap()) as usize;
        let mut header: Value = serde_json::from_slice(&self.bytes[24..end]).unwrap();
        edit(&mut header);
        let (header, tensors) = (header.to_string(), &self.bytes[end..self.bytes.len() - 8]);
        let body = [&self.bytes[..16], &(header.len() as u64).to_le_bytes(), header.as_bytes(), tensors].concat();
        let fnv = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
        [&body[..], &body.iter().fold(0xcbf2_9ce4_8422_2325, fnv).to_le_bytes()].concat()
    }
}

fn runner() -> TestRunner {
    TestRunner::new(Config { cases: 200, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::default() })
}

#[test]
fn a_later_version_is_refused_as_such() {
    let stopped = Stopped::new();
    let mut bytes = stopped.bytes.clone();
    bytes[8] = 2;
    assert_mentions(&stopped.resume(&bytes).unwrap_err(), &["format version 2", "newer release"]);
    assert_eq!(stopped.resume(&stopped.with_header(|_| ())), Ok(3));
}

#[test]
fn any_damage_is_refused() {
    let stopped = Stopped::new();
    let check = |(place, change, kind): (Index, u8, u8)| {
        let mut bytes = stopped.bytes.clone();
        let place = place.index(bytes.len());
        match kind {
            0 => bytes[place] ^= change,
            1 => bytes[place % 24] ^= change,
            2 => bytes.truncate(place),
            3 => bytes.insert(place, change),
            _ => drop(bytes.remove(place)),
        }
        prop_assert!(stopped.resume(&bytes).is_err());
        Ok(())
    };
    runner().run(&(any::<Index>(), 1..=255u8, 0..5u8), check).unwrap();
}

#[test]
fn a_wrong_header_under_a_right_checksum_is_refused_or_harmless() {
    let stopped = Stopped::new();
    let places = ["/settings", "/settings/lr", "/tensors", "/tensors/0", "/tensors/1/shape", "/tensors/1/shape/0"];
    let more = ["/tensors/2/updates", "/tensors/3/has_best", "/tensors/0/name", "/progress/step", "/progress/best"];
    let places = [&places[..], &more, &["/progress", "/progress/loss", "/progress/evals_since_best"]].concat();
    let values = vec![json!(null), json!(0), json!(-1), json!(u64::MAX), json!(1e308), json!(true), json!("x")];
    let values = [values, vec![json!([]), json!([u64::MAX, u64::MAX]), json!({})]].concat();
    let check = |(place, value): (&str, Value)| {
        let outcome = stopped.resume(&stopped.with_header(|header| *header.pointer_mut(place).unwrap() = value));
        prop_assert!(matches!(outcome, Ok(3) | Err(_)));
        Ok(())
    };
    runner().run(&(prop::sample::select(places), prop::sample::select(values)), check).unwrap();
}
