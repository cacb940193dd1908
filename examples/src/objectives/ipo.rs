//! Identity preference optimisation (Azar et al., 2023), which stops widening a margin once that is 1 / 2β a token.

use lora_core::Result;
use lora_core::declare::*;

const BETA: Number = Number::new("beta", 0.1, "How firmly the model is held to its reference").positive();

struct Ipo;

#[objective(id = "ipo")]
impl TrainingObjective for Ipo {
    const RECORDS: Records = Records::Pairs;
    const LR: f64 = 5e-5;
    const SETTINGS: &[Number] = &[BETA];

    fn loss(answers: &Answers<'_>) -> Result<Loss> {
        let (ratios, beta) = (answers.log_ratios()?, answers.setting(BETA));
        let (chosen, rejected) = chosen_and_rejected(&(&ratios / answers.lengths()?)?)?;
        let losses = ((chosen - rejected)? - 0.5 / beta)?.sqr()?;
        let (chosen, rejected) = chosen_and_rejected(&ratios)?;
        Ok(Loss::of_pairs(&losses, &((chosen - rejected)? * beta)?)?)
    }
}
