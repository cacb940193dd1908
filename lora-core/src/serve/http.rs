//! The routes, and the checks that come before a request is read.

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{DefaultBodyLimit, MatchedPath, Path, Request, State};
use axum::http::header::{AUTHORIZATION, CACHE_CONTROL, CONTENT_TYPE, HOST, HeaderValue, ORIGIN};
use axum::http::request::Parts;
use axum::http::{StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::connections::{self, PATIENCE};
use super::engine::{Answering, Job, Predicting};
use super::predicting::{
    self,
    Route::{Classify, Embeddings, Rerank},
};
use super::refusal::Refusal;
use super::reply::{Reply, now};
use super::request::{self, Route};
use super::served::{Offer, Served};
use crate::setting::API_KEY;

const MOST_BODY_MIB: usize = 1;
const MOST_BODY_MIB_WITH_IMAGES: usize = 16;

pub(super) struct Api {
    served: Arc<Served>,
    jobs: mpsc::Sender<Job>,
    /// One for each request that is being tokenised, waits or runs.
    places: Arc<Semaphore>,
    started: u64,
}

impl Api {
    pub(super) fn new(served: Arc<Served>, jobs: mpsc::Sender<Job>) -> Self {
        let places = served.options.batch_size.saturating_add(served.options.queue).min(Semaphore::MAX_PERMITS / 2);
        Self { served, jobs, places: Arc::new(Semaphore::new(places)), started: now() }
    }

    pub(super) fn listen(self, listener: std::net::TcpListener) -> io::Result<()> {
        let (places, write_timeout, api) =
            (self.places.available_permits(), self.served.options.write_timeout, Arc::new(self));
        let unknown = "this server has /health, /metrics, and below /v1: models, chat/completions, completions, embeddings, rerank and classify";
        let routes = Router::new()
            .route("/v1/chat/completions", post(|api, body| generate(api, Route::Chat, body)))
            .route("/v1/completions", post(|api, body| generate(api, Route::Completion, body)))
            .route("/v1/embeddings", post(|api, body| predict(api, Embeddings, body)))
            .route("/v1/rerank", post(|api, body| predict(api, Rerank, body)))
            .route("/v2/rerank", post(|api, body| predict(api, Rerank, body)))
            .route("/v1/classify", post(|api, body| predict(api, Classify, body)))
            .route("/metrics", get(metrics))
            .route("/v1/models", get(models))
            .route("/v1/models/{*name}", get(model))
            .method_not_allowed_fallback(async || {
                Refusal::new(
                    StatusCode::METHOD_NOT_ALLOWED,
                    "method_not_allowed",
                    "use GET for models and metrics, and else POST",
                )
            })
            .fallback(async move || Refusal::new(StatusCode::NOT_FOUND, "unknown_url", unknown))
            .layer(DefaultBodyLimit::disable())
            .layer(from_fn_with_state(Arc::clone(&api), guard))
            // It tells nothing, and those who ask it have no key.
            .route("/health", get(async || Json(json!({"status": "ok"}))))
            .with_state(api);
        connections::serve(listener, &routes, places, write_timeout)
    }

    /// Takes a place in the queue, and reads the request off the network's thread.
    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Served) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<(T, OwnedSemaphorePermit), Refusal> {
        // Only now, so that a client that never finishes its body takes no one's place.
        let is_full =
            |_| Refusal::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", "the server's queue is full; try again soon");
        let (place, served) =
            (Arc::clone(&self.places).try_acquire_owned().map_err(is_full)?, Arc::clone(&self.served));
        // The place goes along, so that clients that hang up cannot pile up work past the limit.
        tokio::task::spawn_blocking(move || read(&served).map(|read| (read, place))).await.map_err(Refusal::failed)?
    }

    fn describe(&self, offer: &Offer) -> Value {
        json!({"id": offer.name, "object": "model", "created": self.started, "owned_by": "lora"})
    }

    fn admit(&self, head: &Parts) -> Result<(), Refusal> {
        let Some(key) = &self.served.options.api_key else {
            // Any web page can make a browser on this machine send a request here.
            let names = [HOST, ORIGIN].into_iter().filter_map(|name| head.headers.get(name));
            let why = format!("without {API_KEY}, this server answers only to localhost");
            let is_local = names.into_iter().all(|name| is_loopback(name, &self.served.options.host));
            return if is_local { Ok(()) } else { Err(Refusal::new(StatusCode::FORBIDDEN, "host_not_allowed", why)) };
        };
        let given = head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        match given {
            Some((scheme, given))
                if scheme.eq_ignore_ascii_case("bearer") && given.as_bytes().ct_eq(key.as_bytes()).into() =>
            {
                Ok(())
            }
            _ => Err(Refusal::new(
                StatusCode::UNAUTHORIZED,
                "invalid_api_key",
                "send the key as `Authorization: Bearer KEY`",
            )),
        }
    }
}

