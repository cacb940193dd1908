//! Generation with the key-value cache.

use candle_core::{Device, Module, Tensor};
use lora_core::data::Tokenizer;
use lora_core::generate::{Conversation, GenerateOptions, Generation, Generator, Prompt, TextScores, word_error_rate};
use lora_core::ops::Packing;
use lora_core::{AdapterFiles, Error, LoraOps, Pass, Result, Task};
use lora_tests::fixture;
use serde_json::{Value, json};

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
    assert_mentions(run(&loaded, "a", &options().temperature(-1.0)).unwrap_err(), &["`temperature`"]);
    assert_mentions(run(&loaded, "a", &options().top_p(0.0)).unwrap_err(), &["`top_p`"]);
    assert_mentions(run(&Folder::of("mistral").load(), "a", &options()).unwrap_err(), &["no tokenizer.json"]);
    assert_mentions(run(&Folder::of("roberta").load(), "a", &options()).unwrap_err(), &["lora predict"]);
    let generator = Generator::new(&loaded.checkpoint).unwrap();
    let closed = generator.generate(&loaded.model, "a", &options(), |_| Err(Error::invalid("closed")));
    assert_eq!(closed.unwrap_err().to_string(), "closed");
}

#[test]
fn a_batch_of_many_adapters_gives_each_prompt_its_own_tokens() {
    for (family, kinds) in
        [("qwen3", ["regex", "dora", "head", "embedding"]), ("gpt2", ["regex", "dora", "head", "layers"])]
    {
        let mut loaded = Folder::of(family).load();
        for kind in kinds {
            loaded.model.load_named_adapter(kind, fixture(&format!("peft/{family}-{kind}"))).unwrap();
        }
        // Sampling shows a small change of the logits far sooner than the greedy choice does.
        let options = GenerateOptions::default().max_tokens(9).temperature(1.0).raw(true).batch_size(6);
        let asked = |index: usize| (format!("{}{index}", "the cat ".repeat(index % 4)), kinds.get(index % 5).copied());
        let prompts: Vec<_> = (0..14).map(asked).map(|(text, name)| Prompt::from(&*text).adapter(name)).collect();
        let generator = Generator::new(&loaded.checkpoint).unwrap();
        for (index, answer) in
            generator.answer_all(&loaded.model, &prompts, &options, |_| ()).unwrap().iter().enumerate()
        {
            let (text, name) = asked(index);
            loaded.model.set_adapters(&Vec::from_iter(name.map(|name| (name, 1.0)))).unwrap();
            assert_eq!(
                answer.ids(),
                run(&loaded, &text, &options.clone().seed(index as u64)).unwrap().ids(),
                "{family} {index}"
            );
        }
        let mixed = generator.answer_all(&loaded.model, &[prompts[0].clone(), "a".into()], &options, |_| ());
        assert_mentions(mixed.unwrap_err(), &["some prompts name an adapter"]);
    }
}

#[test]
fn a_stop_string_ends_the_text_and_is_never_streamed() {
    let (loaded, options) = (mistral("chatml").load(), GenerateOptions::default().max_tokens(24).temperature(1.0));
    let whole = run(&loaded, "the cat", &options).unwrap();
    let (generator, characters) = (Generator::new(&loaded.checkpoint).unwrap(), Vec::from_iter(whole.text().chars()));
    assert!(whole.is_cut() && characters.len() > 12);
    for stop in characters.windows(4).map(String::from_iter) {
        let (mut streamed, options) =
            (String::new(), options.clone().stop([&stop, &format!("{}\u{e000}", characters[0])]));
        let collect = |piece: &str| {
            streamed += piece;
            Ok(())
        };
        let answer = generator.generate(&loaded.model, "the cat", &options, collect).unwrap();
        let expected = whole.text().split(&stop).next().unwrap();
        assert_eq!((answer.text(), &*streamed, answer.is_cut()), (expected, expected, false));
    }
}

#[test]
fn a_conversation_answers_as_its_whole_chat_would_be_answered() {
    let loaded = mistral("chatml").set("config.json", "max_position_embeddings", json!(2000)).load();
    let (generator, options) = (Generator::new(&loaded.checkpoint).unwrap(), GenerateOptions::default().max_tokens(6));
    let mut conversation = Conversation::new(&generator, &loaded.model, &options.clone().system("be a cat")).unwrap();
    let mut messages = vec![json!({"role": "system", "content": "be a cat"})];
    for said in ["the cat, a dog; ".repeat(12), "and?".to_owned(), "a".to_owned()] {
        messages.push(json!({"role": "user", "content": said}));
        let fresh =
            generator.answer(&loaded.model, &Prompt::messages(json!(messages)).unwrap(), &options, |_| Ok(())).unwrap();
        let answer = conversation.say(&said, |_| Ok(())).unwrap();
        assert_eq!((answer.ids(), answer.prompt_tokens()), (fresh.ids(), fresh.prompt_tokens()));
        messages.push(json!({"role": "assistant", "content": answer.text()}));
    }
    let tools =
        Prompt::with_tools(json!(messages[..2]), json!([{"type": "function", "function": {"name": "weather"}}]));
    let refusal = generator.answer(&loaded.model, &tools.unwrap(), &options, |_| Ok(()));
    assert_mentions(refusal.unwrap_err(), &["does not show the tool", "weather"]);
}

#[test]
fn text_scores_are_those_of_rouge_score_sacrebleu_and_jiwer() {
    for line in std::fs::read_to_string(fixture("data/text_scores.jsonl")).unwrap().lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let texts = |key: &str| case[key].as_array().unwrap().iter().map(|text| text.as_str().unwrap());
        let found = TextScores::of(texts("answers").zip(texts("references")));
        let wer = word_error_rate(texts("answers").zip(texts("references")));
        for (name, value) in
            [("exact_match", found.exact_match), ("rouge_l", found.rouge_l), ("bleu", found.bleu), ("wer", wer)]
        {
            assert!((value - case[name].as_f64().unwrap()).abs() < 1e-9, "{name} is {value} for {line}");
        }
    }
}

#[test]
fn every_script_is_scored_by_its_own_words() {
    for text in ["今天港口很忙", "北京", "порт сегодня очень занят", "Το λιμάνι είναι γεμάτο", "ท่าเรือ", "आज बहुत व्यस्त है"]
    {
        let found = TextScores::of([(text, text)]);
        assert_eq!(
            [found.exact_match, found.rouge_l, found.bleu, word_error_rate([(text, text)])],
            [1.0, 1.0, 100.0, 0.0]
        );
    }
    for (answer, reference, rouge_l, wer) in [
        ("今天港口很闲", "今天，港口很忙。", 5.0 / 6.0, 1.0 / 6.0),
        ("मेरी किताब", "मेरा किताब।", 0.5, 0.5),
        ("cafe\u{301} ou the", "«Café ou thé»", 2.0 / 3.0, 1.0 / 3.0),
        ("من میروم", "من می\u{200c}روم؟", 1.0, 0.0),
    ] {
        let pair = [(answer, reference)];
        assert_eq!([TextScores::of(pair).rouge_l, word_error_rate(pair)], [rouge_l, wer], "{reference}");
    }
}
