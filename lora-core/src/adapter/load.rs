//! Fitting a saved adapter to a model: all of it, or none.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use candle_core::Tensor;

use super::SavedAdapter;
use super::keys::{Key, is_stored_transposed, saved_path};
use super::renewal::{Renewal, is_of_old_head};
use super::values::{LISTED_FAULTS, equal, list_of_tensors, shown};
use crate::config::{LoraConfig, Names, Selector};
use crate::error::{Error, Result};
use crate::layers::{Adapter, Kind, Part, Role, Slot};
use crate::model::heads::{CLASSIFIER_HEADS, PRE_CLASSIFIER};
use crate::model::{DEFAULT_ADAPTER, LoraModel, NamedLayer, Snapshot, link_tied, nearest, roles};
use crate::shapes::{Dim, Sizes, Spec, Value};
use crate::terminal::{counted, warn};

/// For one layer, the names in the file of each of its tensors. PEFT writes a saved module's twice at times.
type Found<'a> = BTreeMap<Slot, Vec<&'a str>>;

#[derive(Default)]
struct Faults {
    unused: Vec<String>,
    missing: Vec<String>,
    misshapen: Vec<String>,
}

struct Fitter<'a> {
    saved: &'a SavedAdapter,
    snapshot: &'a Snapshot,
    config: LoraConfig,
    roles: Vec<Role>,
    renewal: Option<&'a Renewal<'a>>,
    found: Vec<Found<'a>>,
    faults: Faults,
}

/// Adds the saved adapter to the snapshot, switched off. Its keys may be the checkpoint's names or the fields' paths.
pub(super) fn attach(snapshot: &mut Snapshot, name: &str, saved: &SavedAdapter) -> Result<()> {
    attach_renewed(snapshot, name, saved, None)
}

impl Renewal<'_> {
    /// Loads `saved` as the model's default adapter, and switches to it.
    pub(crate) fn load<M: LoraModel + ?Sized>(&self, model: &mut M, saved: &SavedAdapter) -> Result<()> {
        let mut snapshot = Snapshot::of(model)?;
        snapshot.remove(DEFAULT_ADAPTER)?;
        attach_renewed(&mut snapshot, DEFAULT_ADAPTER, saved, Some(self))?;
        snapshot.activate(&[(DEFAULT_ADAPTER, 1.0)])?;
        snapshot.commit(model)
    }
}

/// The same with the parts of `renewal` made afresh.
fn attach_renewed(
    snapshot: &mut Snapshot,
    name: &str,
    saved: &SavedAdapter,
    renewal: Option<&Renewal<'_>>,
) -> Result<()> {
    let translated = saved.as_peft(snapshot)?;
    let saved = translated.as_ref().unwrap_or(saved);
    let clash = match (snapshot.conventions.task_type.as_deref(), saved.config.task_type.as_deref()) {
        _ if renewal.is_some_and(|renewal| renewal.head) => None,
        (Some("SEQ_CLS"), Some(other @ ("TOKEN_CLS" | "QUESTION_ANS"))) => {
            Some(format!("{other}, which scores each token, but this model gives a text one class"))
        }
        (Some("TOKEN_CLS"), Some(other @ ("SEQ_CLS" | "QUESTION_ANS"))) => {
            Some(format!("{other}, but this model is for token classification"))
        }
        _ => None,
    };
    if let Some(clash) = clash {
        return Err(Error::file(&saved.config_path, format!("its task_type is {clash}")));
    }
    let fit = |snapshot: &Snapshot| fit(snapshot, name, saved, renewal);
    let by_fields = |error| snapshot.by_fields().and_then(|by_fields| fit(&by_fields).ok()).ok_or(error);
    for (position, part) in fit(snapshot).or_else(by_fields)? {
        snapshot.layers[position].add(part);
    }
    let of_towers = saved.shapes().filter(|(name, _)| snapshot.lacks_tower_of(name)).count();
    if of_towers > 0 {
        warn(format!(
            "{} of the adapter are for images or audio, and are left out; text does not use them",
            counted(of_towers, "tensor")
        ));
    }
    Ok(())
}

