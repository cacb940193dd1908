//! What reaches standard output and standard error.

use serde_json::json;

use crate::command::{LORA, Outcome, TRAIN, Workspace, metrics};
use crate::toy::assert_mentions;

#[test]
fn progress_is_plain_lines_on_standard_error() {
    let outcome = Workspace::new().succeeds(&format!("{TRAIN} --out out --steps 2"));
    assert_eq!(outcome.stdout, "");
    let facts = ["13 records, 65 tokens, 39 supervised", "at the peak", "2/2  loss ", "tokens/s", "left"];
    assert_mentions(&outcome.stderr, &facts);
    assert!(!outcome.stderr.contains(['\x1b', '\r']), "{:?}", outcome.stderr);
}

#[test]
fn closed_pipes_cause_no_panic_and_stop_no_run() {
    let work = Workspace::new();
    let train = format!("{TRAIN} --out out --steps 2 --json");
    let generate = "generate --model @llama --prompt hi";
    for line in [&train, generate, "inspect @llama", "completions zsh", "train --help"] {
        let (_, writer) = std::io::pipe().unwrap();
        let status = work.program(LORA, line).stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap();
        assert_eq!(status.code(), Some(0), "{line}");
    }
    assert_eq!(metrics(&work.path("out"), "step"), [1., 2.]);
}

#[test]
fn text_from_files_cannot_steer_the_terminal_or_the_plot() {
    let (work, label) = (Workspace::new(), "\x1b[2J\u{9b}1m<script>");
    let labels = [format!("{label}1"), format!("{label}2")];
    work.write_records("odd.jsonl", labels.each_ref().map(|label| json!({ "text": label, "label": label })));
    for line in [
        "train --model @bert --data odd.jsonl --dry-run",
        "train --model @bert --data odd.jsonl --out out --steps 1",
        "predict --adapter out hello",
        "predict --adapter out hello --json",
        "inspect out",
        "inspect ./\x1b[2Jabsent",
    ] {
        let Outcome { stdout, stderr, .. } = work.run(line);
        assert!(!(stdout + &stderr).contains(['\x1b', '\u{9b}']), "{line}");
    }
    assert_eq!(work.json("inspect out")["labels"], json!(labels));
    assert!(!std::fs::read_to_string(work.path("out/loss.svg")).unwrap().contains("script"));
}

#[test]
fn help_has_examples_and_completions_know_the_flags() {
    let work = Workspace::new();
    for command in ["", "demo", "train", "eval", "generate", "predict", "merge", "export", "inspect"] {
        assert_mentions(
            &work.succeeds(&format!("{command} --help")).stdout,
            &["Example", &format!("  lora {command}")],
        );
    }
    for shell in ["bash", "zsh", "fish"] {
        assert_mentions(&work.succeeds(&format!("completions {shell}")).stdout, &["grad-accum", "q4_0"]);
    }
}
