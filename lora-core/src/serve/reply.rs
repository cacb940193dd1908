//! An answer as OpenAI's objects, whole or in chunks.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Instant, SystemTime};

use hyper::body::{Body, Bytes, Frame};
use rand::distr::{Alphanumeric, SampleString};
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedReceiver;

use super::log_probs;
use super::refusal::Refusal;
use super::request::{Delivery, Route};
use super::served::Served;
use crate::generate::{Event, Generation, Piece, ToolCall};

/// An answer in the making. Dropping it frees its place, in the queue and in the batch.
pub(super) struct Reply {
    served: Arc<Served>,
    delivery: Delivery,
    /// What each of its objects starts with.
    envelope: Value,
    /// Each with the index of its choice.
    events: UnboundedReceiver<(usize, Event)>,
    choices: Vec<Choice>,
    arrived: Instant,
    has_begun: bool,
    has_failed: bool,
    _place: OwnedSemaphorePermit,
}

#[derive(Default)]
struct Choice {
    /// What has not been sent.
    unsent: Piece,
    has_role: bool,
    offset: usize,
    answer: Option<Generation>,
}

pub(super) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

pub(super) fn new_id(prefix: &str) -> String {
    format!("{prefix}{}", Alphanumeric.sample_string(&mut rand::rng(), 24))
}

impl Reply {
    pub(super) fn new(
        served: Arc<Served>,
        (delivery, choices): (Delivery, usize),
        events: UnboundedReceiver<(usize, Event)>,
        (place, arrived): (OwnedSemaphorePermit, Instant),
    ) -> Self {
        let (prefix, object) = match (delivery.route, delivery.is_streamed) {
            (Route::Chat, false) => ("chatcmpl-", "chat.completion"),
            (Route::Chat, true) => ("chatcmpl-", "chat.completion.chunk"),
            (Route::Completion, _) => ("cmpl-", "text_completion"),
        };
        let envelope = json!({"id": new_id(prefix), "object": object, "created": now(), "model": served.offers[delivery.offer].name});
        let choices = Vec::from_iter((0..choices).map(|_| Choice::default()));
        Self {
            served,
            delivery,
            envelope,
            events,
            choices,
            arrived,
            has_begun: false,
            has_failed: false,
            _place: place,
        }
    }

    pub(super) async fn whole(mut self) -> Result<Value, Refusal> {
        while let Some((index, event)) = self.events.recv().await {
            if let Some(usage) = self.note(index, event)? {
                let choices = (0..self.choices.len()).map(|index| self.choice(index)).collect();
                return Ok(self.object(choices, Some(usage)));
            }
        }
        Err(Refusal::failed("the server is stopping"))
    }

    /// Gives the usage once all choices have ended.
    fn note(&mut self, index: usize, event: Event) -> Result<Option<Value>, Refusal> {
        let (metrics, model) = (&self.served.metrics, &*self.served.offers[self.delivery.offer].name);
        if !std::mem::replace(&mut self.has_begun, true) {
            metrics.first_token.with_label_values(&[model]).observe(self.arrived.elapsed().as_secs_f64());
        }
        let Choice { unsent, answer, .. } = &mut self.choices[index];
        match event {
            Event::Piece(piece) => {
                unsent.reasoning += &piece.reasoning;
                unsent.text += &piece.text;
                unsent.log_probs.extend(piece.log_probs);
            }
            Event::Done(done) => *answer = Some(done.map_err(Refusal::failed)?),
        }
        let Some(answers) = self.choices.iter().map(|it| it.answer.as_ref()).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let of_prompts =
            |count: fn(&Generation) -> usize| answers.iter().copied().step_by(self.delivery.each).map(count).sum();
        let (prompt, cached) = (of_prompts(Generation::prompt_tokens), of_prompts(|answer| answer.cached_tokens));
        let completion: usize = answers.iter().map(|answer| answer.ids().len()).sum();
        for (kind, count) in [("prompt", prompt), ("cached", cached), ("completion", completion)] {
            metrics.count_tokens(model, kind, count);
        }
        metrics.duration.with_label_values(&[model]).observe(self.arrived.elapsed().as_secs_f64());
        Ok(Some(json!({
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        })))
    }

    fn object(&self, choices: Vec<Value>, usage: Option<Value>) -> Value {
        let mut object = self.envelope.clone();
        object["choices"] = choices.into();
        usage.into_iter().for_each(|usage| object["usage"] = usage);
        object
    }

    /// What is unsent of one choice, with its ending if it has ended.
    fn choice(&mut self, index: usize) -> Value {
        let (Delivery { route, generator, has_log_probs, is_streamed, .. }, own) =
            (&self.delivery, &mut self.choices[index]);
        let Piece { reasoning, text, log_probs } = std::mem::take(&mut own.unsent);
        let calls = own.answer.as_ref().map_or(&[][..], Generation::tool_calls);
        let reason = own.answer.as_ref().map(|answer| match () {
            () if answer.is_cut() => "length",
            () if !calls.is_empty() => "tool_calls",
            () => "stop",
        });
        let log_probs = has_log_probs.then(|| match route {
            Route::Chat => log_probs::of_chat(&log_probs, &generator.tokenizer),
            Route::Completion => log_probs::of_completion(&log_probs, &generator.tokenizer, &mut own.offset),
        });
        let mut choice = json!({"index": index, "logprobs": log_probs, "finish_reason": reason});
        if *route == Route::Completion {
            choice["text"] = text.into();
            // A prompt that was trained as a chat may get some here too.
            Some(reasoning)
                .filter(|it| !it.is_empty())
                .into_iter()
                .for_each(|it| choice["reasoning_content"] = it.into());
            return choice;
        }
        let mut message = json!({"content": (calls.is_empty() || !text.is_empty()).then_some(text)});
        if !std::mem::replace(&mut own.has_role, true) {
            (message["role"], message["refusal"]) = ("assistant".into(), Value::Null);
        }
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] =
                calls.iter().enumerate().map(|(place, it)| call(it, is_streamed.then_some(place))).collect();
        }
        choice[if *is_streamed { "delta" } else { "message" }] = message;
        choice
    }

    /// JSON has no line break of its own, so no text can end an event early.
    fn server_sent(&mut self, (index, event): (usize, Event)) -> String {
        let data = |object: Value| format!("data: {object}\n\n");
        let usage = match self.note(index, event) {
            Ok(usage) => usage,
            Err(refusal) => {
                self.has_failed = true;
                return data(refusal.json());
            }
        };
        let choice = self.choice(index);
        let end = usage.map(|usage| {
            let counts = self.delivery.streams_usage.then(|| data(self.object(Vec::new(), Some(usage))));
            counts.unwrap_or_default() + "data: [DONE]\n\n"
        });
        data(self.object(vec![choice], None)) + &end.unwrap_or_default()
    }
}

fn call(call: &ToolCall, index: Option<usize>) -> Value {
    let function = json!({"name": call.name(), "arguments": call.arguments().to_string()});
    let mut call = json!({"id": new_id("call_"), "type": "function", "function": function});
    index.into_iter().for_each(|index| call["index"] = index.into());
    call
}

impl Body for Reply {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        if self.has_failed {
            return Poll::Ready(None);
        }
        self.events.poll_recv(context).map(|event| Some(Ok(Frame::data(self.server_sent(event?).into()))))
    }
}
