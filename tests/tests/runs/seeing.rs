//! A model that sees, through every command. `tests/python/check_vision.py` has each family beside PEFT.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use lora_tests::fixture;
use serde_json::{Value, json};

use crate::command::{LORA, Outcome, Workspace, metrics};
use crate::serving::Server;
use crate::toy::assert_mentions;

const MODEL: &str = "--model @idefics3 --precision exact";
const WIDE: &str = "records/50x31.png";
/// It has the size of [`WIDE`], and so the same tokens.
const TWIN: &str = "records/twin.png";

fn workspace() -> Workspace {
    let work = Workspace::new();
    work.copy(fixture("vision"), ".");
    image::open(work.path(WIDE)).unwrap().fliph().save(work.path(TWIN)).unwrap();
    work
}

fn data_url(work: &Workspace, image: &str) -> String {
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(fs::read(work.path(image)).unwrap()))
}

fn loss_of(work: &Workspace, records: &[Value], flags: &str) -> f64 {
    work.write_records("some.jsonl", records.iter().cloned());
    work.json(&format!("eval {MODEL} --data some.jsonl {flags}"))["loss"].as_f64().unwrap()
}

fn refusal(work: &Workspace, record: Value) -> String {
    work.write_records("some.jsonl", [json!({"prompt": "the cat?", "completion": "sat"}), record]);
    let outcome = work.run(&format!("train {MODEL} --data some.jsonl --dry-run"));
    assert_eq!(outcome.status, Some(1), "{}", outcome.stderr);
    outcome.stderr
}

fn question(image: &str) -> Value {
    json!({"file_name": image, "prompt": "the cat?", "completion": "sat on"})
}

#[test]
fn it_follows_peft_with_the_tower_frozen_or_adapted() {
    let work = workspace();
    let flags =
        "--lr 0.005 --schedule constant --warmup 0 --weight-decay 0.01 --clip 1 --batch-size 3 --steps 6 --no-shuffle";
    for line in work.text("expected.jsonl").lines() {
        let expected: Value = serde_json::from_str(line).unwrap();
        let job = format!("{MODEL} --data records --adapter {}", expected["adapter"].as_str().unwrap());
        let loss = work.json(&format!("eval {job}"))["loss"].as_f64().unwrap();
        assert!((loss - expected["loss"].as_f64().unwrap()).abs() < 1e-4, "{job}: {loss}");
        work.succeeds(&format!("train {job} {flags} --out ours --overwrite"));
        let steps = metrics(&work.path("ours"), "loss");
        let agrees = |step: usize| (steps[step] - expected["steps"][step].as_f64().unwrap()).abs() < 1e-3;
        assert!((0..6).all(agrees), "{job}: {steps:?}");
    }
}

#[test]
fn every_layout_of_a_record_gives_the_same_tokens() {
    let work = workspace();
    let (url, expected) = (data_url(&work, WIDE), loss_of(&work, &[question(WIDE)], ""));
    let chat =
        |content: Value| json!([{"role": "user", "content": content}, {"role": "assistant", "content": "sat on"}]);
    let with_part = |part: Value| chat(json!([part, {"type": "text", "text": "the cat?"}]));
    let llava = |text: &str| json!([{"from": "human", "value": text}, {"from": "gpt", "value": "sat on"}]);
    let mut ollama = chat("the cat?".into());
    ollama[0]["images"] = json!([url.split_once(',').unwrap().1]);
    for record in [
        json!({"image": {"path": WIDE.replace('/', "\\"), "bytes": null}, "prompt": "the cat?", "completion": "sat on"}),
        json!({"images": [WIDE], "messages": with_part(json!({"type": "image", "text": null}))}),
        json!({"messages": with_part(json!({"type": "image", "image": WIDE}))}),
        json!({"messages": with_part(json!({"type": "image_url", "image_url": {"url": url}}))}),
        json!({"image_path": WIDE, "messages": chat("the cat?".into())}),
        json!({"image": WIDE, "conversations": llava("<image>\nthe cat?")}),
        json!({"messages": ollama}),
    ] {
        assert_eq!(loss_of(&work, std::slice::from_ref(&record), ""), expected, "{record}");
    }
    work.write_records("captions.jsonl", [json!({"file_name": WIDE, "text": "sat on"})]);
    let mut command = work.program(LORA, &format!("eval {MODEL} --data captions.jsonl --json --instruction"));
    assert_eq!(serde_json::from_str::<Value>(&Outcome::of(command.arg("the cat?")).stdout).unwrap()["loss"], expected);
    fs::write(work.path("table.csv"), format!("File_Name;prompt;completion\r\n{WIDE};the cat?;sat on\r\n")).unwrap();
    assert_eq!(work.json(&format!("eval {MODEL} --data table.csv"))["loss"], expected);
    work.copy(fixture("vision/embedded.parquet"), "elsewhere/embedded.parquet");
    let [embedded, beside] = ["elsewhere", "records"].map(|data| work.json(&format!("eval {MODEL} --data {data}")));
    assert_eq!(embedded["loss"], beside["loss"]);
}

