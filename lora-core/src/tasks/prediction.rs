//! What a model says about one input.

use std::ops::Range;

use candle_core::{DType, Tensor};
use serde_json::{Map, Value, json};

use crate::error::{Error, Result};
use crate::setting::DTYPE;

/// A model's answer for one input.
#[derive(Debug, Clone)]
pub struct Prediction {
    label: String,
    logits: Vec<f32>,
    lost_tokens: usize,
    answer: Answer,
}

#[derive(Debug, Clone)]
pub(super) enum Answer {
    Class(String),
    Labels(Vec<String>),
    Value(f32),
    Entities(Vec<Entity>),
    Embedding(Vec<f32>),
    Fields(Map<String, Value>),
}

/// A named entity, as a token classifier finds it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entity {
    /// As it stands in the input.
    pub text: String,
    /// Its tag, less a prefix such as `B-`.
    pub label: String,
    /// Where it stands, in characters and not in bytes.
    pub span: Range<usize>,
}

impl Prediction {
    pub(super) fn new(answer: Answer, logits: Vec<f32>) -> Self {
        let label = match &answer {
            Answer::Class(label) => label.clone(),
            Answer::Labels(labels) => labels.join(", "),
            _ => String::new(),
        };
        Self { label, logits, lost_tokens: 0, answer }
    }

    /// One number, which `predict` gives as `value`.
    pub fn of_value(value: f32) -> Self {
        Self::new(Answer::Value(value), vec![value])
    }

    /// Any fields, which the input's record gains. A line of `predict` shows their values.
    pub fn of_fields<'a>(fields: impl IntoIterator<Item = (&'a str, Value)>) -> Self {
        Self::new(
            Answer::Fields(fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()),
            Vec::new(),
        )
    }

    /// One of those fields.
    pub fn field(&self, name: &str) -> Option<&Value> {
        if let Answer::Fields(fields) = &self.answer { fields.get(name) } else { None }
    }

    pub(super) fn require_finite(&self) -> Result<()> {
        match &self.answer {
            // That is what JSON makes of such a number.
            Answer::Fields(fields) if fields.values().any(Value::is_null) => require_finite(&[f32::NAN]),
            _ => require_finite(self.embedding().unwrap_or(self.logits())),
        }
    }

    /// Says how many tokens of the input the length limit cut off.
    #[must_use]
    pub fn having_lost(self, lost_tokens: usize) -> Self {
        Self { lost_tokens, ..self }
    }

    /// The name of the class with the highest logit, or all of several [`labels`](Self::labels) with commas between.
    pub fn label(&self) -> &str {
        &self.label
    }

    /// The one class, or each label that passes the threshold.
    pub fn labels(&self) -> &[String] {
        match &self.answer {
            Answer::Class(label) => std::slice::from_ref(label),
            Answer::Labels(labels) => labels,
            _ => &[],
        }
    }

    /// One logit for each of the model's classes.
    pub fn logits(&self) -> &[f32] {
        &self.logits
    }

    /// The probability of each class: the softmax of the logits, or in multi-label classification each one's sigmoid.
    pub fn probabilities(&self) -> Vec<f64> {
        if !matches!(self.answer, Answer::Class(_)) {
            return self.logits.iter().copied().map(sigmoid).collect();
        }
        let best = self.logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let weights = self.logits.iter().map(|logit| f64::from(logit - best).exp());
        let total: f64 = weights.clone().sum();
        weights.map(|weight| weight / total).collect()
    }

    /// The number that a regression or a reranker gives.
    pub fn value(&self) -> Option<f32> {
        if let Answer::Value(value) = self.answer { Some(value) } else { None }
    }

    /// What a token classifier found, in the order of the text.
    pub fn entities(&self) -> &[Entity] {
        if let Answer::Entities(entities) = &self.answer { entities } else { &[] }
    }

    /// The vector that an embedder gives.
    pub fn embedding(&self) -> Option<&[f32]> {
        if let Answer::Embedding(vector) = &self.answer { Some(vector) } else { None }
    }

    /// How many tokens of a text the length limit cut off.
    pub fn lost_tokens(&self) -> usize {
        self.lost_tokens
    }

    /// The fields that a record gains. `classes` are the model's.
    pub(crate) fn to_json(&self, classes: &[String]) -> Value {
        let probabilities = || Value::from_iter(classes.iter().cloned().zip(self.probabilities()));
        let entity = |Entity { text, label, span }: &Entity| json!({ "text": text, "label": label, "start": span.start, "end": span.end });
        match &self.answer {
            Answer::Class(label) => json!({ "label": label, "logits": self.logits, "probabilities": probabilities() }),
            Answer::Labels(labels) => {
                json!({ "labels": labels, "logits": self.logits, "probabilities": probabilities() })
            }
            Answer::Value(value) => json!({ "value": value, "logits": self.logits }),
            Answer::Entities(entities) => json!({ "entities": Value::from_iter(entities.iter().map(entity)) }),
            Answer::Embedding(vector) => json!({ "embedding": vector }),
            Answer::Fields(fields) => fields.clone().into(),
        }
    }

    /// The columns of a line that shows it.
    pub(crate) fn cells(&self) -> Vec<String> {
        let entity = |entity: &Entity| format!("{} ({})", entity.text, entity.label);
        let cell = |value: &Value| match value {
            Value::String(text) => text.clone(),
            Value::Number(number) if let Some(number) = number.as_f64().filter(|_| number.is_f64()) => {
                format!("{number:.4}")
            }
            other => other.to_string(),
        };
        match &self.answer {
            Answer::Class(label) => {
                vec![label.clone(), format!("{:.1}%", 100.0 * self.probabilities().into_iter().fold(0.0, f64::max))]
            }
            Answer::Labels(_) => vec![self.label.clone()],
            Answer::Value(value) => vec![format!("{value:.4}")],
            Answer::Entities(entities) => vec![Vec::from_iter(entities.iter().map(entity)).join(", ")],
            Answer::Embedding(vector) => vec![Vec::from_iter(vector.iter().map(f32::to_string)).join(" ")],
            Answer::Fields(fields) => fields.values().map(cell).collect(),
        }
    }
}

pub(super) fn require_finite(outputs: &[f32]) -> Result<()> {
    let why = format!("the model's output is not finite (NaN or infinite); check the weights, the adapter and {DTYPE}");
    if outputs.iter().all(|value| value.is_finite()) { Ok(()) } else { Err(Error::invalid(why)) }
}

pub(super) fn sigmoid(logit: f32) -> f64 {
    (1.0 + (-f64::from(logit)).exp()).recip()
}

/// The values of a matrix, which leave its graph.
pub(super) fn rows(matrix: &Tensor) -> Result<Vec<Vec<f32>>> {
    Ok(matrix.detach().to_dtype(DType::F32)?.to_vec2()?)
}
