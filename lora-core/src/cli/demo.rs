//! `lora demo`: teaches a small chat model to answer like a pirate.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use serde_json::json;

use super::flags::{DeviceFlags, With};
use super::load::load;
use super::output::Output;
use super::{INTERRUPTED, program_name};
use crate::config::LoraConfig;
use crate::data::{DataOptions, Dataset};
use crate::error::Result;
use crate::generate::{GenerateOptions, Generator};
use crate::model::LoraOps;
use crate::network::Model;
use crate::outputs::Outputs;
use crate::runs::{Job, open};
use crate::terminal::shell_word;
use crate::train::{Ending, Trainer};

/// A question and its answer on each line, with a tab between them. A language model wrote them.
const CHATS: &str = include_str!("demo.tsv");

/// Not among the chats, so the answer shows what was learnt and not what was memorised.
const QUESTION: &str = "How do I make a cup of tea?";
const ANSWER_TOKENS: usize = 60;

#[derive(Debug, Args)]
#[command(after_help = "Examples:\n  lora demo\n  lora demo --out pirate")]
pub(super) struct Flags {
    /// Keep the adapter in this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Replace the run that --out holds
    #[arg(long, requires = "out")]
    overwrite: bool,
    /// The chat model to teach
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: PathBuf,
    /// Steps to take
    #[arg(long, value_name = "N", default_value_t = 48)]
    steps: usize,
    #[command(flatten)]
    device: DeviceFlags,
}

pub(super) fn run(flags: &Flags, output: &Output) -> Result<ExitCode> {
    let trainer = Trainer::new().lr(1e-3).warmup(2).batch_size(4).steps(flags.steps);
    let trainer = trainer.with(flags.out.as_ref(), Trainer::out).overwrite(flags.overwrite);
    trainer.check_settings(false)?;
    output.note("Demo", "fetching a small model, to teach it to answer like a pirate");
    let files = open(Some(&flags.model), None, None)?;
    let trainer = trainer.sparing(&files, Outputs::default());
    trainer.check(false)?;
    let mut model = load(&files, flags.device.load_options()?, output)?;
    let dataset = Dataset::from_text("the demo's chats", &chats(), &model, &files.checkpoint, &DataOptions::default())?;
    let generator = Generator::new(&files.checkpoint)?;
    let answer = |model: &Model, heading: &str| {
        output.piece(&format!("\n{heading}\n> {QUESTION}\n"))?;
        let options = GenerateOptions::default().max_tokens(ANSWER_TOKENS);
        let answer = generator.generate(model, QUESTION, &options, |piece| output.piece(piece))?;
        output.piece(if answer.ids().len() < ANSWER_TOKENS { "\n\n" } else { "...\n\n" }).map(|()| answer)
    };

    let before = answer(&model, "Before training")?;
    model.inject(&LoraConfig::new(16, 32.0, None).seed(0))?;
    let mut job = Job {
        trainer,
        model,
        dataset,
        held_out: None,
        rewards: Vec::new(),
        checkpointing: flags.device.checkpointing,
        probes: None,
    };
    job.describe(&files.checkpoint, output)?;
    if job.train_showing(output)?.ending() == Ending::Interrupted {
        return Ok(ExitCode::from(INTERRUPTED));
    }
    let after = answer(&job.model, "After training")?;

    let program = program_name();
    if let Some(out) = flags.out.as_ref().map(shell_word) {
        output.note("Saved", &out);
        output.note("Try", format!("{program} generate --adapter {out} --prompt TEXT"));
    }
    output.note("Next", format!("{program} train --model MODEL --data YOUR_FILE --out DIR"));
    output.json(json!({ "prompt": QUESTION, "before": before.text(), "after": after.text() }))?;
    Ok(ExitCode::SUCCESS)
}

/// The chats as JSON Lines.
fn chats() -> String {
    let chat = |(question, answer)| {
        let turns =
            [("user", question), ("assistant", answer)].map(|(role, text)| json!({ "role": role, "content": text }));
        format!("{}\n", json!({ "messages": turns }))
    };
    CHATS.lines().filter_map(|line| line.split_once('\t')).map(chat).collect()
}
