//! What follows a model's last block for each task: which head to build, where its weights come from, and its classes.

mod choice;
mod decoder_states;
mod dense;
mod finish;
mod head;
mod ids;
mod last_token;
mod layer;
mod merged;
mod recipe;
mod saved;

pub(crate) use self::choice::task_of_checkpoint;
pub use self::head::Head;
pub(crate) use self::head::HeadEntry;
pub(crate) use self::ids::{ClassIds, folded, normalised};
pub(crate) use self::merged::{further_files, record_in_config};
pub(crate) use self::recipe::{Pooling, Recipe};
pub(crate) use self::saved::{check_saved_head, classes_of_checkpoint, classes_of_saved_head, task_of_adapter};
