//! Answers that a model has just written, with their rewards.

use candle_core::Tensor;

use super::answers::{Answers, Judged};
use super::objective::ObjectiveEntry;
use crate::error::Result;
use crate::network::Loss;
use crate::ops::grad_enabled;
use crate::tasks::example::Sequence;
use crate::tasks::sampling::SampledPrompt;

pub(super) const REWARD: &str = "reward";

/// A prompt's sampled answers, each with the token that ended it.
pub(crate) struct Group<'a> {
    pub(crate) prompt: &'a SampledPrompt,
    pub(crate) answers: Vec<Vec<u32>>,
    /// `None` leaves an answer out of the comparison.
    pub(crate) rewards: Vec<Option<f64>>,
}

impl ObjectiveEntry {
    /// The loss of `groups`, which take the place of the records in `answers`. Without gradients, that of rewards is
    /// minus their mean instead, which is lower for a better model.
    pub(crate) fn loss_of_groups(&self, groups: &[Group<'_>], answers: Answers<'_>) -> Result<Loss> {
        let (mut rewards, mut lengths, mut ties) = (Vec::new(), Vec::new(), Vec::new());
        for group in groups {
            let given = Vec::from_iter(
                group.answers.iter().zip(&group.rewards).filter_map(|(it, reward)| Some((it, (*reward)?))),
            );
            rewards.extend(given.iter().map(|(_, reward)| reward));
            lengths.extend(given.iter().map(|(answer, _)| answer.len() as f64));
            ties.extend(vec![f64::from(given.iter().all(|(_, reward)| *reward == given[0].1)); given.len()]);
        }
        if self.needs_teacher {
            lengths = groups.iter().flat_map(|group| &group.answers).map(|answer| answer.len() as f64).collect();
        }
        let loss = if grad_enabled() || self.needs_teacher {
            // A batch with no reward at all teaches as little as one of ties.
            ties.resize(ties.len().max(usize::from(!self.needs_teacher)), 1.0);
            let judged = |Group { prompt, answers, rewards }: &Group<'_>| Judged {
                key: None,
                sequences: answers
                    .iter()
                    .map(|answer| Sequence::answering(&prompt.ids, answer).with_images(&prompt.images))
                    .collect(),
                verdicts: rewards.clone(),
            };
            self.loss(&Answers { records: groups.iter().map(judged).collect(), ..answers })?
        } else {
            let mean = -rewards.iter().sum::<f64>() / rewards.len().max(1) as f64;
            Loss::mean_over(Tensor::new(mean as f32, answers.model.device())?, rewards.len())
        };
        let tokens = groups.iter().map(|it| it.prompt.ids.len() + it.answers.iter().map(Vec::len).sum::<usize>()).sum();
        Ok(loss.tokens(tokens).metric_of(REWARD, rewards).metric_of("answer_tokens", lengths).metric_of("tied", ties))
    }
}
