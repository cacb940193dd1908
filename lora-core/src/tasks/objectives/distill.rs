//! Knowledge distillation (Hinton et al., 2015), on the data's answers or on the student's own (Agarwal et al., 2024).

use lora_derive::objective;

use super::{Answers, Records, TrainingObjective};
use crate::error::Result;
use crate::network::Loss;
use crate::ops::Divergence;
use crate::tasks::metric::Metric;
use crate::tasks::number::Number;

struct Distill;

#[objective(id = "distill")]
impl TrainingObjective for Distill {
    const RECORDS: Records = Records::Supervised;
    const LR: f64 = 2e-3;
    const NEEDS_TEACHER: bool = true;
    const METRICS: &[Metric] = &[];

    fn loss(answers: &Answers<'_>) -> Result<Loss> {
        Ok(answers.divergence(Divergence::Forward)?.into())
    }
}

struct OnPolicy;

#[objective(id = "distill-on-policy")]
impl TrainingObjective for OnPolicy {
    const RECORDS: Records = Records::Sampled;
    const LR: f64 = 1e-3;
    const NEEDS_TEACHER: bool = true;
    // Each token has its own signal, so answers need not be compared with each other.
    const SETTINGS: &[Number] =
        &[Number::new("generations", 1.0, "The answers that are sampled for each prompt").whole(1, 256)];
    const METRICS: &[Metric] = &[Metric::number("answer_tokens", 1)];

    fn loss(answers: &Answers<'_>) -> Result<Loss> {
        Ok(Loss::mean_over(answers.divergence(Divergence::Reverse)?, answers.token_count()))
    }
}
