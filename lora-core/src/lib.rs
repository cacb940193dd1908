//! Declarative LoRA fine-tuning for candle models.

// The macros name this crate by its path, also when it uses them itself.
extern crate self as lora_core;

mod adapter;
mod atomic;
mod capture;
pub mod checkpoint;
#[cfg(feature = "cli")]
pub mod cli;
mod config;
mod convert;
pub mod data;
mod error;
pub mod export;
pub mod generate;
mod layers;
mod model;
pub mod ops;
pub mod prelude;
mod registry;
pub mod shapes;
mod task;
pub mod train;

#[doc(hidden)]
#[path = "private/mod.rs"]
pub mod __private;

pub use adapter::*;
pub use capture::*;
pub use config::*;
pub use convert::*;
pub use error::{Error, Result};
pub use layers::*;
pub use lora_derive::*;
pub use model::*;
pub use registry::*;
pub use task::*;
