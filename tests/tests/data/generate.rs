//! Generation with the key-value cache.

use candle_core::{Device, Module, Tensor};
use lora_core::data::Tokenizer;
use lora_core::generate::{GenerateOptions, Generation, Generator};
use lora_core::ops::Packing;
use lora_core::{Error, Pass, Result, Task};
use serde_json::json;

use crate::support::{Folder, Loaded, assert_mentions, outputs};

fn mistral(style: &str) -> Folder {
    Folder::of("mistral").with_tokenizer(style)
}

fn run(loaded: &Loaded, prompt: &str, options: &GenerateOptions) -> Result<Generation> {
    Generator::new(&loaded.checkpoint)?.generate(&loaded.model, prompt, options, |_| Ok(()))
}

fn greedy(case: &str) -> Vec<u32> {
    serde_json::from_value(outputs()["greedy"][case].clone()).unwrap()
}

#[test]
fn greedy_tokens_are_those_of_transformers() {
    for style in ["chatml", "brackets"] {
        let loaded = mistral(style).load();
        for (mode, raw) in [("raw", true), ("chat", false)] {
            let generation = run(&loaded, "the cat", &GenerateOptions::default().max_tokens(24).raw(raw)).unwrap();
            assert_eq!(generation.ids(), greedy(&format!("{style} {mode}")), "{style} {mode}");
        }
    }
}

#[test]
fn a_long_prompt_read_in_pieces_gives_the_token_of_one_pass() {
    let loaded = Folder::of("qwen3").set("config.json", "max_position_embeddings", json!(2000)).load();
    let prompt = "the cat, a dog; ".repeat(100);
    let ids = Tokenizer::from_checkpoint(&loaded.checkpoint).unwrap().unwrap().encode(&prompt, true).unwrap();
    assert!(ids.len() > 512);
    let Task::CausalLm(decoder) = loaded.model.task() else { panic!("not a decoder") };
    let pass = Pass::new(Packing::new([ids.len()]));
    let hidden = decoder.hidden_states(&Tensor::new(&*ids, &Device::Cpu).unwrap(), &pass).unwrap();
    let best = decoder.head().forward(&hidden).unwrap().argmax(1).unwrap().to_vec1::<u32>().unwrap();
    let generation = run(&loaded, &prompt, &GenerateOptions::default().max_tokens(1).raw(true)).unwrap();
    assert_eq!(generation.ids(), &best[ids.len() - 1..]);
}

#[test]
fn streamed_pieces_make_up_the_text_though_tokens_split_characters() {
    let loaded = mistral("chatml").load();
    let (generator, tokenizer) =
        (Generator::new(&loaded.checkpoint).unwrap(), Tokenizer::from_checkpoint(&loaded.checkpoint));
    let (tokenizer, mut split_characters) = (tokenizer.unwrap().unwrap(), 0);
    for seed in 0..4 {
        let mut pieces = Vec::new();
        let options = GenerateOptions::default().max_tokens(60).temperature(2.0).seed(seed);
        let collect = |piece: &str| {
            pieces.push(piece.to_owned());
            Ok(())
        };
        let generation = generator.generate(&loaded.model, "a", &options, collect).unwrap();
        assert_eq!(pieces.concat(), generation.text());
        assert_eq!(generation.text(), tokenizer.decode(generation.ids(), true).unwrap());
        split_characters += generation.text().chars().filter(|&c| !c.is_ascii() && c != '\u{fffd}').count();
    }
    assert!(split_characters > 0);
}

#[test]
fn a_seed_fixes_the_sampled_text() {
    let loaded = mistral("chatml").load();
    let options = GenerateOptions::default().max_tokens(12).temperature(1.0).top_p(0.9);
    let sample = |seed| run(&loaded, "a", &options.clone().seed(seed)).unwrap().ids().to_vec();
    assert_eq!(sample(1), sample(1));
    assert_ne!(sample(1), sample(2));
}

#[test]
fn each_kind_of_stop_token_ends_the_text() {
    let expected = greedy("chatml raw");
    let stop = *expected.iter().find(|&&id| id != expected[0]).unwrap();
    let before = expected.split(|&id| id == stop).next().unwrap();
    let options = GenerateOptions::default().raw(true);
    let listed = mistral("chatml").set("generation_config.json", "eos_token_id", json!([2, stop])).load();
    assert_eq!(run(&listed, "the cat", &options).unwrap().ids(), before);
    let in_config = mistral("chatml").set("config.json", "eos_token_id", json!(stop));
    in_config.write("generation_config.json", "{}");
    assert_eq!(run(&in_config.load(), "the cat", &options).unwrap().ids(), before);
}

#[test]
fn the_context_bounds_the_prompt_and_the_text() {
    let loaded = mistral("chatml").set("config.json", "max_position_embeddings", json!(8)).load();
    let options = GenerateOptions::default().raw(true);
    let prompt = Tokenizer::from_checkpoint(&loaded.checkpoint).unwrap().unwrap().encode("the cat", true).unwrap();
    assert_eq!(run(&loaded, "the cat", &options).unwrap().ids(), &greedy("chatml raw")[..8 - prompt.len()]);
    assert_mentions(run(&loaded, "12345678", &options).unwrap_err(), &["8 tokens", "context of 8"]);
}

#[test]
fn wrong_requests_say_the_fix() {
    let (loaded, options) = (mistral("chatml").load(), GenerateOptions::default);
    assert_mentions(run(&loaded, "a", &options().temperature(-1.0)).unwrap_err(), &["--temperature"]);
    assert_mentions(run(&loaded, "a", &options().top_p(0.0)).unwrap_err(), &["--top-p"]);
    assert_mentions(run(&Folder::of("mistral").load(), "a", &options()).unwrap_err(), &["no tokenizer.json"]);
    assert_mentions(run(&Folder::of("roberta").load(), "a", &options()).unwrap_err(), &["lora predict"]);
    let generator = Generator::new(&loaded.checkpoint).unwrap();
    let closed = generator.generate(&loaded.model, "a", &options(), |_| Err(Error::invalid("closed")));
    assert_eq!(closed.unwrap_err().to_string(), "closed");
}
