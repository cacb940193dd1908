//! The `lora` command, for every architecture that is linked into the program.
//!
//! ```no_run
//! fn main() -> std::process::ExitCode {
//!     lora_core::cli::main()
//! }
//! ```

mod annotate;
mod arithmetic;
mod chat;
mod class_report;
mod confidence;
mod demo;
mod doctor;
mod eval;
mod eval_loss;
mod eval_text;
mod export;
mod flags;
mod generate;
mod generate_flags;
mod inspect;
mod job;
mod load;
mod memory;
mod output;
mod predict;
mod progress;
mod results;
mod serve;
mod sweep;
mod table_flags;
mod threads;
mod train;

use std::io::ErrorKind;
use std::num::NonZeroUsize;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use self::output::Output;
pub use self::progress::progress_bar;
use crate::error::{Error, Result};

/// What a shell reports for a command that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

/// Fine-tunes language, vision and speech models with LoRA. Adapters are Hugging Face PEFT's own files.
#[derive(Debug, Parser)]
#[command(
    name = "lora",
    version,
    max_term_width = 110,
    after_help = "\
Examples:
  lora demo
  lora train --model HuggingFaceTB/SmolLM2-135M-Instruct --data train.jsonl --out my-adapter
  lora generate --adapter my-adapter --prompt \"Hello\"

`lora COMMAND --help` lists a command's flags."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as one JSON value
    #[arg(long, global = true, help_heading = "General")]
    json: bool,
    /// How many processor threads to use [default: all]
    #[arg(long, global = true, value_name = "N", help_heading = "General")]
    threads: Option<NonZeroUsize>,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Fine-tune a small model on built-in data, and show an answer before and after
    Demo(demo::Flags),
    /// Train an adapter
    Train(Box<train::Flags>),
    /// Try several rates and ranks, and keep the best adapter
    Sweep(Box<sweep::Flags>),
    /// Score a data set
    Eval(Box<eval::Flags>),
    /// Answer or continue a prompt or each one in a file, or transcribe audio
    Generate(Box<generate::Flags>),
    /// Talk with a model
    Chat(chat::Flags),
    /// Serve a model and its adapters with OpenAI's API
    Serve(serve::Flags),
    /// Run a classifier, a regression, NER, question answering or a reranker
    Predict(Box<predict::Flags>),
    /// Embed texts
    Embed(Box<predict::EmbedFlags>),
    /// Write a model with its adapter merged in, for transformers
    Merge(export::MergeFlags),
    /// Write a model or an adapter as GGUF, for llama.cpp
    Export(export::ExportFlags),
    /// Make one adapter of several
    Combine(arithmetic::CombineFlags),
    /// Give an adapter another rank
    Resize(arithmetic::ResizeFlags),
    /// Make an adapter of the difference between a model and its fine-tuned copy
    Extract(arithmetic::ExtractFlags),
    /// Describe a checkpoint or an adapter
    Inspect(inspect::Flags),
    /// Add the attributes to a candle model's source
    Annotate(annotate::Flags),
    /// Check every operation's values and gradients on this machine
    Doctor(doctor::Flags),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(lora completions bash)")]
    Completions { shell: clap_complete::Shell },
}

/// Runs the command with the process's arguments. Call it first in `main`: to set the number of threads, it may
/// start the program again in the same process.
///
/// The status is 0 when done, 1 on failure, 2 for wrong usage, and 130 when training was interrupted.
pub fn main() -> ExitCode {
    crate::setting::spell_with(|name| format!("--{name}"));
    let cli = Cli::parse();
    let mut output = Output::new(cli.json);
    let outcome = threads::limit(cli.threads).and_then(|()| {
        if std::env::var_os("LORA_KERNELS")
            .is_some_and(|name| !["", "avx2", "portable", "plain"].iter().any(|known| name == *known))
        {
            output.warning("LORA_KERNELS has no effect unless it is avx2, portable or plain");
        }
        run(cli.command, &mut output)
    });
    conclude(outcome, &output)
}

/// Reports a failure, and gives the exit status.
fn conclude(outcome: Result<ExitCode>, output: &Output) -> ExitCode {
    match outcome {
        Ok(status) => status,
        // The reader has all it wants, as with `| head`.
        Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(error) => {
            output.error(&error);
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command, output: &mut Output) -> Result<ExitCode> {
    match command {
        Command::Demo(flags) => return demo::run(&flags, output),
        Command::Train(flags) => return train::run(*flags, output),
        Command::Sweep(flags) => return sweep::run(*flags, output),
        Command::Doctor(flags) => return doctor::run(&flags, output),
        Command::Eval(flags) => eval::run(&flags, output),
        Command::Generate(flags) => generate::run(&flags, output),
        Command::Chat(flags) => chat::run(&flags, output),
        Command::Serve(flags) => serve::run(&flags, output),
        Command::Predict(flags) => predict::run(&flags, output),
        Command::Embed(flags) => predict::embed(&flags, output),
        Command::Merge(flags) => export::merge(&flags, output),
        Command::Export(flags) => export::export(&flags, output),
        Command::Combine(flags) => arithmetic::combine(&flags, output),
        Command::Resize(flags) => arithmetic::resize(&flags, output),
        Command::Extract(flags) => arithmetic::extract(&flags, output),
        Command::Inspect(flags) => inspect::run(&flags, output),
        Command::Annotate(flags) => annotate::run(&flags, output),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), program_name(), &mut script);
            let script = String::from_utf8_lossy(&script);
            output.result(script.trim_end(), serde_json::json!(script))
        }
    }?;
    Ok(ExitCode::SUCCESS)
}

/// The name to show in commands, since users build this program under names of their own.
fn program_name() -> String {
    let path = std::env::args_os().next().map(std::path::PathBuf::from).unwrap_or_default();
    path.file_stem().map_or_else(|| "lora".to_owned(), |name| name.to_string_lossy().into_owned())
}

#[cfg(test)]
#[test]
fn the_flags_are_consistent() {
    let command = Cli::command();
    let flags =
        Vec::from_iter(command.get_subcommands().flat_map(|it| it.get_arguments()).filter_map(|it| it.get_long()));
    for setting in crate::setting::NAMED_IN_MESSAGES {
        assert!(flags.contains(&setting.name()), "messages name {setting}, which is no flag");
    }
    command.debug_assert();
}
