//! GRPO's loss, as TRL's default `dapo` has it for one update on each set of answers.

use candle_core::{DType, Tensor};

use crate::error::Result;
use crate::model::LoraOps;
use crate::network::{Loss, Metrics, Model};
use crate::ops::grad_enabled;
use crate::tasks::next_token::LogProbs;
use crate::tasks::reference::Reference;
use crate::tasks::sequences::Sequence;

pub(super) const REWARD: &str = "reward";
const TIED: &str = "tied";
/// Keeps the advantages of nearly equal rewards small.
const SPREAD_FLOOR: f64 = 1e-4;

/// A prompt's sampled answers, each with the token that ended it.
pub(crate) struct Group<'a> {
    pub(crate) prompt: &'a [u32],
    pub(crate) answers: Vec<Vec<u32>>,
    /// `None` leaves an answer out of the comparison.
    pub(crate) rewards: Vec<Option<f64>>,
}

impl Group<'_> {
    fn advantages(&self) -> impl Iterator<Item = f64> {
        let rewards = || self.rewards.iter().flatten();
        let (count, first) = (rewards().count() as f64, rewards().next().unwrap_or(&0.0));
        // Summed from the first, so that equal rewards have exactly that mean.
        let mean = first + rewards().map(|reward| reward - first).sum::<f64>() / count;
        let spread = (rewards().map(|reward| (reward - mean).powi(2)).sum::<f64>() / (count - 1.0).max(1.0)).sqrt();
        self.rewards.iter().map(move |reward| reward.map_or(0.0, |reward| (reward - mean) / (spread + SPREAD_FLOOR)))
    }
}

/// The sums over the answers that have a reward, and how many those are.
fn metrics(groups: &[Group<'_>]) -> (Metrics, usize) {
    let (mut rewards, mut tokens, mut tied, mut count) = (0.0, 0, 0, 0);
    for group in groups {
        let is_tied = group.advantages().all(|it| it == 0.0);
        for (answer, reward) in group.answers.iter().zip(&group.rewards) {
            let Some(reward) = reward else { continue };
            (rewards, tokens) = (rewards + reward, tokens + answer.len());
            (tied, count) = (tied + usize::from(is_tied), count + 1);
        }
    }
    let sums = [(REWARD, rewards), ("answer_tokens", tokens as f64), (TIED, tied as f64)];
    (sums.map(|(name, sum)| (name.to_owned(), sum)).into(), count)
}

/// The mean over all tokens of the answers. Without gradients it is minus the mean reward instead, which is lower for
/// a better model.
pub(crate) fn group_loss(
    model: &Model,
    groups: &[Group<'_>],
    (reference, beta): (&Reference, f64),
    checkpointing: bool,
) -> Result<Loss> {
    let answers = || groups.iter().flat_map(|group| group.answers.iter().map(|answer| (group.prompt, answer)));
    let length: usize = answers().map(|(_, answer)| answer.len()).sum();
    let tokens = length + groups.iter().map(|group| group.prompt.len()).sum::<usize>();
    let (metrics, count) = metrics(groups);
    if !grad_enabled() {
        let mean = Tensor::new((-metrics[REWARD] / count.max(1) as f64) as f32, model.device())?;
        return Ok(Loss { metrics, ..Loss::mean_over(mean, count).tokens(tokens) });
    }
    // A batch with no reward at all teaches as little as one of ties, and its tokens count all the same.
    let (metrics, count) = if count == 0 { ([(TIED.to_owned(), 1.0)].into(), 1) } else { (metrics, count) };
    // An answer with no advantage has no gradient, unless the reference pulls at it.
    let all = answers()
        .zip(groups.iter().flat_map(Group::advantages))
        .filter(|&(_, advantage)| advantage != 0.0 || beta > 0.0);
    let (sequences, advantages): (Vec<_>, Vec<_>) =
        all.map(|((prompt, answer), it)| (Sequence::answering(prompt, answer), it)).unzip();
    let mean = if sequences.is_empty() {
        zero_with_gradients(model)?
    } else {
        let before = (beta > 0.0)
            .then(|| reference.run(model, |start| LogProbs::of(start, &sequences, false)?.values()))
            .transpose()?;
        let policy = LogProbs::of(model, &sequences, checkpointing)?;
        let (now, mut total, mut slopes) = (policy.values()?, 0.0, Vec::new());
        for ((advantage, now), before) in
            policy.spread(&advantages).into_iter().zip(&now).zip(before.as_ref().unwrap_or(&now))
        {
            // The estimate of the divergence is weighted by the probability ratio, which is 1 but has a gradient.
            let gap = before - now;
            total += beta * (gap.exp_m1() - gap) - advantage;
            slopes.push((-advantage - beta * gap) / length as f64);
        }
        policy.loss(total / length as f64, &slopes)?
    };
    Ok(Loss { weight: Some(length as f64), metrics, ..Loss::mean_over(mean, count).tokens(tokens) })
}

/// AdamW takes a step on gradients of zero, and none on missing ones.
fn zero_with_gradients(model: &Model) -> Result<Tensor> {
    let mut sums = vec![Tensor::zeros((), DType::F32, model.device())?];
    for variable in model.trainable_vars() {
        sums.push(variable.sum_all()?);
    }
    // Times the number zero, candle would pass no gradient on.
    Ok((Tensor::stack(&sums, 0)?.sum_all()? * &sums[0])?)
}
