//! Writes text with a language model, for one prompt or for many at once. Needs the `text` feature.
//!
//! ```no_run
//! use lora_core::checkpoint::LoadOptions;
//! use lora_core::generate::{GenerateOptions, Generator, Prompt};
//! use lora_core::{AdapterFiles, ArchRegistry, ModelFiles};
//!
//! let files = ModelFiles::open(Some("base".as_ref()), None)?;
//! let mut model = files.load(&ArchRegistry::linked()?, LoadOptions::default())?;
//! model.load_named_adapter("pirate", "my-adapter")?;
//!
//! let chat = Prompt::messages(serde_json::json!([{"role": "user", "content": "Hello"}]))?;
//! let prompts = [chat.clone().adapter(Some("pirate")), chat.adapter(None)];
//! let answers = Generator::new(files.checkpoint())?.answer_all(&model, &prompts, &GenerateOptions::default(), |_| ())?;
//! println!("{}\n{}", answers[0].text(), answers[1].text());
//! # Ok::<(), lora_core::Error>(())
//! ```
#![cfg(feature = "text")]

mod batch;
mod constraint;
mod conversation;
mod generation;
mod generator;
#[cfg(feature = "cli")]
mod json_scores;
mod log_probs;
mod options;
mod prompt_cache;
mod questions;
mod request;
mod sampler;
mod samples;
mod scores;
mod stream;
mod words;
mod writer;

pub(crate) use self::batch::{Batch, Event, probe, writes_no_text};
pub use self::conversation::Conversation;
pub use self::generation::Generation;
pub use self::generator::Generator;
#[cfg(feature = "cli")]
pub(crate) use self::json_scores::JsonScores;
pub use self::options::GenerateOptions;
pub(crate) use self::questions::{Answered, cut_answers, references};
pub(crate) use self::request::Request;
pub(crate) use self::samples::sample;
pub use self::scores::{TextScores, word_error_rate};
#[cfg(feature = "serve")]
pub(crate) use self::{log_probs::TokenLogProbs, writer::Piece};
pub use crate::format::ToolCall;
pub use crate::tasks::Prompt;
