//! What the command reads, and what it leaves beside its results.

use std::fs;

use serde_json::json;

use crate::command::{TRAIN, Workspace, files};
use crate::toy::assert_mentions;

#[test]
fn an_adapters_tokenizer_follows_it_and_a_stale_one_is_refused() {
    let work = Workspace::new();
    work.succeeds(&format!("{TRAIN} --rank 2 --steps 1 --out first"));
    assert!(!work.path("first/tokenizer.json").exists());
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(lora_tests::fixture("models/llama").join(name), work.path("first").join(name)).unwrap();
    }
    fs::write(work.path("first/chat_template.jinja"), "own").unwrap();
    work.succeeds("train --adapter first --data train.jsonl --steps 1 --out second");
    assert_eq!(fs::read_to_string(work.path("second/chat_template.jinja")).unwrap(), "own");
    work.succeeds("train --adapter ./first/ --data train.jsonl --steps 1 --out second --resume");
    let stale = work.run(&format!("{TRAIN} --out second --overwrite")).stderr;
    assert_mentions(&stale, &["chat_template.jinja", "another tokenizer"]);
}

#[test]
fn overwriting_spares_the_inputs_and_leaves_nothing_stale() {
    let work = Workspace::new();
    work.copy_model("llama", "base");
    work.succeeds("train --model base --data train.jsonl --rank 2 --steps 1 --out out");
    let before = files(&work.path(""));
    for input in ["out/../base/model.safetensors", "base/config.json", "out/adapter_model.safetensors"] {
        assert_mentions(
            &work.run(&format!("export --adapter out --out {input} --overwrite")).stderr,
            &["would be lost"],
        );
    }
    assert!(files(&work.path("")) == before);

    work.copy_model("gpt2", "merged");
    let old = ["chat_template.jinja", "vocab.txt", "model.safetensors.index.json", "notes.txt"];
    let old = old.map(|name| work.path("merged").join(name));
    old.iter().for_each(|path| fs::write(path, "old").unwrap());
    work.succeeds("merge --adapter out --out merged --overwrite --device cpu");
    assert_eq!(old.map(|path| path.exists()), [false, false, false, true]);
    assert_eq!(work.loss("--model merged --checkpointing"), work.loss("--model merged"));
}

#[test]
fn an_adapter_that_is_worse_than_none_warns() {
    let work = Workspace::new();
    let flags = "--rank 2 --steps 1 --lr 5 --eval-data other.jsonl --out out --overwrite";
    let greedy = work.json("generate --model @llama --raw --prompt the --max-tokens 8")["text"].clone();
    work.write_records("other.jsonl", [json!({ "prompt": "the", "completion": greedy })]);
    assert_mentions(
        &work.succeeds(&format!("{TRAIN} {flags}")).stderr,
        &["warning: the held-out loss", "worse than the"],
    );
}

#[cfg(unix)]
#[test]
fn data_may_come_from_a_pipe_even_for_a_new_head() {
    let work = Workspace::new();
    let piped = |line: &str, file: &str| {
        let (reader, mut writer) = std::io::pipe().unwrap();
        std::io::Write::write_all(&mut writer, &fs::read(work.path(file)).unwrap()).unwrap();
        drop(writer);
        crate::command::Outcome::of(work.program(crate::command::LORA, &format!("{line} --json")).stdin(reader)).stdout
    };
    assert_mentions(
        &piped("train --model @llama --dry-run --data /dev/stdin --data train.jsonl", "train.jsonl"),
        &["\"records\":26"],
    );
    assert_eq!(
        piped("eval --model @llama --data -", "train.jsonl"),
        work.succeeds("eval --model @llama --data train.jsonl --json").stdout
    );
    fs::write(work.path("a.csv"), "text,label\ngood,up\nbad,down\n").unwrap();
    piped("train --model @bert --data - --steps 1 --out out", "a.csv");
    assert_eq!(work.json("inspect out")["labels"], json!(["down", "up"]));
}

#[test]
fn a_chat_template_is_saved_with_the_adapter_and_used_from_there() {
    let work = Workspace::new();
    work.write_records("chat.jsonl", [json!({"instruction": "a", "output": "b"})]);
    for mark in ["~", "^"] {
        fs::write(work.path("own.jinja"), format!("{{% for m in messages %}}{mark}{{{{ m.content }}}}{{% endfor %}}"))
            .unwrap();
        work.succeeds(
            "train --model @llama --data chat.jsonl --chat-template own.jinja --steps 1 --out out --overwrite",
        );
        assert_mentions(
            &work.succeeds("eval --adapter out --data chat.jsonl --dry-run").stdout,
            &[&format!("{mark}a⟦{mark}b⟧")],
        );
    }
    work.succeeds("merge --adapter out --out merged");
    assert_eq!(fs::read(work.path("merged/chat_template.jinja")).unwrap(), fs::read(work.path("own.jinja")).unwrap());
}

#[test]
fn warnings_go_to_standard_error_and_into_a_dry_runs_json() {
    let work = Workspace::new();
    fs::write(work.path("a.csv"), "prompt,completion,hint\nWhy?,so,think\n").unwrap();
    fs::write(work.path("own.jinja"), "").unwrap();
    let flags = "--epochs 2 --steps 3 --warmup 3 --chat-template own.jinja";
    let outcome = work.succeeds(&format!(r"train --model @llama --data a.csv --separator \n {flags} --dry-run --json"));
    let report: serde_json::Value = serde_json::from_str(&outcome.stdout).unwrap();
    let lines = report["warnings"]
        .as_array()
        .unwrap()
        .iter()
        .map(|warning| format!("warning: {}\n", warning.as_str().unwrap()));
    assert_eq!(outcome.stderr, lines.collect::<String>());
    assert_mentions(
        &outcome.stderr,
        &["a.csv:2: the field \"hint\"", "--chat-template has no", "--epochs has no", "--warmup lasts"],
    );
    assert_mentions(report["preview"].as_str().unwrap(), &["Why?\n⟦so"]);
    let idle = work.succeeds("generate --model @llama --prompt a --max-tokens 1 --top-p 0.5 --checkpointing").stderr;
    assert_mentions(&idle, &["warning: --top-p has no effect", "warning: --checkpointing has no effect"]);
}

#[test]
fn a_merged_model_lists_the_turns_end_and_an_interrupted_merge_runs_again() {
    let work = Workspace::new();
    work.succeeds(&format!("{TRAIN} --rank 2 --steps 1 --out out"));
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(lora_tests::fixture("data/tokenizers/headers").join(name), work.path("out").join(name)).unwrap();
    }
    // What a merge leaves if it is killed while its files arrive.
    work.copy_model("gpt2", "merged");
    fs::rename(work.path("merged/config.json"), work.path("merged/.merge.partial")).unwrap();
    work.succeeds("merge --adapter out --out merged");
    assert_mentions(&work.run("merge --adapter out --out merged").stderr, &["already exists"]);
    let settings: serde_json::Value =
        serde_json::from_slice(&fs::read(work.path("merged/generation_config.json")).unwrap()).unwrap();
    assert_eq!(settings["eos_token_id"], json!([2, 0]));
}

#[test]
fn a_printed_command_quotes_its_path() {
    let work = Workspace::new();
    let mut command = work.program(crate::command::LORA, &format!("{TRAIN} --rank 2 --steps 1 --out"));
    assert_mentions(&crate::command::Outcome::of(command.arg("my $run")).stderr, &["--adapter 'my $run' --prompt"]);
}
