//! Fine-tunes a language model, and answers a prompt with it.
//!
//! `cargo run --release --example finetune_llama -- HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl my-adapter`

use lora_core::checkpoint::{Checkpoint, LoadOptions};
use lora_core::data::{DataOptions, Dataset};
use lora_core::generate::{GenerateOptions, Generator};
use lora_core::prelude::*;
use lora_core::train::{Examples, Trainer};
use lora_core::{ArchRegistry, Error, Result};
use lora_models as _;

fn main() -> Result<()> {
    let [model, data, out] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err(Error::invalid("usage: finetune_llama MODEL DATA OUT"));
    };
    let checkpoint = Checkpoint::open(model)?;
    let mut model = ArchRegistry::linked()?.load(&checkpoint, &LoadOptions::default())?;
    let dataset = Dataset::load(data, &model, &checkpoint, &DataOptions::default().max_len(1024))?;
    println!("{}", model.inject(&LoraConfig::new(16, 32.0, Some(0.05)).seed(0))?);

    let trainer = Trainer::new().lr(5e-4).epochs(1).out(out).save_every(50).resume(true);
    trainer.train(&mut model, &Examples::from_dataset(&dataset, false), |step| {
        println!("step {}/{}: loss {:.4}", step.number(), step.total(), step.loss());
    })?;

    let options = GenerateOptions::default().max_tokens(60);
    let answer = Generator::new(&checkpoint)?.generate(&model, "Tell me about yourself.", &options, |_| Ok(()))?;
    println!("{}", answer.text());
    Ok(())
}
