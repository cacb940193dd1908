//! A model's config, its tensors and its other files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{DType, Tensor};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::names::{TEMPLATE_FILE, TOKENIZER_FILES, TOOL_TEMPLATE, VOCABULARIES};
use super::stored::{Purpose, Stored, read_tensors};
use super::{Source, TensorFile, TensorInfo, from_gguf, read_bytes, read_json, read_text};
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::network::GgufLayout;
use crate::ops::Quantization;
use crate::setting::{MODEL, QUANTIZE};

/// What PyTorch's wrappers for several devices and for compilation put before every name.
const WRAPPERS: [&str; 3] = ["module.", "_orig_mod.", "state_dict."];
/// What they put inside a name, when only a part of the model is wrapped.
const INNER_WRAPPERS: [&str; 3] = ["._orig_mod.", "._checkpoint_wrapped_module.", "._fsdp_wrapped_module."];

/// A pretrained model's files. Cloning it is cheap.
///
/// Tensor names are canonical: wrappers such as `module.` and `_orig_mod.`, and a `state_dict` that a training script
/// nested in its file, are taken off.
#[derive(Clone)]
pub struct Checkpoint {
    source: Source,
    /// Where the tokenizer is, if not with the weights.
    tokenizer: Option<Source>,
    /// A chat template that takes the place of the tokenizer's own.
    chat_template: Option<PathBuf>,
    /// Files that exist only here. If a vocabulary is one, they stand for all of the tokenizer's.
    held: Arc<BTreeMap<&'static str, Vec<u8>>>,
    is_gguf: bool,
    name: String,
    config: Option<Arc<(PathBuf, Value)>>,
    tensors: Arc<BTreeMap<String, Stored>>,
    /// While only the config has been read: whether anything has asked about the tensors.
    wants_tensors: Option<Arc<AtomicBool>>,
}

impl Checkpoint {
    /// Opens a folder, a weights file or, with the `hub` feature, a hub id.
    ///
    /// A hub id is `owner/name`, then perhaps `@revision`, then perhaps `/subfolder`.
    ///
    /// The weights are safetensors or PyTorch's `.bin` or `.pth`, whole or in shards. A weights file takes its
    /// `config.json` and tokenizer from its own folder, if they are there. A GGUF file has its own.
    pub fn open(location: impl AsRef<Path>) -> Result<Self> {
        Self::without_tensors(location.as_ref())?.with_tensors(Purpose::Loading)
    }

    /// Reads only the config, by which a model may be refused before anything large is fetched.
    pub(crate) fn without_tensors(location: &Path) -> Result<Self> {
        let source = Source::open(location)?;
        let named = source
            .named_file()
            .filter(|file| file.extension().is_none_or(|end| end != "json"))
            .map(TensorFile::open)
            .transpose()?;
        let gguf = named.as_ref().and_then(|file| Some((file, file.gguf()?)));
        let config = match gguf {
            Some((file, settings)) => Some((file.path().to_owned(), from_gguf::settings(file, settings)?)),
            None => source.file("config.json")?.map(read_config).transpose()?,
        };
        let (name, wants_tensors, is_gguf) = (source.portable_name(), Some(Arc::default()), gguf.is_some());
        let (tokenizer, chat_template, held, tensors) = Default::default();
        Ok(Self {
            name,
            source,
            tokenizer,
            chat_template,
            held,
            is_gguf,
            config: config.map(Arc::new),
            tensors,
            wants_tensors,
        })
    }

    /// llama.cpp's name for the design of a GGUF file, whose settings and tensors then have llama.cpp's names too.
    /// See [`Architecture::from_gguf`](crate::Architecture::from_gguf).
    pub fn gguf_architecture(&self) -> Option<&str> {
        self.config().filter(|_| self.is_gguf)?.get(from_gguf::ARCHITECTURE)?.as_str()
    }

    pub(crate) fn gguf_file(&self) -> Option<&Path> {
        self.source.named_file().filter(|_| self.is_gguf)
    }

