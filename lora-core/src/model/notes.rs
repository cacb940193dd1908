//! What a user should know about the paths of a model's layers, and about its output head.

use std::collections::BTreeSet;

use super::inject::without_indices;
use super::{NamedLayer, Snapshot};
use crate::layers::{CheckpointName, Kind};

const SPELT_OUT: usize = 16;

/// The paths of the layers that were to be named after a checkpoint, and that neither it nor a `rename` names.
pub(super) fn unnamed(layers: &[NamedLayer]) -> Vec<String> {
    let is_unnamed = |named: &&NamedLayer| {
        !named.is_renamed && named.layer.origin().is_some_and(|origin| origin.name == CheckpointName::Unknown)
    };
    layers.iter().filter(is_unnamed).map(|named| named.path.clone()).collect()
}

/// The names of the weights that were read, and that no layer holds.
pub(super) fn unheld(layers: &[NamedLayer]) -> Vec<String> {
    let mut lists: Vec<_> = layers.iter().filter_map(|named| Some(&named.layer.origin()?.unheld)).collect();
    lists.dedup_by(|left, right| std::sync::Arc::ptr_eq(left, right));
    lists.into_iter().flat_map(|list| list.iter().cloned()).collect::<BTreeSet<_>>().into_iter().collect()
}

pub(super) fn of_naming(unnamed: &[String], unheld: &[String]) -> Vec<String> {
    let unnamed = (!unnamed.is_empty()).then(|| {
        format!(
            "no one tensor of the checkpoint has the weight of {}, so the path comes from the fields; if PEFT calls it \
             otherwise, add #[lora(rename = \"..\")]",
            listed(unnamed)
        )
    });
    let unheld = (!unheld.is_empty()).then(|| {
        format!(
            "no layer holds {}, so no adapter can reach it; to adapt it, keep its layer in a field that is not \
             skipped, and not in a closure or a bare tensor",
            listed(unheld)
        )
    });
    unnamed.into_iter().chain(unheld).collect()
}

/// What the active adapters' paths and choice of layers may hide.
pub(super) fn of_adapters(snapshot: &Snapshot) -> Vec<String> {
    let adapted = || snapshot.layers.iter().filter(|named| named.layer.is_changed());
    let mut notes = Vec::new();
    if adapted().any(|named| named.layer.origin().is_none()) {
        notes.push(
            "the paths come from field names alone; PEFT needs the checkpoint's, which with_checkpoint_names gives"
                .to_owned(),
        );
    }
    for named in adapted().filter(|named| !named.is_renamed && !named.has_usual_head_name()) {
        if let Some(CheckpointName::TiedTo(owner)) = named.layer.origin().map(|origin| &origin.name) {
            notes.push(format!("{} is tied to {owner}, so its path comes from the fields", named.path));
        }
    }
    let (asked, spared): (Vec<_>, Vec<_>) =
        snapshot.multihead_projections().into_iter().partition(|named| named.layer.is_changed());
    for (layers, outcome) in
        [(asked, "PEFT will not apply the update of"), (spared, "only a whole path as a target adapts")]
    {
        let paths = Vec::from_iter(layers.iter().map(|named| named.path.clone()));
        notes.extend(
            (!paths.is_empty()).then(|| format!("{outcome} {}: in torch it is a MultiheadAttention", listed(&paths))),
        );
    }
    if snapshot.active_adapters().iter().any(|adapter| adapter.config.has_all_linear()) {
        notes.extend(of_head(snapshot));
    }
    notes
}

fn of_head(snapshot: &Snapshot) -> Option<String> {
    let (layers, conventions) = (&snapshot.layers, &snapshot.conventions);
    if let Some(head) = layers.iter().find(|named| named.head) {
        let is_guessed = head.declared_head(conventions).is_none() && !head.layer.is_changed();
        return is_guessed.then(|| format!("all-linear left out {}, as the output head", head.path));
    }
    let linear: Vec<_> = layers.iter().filter(|named| named.layer.kind() == Kind::Linear).collect();
    let last = linear.last().filter(|last| linear.len() > 1 && without_indices(&last.path) == last.path);
    let head = linear.iter().find(|named| named.looks_like_output_head(layers)).or(last)?;
    (conventions.guesses_head && head.layer.is_changed()).then(|| {
        let path = &head.path;
        format!("all-linear adapted {path}; if that is the output head, which PEFT leaves out, add .exclude_modules([{path:?}])")
    })
}

/// Every name. Of many, those that differ only in their block share an entry.
fn listed(names: &[String]) -> String {
    if names.len() <= SPELT_OUT {
        return names.join(", ");
    }
    let mut groups: Vec<(String, &str, usize)> = Vec::new();
    for name in names {
        let starred = without_indices(name);
        match groups.iter_mut().find(|group| group.0 == starred) {
            Some((.., count)) => *count += 1,
            None => groups.push((starred, name, 1)),
        }
    }
    let entry = |(starred, first, count): (String, &str, usize)| match count {
        1 => first.to_owned(),
        _ => format!("{starred} ({count})"),
    };
    groups.into_iter().map(entry).collect::<Vec<_>>().join(", ")
}
