//! Serves a base model and its adapters in the form of OpenAI's API. Needs the `serve` feature.
//!
//! ```no_run
//! use lora_core::checkpoint::LoadOptions;
//! use lora_core::serve::{ServeOptions, Server};
//! use lora_core::{ArchRegistry, ModelFiles};
//!
//! let files = ModelFiles::open(Some("base".as_ref()), None)?;
//! let model = files.load(&ArchRegistry::linked()?, LoadOptions::default())?;
//! let mut server = Server::bind(model, files.checkpoint(), ServeOptions::default().port(8000))?;
//! server.add_adapter("pirate", "my-adapter")?;
//! server.run()?;
//! # Ok::<(), lora_core::Error>(())
//! ```

mod connections;
mod engine;
mod http;
mod log_probs;
mod metrics;
mod options;
mod parameters;
mod predicting;
mod refusal;
mod reply;
mod request;
mod served;

use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::path::Path;
use std::sync::{Arc, mpsc};

pub use self::options::ServeOptions;
use self::served::Served;
use crate::checkpoint::{Checkpoint, LoadOptions};
use crate::error::{Error, Result};
use crate::network::Model;
use crate::setting::{API_KEY, HOST, PORT};

/// A server that has its address, and answers once it [runs](Self::run).
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    served: Served,
    checkpoint: Checkpoint,
    /// For adapters that bring a head.
    pub(crate) loading: LoadOptions,
}

impl Server {
    /// Offers `model` as `base`, and any adapters that it has under their names.
    pub fn bind(model: Model, checkpoint: &Checkpoint, options: ServeOptions) -> Result<Self> {
        options.check()?;
        let place = format!("{}:{}", options.host, options.port);
        let failed = |cause| Error::invalid(format!("cannot listen on {place} ({cause}); change {HOST} or {PORT}"));
        let addresses: Vec<SocketAddr> = (&*options.host, options.port).to_socket_addrs().map_err(failed)?.collect();
        if options.api_key.is_none() && !addresses.iter().all(|address| address.ip().is_loopback()) {
            return Err(Error::invalid(format!("other machines could reach {place}, so it needs {API_KEY}")));
        }
        let loading =
            LoadOptions { shared: Some(Arc::default()), ..LoadOptions::default().device(model.device().clone()) };
        let served = Served::new(model, checkpoint, options)?;
        let listener = TcpListener::bind(&addresses[..]).map_err(failed)?;
        Ok(Self {
            address: listener.local_addr().map_err(failed)?,
            listener,
            served,
            checkpoint: checkpoint.clone(),
            loading,
        })
    }

    /// Loads an adapter, with the tokenizer and the head that it brings if any, and offers it under `name`.
    pub fn add_adapter(&mut self, name: &str, source: impl AsRef<Path>) -> Result<()> {
        self.served.add_adapter(name, source.as_ref(), &self.checkpoint, &self.loading)
    }

    /// Where it listens, which tells the port if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Answers requests for as long as the process lives.
    pub fn run(self) -> Result<()> {
        let failed = |cause| Error::invalid(format!("the server on {} failed: {cause}", self.address));
        drop(self.loading);
        let (served, (jobs, queue)) = (Arc::new(self.served), mpsc::channel());
        let api = http::Api::new(Arc::clone(&served), jobs);
        let network = std::thread::Builder::new().spawn(move || api.listen(self.listener)).map_err(failed)?;
        crate::ops::keep_freed_memory();
        engine::run(&served, &queue);
        network.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(failed)
    }
}

impl std::fmt::Debug for Server {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Server").field("address", &self.address).finish_non_exhaustive()
    }
}
