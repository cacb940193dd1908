//! Flags that several commands share.

use std::path::PathBuf;

use candle_core::{DType, Device};
use clap::{Args, ValueEnum};

use super::output::Output;
use crate::checkpoint::LoadOptions;
use crate::config::TaskName;
use crate::data::{DataOptions, Dataset};
use crate::error::{Error, Result};
use crate::ops::{Precision, Quantization};
use crate::terminal::one_of;
use crate::train::Launch;

pub(super) const DATA_HELP: &str = "Records (JSON Lines, JSON, CSV, TSV, .xlsx, Parquet), CoNLL, text, a folder of CLASS/image, or one of clips with a metadata.csv. A file, a folder, \
    a pattern, - for standard input, or a hub id; FOLDER:test picks a split. Any number";

#[derive(Debug, Args)]
pub(super) struct ModelFlags {
    /// A hub id, a folder, or a weights file such as model.gguf [default: the base that the adapter names]
    #[arg(long, required_unless_present = "adapter")]
    pub(super) model: Option<PathBuf>,
    /// A PEFT adapter to load: a hub id, a folder or a weights file
    #[arg(long)]
    pub(super) adapter: Option<PathBuf>,
}

#[derive(Debug, Args, Default)]
#[command(next_help_heading = "Memory and device")]
pub(super) struct DeviceFlags {
    /// Keep the base's linear layers quantised, as in q8_0 or q4_0 (QLoRA)
    #[arg(long, value_name = "TYPE", value_parser = one_of(Quantization::ALL, Quantization::name))]
    quantize: Option<Quantization>,
    /// The type of the base's arithmetic; adapters stay f32 [default: f32]
    #[arg(long, value_name = "TYPE")]
    dtype: Option<Float>,
    /// Multiply by frozen weights in 16-bit integers (fast) or in f32 (exact) [default: exact; in training, fast where
    /// it is faster]
    #[arg(long, value_parser = one_of(Precision::ALL, Precision::name))]
    pub(super) precision: Option<Precision>,
    /// cpu, cuda, cuda:N or metal [default: cpu]
    #[arg(long, value_parser = parse_device)]
    device: Option<DeviceName>,
    /// In training, compute activations again in the backward pass: slower, in far less memory
    #[arg(long)]
    pub(super) checkpointing: bool,
}

/// Lets a script pass one `--device` to every command.
#[derive(Debug, Args)]
pub(super) struct UnusedDeviceFlag {
    /// Has no effect: weights are converted on the CPU
    #[arg(long, value_parser = parse_device)]
    device: Option<DeviceName>,
}

impl UnusedDeviceFlag {
    pub(super) fn warn(&self, output: &Output) {
        if !matches!(self.device, None | Some(DeviceName::Cpu)) {
            output.warning("--device has no effect here: weights are converted on the CPU");
        }
    }
}

impl DeviceFlags {
    pub(super) fn load_options(&self) -> Result<LoadOptions> {
        let device = self.device.map_or(Ok(Device::Cpu), DeviceName::open)?;
        let dtype = self.dtype.map_or(DType::F32, DType::from);
        let options = LoadOptions::default().device(device).dtype(dtype).quantization(self.quantize);
        Ok(options.with(self.precision, LoadOptions::precision))
    }

    /// What a new run takes without `--precision`.
    pub(super) fn fastest_precision(&self) -> Precision {
        let is_fused = matches!((self.device, self.dtype), (None | Some(DeviceName::Cpu), None | Some(Float::F32)));
        if is_fused { Precision::fastest() } else { Precision::Exact }
    }

    /// For a command that does not train.
    pub(super) fn warn_of_idle(&self, output: &Output) {
        if self.checkpointing {
            output.warning("--checkpointing has no effect without training");
        }
    }

    pub(super) fn quantization_name(&self) -> &'static str {
        self.quantize.map_or("off", Quantization::name)
    }
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub(super) enum Float {
    F32,
    F16,
    Bf16,
}

