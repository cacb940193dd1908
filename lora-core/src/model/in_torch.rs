//! Where a model in torch is not built as its checkpoint's names suggest, so that PEFT would drop an adapter's tensors.

use super::{NamedLayer, Snapshot, notes};
use crate::config::{LoraConfig, Names, Selector};
use crate::error::Result;
use crate::layers::{CheckpointName, Kind};

impl Snapshot {
    /// The table that holds the trained tokens of the one at `path`. Marian alone names its encoder's as the input, and is
    /// told from BART and its like by having no norm outside its blocks.
    pub(crate) fn table_in_transformers<'a>(&self, path: &'a str) -> &'a str {
        const OF_ENCODER: &str = "model.encoder.embed_tokens";
        let is_outer_norm = |named: &NamedLayer| named.layer.kind() == Kind::Norm && named.parent() == "model.encoder";
        let is_marian = path == "model.shared"
            && self.layers.iter().any(|named| named.path == OF_ENCODER)
            && !self.layers.iter().any(is_outer_norm);
        if is_marian { OF_ENCODER } else { path }
    }

    /// The projections of each `nn.MultiheadAttention`, which never calls a layer that PEFT could wrap.
    pub(crate) fn multihead_projections(&self) -> Vec<&NamedLayer> {
        let unheld = notes::unheld(&self.layers);
        let modules = Vec::from_iter(unheld.iter().filter_map(|name| name.strip_suffix("in_proj_weight")));
        let is_output =
            |named: &NamedLayer| named.path.strip_suffix("out_proj").is_some_and(|it| modules.contains(&it));
        let holder = |named: &NamedLayer| named.fields[0].rsplit_once('.').map(|(holder, _)| holder.to_owned());
        let holders = Vec::from_iter(self.layers.iter().filter(|named| is_output(named)).map(holder));
        let is_input = |named: &NamedLayer| {
            named.layer.origin().is_some_and(|it| it.name == CheckpointName::Unknown)
                && holders.contains(&holder(named))
        };
        let linear = self.layers.iter().filter(|named| named.layer.kind() == Kind::Linear);
        linear.filter(|named| is_output(named) || is_input(named)).collect()
    }

    /// Leaves them out of `config`, but for those that a target asks for which names no other layer.
    pub(super) fn spare_multihead(&self, config: &mut LoraConfig) -> Result<()> {
        let (projections, whole) = (self.multihead_projections(), config.clone());
        let targets = match &whole.targets {
            Some(Names::List(names)) => names.iter().map(|name| whole.clone().targets([name])).collect(),
            _ => vec![whole.clone()],
        };
        let (selector, mut asked) = (Selector::new(&whole)?, Vec::new());
        for target in targets.iter().filter(|target| !projections.is_empty() && !target.has_all_linear()) {
            let (selector, mut named_by_it) = (Selector::new(target)?, Vec::new());
            for named in &self.layers {
                named_by_it.extend(selector.is_target(&named.spellings(), false)?.then_some(&named.path));
            }
            if named_by_it.iter().all(|&path| projections.iter().any(|named| named.path == *path)) {
                asked.extend(named_by_it);
            }
        }
        for named in projections.into_iter().filter(|named| !asked.contains(&&named.path)) {
            if selector.is_target(&named.spellings(), true)? {
                config.also_exclude(&named.path);
            }
        }
        Ok(())
    }
}
