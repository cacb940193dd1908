//! An adapter's prompt format holds through every later command.

use std::fs;

use lora_core::checkpoint::LoadOptions;
use lora_core::data::{DataOptions, Dataset, PromptFormat, Tokenizer};
use lora_core::generate::{GenerateOptions, Generation, Generator, Prompt};
use lora_core::{ArchRegistry, LoraOps, ModelFiles};
use lora_tests::fixture;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::bad_input::fails;
use crate::command::{LORA, Outcome, Workspace};
use crate::serving::Server;
use crate::toy::assert_mentions;

const QUICK: &str = "--rank 2 --lr 0.02 --steps 3";

/// With an adapter `sft` of plain prompts, from columns of other names.
fn with_plain_adapter() -> Workspace {
    let work = Workspace::new();
    fs::write(work.path("qa.csv"), "q,a\ncat,a dog\ndog,a cat\n").unwrap();
    fs::write(work.path("pairs.csv"), "q,chosen,rejected\ncat,a dog,the hat\ndog,a cat,one\nhat,the mat,a\n").unwrap();
    let reading = "--data qa.csv --prompt-field q --completion-field a --separator =>";
    work.succeeds(&format!("train --model @qwen3 {reading} {QUICK} --out sft"));
    work
}

#[test]
fn a_run_from_an_adapter_takes_its_format_or_is_refused() {
    let work = with_plain_adapter();
    for data in ["qa.csv", "pairs.csv"] {
        let shown = work.succeeds(&format!("train --adapter sft --data {data} --dry-run")).stdout;
        assert_mentions(&shown, &["\ncat=>⟦a dog", "Format: plain, each prompt ending in \"=>\" (the model's own"]);
    }
    let turns = json!([{"role": "user", "content": "cat"}, {"role": "assistant", "content": "b"}]);
    work.write_records("chat.jsonl", [json!({ "messages": turns })]);
    let line = "train --adapter sft --data chat.jsonl --dry-run";
    fails(&work, line, &["chat.jsonl:1", "--format plain", "--format chat"]);
    assert_mentions(&work.succeeds(&format!("{line} --format plain")).stdout, &["\ncat=>⟦b"]);

    work.succeeds(&format!("train --model @qwen3 --data chat.jsonl --system Hi {QUICK} --out chat"));
    work.write_records("plain.jsonl", [json!({"prompt": "cat\n", "completion": "b"})]);
    fails(&work, "train --adapter chat --data plain.jsonl --dry-run", &["trained on chats", "--format chat"]);
    let shown = work.succeeds("train --adapter chat --data pairs.csv --prompt-field q --dry-run").stdout;
    assert_mentions(&shown, &["system\nHi<|im_end|>\n<|im_start|>user\ncat<|im_end|>"]);
}

#[test]
fn eval_gives_what_a_run_of_preferences_printed() {
    let work = with_plain_adapter();
    work.copy(work.path("pairs.csv"), "held.csv");
    let run =
        work.json("train --adapter sft --data pairs.csv --eval-data held.csv --beta 0.7 --lr 0.01 --steps 2 --out dpo");
    fs::remove_dir_all(work.path("sft")).unwrap();
    let last: Value = serde_json::from_str(work.text("dpo/metrics.jsonl").lines().last().unwrap()).unwrap();
    let score = work.json("eval --adapter dpo --data held.csv --compare-base");
    for (own, printed) in
        [("loss", &run["eval_loss"]), ("accuracy", &last["eval_accuracy"]), ("margin", &last["eval_margin"])]
    {
        assert!((score[own].as_f64().unwrap() - printed.as_f64().unwrap()).abs() < 1e-5, "{score} {last}");
    }
    let of_base = work.json("eval --model @qwen3 --data held.csv --prompt-field q --separator =>");
    assert_eq!(score["base"]["ranking_accuracy"].as_f64().unwrap(), of_base["ranking_accuracy"]);
    fs::remove_file(work.path("dpo/reference.safetensors")).unwrap();
    fails(&work, "eval --adapter dpo --data held.csv", &["reference.safetensors"]);
}

#[test]
fn the_base_is_compared_at_its_best() {
    let work = with_plain_adapter();
    let reading = "--data qa.csv --prompt-field q --completion-field a";
    work.succeeds(&format!(
        "train --model @qwen3 {reading} --target all-linear,lm_head --lr 0.01 --steps 40 --out chat"
    ));
    work.succeeds("merge --adapter chat --out instruct");
    work.succeeds(&format!("train --model instruct {reading} --separator => --lr 1e-5 --steps 1 --out plain"));
    let line = "eval --adapter plain --data qa.csv --generate --compare-base";
    let (base, alone) = (work.json(line)["base"].take(), work.json("eval --model instruct --data qa.csv"));
    assert_eq!(base["loss"], alone["loss"]);
    assert_eq!(json!([base["exact_match"], base["format"], base["asked"]]), json!([1.0, "chat", "chat"]));
    assert_mentions(&work.succeeds(line).stdout, &["in its best format: chat"]);
}

