//! How Gemma sees.

mod budget;
mod embedder;
mod encoder;
pub(super) mod fourth;
mod positions;
pub(super) mod third;
