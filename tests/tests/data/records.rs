//! The tokens, targets and loss of each kind of record.

use lora_core::data::{DataOptions, Dataset, PromptFormat};
use lora_core::prelude::*;
use lora_tests::{assert_close, random};
use serde_json::json;

use crate::support::{Folder, assert_mentions, examples, llama, outputs};

#[test]
fn tokens_and_targets_are_those_of_transformers() {
    let options = DataOptions::default().format(PromptFormat::AsWritten);
    for style in ["chatml", "headers", "brackets", "thinking", "gpt2-class", "llama-class"] {
        let loaded = Folder::of("llama").with_tokenizer(style).load();
        let open = |name| loaded.open(loaded.folder.path(name), &options).unwrap();
        let (ours, theirs) = (open("records.jsonl"), open("tokens.jsonl"));
        assert_eq!(ours.preview(20).unwrap(), theirs.preview(20).unwrap(), "{style}");
        assert_eq!(ours.fingerprint(), theirs.fingerprint(), "{style}");
    }
}

#[test]
fn a_packed_batch_has_the_loss_of_transformers() {
    let loaded = Folder::of("llama").with_tokenizer("chatml").load();
    let options = DataOptions::default().format(PromptFormat::AsWritten);
    let dataset = loaded.open(loaded.folder.path("records.jsonl"), &options).unwrap();
    assert_eq!(dataset.stats().supervised(), outputs()["targets"]);
    assert!((f64::from(loaded.loss(&dataset)) - outputs()["loss"].as_f64().unwrap()).abs() < 1e-5);
}

#[test]
fn batches_of_unequal_length_add_up_to_the_gradient_of_one() {
    let mut loaded = Folder::of("llama").with_tokenizer("chatml").load();
    loaded.model.inject(&LoraConfig::new(2, 4.0, None).seed(0)).unwrap();
    let vars = loaded.model.trainable_vars();
    vars.iter().zip(0..).for_each(|(var, seed)| var.set(&(random(var.dims(), seed) * 0.1).unwrap()).unwrap());
    let dataset = loaded.open(loaded.folder.path("records.jsonl"), &DataOptions::default()).unwrap();
    let summed = |indices: &[usize], checkpointing| {
        let batch = dataset.loss(&loaded.model, indices, checkpointing).unwrap();
        let supervised: usize = indices.iter().map(|&index| dataset.supervised(index)).sum();
        (batch.mean() * supervised as f64).unwrap().backward().unwrap()
    };
    let (whole, first, rest) = (summed(&[0, 1, 4, 7], false), summed(&[0], false), summed(&[1, 4, 7], true));
    for var in &vars {
        assert_close(&(first.get(var).unwrap() + rest.get(var).unwrap()).unwrap(), whole.get(var).unwrap(), 1e-3);
    }
}

#[test]
fn the_end_token_is_supervised_though_it_is_also_the_padding() {
    assert_eq!(llama().shown(json!({"prompt": "the cat", "completion": " sat"})), "the cat⟦ sat<|im_end|>⟧");
    assert_eq!(llama().shown(json!({"text": "a cat sat"})), "a⟦ cat sat<|im_end|>⟧");
}

#[test]
fn a_prompt_that_ends_inside_a_token_leaves_the_completion_whole() {
    let loaded = llama();
    assert_eq!(loaded.read("a.jsonl", r#"{"text": " the"}"#).tokens(0), 2);
    let glued = loaded.read_with("a.csv", "prompt,completion\n th,e cat", &DataOptions::default().separator(""));
    assert_eq!(examples(&glued.unwrap()), [" th⟦e cat<|im_end|>⟧"]);
}

#[test]
fn there_is_one_start_token_and_one_end_token() {
    let loaded = Folder::of("llama").with_tokenizer("headers").load();
    let chat = json!({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]});
    for record in [chat, json!({"text": "<|begin_of_text|>a"}), json!({"prompt": "a", "completion": "b"})] {
        assert_eq!(loaded.shown(record).matches("<|begin_of_text|>").count(), 1);
    }
    let closing = Folder::of("llama");
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        closing.write(name, std::fs::read(lora_tests::fixture("models/roberta").join(name)).unwrap());
    }
    assert_eq!(closing.load().shown(json!({"text": "the cat"})), "<s>⟦the cat</s>⟧");
}

#[test]
fn the_end_token_is_found_in_the_config_when_no_file_names_it() {
    let folder = Folder::of("gpt2");
    folder.write("tokenizer_config.json", "{}");
    assert_eq!(folder.load().shown(json!({"text": "a cat"})), "a⟦ cat<|endoftext|>⟧");
}

#[test]
fn max_len_cuts_records_and_skips_those_that_lose_their_answer() {
    let loaded = llama();
    let records = [("a", " cat"), ("a cat", " the cat the cat"), ("the cat the cat the cat", " sat")]
        .map(|(prompt, completion)| json!({"prompt": prompt, "completion": completion}));
    let options = DataOptions::default().max_len(4);
    let dataset = loaded.read_with("a.json", json!(records).to_string(), &options).unwrap();
    let expected = "2 records, 7 tokens, 4 supervised; 1 cut at 4 tokens, 1 skipped with nothing to supervise; \
                    3 tokens lost to the cut";
    assert_eq!(dataset.stats().to_string(), expected);
    assert!(loaded.loss(&dataset).is_finite());
    let error = loaded.read_with("b.jsonl", records[2].to_string(), &options).unwrap_err();
    assert_mentions(error, &["b.jsonl", "nothing to supervise", "raise `max_len`"]);
}