/// The adapter's part for each layer that has one, with that layer's position.
fn fit(
    snapshot: &Snapshot,
    name: &str,
    saved: &SavedAdapter,
    renewal: Option<&Renewal<'_>>,
) -> Result<Vec<(usize, Part)>> {
    let config = renewal.into_iter().fold(completed(saved, snapshot), |config, it| it.applied_to(config, snapshot));
    let roles = roles(&snapshot.layers, &config).map_err(|error| Error::file(&saved.config_path, error))?;
    let found = vec![Found::new(); roles.len()];
    let mut fitter = Fitter { saved, snapshot, config, roles, renewal, found, faults: Faults::default() };
    fitter.place_tensors();
    fitter.check_shapes()?;
    fitter.report()?;
    fitter.parts(name)
}

/// The config with what PEFT leaves unsaid in it.
fn completed(saved: &SavedAdapter, snapshot: &Snapshot) -> LoraConfig {
    let mut config = saved.config.clone();
    let adapted = saved.layers().into_iter().map(|(path, _)| path);
    match &mut config.targets {
        None if !config.target_parameters.is_empty() => config.targets = Some(Names::List(Vec::new())),
        None => config.targets = Some(Names::List(adapted.collect())),
        // Without a task type PEFT does not know a classifier's head, and adapts it too.
        Some(Names::List(targets)) if targets.iter().any(|name| Names::is_all_linear(name)) => {
            let heads: Vec<_> = snapshot.layers.iter().filter(|named| named.head).collect();
            targets.extend(adapted.filter(|path| heads.iter().any(|head| head.path == *path)));
        }
        Some(_) => {}
    }
    let is_saved = |named: &&NamedLayer| saved.keys().any(|(key, _)| named.spellings().contains(&&*key.path));
    for named in snapshot.multihead_projections().into_iter().filter(|named| !is_saved(named)) {
        config.also_exclude(&named.path);
    }
    // An adapter that was made on the language model alone has targets that fit a tower's layers too.
    let (of_towers, given) = (Vec::from_iter(snapshot.layers.iter().filter(|named| named.in_tower)), config.clone());
    let saved_paths = std::collections::HashSet::<_>::from_iter(saved.keys().map(|(key, _)| key.path.clone()));
    let has_tensors = |named: &NamedLayer| named.spellings().iter().any(|path| saved_paths.contains(*path));
    if let (false, Ok(selector)) = (of_towers.iter().any(|named| has_tensors(named)), Selector::new(&given)) {
        let is_target = |named: &&&NamedLayer| selector.is_target(&named.spellings(), false).unwrap_or(false);
        of_towers.iter().filter(is_target).for_each(|named| config.also_exclude(&named.path));
    } else if let (true, Some(Names::List(targets))) = (given.has_all_linear(), &mut config.targets) {
        targets.extend(of_towers.iter().filter(|named| has_tensors(named)).map(|named| named.path.clone()));
    }
    if matches!(config.task_type.as_deref(), Some("SEQ_CLS" | "TOKEN_CLS")) {
        for head in CLASSIFIER_HEADS.into_iter().chain([PRE_CLASSIFIER]) {
            let is_saved =
                saved.keys().any(|(key, _)| key.slot == Slot::Weight && key.path.split('.').any(|part| part == head));
            if is_saved && !config.modules_to_save.iter().any(|name| name == head) {
                config.modules_to_save.push(head.to_owned());
            }
        }
    }
    let conventions = &snapshot.conventions;
    config.base_model = conventions.base_model.clone().or(config.base_model);
    if config.labels.is_empty() && saved.head_rows().is_none_or(|rows| rows == conventions.labels.len()) {
        config.labels.clone_from(&conventions.labels);
    }
    config
}

