//! Which layers of a vision tower take an adapter.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::visit::walk;
use super::{LoraModel, Snapshot};
use crate::config::{LoraConfig, Names, Selector, names_layer, names_module};
use crate::error::Result;
use crate::layers::Kind;

impl Snapshot {
    /// Whether the tensor of this name lies in a tower that the model does not hold.
    pub(crate) fn lacks_tower_of(&self, name: &str) -> bool {
        let tower = self.conventions.tower_of(name);
        tower.is_some() && !self.layers.iter().any(|named| self.conventions.tower_of(&named.path) == tower)
    }

    /// A target that names a layer of the language model leaves its namesakes in a tower alone. One that names a module
    /// of a tower stands for the linear layers in that.
    pub(super) fn narrow_to_towers(&self, config: &mut LoraConfig) -> Result<()> {
        let adaptable = self.layers.iter().filter(|named| named.layer.kind().is_adaptable());
        let (of_towers, of_text): (Vec<_>, Vec<_>) = adaptable.partition(|named| named.in_tower);
        let (Some(Names::List(given)), [_, ..]) = (&mut config.targets, &of_towers[..]) else { return Ok(()) };
        let mut asked = Vec::new();
        for target in std::mem::take(given) {
            let is_of_text = of_text.iter().any(|named| Selector::entry_matches(&target, &named.spellings(), true));
            let named_by = |names: fn(&str, &str) -> bool| {
                let layers = of_towers.iter().filter(|it| it.spellings().iter().any(|path| names(&target, path)));
                Vec::from_iter(layers.filter(|_| !is_of_text))
            };
            let (layers, mut inside) = (named_by(names_layer), named_by(names_module));
            inside.retain(|named| layers.is_empty() && named.layer.kind() == Kind::Linear);
            given.extend(inside.iter().map(|named| named.path.clone()).chain(inside.is_empty().then_some(target)));
            asked.extend(layers.into_iter().chain(inside).map(|named| &named.path));
        }
        let whole = config.clone();
        let selector = Selector::new(&whole)?;
        for named in of_towers.iter().filter(|named| !asked.contains(&&named.path)) {
            if selector.is_target(&named.spellings(), false)? {
                config.also_exclude(&named.path);
            }
        }
        Ok(())
    }
}

/// Stands for the weights of these parts of a model and for their precision, unless an adapter has anything in them.
pub(crate) fn frozen_identity(parts: &[&dyn LoraModel]) -> Option<u64> {
    let (mut hasher, mut is_frozen) = (DefaultHasher::new(), true);
    for part in parts {
        let walked = walk(*part, |_, layer| {
            is_frozen &= layer.parts().next().is_none();
            (layer.weight().id(), layer.precision.name()).hash(&mut hasher);
        });
        walked.ok()?;
    }
    is_frozen.then(|| hasher.finish())
}
