//! The LoRA files of kohya, diffusers and mlx-lm.

use std::collections::BTreeMap;

use candle_core::{DType, Tensor};
use serde_json::Value;

use super::matching::Matcher;
use super::modules::{Component, Module};
use super::saved::{Foreign, metadata};
use super::values::shown;
use super::{CONFIG_FILE, SavedAdapter};
use crate::checkpoint::{TensorFile, read_json};
use crate::config::{LoraConfig, Selector, Usage};
use crate::error::{Error, Result};
use crate::layers::{Kind, Slot};
use crate::model::Snapshot;

pub(super) const WEIGHTS_FILES: [&str; 2] = ["pytorch_lora_weights.safetensors", "adapters.safetensors"];

const COMPONENTS: [(&str, Component); 12] = [
    ("lora_unet_", Component::Denoiser),
    ("lora_transformer_", Component::Denoiser),
    ("lora_te_", Component::TextEncoder(1)),
    ("lora_te1_", Component::TextEncoder(1)),
    ("lora_te2_", Component::TextEncoder(2)),
    ("lora_te3_", Component::TextEncoder(3)),
    ("unet.", Component::Denoiser),
    ("transformer.", Component::Denoiser),
    ("diffusion_model.", Component::Denoiser),
    ("text_encoder.", Component::TextEncoder(1)),
    ("text_encoder_2.", Component::TextEncoder(2)),
    ("text_encoder_3.", Component::TextEncoder(3)),
];

/// The ends of the names of `A` and of `B`. Those after the third are older diffusers'.
const FACTORS: [[&str; 2]; 6] = [
    [".lora_A.weight", ".lora_B.weight"],
    [".lora_down.weight", ".lora_up.weight"],
    [".lora_a", ".lora_b"],
    [".lora.down.weight", ".lora.up.weight"],
    [".lora_linear_layer.down.weight", ".lora_linear_layer.up.weight"],
    ["_lora.down.weight", "_lora.up.weight"],
];

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Tool {
    Kohya,
    Diffusers,
    Mlx,
}

impl Tool {
    /// `None` for PEFT's files, whose keys look like diffusers' if they have lost their prefix.
    pub(super) fn of(file: &TensorFile, has_peft_config: bool) -> Option<Self> {
        let ends_in = |end: &str| file.tensors().keys().any(|name| name.ends_with(end));
        let is_of_pipeline = |name: &String| component_of(name).0 != Component::Only && factor_of(name).is_some();
        let is_peft = has_peft_config && file.tensors().keys().any(|name| name.starts_with("transformer."));
        match () {
            () if ends_in(".lora_a") => Some(Self::Mlx),
            () if ends_in(".lora_down.weight") || file.tensors().keys().any(|it| it.starts_with("lora_unet_")) => {
                Some(Self::Kohya)
            }
            () => (file.tensors().keys().any(is_of_pipeline) && !is_peft).then_some(Self::Diffusers),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Kohya => "kohya",
            Self::Diffusers => "diffusers",
            Self::Mlx => "mlx-lm",
        }
    }
}

fn component_of(name: &str) -> (Component, &str) {
    let found = COMPONENTS.iter().find_map(|(start, component)| Some((*component, name.strip_prefix(start)?)));
    found.unwrap_or((Component::Only, name))
}

/// The name without a factor's end, and that factor.
fn factor_of(name: &str) -> Option<(&str, Slot)> {
    let mut ends = FACTORS.iter().flat_map(|[a, b]| [(a, Slot::A), (b, Slot::B)]);
    ends.find_map(|(end, slot)| Some((name.strip_suffix(end)?, slot)))
}

/// Older diffusers named attention's projections after its processors.
fn present_path(path: &str) -> String {
    let path = path.replace(".processor.", ".");
    match path.rsplit_once(".self_attn.to_") {
        Some((block, projection)) => format!("{block}.self_attn.{projection}_proj"),
        None if path.ends_with(".to_out") => path + ".0",
        None => path,
    }
}

