//! GGUF files for llama.cpp: a whole decoder, or an adapter to load beside one.

mod adapter;
mod file;
mod projector;
mod storage;
mod vocabulary;

use std::path::Path;

use candle_core::{DType, Device, Tensor};

pub use self::adapter::save_gguf_adapter;
pub(super) use self::adapter::{with_gguf_adapter, write_gguf_adapter};
use self::file::{GgufFile, Meta, Slices};
pub(super) use self::projector::Projector;
pub use self::storage::GgufType;
use self::storage::Storage;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::format::{Reader, exported_templates};
use crate::model::{NamedLayer, layers};
use crate::network::{GgufLayer, GgufLayout, GgufSetting, Model};
use crate::ops;
use crate::outputs::Outputs;
use crate::tokenizer::Tokenizer;

/// Writes a decoder with its tokenizer and chat template, and with its active adapters merged in.
///
/// A model that sees has a second file for llama.cpp's `--mmproj`, whose name is that of `out` after `mmproj-`.
///
/// `model` is not changed. Tensors are merged and written a slice at a time, so this needs little memory beyond the model.
///
/// # Errors
/// A model, setting or tokenizer that llama.cpp would run differently is refused by name. So are weights that are not
/// finite in `dtype`, and an `out` that is one of the checkpoint's files.
pub fn save_gguf(model: &Model, checkpoint: &Checkpoint, out: impl AsRef<Path>, dtype: GgufType) -> Result<()> {
    let (out, projector) = (out.as_ref(), Projector::of(model)?);
    save(checkpoint, out, |staged| {
        write_gguf(model, checkpoint, staged, dtype)?;
        let beside = |it: &Projector| {
            save(checkpoint, &Projector::path(out), |staged| it.write(model, checkpoint, staged, dtype))
        };
        projector.iter().try_for_each(beside)
    })
}

fn save(checkpoint: &Checkpoint, out: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let mut outputs = Outputs::default();
    checkpoint.protect(&mut outputs);
    let claim = outputs.file(out, true)?;
    claim.stage(write).and_then(|()| claim.commit())
}

pub(super) fn write_gguf(model: &Model, checkpoint: &Checkpoint, out: &Path, dtype: GgufType) -> Result<()> {
    let layout = layout_of(model)?;
    let layers = layers(model)?;
    let mut file = GgufFile::new(&layout.architecture, "model");
    file.set("general.name", Meta::Text(checkpoint.name().rsplit(['/', '\\']).next().unwrap_or_default().into()));
    file.set("general.file_type", Meta::U32(dtype.file_type()));
    file.set("general.quantization_version", Meta::U32(2));
    file.set(format!("{}.vocab_size", layout.architecture), size(model.vocab_size().unwrap_or_default()));
    describe(&mut file, layout)?;
    let tokenizer = Tokenizer::required(checkpoint)?;
    vocabulary::describe(&mut file, &tokenizer, model.vocab_size().unwrap_or_default())?;
    let exported = exported_templates(&model.usage()?, &tokenizer, Reader::LlamaCpp)?;
    let templates = exported
        .as_ref()
        .map_or(tokenizer.template_sources(), |(usual, for_tools)| [Some(usual), for_tools.as_deref()]);
    for (key, template) in ["tokenizer.chat_template", "tokenizer.chat_template.tool_use"].into_iter().zip(templates) {
        template.into_iter().for_each(|template| file.set(key, Meta::Text(template.into())));
    }

    model.facts().parameters.iter().for_each(|(place, tensor)| add_parameter(&mut file, place.clone(), tensor.clone()));

    // Without a head of its own, llama.cpp uses the embedding.
    let shared = tied_pair(&layers).filter(|[head, table]| head.layer.stays_tied_to(&table.layer));
    for named in layers.iter().filter(|named| !(named.in_tower || (named.head && shared.is_some()))) {
        let is_head = named.head || shared.is_some_and(|[_, table]| table.path == named.path);
        add_layer(&mut file, layout, named, (dtype, is_head))?;
    }
    file.save(out)
}

fn add_parameter(file: &mut GgufFile<'_>, place: GgufLayer, tensor: Tensor) {
    let mut dims = tensor.dims().to_vec();
    dims.retain(|&size| size > 1 || tensor.rank() == 1);
    file.add(place.name.clone(), dims, Storage::F32, move || Ok(place.stored(&ops::dense(&tensor, DType::F32)?)?));
}

