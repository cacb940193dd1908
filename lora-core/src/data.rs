//! Reads data sets as people save them, checks them whole, and scores them in packed batches.
//!
//! It needs the `text` feature. `image`, `audio`, `parquet`, `xlsx` and `compressed` add those files.
#![cfg(feature = "text")]

pub use crate::format::PromptFormat;
pub use crate::records::{DataFiles, write_records};
pub use crate::tasks::{
    DataOptions, Dataset, Entity, Inputs, Objective, Prediction, Question, Stats, labels, predict, predict_pairs,
};
pub use crate::tokenizer::Tokenizer;
