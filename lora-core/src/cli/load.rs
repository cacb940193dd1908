//! Finds a model through the registry, with the adapter and the classes that the flags imply.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::memory;
use super::output::Output;
use crate::adapter::{AdapterFiles, SavedAdapter};
use crate::checkpoint::{Checkpoint, LoadOptions};
use crate::error::{Error, Result};
use crate::registry::ArchRegistry;
use crate::task::Model;

/// A checkpoint and perhaps an adapter, of which only the headers have been read.
pub(super) struct Files {
    pub(super) checkpoint: Checkpoint,
    pub(super) adapter: Option<(PathBuf, SavedAdapter)>,
}

impl Files {
    pub(super) fn open(model: Option<&Path>, adapter: Option<&Path>) -> Result<Self> {
        let adapter = adapter.map(|path| SavedAdapter::open(path).map(|saved| (path.to_owned(), saved))).transpose()?;
        let checkpoint = match (model, &adapter) {
            (Some(model), _) => Checkpoint::open(model)?,
            (None, Some((path, saved))) => {
                let base = saved.config.base_model.as_deref().filter(|base| !base.is_empty());
                let base = base.ok_or_else(|| Error::file(path, "does not name its base model; pass --model"))?;
                let failed = |cause| Error::file(path, format!("cannot open its base model ({cause}); pass --model"));
                Checkpoint::open(base).map_err(failed)?
            }
            (None, None) => return Err(Error::invalid("pass --model or --adapter")),
        };
        let checkpoint = match &adapter {
            Some((path, _)) => checkpoint.with_tokenizer_of(path)?,
            None => checkpoint,
        };
        Ok(Self { checkpoint, adapter })
    }

    /// Loads the model and the adapter. A classifier keeps its head unless `options` or the adapter has classes.
    pub(super) fn load(&self, options: LoadOptions, output: &Output) -> Result<Model> {
        self.load_for_classes(options, None, output)
    }

    /// As `load`. `data_classes` name the rows of a head that the adapter saved without names, as PEFT does.
    pub(super) fn load_for_classes(
        &self,
        options: LoadOptions,
        data_classes: Option<Vec<String>>,
        output: &Output,
    ) -> Result<Model> {
        memory::warn_before_loading(&self.checkpoint, &options, output);
        let classes = self.adapter_classes(data_classes).or_else(|| options.labels.clone());
        let mut model = ArchRegistry::linked()?.load(&self.checkpoint, &options.labels(classes))?;
        if let Some((path, _)) = &self.adapter {
            model.load_adapter(path)?;
        }
        Ok(model)
    }

    fn adapter_classes(&self, data_classes: Option<Vec<String>>) -> Option<Vec<String>> {
        let (_, saved) = self.adapter.as_ref()?;
        if !saved.config.labels.is_empty() {
            return Some(saved.config.labels.clone());
        }
        let rows = saved.head_rows()?;
        let of_base = self.checkpoint.setting::<BTreeMap<usize, String>>("id2label").ok().flatten();
        let of_base = of_base.map(|names| names.into_values().collect::<Vec<_>>()).filter(|names| names.len() == rows);
        // Data that uses the base's names, or numbers for them, says nothing new.
        let is_known =
            |name: &String| of_base.as_ref().is_some_and(|it| it.contains(name) || name.parse::<usize>().is_ok());
        let of_data = data_classes.filter(|names| names.len() == rows && !names.iter().all(is_known));
        Some(of_data.or(of_base).unwrap_or_else(|| (0..rows).map(|row| format!("LABEL_{row}")).collect()))
    }
}
