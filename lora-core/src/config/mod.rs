//! What an adapter is: its settings, the layers that they select, and PEFT's spelling of them.

mod json;
mod select;
mod settings;
mod task;
mod usage;

pub(crate) use json::OneOrMany;
pub(crate) use select::{Selector, names_layer, names_module};
pub use settings::{BiasMode, LoraConfig, LoraInit};
pub(crate) use settings::{Names, TokenPlace, USUAL_ALPHA};
pub use task::TaskName;
pub(crate) use usage::{Format, USAGE_IN_CONFIG, Usage};
