//! Reads data sets as people save them, checks them whole, and scores them in packed batches.
//!
//! Text needs the `text` feature, Parquet the `parquet` feature and image folders the `image` feature.
#![cfg(any(feature = "text", feature = "image"))]

mod classes;
mod dataset;
mod example;
#[cfg(feature = "text")]
mod files;
#[cfg(feature = "image")]
mod images;
mod loss;
mod options;
mod parallel;
mod predict;
mod preview;
mod stats;
mod terminal;
#[cfg(feature = "text")]
mod text;
mod untrusted;

pub use classes::labels;
#[cfg(feature = "cli")]
pub(crate) use classes::{ClassIds, is_pipe};
pub use dataset::Dataset;
pub use options::DataOptions;
pub use predict::{Prediction, predict};
pub use stats::Stats;
pub(crate) use terminal::printable;
#[cfg(feature = "text")]
pub use text::Tokenizer;
#[cfg(feature = "text")]
pub(crate) use text::check_vocabulary;

/// The error for data that this build was compiled without.
#[cfg(not(all(feature = "parquet", feature = "image")))]
fn needs_feature(path: &std::path::Path, feature: &str) -> crate::Error {
    crate::Error::file(path, format!("reading this needs the `{feature}` feature of lora-core"))
}
