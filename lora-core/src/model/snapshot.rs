//! A model's layers as a flat list. A change is made on the list, where it may fail, and then put back whole.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::conventions::Head;
use super::visit::{replace, walk};
use super::{Conventions, LoraModel, renamed_by_transformers};
use crate::config::Usage;
use crate::error::{Error, Result};
use crate::layers::{Adapter, Kind, Layer, Part, RowAdapters};
use crate::ops::Packing;

/// A layer or norm, with where it stands.
#[derive(Debug, Clone)]
pub(crate) struct NamedLayer {
    /// The path under which it is saved: its name in the checkpoint, or else its first field's.
    pub(crate) path: String,
    /// Other spellings of that path.
    pub(crate) aliases: Vec<String>,
    /// The paths of the fields that hold it. There are several if they share it.
    pub(crate) fields: Vec<String>,
    pub(super) is_renamed: bool,
    pub(crate) head: bool,
    pub(crate) in_tower: bool,
    pub(crate) layer: Layer,
    edited: bool,
}

impl NamedLayer {
    pub(crate) fn spellings(&self) -> Vec<&str> {
        [&self.path].into_iter().chain(&self.aliases).map(String::as_str).collect()
    }

    pub(crate) fn in_all_linear(&self) -> bool {
        (self.layer.kind() == Kind::Linear || self.layer.kind().is_experts()) && !self.head && !self.in_tower
    }

    /// The name of its weight.
    pub(crate) fn parameter(&self) -> String {
        if self.layer.kind().is_experts() { self.path.clone() } else { format!("{}.weight", self.path) }
    }

    /// The path of the module that holds it.
    pub(crate) fn parent(&self) -> &str {
        self.path.rsplit_once('.').map_or("", |(parent, _)| parent)
    }

    /// For experts, the paths of the modules that they are made of, without the expert's number.
    pub(crate) fn piece_paths(&self) -> Vec<String> {
        let parent = &self.path[..self.path.rfind('.').map_or(0, |dot| dot + 1)];
        self.layer.kind().pieces().iter().map(|piece| format!("{parent}{piece}")).collect()
    }

