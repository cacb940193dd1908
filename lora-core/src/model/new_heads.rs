//! Finds the heads that did not come from the checkpoint. Unless an adapter saves such a head, a reload is random.

use super::conventions::Head;
use super::inject::without_indices;
use super::{NamedLayer, Snapshot, notes};
use crate::config::{LoraConfig, Selector};
use crate::error::Result;
use crate::layers::{CheckpointName, Kind};

impl Snapshot {
    /// The modules that an adapter of this config must train whole, beside those that it names.
    pub(super) fn new_heads(&self, config: &LoraConfig) -> Result<Vec<String>> {
        let (layers, selector) = (&self.layers, Selector::new(config)?);
        let is_variable = |named: &NamedLayer| named.layer.provenance.is_variable;
        let was_read = |named: &NamedLayer| named.layer.origin().is_some_and(|it| it.name != CheckpointName::Unknown);
        let (has_names, has_stored) = (layers.iter().any(was_read), !layers.iter().all(is_variable));
        let last = layers.iter().rposition(|named| named.layer.kind() == Kind::Linear);
        // A weight that was read and that no layer holds may have been made into this one.
        let may_guess = self.conventions.guesses_head && notes::unheld(layers).is_empty();

        let mut heads = Vec::new();
        for (position, named) in layers.iter().enumerate().filter(|(_, named)| named.layer.kind().is_adaptable()) {
            let (spellings, path) = (named.spellings(), named.path.as_str());
            let declared = named.declared_head(&self.conventions).filter(|(_, head)| *head == Head::TrainedIfNew);
            let is_last = may_guess && Some(position) == last && without_indices(path) == path;
            let is_new = (has_stored && is_variable(named) && without_indices(path) == path)
                || (has_names && !was_read(named) && (declared.is_some() || is_last));
            // Nothing tells where this one is from, so it is saved unless the user has said what to do with it.
            let may_be_new =
                declared.is_some() && (!has_names || is_variable(named)) && !selector.is_target(&spellings, false)?;
            if (is_new || may_be_new) && !selector.is_excluded(&spellings)? && !selector.is_saved_whole(&spellings) {
                heads.push(declared.map_or(path, |(name, _)| name).to_owned());
            }
        }
        heads.dedup();
        Ok(heads)
    }
}
