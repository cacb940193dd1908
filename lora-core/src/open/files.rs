//! The files that an opened model is read from, and those that its adapter needs beside it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::ModelFiles;
use crate::adapter;
use crate::checkpoint::{CHAT_TEMPLATE, MODEL_SETTINGS, Source, TOKENIZER_FILES, VOCABULARIES, read_bytes};
use crate::error::{Error, Result};

const OTHER_FILES: [&str; 3] = ["config.json", "model.safetensors.index.json", "pytorch_model.bin.index.json"];

impl ModelFiles {
    /// Writes the tokenizer beside an adapter in `folder`, if it is not the base model's own.
    pub fn save_tokenizer(&self, folder: impl AsRef<Path>) -> Result<()> {
        let files = self.tokenizer_for(folder.as_ref(), true)?;
        files.into_iter().try_for_each(|(name, bytes)| crate::atomic::write(&folder.as_ref().join(name), bytes))
    }

    /// Whether `path` is, by any spelling, one of the files that the model or the adapter is read from.
    pub(crate) fn include(&self, path: &Path) -> Result<bool> {
        let Ok(path) = path.canonicalize() else { return Ok(false) };
        let mut inputs: BTreeSet<PathBuf> = self.checkpoint.weight_files().map(Path::to_owned).collect();
        for name in TOKENIZER_FILES.iter().chain(&MODEL_SETTINGS).chain(&OTHER_FILES) {
            inputs.extend(self.checkpoint.file(name)?);
        }
        if let Some((adapter, _)) = &self.adapter {
            let source = Source::open(adapter)?;
            inputs.extend(source.named_file().map(Path::to_owned));
            for name in adapter::FILES {
                inputs.extend(source.file(name)?);
            }
        }
        Ok(inputs.iter().any(|input| input.canonicalize().is_ok_and(|input| input == path)))
    }

    /// The tokenizer files that an adapter in `out` needs beside it, to be loaded with the tokenizer it trained with.
    ///
    /// Any that `out` holds must be the same, except for a template that the user has just `replaced`.
    pub(crate) fn tokenizer_for(&self, out: &Path, replaced: bool) -> Result<Vec<(&'static str, Vec<u8>)>> {
        let holds = |name: &str| out.join(name).exists();
        let is_needed = self.checkpoint.has_other_tokenizer()
            || holds(CHAT_TEMPLATE)
            || (holds("tokenizer_config.json") && VOCABULARIES.into_iter().any(holds));
        let mut files = Vec::new();
        for name in TOKENIZER_FILES.into_iter().filter(|_| is_needed) {
            let (used, present) = (self.checkpoint.bytes(name)?, out.join(name));
            let may_differ = replaced && name == CHAT_TEMPLATE;
            if present.exists() && !may_differ && used != Some(read_bytes(&present)?) {
                let fix = "remove that tokenizer's files, give the same --chat-template and --add-tokens, or choose another --out";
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