    /// This GGUF file as the checkpoint that it was made from.
    pub(crate) fn as_original(&self, config: Value, layout: &GgufLayout) -> Result<Self> {
        let (config, tensors) =
            (Some(Arc::new((self.source.to_string().into(), config))), from_gguf::originals(self.stored(), layout)?);
        Ok(Self { config, tensors: Arc::new(tensors), ..self.clone() })
    }

    /// Whether all that was asked of this checkpoint so far could be answered from its config.
    pub(crate) fn config_sufficed(&self) -> bool {
        self.config.is_some() && self.wants_tensors.as_ref().is_some_and(|wants| !wants.load(Ordering::Relaxed))
    }

    pub(crate) fn is_remote(&self) -> bool {
        !matches!(self.source, Source::Folder(_) | Source::File(_))
    }

    pub(crate) fn refuse_if_quantised(&self) -> Result<()> {
        let message = format!(
            "quantised checkpoints are not supported; pass the original one with {MODEL}, and {QUANTIZE} if \
                       need be"
        );
        let quantization = self.setting::<Value>("quantization_config")?;
        quantization.map_or(Ok(()), |_| Err(self.setting_error("quantization_config", message)))
    }

    pub(crate) fn with_tensors(self, purpose: Purpose) -> Result<Self> {
        let tensors = Arc::new(read_tensors(&self.source, purpose)?);
        let mut checkpoint = Self { tensors, wants_tensors: None, ..self };
        while let Some(wrapper) = WRAPPERS.iter().find(|wrapper| checkpoint.is_wrapped_in(wrapper)) {
            checkpoint = checkpoint.renamed(|name| name[wrapper.len()..].to_owned())?;
        }
        checkpoint.renamed(|name| INNER_WRAPPERS.iter().fold(name.to_owned(), |name, inner| name.replace(inner, ".")))
    }

    fn is_wrapped_in(&self, wrapper: &str) -> bool {
        // The bound stops a name made of thousands of wrappers from taking quadratic time.
        !self.tensors.is_empty() && self.names().all(|name| name.starts_with(wrapper) && name.len() <= 1024)
    }

    /// The hub id, or the absolute path.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The content of `config.json`, if there is one.
    pub fn config(&self) -> Option<&Value> {
        self.config.as_deref().map(|(_, config)| config)
    }

    /// The `model_type` of `config.json`, if it states one.
    pub fn model_type(&self) -> Option<&str> {
        self.config()?.get("model_type")?.as_str()
    }

