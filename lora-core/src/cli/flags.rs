//! Flags that several commands share.

use std::path::PathBuf;

use clap::Args;

use super::output::Output;
use super::table_flags::{FlagsOf, word};
use crate::runs::{DeviceName, Machine};

#[derive(Debug, Args)]
pub(super) struct ModelFlags {
    /// A hub id, a folder, or a weights file such as model.gguf [default: the base that the adapter names]
    #[arg(long, required_unless_present = "adapter")]
    pub(super) model: Option<PathBuf>,
    /// A PEFT adapter to load: a hub id, a folder or a weights file
    #[arg(long)]
    pub(super) adapter: Option<PathBuf>,
}

pub(super) type DeviceFlags = FlagsOf<Machine>;

impl DeviceFlags {
    /// For a command that does not train.
    pub(super) fn warn_of_idle(&self, output: &Output) {
        if self.checkpointing {
            output.warning("--checkpointing has no effect without training");
        }
    }
}

/// Lets a script pass one `--device` to every command.
#[derive(Debug, Args)]
pub(super) struct UnusedDeviceFlag {
    /// Has no effect: weights are converted on the CPU
    #[arg(long, value_parser = word::<DeviceName>())]
    device: Option<DeviceName>,
}

impl UnusedDeviceFlag {
    pub(super) fn warn(&self, output: &Output) {
        if !matches!(self.device, None | Some(DeviceName::Cpu)) {
            output.warning("--device has no effect here: weights are converted on the CPU");
        }
    }
}

#[derive(Debug, Args)]
pub(super) struct ClassNamesFlag {
    /// The classes in the order of the head's rows: what the data's numbers stand for, and names for a head with none
    #[arg(long, value_name = "NAMES", value_delimiter = ',', allow_hyphen_values = true)]
    class_names: Option<Vec<String>>,
}

impl ClassNamesFlag {
    pub(super) fn names(&self) -> Option<Vec<String>> {
        self.class_names.as_ref().map(|names| names.iter().map(|name| name.trim().to_owned()).collect())
    }
}

pub(super) fn unescaped(text: &str) -> Result<String, std::convert::Infallible> {
    Ok(crate::setting::unescaped(text))
}

/// Calls a builder's method only if its flag was given, so that the defaults live in the library alone.
pub(super) trait With: Sized {
    fn with<T>(self, flag: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        match flag {
            Some(value) => set(self, value),
            None => self,
        }
    }
}

impl<Builder> With for Builder {}
