//! Adapters as PEFT's files, and as those of other tools.

mod card;
#[cfg(feature = "arithmetic")]
pub(crate) mod contents;
mod diffusion;
mod files;
mod foreign;
mod info;
mod keys;
mod listing;
mod load;
mod matching;
mod merging;
mod modules;
mod opening;
mod renewal;
mod save;
mod saved;
mod trained_records;
mod values;

pub(crate) use card::{Section, is_card, public_name};
pub use files::AdapterFiles;
pub use info::AdapterInfo;
pub use merging::with_merged_adapters;
pub(crate) use opening::is_adapter;
pub(crate) use renewal::Renewal;
pub(crate) use save::{save_active, weights_file};
pub(crate) use saved::SavedAdapter;
pub(crate) use trained_records::TrainedRecords;

pub(crate) use crate::checkpoint::{ADAPTER_CONFIG as CONFIG_FILE, ADAPTER_FILES as FILES, CARD_FILE};

pub(crate) const WEIGHTS_FILE: &str = FILES[0];
const OLD_WEIGHTS_FILE: &str = FILES[1];

/// Keys of the weights file's metadata. With its config and labels inside, that file is a whole adapter by itself.
const CONFIG_KEY: &str = "adapter_config";
const LABELS_KEY: &str = "labels";
const USAGE_KEY: &str = "usage";
