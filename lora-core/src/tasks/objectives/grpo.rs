//! GRPO's loss, as TRL's default `dapo` has it for one update on each set of answers.

use candle_core::{Device, Tensor};
use lora_derive::objective;

use super::groups::REWARD;
use super::{Answers, Records, TrainingObjective};
use crate::error::Result;
use crate::network::Loss;
use crate::tasks::metric::Metric;
use crate::tasks::number::Number;

const BETA: Number = Number::new("beta", 0.0, super::dpo::BETA.help).not_negative();
/// Keeps the advantages of nearly equal rewards small.
const SPREAD_FLOOR: f64 = 1e-4;

struct Grpo;

#[objective(id = "grpo")]
impl TrainingObjective for Grpo {
    const RECORDS: Records = Records::Sampled;
    const LR: f64 = 2e-4;
    const BATCH_SIZE: usize = 1;
    const SETTINGS: &[Number] = &[BETA];
    const METRICS: &[Metric] = &[Metric::number(REWARD, 3)];

    fn loss(answers: &Answers<'_>) -> Result<Loss> {
        let (beta, tokens) = (answers.setting(BETA), answers.token_count());
        let mut advantages = Vec::from_iter(answers.verdicts().flat_map(advantages));
        // An answer with no advantage has no gradient, unless the reference pulls at it.
        let matters = |advantage: &f64| *advantage != 0.0 || beta > 0.0;
        let Some(answers) = answers.only(advantages.iter().map(matters)) else {
            return Ok(Loss::mean_over(answers.zero_loss()?, tokens));
        };
        advantages.retain(matters);

        let policy = answers.log_probs()?;
        let now = policy.tokens()?;
        let mut terms = policy.spread(&Tensor::new(advantages, &Device::Cpu)?)?.neg()?;
        if beta > 0.0 {
            let gap = (answers.reference_log_probs()?.tokens()? - &now)?;
            terms = (terms + (((gap.exp()? - gap)? - 1.0)? * beta)?)?;
        }
        // The ratio to the policy that sampled the answers is 1, but has a gradient.
        let ratios = (&now - now.detach())?.exp()?;
        Ok(Loss::mean_over(((ratios * terms)?.sum_all()? / tokens as f64)?, tokens))
    }
}

/// An answer with no reward is left out of the comparison.
fn advantages(rewards: &[Option<f64>]) -> impl Iterator<Item = f64> {
    let given = || rewards.iter().flatten();
    let (count, first) = (given().count() as f64, given().next().unwrap_or(&0.0));
    // Summed from the first, so that equal rewards have exactly that mean.
    let mean = first + given().map(|reward| reward - first).sum::<f64>() / count;
    let spread = (given().map(|reward| (reward - mean).powi(2)).sum::<f64>() / (count - 1.0).max(1.0)).sqrt();
    rewards.iter().map(move |reward| reward.map_or(0.0, |reward| (reward - mean) / (spread + SPREAD_FLOOR)))
}
