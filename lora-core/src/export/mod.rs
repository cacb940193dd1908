//! Writes models in formats that other programs run.

#[cfg(feature = "text")]
mod gguf;
mod merged;

#[cfg(feature = "text")]
pub use gguf::*;
pub use merged::*;
