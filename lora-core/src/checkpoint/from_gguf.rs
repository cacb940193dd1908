//! A GGUF file's tensors under the names, and in the order, that the original checkpoint had.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Map, Value};

use super::stored::Stored;
use super::{TensorFile, TensorInfo};
use crate::error::{Error, Result};
use crate::network::{GgufLayer, GgufLayout};
use crate::setting::ADAPTER;
use crate::terminal::quoted;

pub(super) const ARCHITECTURE: &str = "general.architecture";
/// Real models have up to 60,000, counting each expert's.
const MAX_TENSORS: usize = 1 << 20;

/// The file's architecture, and that one's settings without its name in front.
pub(super) fn settings(file: &TensorFile, all: &Map<String, Value>) -> Result<Value> {
    let refusal = |why: &str| Err(Error::file(file.path(), why));
    let Some(architecture) = all.get(ARCHITECTURE).and_then(Value::as_str) else {
        return refusal("is a GGUF file that names no architecture");
    };
    match all.get("general.type").and_then(Value::as_str) {
        Some("adapter") => return refusal(&gguf_adapter_refusal()),
        Some("mmproj") => return refusal("is a model's vision tower alone; pass the GGUF file of the model itself"),
        _ if all.keys().any(|key| key.contains(".hadamard.")) => {
            return refusal("has rotated weights, which are not supported; use a plain GGUF file");
        }
        _ => {}
    }
    let own =
        all.iter().filter_map(|(key, value)| Some((key.strip_prefix(architecture)?.strip_prefix('.')?, value.clone())));
    Ok(own.chain([(ARCHITECTURE, architecture.into())]).collect())
}

pub(crate) fn gguf_adapter_refusal() -> String {
    format!("is an adapter in GGUF, which is for llama.cpp; pass the PEFT adapter that it was made from as {ADAPTER}")
}

pub(super) fn originals(tensors: &BTreeMap<String, Stored>, layout: &GgufLayout) -> Result<BTreeMap<String, Stored>> {
    let mut originals = BTreeMap::new();
    for (name, stored) in tensors {
        let refusal = |why: &str| Error::file(stored.file.path(), format!("tensor {} {why}", quoted(name)));
        let block = name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse::<usize>().ok());
        // Further blocks only draft tokens, for speculative decoding.
        let is_spare = block.zip(layout.block_count()).is_some_and(|(block, count)| block >= count);
        let Some(info) = stored.info().filter(|_| !is_spare && layout.tensors.iter().all(|(known, _)| known != name))
        else {
            continue;
        };
        let found = layout.originals(name);
        if found.is_empty() {
            return Err(refusal(&format!("has no place in the {} models that are supported", layout.architecture)));
        }
        for (original, place, rows) in found {
            let view = |info: TensorInfo, place: &GgufLayer| Stored {
                view: Some(Arc::new((info, place.clone()))),
                ..stored.clone()
            };
            let info =
                rows.map_or(Some(info.clone()), |rows| info.rows(rows)).ok_or_else(|| refusal("has too few rows"))?;
            let (&[experts, rows, columns], Some((parent, piece))) =
                (&info.shape[..], original.trim_end_matches(".weight").rsplit_once('.'))
            else {
                originals.insert(original, view(info, place));
                continue;
            };
            if originals.len().saturating_add(experts) > MAX_TENSORS {
                return Err(refusal("has too many experts"));
            }
            let all = TensorInfo { shape: vec![experts * rows, columns], ..info.clone() };
            let each = (0..experts).filter_map(|expert| Some((expert, all.rows(expert * rows..(expert + 1) * rows)?)));
            originals
                .extend(each.map(|(expert, info)| (format!("{parent}.{expert}.{piece}.weight"), view(info, place))));
        }
    }
    Ok(originals)
}
