//! What the tasks with a head of classes share: the labels of records, the loss and the predictions.

mod census;
pub(super) mod labels;

use std::collections::HashSet;

use candle_core::{D, Tensor};

pub(super) use self::census::Census;
use super::example::Example;
use super::metric::Metric;
use super::prediction::{Answer, Prediction};
use crate::error::Result;
use crate::network::{Classified, F1, Loss};
use crate::ops;
use crate::terminal::with_commas;

pub(super) const METRICS: &[Metric] = &[Metric::ACCURACY, Metric::share(F1)];

pub(super) fn loss(logits: &Tensor, classes: Vec<u32>) -> Result<Loss> {
    let best: Vec<u32> = logits.detach().argmax(D::Minus1)?.to_vec1()?;
    let correct = best.iter().zip(&classes).filter(|(best, class)| best == class).count();
    let loss = Loss::from(ops::cross_entropy(logits, &Tensor::new(&classes[..], logits.device())?)?).correct(correct);
    Ok(Loss { classified: Some(Classified { logits: logits.clone(), truths: classes, predicted: best }), ..loss })
}

/// `in 3 classes`, for the classes of some examples.
pub(super) fn describe_count(examples: &[&Example<u32>]) -> String {
    match examples.iter().map(|example| example.target).collect::<HashSet<_>>().len() {
        1 => "in 1 class".to_owned(),
        count => format!("in {} classes", with_commas(count)),
    }
}

pub(super) fn prediction(logits: Vec<f32>, labels: &[String]) -> Prediction {
    let best = best(&logits);
    Prediction::new(Answer::Class(labels.get(best).cloned().unwrap_or_else(|| format!("LABEL_{best}"))), logits)
}

/// The first place of the highest logit.
pub(super) fn best(logits: &[f32]) -> usize {
    (0..logits.len()).rev().max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap_or(0)
}
