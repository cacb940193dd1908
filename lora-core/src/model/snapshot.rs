//! A model's layers as a flat list. A change is made on the list, where it may fail, and then put back whole.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::visit::{replace, walk};
use super::{Conventions, LoraModel};
use crate::error::{Error, Result};
use crate::layers::{Adapter, Kind, Layer, Part};

/// A layer or norm, with where it stands.
#[derive(Debug, Clone)]
pub(crate) struct NamedLayer {
    /// The path under which it is first met, and saved.
    pub(crate) path: String,
    /// The paths of other fields that share it, and other spellings.
    pub(crate) aliases: Vec<String>,
    pub(crate) head: bool,
    pub(crate) layer: Layer,
    /// How many of the aliases, at the front, are fields.
    sharers: usize,
    edited: bool,
}

impl NamedLayer {
    pub(crate) fn spellings(&self) -> Vec<&str> {
        [&self.path].into_iter().chain(&self.aliases).map(String::as_str).collect()
    }

    pub(crate) fn in_all_linear(&self) -> bool {
        self.layer.kind() == Kind::Linear && !self.head
    }

    /// Says which layer an error is about.
    pub(crate) fn blame(&self, error: Error) -> Error {
        if self.path.is_empty() { error } else { Error::invalid(format!("{}: {error}", self.path)) }
    }

    /// Changes the layer, and marks it to be put back.
    pub(crate) fn edit(&mut self, change: impl FnOnce(&mut Layer) -> Result<()>) -> Result<()> {
        self.edited = true;
        change(&mut self.layer).map_err(|error| self.blame(error))
    }

    pub(crate) fn add(&mut self, part: Part) {
        self.edited = true;
        self.layer.add(part);
    }
}

/// Each layer and norm once, in the order of the traversal.
pub(crate) fn layers<M: LoraModel + ?Sized>(model: &M) -> Result<Vec<NamedLayer>> {
    Ok(Snapshot::of(model)?.layers)
}

pub(crate) struct Snapshot {
    pub(crate) layers: Vec<NamedLayer>,
    pub(crate) conventions: Conventions,
}

impl Snapshot {
    pub(crate) fn of<M: LoraModel + ?Sized>(model: &M) -> Result<Self> {
        let conventions = model.conventions();
        let mut layers: Vec<NamedLayer> = Vec::new();
        let mut positions = HashMap::new();
        walk(model, |path, layer| {
            let position = *positions.entry(std::ptr::from_ref(layer)).or_insert(layers.len());
            match layers.get_mut(position) {
                Some(shared) => shared.aliases.push(path.to_owned()),
                None => layers.push(NamedLayer {
                    path: path.to_owned(),
                    aliases: Vec::new(),
                    head: conventions.head_of(path).is_some(),
                    layer: layer.clone(),
                    sharers: 0,
                    edited: false,
                }),
            }
        })?;

        let mut paths = HashSet::new();
        if let Some(path) = layers.iter().flat_map(NamedLayer::spellings).find(|path| !paths.insert(*path)) {
            return Err(Error::invalid(format!(
                "two layers have the path {path:?}; tell them apart with #[lora(rename = \"..\")]"
            )));
        }
        for named in &mut layers {
            named.sharers = named.aliases.len();
            named.aliases.extend(conventions.spellings(&named.path));
        }
        Ok(Self { layers, conventions })
    }

    /// Puts the edited layers back into the model that they came from.
    pub(crate) fn commit<M: LoraModel + ?Sized>(&self, model: &mut M) -> Result<()> {
        let mut changes = HashMap::new();
        for named in self.layers.iter().filter(|named| named.edited) {
            changes.extend(named.spellings().into_iter().take(1 + named.sharers).map(|path| (path, &named.layer)));
        }
        replace(model, &changes)
    }

    /// Changes each layer that has or had something to do with an adapter.
    pub(super) fn edit_adapted(&mut self, mut change: impl FnMut(&mut Layer) -> Result<()>) -> Result<()> {
        let mut adapted = self.layers.iter_mut().filter(|named| named.layer.parts().next().is_some());
        adapted.try_for_each(|named| named.edit(&mut change))
    }

    /// Every adapter, sorted by name.
    pub(crate) fn adapters(&self) -> Vec<&Arc<Adapter>> {
        distinct(self.layers.iter().flat_map(|named| named.layer.parts()))
    }

    pub(crate) fn active_adapters(&self) -> Vec<&Arc<Adapter>> {
        distinct(self.layers.iter().flat_map(|named| named.layer.active_parts()))
    }

    pub(crate) fn adapter(&self, name: &str) -> Result<&Arc<Adapter>> {
        let adapters = self.adapters();
        adapters.iter().copied().find(|adapter| adapter.name == name).ok_or_else(|| {
            let names: Vec<_> = adapters.iter().map(|adapter| &adapter.name).collect();
            Error::invalid(format!("the model has no adapter named {name:?}; it has {names:?}"))
        })
    }

    pub(crate) fn check_name_is_free(&self, name: &str) -> Result<()> {
        if self.adapter(name).is_err() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the model already has an adapter named {name:?}; drop it with remove_adapter({name:?}), or give the new \
             one another name"
        )))
    }

    /// Switches on just these adapters, each with its weight.
    pub(crate) fn activate(&mut self, adapters: &[(&str, f64)]) -> Result<()> {
        for (position, &(name, weight)) in adapters.iter().enumerate() {
            self.adapter(name)?;
            if !weight.is_finite() {
                return Err(Error::invalid(format!("the weight of the adapter {name:?} is {weight}")));
            }
            if adapters[..position].iter().any(|(earlier, _)| *earlier == name) {
                return Err(Error::invalid(format!("the adapter {name:?} is listed twice; list it once")));
            }
        }
        self.edit_adapted(|layer| layer.activate(adapters))
    }

    /// Switches on a newly added adapter if there is no other.
    pub(crate) fn activate_if_first(&mut self, name: &str) -> Result<()> {
        if self.adapters().len() == 1 { self.activate(&[(name, 1.0)]) } else { Ok(()) }
    }

    /// Drops an adapter, if there is one of this name. Merged weights that held it go too.
    pub(crate) fn remove(&mut self, name: &str) -> Result<()> {
        let was_active = self.active_adapters().iter().any(|adapter| adapter.name == name);
        self.edit_adapted(|layer| {
            layer.remove(name);
            if was_active {
                layer.unmerge();
            }
            Ok(())
        })
    }
}

fn distinct<'a>(parts: impl Iterator<Item = &'a Part>) -> Vec<&'a Arc<Adapter>> {
    let mut adapters: Vec<_> = parts.map(|part| &part.adapter).collect();
    adapters.sort_by(|left, right| left.name.cmp(&right.name));
    adapters.dedup_by(|left, right| left.name == right.name);
    adapters
}
