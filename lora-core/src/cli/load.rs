//! Loads a model for a command.

use std::path::Path;

use super::flags::ModelFlags;
use super::output::Output;
use crate::checkpoint::LoadOptions;
use crate::error::Result;
use crate::network::Model;
use crate::open::ModelFiles;
use crate::runs::{load_by, open};

impl ModelFlags {
    pub(super) fn open(&self, chat_template: Option<&Path>) -> Result<ModelFiles> {
        open(self.model.as_deref(), self.adapter.as_deref(), chat_template)
    }
}

pub(super) fn load(files: &ModelFiles, options: LoadOptions, output: &Output) -> Result<Model> {
    load_by(files, options, &|warning| output.warning(warning), |registry, options| files.load(registry, options))
}
