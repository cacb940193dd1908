//! Reads a request for generated text.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::parameters::{Parameters, must_be};
use super::refusal::Refusal;
use super::served::{Offer, Served};
use crate::config::Usage;
use crate::format::{Demands, ToolChoice};
use crate::generate::{GenerateOptions, Generator, Prompt, Request};
use crate::records::Fields;
use crate::tasks::Content;
use crate::terminal::{listed, size};
use crate::tokenizer::{EFFORTS, Tokenizer};

/// Of all prompts together.
const MOST_CHOICES: usize = 128;
const MOST_TOP_LOG_PROBS: usize = 20;

/// A small file can unpack to a large image, so requests take turns at that.
static DECODING: Mutex<()> = Mutex::new(());

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Route {
    Chat,
    Completion,
}

/// How the answer is to be sent.
pub(super) struct Delivery {
    pub(super) route: Route,
    pub(super) offer: usize,
    pub(super) generator: Arc<Generator>,
    /// How many choices in a row have one prompt.
    pub(super) each: usize,
    pub(super) has_log_probs: bool,
    pub(super) is_streamed: bool,
    pub(super) streams_usage: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Prompts {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<u32>),
    ListsOfTokens(Vec<Vec<u32>>),
}

/// A request for each choice.
pub(super) fn read(served: &Served, route: Route, body: &[u8]) -> Result<(Vec<Request>, Delivery), Refusal> {
    let mut parameters = Parameters::of(body)?;
    let place = served.find(&parameters.require::<String>("model", "a model's name")?)?;
    let offer = &served.offers[place];
    let generator = Arc::clone(offer.generator().ok_or_else(|| offer.misused())?);
    let mut options = parameters.options(served)?;
    options.top_log_probs = parameters.top_log_probs(route)?;
    options.demands.schema = parameters.schema()?;
    let prompts = match route {
        Route::Chat => vec![parameters.chat(&mut options.demands, &generator.tokenizer)?],
        Route::Completion => parameters.prompts(offer)?,
    };
    let each = parameters.within("n", 1..=MOST_CHOICES)?.unwrap_or(1);
    if !(1..=MOST_CHOICES).contains(&(each * prompts.len())) {
        return Err(must_be("prompt", &format!("from 1 to {MOST_CHOICES} prompts, each counted \"n\" times")));
    }
    let is_streamed = parameters.flag("stream")?.unwrap_or(false);
    let streams_usage = parameters
        .take::<Fields>("stream_options", "an object")?
        .is_some_and(|it| it.get("include_usage") == Some(&true.into()));
    parameters.refuse_the_rest(&json!({
        "best_of": each, "echo": false, "suffix": "", "modalities": ["text"], "verbosity": "medium",
        "functions": [], "function_call": "none",
    }))?;
    let has_log_probs = options.top_log_probs.is_some();
    has_log_probs.then(|| generator.tokenizer.token_bytes()).transpose()?;

    let usage = Usage { image_size: served.options.image_size.or(offer.usage.image_size), ..offer.usage.clone() };
    let has_images = prompts.iter().any(|it| matches!(&it.content, Content::Chat(chat) if chat.has_images()));
    let _turn = has_images.then(|| DECODING.lock());
    let mut requests = Vec::new();
    for prompt in prompts {
        let request = generator.request(&served.model, &prompt.adapter(offer.adapter()), &usage, &options)?;
        let needed = served.sample.bytes_for(request.most_tokens());
        if needed > served.options.cache_bytes() {
            let [needed, limit] = [needed, served.options.cache_bytes()].map(|bytes| size(bytes as f64));
            let why = format!(
                "the prompt and max_tokens need {needed} of cache, past the server's limit of {limit}; lower them"
            );
            return Err(Refusal::new(StatusCode::BAD_REQUEST, "context_length_exceeded", why));
        }
        let others = Vec::from_iter((1..each).map(|index| request.another(index)));
        requests.extend([request].into_iter().chain(others));
    }
    Ok((requests, Delivery { route, offer: place, generator, each, has_log_probs, is_streamed, streams_usage }))
}

impl Parameters {
    fn prompts(&mut self, offer: &Offer) -> Result<Vec<Prompt>, Refusal> {
        let of_text = |text: String| {
            if offer.usage.takes_as_question(&text) { Content::Text(text) } else { Content::Plain(text) }
        };
        let contents = match self.require("prompt", "a string, a list of token ids, or a list of either")? {
            Prompts::Text(text) => vec![of_text(text)],
            Prompts::Texts(texts) => texts.into_iter().map(of_text).collect(),
            Prompts::Tokens(ids) => vec![Content::Tokens(ids)],
            Prompts::ListsOfTokens(lists) => lists.into_iter().map(Content::Tokens).collect(),
        };
        Ok(contents.into_iter().map(Prompt::from).collect())
    }

