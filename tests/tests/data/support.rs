//! A tiny model in a folder of its own, whose files a test may change.

use std::fs;
use std::path::{Path, PathBuf};

use lora_core::checkpoint::{Checkpoint, LoadOptions};
use lora_core::data::{DataOptions, Dataset};
use lora_core::{ArchRegistry, Model, Result};
use lora_tests::fixture;
use serde_json::Value;
use tempfile::TempDir;

pub(crate) struct Folder(TempDir);

impl Folder {
    /// A copy of a fixture model.
    pub(crate) fn of(model: &str) -> Self {
        Self(tempfile::tempdir().unwrap()).with(&format!("models/{model}"))
    }

    /// A model with one of the templates in `data/templates/answers`, and its tokens.
    pub(crate) fn in_style(style: &str) -> Self {
        Self::of_family(&fs::read_to_string(fixture(&format!("data/templates/answers/{style}.jinja"))).unwrap())
    }

    pub(crate) fn of_family(template: &str) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        lora_tests::model_with_template(template, folder.0.path());
        folder
    }

    /// Adds the files of another fixture folder.
    pub(crate) fn with(self, source: &str) -> Self {
        self.copy(&fixture(source), Path::new(""));
        self
    }

    fn copy(&self, source: &Path, to: &Path) {
        for entry in fs::read_dir(source).unwrap().map(Result::unwrap) {
            match fs::read(entry.path()) {
                Ok(bytes) => drop(self.write(to.join(entry.file_name()), bytes)),
                Err(_) => self.copy(&entry.path(), &to.join(entry.file_name())),
            }
        }
    }

    pub(crate) fn with_tokenizer(self, style: &str) -> Self {
        self.with(&format!("data/tokenizers/{style}"))
    }

    /// Takes the place of the model's own tokenizer.
    pub(crate) fn with_vocabulary(self, style: &str) -> Self {
        let config = fs::read(self.path("config.json")).unwrap();
        fs::remove_file(self.path("tokenizer.json")).unwrap();
        let folder = self.with(&format!("data/vocabularies/{style}"));
        let class = read_json(&folder.path("config.json"))["model_type"].clone();
        folder.write("config.json", config);
        let classes = [("gpt2", "GPT2Tokenizer"), ("bert", "BertTokenizer"), ("roberta", "RobertaTokenizer")];
        match classes.into_iter().find(|(model_type, _)| class == *model_type) {
            Some((_, class)) => folder.set("tokenizer_config.json", "tokenizer_class", class.into()),
            None => folder,
        }
    }

    pub(crate) fn with_template(self, source: &str) -> Self {
        self.write("chat_template.jinja", source);
        self
    }

    /// Sets one key of a JSON file.
    pub(crate) fn set(self, file: &str, key: &str, value: Value) -> Self {
        let mut json = read_json(&self.path(file));
        json[key] = value;
        self.write(file, json.to_string());
        self
    }

    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    pub(crate) fn load(self) -> Loaded {
        self.load_with(&LoadOptions::default())
    }

    pub(crate) fn load_with(self, options: &LoadOptions) -> Loaded {
        let checkpoint = Checkpoint::open(self.0.path()).unwrap();
        let model = ArchRegistry::linked().unwrap().load(&checkpoint, options).unwrap();
        Loaded { folder: self, checkpoint, model }
    }
}

pub(crate) struct Loaded {
    pub(crate) folder: Folder,
    pub(crate) checkpoint: Checkpoint,
    pub(crate) model: Model,
}

impl Loaded {
    pub(crate) fn open(&self, path: impl AsRef<Path>, options: &DataOptions) -> Result<Dataset> {
        Dataset::load(path, &self.model, &self.checkpoint, options)
    }

    pub(crate) fn read_with(&self, name: &str, bytes: impl AsRef<[u8]>, options: &DataOptions) -> Result<Dataset> {
        self.open(self.folder.write(name, bytes), options)
    }

    #[track_caller]
    pub(crate) fn read(&self, name: &str, bytes: impl AsRef<[u8]>) -> Dataset {
        self.read_with(name, bytes, &DataOptions::default()).unwrap()
    }

    /// The one record as the model sees it, with its supervised parts in brackets and `¦` between its examples.
    #[track_caller]
    pub(crate) fn shown(&self, record: Value) -> String {
        examples(&self.read("one.jsonl", record.to_string())).join("¦")
    }

    /// The error for a file, without the folder's path.
    #[track_caller]
    pub(crate) fn refusal(&self, name: &str, bytes: impl AsRef<[u8]>) -> String {
        let error = self.read_with(name, bytes, &DataOptions::default()).unwrap_err().to_string();
        error.replace(self.folder.path("").to_str().unwrap(), "")
    }

    /// The mean loss over the whole data set as one batch.
    pub(crate) fn loss(&self, dataset: &Dataset) -> f32 {
        let all = Vec::from_iter(0..dataset.len());
        dataset.loss(&self.model, &all, false).unwrap().mean().to_scalar().unwrap()
    }
}

/// Each example's text, with its supervised parts in brackets.
pub(crate) fn examples(dataset: &Dataset) -> Vec<String> {
    let preview = dataset.preview(usize::MAX).unwrap();
    let text = |part: &str| part.split_once('\n').unwrap().1.strip_suffix('\n').unwrap().to_owned();
    preview.split("\n--- example ").skip(1).map(text).collect()
}

/// Asserts that there is one warning for each list of parts, in that order.
#[track_caller]
pub(crate) fn assert_warns(dataset: &Dataset, expected: &[&[&str]]) {
    assert_eq!(dataset.warnings().len(), expected.len(), "{:#?}", dataset.warnings());
    dataset.warnings().iter().zip(expected).for_each(|(warning, parts)| assert_mentions(warning, parts));
}

pub(crate) fn llama() -> Loaded {
    Folder::of("llama").load()
}

/// The same with no chat template, so that a prompt and its completion are plain text.
pub(crate) fn base_llama() -> Loaded {
    Folder::of("llama").set("tokenizer_config.json", "chat_template", Value::Null).load()
}

pub(crate) fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// What transformers computed for the tiny models.
pub(crate) fn outputs() -> Value {
    read_json(&fixture("data/outputs.json"))
}

#[track_caller]
pub(crate) fn assert_logits(actual: &[f32], expected: &Value) {
    let expected: Vec<f32> = serde_json::from_value(expected.clone()).unwrap();
    let close = actual.len() == expected.len() && actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4);
    assert!(close, "{actual:?} is not {expected:?}");
}

#[track_caller]
pub(crate) fn assert_mentions(message: impl ToString, parts: &[&str]) {
    let message = message.to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}
