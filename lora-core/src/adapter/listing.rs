//! An adapter as a list of modules.

use std::collections::BTreeMap;

use super::SavedAdapter;
use super::keys::Key;
use super::modules::{Component, Module};
use crate::config::Selector;
use crate::error::{Error, Result};
use crate::layers::Slot;
use crate::model::heads::is_in_head;

impl SavedAdapter {
    pub(super) fn modules(&self) -> Result<Vec<Module>> {
        if let Some(foreign) = &self.foreign {
            return Ok(foreign.modules.clone());
        }
        let selector = Selector::new(&self.config).map_err(|error| Error::file(&self.config_path, error))?;
        let mut modules = BTreeMap::new();
        for name in self.tensors.tensors().keys() {
            let key = Key::parse(name).ok_or_else(|| self.strays(std::slice::from_ref(name)))?;
            if key.is_original {
                continue;
            }
            let module = modules.entry(key.path.clone()).or_insert_with(|| Module::new(Component::Only, &key.path));
            module.tensors.insert(key.slot, name.clone());
            if key.slot == Slot::A {
                let (_, alpha) = selector.rank_and_alpha(&[&key.path], 1)?;
                module.scale = self.config.scale(module.rank(&self.tensors), alpha);
                module.has_transposed_weight =
                    name.contains(".lora_embedding_A") || (self.config.fan_in_fan_out && !is_in_head(&key.path));
            }
        }
        let modules = Vec::from_iter(modules.into_values());
        self.check_pairs(&modules).map(|()| modules)
    }

    /// Each `A` must have its `B`, of the same rank.
    pub(super) fn check_pairs(&self, modules: &[Module]) -> Result<()> {
        let is_pair = |module: &&Module| match (
            &module.dims(Slot::A, &self.tensors)[..],
            &module.dims(Slot::B, &self.tensors)[..],
        ) {
            (a @ [rank, _, ..], b @ [_, own, kernel @ ..]) => {
                rank == own && kernel.iter().all(|&size| size == 1) && !a.contains(&0) && !b.contains(&0)
            }
            _ => module.tensors.keys().all(|slot| matches!(slot, Slot::Weight | Slot::Bias | Slot::Tokens)),
        };
        let broken =
            Vec::from_iter(modules.iter().filter(|it| !is_pair(it)).flat_map(|it| it.tensors.values().cloned()));
        if broken.is_empty() { Ok(()) } else { Err(self.strays(&broken)) }
    }

    pub(super) fn strays(&self, names: &[String]) -> Error {
        let names = Vec::from_iter(names.iter().map(|name| super::values::shown(name)));
        let list = super::values::list_of_tensors("not of a pair of LoRA factors", &names);
        let why = "is no plain LoRA file; convert one of LoHa, LoKr or kohya's DoRA with the tool that made it";
        Error::file(self.tensors.path(), format!("{why}:{list}"))
    }
}