#[test]
fn records_that_differ_only_in_their_image_share_no_result() {
    let work = workspace();
    let alone = [WIDE, TWIN].map(|image| loss_of(&work, &[question(image)], ""));
    let together = loss_of(&work, &[question(WIDE), question(TWIN), question(TWIN), question(WIDE)], "");
    assert!((alone[0] - alone[1]).abs() > 1e-3, "{alone:?}");
    assert!((together - (alone[0] + alone[1]) / 2.0).abs() < 1e-5, "{together} of {alone:?}");
}

#[test]
fn the_server_tells_images_apart_and_opens_no_path() {
    let work = workspace();
    let server = Server::start(&work, &format!("{MODEL} --adapter text=text --adapter tower=tower"));
    let ask = |model: &str, url: &str| {
        let content = json!([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "cat?"}]);
        let messages = json!([{"role": "user", "content": content}]);
        server.ask(&json!({"model": model, "messages": messages, "max_tokens": 6, "logprobs": true}))
    };
    let mut seen = Vec::new();
    for (model, image) in ["text", "tower", "base"].into_iter().flat_map(|model| [(model, WIDE), (model, TWIN)]) {
        let [first, again] = [(); 2].map(|()| ask(model, &data_url(&work, image)).1);
        let cached = |answer: &Value| answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
        assert!(cached(&first) < 10 && cached(&again) > 30, "{first} {again}");
        assert_eq!(first["choices"], again["choices"]);
        let adapter = if model == "base" { String::new() } else { format!("--adapter {model}") };
        let alone = work.json(&format!("generate {MODEL} {adapter} --image {image} --prompt cat? --max-tokens 6"));
        assert_eq!(first["choices"][0]["message"]["content"], alone["text"]);
        assert!(!seen.contains(&first["choices"]));
        seen.push(first["choices"].clone());
    }
    let path = work.path(WIDE).display().to_string();
    for url in [WIDE, &path, &format!("file://{path}"), "https://example.invalid/a.png"] {
        let (status, refusal) = ask("base", url);
        assert_eq!(status, 400);
        assert_mentions(&refusal.to_string(), &["no data: URL"]);
    }
    assert_eq!(ask("base", "data:image/png;base64,AAAA").0, 400);
}

#[test]
fn a_bad_image_is_an_error_at_its_record() {
    let work = workspace();
    let whole = fs::read(work.path(WIDE)).unwrap();
    fs::write(work.path("cut.png"), &whole[..whole.len() / 2]).unwrap();
    // Only a header, of 20,000 by 20,000 pixels.
    let header = [&b"BM\0\0\0\0\0\0\0\0\x36\0\0\0\x28\0\0\0\x20\x4e\0\0\x20\x4e\0\0\x01\0\x18\0"[..], &[0; 24]];
    fs::write(work.path("huge.bmp"), header.concat()).unwrap();
    let parts = json!([{"role": "user", "content": [{"type": "image"}]}, {"role": "assistant", "content": "a"}]);
    for (record, cause) in [
        (question("gone.png"), "gone.png"),
        (question("cut.png"), "cannot be read as an image"),
        (question("huge.bmp"), "20000 x 20000, and the limit is 67108864 pixels"),
        (question("https://example.invalid/a.png"), "no image is fetched"),
        (json!({"messages": parts}), "1 place for an image, but the record names 0"),
        (json!({"images": [WIDE, TWIN], "messages": parts}), "1 place for an image, but the record names 2"),
        (json!({"scan": WIDE, "prompt": "a", "completion": "b"}), "the model would not see"),
        (json!({"file_name": WIDE, "question": "a", "answer": "b"}), "--prompt-field and --completion-field"),
        (json!({"image": WIDE, "input_ids": [5, 6, 7]}), "the model would not see"),
    ] {
        assert_mentions(&refusal(&work, record), &["some.jsonl:2", cause]);
    }
    for flags in ["--format plain", "--separator x"] {
        assert_mentions(
            &work.run(&format!("train {MODEL} --data records --dry-run {flags}")).stderr,
            &["an image needs a chat"],
        );
    }
    assert_mentions(&work.run(&format!("generate --model @llama --image {WIDE}")).stderr, &["reads only text"]);
}

