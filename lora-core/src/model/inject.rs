//! From a config to a new adapter.

use std::collections::HashSet;
use std::sync::Arc;

use super::conventions::Head;
use super::{NamedLayer, Snapshot, tying};
use crate::config::{BiasMode, LoraConfig, Names, Selector, names_layer, names_module};
use crate::error::{Error, Result};
use crate::layers::{Adapter, Kind, Part, Role};

const LISTED_LAYERS: usize = 40;

/// What `config` asks of each layer.
pub(crate) fn roles(layers: &[NamedLayer], config: &LoraConfig) -> Result<Vec<Role>> {
    let selector = Selector::new(config)?;
    let role = |named: &NamedLayer| {
        let spellings = named.spellings();
        let whole = selector.is_saved_whole(&spellings);
        let adaptable = named.layer.kind().is_adaptable();
        let is_module = !whole && adaptable && selector.is_target(&spellings, named.in_all_linear())?;
        let (kind, parameter) = (named.layer.kind(), named.parameter());
        let is_parameter = (kind.is_experts() || kind == Kind::Linear) && selector.is_target_parameter(&parameter);
        let targeted = is_module || (is_parameter && !whole);
        let wants_bias = whole || config.bias == BiasMode::All || (targeted && config.bias == BiasMode::LoraOnly);
        let fused = if is_module && !is_parameter { kind.pieces().len().max(1) } else { 1 };
        let names = [&spellings[..], is_parameter.then_some(parameter.as_str()).as_slice()].concat();
        Ok(Role {
            low_rank: targeted.then(|| selector.rank_and_alpha(&names, fused)).transpose()?,
            trains_weight: whole,
            trains_bias: wants_bias && named.layer.base().bias.is_some(),
            ..Role::default()
        })
    };
    let mut roles = layers.iter().map(role).collect::<Result<Vec<_>>>()?;
    let is_known = |name: &&String| layers.iter().any(|named| names_layer(name, &named.parameter()));
    if let Some(name) = config.target_parameters.iter().find(|name| !is_known(name)) {
        return Err(Error::invalid(format!(
            "{name:?} in target_parameters is not the weight of a linear layer or of experts"
        )));
    }
    tying::assign(layers, config, &mut roles)?;
    Ok(roles)
}

/// The path that `wanted` most likely means: the one that ends most like it, and then the fewest edits away.
pub(crate) fn nearest<'a>(wanted: &str, paths: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // Edit distance is quadratic, and a file's keys may be of any length.
    let start = wanted.char_indices().rev().nth(200).map_or(0, |(start, _)| start);
    let wanted = &wanted[start..];
    paths.into_iter().min_by_key(|path| {
        let common = wanted.rsplit('.').zip(path.rsplit('.')).take_while(|(left, right)| left == right).count();
        (std::cmp::Reverse(common), strsim::levenshtein(wanted, path))
    })
}

/// A path with its indices starred, which stands for that layer in every block.
pub(super) fn without_indices(path: &str) -> String {
    let parts = path.split('.').map(|part| if part.parse::<usize>().is_ok() { "*" } else { part });
    parts.collect::<Vec<_>>().join(".")
}

impl Snapshot {
    /// Adds a fresh adapter, switched off.
    pub(super) fn add_fresh(&mut self, name: &str, config: &LoraConfig) -> Result<()> {
        self.check_name_is_free(name)?;
        let mut config = self.completed(config);
        config.modules_to_save.extend(self.new_heads(&config)?);
        self.spare_multihead(&mut config)?;
        self.narrow_to_towers(&mut config)?;
        let roles = roles(&self.layers, &config)?;
        self.check_matches(&config, &roles)?;
        let adapter = Arc::new(Adapter::new(name, config));
        let part = |(position, role): (usize, Role)| {
            let named = &self.layers[position];
            Ok((
                position,
                Part::new(&named.layer, &named.path, &adapter, role, |_| None).map_err(|error| named.blame(error))?,
            ))
        };
        let parts = roles
            .into_iter()
            .enumerate()
            .filter(|(_, role)| *role != Role::default())
            .map(part)
            .collect::<Result<_>>()?;
        for (position, part) in tying::link_tied(&self.layers, parts)? {
            self.layers[position].add(part);
        }
        Ok(())
    }

