//! Each task through the command, against what PEFT and the usual scorers gave in tests/python/make_tasks.py.

use std::fs;

use lora_tests::fixture;
use serde_json::{Value, json};

use crate::command::{LORA, Outcome, Workspace, metrics};
use crate::toy::{assert_mentions, assert_near};

const STEPS: &str =
    "--lr 0.005 --schedule constant --weight-decay 0.01 --batch-size 3 --steps 6 --no-shuffle --precision exact";

/// Each case, with the flags that name its model, PEFT's adapter and its data.
fn cases() -> Vec<(Value, String)> {
    let case = |line: &str| {
        let case: Value = serde_json::from_str(line).unwrap();
        let [name, model, data, flags] = ["name", "model", "data", "flags"].map(|key| case[key].as_str().unwrap());
        let job = format!("--model @{model} --adapter %adapters/{name} --data %{data} {flags}");
        (case, job)
    };
    fs::read_to_string(fixture("tasks/expected.jsonl")).unwrap().lines().map(case).collect()
}

fn numbers(list: &Value) -> Vec<f32> {
    serde_json::from_value(list.clone()).unwrap()
}

fn losses(work: &Workspace, out: &str) -> Vec<f32> {
    metrics(&work.path(out), "loss").into_iter().map(|loss| loss as f32).collect()
}

/// As on a GPU.
fn without_kernels(work: &Workspace, line: &str) -> Value {
    let outcome = Outcome::of(work.program(LORA, &format!("{line} --json")).env("LORA_KERNELS", "plain"));
    serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{line}\n{}", outcome.stderr))
}

#[test]
fn pefts_adapter_gives_pefts_scores_and_answers() {
    let work = Workspace::new();
    for (case, job) in cases() {
        let scores = work.json(&format!("eval {job}"));
        for (name, expected) in case["scores"].as_object().unwrap() {
            let gap = (scores[name].as_f64().unwrap() - expected.as_f64().unwrap()).abs();
            assert!(gap < 1e-4, "{job}: {name} is {}, not {expected}", scores[name]);
        }
        if let Some(expected) = case["answers"].as_array() {
            let line = format!("generate {job} --max-tokens 8");
            for answers in [work.json(&line), without_kernels(&work, &line)] {
                let answers = Vec::from_iter(answers.as_array().unwrap().iter().map(|it| it["generated"].clone()));
                let whole = expected.iter().map(|text| text.as_str().unwrap().trim_end_matches('\u{fffd}'));
                assert_eq!(answers, Vec::from_iter(whole), "{job}");
            }
        }
    }
}

#[test]
fn six_steps_follow_peft_with_or_without_checkpointing_and_kernels() {
    let work = Workspace::new();
    for (case, job) in cases() {
        let line = format!("train {job} {STEPS} --out out --overwrite");
        work.succeeds(&format!("{line} --checkpointing"));
        assert_near(&losses(&work, "out"), &numbers(&case["steps"]), 1e-4);
        without_kernels(&work, &format!("{line} --steps 2").replace("--steps 6", ""));
        assert_near(&losses(&work, "out"), &numbers(&case["steps"])[..2], 1e-4);
    }
}

#[test]
fn the_data_tells_the_task_and_a_merged_model_keeps_it() {
    let work = Workspace::new();
    for (job, task, key) in [
        ("@distilbert --data %pairs.jsonl", "classify", "confusion"),
        ("@mpnet --data %labels.jsonl", "multi-label", "confusion"),
        ("@roberta --data %numbers.jsonl", "regress", "spearman"),
        ("@roberta --data %tags.conll", "tag", "f1"),
        ("@mpnet --data %triplets.jsonl", "embed", "mrr"),
        ("@gpt2 --data %numbers.jsonl --task regress", "regress", "pearson"),
    ] {
        work.succeeds(&format!("train --model {job} --rank 2 --lr 0.02 --steps 3 --out out --overwrite"));
        assert_mentions(&work.text("out/run.toml"), &[&format!("task = \"{task}\"")]);
        work.succeeds("merge --adapter out --out merged --dtype f32 --overwrite");
        let data = job.split(' ').nth(2).unwrap();
        let [adapted, merged] =
            ["--adapter out", "--model merged"].map(|it| work.json(&format!("eval {it} --data {data}")));
        assert!((adapted["loss"].as_f64().unwrap() - merged["loss"].as_f64().unwrap()).abs() < 1e-5, "{job}");
        assert!(!merged[key].is_null(), "{job}: {merged}");
        assert_eq!(work.path("merged/modules.json").exists(), task == "embed");
    }
}

