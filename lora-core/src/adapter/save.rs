//! Writing an adapter that PEFT reads as it is meant.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use candle_core::Tensor;

use super::keys::{PREFIX, is_stored_transposed, saved_path};
use super::{CONFIG_FILE, CONFIG_KEY, LABELS_KEY, Section, USAGE_KEY, WEIGHTS_FILE, card};
use crate::atomic;
use crate::checkpoint::save_tensors;
use crate::config::{LoraConfig, Selector, Usage};
use crate::error::{Error, Result};
use crate::layers::{Adapter, Role, Slot};
use crate::model::{LoraModel, NamedLayer, Snapshot, roles};

/// Saves the active or only adapter, with further `sections` in its model card.
pub(crate) fn save_active<M: LoraModel + ?Sized>(model: &M, folder: &Path, sections: &[Section]) -> Result<()> {
    let snapshot = Snapshot::of(model)?;
    let active = snapshot.active_adapters();
    match &if active.is_empty() { snapshot.adapters() } else { active }[..] {
        [adapter] => save(&snapshot, adapter, folder, sections),
        [] => Err(Error::invalid("the model has no adapter to save; inject or load one first")),
        several => Err(Error::invalid(format!(
            "the model has the adapters {:?}; choose one with save_named_adapter, or join them with \
                 combine_adapters",
            several.iter().map(|adapter| &adapter.name).collect::<Vec<_>>()
        ))),
    }
}

/// The weights file of the one active adapter, which holds its config too.
pub(crate) fn weights_file<M: LoraModel + ?Sized>(model: &M) -> Result<Option<Vec<u8>>> {
    let snapshot = Snapshot::of(model)?;
    let [adapter] = &snapshot.active_adapters()[..] else { return Ok(None) };
    let folder = tempfile::tempdir().map_err(|cause| Error::io(std::env::temp_dir(), cause))?;
    save(&snapshot, adapter, folder.path(), &[])?;
    crate::checkpoint::read_bytes(&folder.path().join(WEIGHTS_FILE)).map(Some)
}

pub(super) fn save(snapshot: &Snapshot, adapter: &Adapter, folder: &Path, sections: &[Section]) -> Result<()> {
    let snapshot = &snapshot.as_in_transformers();
    let role = |named: &NamedLayer| named.layer.part(&adapter.name).map(|part| part.role).unwrap_or_default();
    let (mut tensors, roles) = (Vec::new(), Vec::from_iter(snapshot.layers.iter().map(role)));
    for (position, named) in snapshot.layers.iter().enumerate() {
        let Some(part) = named.layer.part(&adapter.name) else { continue };
        let path = saved_path(&snapshot.layers, &roles, position);
        // Of what two tied layers share, PEFT wants all twice but the tokens.
        for (slot, param) in part.params().filter(|(slot, _)| *slot != Slot::Tokens || part.role.follows.is_none()) {
            let path = if slot == Slot::Tokens { snapshot.table_in_transformers(&path) } else { &path };
            let transposed =
                slot == Slot::Weight && is_stored_transposed(named, &snapshot.conventions, &adapter.config);
            let tensor = if transposed { param.frozen.t()? } else { param.frozen.clone() };
            tensors.push((format!("{PREFIX}{}", part.key(path, named.layer.kind(), slot)), tensor.contiguous()?));
        }
    }
    let config = portable_config(snapshot, adapter, &roles)?;
    write_files(folder, &tensors, (&config, &adapter.usage()), !snapshot.conventions.towers.is_empty(), sections)
}

/// Writes tensors that have PEFT's names, their config and a model card.
pub(super) fn write_files(
    folder: &Path,
    tensors: &[(String, Tensor)],
    (config, usage): (&LoraConfig, &Usage),
    has_towers: bool,
    sections: &[Section],
) -> Result<()> {
    write_pair(folder, tensors, config, usage)?;
    let asking = Section::new("Prompt format", usage.facts());
    let parameters = tensors.iter().map(|(_, tensor)| tensor.elem_count()).sum();
    let has_towers = has_towers || tensors.iter().any(|(name, _)| name.contains(".language_model."));
    let snippet = crate::format::python_snippet(config, usage, has_towers).unwrap_or_default();
    card::write(folder, (config, &snippet), parameters, &[&[asking], sections].concat())
}

