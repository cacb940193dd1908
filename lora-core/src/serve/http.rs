//! Connections, routes, and the checks that come before a request is read.

use std::convert::Infallible;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use http_body_util::{BodyExt, Either, Full, LengthLimitError, Limited};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{AUTHORIZATION, CACHE_CONTROL, CONTENT_TYPE, HOST, HeaderValue, ORIGIN, RETRY_AFTER};
use hyper::http::request::Parts;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, StatusCode, Uri};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_io_timeout::TimeoutWriter;

use super::engine::Job;
use super::refusal::Refusal;
use super::reply::{Reply, now};
use super::request::{self, Route};
use super::served::{Offer, Served};
use crate::setting::API_KEY;

const MOST_BODY_BYTES: usize = 1 << 20;
const MOST_HEADER_BYTES: usize = 64 << 10;
/// Beyond those that the batch and the queue need. Further ones wait in the system's own queue.
const SPARE_CONNECTIONS: usize = 512;
/// For a request's headers to arrive, and again for its body.
const PATIENCE: Duration = Duration::from_secs(30);
/// Tokenising takes far more memory than the text, so few requests do it at once.
const READING_THREADS: usize = 2;

type Response = hyper::Response<Either<Full<Bytes>, Reply>>;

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
        listener.set_nonblocking(true)?;
        let connections = Arc::new(Semaphore::new(self.places.available_permits() + SPARE_CONNECTIONS));
        let api = Arc::new(self);
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_all().max_blocking_threads(READING_THREADS).build()?.block_on(async {
            let listener = tokio::net::TcpListener::from_std(listener)?;
            while let Ok(permit) = Arc::clone(&connections).acquire_owned().await {
                let Ok((stream, _)) = listener.accept().await else {
                    // Such as running out of file handles, which passes as connections close.
                    tokio::time::sleep(Duration::from_millis(50)).await;
                    continue;
                };
                let (api, _) = (Arc::clone(&api), stream.set_nodelay(true));
                tokio::spawn(async move {
                    let service = service_fn(|request| async { Ok::<_, Infallible>(api.respond(request).await) });
                    let mut http = http1::Builder::new();
                    http.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(MOST_HEADER_BYTES);
                    // Closing the connection of a client that has stopped reading frees its place.
                    let mut stream = TimeoutWriter::new(stream);
                    stream.set_timeout(Some(api.served.options.write_timeout));
                    // A broken connection concerns only its own client.
                    let _ = http.serve_connection(TokioIo::new(Box::pin(stream)), service).await;
                    drop(permit);
                });
            }
            Ok(())
        })
    }

    async fn respond(&self, request: hyper::Request<Incoming>) -> Response {
        let (head, mut body) = request.into_parts();
        let outcome = self.route(&head, &mut body).await;
        if !body.is_end_stream() {
            // A client that is still sending would find its connection reset, and never read the refusal.
            tokio::spawn(timeout(PATIENCE, async move { while let Some(Ok(_)) = body.frame().await {} }));
        }
        outcome.unwrap_or_else(|refusal| {
            let mut response = json_response(&refusal.json());
            *response.status_mut() = refusal.status;
            if refusal.status == StatusCode::TOO_MANY_REQUESTS {
                response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
            }
            response
        })
    }

    async fn route(&self, head: &Parts, body: &mut Incoming) -> Result<Response, Refusal> {
        self.admit(head)?;
        let describe =
            |offer: &Offer| json!({"id": offer.name, "object": "model", "created": self.started, "owned_by": "lora"});
        let (path, offers) = (head.uri.path(), &self.served.offers);
        match (&head.method, path, path.strip_prefix("/v1/models/")) {
            (&Method::POST, "/v1/chat/completions", _) => self.generate(Route::Chat, body).await,
            (&Method::POST, "/v1/completions", _) => self.generate(Route::Completion, body).await,
            (&Method::GET, "/v1/models", _) => {
                Ok(json_response(&json!({"object": "list", "data": offers.iter().map(describe).collect::<Value>()})))
            }
            (&Method::GET, _, Some(name)) => {
                Ok(json_response(&describe(&offers[request::find_offer(&self.served, name)?])))
            }
            (_, "/v1/chat/completions" | "/v1/completions" | "/v1/models", _) => Err(Refusal::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "method_not_allowed",
                "use GET for models, and else POST",
            )),
            _ => {
                let routes = "this server has /v1/models, /v1/chat/completions and /v1/completions";
                Err(Refusal::new(StatusCode::NOT_FOUND, "unknown_url", routes))
            }
        }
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

    async fn generate(&self, route: Route, body: &mut Incoming) -> Result<Response, Refusal> {
        let too_large =
            || Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", "the body is past the limit of 1 MiB");
        if body.size_hint().lower() > MOST_BODY_BYTES as u64 {
            return Err(too_large());
        }
        let bytes = match timeout(PATIENCE, Limited::new(body, MOST_BODY_BYTES).collect()).await {
            Ok(Ok(collected)) => collected.to_bytes(),
            Ok(Err(cause)) if cause.is::<LengthLimitError>() => return Err(too_large()),
            Ok(Err(cause)) => return Err(Refusal::invalid(format!("the body could not be read: {cause}"))),
            Err(_) => {
                return Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body did not arrive in time"));
            }
        };
        // Only now, so that a client that never finishes its body takes no one's place.
        let is_full =
            |_| Refusal::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", "the server's queue is full; try again soon");
        let place = Arc::clone(&self.places).try_acquire_owned().map_err(is_full)?;
        // The place goes along, so that clients that hang up cannot pile up work past the limit.
        let served = Arc::clone(&self.served);
        let reading =
            tokio::task::spawn_blocking(move || request::read(&served, route, &bytes).map(|read| (read, place)));
        let ((request, delivery), place) = reading.await.map_err(Refusal::failed)??;

        let (events, received) = tokio::sync::mpsc::unbounded_channel();
        self.jobs.send(Job { offer: delivery.offer, request, events }).map_err(Refusal::failed)?;
        let reply = Reply::new(delivery, &self.served.offers[delivery.offer].name, received, place);
        if !delivery.is_streamed {
            return reply.whole().await.map(|object| json_response(&object));
        }
        let mut response = Response::new(Either::Right(reply));
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        Ok(response)
    }
}

fn is_loopback(header: &HeaderValue, own_host: &str) -> bool {
    Uri::try_from(header.as_bytes()).is_ok_and(|uri| {
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        ["localhost", own_host].iter().any(|name| host.eq_ignore_ascii_case(name))
            || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}

fn json_response(json: &Value) -> Response {
    let mut response = Response::new(Either::Left(Full::from(json.to_string())));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
