//! An adapter as a list of modules, whichever tool wrote it.

use std::collections::BTreeMap;
use std::fmt;

use super::SavedAdapter;
use super::keys::Key;
use crate::config::Selector;
use crate::error::{Error, Result};
use crate::layers::Slot;
use crate::model::heads::is_in_head;

/// The model of a pipeline that some of a file's tensors are for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Component {
    /// The file is for one model, and does not say which.
    Only,
    /// A UNet or a diffusion transformer.
    Denoiser,
    /// Counted from 1.
    TextEncoder(u8),
}

impl fmt::Display for Component {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Only => formatter.write_str("the model"),
            Self::Denoiser => formatter.write_str("the UNet or transformer"),
            Self::TextEncoder(number) => write!(formatter, "text encoder {number}"),
        }
    }
}

/// What a file holds for one layer.
#[derive(Debug, Clone)]
pub(super) struct Module {
    pub(super) component: Component,
    /// Within its component. kohya's have underscores for dots.
    pub(super) path: String,
    /// The name in the file of each tensor.
    pub(super) tensors: BTreeMap<Slot, String>,
    /// Of `B A`.
    pub(super) scale: f64,
    /// mlx-lm stores both factors so.
    pub(super) has_transposed_factors: bool,
    /// Whether the weight is `[in, out]`, as an embedding's and GPT-2's are.
    pub(super) has_transposed_weight: bool,
}

impl Module {
    pub(super) fn new(component: Component, path: &str) -> Self {
        let (tensors, has_transposed_factors, has_transposed_weight) = Default::default();
        Self { component, path: path.to_owned(), tensors, scale: 1.0, has_transposed_factors, has_transposed_weight }
    }

    /// The shape of a factor in PEFT's layout.
    pub(super) fn dims(&self, slot: Slot, saved: &SavedAdapter) -> Vec<usize> {
        let shape = self.tensors.get(&slot).map_or(&[][..], |name| &saved.tensors.tensors()[name].shape);
        if self.has_transposed_factors { shape.iter().rev().copied().collect() } else { shape.to_vec() }
    }

    /// With its component, and with dots around its indices, so that the layers of all blocks look alike.
    pub(super) fn shown_path(&self) -> String {
        let is_index = |part: &str| part.parse::<usize>().is_ok();
        let parts = Vec::from_iter(self.path.split('_'));
        let joints = parts.windows(2).map(|pair| if pair.iter().any(|part| is_index(part)) { "." } else { "_" });
        let dotted = String::from_iter(parts.iter().zip(joints.chain([""])).flat_map(|(part, joint)| [*part, joint]));
        let path = if self.path.contains('.') { &self.path } else { &dotted };
        match self.component {
            Component::Only => path.clone(),
            Component::Denoiser => format!("denoiser.{path}"),
            Component::TextEncoder(number) => format!("text_encoder_{number}.{path}"),
        }
    }

    pub(super) fn rank(&self, saved: &SavedAdapter) -> usize {
        self.dims(Slot::A, saved).first().copied().unwrap_or(0)
    }
}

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
                module.scale = self.config.scale(module.rank(self), alpha);
                module.has_transposed_weight =
                    name.contains(".lora_embedding_A") || (self.config.fan_in_fan_out && !is_in_head(&key.path));
            }
        }
        let modules = Vec::from_iter(modules.into_values());
        self.check_pairs(&modules).map(|()| modules)
    }

    /// Each `A` must have its `B`, of the same rank.
    pub(super) fn check_pairs(&self, modules: &[Module]) -> Result<()> {
        let is_pair = |module: &&Module| match (&module.dims(Slot::A, self)[..], &module.dims(Slot::B, self)[..]) {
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
