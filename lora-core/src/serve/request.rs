//! Reads a request's body. A parameter is followed or refused, never ignored.

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::refusal::Refusal;
use super::served::Served;
use crate::config::OneOrMany;
use crate::generate::{GenerateOptions, Prompt, Request};
use crate::records::Fields;
use crate::tasks::Content;
use crate::terminal::{listed, quoted, size};

/// These ask nothing of the answer.
const BOOKKEEPING: [&str; 6] = ["user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Route {
    Chat,
    Completion,
}

/// How the answer is to be sent.
#[derive(Debug, Clone, Copy)]
pub(super) struct Delivery {
    pub(super) route: Route,
    pub(super) offer: usize,
    pub(super) is_streamed: bool,
    pub(super) streams_usage: bool,
}

/// The parameters that have not been read yet.
struct Parameters(Fields);

pub(super) fn read(served: &Served, route: Route, body: &[u8]) -> Result<(Request, Delivery), Refusal> {
    let fields = serde_json::from_slice(body)
        .map_err(|cause| Refusal::invalid(format!("the body is not a JSON object: {cause}")))?;
    let mut parameters = Parameters(fields);
    let place = find_offer(served, &parameters.require::<String>("model", "a model's name")?)?;
    let offer = &served.offers[place];
    let prompt = match route {
        Route::Chat => parameters.chat()?,
        Route::Completion => match &parameters.strings("prompt")?[..] {
            [text] if offer.usage.takes_as_question(text) => text.as_str().into(),
            [text] => Content::Plain(text.clone()).into(),
            _ => return Err(Refusal::invalid("\"prompt\" must be one string").about("prompt")),
        },
    };
    let options = parameters.options(served.options.max_tokens)?;
    let is_streamed = parameters.take("stream", "true or false")?.unwrap_or(false);
    let streams_usage = parameters
        .take::<Fields>("stream_options", "an object")?
        .is_some_and(|it| it.get("include_usage") == Some(&true.into()));
    parameters.refuse_the_rest()?;

    let request = offer.generator.request(&served.model, &prompt.adapter(offer.adapter()), &offer.usage, &options)?;
    let needed = served.sample.bytes_for(request.most_tokens());
    if needed > served.options.cache_bytes() {
        let [needed, limit] = [needed, served.options.cache_bytes()].map(|bytes| size(bytes as f64));
        let why =
            format!("the prompt and max_tokens need {needed} of cache, past the server's limit of {limit}; lower them");
        return Err(Refusal::new(StatusCode::BAD_REQUEST, "context_length_exceeded", why));
    }
    Ok((request, Delivery { route, offer: place, is_streamed, streams_usage }))
}

pub(super) fn find_offer(served: &Served, name: &str) -> Result<usize, Refusal> {
    served.offers.iter().position(|offer| offer.name == name).ok_or_else(|| {
        let why = format!(
            "there is no model {}; use one of {}",
            quoted(name),
            listed(served.offers.iter().map(|it| &it.name))
        );
        Refusal::new(StatusCode::NOT_FOUND, "model_not_found", why).about("model")
    })
}

impl Parameters {
    fn take<T: DeserializeOwned>(&mut self, name: &str, expected: &str) -> Result<Option<T>, Refusal> {
        let value = self.0.shift_remove(name).filter(|value| !value.is_null());
        value.map(serde_json::from_value).transpose().map_err(|_| must_be(name, expected))
    }

    fn require<T: DeserializeOwned>(&mut self, name: &str, expected: &str) -> Result<T, Refusal> {
        self.take(name, expected)?.ok_or_else(|| must_be(name, expected))
    }

    fn strings(&mut self, name: &str) -> Result<Vec<String>, Refusal> {
        Ok(self.take(name, "a string or a list of strings")?.map(OneOrMany::into_vec).unwrap_or_default())
    }

    fn chat(&mut self) -> Result<Prompt, Refusal> {
        let messages: Vec<Value> = self.require("messages", "a list of messages")?;
        let mut tools: Vec<Value> = self.take("tools", "a list of functions")?.unwrap_or_default();
        if !tools.iter().all(|tool| tool["function"]["name"].is_string()) {
            return Err(must_be("tools", "a list of functions, each with a name"));
        }
        let choices = "\"auto\" or \"none\", since a call cannot be forced";
        match self.take::<String>("tool_choice", choices)?.as_deref() {
            None | Some("auto") => {}
            Some("none") => tools.clear(),
            Some(_) => return Err(must_be("tool_choice", choices)),
        }
        let variables: Option<Fields> = self.take("chat_template_kwargs", "an object")?;
        let fields =
            [("messages", messages.into()), ("tools", tools.into()), ("chat_template_kwargs", json!(variables))];
        let fields = fields.into_iter().map(|(name, value): (_, Value)| (name.to_owned(), value)).collect();
        Prompt::of_request(&fields).map_err(|error| Refusal::invalid(error).about("messages"))
    }

    fn options(&mut self, usual_limit: usize) -> Result<GenerateOptions, Refusal> {
        let mut limit = usual_limit;
        for name in ["max_tokens", "max_completion_tokens"] {
            limit = self.take(name, "a whole number above 0")?.map_or(limit, std::num::NonZeroUsize::get);
        }
        let mut options = GenerateOptions::default()
            .max_tokens(limit)
            .temperature(self.take("temperature", "a number")?.unwrap_or(0.0))
            .top_p(
                self.take("top_p", "a number")?
                    .map_or(1.0, |share| if share == 0.0 { f64::MIN_POSITIVE } else { share }),
            )
            .top_k(self.take("top_k", "a whole number, 0 or more")?.unwrap_or(0))
            .seed(self.take("seed", "a whole number")?.map_or_else(rand::random, i64::cast_unsigned))
            .stop(self.strings("stop")?);
        if let Some(penalty) = self.take("repetition_penalty", "a number")? {
            options = options.repetition_penalty(penalty);
        }
        for (name, penalty) in
            ["presence_penalty", "frequency_penalty"].into_iter().zip(&mut options.presence_and_frequency_penalty)
        {
            *penalty = self.take(name, "a number")?.unwrap_or(0.0);
            if penalty.abs() > 2.0 {
                return Err(must_be(name, "from -2 to 2"));
            }
        }
        Ok(options)
    }

    fn refuse_the_rest(self) -> Result<(), Refusal> {
        let defaults = json!({
            "n": 1, "best_of": 1, "echo": false, "logprobs": false, "top_logprobs": 0, "logit_bias": {}, "suffix": "",
            "parallel_tool_calls": true, "response_format": {"type": "text"}, "modalities": ["text"],
        });
        let asks = |(name, value): &(&String, &Value)| {
            !value.is_null() && defaults[name.as_str()] != **value && !BOOKKEEPING.contains(&name.as_str())
        };
        self.0.iter().find(asks).map_or(Ok(()), |(name, _)| {
            let why = format!("this server does not support {} with that value; leave it out", quoted(name));
            Err(Refusal::new(StatusCode::BAD_REQUEST, "unsupported_parameter", why).about(name))
        })
    }
}

fn must_be(name: &str, expected: &str) -> Refusal {
    Refusal::invalid(format!("\"{name}\" must be {expected}")).about(name)
}
