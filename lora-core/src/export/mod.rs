//! Writes models in formats that other programs run, and checks what was written.

#[cfg(feature = "text")]
mod agreement;
#[cfg(feature = "text")]
mod checked;
#[cfg(feature = "text")]
mod gguf;
mod merged;
mod rounding;

#[cfg(feature = "text")]
pub use agreement::{Agreement, Reference};
#[cfg(feature = "text")]
pub(crate) use checked::{GgufExport, Original, Written};
#[cfg(feature = "text")]
pub use gguf::{GgufType, save_gguf, save_gguf_adapter};
pub use merged::save_merged;

pub use crate::network::{GgufLayer, GgufLayout};
