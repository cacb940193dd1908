//! Several adapters as one: `Σ wᵢ sᵢ Bᵢ Aᵢ` is the `B`s side by side times the `A`s one above another.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use candle_core::Tensor;

use super::{Snapshot, roles};
use crate::config::LoraConfig;
use crate::error::{Error, Result};
use crate::layers::{Adapter, Layer, Part, Role, Slot};

impl Snapshot {
    /// Adds the adapter that stands for those that are active in `sources`, a snapshot of the same model.
    pub(super) fn add_combined(&mut self, name: &str, sources: &Self) -> Result<()> {
        self.check_name_is_free(name)?;
        let adapter = Arc::new(Adapter::new(name, combined_config(sources)?));
        adapter.set_usage(&sources.usage().without_objective());
        let roles = roles(&self.layers, &adapter.config)?;
        for ((named, source), role) in self.layers.iter_mut().zip(&sources.layers).zip(roles) {
            if role == Role::default() && !source.layer.is_changed() {
                continue;
            }
            let same_rank = role.low_rank.map(|(rank, _)| rank) == summed_rank(&source.layer);
            if !same_rank || role.check(&named.layer, &adapter.config).is_err() {
                return Err(named.blame(Error::invalid(
                    "one adapter cannot describe what these do here: one saves it whole and another adapts it, or it is \
                     an embedding and one has lora_bias; apply them together with set_adapters instead",
                )));
            }
            let tensors = combined_tensors(&source.layer)?;
            let part = Part::new(&named.layer, &named.path, &adapter, role, |slot| tensors.get(&slot).cloned());
            named.add(part.map_err(|error| named.blame(error))?);
        }
        Ok(())
    }

    /// Rewrites a config to name just these layers, given as `(path, rank, alpha)`, by their whole paths.
    pub(crate) fn name_exactly(&self, config: &mut LoraConfig, adapted: &[(&str, usize, f64)]) {
        let exactly = |path: &str| format!("^{}", fancy_regex::escape(path));
        let ranks = adapted.iter().filter(|(_, rank, _)| *rank != config.rank);
        let alphas = adapted.iter().filter(|(.., alpha)| *alpha != config.alpha);
        let experts =
            self.layers.iter().filter(|named| named.layer.kind().is_experts()).map(|named| named.path.as_str());
        let experts: HashSet<_> = experts.collect();
        let (parameters, modules): (Vec<_>, Vec<_>) =
            adapted.iter().map(|(path, ..)| *path).partition(|path| experts.contains(path));
        let (paths, target_parameters) =
            (|| modules.iter().copied(), parameters.into_iter().map(str::to_owned).collect());
        let exact = LoraConfig {
            target_parameters,
            exclude: None,
            layers_to_transform: vec![],
            layers_pattern: vec![],
            ..config.clone()
        }
        .rank_pattern(ranks.map(|&(path, rank, _)| (exactly(path), rank)))
        .alpha_pattern(alphas.map(|&(path, _, alpha)| (exactly(path), alpha)));

        // A list would also match a longer path that ends in one of these.
        let listed: HashSet<_> = paths().collect();
        let ends_in_listed = |path: &str| path.match_indices('.').any(|(dot, _)| listed.contains(&path[dot + 1..]));
        *config = if self.layers.iter().any(|named| !listed.contains(&*named.path) && ends_in_listed(&named.path)) {
            exact.target_regex(paths().map(fancy_regex::escape).collect::<Vec<_>>().join("|"))
        } else {
            exact.targets(paths())
        };
    }
}

fn summed_rank(layer: &Layer) -> Option<usize> {
    layer.active_parts().filter_map(|part| part.role.low_rank).map(|(rank, _)| rank).reduce(|sum, rank| sum + rank)
}

/// The scales go into `B`, so each layer's alpha equals its rank.
fn combined_config(sources: &Snapshot) -> Result<LoraConfig> {
    let adapters = sources.active_adapters();
    if let Some(dora) = adapters.iter().find(|adapter| adapter.config.dora) {
        return Err(Error::invalid(format!(
            "the adapter {:?} uses DoRA, which is not a low-rank sum; apply it with set_adapters, or merge it",
            dora.name
        )));
    }
    if let Some(adapter) = adapters.iter().find(|adapter| !adapter.config.trainable_tokens.is_empty()) {
        let fix = "apply it with set_adapters, or merge it";
        return Err(Error::invalid(format!(
            "the adapter {:?} trains tokens, which is not a low-rank sum; {fix}",
            adapter.name
        )));
    }
    let adapted: Vec<_> = sources
        .layers
        .iter()
        .filter_map(|named| summed_rank(&named.layer).map(|rank| (named.path.as_str(), rank, rank as f64)))
        .collect();
    let &(_, rank, alpha) = adapted.first().ok_or_else(|| Error::invalid("name at least one adapter to combine"))?;

    let mut config = LoraConfig::new(rank, alpha, None);
    for source in adapters.iter().map(|adapter| &adapter.config) {
        config.bias = config.bias.max(source.bias);
        config.lora_bias |= source.lora_bias;
        config.fan_in_fan_out |= source.fan_in_fan_out;
        config.modules_to_save.extend_from_slice(&source.modules_to_save);
        config.base_model = config.base_model.or_else(|| source.base_model.clone());
        config.task_type = config.task_type.or_else(|| source.task_type.clone());
        if config.labels.is_empty() {
            config.labels.clone_from(&source.labels);
        }
    }
    sources.name_exactly(&mut config, &adapted);
    Ok(config)
}

fn combined_tensors(layer: &Layer) -> Result<BTreeMap<Slot, Tensor>> {
    let mut tensors = BTreeMap::new();
    for (slot, param) in layer.active_parts().flat_map(Part::params) {
        if matches!(slot, Slot::Weight | Slot::Bias) {
            tensors.insert(slot, param.frozen.clone());
        }
    }
    let factors = layer.factors();
    let Some(first) = factors.first() else { return Ok(tensors) };

    // Each group of a convolution, and each expert, reads its own run of `A`'s rows, so they are joined run by run.
    let (groups, experts) = (layer.kind().groups(), layer.kind().experts());
    let (mut downs, mut ups) = (Vec::new(), Vec::new());
    for factor in &factors {
        downs.push(factor.a.reshape((groups * experts, ()))?);
        ups.push((&factor.b * factor.scale)?);
        if let Some(bias) = &factor.bias {
            let scaled = (bias * factor.scale)?;
            let sum = tensors.get(&Slot::BiasOfB).map_or_else(|| Ok(scaled.clone()), |sum| sum + &scaled)?;
            tensors.insert(Slot::BiasOfB, sum);
        }
    }
    let b = Tensor::cat(&ups, 1)?;
    let a_dims = [&[b.dim(1)? * groups], &first.a.dims()[1..]].concat();
    tensors.extend([(Slot::A, Tensor::cat(&downs, 1)?.reshape(a_dims)?), (Slot::B, b)]);
    Ok(tensors)
}
