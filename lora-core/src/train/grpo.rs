//! Examples whose answers the model writes as it trains.

use std::rc::Rc;

use super::examples::{Examples, Occasion};
use super::reward::{Answer, Reward};
use crate::error::{Error, Result};
use crate::generate::sample;
use crate::layers::mix;
use crate::network::Model;
use crate::setting::{BETA, REWARD};
use crate::tasks::{Dataset, Group, Reference};
use crate::tokenizer::Tokenizer;

impl<'a> Examples<'a, Model> {
    /// GRPO: each batch samples answers to its prompts, and learns from how they differ in the sum of `rewards`.
    ///
    /// `prompts` must have been read with [`Objective::Grpo`](crate::data::Objective::Grpo). When such examples are
    /// scored, the loss is minus the mean reward. Prompts that were read with a teacher need no rewards.
    pub fn from_rewards(prompts: &'a Dataset, rewards: &'a [Reward<'_>], checkpointing: bool) -> Result<Self> {
        let no_prompts =
            || Error::invalid("rewards need data that was read with `DataOptions::objective(Objective::Grpo)`");
        let (sampling, members) = prompts.prompts().ok_or_else(no_prompts)?;
        let is_taught = prompts.objective().needs_teacher();
        if rewards.is_empty() && !is_taught {
            return Err(Error::invalid(format!(
                "GRPO needs a reward; pass {REWARD} equals:FIELD, regex:PATTERN, json, model:ADAPTER or program:COMMAND"
            )));
        }
        for reward in rewards {
            members.iter().try_for_each(|&member| reward.check(&sampling.prompts[member]))?;
        }
        let (tokenizer, reference) = (Tokenizer::required(&sampling.checkpoint)?, Rc::<Reference>::default());
        let (start, count) = (reference.clone(), sampling.generations);
        let examples = Self::with_loss(prompts.len(), move |model, indices, Occasion { key, .. }| {
            let seeded = Vec::from_iter(
                indices.iter().map(|&index| (&sampling.prompts[members[index]], mix(key, index as u64))),
            );
            let asked = seeded.iter().flat_map(|&(prompt, _)| std::iter::repeat_n(prompt, count));
            let written = sample(model, &tokenizer, &seeded, count)?;
            let answers = Vec::from_iter(asked.zip(written).map(|(prompt, generation)| Answer { prompt, generation }));
            // As in TRL, an answer has no sum only if none of the rewards judges it.
            let mut sums = vec![None; answers.len()];
            for reward in rewards {
                for (sum, reward) in sums.iter_mut().zip(reward.score(&answers)?) {
                    *sum = reward.map(|reward| sum.unwrap_or(0.0) + reward).or(*sum);
                }
            }
            let groups = answers.chunks(count).zip(sums.chunks(count)).map(|(answers, rewards)| Group {
                prompt: answers[0].prompt,
                answers: answers.iter().map(Answer::ids).collect(),
                rewards: rewards.to_vec(),
            });
            prompts.loss_of_groups(&reference, model, &Vec::from_iter(groups), checkpointing)
        });
        let is_free = is_taught || prompts.numbers().any(|number| number == (BETA, 0.0));
        let mut examples = examples.described_by(prompts, (!is_free).then_some(start));
        let specs = Vec::from_iter(rewards.iter().filter_map(|reward| reward.spec.as_deref()));
        examples.settings.extend((!specs.is_empty()).then(|| (REWARD, specs.join(" + "))));
        Ok(examples)
    }
}
