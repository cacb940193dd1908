//! The routes, and the checks that come before a request is read.

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, mpsc};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Path, Request, State};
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
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::connections::{self, PATIENCE};
use super::engine::Job;
use super::refusal::Refusal;
use super::reply::{Reply, now};
use super::request::{self, Route};
use super::served::{Offer, Served};
use crate::setting::API_KEY;

const MOST_BODY_BYTES: usize = 1 << 20;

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
        let unknown = "this server has /v1/models, /v1/chat/completions and /v1/completions";
        let routes = Router::new()
            .route("/v1/chat/completions", post(|api, body| generate(api, Route::Chat, body)))
            .route("/v1/completions", post(|api, body| generate(api, Route::Completion, body)))
            .route("/v1/models", get(models))
            .route("/v1/models/{*name}", get(model))
            .method_not_allowed_fallback(async || {
                Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", "use GET for models, and else POST")
            })
            .fallback(async move || Refusal::new(StatusCode::NOT_FOUND, "unknown_url", unknown))
            .layer(from_fn_with_state(Arc::clone(&api), guard))
            .with_state(api);
        connections::serve(listener, &routes, places, write_timeout)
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
    match async {
        api.admit(&head)?;
        whole(&mut body).await
    }
    .await
    {
        Ok(bytes) => next.run(Request::from_parts(head, bytes.into())).await,
        Err(refusal) => {
            // A client that is still sending would find its connection reset, and never read the refusal.
            tokio::spawn(timeout(PATIENCE, async move { while let Some(Ok(_)) = body.frame().await {} }));
            refusal.into_response()
        }
    }
}

async fn whole(body: &mut Body) -> Result<Bytes, Refusal> {
    let too_large =
        || Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", "the body is past the limit of 1 MiB");
    if body.size_hint().lower() > MOST_BODY_BYTES as u64 {
        return Err(too_large());
    }
    match timeout(PATIENCE, Limited::new(body, MOST_BODY_BYTES).collect()).await {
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
    Ok(Json(api.describe(&api.served.offers[request::find_offer(&api.served, &name)?])))
}

async fn generate(State(api): State<Arc<Api>>, route: Route, bytes: Bytes) -> Result<Response, Refusal> {
    // Only now, so that a client that never finishes its body takes no one's place.
    let is_full =
        |_| Refusal::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", "the server's queue is full; try again soon");
    let place = Arc::clone(&api.places).try_acquire_owned().map_err(is_full)?;
    // The place goes along, so that clients that hang up cannot pile up work past the limit.
    let served = Arc::clone(&api.served);
    let reading = tokio::task::spawn_blocking(move || request::read(&served, route, &bytes).map(|read| (read, place)));
    let ((request, delivery), place) = reading.await.map_err(Refusal::failed)??;

    let (events, received) = tokio::sync::mpsc::unbounded_channel();
    api.jobs.send(Job { offer: delivery.offer, request, events }).map_err(Refusal::failed)?;
    let reply = Reply::new(delivery, &api.served.offers[delivery.offer].name, received, place);
    Ok(match delivery.is_streamed {
        true => ([(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")], Body::new(reply)).into_response(),
        false => Json(reply.whole().await?).into_response(),
    })
}

fn is_loopback(header: &HeaderValue, own_host: &str) -> bool {
    Uri::try_from(header.as_bytes()).is_ok_and(|uri| {
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        ["localhost", own_host].iter().any(|name| host.eq_ignore_ascii_case(name))
            || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}
