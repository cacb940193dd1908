//! Where a server listens, and its limits.

use std::time::Duration;

use crate::error::{Error, Result};
use crate::setting::{API_KEY, BATCH_SIZE, CACHE_MB, MAX_TOKENS};

/// The default listens on 127.0.0.1:8000 and needs no key.
#[derive(Clone)]
#[must_use]
pub struct ServeOptions {
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) api_key: Option<String>,
    pub(super) batch_size: usize,
    pub(super) queue: usize,
    pub(super) cache_mb: usize,
    pub(super) max_tokens: usize,
    pub(super) write_timeout: Duration,
    pub(super) image_size: Option<usize>,
}

impl Default for ServeOptions {
    fn default() -> Self {
        let (host, write_timeout) = ("127.0.0.1".to_owned(), Duration::from_secs(30));
        Self {
            host,
            port: 8000,
            api_key: None,
            batch_size: 16,
            queue: 64,
            cache_mb: 2000,
            max_tokens: 1024,
            write_timeout,
            image_size: None,
        }
    }
}

impl ServeOptions {
    /// The address to listen on. Any but the loopback address needs an [`api_key`](Self::api_key).
    pub fn host(self, host: impl Into<String>) -> Self {
        Self { host: host.into(), ..self }
    }

    /// With 0, the system picks a free one.
    pub fn port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    /// What each request must bring as its bearer token.
    pub fn api_key(self, key: impl Into<String>) -> Self {
        Self { api_key: Some(key.into()), ..self }
    }

    /// How many requests are answered at once. Default: 16.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size, ..self }
    }

    /// How many more may wait. Default: 64.
    pub fn queue(self, queue: usize) -> Self {
        Self { queue, ..self }
    }

    /// The megabytes for the keys and values of running requests and of earlier prompts. Default: 2,000.
    pub fn cache_mb(self, cache_mb: usize) -> Self {
        Self { cache_mb, ..self }
    }

    /// The most new tokens for a request that names no limit. Default: 1,024.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// How long a client may take in none of an answer that is ready, before it loses its place. Default: 30 seconds.
    pub fn write_timeout(self, write_timeout: Duration) -> Self {
        Self { write_timeout, ..self }
    }

    /// The size of an image after resizing, as an edge in pixels. Default: each adapter's, or the checkpoint's.
    pub fn image_size(self, pixels: usize) -> Self {
        Self { image_size: Some(pixels), ..self }
    }

    pub(super) fn cache_bytes(&self) -> usize {
        self.cache_mb.saturating_mul(1_000_000)
    }

    pub(super) fn check(&self) -> Result<()> {
        crate::images::check_longest_edge(self.image_size)?;
        let counts = [(BATCH_SIZE, self.batch_size), (CACHE_MB, self.cache_mb), (MAX_TOKENS, self.max_tokens)];
        if let Some((setting, _)) = counts.into_iter().find(|(_, count)| *count == 0) {
            return Err(Error::setting(setting, "must be at least 1"));
        }
        match &self.api_key {
            Some(key) if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Err(Error::setting(API_KEY, "must be one or more ASCII letters, digits or signs"))
            }
            _ => Ok(()),
        }
    }
}

impl std::fmt::Debug for ServeOptions {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("ServeOptions")
            .field("host", &self.host)
            .field("port", &self.port)
            .finish_non_exhaustive()
    }
}
