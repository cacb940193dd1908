//! What a model can be trained for. Each task is one file or folder with a `#[task]`, and each objective a file with an
//! `#[objective]`. Nothing lists them.

mod batch;
mod classes;
mod columns;
mod dataset;
mod deciding;
mod embeddings;
mod encoder;
mod entry;
mod example;
mod facts;

#[cfg(feature = "image")]
mod image_classes;
mod inputs;
mod labelled_texts;
mod language_model;
mod load;
mod metric;
mod multi_label;
mod next_token;
mod number;
mod objectives;
mod opening;
mod options;
mod pairs;
mod parts;
mod passages;
mod predict;
mod prediction;
mod probe;
mod prompt;
mod recall;
mod regression;
mod rerank;
mod sampling;
mod source;
#[cfg(feature = "audio")]
mod speech;
mod split;
mod stats;
mod survey;
mod tags;
mod task;
mod teacher;
mod text_classes;
mod text_fields;
mod text_to_text;
mod weights;

pub use self::batch::Batch;
pub use self::dataset::Dataset;
pub use self::encoder::Encoder;
pub(crate) use self::encoder::check_vocabulary;
pub use self::entry::TaskEntry;
pub use self::example::{Example, Sequence};
pub use self::inputs::{Input, Inputs, Question};
pub(crate) use self::language_model::SAMPLING_SETTINGS;
pub use self::language_model::Transcripts;
pub use self::metric::Metric;
pub use self::next_token::LogProbs;
pub use self::number::Number;
pub use self::objectives::{Answers, Objective, ObjectiveEntry, Records, TrainingObjective, chosen_and_rejected};
pub(crate) use self::objectives::{Group, Reference};
pub(crate) use self::opening::{Asking, Encode, Opening, Rules, likeliest};
pub use self::options::DataOptions;
#[cfg(feature = "serve")]
pub(crate) use self::predict::Predictor;
pub(crate) use self::predict::{opening, predict_inputs, warnings_of_predicting, way_to_ask};
pub use self::predict::{predict, predict_pairs};
pub use self::prediction::{Entity, Prediction};
pub(crate) use self::probe::Probe;
pub use self::prompt::Prompt;
pub(crate) use self::prompt::{AdapterChoice, Content};
pub(crate) use self::sampling::SampledPrompt;
pub use self::source::{Reader, Source};
pub use self::stats::Stats;
pub(crate) use self::survey::Survey;
pub use self::survey::labels;
pub use self::task::{Decode, Preview, Role, TrainingTask};
pub(crate) use self::teacher::Teacher;
use crate::format::PromptFormat;