impl SavedAdapter {
    /// Its config only describes it: each module has its own scale.
    pub(super) fn open_foreign(tool: Tool, tensors: TensorFile, beside: Option<&std::path::Path>) -> Result<Self> {
        let (config, config_path) = (LoraConfig::new(1, 1.0, None), tensors.path().to_owned());
        let mut saved = Self { config, usage: Usage::default(), config_path, tensors, foreign: None };
        let (mut modules, alphas) = saved.group_tensors(tool)?;
        saved.check_pairs(&Vec::from_iter(modules.values().cloned()))?;

        let of_mlx = beside.filter(|_| tool == Tool::Mlx).map(read_json).transpose()?.unwrap_or_default();
        let configs = saved.configs_of_diffusers()?;
        let selectors = configs.iter().map(|(_, config)| Selector::new(config)).collect::<Result<Vec<_>>>()?;
        for (name, module) in &mut modules {
            let (rank, own) = (module.rank(&saved.tensors), configs.iter().position(|(it, _)| *it == module.component));
            module.scale = match (alphas.get(name), own) {
                _ if tool == Tool::Mlx => of_mlx["lora_parameters"]["scale"].as_f64().ok_or_else(|| {
                    let why = format!("needs mlx-lm's {CONFIG_FILE} beside it, whose lora_parameters hold its scale");
                    Error::file(saved.tensors.path(), why)
                })?,
                (Some(alpha), _) => alpha / rank as f64,
                (None, Some(own)) => configs[own].1.scale(rank, selectors[own].rank_and_alpha(&[&module.path], 1)?.1),
                (None, None) => 1.0,
            };
        }
        let modules = Vec::from_iter(modules.into_values());
        let mut settings = Vec::from_iter(modules.iter().map(|module| (module.rank(&saved.tensors), module.scale)));
        settings.sort_by(|left, right| left.0.cmp(&right.0).then(left.1.total_cmp(&right.1)));
        let commonest = settings.chunk_by(PartialEq::eq).max_by_key(|same| same.len());
        let (rank, scale) = commonest.map_or((1, 1.0), |same| same[0]);
        saved.config = LoraConfig::new(rank, scale * rank as f64, None)
            .dora(modules.iter().any(|module| module.tensors.contains_key(&Slot::Magnitude)));
        saved.config.base_model = of_mlx["model"].as_str().map(str::to_owned);
        Ok(Self { foreign: Some(Foreign { tool: tool.name(), modules }), ..saved })
    }

    /// The modules and their alphas, each under the start of its tensors' names.
    fn group_tensors(&self, tool: Tool) -> Result<(BTreeMap<String, Module>, BTreeMap<String, f64>)> {
        let (mut modules, mut alphas, mut strays) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
        for name in self.tensors.tensors().keys() {
            let magnitude = || Some((name.strip_suffix(".m").filter(|_| tool == Tool::Mlx)?, Slot::Magnitude));
            let Some((start, slot)) = factor_of(name).or_else(magnitude) else { continue };
            let (component, path) = if tool == Tool::Mlx { (Component::Only, start) } else { component_of(start) };
            let module = modules.entry(start.to_owned()).or_insert_with(|| Module {
                has_transposed_factors: tool == Tool::Mlx,
                has_transposed_weight: tool == Tool::Mlx && path.ends_with("embed_tokens"),
                ..Module::new(component, &present_path(path))
            });
            strays.extend(module.tensors.insert(slot, name.clone()));
        }
        let is_held = |name: &str| factor_of(name).is_some() || (tool == Tool::Mlx && name.ends_with(".m"));
        for (name, info) in self.tensors.tensors().iter().filter(|(name, _)| !is_held(name)) {
            let start = name.strip_suffix(".alpha").filter(|start| modules.contains_key(*start));
            let Some(start) = start.filter(|_| info.shape.iter().all(|&size| size == 1)) else {
                strays.push(name.clone());
                continue;
            };
            let alpha = self.tensors.read(name)?.to_dtype(DType::F64)?.reshape(())?.to_scalar::<f64>()?;
            if !alpha.is_finite() {
                return Err(Error::file(self.tensors.path(), format!("{} is {alpha}", shown(name))));
            }
            alphas.insert(start.to_owned(), alpha);
        }
        if strays.is_empty() { Ok((modules, alphas)) } else { Err(self.strays(&strays)) }
    }