#[test]
fn the_preview_has_each_image_and_the_limit_cuts_none_in_half() {
    let work = workspace();
    let asked = |content: Value| json!({"role": "user", "content": content});
    let (image, answer) = (json!([{"type": "image", "image": WIDE}]), json!({"role": "assistant", "content": "sat"}));
    work.write_records("some.jsonl", [json!({"messages": [asked("<image>".into()), answer, asked(image), answer]})]);
    let preview = |flags: &str| work.json(&format!("train {MODEL} --data some.jsonl --dry-run {flags}"));
    let whole = preview("");
    assert_mentions(&whole["preview"].to_string(), &["[50x31.png: 50 x 31, shown at 48 x 32 in 7 tiles, 28 tokens]"]);
    assert_mentions(&preview("--image-size 16")["preview"].to_string(), &["shown at 16 x 16 in 1 tile, 4 tokens"]);
    let tokens = whole["tokens"].as_u64().unwrap();
    let [near_end, near_start] = [22, 42].map(|less| preview(&format!("--max-len {}", tokens - less)));
    assert_eq!((&near_end["tokens"], &near_end["cut"]), (&near_start["tokens"], &json!(1)));
    assert!(!near_end["preview"].to_string().contains("tiles"));
}

#[test]
fn a_target_reaches_the_tower_only_by_a_name_of_its_own() {
    let work = workspace();
    for (targets, expected) in [
        ("all-linear", [14, 0, 0]),
        ("q_proj", [2, 0, 0]),
        ("q_proj,fc1,connector", [2, 1, 1]),
        ("vision_model", [0, 6, 0]),
        ("proj", [0, 0, 1]),
    ] {
        work.succeeds(&format!("train {MODEL} --data records --steps 2 --target {targets} --out out --overwrite"));
        let tensors =
            candle_core::safetensors::load(work.path("out/adapter_model.safetensors"), &candle_core::Device::Cpu);
        let names = Vec::from_iter(tensors.unwrap().into_keys().filter(|name| name.contains("lora_A")));
        let count = |module| names.iter().filter(|name| name.contains(module)).count();
        assert_eq!(["text_model", "vision_model", "connector"].map(count), expected, "{targets}");
        work.succeeds("eval --adapter out --data records");
    }
    work.write_records("late.jsonl", [json!({"prompt": "the cat?", "completion": "sat"}), question(WIDE)]);
    let flags = "--no-shuffle --batch-size 1 --steps 2 --target all-linear,connector --out late";
    work.succeeds(&format!("train {MODEL} --data late.jsonl {flags}"));
}

