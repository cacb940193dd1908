//! Finds a model through the registry, with the adapter and the classes that the flags imply.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::memory;
use super::output::Output;
use crate::adapter::{AdapterFiles, SavedAdapter};
use crate::checkpoint::{Checkpoint, LoadOptions, Source, TOKENIZER_FILES, read_bytes};
use crate::data::ClassIds;
use crate::error::{Error, Result};
use crate::model::{NamedLayer, layers};
use crate::registry::ArchRegistry;
use crate::task::Model;

const MODEL_SETTINGS: [&str; 4] =
    ["config.json", "generation_config.json", "model.safetensors.index.json", "pytorch_model.bin.index.json"];
const ADAPTER_FILES: [&str; 3] = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"];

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

    /// Whether `path` is, by any spelling, one of the files that the model or the adapter is read from.
    pub(super) fn include(&self, path: &Path) -> Result<bool> {
        let Ok(path) = path.canonicalize() else { return Ok(false) };
        let mut inputs: BTreeSet<PathBuf> = self.checkpoint.weight_files().map(Path::to_owned).collect();
        for name in TOKENIZER_FILES.iter().chain(&MODEL_SETTINGS) {
            inputs.extend(self.checkpoint.file(name)?);
        }
        if let Some((adapter, _)) = &self.adapter {
            let source = Source::open(adapter)?;
            inputs.extend(source.named_file().map(Path::to_owned));
            for name in ADAPTER_FILES {
                inputs.extend(source.file(name)?);
            }
        }
        Ok(inputs.iter().any(|input| input.canonicalize().is_ok_and(|input| input == path)))
    }

    /// The tokenizer files that an adapter in `out` needs beside it, to be loaded with the tokenizer it trained with.
    pub(super) fn tokenizer_for(&self, out: &Path) -> Result<Vec<(&'static str, PathBuf)>> {
        let mut is_needed = out.join("tokenizer.json").exists() && out.join("tokenizer_config.json").exists();
        if let Some((adapter, _)) = &self.adapter {
            let own = Source::open(adapter)?.file("tokenizer.json")?;
            is_needed |= own.is_some() && own == self.checkpoint.file("tokenizer.json")?;
        }
        let mut files = Vec::new();
        for name in TOKENIZER_FILES.into_iter().filter(|_| is_needed) {
            let (used, present) = (self.checkpoint.file(name)?, out.join(name));
            if present.exists() && used.as_deref().map(read_bytes).transpose()? != Some(read_bytes(&present)?) {
                let fix = "remove that tokenizer's files, or choose another --out";
                let message = format!(
                    "belongs to another tokenizer than this run's, yet would be loaded with the adapter; {fix}"
                );
                return Err(Error::file(present, message));
            }
            files.extend(used.map(|path| (name, path)));
        }
        Ok(files)
    }

    /// Loads the model and the adapter. A classifier keeps its head unless the adapter has classes, or `options` has
    /// and there is no adapter.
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
        let registry = ArchRegistry::linked()?;
        let Some((path, _)) = &self.adapter else { return registry.load(&self.checkpoint, &options) };
        let wanted = options.labels.clone().unwrap_or_default();
        let mut model = registry.load(&self.checkpoint, &options.labels(self.adapter_classes(data_classes)))?;
        model.load_adapter(path)?;
        if !model.labels().is_empty() {
            self.check_head(path, &model, &wanted)?;
        }
        Ok(model)
    }

    /// An adapter saves only the layers that it came with, so any other that is new would stay random.
    fn check_head(&self, adapter: &Path, model: &Model, wanted: &[String]) -> Result<()> {
        let checkpoint = self.checkpoint.renamed(model.facts().tensor_name)?;
        let heads: Vec<NamedLayer> = layers(model)?.into_iter().filter(|named| named.head).collect();
        let is_supplied = |named: &NamedLayer| named.layer.weight().id() != named.layer.base().weight.id();
        let is_stored = |named: &NamedLayer| {
            let shapes = named.spellings().into_iter().filter_map(|path| checkpoint.shape(&format!("{path}.weight")));
            shapes.into_iter().any(|shape| shape == named.layer.base_dims())
        };
        if let Some(NamedLayer { path, .. }) = heads.iter().find(|named| !is_supplied(named) && !is_stored(named)) {
            let fix = "pass the --model that the adapter was trained on";
            return Err(Error::file(
                adapter,
                format!("neither this adapter nor its base has the weights of {path}; {fix}"),
            ));
        }
        let ids = ClassIds::new(model.labels());
        match wanted.iter().find(|class| ids.get(class).is_err()) {
            Some(class) if !heads.iter().any(is_supplied) => {
                let fix = "this adapter has no head of its own; merge it, then train on the result";
                Err(Error::file(adapter, format!("the base has no class {class:?}, and {fix}")))
            }
            _ => Ok(()),
        }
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
        let ids = of_base.clone().map(ClassIds::new);
        let is_known =
            |name: &String| ids.as_ref().is_some_and(|it| it.get(name).is_ok() || name.parse::<usize>().is_ok());
        let of_data = data_classes.filter(|names| names.len() == rows && !names.iter().all(is_known));
        Some(of_data.or(of_base).unwrap_or_else(|| (0..rows).map(|row| format!("LABEL_{row}")).collect()))
    }
}
