//! The flags of `lora train`.

use std::path::PathBuf;

use clap::Args;

use super::flags::{DATA_HELP, DataFlags, DeviceFlags, ModelFlags, With};
use super::objective_flags::ObjectiveFlags;
use crate::config::LoraConfig;
use crate::error::{Error, Result};
use crate::train::{SettingFlags, Trainer};

const DEFAULT_RANK: usize = 16;

#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  lora train --model HuggingFaceTB/SmolLM2-135M-Instruct --data train.jsonl --out my-adapter

  See what the model will be given, with other column names:
  lora train --model MODEL --data qa.csv \\
    --prompt-field question --completion-field answer --dry-run

  Classify images from photos/CLASS/*.jpg, keeping the adapter that scores best:
  lora train --model VISION_MODEL --data photos \\
    --eval-split 0.1 --keep-best --out my-adapter

  Go on from a supervised adapter with preferences, or with a reward:
  lora train --adapter my-adapter --data chosen-and-rejected.jsonl --out preferred
  lora train --adapter my-adapter --data prompts.jsonl --reward json --max-tokens 64 --out strict

  A long run in little memory, and going on with it after a stop:
  lora train --model MODEL --data train.jsonl --out run --quantize q4_0 --checkpointing
  lora train --resume --out run

  The same run at another rate:
  lora train --config run/run.toml --lr 1e-3 --out faster")]
#[command(mut_arg("model", |model| model.required_unless_present_any(["config", "resume"])))]
pub(super) struct Flags {
    #[command(flatten)]
    pub(super) model: ModelFlags,
    #[arg(long, value_name = "PATH", required_unless_present_any = ["config", "resume"], num_args = 1.., help = DATA_HELP)]
    pub(super) data: Vec<PathBuf>,
    /// The folder for the adapter, metrics.jsonl and the loss plot
    #[arg(long, value_name = "DIR", required_unless_present_any = ["dry_run", "config"])]
    pub(super) out: Option<PathBuf>,
    /// Take the settings from a run.toml; flags override it
    #[arg(long, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,
    /// Weigh a classifier's loss by class: balanced, or as in spam=5,ham=1
    #[arg(long, value_name = "WEIGHTS")]
    pub(super) class_weights: Option<String>,
    /// Also apply the dropout that the model's config asks for, as transformers does
    #[arg(long)]
    pub(super) base_dropout: bool,
    /// Show a random part of each training image
    #[arg(long)]
    pub(super) random_crop: bool,
    /// Mirror half of the training images
    #[arg(long)]
    pub(super) random_flip: bool,
    #[command(flatten)]
    pub(super) adapter: AdapterFlags,
    #[command(flatten)]
    pub(super) objective: ObjectiveFlags,
    /// The most tokens of a sampled answer [default: 512]
    #[arg(long, value_name = "N", help_heading = "Preferences and rewards")]
    pub(super) max_tokens: Option<usize>,
    #[command(flatten)]
    pub(super) settings: SettingFlags,
    #[command(flatten)]
    pub(super) evaluation: EvaluationFlags,
    #[command(flatten)]
    pub(super) reading: DataFlags,
    #[command(flatten)]
    pub(super) device: DeviceFlags,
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
    /// Make each of these one token, and train its rows in the embedding and the head, such as '<|user|>,<|end|>'
    #[arg(long, value_name = "TOKENS", value_delimiter = ',', allow_hyphen_values = true)]
    pub(super) add_tokens: Option<Vec<String>>,
    /// Also train each output's magnitude (DoRA)
    #[arg(long)]
    dora: bool,
    /// Scale by alpha / sqrt(rank) (rsLoRA)
    #[arg(long)]
    rslora: bool,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Evaluation")]
pub(super) struct EvaluationFlags {
    /// Data that is not trained on, scored before training and after each epoch
    #[arg(long, value_name = "PATH", num_args = 1.., display_order = 0)]
    pub(super) eval_data: Vec<PathBuf>,
    /// Hold out this share of --data instead, such as 0.1
    #[arg(long, value_name = "SHARE", conflicts_with = "eval_data", display_order = 0)]
    pub(super) eval_split: Option<f64>,
    /// Write the records that --eval-split holds out to this file, for `eval`
    #[arg(long, value_name = "FILE", display_order = 0)]
    pub(super) save_eval_split: Option<PathBuf>,
}

impl Flags {
    pub(super) fn trainer(&self) -> Trainer {
        self.settings.applied_to(Trainer::new()).with(self.out.as_ref(), Trainer::out)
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
    pub(super) fn check_against(&self, loaded: &LoraConfig, tokens: &[u32]) -> Result<()> {
        if !tokens.iter().all(|id| loaded.trainable_tokens.iter().any(|(_, ids)| ids.contains(id))) {
            return Err(Error::invalid(
                "--adapter is trained with its own config, which lacks these tokens; leave out --add-tokens, or merge it first",
            ));
        }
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