#[test]
fn an_adapter_remembers_how_its_images_were_shown() {
    let work = workspace();
    let captions = [(WIDE, "the cat"), (TWIN, "a dog")];
    work.write_records("captions.jsonl", captions.map(|(image, text)| json!({"file_name": image, "text": text})));
    let flags = "--image-size 16 --instruction what? --steps 80 --lr 0.02 --target all-linear,connector";
    work.succeeds(&format!("train {MODEL} --data captions.jsonl {flags} --out out"));
    assert_eq!(work.json("eval --adapter out --data captions.jsonl --generate")["exact_match"], 1.0);
    work.succeeds("merge --adapter out --out merged --dtype f32");
    for (model, (image, text)) in ["--adapter out", "--model merged"].into_iter().zip(captions) {
        assert_eq!(work.json(&format!("generate {model} --image {image}"))["text"], text);
    }
    let answers = work.json(&format!("generate --adapter out --data {WIDE} {TWIN}"));
    assert_eq!(answers, json!(captions.map(|(image, text)| json!({"file_name": image, "generated": text}))));
    fs::write(work.path("turns"), format!("what?\n/clear\n/image {TWIN}\nwhat?\n")).unwrap();
    let mut chat = work.program(LORA, &format!("chat --adapter out --image {WIDE}"));
    let said = Outcome::of(chat.stdin(fs::File::open(work.path("turns")).unwrap())).stdout;
    assert_eq!(Vec::from_iter(said.lines()), ["the cat", "a dog"]);
}

#[test]
fn preferences_and_rewards_see_the_image() {
    let work = workspace();
    let pair = |image, [chosen, rejected]: [&str; 2]| json!({"image": image, "prompt": "cat?", "chosen": chosen, "rejected": rejected});
    work.write_records("pairs.jsonl", [pair(WIDE, ["sat", "ran"]), pair(TWIN, ["ran", "sat"])]);
    // Only the image tells which answer is the better one.
    for objective in ["dpo", "orpo"] {
        let flags = format!("--objective {objective} --steps 40 --lr 0.01 --image-size 16");
        work.succeeds(&format!("train {MODEL} --data pairs.jsonl {flags} --out {objective}"));
        assert_eq!(work.json(&format!("eval --adapter {objective} --data pairs.jsonl"))["accuracy"], 1.0);
    }
    let sampled = [WIDE, TWIN].map(|image| {
        work.write_records("prompts.jsonl", [json!({"image": image, "prompt": "cat?"})]);
        let flags = "--reward regex:[a-e] --max-tokens 4 --steps 1 --out grpo --overwrite";
        work.succeeds(&format!("train {MODEL} --data prompts.jsonl {flags}"));
        metrics(&work.path("grpo"), "grad_norm")[0]
    });
    assert!(sampled[0] > 0.0 && sampled[0] != sampled[1], "{sampled:?}");
}

#[test]
fn a_saved_split_finds_its_images_and_no_output_replaces_one() {
    let work = workspace();
    let run = format!("train {MODEL} --data records/metadata.jsonl --eval-split 0.3 --steps 1 --out out --overwrite");
    work.succeeds(&format!("{run} --save-eval-split held.jsonl"));
    let loss = work.json("eval --adapter out --data held.jsonl --precision exact")["loss"].as_f64().unwrap();
    assert!((loss - metrics(&work.path("out"), "eval_loss").last().unwrap()).abs() < 1e-5);
    work.copy(work.path(WIDE), "image.jsonl");
    work.write_records("some.jsonl", [question("image.jsonl")]);
    let refused = work.run(&format!("generate {MODEL} --data some.jsonl --out image.jsonl --overwrite"));
    assert_eq!(
        (refused.status, fs::read(work.path("image.jsonl")).unwrap()),
        (Some(1), fs::read(work.path(WIDE)).unwrap())
    );
}

#[cfg(unix)]
#[test]
fn a_killed_run_ends_with_the_same_bytes_unless_an_image_has_changed() {
    let work = workspace();
    let line = |out: &str, steps: usize| {
        let flags = "--precision fast --schedule constant --warmup 0 --batch-size 3 --save-every 1 --resume";
        format!("train --model @idefics3 --data records {flags} --steps {steps} --out {out}")
    };
    let mut child = crate::killed::start_until(&work, &mut work.program(LORA, &line("broken", 1_000_000)), 3);
    child.kill().and_then(|()| child.wait()).unwrap();
    let steps = work.text("broken/metrics.jsonl").lines().count() + 4;
    work.succeeds(&line("broken", steps));
    work.succeeds(&line("whole", steps));
    assert_eq!(work.adapter("broken"), work.adapter("whole"));
    work.copy(work.path(TWIN), WIDE);
    assert_eq!(work.run(&line("broken", steps + 1)).status, Some(1));
}
