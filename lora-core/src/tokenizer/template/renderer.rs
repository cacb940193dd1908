//! Where a template runs: in worker processes wherever there can be any.

use super::engine::{Engine, Setup};
use super::limits::Failure;
#[cfg(any(target_os = "linux", target_os = "macos"))]
use super::worker::{self, Pool};

/// With no worker, steps bound the time, and a deep stack takes what a mistake would need.
const LOCAL_STEPS: u64 = 10_000_000;
const LOCAL_STACK_BYTES: usize = 64 << 20;

pub(super) enum Renderer {
    #[cfg(any(target_os = "linux", target_os = "macos"))]
    Workers(Pool),
    Local(Box<Engine>, Setup),
}

impl Renderer {
    pub(super) fn new(setup: Setup) -> Result<Self, Failure> {
        #[cfg(any(target_os = "linux", target_os = "macos"))]
        if let Some(program) = worker::program() {
            return Pool::new(program, setup).map(Self::Workers);
        }
        let engine = stacker::grow(LOCAL_STACK_BYTES, || Engine::compile(&setup, Some(LOCAL_STEPS)))?;
        Ok(Self::Local(Box::new(engine), setup))
    }

    pub(super) fn render(&self, request: Vec<u8>) -> Result<String, Failure> {
        match self {
            #[cfg(any(target_os = "linux", target_os = "macos"))]
            Self::Workers(pool) => pool.render(request),
            Self::Local(engine, _) => stacker::grow(LOCAL_STACK_BYTES, || engine.render(&request)),
        }
    }

    pub(super) fn render_ahead(&self, requests: Vec<Vec<u8>>) -> Result<(), Failure> {
        match (self, requests) {
            #[cfg(any(target_os = "linux", target_os = "macos"))]
            (Self::Workers(pool), requests) => pool.render_ahead(requests),
            (Self::Local(..), _) => Ok(()),
        }
    }

    pub(super) fn source(&self) -> &str {
        match self {
            #[cfg(any(target_os = "linux", target_os = "macos"))]
            Self::Workers(pool) => &pool.setup.source,
            Self::Local(_, setup) => &setup.source,
        }
    }
}
