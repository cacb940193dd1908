//! No output replaces an input, or anything else unasked, and two writers never mix.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::process::Stdio;

use lora_tests::fixture;
use serde_json::json;

use crate::bad_input::fails;
use crate::command::{LORA, Outcome, TRAIN, Workspace, files};
use crate::toy::assert_mentions;

const QUICK: &str = "--rank 2 --steps 1";

/// A decoder and a classifier with an adapter each, and a file of every other kind that a command reads.
fn furnished() -> Workspace {
    let work = Workspace::new();
    work.copy_model("llama", "base");
    work.copy_model("bert", "encoder");
    for name in ["qa.jsonl", "held.jsonl"] {
        work.write_records(name, ["a", "b", "c"].map(|text| json!({"prompt": text, "completion": " cat"})));
    }
    fs::write(work.path("mail.csv"), "text,label\ngood,ham\nbad,spam\n").unwrap();
    for (name, text) in [("own.jinja", "{{ messages[0].content }}"), ("own.toml", "rank = 2"), ("score.sh", "echo 1")] {
        fs::write(work.path(name), text).unwrap();
    }
    work.succeeds(&format!("train --model base --data qa.jsonl {QUICK} --out lora"));
    work.succeeds(&format!("train --model encoder --data mail.csv {QUICK} --out head"));
    work
}

/// Each of `inputs` is refused as the `OUT` of `line`, by its name, by a detour and through both kinds of link.
#[track_caller]
fn spares(work: &Workspace, line: &str, inputs: &[&str]) {
    for input in inputs {
        symlink(work.path(input), work.path("soft")).unwrap();
        let hard = fs::hard_link(work.path(input), work.path("hard")).is_ok().then_some("hard");
        for out in [input, &*format!("absent/../{input}"), "soft"].into_iter().chain(hard) {
            fails(work, &format!("{} --overwrite", line.replace("OUT", out)), &["would be lost"]);
        }
        ["soft"].into_iter().chain(hard).for_each(|link| fs::remove_file(work.path(link)).unwrap());
    }
}

#[test]
fn no_command_writes_over_any_of_its_inputs() {
    let work = furnished();
    let of = |model: &str, adapter: &str| {
        let of_model = ["", "/model.safetensors", "/config.json", "/tokenizer.json"].map(|it| format!("{model}{it}"));
        let of_adapter = ["", "/adapter_model.safetensors", "/adapter_config.json"].map(|it| format!("{adapter}{it}"));
        [&of_model[..], &of_adapter].concat()
    };
    let (decoder, encoder) = (of("base", "lora"), of("encoder", "head"));
    let training = "train --adapter lora --data qa.jsonl --config own.toml --chat-template own.jinja";
    let rewarded = "--adapter lora --data qa.jsonl --reward score.sh";
    let cases: [(String, &[String], &[&str]); 16] = [
        (
            "generate --adapter lora --data qa.jsonl --chat-template own.jinja --out OUT".into(),
            &decoder,
            &["qa.jsonl", "own.jinja"],
        ),
        ("eval --adapter lora --data qa.jsonl --generate --out OUT".into(), &decoder, &["qa.jsonl"]),
        (format!("eval {rewarded} --generate --out OUT"), &[], &["score.sh"]),
        ("predict --adapter head --data mail.csv --out OUT".into(), &encoder, &["mail.csv"]),
        ("embed --model encoder --data mail.csv --out OUT".into(), &encoder[..4], &["mail.csv"]),
        ("merge --adapter lora --out OUT".into(), &decoder, &[]),
        ("export --adapter lora --out OUT".into(), &decoder, &[]),
        ("export --adapter lora --adapter-only --out OUT".into(), &decoder, &[]),
        ("combine --adapter lora --adapter lora --out OUT".into(), &decoder[4..], &[]),
        ("resize --adapter lora --rank 1 --out OUT".into(), &decoder[4..], &[]),
        ("extract --model base --from encoder --rank 1 --out OUT".into(), &encoder[..4], &["base"]),
        ("sweep --adapter lora --data qa.jsonl --eval-split 0.4 --out OUT".into(), &decoder, &["qa.jsonl"]),
        ("demo --model base --out OUT".into(), &decoder[..4], &[]),
        (
            format!("{training} --eval-data held.jsonl --out OUT"),
            &decoder[..4],
            &["qa.jsonl", "held.jsonl", "own.toml", "own.jinja"],
        ),
        (
            format!("{training} --eval-split 0.4 --out new --save-eval-split OUT"),
            &decoder,
            &["qa.jsonl", "own.toml", "own.jinja"],
        ),
        (format!("train {rewarded} --eval-split 0.4 --out new --save-eval-split OUT"), &[], &["score.sh"]),
    ];
    for (line, of_model, others) in cases {
        spares(&work, &line, &Vec::from_iter(of_model.iter().map(String::as_str).chain(others.iter().copied())));
    }
}

