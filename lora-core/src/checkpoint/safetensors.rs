//! The safetensors format: a checked header reader, and a writer that holds a slice of a tensor at a time.

use std::io::{Read, Write};
use std::path::Path;

use candle_core::{DType, Tensor};
use safetensors::View;
use safetensors::tensor::Metadata;
use serde_json::{Map, Value, json};

use super::header::{Header, TensorInfo, byte_count};
use crate::atomic;
use crate::error::{Error, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(super) fn read_header(file: &mut impl Read, length: u64) -> Result<Header, String> {
    let cut_off = |needed: u64| format!("is cut off: it has {length} bytes of {needed}; download or save it again");
    let mut start = [0; 9];
    file.read_exact(&mut start).map_err(|_| cut_off(start.len() as u64))?;
    let [size @ .., first] = start;
    let header_bytes = u64::from_le_bytes(size);
    if first != b'{' || header_bytes < 2 {
        return Err("is neither a safetensors file nor a PyTorch one".to_owned());
    }
    if header_bytes > MAX_HEADER_BYTES {
        return Err(format!("claims a header of {header_bytes} bytes; the limit is {MAX_HEADER_BYTES}"));
    }
    let data_start = 8 + header_bytes;
    if data_start > length {
        return Err(cut_off(data_start));
    }
    let mut text = vec![first; header_bytes as usize];
    file.read_exact(&mut text[1..]).map_err(|cause| cause.to_string())?;
    let parsed: Metadata = serde_json::from_slice(&text).map_err(|cause| format!("has a damaged header: {cause}"))?;

    let mut header =
        Header { metadata: parsed.metadata().iter().flatten().map(clone_pair).collect(), ..Header::default() };
    let needed = data_start.saturating_add(parsed.data_len() as u64);
    if needed > length {
        return Err(cut_off(needed));
    }
    for (name, info) in parsed.tensors() {
        let dtype = match info.dtype {
            // Old checkpoints store attention masks, which no model here reads.
            safetensors::Dtype::BOOL => DType::U8,
            other => DType::try_from(other).map_err(|_| unsupported(&name, other))?,
        };
        let (start, end) = info.data_offsets;
        if byte_count(dtype, &info.shape) != Some(end.wrapping_sub(start) as u64) {
            return Err(format!("tensor {name:?}: its shape and type do not fit its bytes"));
        }
        let offset = data_start + start as u64;
        header
            .tensors
            .insert(name, TensorInfo { dtype, format: None, shape: info.shape.clone(), offset, permutation: None });
    }
    Ok(header)
}

fn clone_pair((key, value): (&String, &String)) -> (String, String) {
    (key.clone(), value.clone())
}

fn unsupported(name: &str, dtype: safetensors::Dtype) -> String {
    format!("tensor {name:?}: has type {dtype:?}; use a checkpoint in f32, f16 or bf16")
}

/// Writes `tensors` atomically. The same input gives the same bytes.
pub(crate) fn save_tensors(path: &Path, tensors: &[(String, Tensor)], metadata: &[(&str, &str)]) -> Result<()> {
    let layout: Vec<_> = tensors.iter().map(|(name, tensor)| (name.as_str(), tensor.dtype(), tensor.dims())).collect();
    stream_tensors(path, &layout, metadata, |index, write| write(&tensors[index].1))
}

/// Writes the tensors that `layout` announces, asking `produce` for each by its index when its turn comes. That writes
/// it whole, or some rows at a time.
pub(crate) fn stream_tensors(
    path: &Path,
    layout: &[(&str, DType, &[usize])],
    metadata: &[(&str, &str)],
    mut produce: impl FnMut(usize, &mut dyn FnMut(&Tensor) -> Result<()>) -> Result<()>,
) -> Result<()> {
    // Widest types first, so that every tensor is aligned for readers that map the file.
    let mut order: Vec<usize> = (0..layout.len()).collect();
    order.sort_by_key(|&index| (std::cmp::Reverse(layout[index].1.size_in_bytes()), layout[index].0));

    let mut header = Map::new();
    header.insert("__metadata__".to_owned(), metadata.iter().copied().collect());
    let mut end = 0;
    for &(name, dtype, shape) in order.iter().map(|&index| &layout[index]) {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.size_in_bytes();
        let entry = json!({ "dtype": safetensors::Dtype::from(dtype), "shape": shape, "data_offsets": [start, end] });
        if header.insert(name.to_owned(), entry).is_some() {
            return Err(Error::file(path, format!("two tensors are named {name:?}")));
        }
    }
    let mut text = Value::Object(header).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');

    atomic::write_with(path, |writer| {
        let mut write = |bytes: &[u8]| writer.write_all(bytes).map_err(|cause| Error::io(path, cause));
        write(&(text.len() as u64).to_le_bytes())?;
        write(&text)?;
        for index in order {
            let (name, dtype, shape) = layout[index];
            let misfit = |dims: &[usize]| Error::file(path, format!("tensor {name:?} is {dims:?}, not {shape:?}"));
            // A scalar counts as one row.
            let (rows_of, mut rows) = (|dims: &[usize]| dims.first().copied().unwrap_or(1), 0);
            produce(index, &mut |slice| {
                if slice.dims().get(1..) != shape.get(1..) {
                    return Err(misfit(slice.dims()));
                }
                rows += rows_of(slice.dims());
                write(&View::data(&slice.detach().to_device(&candle_core::Device::Cpu)?.to_dtype(dtype)?))
            })?;
            if rows != rows_of(shape) {
                return Err(misfit(&[&[rows], shape.get(1..).unwrap_or_default()].concat()));
            }
        }
        Ok(())
    })
}

#[cfg(test)]
#[test]
fn slices_must_make_up_the_announced_shape() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let stream = |shape: &[usize], slices: &[&[usize]]| {
        stream_tensors(&folder.path().join("model.safetensors"), &[("w", DType::F32, shape)], &[], |_, write| {
            slices.iter().try_for_each(|&dims| write(&Tensor::zeros(dims, DType::F32, &candle_core::Device::Cpu)?))
        })
    };
    stream(&[3, 2, 4], &[&[1, 2, 4], &[2, 2, 4]])?;
    stream(&[], &[&[]])?;
    let refuses = |shape: &[usize], dims: &[usize]| {
        let message = stream(shape, &[dims]).unwrap_err().to_string();
        assert!(message.contains(&format!("is {dims:?}, not {shape:?}")), "{message}");
    };
    refuses(&[3, 2, 4], &[2, 3, 4]);
    refuses(&[3, 2, 4], &[6, 4]);
    refuses(&[3, 2, 4], &[2, 2, 4]);
    refuses(&[6], &[2, 3]);
    refuses(&[], &[1]);
    Ok(())
}