    /// The config with what the model's conventions add to it.
    pub(crate) fn completed(&self, config: &LoraConfig) -> LoraConfig {
        let conventions = &self.conventions;
        let mut config = match &config.targets {
            Some(_) => config.clone(),
            None if conventions.default_targets.is_empty() => config.clone().all_linear(),
            None => config.clone().targets(&conventions.default_targets),
        };
        let all_linear = config.has_all_linear();
        for (name, head) in self.layers.iter().filter_map(|named| named.declared_head(conventions)) {
            let trained = head == Head::Trained || (head == Head::TrainedIfNew && all_linear);
            if trained && !config.modules_to_save.iter().any(|saved| saved == name) {
                config.modules_to_save.push(name.to_owned());
            }
        }
        tying::place_tokens(&self.layers, &mut config);
        config.fan_in_fan_out |= conventions.fan_in_fan_out;
        config.base_model = config.base_model.or_else(|| conventions.base_model.clone());
        config.task_type = config.task_type.or_else(|| conventions.task_type.clone());
        if config.labels.is_empty() {
            config.labels.clone_from(&conventions.labels);
        }
        config
    }

    /// A name that matches nothing is a slip, even when the others match.
    fn check_matches(&self, config: &LoraConfig, roles: &[Role]) -> Result<()> {
        let adaptable = || self.layers.iter().filter(|named| named.layer.kind().is_adaptable());
        if let Some(Names::List(targets)) = &config.targets {
            let matches = |target: &str| {
                adaptable().any(|named| Selector::entry_matches(target, &named.spellings(), named.in_all_linear()))
            };
            if let Some(target) = targets.iter().find(|target| !matches(target)) {
                let names = adaptable().filter_map(|named| named.path.rsplit('.').next());
                let close = nearest(target, names).filter(|name| strsim::levenshtein(name, target) <= 2);
                let hint = close.map(|name| format!(" (did you mean {name:?}?)")).unwrap_or_default();
                return Err(no_match(&format!("the target {target:?} matches no layer{hint}"), adaptable()));
            }
            for named in adaptable().filter(|named| named.layer.kind().is_experts()) {
                let is_named = |path: &str| targets.iter().any(|it| Selector::entry_matches(it, &[path], true));
                let (pieces, paths) = (named.layer.kind().pieces(), named.piece_paths());
                if !is_named(&named.path) && paths.iter().any(|it| is_named(it)) && !paths.iter().all(|it| is_named(it))
                {
                    return Err(Error::invalid(format!(
                        "the experts' {} are one layer; make both targets, or neither",
                        pieces.join(" and ")
                    )));
                }
            }
        }
        let holds_a_layer =
            |name: &str| self.layers.iter().flat_map(NamedLayer::spellings).any(|path| names_module(name, path));
        if let Some(name) = config.modules_to_save.iter().find(|name| !holds_a_layer(name)) {
            return Err(no_match(&format!("{name:?} in modules_to_save matches no module"), self.layers.iter()));
        }
        if roles.iter().any(|role| role.low_rank.is_some()) {
            return Ok(());
        }
        let problem = match &config.targets {
            Some(Names::Regex(regex)) => {
                format!("the target regex {regex:?} must match a whole path, and leaves no layer")
            }
            Some(Names::List(names)) if !names.is_empty() => {
                "exclude_modules, modules_to_save and layers_to_transform leave none of the targets".to_owned()
            }
            _ => "the list of targets is empty, which leaves no layer".to_owned(),
        };
        Err(no_match(&format!("{problem} to adapt"), adaptable()))
    }
}

/// Lists the layers; in a large model, one line stands for the same layer of every block.
fn no_match<'a>(problem: &str, layers: impl Iterator<Item = &'a NamedLayer>) -> Error {
    let layers: Vec<_> = layers.collect();
    if layers.is_empty() {
        return Error::invalid(format!(
            "{problem}: the model has no layers; put #[replace_layer_fields] on its structs"
        ));
    }
    let line = |named: &&NamedLayer| {
        let path = if layers.len() > LISTED_LAYERS { without_indices(&named.path) } else { named.path.clone() };
        format!("\n  {path} ({})", named.layer.kind())
    };
    let mut seen = HashSet::new();
    let lines: String = layers.iter().map(line).filter(|line| seen.insert(line.clone())).collect();
    Error::invalid(format!("{problem}; the model's layers are:{lines}"))
}
