//! Direct preference optimisation (Rafailov et al., 2023).

use lora_derive::objective;

use super::{Answers, Records, TrainingObjective, chosen_and_rejected};
use crate::error::Result;
use crate::network::Loss;
use crate::ops::log_sigmoid;
use crate::tasks::number::Number;

pub(super) const BETA: Number = Number::new("beta", 0.1, "How firmly the model is held to its reference").positive();

struct Dpo;

#[objective(id = "dpo")]
impl TrainingObjective for Dpo {
    const RECORDS: Records = Records::Pairs;
    const LR: f64 = 4e-4;
    const SETTINGS: &[Number] = &[BETA];

    fn loss(answers: &Answers<'_>) -> Result<Loss> {
        let (chosen, rejected) = chosen_and_rejected(&answers.log_ratios()?)?;
        let margins = ((chosen - rejected)? * answers.setting(BETA))?;
        Ok(Loss::of_pairs(&log_sigmoid(&margins)?.neg()?, &margins)?)
    }
}
