//! Reads `config.json`, refusing values that are absurd or that no model here implements.

use candle_nn::Activation;
use lora_core::checkpoint::Checkpoint;
use lora_core::{Loader, Result};
use serde_json::Value;

/// Far above any real size, and low enough that the product of two cannot overflow.
const MAX_SIZE: usize = 1 << 24;

#[derive(Clone, Copy)]
pub(crate) struct Settings<'a>(pub(crate) &'a Checkpoint);

impl Settings<'_> {
    /// The settings of `needed` that are not stated, and with no `model_type` also those of `defaulted`.
    ///
    /// A config that names its type may leave out what has transformers' default. Without that, it would be a guess.
    pub(crate) fn unknown(self, needed: &[&str], defaulted: &[&str]) -> Vec<String> {
        let defaulted = if self.0.model_type().is_some() { &[] } else { defaulted };
        needed.iter().chain(defaulted).filter(|key| !self.is_stated(key)).map(|&key| key.to_owned()).collect()
    }

    /// Whether the config has `key`, even as null.
    pub(crate) fn is_stated(self, key: &str) -> bool {
        self.0.config().is_some_and(|config| config.get(key).or(config["text_config"].get(key)).is_some())
    }

    pub(crate) fn optional_size(self, key: &str) -> Result<Option<usize>> {
        self.0.setting(key)?.map(|size| self.in_range(key, size)).transpose()
    }

    pub(crate) fn size(self, key: &str) -> Result<usize> {
        self.optional_size(key)?.ok_or_else(|| self.0.setting_error(key, "is missing"))
    }

    pub(crate) fn size_or(self, key: &str, default: usize) -> Result<usize> {
        self.in_range(key, self.0.setting(key)?.unwrap_or(default))
    }

    /// A size that a dimension of `tensor` also tells.
    pub(crate) fn size_from(self, key: &str, tensor: &str, dimension: usize) -> Result<usize> {
        self.size_or(key, self.0.shape(tensor).and_then(|shape| shape.get(dimension).copied()).unwrap_or(0))
    }

    /// The number of blocks, whose tensors are named `<prefix>.<index>.<tensor>`.
    pub(crate) fn depth(self, key: &str, prefix: &str, tensor: &str) -> Result<usize> {
        let present = (0..).take_while(|index| self.0.shape(&format!("{prefix}.{index}.{tensor}")).is_some());
        let present = present.count();
        match self.size_or(key, present)? {
            depth if depth <= present => Ok(depth),
            depth => Err(self.0.setting_error(key, format!("is {depth}, but {prefix}.{present}.{tensor} is missing"))),
        }
    }

    /// A number of heads, which must divide `total`.
    pub(crate) fn divisor(self, key: &str, total: usize) -> Result<usize> {
        match self.size(key)? {
            count if total.is_multiple_of(count) => Ok(count),
            count => Err(self.0.setting_error(key, format!("is {count}, which does not divide {total}"))),
        }
    }

    pub(crate) fn positive(self, key: &str, default: impl Into<Option<f64>>) -> Result<f64> {
        match self.0.setting::<f64>(key)?.or(default.into()) {
            Some(value) if value > 0.0 && (value as f32).is_normal() => Ok(value),
            Some(value) => {
                Err(self.0.setting_error(key, format!("is {value:e}, not a positive number that f32 holds")))
            }
            None => Err(self.0.setting_error(key, "is missing")),
        }
    }

    pub(crate) fn flag(self, key: &str, default: bool) -> Result<bool> {
        Ok(self.0.setting(key)?.unwrap_or(default))
    }

    pub(crate) fn activation(self, key: &str, default: Activation) -> Result<Activation> {
        Ok(match self.0.setting::<String>(key)?.as_deref() {
            None => default,
            Some("silu" | "swish") => Activation::Silu,
            Some("gelu" | "gelu_python") => Activation::Gelu,
            Some("gelu_new" | "gelu_fast" | "gelu_pytorch_tanh") => Activation::NewGelu,
            Some("relu") => Activation::Relu,
            Some(other) => return Err(self.unsupported(key, other, "silu, gelu, gelu_new and relu are")),
        })
    }

    /// Refuses any value of `key` but null and `supported`.
    pub(crate) fn only(self, key: &str, supported: impl Into<Value>) -> Result<()> {
        let supported = supported.into();
        let agrees = |value: &Value| *value == supported || (value.is_number() && value.as_f64() == supported.as_f64());
        match self.0.setting::<Value>(key)? {
            Some(value) if !agrees(&value) => Err(self.unsupported(key, value, &format!("only {supported} is"))),
            _ => Ok(()),
        }
    }

    /// Refuses a decoder whose head neither predicts tokens nor scores a whole text.
    pub(crate) fn only_decoder_heads(self) -> Result<()> {
        let classes: Vec<String> = self.0.setting("architectures")?.unwrap_or_default();
        let other_tasks = ["TokenClassification", "QuestionAnswering", "DoubleHeadsModel"];
        match classes.iter().find(|class| other_tasks.iter().any(|task| class.ends_with(task))) {
            Some(class) => {
                Err(self.unsupported("architectures", class.as_str(), "only generating and classifying text are"))
            }
            None => Ok(()),
        }
    }

    /// Refuses a class of transformers that has none of these `endings`.
    pub(crate) fn only_heads(self, endings: &[&str]) -> Result<()> {
        let classes: Vec<String> = self.0.setting("architectures")?.unwrap_or_default();
        match classes.iter().find(|class| !endings.iter().any(|ending| class.ends_with(ending))) {
            Some(class) => Err(self.unsupported("architectures", class.as_str(), "only writing text is")),
            None => Ok(()),
        }
    }

    /// Refuses `--base-dropout` if the config asks for any of these kinds.
    pub(crate) fn no_dropout(loader: &Loader, keys: &[&str]) -> Result<()> {
        for key in keys {
            if loader.dropout(key, 0.0)? > 0.0 {
                return Err(loader.checkpoint().setting_error(
                    key,
                    format!("is not supported; set it to 0, or leave out {}", lora_core::Setting::new("base-dropout")),
                ));
            }
        }
        Ok(())
    }

    pub(crate) fn unsupported(self, key: &str, value: impl Into<Value>, what_is: &str) -> lora_core::Error {
        self.0.setting_error(key, format!("{} is not supported; {what_is}", value.into()))
    }

    fn in_range(self, key: &str, size: usize) -> Result<usize> {
        match size {
            1..=MAX_SIZE => Ok(size),
            _ => Err(self.0.setting_error(key, format!("is {size}, but must be from 1 to {MAX_SIZE}"))),
        }
    }
}