#[test]
fn a_task_that_is_open_or_impossible_is_an_error_that_says_so() {
    let work = Workspace::new();
    fs::write(work.path("joined.csv"), "text,label\na,\"art, news\"\nb,news\nc,\n").unwrap();
    for (line, parts) in [
        ("train --model @bert --data joined.csv --dry-run", &["\"art, news\"", "--task multi-label"][..]),
        ("train --model @llama --data %tags.conll --task tag --dry-run", &["\"llama\"", "--task tag"]),
        ("train --model @t5 --data %pairs.jsonl --task classify --dry-run", &["text to text", "--task classify"]),
        ("train --model @bert --data %pairs.jsonl --task regress --dry-run", &["pairs.jsonl:1:", "needs a number"]),
        ("embed --model @bert --adapter %adapters/bert-pairs hello", &["trained for --task classify"]),
        ("embed --model @mpnet hello --prompt-name title", &["no prompt \"title\"", "query"]),
        ("predict --model @mpnet hello", &["lora embed"]),
        ("generate --model @mpnet --prompt hello", &["lora embed"]),
        ("generate --model @whisper --prompt hello", &["--data AUDIO.wav"]),
        ("generate --model @whisper --data %clips --language klingon", &["no language \"klingon\"", "de"]),
        ("generate --model @t5 --prompt hello --system you", &["--system"]),
        ("serve --model @t5", &["cannot be served"]),
    ] {
        let outcome = work.run(line);
        assert_eq!(outcome.status, Some(1), "{line}");
        assert_mentions(&outcome.stderr, parts);
    }
    let chosen = work.json("train --model @bert --data joined.csv --task multi-label --dry-run");
    assert_mentions(chosen["preview"].as_str().unwrap(), &["⟦art, news⟧", "⟦news⟧", "⟦⟧"]);
    let by_decoder = work.json("train --model @llama --data %pairs.jsonl --dry-run");
    assert_mentions(by_decoder["preview"].as_str().unwrap(), &["⟦same⟧", "⟦other⟧"]);
}

#[test]
fn predictions_are_those_that_the_scores_come_from() {
    let work = Workspace::new();
    let job = "--model @xlm-roberta --adapter %adapters/xlm-roberta-numbers";
    let rows = work.json(&format!("predict {job} --data %numbers.jsonl"));
    let error = |row: &Value| (row["value"].as_f64().unwrap() - row["label"].as_f64().unwrap()).powi(2) / 6.0;
    let loss = work.json(&format!("eval {job} --data %numbers.jsonl"))["loss"].as_f64().unwrap();
    assert!((rows.as_array().unwrap().iter().map(error).sum::<f64>() - loss).abs() < 1e-5);
    work.write_records("pairs.jsonl", ["no", "cat"].map(|pair| json!({ "text": "yes", "text_pair": pair })));
    let [typed, read] =
        ["yes --pair no --pair cat", "--data pairs.jsonl"].map(|it| work.json(&format!("predict {job} {it}")));
    assert_eq!([&typed[0]["value"], &typed[1]["value"]], [&read[0]["value"], &read[1]["value"]]);
    assert_ne!(typed[0]["value"], typed[1]["value"]);

    work.succeeds("train --model @bert --data %labels.jsonl --lr 0.02 --steps 60 --out labels");
    let given = |flags: &str| work.json(&format!("predict --adapter labels --data %labels.jsonl {flags}"));
    assert_eq!(given("")[3]["labels"], json!(["art", "pets", "sound"]));
    assert_eq!(
        (&given("")[2]["labels"], &given("--threshold 1e-30")[2]["labels"]),
        (&json!([]), &given("")[3]["labels"])
    );
    let scores = work.json("eval --adapter labels --data %labels.jsonl");
    assert_eq!((&scores["accuracy"], &scores["classes"]["pets"]["count"]), (&json!(1.0), &json!(2)));
    assert_eq!(scores["confusion"][1], json!([[4, 0], [0, 2]]));
}

