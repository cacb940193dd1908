//! Teaches a vision model the classes of a folder of `CLASS/image`, and keeps the adapter that scores best.
//!
//! `cargo run --release --example finetune_vit -- google/vit-base-patch16-224 photos my-adapter`

use lora_core::checkpoint::{Checkpoint, LoadOptions};
use lora_core::data::{self, DataOptions, Dataset};
use lora_core::prelude::*;
use lora_core::train::{Examples, Trainer};
use lora_core::{ArchRegistry, Error, Result};
use lora_models as _;

fn main() -> Result<()> {
    let [model, folder, out] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err(Error::invalid("usage: finetune_vit MODEL FOLDER OUT"));
    };
    let (checkpoint, options) = (Checkpoint::open(model)?, DataOptions::default());
    let new_head = LoadOptions::default().labels(data::labels(folder, &options)?);
    let mut model = ArchRegistry::linked()?.load(&checkpoint, &new_head)?;
    let (images, held_out) = Dataset::load(folder, &model, &checkpoint, &options)?.split(0.2, 0)?;
    println!("{}", model.inject(&LoraConfig::new(16, 32.0, None).targets(["query", "value"]).seed(0))?);

    let [images, held_out] = [&images, &held_out].map(|dataset| Examples::from_dataset(dataset, false));
    let trainer = Trainer::new().lr(2e-3).epochs(3).keep_best(true).out(out);
    trainer.train_with_eval(&mut model, &images, &held_out, |step| {
        if let Some(accuracy) = step.eval_accuracy() {
            println!("step {}/{}: accuracy {:.1}%", step.number(), step.total(), 100.0 * accuracy);
        }
    })?;
    Ok(())
}
