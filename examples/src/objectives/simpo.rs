//! Simple preference optimisation (Meng et al., 2024), which needs no reference model.

use lora_core::Result;
use lora_core::declare::*;

const BETA: Number = Number::new("beta", 2.0, "What turns an answer's mean log-probability into its reward").positive();
const GAMMA: Number = Number::new("simpo-gamma", 0.5, "The margin by which the chosen reward is to win").not_negative();
const ALPHA: Number = Number::new("cpo-alpha", 0.0, "The weight of the chosen answers' supervised loss").not_negative();

struct Simpo;

#[objective(id = "simpo")]
impl TrainingObjective for Simpo {
    const RECORDS: Records = Records::Pairs;
    const LR: f64 = 5e-5;
    const SETTINGS: &[Number] = &[BETA, GAMMA, ALPHA];

    fn loss(answers: &Answers<'_>) -> Result<Loss> {
        let log_probs = answers.log_probs()?;
        let (chosen, rejected) = chosen_and_rejected(&log_probs.means()?)?;
        let margins = ((chosen - rejected)? * answers.setting(BETA))?;
        let losses = log_sigmoid(&(&margins - answers.setting(GAMMA))?)?.neg()?;

        let ((sums, _), (lengths, _)) =
            (chosen_and_rejected(&log_probs.sums()?)?, chosen_and_rejected(&log_probs.lengths()?)?);
        let supervised = (sums.sum_all()? / lengths.sum_all()?)?.neg()?;
        Ok(Loss::of_pairs(&losses.broadcast_add(&(supervised * answers.setting(ALPHA))?)?, &margins)?)
    }
}
