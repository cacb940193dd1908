//! The flags of preferences and rewards.

use std::time::Duration;

use clap::Args;

use super::flags::With;
use super::output::Output;
use crate::data::{DataOptions, Dataset, Objective};
use crate::error::{Error, Result};
use crate::network::Model;
use crate::train::{Examples, Reward};

#[derive(Debug, Args)]
#[command(next_help_heading = "Preferences and rewards")]
pub(super) struct ObjectiveFlags {
    /// Learn from right answers (sft), from pairs (dpo), from answers marked good or bad (kto), or from rewards (grpo)
    /// [default: grpo with a --reward, or else what the records' fields say]
    #[arg(long, value_parser = clap::builder::TypedValueParser::try_map(clap::builder::PossibleValuesParser::new(Objective::ids()), |id| id.parse::<Objective>()))]
    objective: Option<Objective>,
    /// How firmly the model is held to its reference [default: 0.1; for grpo, 0]
    #[arg(long)]
    beta: Option<f64>,
    /// equals:FIELD, regex:PATTERN, json, or program:COMMAND, which reads and writes JSON Lines. Several are added up
    #[arg(long, value_name = "REWARD")]
    reward: Vec<String>,
    /// The answers that grpo samples for each prompt [default: 8]
    #[arg(long, value_name = "N")]
    generations: Option<usize>,
    /// How long a reward's program may take for one batch [default: 60]
    #[arg(long, value_name = "SECONDS")]
    reward_timeout: Option<f64>,
}

impl ObjectiveFlags {
    fn objective(&self) -> Option<Objective> {
        self.objective.or((!self.reward.is_empty()).then_some(Objective::Grpo))
    }

    pub(super) fn is_grpo(&self) -> bool {
        self.objective() == Some(Objective::Grpo)
    }

    pub(super) fn added_to(&self, options: DataOptions) -> DataOptions {
        options
            .with(self.objective(), DataOptions::objective)
            .with(self.beta, DataOptions::beta)
            .with(self.generations, DataOptions::generations)
    }

    pub(super) fn rewards(&self) -> Result<Vec<Reward<'static>>> {
        if !self.is_grpo() && (!self.reward.is_empty() || self.reward_timeout.is_some()) {
            return Err(Error::invalid("--reward and --reward-timeout are for --objective grpo"));
        }
        let bad =
            |seconds| Error::invalid(format!("--reward-timeout must be a number of seconds above 0, not {seconds}"));
        let duration =
            |seconds| Duration::try_from_secs_f64(seconds).ok().filter(|it| !it.is_zero()).ok_or_else(|| bad(seconds));
        let timeout = self.reward_timeout.map(duration).transpose()?;
        self.reward.iter().map(|spec| Ok(Reward::parse(spec)?.with(timeout, Reward::timeout))).collect()
    }
}

pub(super) fn examples<'a>(
    dataset: &'a Dataset,
    rewards: &'a [Reward<'_>],
    checkpointing: bool,
) -> Result<Examples<'a, Model>> {
    match dataset.objective() {
        Objective::Grpo => Examples::from_rewards(dataset, rewards, checkpointing),
        _ => Ok(Examples::from_dataset(dataset, checkpointing)),
    }
}

/// Says what the data was taken for, unless that is supervised training.
pub(super) fn note(dataset: &Dataset, output: &Output) {
    if let [(_, objective), settings @ ..] = &dataset.settings()[..] {
        let settings = String::from_iter(settings.iter().map(|(name, value)| format!(", {name} {value}")));
        output.note("Objective", format!("{objective}{settings}"));
    }
}
