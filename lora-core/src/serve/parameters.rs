//! A request's body. A parameter is followed or refused, never ignored.

use std::fmt::Display;
use std::ops::RangeInclusive;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::refusal::Refusal;
use crate::config::OneOrMany;
use crate::records::Fields;
use crate::terminal::quoted;

/// These ask nothing of the answer.
const BOOKKEEPING: [&str; 9] = [
    "user",
    "metadata",
    "store",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "safety_identifier",
    "prediction",
];

/// Those that have not been read yet.
pub(super) struct Parameters(Fields);

impl Parameters {
    pub(super) fn of(body: &[u8]) -> Result<Self, Refusal> {
        serde_json::from_slice(body)
            .map(Self)
            .map_err(|cause| Refusal::invalid(format!("the body is not a JSON object: {cause}")))
    }

    pub(super) fn take<T: DeserializeOwned>(&mut self, name: &str, expected: &str) -> Result<Option<T>, Refusal> {
        let value = self.0.shift_remove(name).filter(|value| !value.is_null());
        value.map(serde_json::from_value).transpose().map_err(|_| must_be(name, expected))
    }

    pub(super) fn require<T: DeserializeOwned>(&mut self, name: &str, expected: &str) -> Result<T, Refusal> {
        self.take(name, expected)?.ok_or_else(|| must_be(name, expected))
    }

    pub(super) fn flag(&mut self, name: &str) -> Result<Option<bool>, Refusal> {
        self.take(name, "true or false")
    }

    pub(super) fn within<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, Refusal>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        let expected = format!("from {} to {}", range.start(), range.end());
        let value = self.take(name, &expected)?;
        if value.as_ref().is_none_or(|value| range.contains(value)) { Ok(value) } else { Err(must_be(name, &expected)) }
    }

    pub(super) fn strings(&mut self, name: &str) -> Result<Vec<String>, Refusal> {
        Ok(self.take(name, "a string or a list of strings")?.map(OneOrMany::into_vec).unwrap_or_default())
    }

    /// `defaults` has the value that each further one may have.
    pub(super) fn refuse_the_rest(self, defaults: &Value) -> Result<(), Refusal> {
        let asks = |(name, value): &(&String, &Value)| {
            !value.is_null() && defaults[name.as_str()] != **value && !BOOKKEEPING.contains(&name.as_str())
        };
        self.0.iter().find(asks).map_or(Ok(()), |(name, _)| {
            let why = format!("this server does not support {} with that value; leave it out", quoted(name));
            Err(Refusal::new(StatusCode::BAD_REQUEST, "unsupported_parameter", why).about(name))
        })
    }
}

pub(super) fn must_be(name: &str, expected: &str) -> Refusal {
    Refusal::invalid(format!("\"{name}\" must be {expected}")).about(name)
}
