//! A classifier's head as an adapter brings it.

use std::collections::BTreeMap;
use std::path::Path;

use super::head::named_heads;
use super::ids::unnamed;
use crate::adapter::SavedAdapter;
use crate::checkpoint::Checkpoint;
use crate::config::TaskName;
use crate::error::{Error, Result};
use crate::model::{NamedLayer, layers};
use crate::network::Model;
use crate::setting::MODEL;

/// An adapter saves only the layers that it came with, so any other that is new would stay random.
pub(crate) fn check_saved_head(checkpoint: &Checkpoint, adapter: &Path, model: &Model) -> Result<()> {
    match (model.task_name(), model.labels().len()) {
        (Some(TaskName::Classify), 1) => {
            let why = "its head gives one logit, as a reranker's or a regression's does, so it is no classifier";
            return Err(Error::file(adapter, why));
        }
        (Some(TaskName::Regress), rows @ 2..) => {
            return Err(Error::file(
                adapter,
                format!("its head has {rows} classes, but a regression gives one number"),
            ));
        }
        _ => {}
    }
    let checkpoint = checkpoint.renamed(model.facts().tensor_name)?;
    let heads: Vec<NamedLayer> = layers(model)?.into_iter().filter(|named| named.head).collect();
    let is_supplied = |named: &NamedLayer| named.layer.weight().id() != named.layer.base().weight.id();
    let is_stored = |named: &NamedLayer| {
        let shapes = named.spellings().into_iter().filter_map(|path| checkpoint.shape(&format!("{path}.weight")));
        shapes.into_iter().any(|shape| shape == named.layer.base_dims())
    };
    if let Some(NamedLayer { path, .. }) = heads.iter().find(|named| !is_supplied(named) && !is_stored(named)) {
        let fix = format!("pass the {MODEL} that the adapter was trained on");
        return Err(Error::file(
            adapter,
            format!("neither this adapter nor its base has the weights of {path}; {fix}"),
        ));
    }
    Ok(())
}

/// The names that a checkpoint's config has for the rows of a head.
pub(crate) fn classes_of_checkpoint(checkpoint: &Checkpoint) -> Option<Vec<String>> {
    Some(checkpoint.setting::<BTreeMap<usize, String>>("id2label").ok()??.into_values().collect())
}

/// The classes of an adapter's head. One that was saved without names, as PEFT saves it, has those that the user has
/// `given`, or else those that transformers shows: the base's, or `LABEL_0` and so on.
pub(crate) fn classes_of_saved_head(
    saved: &SavedAdapter,
    checkpoint: &Checkpoint,
    given: Option<&[String]>,
) -> Option<Vec<String>> {
    if !saved.config.labels.is_empty() {
        return Some(saved.config.labels.clone());
    }
    let rows = saved.head_rows().or_else(|| task_of_adapter(saved, None)?.head().outputs)?;
    let names = [given.map(<[String]>::to_vec), classes_of_checkpoint(checkpoint)];
    Some(names.into_iter().flatten().find(|names| names.len() == rows).unwrap_or_else(|| unnamed(rows)))
}

/// The task that an adapter was trained for. PEFT's files do not tell one class from several labels, or one
/// number from another, so `likely` does.
pub(crate) fn task_of_adapter(saved: &SavedAdapter, likely: Option<TaskName>) -> Option<TaskName> {
    let own = saved.usage.task.as_deref().and_then(|id| id.parse().ok());
    own.or_else(|| match saved.config.task_type.as_deref()? {
        "SEQ_CLS" if saved.head_rows() == Some(1) => {
            likely.filter(|task| task.like() == TaskName::Regress).or(Some(TaskName::Regress))
        }
        "SEQ_CLS" if saved.config.labels.is_empty() && likely == Some(TaskName::MultiLabel) => likely,
        other => named_heads().into_iter().find(|(_, head)| head.peft_task == other).map(|(task, _)| task),
    })
}
