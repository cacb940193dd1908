//! Tokenizers in all their files, and the tokens at the joints of a record.

use std::fs;

use lora_core::checkpoint::Checkpoint;
use lora_core::data::{DataOptions, Tokenizer};
use lora_tests::fixture;
use serde_json::{Value, json};

use crate::support::{Folder, assert_warns, examples, llama, read_json};

fn tokenizer_of(folder: &Folder) -> Tokenizer {
    Tokenizer::from_checkpoint(&Checkpoint::open(folder.path("")).unwrap()).unwrap().unwrap()
}

#[test]
fn every_kind_of_vocabulary_gives_the_ids_of_transformers() {
    for style in fs::read_dir(fixture("data/vocabularies")).unwrap().map(|entry| entry.unwrap().file_name()) {
        let folder = Folder::of("mistral").with(&format!("data/vocabularies/{}", style.display()));
        for (text, ids) in read_json(&folder.path("ids.json")).as_object().unwrap() {
            assert_eq!(Value::from(tokenizer_of(&folder).encode(text, true).unwrap()), *ids, "{style:?}: {text:?}");
        }
    }
}

#[test]
fn an_adapter_may_bring_its_vocabulary_in_the_older_files() {
    let checkpoint =
        Checkpoint::open(fixture("models/llama")).unwrap().with_tokenizer_of(fixture("data/vocabularies/llama"));
    let ids = Tokenizer::from_checkpoint(&checkpoint.unwrap()).unwrap().unwrap().encode("the cat sat on the mat", true);
    assert_eq!(
        Value::from(ids.unwrap()),
        read_json(&fixture("data/vocabularies/llama/ids.json"))["the cat sat on the mat"]
    );
}

#[test]
fn a_completion_gains_no_space_and_a_prompt_no_end_token() {
    for folder in [Folder::of("llama").with_vocabulary("llama"), Folder::of("llama").with_vocabulary("listed")] {
        let loaded = folder.load();
        let shown = |prompt, completion| loaded.shown(json!({"prompt": prompt, "completion": completion}));
        assert_eq!(shown("the cat\n", "sat"), "<s> the cat\n⟦sat</s>⟧");
        assert_eq!(shown("the cat", " sat"), "<s> the cat⟦ sat</s>⟧");
        assert_eq!(loaded.shown(json!({"text": "the cat"})), "<s>⟦ the cat</s>⟧");
    }
    let spaced = Folder::of("gpt2").set("tokenizer_config.json", "tokenizer_class", "GPT2Tokenizer".into());
    let spaced = spaced.set("tokenizer_config.json", "add_prefix_space", true.into()).load();
    assert_eq!(spaced.shown(json!({"prompt": "a\n", "completion": "cat"})), " a\n⟦cat<|endoftext|>⟧");
}

#[test]
fn a_long_text_is_tokenised_in_pieces_that_add_up_to_the_whole() {
    for folder in [Folder::of("llama"), Folder::of("llama").with_vocabulary("llama")] {
        let tokenizer = tokenizer_of(&folder);
        let ids = |copies: usize| tokenizer.encode(&["the cat,  é"; 24_000][..copies].join(" "), false).unwrap();
        let (one, two) = (ids(1), ids(2));
        assert!(ids(24_000) == [one.clone(), two[one.len()..].repeat(23_999)].concat());
    }
}

#[test]
fn chunks_learn_each_token_of_a_long_text_once() {
    let text = "the cat sat on the mat, and the dog ran. ".repeat(4);
    for (folder, start) in
        [(Folder::of("llama"), ""), (Folder::of("llama").with_tokenizer("headers"), "<|begin_of_text|>")]
    {
        let (loaded, options) = (folder.load(), DataOptions::default().max_len(16));
        let whole = loaded.read("a.jsonl", json!({"text": text}).to_string());
        let learnt =
            |examples: Vec<String>| String::from_iter(examples.iter().map(|it| it.split(['⟦', '⟧']).nth(1).unwrap()));
        for (name, content, options) in [
            ("a.txt", text.clone(), options.clone()),
            ("a.MD", text.clone(), options.clone()),
            ("a.jsonl", json!({"text": text}).to_string(), options.clone().chunk(true)),
        ] {
            let chunks = loaded.read_with(name, content, &options).unwrap();
            assert!(chunks.len() > 3 && (0..chunks.len()).all(|index| chunks.tokens(index) <= 16));
            assert!(examples(&chunks).iter().all(|example| example.starts_with(start)));
            assert_eq!(learnt(examples(&chunks)), learnt(examples(&whole)));
            assert_warns(&chunks, &[]);
        }
        let cut = loaded.read_with("a.jsonl", json!({"text": text}).to_string(), &options).unwrap();
        assert_eq!((cut.len(), cut.stats().lost_tokens()), (1, whole.tokens(0) - 16));
        assert_warns(&cut, &[&["a.jsonl:1: cut at the limit of 16 tokens", "`chunk`"]]);
    }
}

#[test]
fn prose_that_looks_like_a_table_or_json_stays_prose() {
    let loaded = llama();
    for text in [
        "Text, images and video.\nMore follows\n",
        "| text | label |\n|---|---|\n| a | b |\n",
        "{braces} open it\n",
        "[A link](b)\n",
    ] {
        assert_eq!(examples(&loaded.read("a.md", text))[0].replace(['⟦', '⟧'], ""), format!("{text}<|im_end|>"));
    }
    assert_eq!(loaded.read("a.txt", "{\"text\": \"a cat\"}\n{\"text\": \"a dog\"}\n").len(), 2);
}

#[test]
fn an_end_token_that_the_base_never_trained_is_found() {
    use lora_core::prelude::*;

    let (folder, record) = (Folder::of("llama"), r#"{"prompt": "a\n", "completion": "cat"}"#);
    let sound = llama();
    assert_eq!(sound.read("a.jsonl", record).untrained_end_tokens(&sound.model).unwrap(), [0; 0]);

    // Rows 1 and 2 become the same, as those of unused tokens are.
    let path = folder.path("model.safetensors");
    let mut tensors = candle_core::safetensors::load(&path, &candle_core::Device::Cpu).unwrap();
    for table in tensors.values_mut().filter(|tensor| tensor.dims().first() == Some(&320)) {
        *table = table.slice_assign(&[2..3, 0..table.dim(1).unwrap()], &table.narrow(0, 1, 1).unwrap()).unwrap();
    }
    candle_core::safetensors::save(&tensors, path).unwrap();
    let mut loaded = folder.load();
    let dataset = loaded.read("a.jsonl", record);
    assert_eq!(dataset.untrained_end_tokens(&loaded.model).unwrap(), [2]);
    loaded.model.inject(&LoraConfig::new(2, 4.0, None).targets(["all-linear", "lm_head"])).unwrap();
    assert_eq!(dataset.untrained_end_tokens(&loaded.model).unwrap(), [0; 0]);
}
