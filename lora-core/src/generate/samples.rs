//! Several answers to each of some prompts, drawn from the model's own distribution.

use super::batch::{Batch, Event};
use super::request::Request;
use super::{GenerateOptions, Generation};
use crate::error::Result;
use crate::format::Expected;
use crate::layers::mix;
use crate::network::Model;
use crate::tasks::{AdapterChoice, Rules, SampledPrompt};
use crate::tokenizer::Tokenizer;

/// `count` answers for each prompt in turn. They depend on nothing but the model, the prompt and the seed beside it.
pub(crate) fn sample(
    model: &Model,
    tokenizer: &Tokenizer,
    prompts: &[(&SampledPrompt, u64)],
    count: usize,
) -> Result<Vec<Generation>> {
    let (mut batch, mut answers) = (Batch::new(model, prompts.len(), usize::MAX), vec![None; prompts.len() * count]);
    // Each prompt's first answer reads it, and the others find it in the cache.
    for places in [0..1, 1..count] {
        for (index, &(prompt, seed)) in prompts.iter().enumerate() {
            for place in places.clone() {
                let request = Request {
                    ids: prompt.ids.clone(),
                    images: prompt.images.clone(),
                    adapter: AdapterChoice::Active,
                    options: GenerateOptions::default()
                        .temperature(1.0)
                        .max_tokens(prompt.room)
                        .seed(mix(seed, place as u64)),
                    stop_tokens: tokenizer.stop_tokens(prompt.is_chat())?,
                    expected: Expected::after(&prompt.asked, &prompt.ids, tokenizer, false)?,
                    constraint: None,
                    encode: None,
                    rules: Rules::default(),
                };
                batch.join(index * count + place, tokenizer, request);
            }
        }
        while if places.start == 0 { batch.is_reading() } else { batch.len() > 0 } {
            for (index, event) in batch.step() {
                if let Event::Done(answer) = event {
                    answers[index] = Some(answer?);
                }
            }
        }
    }
    Ok(answers.into_iter().flatten().collect())
}
