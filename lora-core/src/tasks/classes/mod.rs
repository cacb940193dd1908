//! What the tasks with a head of classes share: the classes' ids, the head, the loss and the predictions.

#[cfg(feature = "text")]
mod census;
mod head;
mod ids;
#[cfg(feature = "text")]
pub(super) mod labels;
mod saved_head;
mod task;

use std::collections::HashSet;

use candle_core::{D, Tensor};
use serde_json::{Map, Value, json};

#[cfg(feature = "text")]
pub(super) use self::census::Census;
pub(crate) use self::ids::ClassIds;
pub(super) use self::ids::normalised;
pub(crate) use self::saved_head::{check_saved_head, classes_of_checkpoint, classes_of_saved_head, task_of_adapter};
pub(crate) use self::task::task_of_checkpoint;
use super::prediction::{Answer, Prediction};
use crate::error::Result;
use crate::network::{Classified, Loss, Metrics};
use crate::ops;
use crate::terminal::with_commas;

pub(super) fn loss(logits: &Tensor, classes: Vec<u32>) -> Result<Loss> {
    let best: Vec<u32> = logits.detach().argmax(D::Minus1)?.to_vec1()?;
    let correct = best.iter().zip(&classes).filter(|(best, class)| best == class).count();
    let loss = Loss::from(ops::cross_entropy(logits, &Tensor::new(&classes[..], logits.device())?)?).correct(correct);
    Ok(Loss { classified: Some(Classified { logits: logits.clone(), truths: classes, predicted: best }), ..loss })
}

pub(super) fn describe_metrics(metrics: &Metrics) -> String {
    metrics.iter().map(|(name, share)| format!(", {name} {:.1}%", 100.0 * share)).collect()
}

/// `in 3 classes`, for the classes of some examples.
pub(super) fn describe_count(classes: impl Iterator<Item = u32>) -> String {
    match classes.collect::<HashSet<_>>().len() {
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

/// Records the classes, and the class of transformers that ends in `class_suffix`.
pub(super) fn record_head(
    config: &mut Map<String, Value>,
    labels: &[String],
    class_suffix: &str,
    problem_type: Option<&str>,
) {
    let numbered = || labels.iter().enumerate();
    config.insert("id2label".to_owned(), numbered().map(|(id, label)| (id.to_string(), json!(label))).collect());
    config.insert("label2id".to_owned(), numbered().map(|(id, label)| (label.clone(), json!(id))).collect());
    config.retain(|key, _| !["num_labels", "_num_labels", "problem_type"].contains(&key.as_str()));
    config.extend(problem_type.map(|problem_type| ("problem_type".to_owned(), problem_type.into())));
    if let Some(Value::String(class)) = config.get_mut("architectures").and_then(|classes| classes.get_mut(0)) {
        let family = class
            .rsplit_once("For")
            .map_or_else(|| class.trim_end_matches("Model").trim_end_matches("LMHead"), |(family, _)| family);
        *class = format!("{family}{class_suffix}");
    }
}
