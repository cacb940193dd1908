//! OpenAI's form of error.

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::RETRY_AFTER;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::error::Error;

#[derive(Debug)]
pub(super) struct Refusal {
    status: StatusCode,
    message: String,
    code: Option<&'static str>,
    parameter: Option<String>,
}

impl Refusal {
    pub(super) fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self { status, code: Some(code), ..Self::invalid(message) }
    }

    pub(super) fn invalid(message: impl ToString) -> Self {
        Self { status: StatusCode::BAD_REQUEST, message: message.to_string(), code: None, parameter: None }
    }

    pub(super) fn failed(message: impl ToString) -> Self {
        Self { status: StatusCode::INTERNAL_SERVER_ERROR, ..Self::invalid(message) }
    }

    pub(super) fn about(self, parameter: &str) -> Self {
        Self { parameter: Some(parameter.chars().take(100).collect()), ..self }
    }

    pub(super) fn json(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.parameter, "code": self.code}})
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let retry = (self.status == StatusCode::TOO_MANY_REQUESTS).then_some([(RETRY_AFTER, "1")]);
        (self.status, retry, Json(self.json())).into_response()
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Setting { setting, fault } => {
                let parameter = setting.name().replace('-', "_");
                Self::invalid(format!("\"{parameter}\" {fault}")).about(&parameter)
            }
            Error::TooLong(_) => Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", error),
            Error::Candle(_) | Error::Io { .. } | Error::Shape(_) => Self::failed(error),
            _ => Self::invalid(error),
        }
    }
}
