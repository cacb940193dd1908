//! The prompt format: how a question and its answer become text, and how that answer becomes a message again. Nothing else builds a prompt.
//!
//! It is [decided](Decided) once for a data set, stored with the adapter in its `Usage`, and then followed by every command
//! that asks the model, and by what is written for other programs.

#[cfg(feature = "text")]
mod answer;
#[cfg(feature = "text")]
mod asking;
#[cfg(feature = "text")]
mod columns;
#[cfg(feature = "text")]
mod decided;
#[cfg(feature = "text")]
mod gaps;
#[cfg(feature = "text")]
mod jinja;
#[cfg(feature = "text")]
mod ollama;
mod plain;
mod python;
#[cfg(feature = "text")]
mod shared;
#[cfg(feature = "text")]
mod transcript;

pub(crate) use self::python::python_snippet;
#[cfg(feature = "text")]
pub use self::{answer::ToolCall, decided::PromptFormat, transcript::Transcript};
#[cfg(feature = "text")]
pub(crate) use self::{
    answer::{AnswerParser, Demands, Expected, Parsed, ToolChoice},
    asking::Asked,
    columns::Composer,
    decided::{Decided, Wishes},
    gaps::Gaps,
    jinja::{Reader, exported_templates},
    ollama::modelfile,
    shared::Shared,
};
