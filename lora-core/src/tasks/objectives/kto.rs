//! Kahneman-Tversky optimisation (Ethayarajh et al., 2024).

use candle_core::{Device, Tensor};
use lora_derive::objective;

use super::dpo::BETA;
use super::{Answers, Records, TrainingObjective};
use crate::error::Result;
use crate::network::{ACCURACY, Loss, MARGIN, Metrics};
use crate::ops::{log_sigmoid, no_grad};
use crate::tasks::number::Number;

/// The mean reward of the good answers, and of the bad ones.
const REWARDS: [(&str, f64); 2] = [("reward_good", 1.0), ("reward_bad", -1.0)];

struct Kto;

#[objective(id = "kto")]
impl TrainingObjective for Kto {
    const RECORDS: Records = Records::Marked;
    const LR: f64 = 5e-5;
    const SETTINGS: &[Number] = &[BETA];

    fn loss(answers: &Answers<'_>) -> Result<Loss> {
        // How far the model has moved from the reference, on answers that it has no reason to favour.
        let kl = match answers.mismatched() {
            Some(others) => no_grad(|| others.log_ratios())?.mean_all()?.to_scalar::<f64>()?.max(0.0),
            None => 0.0,
        };
        let marks = Vec::from_iter(answers.verdicts().map(|own| if own == [Some(1.0)] { 1.0 } else { -1.0 }));
        let (beta, signs) = (answers.setting(BETA), Tensor::new(&marks[..], &Device::Cpu)?);
        let rewards = (answers.log_ratios()? * beta)?;
        let losses = log_sigmoid(&((beta * kl - &rewards)? * &signs)?)?.exp()?;

        let loss = Loss::from(losses.mean_all()?).metric(ACCURACY, &(&rewards * signs)?.gt(0.0)?)?;
        let rewards = rewards.to_vec1::<f64>()?;
        let of_sign = |sign| rewards.iter().zip(&marks).filter(|(_, mark)| **mark == sign).map(|(&it, _)| it).collect();
        let loss = loss.metric_of("kl", vec![kl; marks.len()]);
        Ok(REWARDS.into_iter().fold(loss, |loss, (name, sign)| loss.metric_of(name, of_sign(sign))))
    }

    fn conclude(metrics: &mut Metrics) {
        if let [Some(good), Some(bad)] = REWARDS.map(|(name, _)| metrics.get(name).copied()) {
            metrics.insert(MARGIN.to_owned(), good - bad);
        }
    }
}
