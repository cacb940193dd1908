//! Finds an adapter's files, and tells their format.

use std::path::Path;

use serde_json::Value;

use super::foreign::{self, Tool};
use super::keys::Key;
use super::saved::metadata;
use super::{CONFIG_FILE, CONFIG_KEY, LABELS_KEY, OLD_WEIGHTS_FILE, SavedAdapter, USAGE_KEY, WEIGHTS_FILE};
use crate::checkpoint::{HubId, Source, TensorFile, gguf_adapter_refusal, read_json};
use crate::config::LoraConfig;
use crate::error::{Error, Result};
use crate::layers::Slot;
use crate::setting::MODEL;

/// Whether `source` holds an adapter rather than a model.
pub(crate) fn is_adapter(source: &Source) -> Result<bool> {
    let Some(file) = source.named_file() else {
        let is_peft = source.file(CONFIG_FILE)?.is_some() || TensorFile::of(source, WEIGHTS_FILE)?.is_some();
        return Ok(is_peft || (source.file("config.json")?.is_none() && foreign_weights(source)?.is_some()));
    };
    let is_low_rank = |name: &String| Key::parse(name).is_some_and(|key| key.slot == Slot::A);
    let has_factors = |file: TensorFile| file.tensors().keys().any(is_low_rank) || Tool::of(&file, false).is_some();
    Ok(file.ends_with(CONFIG_FILE) || (!is_json(file) && has_factors(TensorFile::open(file)?)))
}

fn foreign_weights(source: &Source) -> Result<Option<TensorFile>> {
    foreign::WEIGHTS_FILES.iter().find_map(|name| TensorFile::of(source, name).transpose()).transpose()
}

fn is_json(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "json")
}

impl SavedAdapter {
    /// Opens a folder, either of an adapter's files, or a hub id.
    pub(crate) fn open(location: impl AsRef<Path>) -> Result<Self> {
        let source = Source::open(location.as_ref())?;
        let tensors = match source.named_file().filter(|file| !is_json(file)) {
            Some(file) => Some(TensorFile::open(file)?),
            None => match TensorFile::of(&source, WEIGHTS_FILE)? {
                None => source.file(OLD_WEIGHTS_FILE)?.map(|file| TensorFile::open(&file)).transpose()?,
                found => found,
            },
        };
        let Some(tensors) = tensors.map_or_else(|| foreign_weights(&source), |found| Ok(Some(found)))? else {
            let why = format!("has no {WEIGHTS_FILE} or {OLD_WEIGHTS_FILE}, so it is not an adapter");
            return Err(Error::file(source.to_string(), why));
        };
        let weights = tensors.path().to_owned();
        if let Some(settings) = tensors.gguf() {
            let is_adapter = settings.get("general.type").is_some_and(|kind| kind == "adapter");
            return Err(Error::file(
                weights,
                if is_adapter { gguf_adapter_refusal() } else { format!("is a GGUF model; pass it as {MODEL}") },
            ));
        }

        // The config beside the weights is the one that people edit, but a renamed file may be another adapter's.
        let own = metadata::<Value>(&tensors, CONFIG_KEY)?;
        let beside = match source.named_file() {
            Some(file) if is_json(file) => Some(file.to_owned()),
            Some(file) if own.is_some() && !file.ends_with(WEIGHTS_FILE) => None,
            _ => source.file(CONFIG_FILE)?,
        };
        let has_config = beside.is_some() && !weights.ends_with(foreign::WEIGHTS_FILES[0]);
        if let Some(tool) = Tool::of(&tensors, has_config).filter(|_| own.is_none()) {
            return Self::open_foreign(tool, tensors, beside.as_deref());
        }
        let (json, config_path) = match (beside, own) {
            (Some(path), _) => (read_json(&path)?, path),
            (None, Some(json)) => (json, weights),
            (None, None) => {
                return Err(Error::file(weights, format!("has no {CONFIG_FILE} beside it, which holds its scale")));
            }
        };
        // Unsloth has put its own name there.
        let revision = json["revision"].as_str().filter(|it| !["", "main", "unsloth"].contains(it)).map(str::to_owned);
        let mut config = LoraConfig::from_json(json).map_err(|error| Error::file(&config_path, error))?;
        let on_hub = config.base_model.as_deref().filter(|base| !Path::new(base).exists()).and_then(HubId::parse);
        if let Some((base, revision)) = on_hub.zip(revision) {
            config.base_model = Some(base.at(&revision).to_string());
        }
        config.labels = metadata(&tensors, LABELS_KEY)?.unwrap_or_default();
        let usage = metadata(&tensors, USAGE_KEY)?.unwrap_or_default();
        Ok(Self { config, usage, config_path, tensors, foreign: None })
    }
}