fn add_layer<'a>(
    file: &mut GgufFile<'a>,
    layout: &GgufLayout,
    named: &'a NamedLayer,
    (dtype, is_head): (GgufType, bool),
) -> Result<()> {
    let layer = &named.layer;
    for (piece, place) in places_of(layout, named)?.into_iter().enumerate() {
        if layer.bias().is_some() || layer.factors().iter().any(|factors| factors.bias.is_some()) {
            let (path, architecture) = (&named.path, &layout.architecture);
            let lacking = || cannot(format!("{path} has a bias, which llama.cpp's {architecture} lacks"));
            let bias = place.stored(&layer.merged_bias()?.filter(|_| place.takes_bias).ok_or_else(lacking)?)?;
            file.add(format!("{}.bias", place.name), bias.dims().to_vec(), Storage::F32, move || Ok(bias));
        }
        let (mut dims, kind) = (place.dims.clone().unwrap_or_else(|| layer.dims()), layer.kind());
        if kind.is_experts() {
            dims = vec![kind.experts(), dims[0] / kind.experts() / kind.pieces().len(), dims[1]];
        }
        let dtype = if place.is_read_directly { GgufType::F32 } else { dtype };
        let storage = dtype.storage(&place.name, &dims, layout.block_count().unwrap_or(0), is_head);
        file.add_slices(format!("{}.weight", place.name), dims, storage, move || -> Result<Slices<'_>> {
            Ok(if kind.is_experts() {
                Box::new((0..kind.experts()).map(move |expert| Ok(layer.merged_piece(expert, piece)?)))
            } else if place.reorders_rows() {
                Box::new(std::iter::once(Ok(place.stored(&layer.merged_f32()?.weight)?)))
            } else {
                Box::new(layer.merged_slices()?.map(move |slice| Ok(place.stored(&slice?)?)))
            })
        });
    }
    Ok(())
}

fn layout_of(model: &Model) -> Result<&GgufLayout> {
    let missing = || cannot(format!("it is a {}, which gives no layout for llama.cpp", model.architecture()));
    model.facts().gguf.as_ref().ok_or_else(missing)
}

/// One place, or for experts one for each piece.
fn places_of(layout: &GgufLayout, named: &NamedLayer) -> Result<Vec<GgufLayer>> {
    let paths = if named.layer.kind().is_experts() { named.piece_paths() } else { vec![named.path.clone()] };
    paths
        .iter()
        .map(|path| layout.place(path).ok_or_else(|| cannot(format!("llama.cpp has no layer like {path}"))))
        .collect()
}

fn size(value: usize) -> Meta {
    Meta::U32(value.try_into().unwrap_or(u32::MAX))
}

/// Writes the settings, and the tensors that are no layer's.
fn describe<'a>(file: &mut GgufFile<'a>, layout: &'a GgufLayout) -> Result<()> {
    if let Some(obstacle) = &layout.obstacle {
        return Err(cannot(obstacle));
    }
    for (key, value) in &layout.settings {
        let value = match value {
            &GgufSetting::Size(value) => size(value),
            &GgufSetting::Flag(flag) => Meta::Bool(flag),
            GgufSetting::Numbers(numbers) => Meta::List(numbers.iter().map(|&it| Meta::F32(it as f32)).collect()),
            &GgufSetting::Number(number) => Meta::F32(number as f32),
            GgufSetting::Text(text) => Meta::Text(text.clone()),
            GgufSetting::Sizes(sizes) => {
                Meta::List(sizes.iter().map(|&size| Meta::I32(size.try_into().unwrap_or(i32::MAX))).collect())
            }
            GgufSetting::Flags(flags) => Meta::List(flags.iter().copied().map(Meta::Bool).collect()),
        };
        file.set(format!("{}.{key}", layout.architecture), value);
    }
    for (name, values) in &layout.tensors {
        file.add(name.clone(), vec![values.len()], Storage::F32, || Ok(Tensor::new(&values[..], &Device::Cpu)?));
    }
    for (name, tensor) in &layout.held {
        file.add(name.clone(), tensor.dims().to_vec(), Storage::F32, || Ok(tensor.clone()));
    }
    Ok(())
}

/// The head and the embedding, if they share their base weight.
fn tied_pair(layers: &[NamedLayer]) -> Option<[&NamedLayer; 2]> {
    let head = layers.iter().find(|named| named.head)?;
    Some([head, layers.iter().find(|named| !named.head && named.layer.is_tied_to(&head.layer))?])
}

/// The error for a model that llama.cpp would not run as this crate does.
fn cannot(why: impl std::fmt::Display) -> Error {
    Error::invalid(format!(
        "GGUF cannot express this model: {why}; `lora merge` writes a folder for transformers instead"
    ))
}
