//! GGUF files as a base, new tokens, and the check that `merge` and `export` make of their own work.

use std::fs;

use serde_json::json;

use crate::command::{TRAIN, Workspace};
use crate::toy::assert_mentions;

/// A copy of a tiny model, with Llama's tokenizer.
fn with_tokenizer(work: &Workspace, name: &str) {
    work.copy_model(name, name);
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(lora_tests::fixture("models/llama").join(file), work.path(name).join(file)).unwrap();
    }
}

#[test]
fn every_decoder_is_the_same_model_from_a_gguf_file() {
    let work = Workspace::new();
    // Not the file's, and so not to be read.
    fs::write(work.path("config.json"), "{").unwrap();
    for name in ["llama3", "qwen3", "gpt2", "gemma3", "gemma4", "qwen3_5", "phi3", "smollm3", "qwen3_moe", "mixtral"] {
        with_tokenizer(&work, name);
        let written = work.json(&format!("export --model {name} --dtype f32 --out a.gguf --overwrite"));
        assert!(written["agreement"].as_f64().unwrap() > 0.99999, "{name}: {written}");
        let targets = if name.contains("moe") { "--target all-linear" } else { "" };
        work.succeeds(&format!(
            "train --model a.gguf --data train.jsonl --rank 2 --lr 0.02 --steps 2 --out out --overwrite {targets}"
        ));
        let [own, original] =
            ["", &format!("--model {name}")].map(|model| work.loss(&format!("--adapter out {model}")));
        assert!((own - original).abs() < 1e-5, "{name}: {own} and {original}");
        let alone = work.json("export --adapter out --adapter-only --dtype f32 --out b.gguf --overwrite");
        assert!(alone["kept"].as_f64().unwrap() > 0.999, "{name}: {alone}");
        let [own, original] = ["a.gguf", name]
            .map(|model| work.json(&format!("generate --model {model} --prompt café --max-tokens 4 --temperature 0")));
        assert_eq!(own["text"], original["text"], "{name}");
    }
    for (line, part) in [
        ("merge --adapter out --out merged", "lora export"),
        ("inspect b.gguf", "PEFT adapter"),
        ("eval --model b.gguf --data train.jsonl", "PEFT adapter"),
    ] {
        assert_mentions(&work.run(line).stderr, &[part]);
    }
}

#[test]
fn a_quantised_file_stays_quantised_and_trains() {
    let work = Workspace::new();
    for name in ["qwen3_5", "mixtral"] {
        with_tokenizer(&work, name);
        work.succeeds(&format!("export --model {name} --dtype q4_k_m --out a.gguf --overwrite"));
        work.succeeds("export --model a.gguf --dtype f32 --out wide.gguf --overwrite");
        let [small, wide] = ["a.gguf", "wide.gguf"].map(|file| work.json(&format!("inspect {file}")));
        assert_eq!((&small["architecture"], &small["layers"]), (&json!(name), &wide["layers"]));
        assert!(4 * small["bytes"].as_u64().unwrap() < wide["bytes"].as_u64().unwrap(), "{small}");
        work.succeeds(
            "train --model a.gguf --data train.jsonl --lr 0.02 --steps 5 --add-tokens <|new|> --out out --overwrite",
        );
        let [before, after, wide] =
            ["--model a.gguf", "--adapter out", "--adapter out --model wide.gguf"].map(|it| work.loss(it));
        assert!(after < before - 0.5 && (after - wide).abs() < 1e-4, "{name}: {before}, {after}, {wide}");
    }
}

#[test]
fn a_chosen_type_that_undoes_the_adapter_gets_a_warning_with_a_type_that_keeps_it() {
    let work = Workspace::new();
    work.succeeds("train --model @qwen3 --data train.jsonl --lr 2e-5 --steps 1 --out faint");
    work.succeeds(&format!("{TRAIN} --lr 0.01 --steps 5 --out strong"));
    for (line, advice) in [
        ("merge --adapter faint --out a --dtype bf16", Some("--dtype f32")),
        ("merge --adapter faint --out b --dtype f32", None),
        ("export --adapter faint --out a.gguf --dtype q4_0", Some("--dtype f32")),
        ("merge --adapter strong --out c --dtype bf16", None),
        ("export --adapter strong --out b.gguf --dtype q8_0", None),
    ] {
        let outcome = work.succeeds(&format!("{line} --json"));
        let report: serde_json::Value = serde_json::from_str(&outcome.stdout).unwrap();
        assert_eq!(outcome.stderr.contains("warning:"), advice.is_some(), "{line}: {}", outcome.stderr);
        assert_eq!(report["kept"].as_f64().unwrap() > 0.9, advice.is_none(), "{line}: {report}");
        assert_mentions(&outcome.stderr, &["agrees to", advice.unwrap_or_default()]);
    }
}

#[test]
fn a_model_learns_a_format_with_new_tokens_and_ollama_is_told_it() {
    let work = Workspace::new();
    let template = "{% for it in messages %}<turn>{{ it.role }} \"{{ it.content }}<done>{% endfor %}{{ '<turn>assistant \"' if add_generation_prompt }}";
    fs::write(work.path("chat.jinja"), template).unwrap();
    let turns = [("system", "be red"), ("user", "hello"), ("assistant", "the kitten")]
        .map(|(role, content)| json!({ "role": role, "content": content }));
    work.write_records("chat.jsonl", [json!({ "messages": turns })]);
    let line = "train --model @llama --data chat.jsonl --chat-template chat.jinja --add-tokens <turn>,<done>,kitten --lr 0.02 --steps 50";
    work.succeeds(&format!("{line} --out out"));
    assert_eq!(work.config("out")["trainable_token_indices"], json!([320, 321, 322]));
    work.succeeds("train --config out/run.toml --out again");
    assert_eq!(work.adapter("again"), work.adapter("out"));
    work.succeeds("train --resume --out out");
    assert_mentions(
        &work.run("train --adapter out --data chat.jsonl --add-tokens <more> --out more").stderr,
        &["leave out --add-tokens"],
    );

    work.succeeds("export --adapter out --out a.gguf --ollama");
    for model in ["--adapter out", "--model a.gguf"] {
        let mut command = work.program(crate::command::LORA, "generate --prompt hello --temperature 0 --json --system");
        let outcome = crate::command::Outcome::of(command.arg("be red").args(model.split(' ')));
        let answer: serde_json::Value = serde_json::from_str(&outcome.stdout).unwrap();
        assert_eq!((&answer["text"], &answer["tokens"]), (&json!("the kitten"), &json!(4)), "{model}");
    }
    let parts = [
        "FROM ./a.gguf\n",
        r#"{{ "<turn>system \u0022" }}{{ .System }}"#,
        r#"SYSTEM """be red""""#,
        "PARAMETER stop \"<done>\"",
    ];
    assert_mentions(&work.text("Modelfile"), &parts);
    assert_mentions(&work.run("export --adapter out --out b.gguf --ollama").stderr, &["Modelfile", "--overwrite"]);
}
