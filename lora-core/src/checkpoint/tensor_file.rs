//! One file of tensors, in the safetensors format, PyTorch's or GGUF.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use candle_core::{DType, Device, Tensor, WithDType};

use super::header::{Header, TensorInfo};
use super::source::{Source, open_regular};
use super::{gguf, safetensors, torch};
use crate::error::{Error, Result};
use crate::untrusted::refuse_lfs_pointer;

/// A file whose header has been checked: every tensor lies inside it.
#[derive(Debug)]
pub(crate) struct TensorFile {
    path: PathBuf,
    content: Mutex<Content>,
    header: Header,
}

#[derive(Debug)]
enum Content {
    Open(File),
    /// Made from the file's own tensors.
    Converted(BTreeMap<String, Tensor>),
    /// Still on the hub, under this name.
    #[cfg(feature = "hub")]
    Remote(super::Repository, String),
}

impl TensorFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let (mut file, length) = open_regular(path)?;
        let header = read_header(path, &mut file, length)?;
        Ok(Self { path: path.to_owned(), content: Mutex::new(Content::Open(file)), header })
    }

    /// Stands for the file at `path`, with other tensors.
    pub(crate) fn converted(path: &Path, tensors: BTreeMap<String, Tensor>) -> Self {
        let info = |tensor: &Tensor| {
            let (format, offset, permutation) = Default::default();
            TensorInfo { dtype: tensor.dtype(), shape: tensor.dims().to_vec(), format, offset, permutation }
        };
        let infos = tensors.iter().map(|(name, tensor)| (name.clone(), info(tensor))).collect();
        let header = Header { tensors: infos, ..Header::default() };
        Self { path: path.to_owned(), content: Mutex::new(Content::Converted(tensors)), header }
    }

    /// The file `name` of `source`, if there is one. Of a file on the hub only the header is fetched for now.
    pub(crate) fn of(source: &Source, name: &str) -> Result<Option<Self>> {
        #[cfg(feature = "hub")]
        if let Source::Hub(repository) = source
            && let Some((path, mut remote)) = repository.remote(name)?
        {
            let length = remote.length;
            // A pickle is read in many small pieces, and safetensors' header in one.
            let ahead = if name.ends_with(".safetensors") { 64 } else { 4096 };
            let header = read_header(&path, &mut io::BufReader::with_capacity(ahead, &mut remote), length);
            if let Some(failure) = remote.failure {
                return Err(Error::file(source.to_string(), format!("could not fetch {name}: {failure}")));
            }
            let content = Mutex::new(Content::Remote(repository.clone(), name.to_owned()));
            return Ok(Some(Self { path, content, header: header? }));
        }
        source.file(name)?.map(|path| Self::open(&path)).transpose()
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn tensors(&self) -> &BTreeMap<String, TensorInfo> {
        &self.header.tensors
    }

    pub(crate) fn metadata(&self) -> &BTreeMap<String, String> {
        &self.header.metadata
    }

    /// The settings of a GGUF file.
    pub(crate) fn gguf(&self) -> Option<&serde_json::Map<String, serde_json::Value>> {
        self.header.gguf.as_ref()
    }

    /// Reads a tensor onto the CPU, in its stored type.
    pub(crate) fn read(&self, name: &str) -> Result<Tensor> {
        let missing = || Error::file(&self.path, format!("tensor {name:?}: is missing"));
        if let Content::Converted(tensors) = &*self.content.lock().unwrap_or_else(PoisonError::into_inner) {
            return tensors.get(name).cloned().ok_or_else(missing);
        }
        self.read_part(name, self.header.tensors.get(name).ok_or_else(missing)?)
    }

    /// Gives `take` that tensor, some rows at a time where they lie one after another.
    pub(super) fn read_slices(&self, name: &str, take: &mut dyn FnMut(&Tensor) -> Result<()>) -> Result<()> {
        let is_stored = !matches!(*self.content.lock().unwrap_or_else(PoisonError::into_inner), Content::Converted(_));
        let lies_in_rows =
            |info: &&TensorInfo| info.format.is_none() && info.permutation.is_none() && info.shape.len() > 1;
        let Some(info) = self.header.tensors.get(name).filter(|info| is_stored && lies_in_rows(info)) else {
            return take(&self.read(name)?);
        };
        let mut slice = info.clone();
        for rows in crate::ops::row_slices(&info.shape) {
            slice.shape[0] = rows.len();
            take(&self.read_part(name, &slice)?)?;
            slice.offset += slice.bytes();
        }
        Ok(())
    }

    /// Reads what `info` describes of the tensor `name`.
    pub(super) fn read_part(&self, name: &str, info: &TensorInfo) -> Result<Tensor> {
        let failed = |message: String| Error::file(&self.path, format!("tensor {name:?}: {message}"));
        let mut stored_shape = info.shape.clone();
        for (&place, &size) in info.permutation.iter().flatten().zip(&info.shape) {
            stored_shape[place] = size;
        }
        if let Some((format, (columns, rows))) = info.format.zip(info.shape.split_last()) {
            stored_shape =
                vec![rows.iter().product(), columns / format.block_size(), format.bytes_for(format.block_size())];
        }
        let read = match info.dtype {
            _ if info.format.is_some() => Self::read_as::<u8>,
            DType::F32 => Self::read_as::<f32>,
            DType::F64 => Self::read_as::<f64>,
            DType::F16 => Self::read_as::<half::f16>,
            DType::BF16 => Self::read_as::<half::bf16>,
            DType::U8 => Self::read_as::<u8>,
            DType::U32 => Self::read_as::<u32>,
            DType::I16 => Self::read_as::<i16>,
            DType::I32 => Self::read_as::<i32>,
            DType::I64 => Self::read_as::<i64>,
            other => return Err(failed(format!("has type {other:?}; save it as f32, f16 or bf16"))),
        };
        let tensor =
            self.at(info.offset, |file| read(file, stored_shape))?.map_err(|cause| failed(cause.to_string()))?;
        Ok(match &info.permutation {
            Some(permutation) => tensor.permute(permutation.as_slice())?.contiguous()?,
            None => tensor,
        })
    }

    /// A CRC of a tensor's stored bytes, which are never all in memory.
    pub(super) fn checksum(&self, info: &TensorInfo) -> Result<u32> {
        let summed = self.at(info.offset, |file| {
            let mut bytes = file.take(info.bytes());
            let (mut sum, mut buffer) = (crc32fast::Hasher::new(), vec![0; 1 << 16]);
            while let length @ 1.. = bytes.read(&mut buffer)? {
                sum.update(&buffer[..length]);
            }
            Ok(sum.finalize())
        });
        summed?.map_err(|cause| Error::io(&self.path, cause))
    }

    /// Calls `read` with the file at `offset`. The outer error is that of a download.
    fn at<T>(&self, offset: u64, read: impl FnOnce(&mut File) -> io::Result<T>) -> Result<io::Result<T>> {
        let mut content = self.content.lock().unwrap_or_else(PoisonError::into_inner);
        let from_offset = |file: &mut File| file.seek(SeekFrom::Start(offset)).and_then(|_| read(file));
        match &mut *content {
            Content::Open(file) => Ok(from_offset(file)),
            Content::Converted(_) => Ok(Err(io::ErrorKind::Unsupported.into())),
            #[cfg(feature = "hub")]
            Content::Remote(repository, name) => {
                // The small files come first, so that a cache with the weights works without the network.
                for small in super::TOKENIZER_FILES.into_iter().chain(super::MODEL_SETTINGS) {
                    Source::Hub(repository.clone()).file(small)?;
                }
                let path = repository.file(name)?.ok_or_else(|| Error::file(&self.path, "is no longer on the hub"))?;
                let (mut file, _) = open_regular(&path)?;
                let outcome = from_offset(&mut file);
                *content = Content::Open(file);
                Ok(outcome)
            }
        }
    }

    /// Reads straight into the tensor's own buffer. A memory map would count as resident, beside the copy.
    fn read_as<T: WithDType + bytemuck::Pod>(file: &mut File, shape: Vec<usize>) -> io::Result<Tensor> {
        let count = shape.iter().product();
        let mut values = Vec::new();
        values.try_reserve_exact(count)?;
        values.resize(count, T::zeroed());
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
        file.read_exact(bytes)?;
        if cfg!(target_endian = "big") {
            bytes.chunks_exact_mut(size_of::<T>()).for_each(<[u8]>::reverse);
        }
        Tensor::from_vec(values, shape, &Device::Cpu).map_err(io::Error::other)
    }
}

