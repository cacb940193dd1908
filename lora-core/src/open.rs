//! Opens a model with its adapter, and with the task, the head and the classes that this implies.

mod files;
#[cfg(feature = "text")]
mod training;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::adapter::{AdapterFiles, SavedAdapter};
use crate::checkpoint::{Checkpoint, LoadOptions, Purpose};
use crate::config::{TaskName, Usage};
use crate::error::{Error, Result};
use crate::heads;
use crate::network::Model;
use crate::registry::ArchRegistry;
use crate::setting::{ADAPTER, MODEL, TASK};
use crate::terminal::{listed, quoted};

/// A checkpoint and perhaps an adapter, of which only the headers have been read. The command opens every model so.
///
/// ```no_run
/// use lora_core::checkpoint::LoadOptions;
/// use lora_core::{ArchRegistry, ModelFiles};
///
/// let files = ModelFiles::open(None, Some("my-adapter".as_ref()))?;
/// let model = files.load(&ArchRegistry::linked()?, LoadOptions::default())?;
/// # Ok::<(), lora_core::Error>(())
/// ```
#[derive(Debug)]
pub struct ModelFiles {
    pub(crate) checkpoint: Checkpoint,
    pub(crate) adapter: Option<(PathBuf, SavedAdapter)>,
    added_tokens: Vec<u32>,
}

impl ModelFiles {
    /// Each is a hub id, a folder or a weights file. Without `model`, the base is the one that the adapter names.
    pub fn open(model: Option<&Path>, adapter: Option<&Path>) -> Result<Self> {
        Self::open_for(None, model, adapter)
    }

    /// With the `registry` that is to load it, a model on the hub may be refused by its config alone.
    pub(crate) fn open_for(
        registry: Option<&ArchRegistry>,
        model: Option<&Path>,
        adapter: Option<&Path>,
    ) -> Result<Self> {
        Self::open_or_advise(registry, [model, adapter], &format!("pass {MODEL}"))
    }

    /// A whole model, or an adapter that names its base, for a role in which no other base can be given.
    #[cfg(feature = "text")]
    pub(crate) fn open_either(registry: Option<&ArchRegistry>, location: &Path) -> Result<Self> {
        let has_base = crate::adapter::is_adapter(&crate::checkpoint::Source::open(location)?)?;
        let fix = format!("give the model that `lora merge {MODEL} BASE` makes of it");
        Self::open_or_advise(registry, [!has_base, has_base].map(|is_it| is_it.then_some(location)), &fix)
    }

    /// `fix` is the way out when the adapter's base cannot be had.
    fn open_or_advise(
        registry: Option<&ArchRegistry>,
        [model, adapter]: [Option<&Path>; 2],
        fix: &str,
    ) -> Result<Self> {
        let adapter = adapter.map(|path| SavedAdapter::open(path).map(|saved| (path.to_owned(), saved))).transpose()?;
        let open = |location: &Path| {
            let checkpoint = Checkpoint::without_tensors(location)?;
            if let Some(registry) = registry {
                registry.check_config(&checkpoint)?;
                checkpoint.refuse_if_quantised()?;
            }
            checkpoint.with_tensors(Purpose::Loading)
        };
        let checkpoint = match (model, &adapter) {
            (Some(model), _) => open(model)?,
            (None, Some((path, saved))) => {
                let base = saved.config.base_model.as_deref().filter(|base| !base.is_empty());
                let base = base.ok_or_else(|| Error::file(path, format!("does not name its base model; {fix}")))?;
                if ["bnb-4bit", "bnb-8bit"].iter().any(|end| base.to_lowercase().ends_with(end))
                    && !Path::new(base).exists()
                {
                    let fix = format!("{fix}, with the original, unquantised model");
                    return Err(Error::file(path, format!("its base {} is a bitsandbytes copy; {fix}", quoted(base))));
                }
                let failed = |cause| Error::file(path, format!("cannot open its base model ({cause}); {fix}"));
                open(base.as_ref()).map_err(failed)?
            }
            (None, None) => return Err(Error::invalid(format!("pass {MODEL} or {ADAPTER}"))),
        };
        Self::of(checkpoint, adapter)
    }

