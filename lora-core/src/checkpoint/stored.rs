//! Finds a model's tensors, in one file or in shards.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::Tensor;
use serde_json::Value;

use super::names::{WEIGHT_FILES, stays_inside};
use super::{Source, TensorFile, TensorInfo, read_json};
use crate::error::{Error, Result};
use crate::network::GgufLayer;
use crate::setting::ADAPTER;

/// A tensor's file, and its name there.
#[derive(Clone)]
pub(super) struct Stored {
    pub(super) file: Arc<TensorFile>,
    pub(super) name: String,
    /// In a GGUF file: which part of that tensor this one is, and how llama.cpp has rearranged it.
    pub(super) view: Option<Arc<(TensorInfo, GgufLayer)>>,
}

impl Stored {
    pub(super) fn info(&self) -> Option<&TensorInfo> {
        self.view.as_deref().map(|(info, _)| info).or_else(|| self.file.tensors().get(&self.name))
    }

    pub(super) fn read(&self) -> Result<Tensor> {
        let Some((info, place)) = self.view.as_deref() else { return self.file.read(&self.name) };
        place
            .original(&self.file.read_part(&self.name, info)?)
            .map_err(|cause| Error::file(self.file.path(), Error::from(cause)))
    }
}

/// What a checkpoint is opened for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// Its weights will probably be needed. A pickle's header lies all over its file, so that is downloaded at once.
    Loading,
    Describing,
}

pub(super) fn read_tensors(source: &Source, purpose: Purpose) -> Result<BTreeMap<String, Stored>> {
    let open = |name: &str| {
        if purpose == Purpose::Loading && !name.ends_with(".safetensors") {
            source.file(name)?;
        }
        TensorFile::of(source, name)
    };
    let is_index = |path: &Path| path.extension().is_some_and(|extension| extension == "json");
    if let Some(file) = source.named_file() {
        return if is_index(file) { read_shards(file, open) } else { TensorFile::open(file).map(by_name) };
    }
    for name in WEIGHT_FILES {
        let found = match is_index(name.as_ref()) {
            true => source.file(name)?.map(|index| read_shards(&index, open)).transpose()?,
            false => open(name)?.map(by_name),
        };
        if let Some(tensors) = found {
            return Ok(tensors);
        }
    }
    TensorFile::open(&lone_weights_file(source)?).map(by_name)
}

/// The one file of weights in a folder that has none of the usual names.
fn lone_weights_file(source: &Source) -> Result<PathBuf> {
    let failed = |message: &str| Err(Error::file(source.to_string(), message));
    if source.file(super::ADAPTER_CONFIG)?.is_some() {
        return failed(&format!("is an adapter, not a model; pass it as {ADAPTER}"));
    }
    let folder = match source {
        Source::Folder(folder) => folder,
        _ => {
            return failed(
                "no such folder, and no model.safetensors or pytorch_model.bin under this id in the cache or on the \
                 hub; check the spelling and the connection",
            );
        }
    };
    let is_weights = |path: &PathBuf| {
        path.extension().is_some_and(|end| ["safetensors", "pth", "pt"].iter().any(|known| end == *known))
    };
    let entries = std::fs::read_dir(folder).map_err(|cause| Error::io(folder, cause))?;
    let (mut found, others): (Vec<PathBuf>, Vec<_>) = entries.flatten().map(|entry| entry.path()).partition(is_weights);
    match (found.pop(), found.is_empty()) {
        (Some(only), true) => Ok(only),
        (Some(_), false) => {
            failed("has several weights files and no model.safetensors.index.json; name the one to use")
        }
        (None, _) if others.iter().any(|path| path.extension().is_some_and(|end| end == "gguf")) => {
            failed("has only GGUF weights; name the file itself")
        }
        (None, _) => failed("has no model.safetensors or pytorch_model.bin, whole or in shards"),
    }
}

fn by_name(file: TensorFile) -> BTreeMap<String, Stored> {
    let file = Arc::new(file);
    // safetensors' `save_model` stores one of several tied tensors, and notes the other names in the metadata.
    let tied = file.metadata().iter().filter(|(_, stored)| file.tensors().contains_key(*stored));
    let names = tied.chain(file.tensors().keys().map(|name| (name, name)));
    names
        .map(|(name, stored)| (name.clone(), Stored { file: file.clone(), name: stored.clone(), view: None }))
        .collect()
}

fn read_shards(
    index_path: &Path,
    open: impl Fn(&str) -> Result<Option<TensorFile>>,
) -> Result<BTreeMap<String, Stored>> {
    let failed = |message: String| Error::file(index_path, message);
    let index = read_json(index_path)?;
    let map = index.get("weight_map").and_then(Value::as_object);
    let map = map.ok_or_else(|| failed("has no \"weight_map\", so it is not an index of shards".to_owned()))?;
    let mut shards: BTreeMap<&str, Arc<TensorFile>> = BTreeMap::new();
    let mut tensors = BTreeMap::new();
    for (name, shard) in map {
        let shard = shard.as_str().filter(|shard| stays_inside(shard)).ok_or_else(|| {
            failed(format!("tensor {name:?}: the shard {shard} is not a file inside the model's folder"))
        })?;
        if !shards.contains_key(shard) {
            let missing = || failed(format!("the shard {shard:?} is missing; download the model again"));
            shards.insert(shard, Arc::new(open(shard)?.ok_or_else(missing)?));
        }
        let file = shards[shard].clone();
        if !file.tensors().contains_key(name) {
            return Err(Error::file(file.path(), format!("lacks the tensor {name:?}, which the index places here")));
        }
        tensors.insert(name.clone(), Stored { file, name: name.clone(), view: None });
    }
    Ok(tensors)
}