impl<'a> Fitter<'a> {
    fn place_tensors(&mut self) {
        let layers = &self.snapshot.layers;
        let spellings = layers
            .iter()
            .enumerate()
            .flat_map(|(position, named)| named.spellings().into_iter().map(move |path| (path, position)));
        let mut positions: HashMap<_, _> = spellings.collect();
        let saved_paths = Vec::from_iter((0..layers.len()).map(|position| saved_path(layers, &self.roles, position)));
        positions.extend(saved_paths.iter().map(String::as_str).zip(0..));
        let renews_head = self.renewal.is_some_and(|renewal| renewal.head);
        // An embedder's paths lack the name that the encoder has below a head.
        for (position, named) in layers.iter().enumerate().filter(|_| renews_head) {
            named
                .path
                .split_once('.')
                .into_iter()
                .for_each(|(_, within)| _ = positions.entry(within).or_insert(position));
        }

        for name in self.saved.tensors.tensors().keys().filter(|name| !self.snapshot.lacks_tower_of(name)) {
            let key = Key::parse(name);
            let reason = match key.as_ref().map(|key| (key, positions.get(key.path.as_str()))) {
                Some((key, place)) if renews_head && is_of_old_head(&key.path, place.map(|&it| &layers[it])) => {
                    continue;
                }
                Some((key, Some(&position))) if key.is_original && self.roles[position].trains_weight => continue,
                Some((key, Some(&position))) if !key.is_original && self.has_place(position, key.slot) => {
                    self.found[position].entry(key.slot).or_default().push(name);
                    continue;
                }
                Some((_, Some(_))) => "the config does not ask for it".to_owned(),
                // Searching is slow, so it is done only for the faults that are shown.
                Some((key, None)) if self.faults.unused.len() < LISTED_FAULTS => {
                    let nearest = nearest(&key.path, layers.iter().flat_map(NamedLayer::spellings));
                    format!(
                        "no such layer{}",
                        nearest.map(|path| format!("; the nearest is {path}")).unwrap_or_default()
                    )
                }
                _ => "not a tensor of a LoRA adapter".to_owned(),
            };
            self.faults.unused.push(format!("{} ({reason})", shown(name)));
        }
        // PEFT may save the tokens of tied tables under another of them than the first.
        for (position, leader) in self.roles.iter().enumerate().filter_map(|(at, role)| Some((at, role.follows?))) {
            if let Some(names) = self.found[position].get(&Slot::Tokens).cloned() {
                self.found[leader].entry(Slot::Tokens).or_insert(names);
            }
        }
    }

    /// Besides what is trained, PEFT saves the embedding and the output head when it thinks that they may have changed.
    fn has_place(&self, position: usize, slot: Slot) -> bool {
        let layer = &self.snapshot.layers[position].layer;
        let is_base = slot == Slot::Weight || (slot == Slot::Bias && layer.base().bias.is_some());
        self.roles[position].slots(&self.config).any(|trained| trained == slot) || (is_base && self.is_end(position))
    }

    /// Whether the layer has a row for each token or class: an embedding, one tied to it, or the head's last layer.
    fn is_end(&self, position: usize) -> bool {
        let layers = &self.snapshot.layers;
        let is_last_of_head = layers.iter().rposition(|named| named.head && named.layer.kind() == Kind::Linear);
        is_last_of_head == Some(position)
            || self.ties(position).any(|other| layers[other].layer.kind() == Kind::Embedding)
    }

    /// The layers with the same base weight, this one among them.
    fn ties(&self, position: usize) -> impl Iterator<Item = usize> {
        let layers = &self.snapshot.layers;
        (0..layers.len())
            .filter(move |&other| other == position || layers[other].layer.is_tied_to(&layers[position].layer))
    }

    /// The layer whose saved weight this one takes: its own, or else the untrained one of a layer that it is tied to.
    fn weight_owner(&self, position: usize) -> Option<usize> {
        let has_weight = |position: &usize| self.found[*position].contains_key(&Slot::Weight);
        let lenders = (0..self.found.len()).filter(|other| has_weight(other) && !self.roles[*other].trains_weight);
        let layers = &self.snapshot.layers;
        let mut tied = lenders.filter(|&other| layers[other].layer.is_tied_to(&layers[position].layer));
        Some(position).filter(has_weight).or_else(|| tied.next())
    }

    fn is_transposed(&self, position: usize, slot: Slot) -> bool {
        slot == Slot::Weight
            && is_stored_transposed(&self.snapshot.layers[position], &self.snapshot.conventions, &self.config)
            && !self.is_end(position)
    }

