//! The files that an opened model is read from, and those that its adapter needs beside it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::ModelFiles;
use crate::adapter;
use crate::checkpoint::{
    Checkpoint, MESSAGE_TOKENS, MODEL_SETTINGS, SENTENCE_FILES, TEMPLATE_FILE, TOKENIZER_FILES, VOCABULARIES,
    read_bytes, read_json,
};
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::outputs::{Outputs, is_in_hub_cache};
use crate::setting::{ADD_TOKENS, CHAT_TEMPLATE, OUT};

const MODEL_FILES: [&str; 5] = [
    "config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
    adapter::CONFIG_FILE,
];

impl Checkpoint {
    /// Keeps `outputs` off every file that this is read from, or would be if it were there.
    pub(crate) fn protect(&self, outputs: &mut Outputs) {
        outputs.protect(self.paths(), "a file of the model");
        outputs.protect(Some(Path::new(self.name())).filter(|it| it.is_dir()), "the model's folder");
    }

    /// Of a model on the hub only the weights, since its cache is protected whole.
    fn paths(&self) -> BTreeSet<PathBuf> {
        let mut paths = BTreeSet::from_iter(self.weight_files().map(Path::to_owned));
        if self.is_remote() || self.gguf_file().is_some() {
            return paths;
        }
        let named = Path::new(self.name());
        let folder = if named.is_dir() { named } else { named.parent().unwrap_or(named) };
        // The neighbours of a file that is named by itself may be another model's or an adapter's.
        let own = if named.is_dir() { &MODEL_FILES[..] } else { &MODEL_FILES[..1] };
        let names = own.iter().chain(&TOKENIZER_FILES).chain(&MODEL_SETTINGS).chain(&SENTENCE_FILES);
        paths.extend(names.map(|name| folder.join(name)).chain((!named.is_dir()).then(|| named.to_owned())));
        // sentence-transformers keeps further modules in folders of their own.
        let modules = read_json(&folder.join("modules.json")).unwrap_or_default();
        let modules = modules.as_array().into_iter().flatten().filter_map(|module| module["path"].as_str());
        for module in modules.filter(|module| !module.is_empty()) {
            paths.extend(folder.join(module).read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
        }
        paths
    }
}

impl ModelFiles {
    /// Writes the tokenizer beside an adapter in `folder`, if it is not the base model's own.
    pub fn save_tokenizer(&self, folder: impl AsRef<Path>) -> Result<()> {
        let (files, mut outputs) = (self.tokenizer_for(folder.as_ref(), true)?, Outputs::default());
        self.checkpoint.protect(&mut outputs);
        files.into_iter().try_for_each(|(name, bytes)| outputs.file(&folder.as_ref().join(name), true)?.write(bytes))
    }

    /// Keeps `outputs` off the files of the model, of its chat template and of the adapter.
    pub(crate) fn protect(&self, outputs: &mut Outputs) {
        self.protect_base(outputs);
        outputs.protect(self.adapter_paths(), "a file of the adapter");
        outputs.protect(self.adapter.iter().map(|(path, _)| path).filter(|path| path.is_dir()), "the adapter's folder");
    }

    /// The same without the adapter, for a run that keeps a copy of that.
    pub(crate) fn protect_base(&self, outputs: &mut Outputs) {
        self.checkpoint.protect(outputs);
        let of_adapter = self.adapter_paths();
        outputs.protect(self.chat_template().filter(|file| !of_adapter.contains(file)), "the chat template");
    }

    /// Adds the content of all those files to `hash`.
    pub(crate) fn feed(&self, hash: &mut Fnv) -> Result<()> {
        for path in self.checkpoint.paths().into_iter().chain(self.adapter_paths()).chain(self.chat_template()) {
            // There the path has the commit in it, and the file may be yet to come.
            if is_in_hub_cache(&path) {
                hash.add_debug(&path);
            } else if path.is_file() {
                hash.add_debug(&path.file_name());
                hash.add_file(&path)?;
            }
        }
        Ok(())
    }

    /// A template that is not the base model's own.
    fn chat_template(&self) -> Option<PathBuf> {
        self.checkpoint.has_other_tokenizer().then(|| self.checkpoint.file(TEMPLATE_FILE).ok()?)?
    }

    fn adapter_paths(&self) -> BTreeSet<PathBuf> {
        let Some((named, saved)) = &self.adapter else { return BTreeSet::new() };
        let weights = saved.weights_file();
        let beside = adapter::FILES.iter().chain(&TOKENIZER_FILES).map(|name| weights.with_file_name(name));
        let named = named.is_file().then(|| named.clone());
        beside.filter(|_| !is_in_hub_cache(weights)).chain(named).chain([weights.to_owned()]).collect()
    }

    /// The tokenizer files that an adapter in `out` needs beside it, to be loaded with the tokenizer it trained with.
    ///
    /// Any that `out` holds must be the same, except for a template that the user has just `replaced`.
    pub(crate) fn tokenizer_for(&self, out: &Path, replaced: bool) -> Result<Vec<(&'static str, Vec<u8>)>> {
        let holds = |name: &str| out.join(name).exists();
        let is_needed = self.checkpoint.has_other_tokenizer()
            || holds(TEMPLATE_FILE)
            || (holds("tokenizer_config.json") && VOCABULARIES.into_iter().any(holds));
        let mut files = Vec::new();
        for name in TOKENIZER_FILES.into_iter().filter(|_| is_needed) {
            let (used, present) = (self.checkpoint.bytes(name)?, out.join(name));
            let may_differ = replaced && name == TEMPLATE_FILE;
            if present.exists() && !may_differ && !is_same_tokenizer_file(used.as_deref(), &read_bytes(&present)?) {
                let fix = format!(
                    "remove that tokenizer's files, give the same {CHAT_TEMPLATE} and {ADD_TOKENS}, or choose another {OUT}"
                );
                let message = format!(
                    "belongs to another tokenizer than this run's, yet would be loaded with the adapter; {fix}"
                );
                return Err(Error::file(present, message));
            }
            files.extend(used.map(|bytes| (name, bytes)));
        }
        Ok(files)
    }
}

/// Which tokens messages may have is this run's to say, and no part of the tokenizer.
fn is_same_tokenizer_file(used: Option<&[u8]>, present: &[u8]) -> bool {
    let settings = |bytes| {
        let mut settings: serde_json::Map<_, _> = serde_json::from_slice(bytes).ok()?;
        settings.remove(MESSAGE_TOKENS);
        Some(settings)
    };
    used.is_some_and(|used| used == present || settings(used).is_some_and(|own| Some(own) == settings(present)))
}
