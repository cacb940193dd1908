//! Where a model runs, and in which types.

use std::ffi::{OsStr, OsString};

use candle_core::{DType, Device};

use crate::checkpoint::LoadOptions;
use crate::error::{Error, Result};
use crate::ops::{Backend, Precision, Quantization};
use crate::setting::{Choice, DEVICE, Kind, Word, settings};
use crate::train::Launch;

settings! {
    pub(crate) struct Machine, set by Machine [] {}

    "Memory and device" {
        /// Keep the base's linear layers quantised, as in q8_0 or q4_0 (QLoRA).
        quantize() "TYPE": Quantized = Quantized(None), [];
        /// The type of the base's arithmetic; adapters stay f32. Default: f32.
        dtype() "TYPE": DType = DType::F32, [];
        // The trainer records that of the model.
        /// Multiply in 16-bit integers (fast) or in f32 (exact). Default: exact; in training, the faster of the two.
        precision() "PRECISION": Option<Precision> = None, [MayChange, Follows(&["device", "dtype"])];
        /// cpu, cuda, cuda:N or metal. Default: cpu.
        device() "DEVICE": Option<DeviceName> = None, [MayChange];
        /// In training, compute activations again in the backward pass: slower, in far less memory.
        checkpointing() "": bool = false, [MayChange];
    }
}

impl Machine {
    pub(crate) fn load_options(&self) -> Result<LoadOptions> {
        let options = LoadOptions::default().device(self.device.map_or(Ok(Device::Cpu), DeviceName::open)?);
        Ok(options.dtype(self.dtype).quantization(self.quantize.0).precision(self.precision.unwrap_or_default()))
    }

    /// What a new run takes unless it is told.
    pub(super) fn fastest_precision(&self) -> Precision {
        let is_cpu = matches!(self.device, None | Some(DeviceName::Cpu));
        if is_cpu && Backend::on(&Device::Cpu, self.dtype) == Backend::Cpu {
            Precision::fastest()
        } else {
            Precision::Exact
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Quantized(pub(super) Option<Quantization>);

impl Choice for Quantized {
    fn all() -> Vec<(&'static str, Self)> {
        Quantization::ALL.iter().map(|&it| (it.name(), Self(Some(it)))).chain([("off", Self(None))]).collect()
    }
}

impl Choice for DType {
    fn all() -> Vec<(&'static str, Self)> {
        [Self::F32, Self::F16, Self::BF16].map(|it| (it.as_str(), it)).into()
    }
}

impl Choice for Precision {
    fn all() -> Vec<(&'static str, Self)> {
        [Self::Fast, Self::Exact].map(|it| (it.name(), it)).into()
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum DeviceName {
    Cpu,
    Cuda(Option<usize>),
    Metal(Option<usize>),
}

impl Word for DeviceName {
    const KIND: Kind = Kind::Text;

    fn parse(word: &OsStr) -> Result<Self, String> {
        const EXPECTED: &str = "expected cpu, cuda, cuda:N or metal";
        let text = word.to_str().ok_or(EXPECTED)?;
        let (kind, number) = match text.split_once(':') {
            Some((kind, number)) => (kind, Some(number.parse().map_err(|_| EXPECTED)?)),
            None => (text, None),
        };
        match (kind, number) {
            ("cpu", None) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda(number)),
            ("metal", _) => Ok(Self::Metal(number)),
            _ => Err(EXPECTED.to_owned()),
        }
    }

    fn word(&self) -> OsString {
        let (kind, number) = match *self {
            Self::Cpu => ("cpu", None),
            Self::Cuda(number) => ("cuda", number),
            Self::Metal(number) => ("metal", number),
        };
        number.map_or(kind.into(), |number| format!("{kind}:{number}").into())
    }
}

impl DeviceName {
    /// Without a number, each rank on a machine takes the device of its own.
    pub(crate) fn open(self) -> Result<Device> {
        let (feature, is_built, device) = match self {
            Self::Cpu => return Ok(Device::Cpu),
            Self::Cuda(Some(number)) => ("cuda", cfg!(feature = "cuda"), Device::new_cuda(number)),
            Self::Cuda(None) => ("cuda", cfg!(feature = "cuda"), Launch::current().own_device(Device::new_cuda)),
            Self::Metal(number) => ("metal", cfg!(feature = "metal"), Device::new_metal(number.unwrap_or(0))),
        };
        device.map_err(|cause| match is_built {
            true => Error::setting(DEVICE, format!("{feature}: {cause}")),
            false => Error::setting(DEVICE, format!("{feature} needs a build with `--features {feature}`")),
        })
    }
}
