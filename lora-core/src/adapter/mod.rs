//! Adapters as PEFT's files.

mod card;
mod files;
mod info;
mod keys;
mod load;
mod renewal;
mod save;
mod saved;

pub(crate) use card::{Section, is_card, public_name};
pub use files::AdapterFiles;
pub use info::AdapterInfo;
pub(crate) use renewal::Renewal;
pub(crate) use save::save_active;
pub(crate) use saved::{SavedAdapter, is_adapter};

pub(crate) const CONFIG_FILE: &str = crate::checkpoint::ADAPTER_CONFIG;
pub(crate) const WEIGHTS_FILE: &str = "adapter_model.safetensors";
const OLD_WEIGHTS_FILE: &str = "adapter_model.bin";
/// The files that an adapter may be read from.
pub(crate) const FILES: [&str; 3] = [WEIGHTS_FILE, OLD_WEIGHTS_FILE, CONFIG_FILE];
pub(crate) const CARD_FILE: &str = "README.md";

/// Keys of the weights file's metadata. With its config and labels inside, that file is a whole adapter by itself.
const CONFIG_KEY: &str = "adapter_config";
const LABELS_KEY: &str = "labels";
const USAGE_KEY: &str = "usage";
