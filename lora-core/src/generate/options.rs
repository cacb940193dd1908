//! The settings of one generation.

/// How to generate. The default is greedy, through the chat template, for at most 256 tokens.
#[derive(Debug, Clone)]
pub struct GenerateOptions {
    pub(super) max_tokens: usize,
    pub(super) temperature: f64,
    pub(super) top_p: f64,
    pub(super) seed: u64,
    pub(super) raw: bool,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self { max_tokens: 256, temperature: 0.0, top_p: 1.0, seed: 0, raw: false }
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
}
