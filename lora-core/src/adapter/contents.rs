//! An adapter's tensors by their layers, as far as that can be told without a model.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{DType, Tensor};

use super::keys::{Key, PREFIX};
use super::values::{equal, shown};
use super::{SavedAdapter, Section, save};
use crate::config::{LoraConfig, Selector, Usage, names_layer};
use crate::error::{Error, Result};
use crate::layers::{Kind, Slot};
use crate::model::heads::{self, OUTPUT_HEAD};

/// What PEFT adds to the path of a layer that it has wrapped.
const WRAPPED: &str = ".base_layer";

/// All of a layer's update that does not depend on its rank.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Layout {
    pub(crate) is_embedding: bool,
    pub(crate) outputs: usize,
    /// The dimensions of a row of `A`.
    pub(crate) inputs: Vec<usize>,
    pub(crate) groups: usize,
    pub(crate) experts: usize,
    /// Whether it is adapted as one of `target_parameters`.
    pub(crate) is_parameter: bool,
}

/// One layer's low-rank update.
#[derive(Debug)]
pub(crate) struct Update {
    pub(crate) layout: Layout,
    pub(crate) rank: usize,
    pub(crate) scale: f64,
}

#[derive(Debug)]
pub(crate) struct Contents {
    pub(crate) saved: SavedAdapter,
    /// By their layers' paths.
    pub(crate) updates: BTreeMap<String, Update>,
    names: BTreeMap<(String, Slot), String>,
}

impl Contents {
    pub(crate) fn open(location: &Path) -> Result<Self> {
        let saved = SavedAdapter::open(location)?;
        let fault = |why: String| Error::file(saved.weights_file(), why);
        if saved.foreign.is_some() {
            return Err(fault(format!(
                "is in {}'s format; load it into its model, and save it as PEFT's",
                saved.format()
            )));
        }
        let mut names = BTreeMap::new();
        for name in saved.tensors.tensors().keys() {
            let key =
                Key::parse(name).ok_or_else(|| fault(format!("{} is not a tensor of a LoRA adapter", shown(name))))?;
            let twin = if key.is_original { None } else { names.insert((key.path, key.slot), name.clone()) };
            if let Some(twin) = twin
                && !equal(&saved.read(&twin)?, &saved.read(name)?)?
            {
                return Err(fault(format!("{} and {} differ, but are for one place", shown(&twin), shown(name))));
            }
        }
        let mut contents = Self { saved, updates: BTreeMap::new(), names };
        let selector = Selector::new(&contents.saved.config)?;
        let paths = contents.names.keys().filter(|(_, slot)| matches!(slot, Slot::A | Slot::B)).map(|(path, _)| path);
        let update = |path: &String| {
            let why = format!("the factors of {} do not fit each other, or the rank in its config", shown(path));
            Ok((
                path.clone(),
                contents.update(path, &selector)?.ok_or_else(|| Error::file(contents.saved.weights_file(), why))?,
            ))
        };
        let updates = paths.map(update).collect::<Result<_>>()?;
        contents.updates = updates;
        Ok(contents)
    }

    /// In its stored type.
    pub(crate) fn tensor(&self, path: &str, slot: Slot) -> Result<Option<Tensor>> {
        self.names.get(&(path.to_owned(), slot)).map(|name| self.saved.read(name)).transpose()
    }

    /// `A` and `B` in f32, of a layer that has an update.
    pub(crate) fn factors(&self, path: &str) -> Result<[Tensor; 2]> {
        let read = |slot| Ok::<_, Error>(self.saved.read(&self.names[&(path.to_owned(), slot)])?.to_dtype(DType::F32)?);
        Ok([read(Slot::A)?, read(Slot::B)?])
    }

    /// The places of the tensors that are no part of a low-rank update.
    pub(crate) fn others(&self) -> impl Iterator<Item = &(String, Slot)> {
        self.names.keys().filter(|(_, slot)| !matches!(slot, Slot::A | Slot::B | Slot::BiasOfB))
    }

    /// Whether one of those is only PEFT's copy of the base's embedding or output head.
    pub(crate) fn is_copy_of_base(&self, (path, slot): &(String, Slot)) -> Result<bool> {
        let is_class_head = heads::is_in_head(path) && !names_layer(OUTPUT_HEAD, path);
        Ok(*slot == Slot::Weight && !is_class_head && !Selector::new(&self.saved.config)?.is_saved_whole(&[path]))
    }

