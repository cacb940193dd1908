//! The GGUF container, version 3. Unlike candle's writer, this one holds a slice of a tensor at a time.

use std::io::Write;
use std::path::Path;

use candle_core::{DType, Device, Tensor};

use super::storage::Storage;
use crate::atomic;
use crate::error::{Error, Result};
use crate::export::rounding::check_fits;

const ALIGNMENT: usize = 32;

pub(super) enum Meta {
    U32(u32),
    I32(i32),
    F32(f32),
    Bool(bool),
    Text(String),
    /// Values of one kind.
    List(Vec<Meta>),
}

impl Meta {
    fn kind(&self) -> u32 {
        match self {
            Self::U32(_) => 4,
            Self::I32(_) => 5,
            Self::F32(_) => 6,
            Self::Bool(_) => 7,
            Self::Text(_) => 8,
            Self::List(_) => 9,
        }
    }

    fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::U32(value) => out.extend(value.to_le_bytes()),
            Self::I32(value) => out.extend(value.to_le_bytes()),
            Self::F32(value) => out.extend(value.to_le_bytes()),
            Self::Bool(value) => out.push(u8::from(*value)),
            Self::Text(text) => write_text(text, out),
            Self::List(values) => {
                out.extend(values.first().unwrap_or(&Self::Text(String::new())).kind().to_le_bytes());
                write_size(values.len(), out);
                values.iter().for_each(|value| value.write(out));
            }
        }
    }
}

struct Entry<'a> {
    name: String,
    dims: Vec<usize>,
    storage: Storage,
    slices: Box<dyn FnOnce() -> Result<Slices<'a>> + 'a>,
}

/// A tensor, some rows at a time.
pub(super) type Slices<'a> = Box<dyn Iterator<Item = Result<Tensor>> + 'a>;

pub(super) struct GgufFile<'a> {
    metadata: Vec<(String, Meta)>,
    tensors: Vec<Entry<'a>>,
}

impl<'a> GgufFile<'a> {
    pub(super) fn new(architecture: &str, kind: &str) -> Self {
        let mut file = Self { metadata: Vec::new(), tensors: Vec::new() };
        file.set("general.architecture", Meta::Text(architecture.into()));
        file.set("general.type", Meta::Text(kind.into()));
        file
    }

    pub(super) fn set(&mut self, key: impl Into<String>, value: Meta) {
        self.metadata.push((key.into(), value));
    }

    /// Adds a tensor that `compute` makes when its turn comes to be written.
    pub(super) fn add(
        &mut self,
        name: String,
        dims: Vec<usize>,
        storage: Storage,
        compute: impl FnOnce() -> Result<Tensor> + 'a,
    ) {
        self.add_slices(name, dims, storage, || Ok(Box::new(std::iter::once_with(compute))));
    }

    pub(super) fn add_slices(
        &mut self,
        name: String,
        dims: Vec<usize>,
        storage: Storage,
        slices: impl FnOnce() -> Result<Slices<'a>> + 'a,
    ) {
        self.tensors.push(Entry { name, dims, storage, slices: Box::new(slices) });
    }

    pub(super) fn save(self, path: &Path) -> Result<()> {
        let header = self.header();
        atomic::write_with(path, |writer| {
            let mut write = |bytes: &[u8]| writer.write_all(bytes).map_err(|cause| Error::io(path, cause));
            let padding = |bytes: usize| &[0; ALIGNMENT][..bytes.next_multiple_of(ALIGNMENT) - bytes];
            write(&header).and_then(|()| write(padding(header.len())))?;
            for Entry { name, dims, storage, slices } in self.tensors {
                let mut count = 0;
                for slice in slices()? {
                    let rows = slice?
                        .to_device(&Device::Cpu)?
                        .to_dtype(DType::F32)?
                        .reshape(((), dims.last().map_or(1, |&it| it)))?;
                    // The scales of quantised blocks are f16 too.
                    check_fits(&name, &rows, if storage == Storage::F32 { DType::F32 } else { DType::F16 })?;
                    write(&storage.encode(&rows)?)?;
                    count += rows.elem_count();
                }
                if count != dims.iter().product::<usize>() {
                    return Err(Error::file(path, format!("tensor {name:?} has {count} values, not {dims:?}")));
                }
                write(padding(storage.bytes_for(count)))?;
            }
            Ok(())
        })
    }

    fn header(&self) -> Vec<u8> {
        let mut out = b"GGUF\x03\0\0\0".to_vec();
        write_size(self.tensors.len(), &mut out);
        write_size(self.metadata.len(), &mut out);
        for (key, value) in &self.metadata {
            write_text(key, &mut out);
            out.extend(value.kind().to_le_bytes());
            value.write(&mut out);
        }
        let mut offset = 0;
        for Entry { name, dims, storage, .. } in &self.tensors {
            write_text(name, &mut out);
            out.extend((dims.len() as u32).to_le_bytes());
            dims.iter().rev().for_each(|&dim| write_size(dim, &mut out));
            out.extend(storage.number().to_le_bytes());
            write_size(offset, &mut out);
            offset += storage.bytes_for(dims.iter().product()).next_multiple_of(ALIGNMENT);
        }
        out
    }
}

fn write_size(size: usize, out: &mut Vec<u8>) {
    out.extend((size as u64).to_le_bytes());
}

fn write_text(text: &str, out: &mut Vec<u8>) {
    write_size(text.len(), out);
    out.extend(text.as_bytes());
}
