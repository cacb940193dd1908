//! Runs the command in a folder of its own.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use lora_tests::{fixture, values};
use serde_json::{Value, json};

pub(crate) const LORA: &str = env!("CARGO_BIN_EXE_lora-under-test");

/// Trains the tiny Llama on the workspace's data.
pub(crate) const TRAIN: &str = "train --model @llama --data train.jsonl";

pub(crate) struct Workspace(tempfile::TempDir);

#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Outcome {
    pub(crate) fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code(), stdout, stderr }
    }
}

impl Workspace {
    /// A folder with `train.jsonl`: 13 token records of unequal length, with 39 supervised tokens of 65.
    /// `copy.jsonl` has the same, to be held out.
    pub(crate) fn new() -> Self {
        let work = Self(tempfile::tempdir().unwrap());
        work.write_records(
            "train.jsonl",
            (0..13).map(|record| {
                let ids: Vec<i64> =
                    (0..if record < 12 { 4 + record % 3 } else { 5 }).map(|at| 10 + 3 * record + at).collect();
                json!({ "input_ids": ids, "labels": ([&[-100, -100], &ids[2..]].concat()) })
            }),
        );
        work.copy(work.path("train.jsonl"), "copy.jsonl");
        work
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write_records(&self, name: &str, records: impl IntoIterator<Item = Value>) {
        fs::write(self.path(name), records.into_iter().map(|record| format!("{record}\n")).collect::<String>())
            .unwrap();
    }

    pub(crate) fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Copies a file, or all that is below a folder.
    pub(crate) fn copy(&self, from: PathBuf, to: &str) {
        if from.is_dir() {
            let names = fs::read_dir(&from).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
            return names.for_each(|name| self.copy(from.join(&name), &format!("{to}/{name}")));
        }
        fs::create_dir_all(self.path(to).parent().unwrap()).unwrap();
        fs::copy(from, self.path(to)).unwrap();
    }

    pub(crate) fn copy_model(&self, model: &str, to: &str) {
        fs::create_dir_all(self.path(to)).unwrap();
        for (path, bytes) in files(&fixture("models").join(model)) {
            fs::write(self.path(to).join(path.file_name().unwrap()), bytes).unwrap();
        }
    }

    /// `program` with the words of `line`, where `@name` is the fixture of that model and `%name` a task's.
    pub(crate) fn program(&self, program: &str, line: &str) -> Command {
        let argument = |word: &str| match word.strip_prefix('@') {
            Some(model) => fixture("models").join(model).into_os_string(),
            None if word.starts_with('%') => fixture("tasks").join(&word[1..]).into_os_string(),
            None if word == "LORA" => LORA.into(),
            None => OsString::from(word),
        };
        let mut command = Command::new(program);
        command.args(line.split_whitespace().map(argument)).current_dir(&self.0);
        command.env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", self.path("hub")).env("RAYON_NUM_THREADS", "1");
        command
    }

    pub(crate) fn run(&self, line: &str) -> Outcome {
        Outcome::of(&mut self.program(LORA, line))
    }

    #[track_caller]
    pub(crate) fn succeeds(&self, line: &str) -> Outcome {
        let outcome = self.run(line);
        assert_eq!(outcome.status, Some(0), "{line}\n{}", outcome.stderr);
        outcome
    }

    /// The one JSON value that is all of standard output.
    #[track_caller]
    pub(crate) fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.succeeds(&format!("{line} --json")).stdout).unwrap()
    }

    #[track_caller]
    pub(crate) fn loss(&self, flags: &str) -> f64 {
        self.json(&format!("eval --data train.jsonl {flags}"))["loss"].as_f64().unwrap()
    }

    /// Every value of the adapter in `folder`.
    pub(crate) fn adapter(&self, folder: &str) -> Vec<f32> {
        let path = self.path(folder).join("adapter_model.safetensors");
        let tensors = BTreeMap::from_iter(candle_core::safetensors::load(path, &candle_core::Device::Cpu).unwrap());
        tensors.values().flat_map(values).collect()
    }

    pub(crate) fn has_hidden_leftovers(&self) -> bool {
        let is_leftover = |name: &[u8]| name.starts_with(b".") && name != b".gitignore";
        files(self.0.path()).keys().any(|path| is_leftover(path.file_name().unwrap().as_encoded_bytes()))
    }

    pub(crate) fn config(&self, folder: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(folder).join("adapter_config.json")).unwrap()).unwrap()
    }
}

/// The values under `key` in a run's `metrics.jsonl`.
pub(crate) fn metrics(folder: &Path, key: &str) -> Vec<f64> {
    let text = fs::read_to_string(folder.join("metrics.jsonl")).unwrap();
    text.lines().filter_map(|line| serde_json::from_str::<Value>(line).unwrap()[key].as_f64()).collect()
}

/// All that is below `folder`, with each file's bytes.
pub(crate) fn files(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut found = BTreeMap::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(files(&path));
        }
        found.insert(path.clone(), fs::read(path).unwrap_or_default());
    }
    found
}