    /// The module that `conventions` call a head and that holds this layer, under the path in use.
    pub(super) fn declared_head<'a>(&'a self, conventions: &'a Conventions) -> Option<(&'a str, Head)> {
        let by_field = || conventions.head_of(&self.fields[0]).map(|(_, head)| (self.path.as_str(), head));
        conventions.head_of(&self.path).or_else(by_field)
    }

    pub(super) fn has_usual_head_name(&self) -> bool {
        self.path.rsplit('.').next() == Some(super::heads::OUTPUT_HEAD)
    }

    /// Whether this gives a score for each row of one of the embeddings among `layers`.
    pub(super) fn looks_like_output_head(&self, layers: &[Self]) -> bool {
        let dims = self.layer.base_dims();
        let is_outside_blocks = || self.path.split('.').all(|part| part.parse::<usize>().is_err());
        let mirrors = |table: &Self| {
            let has_its_shape = table.layer.base_dims() == dims && dims.first() > dims.last() && is_outside_blocks();
            table.layer.kind() == Kind::Embedding && (has_its_shape || table.layer.is_tied_to(&self.layer))
        };
        self.layer.kind() == Kind::Linear && (self.has_usual_head_name() || layers.iter().any(mirrors))
    }

    fn set_path(&mut self, path: String, conventions: &Conventions) {
        let sharers = self.fields.iter().skip(1).filter(|_| path == self.fields[0]).cloned();
        self.aliases = sharers.chain(conventions.spellings(&path)).chain(renamed_by_transformers(&path)).collect();
        self.path = path;
        self.aliases.extend(self.piece_paths());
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
        walk(model, |place, layer| {
            let position = *positions.entry(std::ptr::from_ref(layer)).or_insert(layers.len());
            match layers.get_mut(position) {
                Some(shared) => shared.fields.push(place.field.to_owned()),
                None => layers.push(NamedLayer {
                    path: place.path_of(layer).to_owned(),
                    aliases: Vec::new(),
                    fields: vec![place.field.to_owned()],
                    is_renamed: place.is_renamed(),
                    head: false,
                    in_tower: false,
                    layer: layer.clone(),
                    edited: false,
                }),
            }
        })?;
        check_distinct(layers.iter().flat_map(|named| &named.fields))?;
        check_distinct(layers.iter().map(|named| &named.path))?;

        for named in &mut layers {
            named.set_path(named.path.clone(), &conventions);
            named.in_tower = conventions.tower_of(&named.path).is_some();
            named.head = named.declared_head(&conventions).is_some();
        }
        // Only in a model that is named after a checkpoint, since other programs keep the layers that they had.
        let is_head = |named: &NamedLayer| named.layer.origin().is_some() && named.looks_like_output_head(&layers);
        if conventions.guesses_head
            && !layers.iter().any(|named| named.head)
            && let Some(head) = layers.iter().rposition(is_head)
        {
            layers[head].head = true;
        }
        Ok(Self { layers, conventions })
    }

    /// The same layers under their fields' paths, if those are not their paths already.
    pub(crate) fn by_fields(&self) -> Option<Self> {
        self.layers.iter().any(|named| named.path != named.fields[0]).then(|| {
            let mut layers = self.layers.clone();
            layers.iter_mut().for_each(|named| named.set_path(named.fields[0].clone(), &self.conventions));
            Self { layers, conventions: self.conventions.clone() }
        })
    }

    /// The same layers under the names of transformers' modules.
    pub(crate) fn as_in_transformers(&self) -> Self {
        let mut layers = self.layers.clone();
        for named in layers.iter_mut().filter(|named| named.layer.origin().is_some()) {
            named.path = renamed_by_transformers(&named.path).unwrap_or_else(|| named.path.clone());
        }
        Self { layers, conventions: self.conventions.clone() }
    }

    /// Puts the edited layers back into the model that they came from.
    pub(crate) fn commit<M: LoraModel + ?Sized>(&self, model: &mut M) -> Result<()> {
        let mut changes = HashMap::new();
        for named in self.layers.iter().filter(|named| named.edited) {
            changes.extend(named.fields.iter().map(|field| (field.as_str(), &named.layer)));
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

    /// How the active adapters were asked in training, if they agree.
    pub(crate) fn usage(&self) -> Usage {
        let mut usages = self.active_adapters().into_iter().map(|adapter| adapter.usage());
        usages
            .next()
            .filter(|first| usages.all(|other| other.without_objective() == first.clone().without_objective()))
            .unwrap_or_default()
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

    pub(super) fn activate_by_row(&mut self, names: &[Option<&str>], packing: Option<&Packing>) -> Result<()> {
        let sequences = packing.map_or(names.len(), |packing| packing.ranges().len());
        if names.len() != sequences {
            let given = names.len();
            return Err(Error::invalid(format!(
                "{given} adapters were named for {sequences} sequences; name one each"
            )));
        }
        for name in names.iter().flatten() {
            if !self.layers.iter().any(|named| named.layer.part(name).is_some()) {
                self.adapter(name)?;
            }
        }
        let names = names.iter().map(|name| name.map(str::to_owned)).collect();
        let rows = Arc::new(RowAdapters { names, packing: packing.cloned() });
        self.edit_adapted(|layer| layer.activate_by_row(&rows))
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

fn check_distinct<'a>(mut paths: impl Iterator<Item = &'a String>) -> Result<()> {
    let mut seen = HashSet::new();
    paths.find(|path| !seen.insert(*path)).map_or(Ok(()), |path| {
        Err(Error::invalid(format!("two layers have the path {path:?}; tell them apart with #[lora(rename = \"..\")]")))
    })
}

fn distinct<'a>(parts: impl Iterator<Item = &'a Part>) -> Vec<&'a Arc<Adapter>> {
    let mut adapters: Vec<_> = parts.map(|part| &part.adapter).collect();
    adapters.sort_by(|left, right| left.name.cmp(&right.name));
    adapters.dedup_by(|left, right| left.name == right.name);
    adapters
}