/// Tells the format from the content, whatever the extension.
fn read_header(path: &Path, file: &mut (impl Read + Seek), length: u64) -> Result<Header> {
    let mut start = Vec::new();
    let started = file.take(32).read_to_end(&mut start).and_then(|read| file.seek_relative(-(read as i64)));
    started.map_err(|cause| Error::io(path, cause))?;
    refuse_lfs_pointer(path, &start)?;
    let header = match start.as_slice() {
        [] => Err("is empty; download or save it again".to_owned()),
        [b'P', b'K', 3, 4, ..] => torch::read_zip_header(file, length),
        start if start.starts_with(gguf::MAGIC) => gguf::read_header(file, length),
        start if start.starts_with(torch::LEGACY_MAGIC) => torch::read_legacy_header(file, length),
        _ => safetensors::read_header(file, length),
    };
    header.map_err(|message| Error::file(path, message))
}

#[cfg(test)]
#[test]
fn slices_make_up_the_stored_tensor() -> Result<()> {
    let (folder, mut slices) = (tempfile::tempdir().unwrap(), Vec::new());
    let (path, stored) =
        (folder.path().join("it.safetensors"), Tensor::arange(0f32, 42.0, &Device::Cpu)?.reshape((7, 2, 3))?);
    super::save_tensors(&path, &[("before".to_owned(), stored.neg()?), ("it".to_owned(), stored.clone())], &[])?;
    TensorFile::open(&path)?.read_slices("it", &mut |slice| {
        slices.push(slice.clone());
        Ok(())
    })?;
    assert_eq!((slices.len(), Tensor::cat(&slices, 0)?.to_vec3::<f32>()?), (4, stored.to_vec3()?));
    Ok(())
}