/// Passes on a request that is admitted, once its whole body has come.
async fn guard(State(api): State<Arc<Api>>, request: Request, next: Next) -> Response {
    let (head, mut body) = request.into_parts();
    let route = head.extensions.get::<MatchedPath>().cloned();
    let response = match async {
        api.admit(&head)?;
        whole(&mut body, if api.served.model.vision().is_some() { MOST_BODY_MIB_WITH_IMAGES } else { MOST_BODY_MIB })
            .await
    }
    .await
    {
        Ok(bytes) => next.run(Request::from_parts(head, bytes.into())).await,
        Err(refusal) => {
            // A client that is still sending would find its connection reset, and never read the refusal.
            tokio::spawn(timeout(PATIENCE, async move { while let Some(Ok(_)) = body.frame().await {} }));
            refusal.into_response()
        }
    };
    let route = route.as_ref().map_or("other", MatchedPath::as_str);
    api.served.metrics.requests.with_label_values(&[route, response.status().as_str()]).inc();
    response
}

async fn whole(body: &mut Body, most_mib: usize) -> Result<Bytes, Refusal> {
    let too_large = || {
        Refusal::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            "request_too_large",
            format!("the body is past the limit of {most_mib} MiB"),
        )
    };
    if body.size_hint().lower() > (most_mib << 20) as u64 {
        return Err(too_large());
    }
    match timeout(PATIENCE, Limited::new(body, most_mib << 20).collect()).await {
        Ok(Ok(collected)) => Ok(collected.to_bytes()),
        Ok(Err(cause)) if cause.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(cause)) => Err(Refusal::invalid(format!("the body could not be read: {cause}"))),
        Err(_) => Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body did not arrive in time")),
    }
}

async fn models(State(api): State<Arc<Api>>) -> Json<Value> {
    Json(json!({"object": "list", "data": Value::from_iter(api.served.offers.iter().map(|offer| api.describe(offer)))}))
}

async fn model(State(api): State<Arc<Api>>, Path(name): Path<String>) -> Result<Json<Value>, Refusal> {
    Ok(Json(api.describe(&api.served.offers[api.served.find(&name)?])))
}

async fn metrics(State(api): State<Arc<Api>>) -> Result<Response, Refusal> {
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], api.served.metrics.text().map_err(Refusal::failed)?).into_response())
}

async fn generate(State(api): State<Arc<Api>>, route: Route, bytes: Bytes) -> Result<Response, Refusal> {
    let arrived = Instant::now();
    let ((requests, delivery), place) = api.read(move |served| request::read(served, route, &bytes)).await?;
    let (events, received) = tokio::sync::mpsc::unbounded_channel();
    let (choices, is_streamed) = (requests.len(), delivery.is_streamed);
    for (choice, request) in requests.into_iter().enumerate() {
        let job = Answering { offer: delivery.offer, choice, request, events: events.clone() };
        api.jobs.send(Job::Answer(Box::new(job))).map_err(Refusal::failed)?;
    }
    drop(events);
    let reply = Reply::new(Arc::clone(&api.served), (delivery, choices), received, (place, arrived));
    Ok(match is_streamed {
        true => ([(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")], Body::new(reply)).into_response(),
        false => Json(reply.whole().await?).into_response(),
    })
}

async fn predict(State(api): State<Arc<Api>>, route: predicting::Route, bytes: Bytes) -> Result<Json<Value>, Refusal> {
    let arrived = Instant::now();
    let ((inputs, asked), _place) = api.read(move |served| predicting::read(served, route, &bytes)).await?;
    let (result, received) = tokio::sync::oneshot::channel();
    let job = Predicting { offer: asked.offer, inputs, done: Default::default(), result };
    api.jobs.send(Job::Predict(job)).map_err(Refusal::failed)?;
    let (predictions, tokens) = received.await.map_err(Refusal::failed)??;
    let (metrics, model) = (&api.served.metrics, &*api.served.offers[asked.offer].name);
    metrics.count_tokens(model, "prompt", tokens);
    metrics.duration.with_label_values(&[model]).observe(arrived.elapsed().as_secs_f64());
    asked.reply(model, &predictions, tokens).map(Json)
}

fn is_loopback(header: &HeaderValue, own_host: &str) -> bool {
    Uri::try_from(header.as_bytes()).is_ok_and(|uri| {
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        ["localhost", own_host].iter().any(|name| host.eq_ignore_ascii_case(name))
            || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}