    fn chat(&mut self, demands: &mut Demands, tokenizer: &Tokenizer) -> Result<Prompt, Refusal> {
        let messages: Vec<Value> = self.require("messages", "a list of messages")?;
        let mut tools: Vec<Value> = self.take("tools", "a list of functions")?.unwrap_or_default();
        if !tools.iter().all(|tool| tool["function"]["name"].as_str().is_some_and(|name| !name.is_empty())) {
            return Err(must_be("tools", "a list of functions, each with a name"));
        }
        demands.tool_choice = self.tool_choice(&mut tools)?;
        demands.has_one_call_at_most = self.flag("parallel_tool_calls")? == Some(false);
        let variables: Option<Fields> = self.take("chat_template_kwargs", "an object")?;
        let fields =
            [("messages", messages.into()), ("tools", tools.into()), ("chat_template_kwargs", json!(variables))];
        let fields = fields.into_iter().map(|(name, value): (_, Value)| (name.to_owned(), value)).collect();
        let mut prompt = Prompt::of_request(&fields).map_err(|error| Refusal::invalid(error).about("messages"))?;
        let efforts = format!("one of {}", listed(EFFORTS));
        if let (Some(effort), Content::Chat(chat)) =
            (self.take::<String>("reasoning_effort", &efforts)?, &mut prompt.content)
        {
            let effort =
                EFFORTS.iter().position(|it| *it == effort).ok_or_else(|| must_be("reasoning_effort", &efforts))?;
            tokenizer.set_effort(chat, effort)?;
        }
        Ok(prompt)
    }

    /// Keeps the `tools` that it allows.
    fn tool_choice(&mut self, tools: &mut Vec<Value>) -> Result<ToolChoice, Refusal> {
        let expected = r#""auto", "none", or with "tools" also "required" or one of them, as {"type": "function", "function": {"name": ..}}"#;
        let mut choice = self.take("tool_choice", expected)?.unwrap_or(json!("auto"));
        let is_in =
            |tools: &[Value], tool: &Value| tools.iter().any(|it| it["function"]["name"] == tool["function"]["name"]);
        if let Some(allowed) = choice["allowed_tools"]["tools"].as_array() {
            tools.retain(|tool| is_in(allowed, tool));
            choice = choice["allowed_tools"]["mode"].clone();
        }
        match (choice.as_str(), choice["function"]["name"].as_str()) {
            (Some("auto"), _) => Ok(ToolChoice::Auto),
            (Some("none"), _) => {
                tools.clear();
                Ok(ToolChoice::Auto)
            }
            (Some("required"), _) if !tools.is_empty() => Ok(ToolChoice::Required),
            (_, Some(name)) if is_in(tools, &choice) => Ok(ToolChoice::Named(name.to_owned())),
            _ => Err(must_be("tool_choice", expected)),
        }
    }

    fn schema(&mut self) -> Result<Option<Value>, Refusal> {
        let expected = r#"of the type "text", "json_object", or "json_schema" with {"json_schema": {"schema": {..}}}"#;
        let Some(format) = self.take::<Value>("response_format", expected)? else { return Ok(None) };
        match (format["type"].as_str(), &format["json_schema"]["schema"]) {
            (Some("text"), _) => Ok(None),
            (Some("json_object"), _) if format["schema"].is_null() => Ok(Some(json!({"type": "object"}))),
            (Some("json_schema"), schema @ Value::Object(_)) => Ok(Some(schema.clone())),
            _ => Err(must_be("response_format", expected)),
        }
    }

    fn top_log_probs(&mut self, route: Route) -> Result<Option<usize>, Refusal> {
        if route == Route::Completion {
            let expected = format!("from 0 to {MOST_TOP_LOG_PROBS}");
            let top = self.take::<Value>("logprobs", &expected)?.filter(|top| *top != false);
            let count = |top: Value| top.as_u64().map(|top| top as usize).filter(|top| *top <= MOST_TOP_LOG_PROBS);
            return top.map(|top| count(top).ok_or_else(|| must_be("logprobs", &expected))).transpose();
        }
        match (self.flag("logprobs")?, self.within("top_logprobs", 0..=MOST_TOP_LOG_PROBS)?.unwrap_or(0)) {
            (Some(true), top) => Ok(Some(top)),
            (_, 0) => Ok(None),
            _ => Err(must_be("logprobs", "true for \"top_logprobs\"")),
        }
    }

    fn options(&mut self, served: &Served) -> Result<GenerateOptions, Refusal> {
        let mut limit = served.options.max_tokens;
        for name in ["max_tokens", "max_completion_tokens"] {
            limit = self.take(name, "a whole number above 0")?.map_or(limit, NonZeroUsize::get);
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
            *penalty = self.within(name, -2.0..=2.0)?.unwrap_or(0.0);
        }
        let tokens = served.model.vocab_size().unwrap_or_default();
        let expected = format!("an object of token ids below {tokens}, each with a number from -100 to 100");
        options.logit_bias =
            Vec::from_iter(self.take::<BTreeMap<u32, f32>>("logit_bias", &expected)?.unwrap_or_default());
        let is_right = |&(token, bias): &(u32, f32)| (token as usize) < tokens && bias.abs() <= 100.0;
        if options.logit_bias.iter().all(is_right) { Ok(options) } else { Err(must_be("logit_bias", &expected)) }
    }
}
