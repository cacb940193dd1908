//! For a language model that sees: give it a [`Vision`], and pass its embeddings through
//! [`Pass::with_images`](crate::Pass::with_images).

pub use crate::checkpoint::Preprocessor;
pub use crate::network::{Filter, ImageLayout, ImageSpan, Pixels, Vision};
