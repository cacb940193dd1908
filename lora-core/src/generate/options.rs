//! The settings of one generation.

use crate::error::{Error, Result};
use crate::format::Demands;
use crate::setting::{BATCH_SIZE, REPETITION_PENALTY, STOP, TEMPERATURE, TOP_P};

const MOST_STOPS: usize = 16;
const MOST_STOP_BYTES: usize = 256;

/// How to generate. The default is greedy, for at most 256 tokens, and asks the way that the adapter was
/// trained. With no adapter, or one that does not say, it asks through the chat template.
#[derive(Debug, Clone)]
pub struct GenerateOptions {
    pub(crate) max_tokens: usize,
    pub(super) temperature: f64,
    pub(super) top_p: f64,
    pub(super) seed: u64,
    pub(super) raw: bool,
    pub(super) top_k: usize,
    pub(super) repetition_penalty: Option<f64>,
    /// OpenAI's: for a token that the answer has at all, and for each time that it has it.
    pub(crate) presence_and_frequency_penalty: [f32; 2],
    pub(super) stops: Vec<String>,
    pub(super) system: Option<String>,
    pub(super) batch_size: usize,
    pub(crate) demands: Demands,
    /// What is added to the logits of some tokens.
    pub(crate) logit_bias: Vec<(u32, f32)>,
    /// With this, each token comes with its log-probability, and with those of so many likeliest ones.
    pub(crate) top_log_probs: Option<usize>,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self {
            max_tokens: 256,
            temperature: 0.0,
            top_p: 1.0,
            seed: 0,
            raw: false,
            top_k: 0,
            repetition_penalty: None,
            presence_and_frequency_penalty: [0.0; 2],
            stops: Vec::new(),
            system: None,
            batch_size: 16,
            demands: Demands::default(),
            logit_bias: Vec::new(),
            top_log_probs: None,
        }
    }
}

impl GenerateOptions {
    /// Stops after this many new tokens.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// Samples from `softmax(logits / temperature)`. Zero always takes the likeliest token.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature, ..self }
    }

    /// Samples only from the fewest likeliest tokens whose probabilities add up to `top_p`.
    pub fn top_p(self, top_p: f64) -> Self {
        Self { top_p, ..self }
    }

    /// Fixes the sampling: the same seed gives the same text.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Continues the prompt as it is, without the chat template. A model that has none is always run this way.
    pub fn raw(self, raw: bool) -> Self {
        Self { raw, ..self }
    }

    /// Samples only from this many likeliest tokens. Zero is all of them.
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Makes the tokens of the prompt and of the answer so far less likely, as transformers does. 1 is off. Default:
    /// that of the model's `generation_config.json`.
    pub fn repetition_penalty(self, penalty: f64) -> Self {
        Self { repetition_penalty: Some(penalty), ..self }
    }

    /// Ends the text just before the first of these strings.
    pub fn stop(self, strings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { stops: strings.into_iter().map(Into::into).collect(), ..self }
    }

    /// The system prompt of chats that have none. Default: the one that the adapter was trained with. Empty is none.
    pub fn system(self, system: impl Into<String>) -> Self {
        Self { system: Some(system.into()), ..self }
    }

    /// Gives only answers that fit this JSON schema, unless the token limit cuts them. Reasoning stays free.
    pub fn json_schema(mut self, schema: serde_json::Value) -> Self {
        self.demands.schema = Some(schema);
        self
    }

    /// How many prompts are answered at once. Default: 16.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let &Self { temperature, top_p, .. } = self;
        let penalty = self.repetition_penalty.unwrap_or(1.0);
        let is_stop = |stop: &String| (1..=MOST_STOP_BYTES).contains(&stop.len());
        let (setting, fault) = match () {
            () if !(temperature >= 0.0 && temperature.is_finite()) => {
                (TEMPERATURE, format!("must be 0 or more, not {temperature}"))
            }
            () if !(top_p > 0.0 && top_p <= 1.0) => (TOP_P, format!("must be above 0 and at most 1, not {top_p}")),
            () if !(0.01..=100.0).contains(&penalty) => {
                (REPETITION_PENALTY, format!("must be from 0.01 to 100, not {penalty}"))
            }
            () if self.stops.len() > MOST_STOPS || !self.stops.iter().all(is_stop) => {
                (STOP, format!("takes up to {MOST_STOPS} strings, each of 1 to {MOST_STOP_BYTES} bytes"))
            }
            () if self.batch_size == 0 => (BATCH_SIZE, "must be at least 1".to_owned()),
            () => return Ok(()),
        };
        Err(Error::setting(setting, fault))
    }
}
