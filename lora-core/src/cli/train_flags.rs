//! The flags of `lora train`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use super::flags::{DataFlags, DeviceFlags, ModelFlags, With};
use crate::config::LoraConfig;
use crate::error::{Error, Result};
use crate::train::{Schedule, Trainer};

const DEFAULT_RANK: usize = 16;

#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  lora train --model HuggingFaceTB/SmolLM2-135M-Instruct --data train.jsonl --out my-adapter

  See what the model will be given, with other column names:
  lora train --model MODEL --data qa.csv \\
    --prompt-field question --completion-field answer --dry-run

  Classify images from photos/CLASS/*.jpg, keeping the adapter that scores best:
  lora train --model google/vit-base-patch16-224 --data photos \\
    --eval-split 0.1 --keep-best --out my-adapter

  A long run in little memory; repeat the line to go on after a stop:
  lora train --model MODEL --data train.jsonl --out run \\
    --quantize q4_0 --checkpointing --save-every 50 --resume")]
pub(super) struct Flags {
    #[command(flatten)]
    pub(super) model: ModelFlags,
    /// JSON Lines, JSON, CSV, TSV or Parquet, or a folder of CLASS/image
    #[arg(long, value_name = "PATH")]
    pub(super) data: PathBuf,
    /// The folder for the adapter, metrics.jsonl and the loss plot
    #[arg(long, value_name = "DIR", required_unless_present = "dry_run")]
    pub(super) out: Option<PathBuf>,
    #[command(flatten)]
    pub(super) adapter: AdapterFlags,
    #[command(flatten)]
    optimiser: OptimiserFlags,
    #[command(flatten)]
    pub(super) batches: BatchFlags,
    #[command(flatten)]
    pub(super) evaluation: EvaluationFlags,
    #[command(flatten)]
    pub(super) reading: DataFlags,
    #[command(flatten)]
    pub(super) device: DeviceFlags,
    #[command(flatten)]
    run: RunFlags,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "New adapter (one from --adapter keeps its own settings)")]
pub(super) struct AdapterFlags {
    /// The rank of each layer's update [default: 16]
    #[arg(long)]
    rank: Option<usize>,
    /// The update is scaled by alpha / rank [default: twice the rank]
    #[arg(long)]
    alpha: Option<f64>,
    /// Dropout on the adapter's input [default: 0]
    #[arg(long, value_name = "SHARE")]
    dropout: Option<f32>,
    /// The layers to adapt: all-linear, or names such as q_proj,v_proj [default: the architecture's choice]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    target: Option<Vec<String>>,
    /// Also train each output's magnitude (DoRA)
    #[arg(long)]
    dora: bool,
    /// Scale by alpha / sqrt(rank) (rsLoRA)
    #[arg(long)]
    rslora: bool,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Optimiser (AdamW)")]
struct OptimiserFlags {
    /// The peak learning rate [default: 5e-4]
    #[arg(long)]
    lr: Option<f64>,
    /// How the rate changes after the warm-up [default: linear]
    #[arg(long)]
    schedule: Option<ScheduleName>,
    /// Raise the rate from zero over this many steps [default: 0]
    #[arg(long, value_name = "STEPS")]
    warmup: Option<usize>,
    /// Decoupled weight decay [default: 0]
    #[arg(long, value_name = "DECAY")]
    weight_decay: Option<f64>,
    /// The largest gradient norm; 0 is off [default: 1]
    #[arg(long, value_name = "NORM")]
    clip: Option<f64>,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum ScheduleName {
    Constant,
    Linear,
    Cosine,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Batches")]
pub(super) struct BatchFlags {
    /// Examples that go through the model at once
    #[arg(long, value_name = "N", default_value_t = 8)]
    pub(super) batch_size: usize,
    /// Batches that are added up for one step
    #[arg(long, value_name = "N", default_value_t = 1)]
    grad_accum: usize,
    /// Passes over the data [default: enough for 100 steps, at most 5]
    #[arg(long, value_name = "N")]
    epochs: Option<usize>,
    /// Steps to take, repeating the data as needed; overrides --epochs
    #[arg(long, value_name = "N")]
    steps: Option<usize>,
    /// Fixes initialisation, dropout, shuffling and --eval-split
    #[arg(long, default_value_t = 0)]
    pub(super) seed: u64,
    /// Take the examples in the file's order
    #[arg(long)]
    no_shuffle: bool,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Evaluation")]
pub(super) struct EvaluationFlags {
    /// Held-out data, scored before training and after each epoch
    #[arg(long, value_name = "PATH")]
    pub(super) eval_data: Option<PathBuf>,
    /// Hold out this share of --data instead, such as 0.1
    #[arg(long, value_name = "SHARE", conflicts_with = "eval_data")]
    pub(super) eval_split: Option<f64>,
    /// Score after this many steps rather than after each epoch
    #[arg(long, value_name = "STEPS")]
    eval_every: Option<usize>,
    /// Keep the adapter with the lowest held-out loss rather than the last
    #[arg(long)]
    pub(super) keep_best: bool,
    /// Stop after this many evaluations with no improvement
    #[arg(long, value_name = "EVALS")]
    patience: Option<usize>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Run")]
struct RunFlags {
    /// Also save after this many steps; Ctrl-C always saves
    #[arg(long, value_name = "STEPS")]
    save_every: Option<usize>,
    /// Go on from what --out holds, or start afresh if it holds nothing
    #[arg(long)]
    resume: bool,
    /// Replace the run that --out holds
    #[arg(long, conflicts_with = "resume")]
    overwrite: bool,
}

impl Flags {
    pub(super) fn trainer(&self) -> Trainer {
        let Self { optimiser, batches, evaluation, run, .. } = self;
        let schedule = optimiser.schedule.map(|name| match name {
            ScheduleName::Constant => Schedule::Constant,
            ScheduleName::Linear => Schedule::Linear,
            ScheduleName::Cosine => Schedule::Cosine,
        });
        Trainer::new()
            .with(optimiser.lr, Trainer::lr)
            .with(schedule, Trainer::schedule)
            .with(optimiser.warmup, Trainer::warmup)
            .with(optimiser.weight_decay, Trainer::weight_decay)
            .with(optimiser.clip, Trainer::clip)
            .batch_size(batches.batch_size)
            .grad_accum(batches.grad_accum)
            .with(batches.epochs, Trainer::epochs)
            .with(batches.steps, Trainer::steps)
            .seed(batches.seed)
            .shuffle(!batches.no_shuffle)
            .with(evaluation.eval_every, Trainer::eval_every)
            .keep_best(evaluation.keep_best)
            .with(evaluation.patience, Trainer::patience)
            .with(self.out.as_ref(), Trainer::out)
            .with(run.save_every, Trainer::save_every)
            .resume(run.resume)
            .overwrite(run.overwrite)
    }
}

impl AdapterFlags {
    pub(super) fn config(&self, seed: u64) -> LoraConfig {
        let rank = self.rank.unwrap_or(DEFAULT_RANK);
        LoraConfig::new(rank, self.alpha.unwrap_or(2.0 * rank as f64), self.dropout)
            .with(self.targets(), LoraConfig::targets)
            .dora(self.dora)
            .rslora(self.rslora)
            .seed(seed)
    }

    /// A flag that contradicts a loaded adapter would have no effect, so it is an error.
    pub(super) fn check_against(&self, loaded: &LoraConfig) -> Result<()> {
        let targets_of = |config: &LoraConfig| {
            let targets = config.to_json()["target_modules"].take();
            let mut names: Vec<String> = targets
                .as_array()
                .map_or_else(|| vec![targets.to_string()], |names| names.iter().map(ToString::to_string).collect());
            names.sort();
            names.join(",").replace('"', "")
        };
        let (asked, loaded_json) = (self.config(0), loaded.to_json());
        let differs = |key: &str| asked.to_json()[key] != loaded_json[key];
        let numbers = [
            ("--rank", self.rank.is_some(), "r"),
            ("--alpha", self.alpha.is_some(), "lora_alpha"),
            ("--dropout", self.dropout.is_some(), "lora_dropout"),
            ("--dora", self.dora, "use_dora"),
            ("--rslora", self.rslora, "use_rslora"),
        ];
        let clash = numbers.into_iter().find(|&(_, is_given, key)| is_given && differs(key));
        let clash = clash.map(|(flag, _, key)| (flag, format!("{key} = {}", loaded_json[key]))).or_else(|| {
            let differs = self.target.is_some() && targets_of(&asked) != targets_of(loaded);
            differs.then(|| ("--target", format!("target_modules = {}", targets_of(loaded))))
        });
        clash.map_or(Ok(()), |(flag, has)| {
            Err(Error::invalid(format!("--adapter is trained with its own config, which has {has}; leave out {flag}")))
        })
    }

    fn targets(&self) -> Option<Vec<String>> {
        self.target.as_ref().map(|names| names.iter().map(|name| name.trim().to_owned()).collect())
    }
}