/// Two files cannot be replaced in one step. So a config that changes is taken away before the new weights arrive, and
/// while it is gone, the copy inside the weights serves.
fn write_pair(folder: &Path, tensors: &[(String, Tensor)], config: &LoraConfig, usage: &Usage) -> Result<()> {
    let json = config.to_json();
    let (text, compact, labels) =
        (format!("{json:#}\n"), json.to_string(), serde_json::json!(config.labels).to_string());
    let mut metadata = vec![("format", "pt"), (CONFIG_KEY, &compact)];
    if !config.labels.is_empty() {
        metadata.push((LABELS_KEY, &labels));
    }
    let usage = (*usage != Usage::default()).then(|| serde_json::json!(usage).to_string());
    metadata.extend(usage.as_deref().map(|usage| (USAGE_KEY, usage)));

    let (weights_path, config_path) = (folder.join(WEIGHTS_FILE), folder.join(CONFIG_FILE));
    if !config_path.exists() || fs::read(&config_path).is_ok_and(|old| old == text.as_bytes()) {
        save_tensors(&weights_path, tensors, &metadata)?;
    } else {
        let staged = folder.join(format!(".{WEIGHTS_FILE}.next"));
        save_tensors(&staged, tensors, &metadata)?;
        fs::remove_file(&config_path).map_err(|cause| Error::io(&config_path, cause))?;
        fs::rename(&staged, &weights_path).map_err(|cause| Error::io(&weights_path, cause))?;
    }
    atomic::write(&config_path, text)
}

/// The adapter's own config if PEFT would pick the same layers with it, and else the shortest one that does.
///
/// They differ when it uses another spelling of the paths, or `all-linear`, which PEFT itself saves as a list.
fn portable_config(snapshot: &Snapshot, adapter: &Adapter, actual: &[Role]) -> Result<LoraConfig> {
    let mut layers = snapshot.layers.clone();
    layers.iter_mut().for_each(|named| named.aliases.clear());
    let is_own = |(_, role): &(&str, &Role)| role.follows.is_none();
    let with_roles = || layers.iter().map(|named| named.path.as_str()).zip(actual).filter(is_own);
    let adapted: Vec<_> =
        with_roles().filter_map(|(path, role)| role.low_rank.map(|(rank, alpha)| (path, rank, alpha))).collect();

    let mut config = adapter.config.clone();
    let selector = Selector::new(&adapter.config)?;
    let unnamed = with_roles().filter(|(path, role)| role.trains_weight && !selector.is_saved_whole(&[path]));
    config.modules_to_save.extend(unnamed.map(|(path, _)| path.to_owned()));

    let last_parts: BTreeSet<_> = adapted.iter().filter_map(|(path, ..)| path.rsplit('.').next()).collect();
    // PEFT's reading of a module's name as one of experts depends on the type of the model.
    let has_experts =
        layers.iter().zip(actual).any(|(named, role)| named.layer.kind().is_experts() && role.low_rank.is_some());
    for mut candidate in [config.clone(), config.clone().targets(last_parts)].into_iter().filter(|_| !has_experts) {
        // A tower may have layers of the same names.
        let conventions = &snapshot.conventions;
        let is_bare = |tower: &&String| adapted.iter().all(|(path, ..)| conventions.tower_of(path) != Some(tower));
        let towers = Vec::from_iter(conventions.towers.iter().filter(is_bare).map(|it| fancy_regex::escape(it)));
        if !towers.is_empty() {
            candidate = candidate.exclude_regex(format!(r"(.*\.)?({})\..*", towers.join("|")));
        }
        if is_plain_to_peft(&candidate, &layers)? && roles(&layers, &candidate).is_ok_and(|roles| roles == actual) {
            return Ok(candidate);
        }
    }
    snapshot.name_exactly(&mut config, &adapted);
    Ok(config)
}

/// Whether the targets stay clear of the cases where this crate is more lenient than PEFT.
fn is_plain_to_peft(config: &LoraConfig, layers: &[NamedLayer]) -> Result<bool> {
    let is_top_level_block =
        |named: &NamedLayer| named.path.split('.').nth(1).is_some_and(|part| part.parse::<usize>().is_ok());
    let guesses_blocks = !config.layers_to_transform.is_empty() && config.layers_pattern.is_empty();
    if config.has_all_linear() || (guesses_blocks && layers.iter().any(is_top_level_block)) {
        return Ok(false);
    }
    // PEFT fails on a target that it cannot adapt: a norm, or a module of layers.
    let selector = Selector::new(config)?;
    let mut others = BTreeSet::new();
    for named in layers {
        others.extend(named.path.match_indices('.').map(|(dot, _)| &named.path[..dot]));
        others.extend((!named.layer.kind().is_adaptable()).then_some(named.path.as_str()));
    }
    for path in others {
        if !selector.is_saved_whole(&[path]) && selector.is_target(&[path], false)? {
            return Ok(false);
        }
    }
    Ok(true)
}
