//! A file of results: it survives a kill, and keeps each record as it was.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use crate::bad_input::fails;
use crate::command::{LORA, Workspace};
use crate::toy::assert_mentions;

fn journals(work: &Workspace) -> Vec<PathBuf> {
    let paths = fs::read_dir(work.path("")).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|ending| ending == "progress")).collect()
}

/// Kills `line` once it has some results, and tears the last of those. Returns how many are whole.
fn killed(work: &Workspace, line: &str) -> usize {
    let mut child = work.program(LORA, line).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let text = || journals(work).first().and_then(|path| fs::read(path).ok()).unwrap_or_default();
    let lines = |text: &[u8]| text.iter().filter(|&&byte| byte == b'\n').count();
    while lines(&text()) < 3 {
        assert!(child.try_wait().unwrap().is_none(), "{line}");
        sleep(Duration::from_millis(1));
    }
    child.kill().and_then(|()| child.wait()).unwrap();
    let whole = text();
    fs::write(&journals(work)[0], &whole[..whole.len() - 5]).unwrap();
    lines(&text())
}

fn questions(work: &Workspace, word: &str) {
    work.write_records("qa.jsonl", (0..60).map(|n| json!({"prompt": format!("{word} {n}"), "completion": "cat"})));
}

#[test]
fn a_rerun_goes_on_from_what_a_killed_one_had_done() {
    let work = Workspace::new();
    questions(&work, "the");
    work.write_records("texts.jsonl", (0..600).map(|n| json!({"text": format!("good film {n}"), "label": n % 2})));
    work.succeeds("train --model @bert --data texts.jsonl --rank 2 --steps 1 --out head");
    work.succeeds("train --model @llama --data qa.jsonl --rank 2 --steps 1 --lr 0.02 --out lora");
    let asking = "--adapter lora --data qa.jsonl --temperature 1 --seed 5 --max-tokens 8 --batch-size 2";
    for (line, ending) in [
        (format!("generate {asking}"), "jsonl"),
        (format!("eval --generate --compare-base {asking}"), "json"),
        ("predict --adapter head --data texts.jsonl --batch-size 2".to_owned(), "csv"),
        ("embed --model @bert --data texts.jsonl --batch-size 2".to_owned(), "tsv"),
    ] {
        let [broken, whole] = ["broken", "whole"].map(|name| format!("{name}.{ending}"));
        let done = killed(&work, &format!("{line} --out {broken}"));
        assert!(!work.path(&broken).exists());
        let [resumed, unbroken] = [&broken, &whole].map(|out| work.succeeds(&format!("{line} --out {out} --json")));
        assert_mentions(&resumed.stderr, &[&format!("Resuming  with {done} of")]);
        assert!(resumed.stdout == unbroken.stdout && work.text(&broken) == work.text(&whole), "{line}");
    }
    assert!(!work.has_hidden_leftovers());
}

#[test]
fn results_of_other_data_weights_or_settings_are_not_taken() {
    let work = Workspace::new();
    let train =
        |lr| format!("train --model @llama --data qa.jsonl --rank 2 --steps 1 --lr {lr} --out lora --overwrite");
    questions(&work, "the");
    work.succeeds(&train(0.02));
    let line =
        "generate --adapter lora --data qa.jsonl --temperature 1 --max-tokens 8 --batch-size 4 --overwrite --out";
    let changes: [(&str, &dyn Fn()); 3] =
        [("--seed 1", &|| ()), ("", &|| questions(&work, "a")), ("", &|| drop(work.succeeds(&train(0.05))))];
    for (flags, change) in changes {
        fs::write(work.path("a.jsonl"), "old").unwrap();
        killed(&work, &format!("{line} a.jsonl"));
        assert_eq!(work.text("a.jsonl"), "old");
        change();
        assert!(!work.succeeds(&format!("{line} a.jsonl {flags}")).stderr.contains("Resuming"));
        work.succeeds(&format!("{line} b.jsonl {flags}"));
        assert_eq!(work.text("a.jsonl"), work.text("b.jsonl"));
    }
}