#[test]
fn images_clips_and_folders_of_data_are_inputs_too() {
    let work = Workspace::new();
    for name in ["images", "clips"] {
        work.copy(fixture("tasks").join(name), name);
    }
    spares(&work, "predict --model @vit --data images --out OUT", &["images", "images/a/0.png"]);
    spares(&work, "train --model @vit --data images --out OUT", &["images"]);
    let listed = "--model @whisper --data clips/metadata.jsonl --language en";
    spares(&work, &format!("generate {listed} --out OUT"), &["clips/1.flac"]);
    spares(&work, &format!("train {listed} --eval-split 0.4 --out new --save-eval-split OUT"), &["clips/1.flac"]);

    let before = work.text("train.jsonl");
    let mut piped = work.program(LORA, "generate --model @llama --data - --out train.jsonl --overwrite");
    assert_mentions(
        &Outcome::of(piped.stdin(File::open(work.path("train.jsonl")).unwrap())).stderr,
        &["the data itself"],
    );
    assert_eq!(work.text("train.jsonl"), before);
}

#[test]
fn a_file_inside_an_output_is_spared_as_well() {
    let work = furnished();
    work.copy(work.path("qa.jsonl"), "logs/metrics.jsonl");
    work.copy(work.path("own.toml"), "plan/run.toml");
    work.copy(work.path("own.jinja"), "plan/loss.svg");
    for flags in [
        "--data logs/metrics.jsonl --out logs",
        "--data qa.jsonl --eval-data logs/metrics.jsonl --out logs",
        "--data qa.jsonl --config plan/run.toml --out plan",
        "--data qa.jsonl --chat-template plan/loss.svg --out plan",
    ] {
        for may in ["", "--overwrite", "--resume"] {
            fails(&work, &format!("train --model base {flags} {may}"), &["would be lost"]);
        }
    }
    fs::create_dir(work.path("linked")).unwrap();
    symlink(work.path("base/tokenizer.json"), work.path("linked/tokenizer.json")).unwrap();
    fails(&work, "merge --adapter lora --out linked --overwrite", &["tokenizer.json", "would be lost"]);
    work.succeeds("export --model base --out Modelfile");
    fails(&work, "export --model Modelfile --out a.gguf --ollama --overwrite", &["Modelfile", "would be lost"]);

    // A model's folder may take other files, but none that would become part of the model.
    fails(&work, "generate --model base --data qa.jsonl --out base/chat_template.jinja", &["a file of the model"]);
    work.succeeds("export --model base --out base/model.gguf");
    work.succeeds("export --model base --out base/model.gguf --overwrite");
}

#[test]
fn the_hubs_cache_takes_no_output() {
    let (work, repository) = (furnished(), "hub/models--tiny--llama");
    let snapshot = format!("{repository}/snapshots/abc123");
    work.copy_model("llama", &snapshot);
    fs::create_dir(work.path(repository).join("refs")).unwrap();
    fs::write(work.path(repository).join("refs/main"), "abc123").unwrap();
    for out in [format!("{snapshot}/tokenizer.json"), format!("{repository}/refs/main")] {
        fails(&work, &format!("generate --model tiny/llama --data qa.jsonl --out {out} --overwrite"), &["hub's cache"]);
    }
    fails(&work, &format!("merge --adapter lora --out {snapshot} --overwrite"), &["hub's cache"]);
}

#[test]
fn two_outputs_of_one_command_need_two_paths() {
    let work = furnished();
    fails(&work, "export --adapter lora --out Modelfile --ollama --overwrite", &["another output"]);
    let line = "train --model base --data qa.jsonl --eval-split 0.4 --overwrite --out new --save-eval-split";
    for split in ["new/metrics.jsonl", "./new/../new/adapter_config.json"] {
        fails(&work, &format!("{line} {split}"), &["another output"]);
    }
    fails(&work, &format!("{line} new"), &["is a folder"]);
    work.succeeds(&format!("{line} new/held.jsonl {QUICK}"));
    assert_eq!(work.text("new/held.jsonl").lines().count(), 1);
}