    /// The embedding whose factors the layer at `path` has, transposed, to stay tied to it.
    pub(crate) fn leader_of(&self, path: &str) -> Result<Option<&str>> {
        let Layout { outputs, inputs, is_embedding, .. } = &self.updates[path].layout;
        let mirrors = |other: &Layout| {
            other.is_embedding && !is_embedding && [other.outputs] == inputs[..] && other.inputs == [*outputs]
        };
        for (leader, _) in
            self.updates.iter().filter(|(_, it)| self.saved.config.ensure_weight_tying && mirrors(&it.layout))
        {
            if equal(&self.factors(path)?[0], &self.factors(leader)?[1].t()?)? {
                return Ok(Some(leader));
            }
        }
        Ok(None)
    }

    fn update(&self, path: &str, selector: &Selector<'_>) -> Result<Option<Update>> {
        let named = |slot| {
            self.names.get(&(path.to_owned(), slot)).map(|name| (name, &self.saved.tensors.tensors()[name].shape[..]))
        };
        let (Some((name, [rows, inputs @ ..])), Some((_, [outputs, columns, kernel @ ..]))) =
            (named(Slot::A), named(Slot::B))
        else {
            return Ok(None);
        };
        let parameter = self.parameter_of(path);
        let (rank, alpha) =
            selector.rank_and_alpha(&Vec::from_iter([path].into_iter().chain(parameter.as_deref())), 1)?;
        let stacked = parameter.as_ref().and_then(|it| it.strip_suffix(".weight").map_or(Some(it.as_str()), |_| None));
        let (rank, alpha) = stacked.map_or(Ok((rank, alpha)), |name| selector.rank_and_alpha(&[name], 1))?;
        let (experts, groups) = (if stacked.is_some() { rows / rank } else { 1 }, rows / columns.max(&1));
        let fits = *rows == rank * experts
            && *rows == groups * columns
            && outputs.is_multiple_of(groups)
            && inputs.len() == kernel.len() + 1
            && (groups == 1 || (experts == 1 && !kernel.is_empty()))
            && kernel.iter().all(|&size| size == 1)
            && named(Slot::BiasOfB).is_none_or(|(_, shape)| shape == [*outputs])
            && ![rows, outputs].into_iter().chain(inputs).any(|&size| size == 0);
        let (is_embedding, is_parameter) = (name.contains("lora_embedding_A"), parameter.is_some());
        let layout = Layout { is_embedding, outputs: *outputs, inputs: inputs.to_vec(), groups, experts, is_parameter };
        Ok(fits.then(|| Update { layout, rank, scale: self.saved.config.scale(rank, alpha) }))
    }

    /// The one of `target_parameters` that is saved under `path`. PEFT wraps a module once for each of its weights, and
    /// the down projection, which is the last, outermost.
    fn parameter_of(&self, path: &str) -> Option<String> {
        let module = path.trim_end_matches(WRAPPED);
        let whole =
            |name: &String| Some(format!("{module}.{}", name.rsplit('.').next()?)).filter(|it| names_layer(name, it));
        let is_own = |name: &String| name.ends_with(".weight") || module.ends_with("experts");
        let mut own = Vec::from_iter(self.saved.config.target_parameters.iter().filter_map(whole).filter(is_own));
        own.sort_by_key(|name| (!name.ends_with("down_proj"), name.clone()));
        own.dedup();
        own.into_iter().nth((path.len() - module.len()) / WRAPPED.len())
    }
}

/// An adapter that is put together tensor by tensor.
#[derive(Debug, Default)]
pub(crate) struct NewContents {
    tensors: BTreeMap<(String, Slot), (Tensor, Kind)>,
}

impl NewContents {
    pub(crate) fn add(&mut self, (path, slot): (&str, Slot), tensor: &Tensor, is_embedding: bool) -> Result<()> {
        let kind = if is_embedding { Kind::Embedding } else { Kind::Linear };
        self.tensors.insert((path.to_owned(), slot), (tensor.contiguous()?, kind));
        Ok(())
    }

    pub(crate) fn get(&self, path: &str, slot: Slot) -> Option<&Tensor> {
        self.tensors.get(&(path.to_owned(), slot)).map(|(tensor, _)| tensor)
    }

    /// Whether it has other values than `tensor` in that place.
    pub(crate) fn differs(&self, (path, slot): (&str, Slot), tensor: &Tensor) -> Result<bool> {
        self.get(path, slot).map_or(Ok(false), |own| Ok(!equal(own, tensor)?))
    }

    pub(crate) fn write(
        &self,
        folder: &Path,
        (config, usage): (&LoraConfig, &Usage),
        sections: &[Section],
    ) -> Result<()> {
        let named = |((path, slot), (tensor, kind)): (&(String, Slot), &(Tensor, Kind))| {
            let key = slot.key(path, *kind, [Slot::A, Slot::Tokens].map(|held| self.get(path, held).is_some()));
            (format!("{PREFIX}{key}"), tensor.clone())
        };
        save::write_files(folder, &Vec::from_iter(self.tensors.iter().map(named)), (config, usage), false, sections)
    }
}
