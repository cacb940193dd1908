//! The flags of the commands that generate text.

use std::path::{Path, PathBuf};

use crate::checkpoint::read_json;
use crate::outputs::Outputs;
use clap::Args;
use serde_json::Value;

use super::flags::{With, unescaped};
use super::output::Output;
use crate::error::{Error, Result};
use crate::generate::GenerateOptions;

#[derive(Debug, Args, Default, PartialEq)]
#[command(next_help_heading = "Generation")]
pub(super) struct GenerateFlags {
    /// The system prompt; '' for none [default: the one that the adapter was trained with]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(super) system: Option<String>,
    /// Continue the prompt as it is, with no chat template or separator
    #[arg(long, conflicts_with_all = ["chat-template", "system"])]
    raw: bool,
    /// Stop after this many new tokens [default: 256; in eval, at least twice the longest reference]
    #[arg(long, value_name = "N")]
    pub(super) max_tokens: Option<usize>,
    /// End the text before this string; \n and \t are understood. Any number
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = unescaped)]
    stop: Vec<String>,
    /// Higher is more varied; 0 is greedy [default: 0]
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
    /// Sample only from the likeliest tokens that make up this share [default: 1]
    #[arg(long, value_name = "SHARE")]
    top_p: Option<f64>,
    /// Sample only from this many likeliest tokens [default: all]
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Above 1, makes tokens that have come before less likely [default: the model's, or 1]
    #[arg(long, value_name = "FACTOR")]
    repetition_penalty: Option<f64>,
    /// Give only answers that fit the JSON schema in this file
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
    /// Fixes the sampling [default: 0]
    #[arg(long)]
    seed: Option<u64>,
}

impl GenerateFlags {
    /// With only those of its flags that also shape a loss.
    pub(super) fn for_scoring(&self, max_tokens: Option<usize>) -> Self {
        Self { max_tokens, system: self.system.clone(), ..Self::default() }
    }

    /// Those that keep off its files.
    pub(super) fn outputs(&self) -> Outputs {
        let mut outputs = Outputs::default();
        outputs.protect(&self.json_schema, "the JSON schema");
        outputs
    }

    pub(super) fn options(&self, batch_size: Option<usize>, output: &Output) -> Result<GenerateOptions> {
        let options = GenerateOptions::default()
            .raw(self.raw)
            .stop(&self.stop)
            .with(self.system.as_ref(), GenerateOptions::system)
            .with(self.max_tokens, GenerateOptions::max_tokens)
            .with(self.temperature, GenerateOptions::temperature)
            .with(self.top_p, GenerateOptions::top_p)
            .with(self.top_k, GenerateOptions::top_k)
            .with(self.repetition_penalty, GenerateOptions::repetition_penalty)
            .with(self.seed, GenerateOptions::seed)
            .with(self.json_schema.as_deref().map(schema).transpose()?, GenerateOptions::json_schema)
            .with(batch_size, GenerateOptions::batch_size);
        options.check()?;
        let is_greedy = self.temperature.is_none_or(|temperature| temperature == 0.0);
        let sampling =
            [("--top-p", self.top_p.is_some()), ("--top-k", self.top_k.is_some()), ("--seed", self.seed.is_some())];
        for (flag, _) in sampling.into_iter().filter(|&(_, is_given)| is_given && is_greedy) {
            output.warning(format!("{flag} has no effect without --temperature"));
        }
        Ok(options)
    }
}

/// The file may also have it in one of the envelopes of OpenAI's `response_format`.
fn schema(file: &Path) -> Result<Value> {
    let whole = read_json(file)?;
    let named = whole.get("json_schema").unwrap_or(&whole);
    let schema = named.get("schema").filter(|_| named["properties"].is_null()).unwrap_or(named);
    let keywords = ["type", "properties", "$ref", "enum", "const", "anyOf", "oneOf", "allOf", "items"];
    // Any object is a schema, so an example of an answer would allow every answer.
    match keywords.iter().any(|keyword| schema.get(keyword).is_some()) {
        true => Ok(schema.clone()),
        false => {
            Err(Error::file(file, r#"is no JSON schema; write one such as {"type": "object", "properties": {..}}"#))
        }
    }
}