#[test]
fn records_are_cut_at_the_context() {
    let long = json!({"input_ids": vec![5; 2000]}).to_string();
    let dataset = llama().read_with("a.jsonl", long, &DataOptions::default().max_len(1000)).unwrap();
    assert_eq!((dataset.tokens(0), dataset.supervised(0), dataset.stats().cut()), (256, 255, 1));
}

#[test]
fn token_records_need_no_tokenizer() {
    let loaded = Folder::of("mistral").load();
    assert_eq!(loaded.shown(json!({"input_ids": [5, 6, 7]})), "5⟦ 6 7⟧");
    assert_eq!(loaded.shown(json!({"input_ids": [5, 6, 7, 8], "labels": [5, -100, 7, -100]})), "5 6⟦ 7⟧ 8");
    assert_eq!(loaded.shown(json!({"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0]})), "5⟦ 6⟧");
    assert_mentions(loaded.refusal("a.jsonl", r#"{"text": "a"}"#), &["a.jsonl:1:", "no tokenizer.json"]);
}

#[test]
fn a_label_may_differ_from_its_token() {
    let loaded = llama();
    let loss = |record: &str| loaded.loss(&loaded.read("a.jsonl", record));
    let relabelled = loss(r#"{"input_ids": [5, 6, 7], "labels": [-100, -100, 9]}"#);
    assert_eq!(relabelled, loss(r#"{"input_ids": [5, 6, 9], "labels": [-100, -100, 9]}"#));
    assert_ne!(relabelled, loss(r#"{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}"#));
}

#[test]
fn alpaca_records_are_chats_where_there_is_a_template() {
    let record = json!({"instruction": "Add.", "input": "1 2", "output": "3", "text": "unused"});
    let chat = "<|im_start|>user\nAdd.\n\n1 2<|im_end|>\n<|im_start|>assistant\n⟦3<|im_end|>⟧\n";
    assert_eq!(llama().shown(record.clone()), chat);
    let plain = Folder::of("gpt2").load();
    assert_eq!(plain.shown(record), "Add.\n\n1 2\n\n⟦3<|endoftext|>⟧");
    assert_eq!(plain.shown(json!({"instruction": "Hi", "input": "", "output": "Yo"})), "Hi\n\n⟦Yo<|endoftext|>⟧");
}

#[test]
fn field_flags_map_other_names() {
    let loaded = llama();
    let file = r#"{"q": "b", "a": " cat", "text": "other"}"#;
    let preview = |options| loaded.read_with("a.jsonl", file, &options).unwrap().preview(1).unwrap();
    assert_mentions(preview(DataOptions::default().prompt_field("q").completion_field("A")), &["b⟦ cat<|im_end|>⟧"]);
    assert_mentions(preview(DataOptions::default().text_field("q")), &["b⟦<|im_end|>⟧"]);
}

#[test]
fn a_split_is_seeded_and_shares_out_every_example() {
    let loaded = llama();
    let text: String = (2..22).map(|length| json!({"input_ids": vec![5; length]}).to_string() + "\n").collect();
    let all = Dataset::from_text("memory", &text, &loaded.model, &loaded.checkpoint, &DataOptions::default()).unwrap();
    let lengths = |part: &Dataset| Vec::from_iter((0..part.len()).map(|index| part.tokens(index)));
    let (train, held_out) = all.split(0.25, 1).unwrap();
    assert_eq!((train.len(), held_out.len()), (15, 5));
    assert!(lengths(&train).is_sorted());
    let mut together = [lengths(&train), lengths(&held_out)].concat();
    together.sort_unstable();
    assert_eq!(together, lengths(&all));
    assert_eq!(all.split(0.25, 1).unwrap().1.fingerprint(), held_out.fingerprint());
    assert_ne!(all.split(0.25, 2).unwrap().1.fingerprint(), held_out.fingerprint());
    assert_eq!(all.split(0.001, 1).unwrap().1.len(), 1);
    assert_mentions(all.split(f64::NAN, 1).unwrap_err(), &["between 0 and 1"]);
}

/// Saved runs hold this number, so it must never change.
#[test]
fn the_fingerprint_is_fixed() {
    assert_eq!(llama().read("a.jsonl", r#"{"input_ids": [5, 6, 7]}"#).fingerprint(), 0x8737_0733_f9ea_a15f);
}

#[test]
fn many_records_keep_their_order_and_their_line_numbers() {
    let loaded = llama();
    let mut lines: Vec<String> = (0..5000).map(|row| json!({"input_ids": vec![5; 2 + row % 3]}).to_string()).collect();
    let dataset = loaded.read("a.jsonl", lines.join("\n"));
    assert!(dataset.len() == 5000 && (0..5000).all(|row| dataset.tokens(row) == 2 + row % 3));
    lines[3999] = r#"{"input_ids": [5, 320]}"#.to_owned();
    assert_mentions(loaded.refusal("a.jsonl", lines.join("\n")), &["a.jsonl:4000:"]);
}