    fn shape(&self, name: &str) -> &'a [usize] {
        &self.saved.tensors.tensors()[name].shape
    }

    /// The dimensions of the layer's weight under this adapter, which may bring its own vocabulary or classes.
    fn dims(&self, position: usize) -> Vec<usize> {
        let mut dims = self.snapshot.layers[position].layer.base_dims();
        let owner = self.weight_owner(position).filter(|_| self.is_end(position));
        let rows = owner.and_then(|owner| self.shape(self.found[owner][&Slot::Weight][0]).first());
        if let (Some(first), Some(&rows @ 1..)) = (dims.first_mut(), rows) {
            *first = rows;
        }
        dims
    }

    /// What a layer trains, and does not share with one that it follows.
    fn own_slots(&self, position: usize) -> impl Iterator<Item = Slot> + use<> {
        let role = self.roles[position];
        Vec::from_iter(role.slots(&self.config).filter(|&slot| role.follows.is_none() || slot == Slot::Bias))
            .into_iter()
    }

    /// Whether a tensor that the file lacks is to start afresh.
    fn is_fresh(&self, position: usize, slot: Slot) -> bool {
        let lacks = !self.found[position].contains_key(&slot);
        self.renewal.is_some_and(|renewal| lacks && renewal.makes(&self.snapshot.layers[position].path, slot))
    }

    fn check_shapes(&mut self) -> Result<()> {
        for (position, named) in self.snapshot.layers.iter().enumerate() {
            let (role, kind, dims) = (self.roles[position], named.layer.kind(), self.dims(position));
            let refused = |error| Error::file(&self.saved.config_path, named.blame(error));
            role.check(&named.layer, &self.config).map_err(refused)?;

            let resized = dims != named.layer.base_dims();
            let own_bias = (resized && named.layer.base().bias.is_some() && !role.trains_bias).then_some(Slot::Bias);
            let is_missing = |slot: &Slot| !self.found[position].contains_key(slot) && !self.is_fresh(position, *slot);
            let missing = Vec::from_iter(self.own_slots(position).chain(own_bias).filter(is_missing));
            for slot in missing {
                self.faults.missing.push(format!("{}.{}", named.path, slot.suffix(kind)));
            }
            for (&slot, names) in &self.found[position] {
                let mut expected =
                    slot.dims(kind, &dims, role.low_rank.map_or(role.token_ids(&self.config).len(), |(rank, _)| rank));
                if self.is_transposed(position, slot) {
                    expected.reverse();
                }
                let spec = Spec::tensor(expected.iter().map(|&size| Dim::Fixed(size)));
                for name in names {
                    let shape = self.shape(name);
                    if Sizes::new().check(name, &spec, &Value::shape(shape)).is_err() {
                        self.faults.misshapen.push(format!("{} is {shape:?}, not {expected:?}", shown(name)));
                    }
                }
            }
            if resized && kind == Kind::Embedding {
                self.check_vocabulary(position);
            }
        }
        Ok(())
    }

    /// A head that predicted the old vocabulary must predict the new one.
    fn check_vocabulary(&mut self, embedding: usize) {
        let layers = &self.snapshot.layers;
        let old_size = layers[embedding].layer.base_dims()[0];
        let is_head =
            |&position: &usize| layers[position].head && layers[position].layer.base_dims().first() == Some(&old_size);
        let (mut sizes, spec) = (Sizes::new(), Spec::tensor([Dim::named("vocabulary"), Dim::Free]));
        for position in [embedding].into_iter().chain((0..layers.len()).filter(is_head)) {
            if let Err(clash) = sizes.check(&layers[position].path, &spec, &Value::shape(&self.dims(position)[..])) {
                self.faults.misshapen.push(format!("{clash}; save the adapter with both in modules_to_save"));
            }
        }
    }

    fn report(&self) -> Result<()> {
        let Faults { unused, missing, misshapen } = &self.faults;
        let kinds = [("unused", unused), ("missing", missing), ("of the wrong shape", misshapen)];
        let mut message = String::from_iter(kinds.map(|(what, faults)| list_of_tensors(what, faults)));
        if message.is_empty() && self.roles.iter().all(|role| *role == Role::default()) {
            message += "\nnone of its targets is a layer here";
        }
        if message.is_empty() {
            return Ok(());
        }
        let base = self.saved.config.base_model.as_ref().map(|base| format!(" (it was made for {})", shown(base)));
        let heading = format!("this adapter does not fit the model{}, so nothing was loaded", base.unwrap_or_default());
        Err(Error::file(self.saved.tensors.path(), format!("{heading}:{message}")))
    }

    fn read(&self, position: usize, slot: Slot) -> Result<Tensor> {
        let (file, names) = (&self.saved.tensors, &self.found[position][&slot]);
        let fault = |problem: String| Error::file(file.path(), format!("{} {problem}", shown(names[0])));
        let tensor = self.saved.read(names[0])?;
        for other in &names[1..] {
            if !equal(&tensor, &file.read(other)?)? {
                return Err(fault(format!(
                    "and {} differ, but are for one place; keep one adapter a file",
                    shown(other)
                )));
            }
        }
        Ok(if self.is_transposed(position, slot) { tensor.t()?.contiguous()? } else { tensor })
    }

    /// An untrained weight or bias, unless it is the base's anyway. Tied layers stay tied.
    fn read_frozen(&self, position: usize, slot: Slot, earlier: &mut Vec<Tensor>) -> Result<Option<Tensor>> {
        let base = self.snapshot.layers[position].layer.base();
        let base = if slot == Slot::Weight { Some(&base.weight) } else { base.bias.as_ref() };
        let Some(base) = base else { return Ok(None) };
        let tensor = self.read(position, slot)?.to_device(base.device())?;
        if equal(&tensor, base)? {
            return Ok(None);
        }
        for same in earlier.iter() {
            if equal(&tensor, same)? {
                return Ok(Some(same.clone()));
            }
        }
        earlier.push(tensor.clone());
        Ok(Some(tensor))
    }

    fn parts(self, name: &str) -> Result<Vec<(usize, Part)>> {
        let adapter = Arc::new(Adapter::new(name, self.config.clone()));
        if !self.renewal.is_some_and(|renewal| renewal.head) {
            adapter.set_usage(&self.saved.usage);
        }
        let (mut parts, mut frozen) = (Vec::new(), Vec::new());
        for (position, named) in self.snapshot.layers.iter().enumerate() {
            let role = self.roles[position];
            let mut tensors = BTreeMap::new();
            for slot in self.own_slots(position).filter(|&slot| !self.is_fresh(position, slot)) {
                tensors.insert(slot, self.read(position, slot)?);
            }
            let bias_owner = Some(position).filter(|_| self.found[position].contains_key(&Slot::Bias));
            for (slot, owner) in [(Slot::Weight, self.weight_owner(position)), (Slot::Bias, bias_owner)] {
                if let Some(owner) =
                    owner.filter(|_| !tensors.contains_key(&slot) && (role.follows.is_none() || slot == Slot::Bias))
                {
                    tensors.extend(self.read_frozen(owner, slot, &mut frozen)?.map(|tensor| (slot, tensor)));
                }
            }
            if !tensors.is_empty() || role != Role::default() {
                let part = Part::new(&named.layer, &named.path, &adapter, role, |slot| tensors.get(&slot).cloned());
                parts.push((position, part.map_err(|error| named.blame(error))?));
            }
        }
        let parts = link_tied(&self.snapshot.layers, parts)?;
        for (position, part) in parts.iter().filter(|(_, part)| part.role.follows.is_some()) {
            for (slot, param) in part.params().filter(|(slot, _)| self.found[*position].contains_key(slot)) {
                if !equal(&self.read(*position, slot)?.to_device(param.frozen.device())?, &param.frozen)? {
                    let name = shown(self.found[*position][&slot][0]);
                    let why = format!("ties {name} to the embedding, but the file has other values for it");
                    return Err(Error::file(&self.saved.config_path, why));
                }
            }
        }
        Ok(parts)
    }
}