    /// diffusers keeps PEFT's config of each component in the metadata, with the component before each key.
    fn configs_of_diffusers(&self) -> Result<Vec<(Component, LoraConfig)>> {
        let all: serde_json::Map<String, Value> = metadata(&self.tensors, "lora_adapter_metadata")?.unwrap_or_default();
        let mut configs: BTreeMap<Component, Value> = BTreeMap::new();
        for (key, value) in &all {
            let (component, key) = component_of(key);
            if ["r", "lora_alpha", "alpha_pattern", "use_rslora"].contains(&key) {
                configs.entry(component).or_insert_with(|| serde_json::json!({"peft_type": "LORA"}))[key] =
                    value.clone();
            }
        }
        let parse = |json| LoraConfig::from_json(json).map_err(|error| Error::file(self.tensors.path(), error));
        configs.into_iter().map(|(component, json)| Ok((component, parse(json)?))).collect()
    }

    /// The adapter that PEFT would have written for this model, if this one is another tool's.
    pub(super) fn as_peft(&self, snapshot: &Snapshot) -> Result<Option<Self>> {
        if self.foreign.is_none() {
            return Ok(None);
        }
        let has = |path: &str| snapshot.layers.iter().any(|named| named.path == path);
        let (mut matcher, mut tensors, mut adapted) = (Matcher::new(self, &has)?, BTreeMap::new(), Vec::new());
        for named in snapshot.layers.iter().filter(|named| named.layer.kind().is_adaptable()) {
            let (kind, dims) = (named.layer.kind(), named.layer.base_dims());
            let updates = matcher.updates(&named.spellings(), &dims, &has)?;
            let Some(scale) = updates.first().map(|first| if updates.len() == 1 { first.scale } else { 1.0 }) else {
                continue;
            };
            // The updates of a fused layer's pieces lie side by side.
            let scaled = updates.iter().map(|it| if updates.len() == 1 { Ok(it.b.clone()) } else { &it.b * it.scale });
            let b = Tensor::cat(&scaled.collect::<candle_core::Result<Vec<_>>>()?, 1)?;
            let a = Tensor::cat(&Vec::from_iter(updates.iter().map(|it| &it.a)), 0)?;
            let (rank, magnitude) = (a.dim(0)?, updates[0].magnitude.clone());
            for (slot, tensor) in
                [(Slot::A, a), (Slot::B, b)].into_iter().chain(magnitude.map(|it| (Slot::Magnitude, it)))
            {
                let wanted = slot.dims(if kind.is_experts() { Kind::Linear } else { kind }, &dims, rank);
                let fits = wanted.iter().product::<usize>() == tensor.elem_count();
                let key = format!("{}.{}", named.path, slot.suffix(kind));
                tensors.insert(key, if fits { tensor.reshape(wanted)? } else { tensor });
            }
            adapted.push((named.path.as_str(), rank, scale * rank as f64));
        }
        if !matcher.finish()? {
            return Err(Error::file(self.tensors.path(), "has no part for this model, so nothing was loaded"));
        }
        let (mut config, usage, config_path) = (self.config.clone(), Usage::default(), self.config_path.clone());
        config.task_type.clone_from(&snapshot.conventions.task_type);
        snapshot.name_exactly(&mut config, &adapted);
        let tensors = TensorFile::converted(self.tensors.path(), tensors);
        Ok(Some(Self { config, usage, config_path, tensors, foreign: None }))
    }
}
