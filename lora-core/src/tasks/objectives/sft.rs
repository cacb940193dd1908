//! Supervised fine-tuning.

use lora_derive::objective;

use super::{Answers, Records, TrainingObjective};
use crate::error::Result;
use crate::network::Loss;

struct Sft;

#[objective(id = "sft")]
impl TrainingObjective for Sft {
    const RECORDS: Records = Records::Supervised;
    /// It suits every task and width. A run takes its task's own.
    const LR: f64 = 5e-4;

    fn loss(answers: &Answers<'_>) -> Result<Loss> {
        Ok(answers.cross_entropy()?.into())
    }
}