#[test]
fn numbers_come_back_as_they_were_written() {
    let work = Workspace::new();
    let numbers = [
        "1.0",
        "1.50",
        "1.5",
        "1e-05",
        "0.00001",
        "1e+20",
        "[1e-05,2.50]",
        "\"1.50\"",
        "-0",
        "123456789012345678901234",
    ];
    let starts = numbers.map(|number| format!(r#"{{"prompt":"a \" 2.50","s":{number}"#));
    let line = "generate --model @llama --max-tokens 1 --overwrite --json --data in.json --out";
    for text in [starts.join("}\n") + "}", format!(r#"{{"data": [{}}}]}}"#, starts.join("},\n"))] {
        fs::write(work.path("in.json"), text).unwrap();
        let printed = work.succeeds(&format!("{line} a.jsonl")).stdout;
        let written = work.text("a.jsonl");
        let kept = Vec::from_iter(written.lines().map(|line| line.split_once(",\"generated\"").unwrap().0));
        assert_eq!(kept, starts);
        assert_eq!(printed, format!("[{}]\n", Vec::from_iter(written.lines()).join(",")));
    }
    work.succeeds(&format!("{line} a.csv"));
    assert_mentions(&work.text("a.csv"), &[",1.50,", ",1e-05,", ",\"[1e-05,2.50]\","]);

    // A prompt that is a number is still asked as it was written.
    fs::write(work.path("in.json"), "{\"prompt\": 1.50}\n{\"prompt\": \"1.50\"}").unwrap();
    let answers = work.json("generate --model @llama --max-tokens 6 --data in.json");
    assert_eq!((&answers[0]["generated"], &answers[0]["prompt"]), (&answers[1]["generated"], &json!(1.5)));
}

#[cfg(target_os = "linux")]
#[test]
fn predictions_are_not_held_in_memory() {
    let work = Workspace::new();
    let label = |n: usize| format!("a class with a name of some length and the number {}", n % 300);
    work.write_records("classes.jsonl", (0..300).map(|n| json!({"text": "a", "label": label(n)})));
    work.succeeds("train --model @bert --data classes.jsonl --rank 2 --steps 1 --out head");
    let peak_kb = |rows: usize| {
        fs::write(work.path("rows.txt"), "a\n".repeat(rows)).unwrap();
        let line = "predict --adapter head --data rows.txt --batch-size 2 --out a.jsonl --overwrite";
        let (mut child, mut peak) = (work.program(LORA, line).stderr(Stdio::null()).spawn().unwrap(), 0);
        while child.try_wait().unwrap().is_none() {
            let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
            let now = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next()?.parse().ok());
            peak = now.unwrap_or(peak);
            sleep(Duration::from_millis(2));
        }
        assert_eq!(work.text("a.jsonl").lines().count(), rows);
        peak
    };
    // The further rows' results are 20 MB as text, and three times that as values.
    let (few, many): (usize, usize) = (peak_kb(200), peak_kb(1000));
    assert!(many < few + 6000, "{few} kB and {many} kB");
}

#[test]
fn an_input_that_would_be_misread_is_refused() {
    let work = Workspace::new();
    fs::write(work.path("pairs.csv"), "text,text_pair,label\ngood,fine,same\ngood,bad,other\n").unwrap();
    work.succeeds("train --model @bert --data pairs.csv --rank 2 --steps 1 --out head");
    fails(&work, "predict --adapter head good", &["trained on pairs", "--pair"]);
    fails(&work, "embed --model @bert absent.csv", &["there is none", "--data"]);
}

#[test]
fn eval_leaves_room_for_an_answer_as_long_as_its_reference() {
    let work = Workspace::new();
    work.copy_model("llama", "base");
    let mut config: Value = serde_json::from_str(&work.text("base/config.json")).unwrap();
    config["max_position_embeddings"] = json!(1024);
    fs::write(work.path("base/config.json"), config.to_string()).unwrap();
    work.write_records("endless.jsonl", [json!({ "input_ids": vec![70; 60] })]);
    work.succeeds("train --model base --data endless.jsonl --lr 0.02 --steps 10 --out lora");
    let asking = "--adapter lora --data long.jsonl --raw --json";
    work.write_records("long.jsonl", [json!({"prompt": "a", "completion": "~".repeat(140)})]);
    work.succeeds(&format!("eval --generate {asking} --out own.jsonl"));
    work.succeeds(&format!("generate {asking} --max-tokens 280 --out stated.jsonl"));
    work.succeeds(&format!("generate {asking} --out usual.jsonl"));
    assert!(work.text("own.jsonl") == work.text("stated.jsonl") && work.text("own.jsonl") != work.text("usual.jsonl"));
}
