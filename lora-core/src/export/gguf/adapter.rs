//! An adapter for llama.cpp's `--lora`.

use std::path::Path;
use std::sync::Arc;

use candle_core::{DType, Tensor};

use super::file::{GgufFile, Meta};
use super::storage::{GgufType, Storage};
use super::{layout_of, places_of, tied_pair};
use crate::checkpoint::{Checkpoint, TensorFile};
use crate::config::LoraConfig;
use crate::error::{Error, Result};
use crate::layers::{Adapter, Kind, Layer, Part, Role, Slot};
use crate::model::{Snapshot, layers};
use crate::network::{GgufLayer, Model};
use crate::setting::{ADAPTER, ADAPTER_ONLY, DTYPE};

fn merge_instead() -> String {
    format!("export the whole model with the adapter merged in (leave out {ADAPTER_ONLY})")
}

const ALPHA: &str = "adapter.lora.alpha";

/// Writes the active adapters of a decoder as one adapter for llama.cpp's `--lora`.
///
/// # Errors
/// GGUF holds only low-rank factors, so DoRA, biases, saved modules and trained tokens are refused.
/// [`save_gguf`](super::save_gguf) takes them all.
pub fn save_gguf_adapter(model: &Model, checkpoint: &Checkpoint, out: impl AsRef<Path>, dtype: GgufType) -> Result<()> {
    super::save(checkpoint, out.as_ref(), |staged| write_gguf_adapter(model, staged, dtype))
}

pub(in crate::export) fn write_gguf_adapter(model: &Model, out: &Path, dtype: GgufType) -> Result<()> {
    let storage = match dtype {
        GgufType::F32 => Storage::F32,
        GgufType::F16 => Storage::F16,
        _ => {
            return Err(Error::invalid(format!(
                "an adapter is too small to gain from {}; pass {DTYPE} f16 or f32",
                dtype.name()
            )));
        }
    };
    let (layout, layers, mut updates) = (layout_of(model)?, layers(model)?, Vec::new());
    for named in layers.iter().filter(|named| named.layer.is_changed()) {
        let (places, path) = (if named.in_tower { Vec::new() } else { places_of(layout, named)? }, &named.path);
        let is_tied = tied_pair(&layers).is_some_and(|pair| pair.iter().any(|tied| tied.path == *path));
        let obstacle = match () {
            () if !named.layer.is_only_low_rank() => Some("has DoRA, a trained bias, a saved weight or trained tokens"),
            () if is_tied => Some("is adapted, but is one of a tied embedding and head"),
            () if places.first().is_none_or(|place| !place.takes_adapter) => {
                Some("is adapted, but llama.cpp applies no adapter there")
            }
            () => None,
        };
        if let Some(obstacle) = obstacle {
            return Err(Error::invalid(format!(
                "a GGUF adapter cannot hold this one: {path} {obstacle}; {}",
                merge_instead()
            )));
        }
        updates.extend(Update::of(&named.layer, places)?);
    }
    let Some(alpha) = updates.iter().map(Update::rank).max() else {
        return Err(Error::invalid(format!("the model has no active adapter to export; pass {ADAPTER}")));
    };

    let mut file = GgufFile::new(&layout.architecture, "adapter");
    file.set("adapter.type", Meta::Text("lora".into()));
    file.set(ALPHA, Meta::F32(alpha as f32));
    for update in updates {
        // llama.cpp scales each update by the file's one alpha over that update's rank, so B undoes that.
        let b = (&update.b * (update.rank() as f64 / alpha as f64))?;
        for (suffix, factor) in [("lora_a", update.a), ("lora_b", b)] {
            file.add(format!("{}.weight.{suffix}", update.name), factor.dims().to_vec(), storage, move || Ok(factor));
        }
    }
    file.save(out)
}

/// One layer's active updates as a single product in llama.cpp's layout, with their scales in `b`.
struct Update {
    name: String,
    a: Tensor,
    b: Tensor,
}

impl Update {
    /// Experts have one for each of their pieces, with a first dimension for the expert.
    fn of(layer: &Layer, places: Vec<GgufLayer>) -> Result<Vec<Self>> {
        let (kind, mut a, mut b) = (layer.kind(), Vec::new(), Vec::new());
        for factors in layer.factors() {
            a.push(factors.a.reshape((kind.experts(), (), factors.a.dim(1)?))?);
            b.push((&factors.b * factors.scale)?.reshape((factors.b.dim(0)?, (), kind.experts()))?.permute((2, 0, 1))?);
        }
        let (a, pieces) = (Tensor::cat(&a, 1)?, Tensor::cat(&b, 2)?.chunk(places.len(), 1)?);
        let update = |(place, b): (GgufLayer, Tensor)| {
            let (a, b) = match kind {
                Kind::Experts { .. } => (a.clone(), b),
                _ => (place.reordered(&a.get(0)?, 1, false)?, place.reordered(&b.get(0)?, 0, false)?),
            };
            // An embedding's A is looked up by token, so it has a row for each.
            Ok(Self { name: place.name, a: if kind == Kind::Embedding { a.t()? } else { a }, b })
        };
        places.into_iter().zip(pieces).map(update).collect()
    }

    fn rank(&self) -> usize {
        self.b.dims()[self.b.rank() - 1]
    }
}

/// `model` with the adapter that [`save_gguf_adapter`] wrote to `path` as its only active one.
pub(in crate::export) fn with_gguf_adapter(model: &Model, path: &Path) -> Result<Model> {
    const NAME: &str = "read back";
    let (file, layout, mut snapshot) = (TensorFile::open(path)?, layout_of(model)?, Snapshot::of(model)?);
    let alpha = file.gguf().and_then(|settings| settings.get(ALPHA)?.as_f64());
    let alpha = alpha.ok_or_else(|| Error::file(path, "is not an adapter in GGUF"))?;
    let adapter = Arc::new(Adapter::new(NAME, LoraConfig::new(1, alpha, None)));
    for named in snapshot.layers.iter_mut().filter(|named| !named.in_tower) {
        let (places, kind) = (places_of(layout, named)?, named.layer.kind());
        let name = |place: &GgufLayer, factor: &str| format!("{}.weight.lora_{factor}", place.name);
        if !file.tensors().contains_key(&name(&places[0], "a")) {
            continue;
        }
        let read = |place, factor| Ok::<_, Error>(file.read(&name(place, factor))?.to_dtype(DType::F32)?);
        let (a, b) = (read(&places[0], "a")?, places.iter().map(|place| read(place, "b")).collect::<Result<Vec<_>>>()?);
        let (a, b) = match kind {
            Kind::Experts { .. } => (a.flatten_to(1)?, Tensor::cat(&b, 1)?.permute((1, 2, 0))?.flatten_from(1)?),
            Kind::Embedding => (a.t()?.contiguous()?, b[0].clone()),
            _ => (places[0].reordered(&a, 1, true)?, places[0].reordered(&b[0], 0, true)?),
        };
        let role = Role { low_rank: Some((b.dim(1)? / kind.experts(), alpha)), ..Role::default() };
        let given = |slot| [(Slot::A, &a), (Slot::B, &b)].iter().find(|it| it.0 == slot).map(|it| it.1.clone());
        named.add(Part::new(&named.layer, &named.path, &adapter, role, given)?);
    }
    let mut copy = model.clone();
    snapshot.activate(&[(NAME, 1.0)])?;
    snapshot.commit(&mut copy)?;
    Ok(copy)
}
