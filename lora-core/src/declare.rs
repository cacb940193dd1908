//! What a task or an objective is declared with. The built-in ones use the same traits.
//!
//! | To add | Implement | Register it with |
//! |---|---|---|
//! | a loss on a language model's log-probabilities | [`TrainingObjective`] | [`objective`] |
//! | a kind of record, with its head, loss, metrics and predictions | [`TrainingTask`] | [`task`] |
//! | how a chat template's models write reasoning and tool calls | an [`AnswerSyntax`] | [`answer_syntax!`](crate::answer_syntax) |
//!
//! Data goes one way. A [`Reader`] makes each [`Record`] a typed value, the [`Encoder`] makes that an [`Example`], and a
//! [`Batch`] of those has a [`Loss`].
#![cfg(feature = "text")]

pub use lora_derive::{objective, task};

pub use crate::data::{DataFiles, DataOptions, Inputs, Prediction, Stats};
pub use crate::format::Transcript;
pub use crate::hash::Fnv;
pub use crate::heads::Head;
pub use crate::images::ImageFile;
pub use crate::network::{Loss, Metrics, Scores};
pub use crate::ops::{Divergence, log_sigmoid};
pub use crate::records::meaning::Meaning;
pub use crate::records::values::Refusal;
pub use crate::records::{AnyOf, Columns, Fields, Record};
pub use crate::setting::{LABEL_FIELD, PAIR_FIELD, TEXT_FIELD};
pub use crate::tasks::{
    Answers, Batch, Decode, Encoder, Example, Input, LogProbs, Metric, Number, Preview, Reader, Records, Role,
    Sequence, Source, TrainingObjective, TrainingTask, Transcripts, chosen_and_rejected,
};
pub use crate::tokenizer::{AnswerSyntax, CallSyntax, Chat, Message, Part};