    pub(crate) fn of(checkpoint: Checkpoint, adapter: Option<(PathBuf, SavedAdapter)>) -> Result<Self> {
        let checkpoint = match &adapter {
            Some((path, _)) => checkpoint.with_tokenizer_of(path)?,
            None => checkpoint,
        };
        Ok(Self { checkpoint, adapter, added_tokens: Vec::new() })
    }

    /// Uses the Jinja chat template in `file` instead of the model's or the adapter's.
    pub fn with_chat_template(self, file: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { checkpoint: self.checkpoint.with_chat_template(file)?, ..self })
    }

    /// Makes each of `tokens` one token. One that is new is special if it has the form `<|…|>`, or is markup of the chat template.
    #[cfg(feature = "text")]
    pub fn with_added_tokens(self, tokens: &[String]) -> Result<Self> {
        let (checkpoint, ids) = crate::tokenizer::with_added_tokens(&self.checkpoint, tokens)?;
        Ok(Self { checkpoint, added_tokens: [self.added_tokens, ids].concat(), ..self })
    }

    /// Their ids, for [`LoraConfig::trainable_tokens`](crate::LoraConfig::trainable_tokens), with any before them that
    /// `model` has no row for.
    pub fn added_tokens(&self, model: &Model) -> Vec<u32> {
        let (known, last) =
            (model.vocab_size().unwrap_or(0) as u32, self.added_tokens.iter().copied().max().unwrap_or(0));
        Vec::from_iter(BTreeSet::from_iter(self.added_tokens.iter().copied().chain(known..last)))
    }

    /// The base model's files, with the adapter's tokenizer if it brings one.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// How the adapter was asked in training.
    pub(crate) fn usage(&self) -> Usage {
        let of_adapter =
            self.adapter.as_ref().map(|(_, saved)| saved.usage.clone()).filter(|it| *it != Usage::default());
        of_adapter.or_else(|| self.checkpoint.usage()).unwrap_or_default()
    }

    /// Loads the model, and switches to the adapter. A classifier has the adapter's head and classes if it brings any.
    /// With no adapter, it has those of [`LoadOptions::labels`].
    pub fn load(&self, registry: &ArchRegistry, options: LoadOptions) -> Result<Model> {
        let Some((path, saved)) = &self.adapter else { return self.load_base(registry, options) };
        if let Some(Err(unknown)) = saved.usage.task.as_deref().map(str::parse::<TaskName>) {
            return Err(Error::file(path, format!("{unknown}; use the program that trained it")));
        }
        let likely = options
            .task_of_data
            .clone()
            .ok()
            .flatten()
            .filter(|task| [TaskName::MultiLabel, TaskName::Rerank].contains(task));
        let own =
            heads::task_of_adapter(saved, likely.or(options.task).or(heads::task_of_checkpoint(&self.checkpoint)?));
        if let Some((asked, own)) = options.task.zip(own).filter(|(asked, own)| asked != own) {
            return Err(Error::file(path, format!("was trained for {TASK} {own}, and not for {TASK} {asked}")));
        }
        let labels = heads::classes_of_saved_head(saved, &self.checkpoint, options.class_names.as_deref());
        if let Some((own, given)) =
            labels.as_ref().zip(options.class_names.as_ref()).filter(|(own, given)| own != given)
        {
            return Err(Error::file(
                path,
                format!("its head has the classes {}, and not {}", listed(own), listed(given)),
            ));
        }
        let options = LoadOptions { task: options.task.or(own), task_of_data: Ok(None), labels, ..options };
        let mut model = self.load_base(registry, options)?;
        model.load_adapter(path)?;
        if !model.labels().is_empty() {
            heads::check_saved_head(&self.checkpoint, path, &model)?;
        }
        Ok(model)
    }

    fn load_base(&self, registry: &ArchRegistry, options: LoadOptions) -> Result<Model> {
        // Building it once from shapes alone finds what is wrong with its files before the weights are downloaded.
        if self.checkpoint.weight_files().any(|file| !file.exists())
            && let Err(refusal @ Error::File { .. }) =
                registry.load(&self.checkpoint, &LoadOptions { shapes_only: true, ..options.clone() })
        {
            return Err(refusal);
        }
        registry.load(&self.checkpoint, &options)
    }
}
