//! Answers one prompt with the base model and with each of several adapters, on threads that share one copy of the base.
//!
//! `cargo run --release --example serve_adapters -- HuggingFaceTB/SmolLM2-135M-Instruct "Who are you?" adapter-a adapter-b`

use lora_core::checkpoint::{Checkpoint, LoadOptions};
use lora_core::generate::{GenerateOptions, Generator};
use lora_core::prelude::*;
use lora_core::{ArchRegistry, Error, Result};
use lora_models as _;

fn main() -> Result<()> {
    let [model, prompt, adapters @ ..] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err(Error::invalid("usage: serve_adapters MODEL PROMPT ADAPTER..."));
    };
    let checkpoint = Checkpoint::open(model)?;
    let mut model = ArchRegistry::linked()?.load(&checkpoint, &LoadOptions::default())?;
    for adapter in adapters {
        model.load_named_adapter(adapter, adapter)?;
    }
    let generator = Generator::new(&checkpoint)?;

    let answer = |adapter: Option<&String>| -> Result<String> {
        // A clone copies no weights, and switching it leaves the other requests alone.
        let mut own = model.clone();
        match adapter {
            Some(name) => own.set_adapter(name)?,
            None => own.disable_adapters()?,
        }
        let options = GenerateOptions::default().max_tokens(40).temperature(0.0);
        let generation = generator.generate(&own, prompt, &options, |_| Ok(()))?;
        Ok(format!("{}: {}", adapter.map_or("base", String::as_str), generation.text()))
    };
    std::thread::scope(|scope| {
        let requests = [None].into_iter().chain(adapters.iter().map(Some));
        let threads: Vec<_> = requests.map(|adapter| scope.spawn(move || answer(adapter))).collect();
        for thread in threads {
            println!("{}", thread.join().map_err(|_| Error::invalid("a request's thread panicked"))??);
        }
        Ok(())
    })
}