#[test]
fn a_table_is_read_again_with_no_flags_and_its_json_is_scored() {
    let work = Workspace::new();
    fs::write(work.path("a.csv"), "S,B,P,K\nlate,box,high,ship\nwrong,bill,low,pay\n").unwrap();
    let flags = "--prompt-field S,B --completion-field P,K --target all-linear,lm_head --lr 0.01 --steps 90";
    work.succeeds(&format!("train --model @qwen3 --data a.csv {flags} --out out"));
    fs::write(work.path("b.csv"), "S,B,P,K\nlate,box,high,ship\nwrong,bill,high,pay\n").unwrap();
    let score = work.json("eval --adapter out --data b.csv --generate --allow-overlap");
    assert_eq!(json!([score["valid_json"], score["fields"]]), json!([1.0, {"P": 0.5, "K": 1.0}]));
    fs::write(work.path("c.csv"), "B,S\nbill,wrong\n").unwrap();
    let expected = json!([{"B": "bill", "S": "wrong", "generated": r#"{"P": "low", "K": "pay"}"#}]);
    assert_eq!(work.json("generate --adapter out --data c.csv"), expected);
}

#[test]
fn a_served_plain_adapter_stays_plain_after_a_system_message() {
    let work = with_plain_adapter();
    let server = Server::start(&work, "--adapter sft");
    let ask = |messages: Value| {
        let (_, reply) =
            server.ask(&json!({"model": "sft", "messages": messages, "max_tokens": 9, "temperature": 1, "seed": 0}));
        (reply["choices"][0]["message"]["content"].clone(), reply["usage"]["prompt_tokens"].as_u64().unwrap())
    };
    let (system, user) = (json!({"role": "system", "content": "You help."}), json!({"role": "user", "content": "cat"}));
    assert_eq!(ask(json!([system, user])), ask(json!([user])));
    assert_eq!(
        ask(json!([user])).0,
        work.json("generate --adapter sft --raw --prompt cat=> --max-tokens 9 --temperature 1")["text"]
    );
}

/// Text that a template, a shell or a format string could take for its own.
fn drawn(rng: &mut ChaCha8Rng) -> String {
    let parts = ["the cat", "é", "{{ x }}", "{% if", "%}", "#}", "'", "\"", ": ", "\n", "7", "日"];
    let middle = String::from_iter((0..rng.random_range(0..4)).map(|_| *parts.choose(rng).unwrap()));
    format!("a{middle}{}", parts[..8].choose(rng).unwrap())
}

fn answer(files: &ModelFiles, prompt: &Prompt) -> Generation {
    let model = files.load(&ArchRegistry::linked().unwrap(), LoadOptions::default()).unwrap();
    let options = GenerateOptions::default().max_tokens(6).temperature(1.0);
    Generator::new(files.checkpoint()).unwrap().answer(&model, prompt, &options, |_| Ok(())).unwrap()
}

#[test]
fn every_stage_has_the_prompt_tokens_of_training() {
    let work = Workspace::new();
    let mut rng = ChaCha8Rng::seed_from_u64(25);
    for case in 0..20 {
        let (model, style) = (format!("model-{case}"), ["chatml", "headers", "brackets", "thinking"][case % 4]);
        work.copy_model("llama", &model);
        work.copy(fixture("data/tokenizers").join(style), &model);
        let (question, system, separator) = (drawn(&mut rng), drawn(&mut rng), drawn(&mut rng));
        let (mut flags, mut end, mut start) = (Vec::new(), "", "");
        match case % 5 {
            0 => flags.extend(["--separator", &separator]),
            1 => flags.extend(["--format", "plain"]),
            2 => end = ["\n", " ", "\n\n"].choose(&mut rng).unwrap(),
            3 => start = " ",
            _ => {}
        }
        flags.extend(rng.random_bool(0.5).then_some(["--system", &system]).into_iter().flatten());
        work.write_records(
            "a.jsonl",
            [json!({"prompt": format!("{question}{end}"), "completion": format!("{start}yes")})],
        );
        let line = format!("train --model {model} --data a.jsonl --rank 1 --steps 1 --out out --overwrite --json");
        assert_eq!(Outcome::of(work.program(LORA, &line).args(&flags)).status, Some(0));

        let files = ModelFiles::open(None, Some(&work.path("out"))).unwrap();
        let asked = answer(&files, &question.as_str().into());
        let (mut untrained, mut options) =
            (files.load(&ArchRegistry::linked().unwrap(), LoadOptions::default()).unwrap(), DataOptions::default());
        let checkpoint = files.checkpoint();
        untrained.disable_adapters().unwrap();
        for pair in flags.chunks(2) {
            options = match pair[0] {
                "--separator" => options.separator(pair[1]),
                "--system" => options.system(pair[1]),
                _ => options.format(PromptFormat::Plain),
            };
        }
        let trained = Dataset::load(work.path("a.jsonl"), &untrained, checkpoint, &options).unwrap();
        let rest = trained.sequences(0)[0].ids().strip_prefix(asked.prompt_ids()).unwrap();
        let rest = Tokenizer::from_checkpoint(checkpoint).unwrap().unwrap().decode(rest, true).unwrap();
        assert!(
            rest.trim_end().ends_with("yes") && rest.split('>').next_back().unwrap().trim() == "yes",
            "{rest:?} {flags:?}"
        );

        let messages = json!([{"role": "user", "content": question}]);
        let body = json!({"model": "out", "messages": messages, "max_tokens": 6, "temperature": 1, "seed": 0});
        let (_, reply) = Server::start(&work, "--adapter out").ask(&body);
        let served = json!([reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]]);
        assert_eq!(served, json!([asked.text(), asked.prompt_tokens()]), "{flags:?}");

        // Other programs have only the template to go by.
        work.succeeds("merge --adapter out --out merged --overwrite");
        let mut config: Value = serde_json::from_str(&work.text("merged/config.json")).unwrap();
        config.as_object_mut().unwrap().remove("lora_usage").unwrap();
        fs::write(work.path("merged/config.json"), config.to_string()).unwrap();
        let merged = ModelFiles::open(Some(&work.path("merged")), None).unwrap();
        assert_eq!(answer(&merged, &Prompt::messages(messages).unwrap()).prompt_ids(), asked.prompt_ids(), "{flags:?}");
    }
}