    /// A setting of `config.json`, or `None` if it is absent or null. Dots in `key` reach into nested objects.
    ///
    /// What the config itself does not state is looked for in its `text_config`.
    pub fn setting<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let sections = self.config().into_iter().flat_map(|config| [Some(config), config.get("text_config")]).flatten();
        let mut values = sections.filter_map(|section| {
            section.get(key).or_else(|| key.split('.').try_fold(section, |value, key| value.get(key)))
        });
        match values.find(|value| !value.is_null()) {
            None => Ok(None),
            Some(value) => T::deserialize(value).map(Some).map_err(|cause| self.setting_error(key, cause)),
        }
    }

    /// That of the adapter which was merged into it.
    pub(crate) fn usage(&self) -> Option<crate::config::Usage> {
        self.setting(crate::config::USAGE_IN_CONFIG).ok()?
    }

    /// An error that names `config.json` and the setting `key`.
    pub fn setting_error(&self, key: &str, message: impl std::fmt::Display) -> Error {
        let message = format!("{key:?}: {message}");
        match self.config.as_deref() {
            Some((path, _)) => Error::file(path, message),
            None => self.error(message),
        }
    }

    /// The local path of another of the model's files, such as `tokenizer.json`, downloaded if need be.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        match (&self.chat_template, &self.tokenizer) {
            (Some(template), _) if name == TEMPLATE_FILE => Ok(Some(template.clone())),
            (Some(_), _) if name == TOOL_TEMPLATE => Ok(None),
            _ if self.held.contains_key(VOCABULARIES[0]) && TOKENIZER_FILES.contains(&name) => Ok(None),
            (_, Some(tokenizer)) if TOKENIZER_FILES.contains(&name) => tokenizer.file(name),
            // Its neighbours may be any other model's.
            _ if self.is_gguf => Ok(None),
            _ => self.source.file(name),
        }
    }

    /// This checkpoint with further files that exist only in memory.
    pub(crate) fn holding(&self, files: impl IntoIterator<Item = (&'static str, Vec<u8>)>) -> Self {
        Self { held: Arc::new((*self.held).clone().into_iter().chain(files).collect()), ..self.clone() }
    }

    fn held(&self, name: &str) -> Option<&Vec<u8>> {
        self.held.get(name).filter(|_| self.chat_template.is_none() || ![TEMPLATE_FILE, TOOL_TEMPLATE].contains(&name))
    }

    /// The path by which errors name one of the model's files, if it has that one, on disk or in memory.
    pub(crate) fn origin(&self, name: &str) -> Result<Option<PathBuf>> {
        self.held(name).map_or_else(|| self.file(name), |_| Ok(Some(self.source.to_string().into())))
    }

    pub(crate) fn bytes(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.held(name)
            .map_or_else(|| self.file(name)?.as_deref().map(read_bytes).transpose(), |bytes| Ok(Some(bytes.clone())))
    }

    pub(crate) fn text(&self, name: &str) -> Result<Option<String>> {
        match self.held(name) {
            Some(bytes) => Ok(Some(String::from_utf8_lossy(bytes).into_owned())),
            None => self.file(name)?.as_deref().map(read_text).transpose(),
        }
    }

    /// Takes the tokenizer from an adapter's folder or hub id, if it has one, as those that add tokens do. An adapter
    /// may also bring a chat template alone.
    pub fn with_tokenizer_of(self, adapter: impl AsRef<Path>) -> Result<Self> {
        let source = Source::open(adapter)?;
        if source.file("tokenizer_config.json")?.is_some() {
            for name in VOCABULARIES {
                if source.file(name)?.is_some() {
                    return Ok(Self { tokenizer: Some(source), held: Arc::default(), ..self });
                }
            }
        }
        Ok(Self { chat_template: self.chat_template.or(source.file(TEMPLATE_FILE)?), ..self })
    }

    /// Uses the Jinja chat template in `file` instead of the model's own.
    pub(crate) fn with_chat_template(self, file: impl AsRef<Path>) -> Result<Self> {
        read_text(file.as_ref())?;
        Ok(Self { chat_template: Some(file.as_ref().to_owned()), ..self })
    }

    /// Whether any of the tokenizer's files come from elsewhere than the weights.
    pub(crate) fn has_other_tokenizer(&self) -> bool {
        self.tokenizer.is_some() || self.chat_template.is_some() || !self.held.is_empty()
    }

    /// A hash of every tensor, and of the settings that can change what the model computes.
    pub(crate) fn fingerprint(&self) -> Result<u64> {
        let mut hash = Fnv::new();
        for (name, stored) in self.tensors.iter() {
            let Some(info) = stored.info() else { continue };
            hash.add_bytes(name.as_bytes());
            hash.add(stored.file.checksum(info)?.into());
        }
        let mut settings = self.config().cloned().unwrap_or_default();
        settings.sort_all_objects();
        let is_incidental = |key: &str| key.starts_with('_') || ["transformers_version", "use_cache"].contains(&key);
        for (key, value) in settings.as_object().into_iter().flatten().filter(|(key, _)| !is_incidental(key)) {
            hash.add_bytes(format!("{key}={value}").as_bytes());
        }
        Ok(hash.0)
    }

    /// The tensors' names, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.stored().keys().map(String::as_str)
    }

    /// The shape of a tensor, or `None` if there is no such tensor.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.info(name).map(|info| info.shape.as_slice())
    }

    /// The type in which a tensor is stored, or `None` if there is no such tensor.
    pub fn dtype(&self, name: &str) -> Option<DType> {
        self.info(name).map(|info| info.dtype)
    }

    /// How a tensor of a GGUF file is quantised, and the bytes that any tensor takes.
    pub(crate) fn storage(&self, name: &str) -> Option<(Option<Quantization>, u64)> {
        self.info(name).map(|info| (info.format, info.bytes()))
    }

    /// The number of values in all floating-point tensors.
    pub fn parameter_count(&self) -> usize {
        let stored: BTreeMap<_, _> = self.stored().iter().map(|(name, stored)| (&stored.name, name)).collect();
        let floats = stored.values().filter_map(|name| self.info(name)).filter(|info| info.dtype.is_float());
        floats.map(|info| info.shape.iter().product::<usize>()).sum()
    }

    /// Reads a tensor onto the CPU, in its stored type. A quantised one is as [`quantize`](crate::ops::quantize) gives it.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let stored = self.stored().get(name).ok_or_else(|| self.tensor_error(name, "is missing"))?;
        stored.read()
    }

    /// Gives `take` the same, some rows at a time if it can.
    pub(crate) fn tensor_slices(&self, name: &str, take: &mut dyn FnMut(&Tensor) -> Result<()>) -> Result<()> {
        match self.stored().get(name).filter(|stored| stored.view.is_none()) {
            Some(stored) => stored.file.read_slices(&stored.name, take),
            None => take(&self.tensor(name)?),
        }
    }

    /// The content of another of the model's JSON files.
    pub(crate) fn json(&self, name: &str) -> Result<Option<Value>> {
        match self.held(name) {
            Some(bytes) => serde_json::from_slice(bytes).map(Some).map_err(|cause| self.error(cause)),
            None => self.file(name)?.map(|path| read_json(&path)).transpose(),
        }
    }

    /// The files that hold the tensors, some of them more than once.
    pub(crate) fn weight_files(&self) -> impl Iterator<Item = &Path> {
        self.tensors.values().map(|stored| stored.file.path())
    }

    /// An error that names the checkpoint as the user did.
    pub(crate) fn error(&self, message: impl std::fmt::Display) -> Error {
        Error::file(self.source.to_string(), message)
    }

    /// An error that names a tensor and the file that holds it.
    pub(crate) fn tensor_error(&self, name: &str, message: impl std::fmt::Display) -> Error {
        match self.tensors.get(name) {
            Some(stored) => Error::file(stored.file.path(), format!("tensor {:?} {message}", stored.name)),
            None => self.error(format!("tensor {name:?} {message}")),
        }
    }

    /// The same tensors under other names.
    pub(crate) fn renamed(&self, rename: impl Fn(&str) -> String) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for (name, stored) in self.tensors.iter() {
            if let Some(other) = tensors.insert(rename(name), stored.clone()) {
                return Err(self.tensor_error(name, format!("is there twice, also as {:?}", other.name)));
            }
        }
        Ok(Self { tensors: Arc::new(tensors), ..self.clone() })
    }

    fn info(&self, name: &str) -> Option<&TensorInfo> {
        self.stored().get(name).and_then(Stored::info)
    }

    fn stored(&self) -> &BTreeMap<String, Stored> {
        self.wants_tensors.iter().for_each(|wants| wants.store(true, Ordering::Relaxed));
        &self.tensors
    }
}

impl std::fmt::Debug for Checkpoint {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Checkpoint").field("name", &self.name).field("tensors", &self.tensors.len()).finish()
    }
}

fn read_config(path: PathBuf) -> Result<(PathBuf, Value)> {
    let config = read_json(&path)?;
    if !config.is_object() {
        return Err(Error::file(&path, "is not a JSON object of settings"));
    }
    if config.get("model_type").is_some_and(|model_type| !model_type.is_string()) {
        return Err(Error::file(&path, "\"model_type\" is not a string"));
    }
    Ok((path, config))
}