#[test]
fn a_run_replaces_no_file_of_the_users_own_unasked() {
    let work = furnished();
    let line = format!("train --model base --data qa.jsonl --chat-template own.jinja {QUICK}");
    for name in ["run.toml", "metrics.jsonl", "loss.svg", "chat_template.jinja"] {
        let (out, file) = (format!("with-{name}"), format!("with-{name}/{name}"));
        work.copy(work.path("own.toml"), &file);
        for may in ["", "--resume"] {
            fails(&work, &format!("{line} --out {out} {may}"), &[name, "--overwrite"]);
        }
        work.succeeds(&format!("{line} --out {out} --overwrite"));
        assert_ne!(work.text(&file), "rank = 2");
    }
    let before = work.adapter("lora");
    work.succeeds("train --config lora/run.toml --out lora --overwrite --rank 4");
    assert_eq!(work.adapter("lora").len(), 2 * before.len());
    assert_mentions(&work.text("lora/run.toml"), &["\nrank = 4\n", "\nalpha = 32\n"]);
}

#[test]
fn a_dry_or_refused_run_writes_no_split() {
    let work = Workspace::new();
    let line = format!("{TRAIN} {QUICK} --eval-split 0.3 --save-eval-split held.jsonl --out out");
    let before = files(&work.path(""));
    work.succeeds(&format!("{line} --dry-run"));
    assert!(files(&work.path("")) == before);

    fs::write(work.path("held.jsonl"), "mine").unwrap();
    fails(&work, &line, &["held.jsonl", "--overwrite"]);
    fails(&work, &format!("{line} --resume"), &["held.jsonl", "already exists"]);
    work.succeeds(&format!("{line} --overwrite --dry-run"));
    assert_eq!(work.text("held.jsonl"), "mine");

    work.succeeds(&format!("{line} --overwrite"));
    work.succeeds(&format!("{line} --resume"));
    assert_eq!(work.text("held.jsonl").lines().count(), 4);
    fails(&work, &format!("{line} --resume --seed 1"), &[]);
    fs::remove_file(work.path("held.jsonl")).unwrap();
    fails(&work, &format!("{line} --resume --seed 1"), &["seed was 0"]);

    work.copy(work.path("train.jsonl"), "set/a.jsonl");
    fails(
        &work,
        "train --model @llama --data set --eval-split 0.3 --save-eval-split set/b.jsonl --out new",
        &["trained on"],
    );
    work.write_records("sums.jsonl", ["=a", "=b"].map(|text| json!({ "text": text })));
    fails(
        &work,
        "train --model @llama --data sums.jsonl --eval-split 0.5 --save-eval-split a.csv --out new",
        &[".jsonl"],
    );
}

#[test]
fn a_second_writer_is_refused() {
    let work = furnished();
    fs::create_dir(work.path("merged")).unwrap();
    let held = [File::create(work.path(".a.lock")).unwrap(), File::open(work.path("merged")).unwrap()];
    held.iter().for_each(|handle| handle.lock().unwrap());
    for line in [
        "export --adapter lora --out a",
        "generate --adapter lora --data qa.jsonl --out base/../a",
        "predict --adapter head --data mail.csv --out a",
        "merge --adapter lora --out merged",
        "train --model base --data qa.jsonl --out merged",
    ] {
        fails(&work, &format!("{line} --overwrite"), &["another run is writing"]);
    }
}

#[test]
fn of_writers_that_race_one_leaves_its_whole_result() {
    let work = furnished();
    for (command, file) in [("export", ""), ("merge", "/model.safetensors")] {
        let line = |dtype: &str, out: &str| format!("{command} --adapter lora --dtype {dtype} --out {command}-{out}");
        let bytes = |out: &str| fs::read(work.path(&format!("{command}-{out}{file}"))).unwrap();
        let start = |dtype| (dtype, work.program(LORA, &line(dtype, "both")).stderr(Stdio::null()).spawn().unwrap());
        let racers = ["f16", "f32", "f16", "f32"].map(start).into_iter();
        let winners =
            Vec::from_iter(racers.filter_map(|(dtype, mut it)| it.wait().unwrap().success().then_some(dtype)));
        assert_eq!(winners.len(), 1, "{command}");
        work.succeeds(&line(winners[0], "alone"));
        assert!(bytes("both") == bytes("alone"), "{command}");
    }
    assert!(!work.has_hidden_leftovers());
}

#[test]
fn a_model_card_names_no_folder_of_this_machine() {
    let work = Workspace::new();
    work.copy_model("llama", "secret/base");
    for name in ["secret/set/train.jsonl", "secret/set/test.jsonl", "secret/more-1.jsonl"] {
        work.copy(work.path("train.jsonl"), name);
    }
    work.succeeds(&format!(
        "train --model secret/base --data secret/set:train ./secret/more-*.jsonl --eval-data secret/set {QUICK} --out out"
    ));
    let card = work.text("out/README.md");
    assert!(!card.contains("secret") && !card.contains("tmp") && !card.contains("base_model:"), "{card}");
    assert_mentions(&card, &["| Base model | `base` |", "| Held-out files | `set` |"]);
}