impl From<Float> for DType {
    fn from(float: Float) -> Self {
        match float {
            Float::F32 => Self::F32,
            Float::F16 => Self::F16,
            Float::Bf16 => Self::BF16,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) enum DeviceName {
    Cpu,
    Cuda(Option<usize>),
    Metal(Option<usize>),
}

pub(super) fn parse_device(text: &str) -> Result<DeviceName, &'static str> {
    const EXPECTED: &str = "expected cpu, cuda, cuda:N or metal";
    let (kind, number) = match text.split_once(':') {
        Some((kind, number)) => (kind, Some(number.parse().map_err(|_| EXPECTED)?)),
        None => (text, None),
    };
    match (kind, number) {
        ("cpu", None) => Ok(DeviceName::Cpu),
        ("cuda", _) => Ok(DeviceName::Cuda(number)),
        ("metal", _) => Ok(DeviceName::Metal(number)),
        _ => Err(EXPECTED),
    }
}

impl DeviceName {
    /// Without a number, each rank on a machine takes the device of its own.
    pub(super) fn open(self) -> Result<Device> {
        let (feature, is_built, device) = match self {
            Self::Cpu => return Ok(Device::Cpu),
            Self::Cuda(Some(number)) => ("cuda", cfg!(feature = "cuda"), Device::new_cuda(number)),
            Self::Cuda(None) => ("cuda", cfg!(feature = "cuda"), Launch::current().own_device(Device::new_cuda)),
            Self::Metal(number) => ("metal", cfg!(feature = "metal"), Device::new_metal(number.unwrap_or(0))),
        };
        device.map_err(|cause| match is_built {
            true => Error::invalid(format!("--device {feature}: {cause}")),
            false => Error::invalid(format!("--device {feature} needs a build with `--features {feature}`")),
        })
    }
}

#[derive(Debug, Args)]
pub(super) struct ClassNamesFlag {
    /// The classes in the order of the head's rows: what the data's numbers stand for, and names for a head with none
    #[arg(long, value_name = "NAMES", value_delimiter = ',', allow_hyphen_values = true)]
    class_names: Option<Vec<String>>,
}

impl ClassNamesFlag {
    pub(super) fn names(&self) -> Option<Vec<String>> {
        self.class_names.as_ref().map(|names| names.iter().map(|name| name.trim().to_owned()).collect())
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Data")]
pub(super) struct DataFlags {
    /// Show a few examples as the model will see them, and stop
    #[arg(long)]
    pub(super) dry_run: bool,
    /// What the model is for [default: what the adapter, the data or the model says]
    #[arg(long, value_parser = task_names())]
    pub(super) task: Option<TaskName>,
    /// With several labels a text, the probability above which one is given [default: 0.5]
    #[arg(long, value_name = "PROBABILITY")]
    threshold: Option<f64>,
    /// The language of clips whose records name none, such as en [default: the adapter's, or detected]
    #[arg(long, value_name = "CODE")]
    language: Option<String>,
    /// Cut each example after this many tokens [default: the model's context]
    #[arg(long, value_name = "TOKENS")]
    pub(super) max_len: Option<usize>,
    /// The field or column that holds the prompt
    #[arg(long, value_name = "NAME")]
    prompt_field: Option<String>,
    /// The field or column that holds the completion
    #[arg(long, value_name = "NAME")]
    completion_field: Option<String>,
    /// The field or column that holds the text
    #[arg(long, value_name = "NAME")]
    text_field: Option<String>,
    /// The field or column that holds the second text of a pair, or an anchor's positive
    #[arg(long, value_name = "NAME")]
    pair_field: Option<String>,
    /// The field or column that holds the class, the labels, the number or the tags; in CoNLL, the column's number
    #[arg(long, value_name = "NAME")]
    label_field: Option<String>,
    /// Read the records without these fields, such as a score or an image that does not matter
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    ignore_field: Vec<String>,
    #[command(flatten)]
    pub(super) classes: ClassNamesFlag,
    /// Text to put between a prompt and its completion; \n and \t are understood
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = unescaped)]
    separator: Option<String>,
    /// Split a long "text" record at --max-len instead of cutting it there, as .txt and .md files always are
    #[arg(long)]
    chunk: bool,
    /// The encoding of text files, such as windows-1250 [default: detected]
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    /// A Jinja chat template to use instead of the model's; it is saved with the adapter
    #[arg(long, value_name = "FILE")]
    pub(super) chat_template: Option<PathBuf>,
}

pub(super) fn task_names() -> impl clap::builder::TypedValueParser<Value = TaskName> {
    clap::builder::TypedValueParser::try_map(
        clap::builder::PossibleValuesParser::new(crate::heads::task_names()),
        |id| id.parse(),
    )
}

/// A line break is hard to type in a shell.
pub(super) fn unescaped(text: &str) -> Result<String, std::convert::Infallible> {
    let parts = text.split(r"\\").map(|part| part.replace(r"\n", "\n").replace(r"\t", "\t"));
    Ok(parts.collect::<Vec<_>>().join("\\"))
}

impl DataFlags {
    pub(super) fn options(&self) -> DataOptions {
        DataOptions::default()
            .with(self.max_len, DataOptions::max_len)
            .with(self.prompt_field.clone(), DataOptions::prompt_field)
            .with(self.completion_field.clone(), DataOptions::completion_field)
            .with(self.text_field.clone(), DataOptions::text_field)
            .with(self.pair_field.clone(), DataOptions::pair_field)
            .with(self.threshold, DataOptions::threshold)
            .with(self.language.clone(), DataOptions::language)
            .with(self.label_field.clone(), DataOptions::label_field)
            .with(self.separator.clone(), DataOptions::separator)
            .with(self.encoding.clone(), DataOptions::encoding)
            .ignore_fields(&self.ignore_field)
            .chunk(self.chunk)
    }

    /// What reading these data sets dropped, changed or guessed.
    pub(super) fn warnings<'a>(&self, datasets: impl IntoIterator<Item = &'a Dataset> + Clone) -> Vec<String> {
        let mut warnings: Vec<String> = Vec::new();
        for warning in datasets.clone().into_iter().flat_map(Dataset::warnings) {
            warnings.extend((!warnings.contains(warning)).then(|| warning.clone()));
        }
        if self.chat_template.is_some() && !datasets.into_iter().any(|dataset| dataset.has_chats()) {
            warnings.push("--chat-template has no effect on these records, none of which is a chat".to_owned());
        }
        warnings
    }
}

/// Calls a builder's method only if its flag was given, so that the defaults live in the library alone.
pub(super) trait With: Sized {
    fn with<T>(self, flag: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        match flag {
            Some(value) => set(self, value),
            None => self,
        }
    }
}

impl<Builder> With for Builder {}
