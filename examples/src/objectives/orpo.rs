//! Odds ratio preference optimisation (Hong et al., 2024): supervised training that also lowers the rejected answer's odds.

use candle_core::Tensor;
use lora_core::Result;
use lora_core::declare::*;

const BETA: Number = Number::new("beta", 0.1, "The weight of the odds ratio beside the supervised loss").positive();
/// Keeps the odds of a certain answer finite.
const LEAST_DOUBT: f64 = 1e-12;

struct Orpo;

#[objective(id = "orpo")]
impl TrainingObjective for Orpo {
    const RECORDS: Records = Records::Pairs;
    const LR: f64 = 2e-4;
    const SETTINGS: &[Number] = &[BETA];

    fn loss(answers: &Answers<'_>) -> Result<Loss> {
        let (prompts, own) = answers.log_probs_with_prompts()?;
        // As in TRL, the supervised loss covers the prompt too.
        let of_chosen = |values: Tensor| Ok::<_, lora_core::Error>(chosen_and_rejected(&values)?.0.sum_all()?);
        let supervised = (of_chosen((prompts.sums()? + own.sums()?)?)?
            / of_chosen((prompts.lengths()? + own.lengths()?)?)?)?
        .neg()?;

        let (means, beta) = (own.means()?, answers.setting(BETA));
        let (chosen, rejected) = chosen_and_rejected(&(&means - (1.0 + LEAST_DOUBT - means.exp()?)?.log()?)?)?;
        let losses = supervised.broadcast_sub(&(log_sigmoid(&(chosen - rejected)?)? * beta)?)?;
        let (chosen, rejected) = chosen_and_rejected(&means)?;
        Ok(Loss::of_pairs(&losses, &((chosen - rejected)? * beta)?)?)
    }
}
