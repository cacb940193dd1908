//! Accepts connections. axum's own loop has no limit on their number, nor on how long a client may stall.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::sync::Semaphore;
use tokio_io_timeout::TimeoutWriter;

const MOST_HEADER_BYTES: usize = 64 << 10;
/// Beyond those that the batch and the queue need. Further ones wait in the system's own queue.
const SPARE_CONNECTIONS: usize = 512;
/// For a request's headers to arrive, and again for its body.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);
/// Tokenising takes far more memory than the text, so few requests do it at once.
const READING_THREADS: usize = 2;

pub(super) fn serve(
    listener: std::net::TcpListener,
    routes: &Router,
    places: usize,
    write_timeout: Duration,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let connections = Arc::new(Semaphore::new(places + SPARE_CONNECTIONS));
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().max_blocking_threads(READING_THREADS).build()?.block_on(async {
        let listener = tokio::net::TcpListener::from_std(listener)?;
        while let Ok(permit) = Arc::clone(&connections).acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                // Such as running out of file handles, which passes as connections close.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let (service, _) = (TowerToHyperService::new(routes.clone()), stream.set_nodelay(true));
            tokio::spawn(async move {
                let mut http = http1::Builder::new();
                http.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(MOST_HEADER_BYTES);
                // Closing the connection of a client that has stopped reading frees its place.
                let mut stream = TimeoutWriter::new(stream);
                stream.set_timeout(Some(write_timeout));
                // A broken connection concerns only its own client.
                let _ = http.serve_connection(TokioIo::new(Box::pin(stream)), service).await;
                drop(permit);
            });
        }
        Ok(())
    })
}
