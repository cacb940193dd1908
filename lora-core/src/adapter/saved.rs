//! An adapter on disk, as far as it can be read without a model.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::keys::{Key, PREFIX};
use super::{CONFIG_FILE, CONFIG_KEY, LABELS_KEY, OLD_WEIGHTS_FILE, USAGE_KEY, WEIGHTS_FILE};
use crate::checkpoint::{HubId, Source, TensorFile, gguf_adapter_refusal, read_json};
use crate::config::{LoraConfig, Usage};
use crate::error::{Error, Result};
use crate::layers::Slot;
use crate::model::heads;
use crate::setting::MODEL;

/// An adapter's config, and the names and shapes of its tensors.
#[derive(Debug)]
pub(crate) struct SavedAdapter {
    pub(crate) config: LoraConfig,
    pub(crate) usage: Usage,
    /// The file that the config came from.
    pub(super) config_path: PathBuf,
    pub(super) tensors: TensorFile,
}

/// Whether `source` holds an adapter rather than a model.
pub(crate) fn is_adapter(source: &Source) -> Result<bool> {
    let Some(file) = source.named_file() else {
        return Ok(source.file(CONFIG_FILE)?.is_some() || TensorFile::of(source, WEIGHTS_FILE)?.is_some());
    };
    let is_low_rank =
        |name: &String| name.ends_with(".lora_a") || Key::parse(name).is_some_and(|key| key.slot == Slot::A);
    Ok(file.ends_with(CONFIG_FILE) || (!is_json(file) && TensorFile::open(file)?.tensors().keys().any(is_low_rank)))
}

fn is_of_mlx(config: &Value) -> bool {
    config.get("peft_type").is_none()
        && ["lora_parameters", "fine_tune_type"].iter().any(|key| config.get(key).is_some())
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
        let Some(tensors) = tensors else {
            let why = match source.file(CONFIG_FILE)?.and_then(|config| read_json(&config).ok()) {
                Some(config) if is_of_mlx(&config) => mlx_refusal(),
                _ => format!("has no {WEIGHTS_FILE} or {OLD_WEIGHTS_FILE}, so it is not an adapter"),
            };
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
        if tensors.tensors().keys().any(|name| name.ends_with(".lora_a")) {
            return Err(Error::file(weights, mlx_refusal()));
        }

        // The config beside the weights is the one that people edit, but a renamed file may be another adapter's.
        let own = metadata::<Value>(&tensors, CONFIG_KEY)?;
        let beside = match source.named_file() {
            Some(file) if is_json(file) => Some(file.to_owned()),
            Some(file) if own.is_some() && !file.ends_with(WEIGHTS_FILE) => None,
            _ => source.file(CONFIG_FILE)?,
        };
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
        Ok(Self { config, usage: metadata(&tensors, USAGE_KEY)?.unwrap_or_default(), config_path, tensors })
    }

    /// Each tensor's name, without PEFT's prefix, and its shape.
    pub(crate) fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        let tensors = self.tensors.tensors().iter();
        tensors.map(|(name, info)| (name.strip_prefix(PREFIX).unwrap_or(name), &info.shape[..]))
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = (Key, &[usize])> {
        self.shapes().filter_map(|(name, shape)| Some((Key::parse(name)?, shape)))
    }

    /// The path and rank of each adapted layer, with blocks in the order of their numbers.
    pub(crate) fn layers(&self) -> Vec<(String, usize)> {
        let factors = self.keys().filter(|(key, _)| key.slot == Slot::A);
        let mut layers: Vec<_> = factors.filter_map(|(key, shape)| Some((key.path, *shape.first()?))).collect();
        layers.sort_by_cached_key(|(path, _)| {
            path.split('.').map(|part| (part.parse::<usize>().ok(), part.to_owned())).collect::<Vec<_>>()
        });
        layers
    }

    pub(crate) fn parameters(&self) -> usize {
        self.shapes().map(|(_, shape)| shape.iter().product::<usize>()).fold(0, usize::saturating_add)
    }

    /// How many classes a saved classifier has.
    pub(crate) fn head_rows(&self) -> Option<usize> {
        let mut weights = self.keys().filter(|(key, _)| key.slot == Slot::Weight && !key.is_original);
        weights.find(|(key, _)| heads::gives_class_logits(&key.path))?.1.first().copied()
    }
}

fn metadata<T: serde::de::DeserializeOwned>(file: &TensorFile, key: &str) -> Result<Option<T>> {
    let parse = |text: &String| {
        serde_json::from_str(text)
            .map_err(|cause| Error::file(file.path(), format!("its metadata {key:?} is damaged: {cause}")))
    };
    file.metadata().get(key).map(parse).transpose()
}

fn mlx_refusal() -> String {
    let fix = format!("merge it with `mlx_lm.fuse`, and pass the result as {MODEL}");
    format!("is an adapter in mlx-lm's format, which is not PEFT's; {fix}")
}
