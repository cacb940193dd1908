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
fn keeping_an_adapter_that_is_worse_than_none_warns() {
    let work = Workspace::new();
    let flags = "--rank 2 --steps 1 --lr 5 --eval-data other.jsonl --keep-best --out out";
    let greedy = work.json("generate --model @llama --raw --prompt the --max-tokens 8")["text"].clone();
    work.write_records("other.jsonl", [json!({ "prompt": "the", "completion": greedy })]);
    assert_mentions(&work.succeeds(&format!("{TRAIN} {flags}")).stderr, &["worse than the"]);
}

#[cfg(unix)]
#[test]
fn data_may_come_from_a_pipe_unless_a_new_head_needs_its_classes() {
    let work = Workspace::new();
    let piped = |line: &str| {
        let (reader, mut writer) = std::io::pipe().unwrap();
        std::io::Write::write_all(&mut writer, &fs::read(work.path("train.jsonl")).unwrap()).unwrap();
        drop(writer);
        let line = format!("{line} --data /dev/stdin --json");
        crate::command::Outcome::of(work.program(crate::command::LORA, &line).stdin(reader))
    };
    assert_mentions(&piped("train --model @llama --dry-run").stdout, &["\"records\"", "13"]);
    assert_eq!(
        piped("eval --model @llama").stdout,
        work.succeeds("eval --model @llama --data train.jsonl --json").stdout
    );
    assert_mentions(&piped("train --model @bert --out out").stderr, &["is a pipe", "save it to a file"]);
}