#[test]
fn random_choices_in_training_follow_the_seed_alone() {
    let work = Workspace::new();
    for (job, flag) in [
        ("@bert --data %pairs.jsonl", "--base-dropout"),
        ("@mpnet --data %repeats.jsonl --allow-overlap", "--base-dropout"),
        ("@flan-t5 --data %rewritings.jsonl --max-len 20", "--base-dropout"),
        ("@gpt2 --data train.jsonl", "--base-dropout"),
        ("@dinov2 --data %images", "--random-crop"),
        ("@dinov2 --data %images", "--random-flip"),
    ] {
        let run = |flags: &str| {
            let line =
                format!("train --model {job} --rank 2 --lr 0.02 --steps 2 --eval-split 0.3 --precision exact {flags}");
            let summary = work.json(&format!("{line} --out out --overwrite"));
            (summary["initial_eval_loss"].clone(), losses(&work, "out"), work.adapter("out"))
        };
        let (plain, random, again) = (run(""), run(flag), run(&format!("{flag} --checkpointing --threads 2")));
        assert_eq!(plain.0, random.0, "{job}");
        assert_ne!(plain.1, random.1, "{job}");
        assert_near(&again.1, &random.1, 1e-6);
        assert_near(&again.2, &random.2, 1e-4);
        assert_mentions(
            &work
                .run(&format!("train --model {job} --rank 2 --lr 0.02 --steps 2 --eval-split 0.3 --out out --resume"))
                .stderr,
            &[&flag[2..]],
        );
    }
    let idle = work.succeeds("train --model @llama --data train.jsonl --base-dropout --random-flip --dry-run");
    assert_mentions(&idle.stderr, &["--base-dropout has no effect", "--random-flip has no effect"]);
}

#[test]
fn speech_keeps_its_language_and_is_scored_by_words() {
    let work = Workspace::new();
    let guessed = work.succeeds("train --model @whisper --data %clips --dry-run");
    assert_mentions(&guessed.stderr, &["takes the language of the audio for", "--language"]);
    work.succeeds("train --model @whisper --data %clips --language de --rank 2 --steps 1 --out out");
    assert_mentions(&work.succeeds("eval --adapter out --data %clips --dry-run").stdout, &["⟦<|de|><|transcribe|>"]);

    let answer = |flags: &str| {
        work.json(&format!("generate --model @whisper --data %clips/0.flac --max-tokens 6 {flags}"))[0]["generated"]
            .clone()
    };
    assert!([answer("--language en"), answer("--language de")].contains(&answer("")));
    let scores = work.json("eval --adapter out --data %clips --generate --max-tokens 0");
    assert_eq!(scores["wer"], 1.0);
    let pairs = [("Seven, Eight.", "seven eight"), ("it's the cat", "It’s a black cat")];
    assert_eq!(lora_core::generate::word_error_rate(pairs), 2.0 / 6.0);
}

#[test]
fn a_tied_layer_of_t5_is_not_merged() {
    let work = Workspace::new();
    work.succeeds(
        "train --model @t5 --data %rewritings.jsonl --max-len 9 --target q,lm_head --rank 2 --steps 1 --out out",
    );
    assert_mentions(&work.run("merge --adapter out --out merged").stderr, &["lm_head", "use it unmerged"]);
}
