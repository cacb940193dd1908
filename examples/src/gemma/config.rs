//! How Gemma 3 and Gemma 4 are recognised and configured.

use std::collections::BTreeMap;

use candle_nn::Activation;
use lora_core::checkpoint::Checkpoint;
use lora_core::export::GgufLayout;
use lora_core::{Architecture, Conventions, Loader, Model, Result, architecture};
use serde_json::Value;

use super::placeholders::Placeholders;
use super::vision::{fourth, third};
use super::{Decoder, gguf};
use crate::decoder::{Config, RopeConfig, RopeKeys, Usual, finish_seeing, towers};
use crate::settings::Settings;

/// Gemma 3, with its vision tower if it has one.
#[derive(Debug)]
#[non_exhaustive]
pub struct Gemma3;

#[architecture(id = "gemma3")]
impl Architecture for Gemma3 {
    fn detect(checkpoint: &Checkpoint) -> bool {
        towers::has_text_of(checkpoint, "gemma3")
    }

    fn load(loader: &mut Loader) -> Result<Model> {
        build(loader, Generation::Third)
    }

    fn from_gguf(file: &Checkpoint) -> Result<Option<(Value, GgufLayout)>> {
        gguf::read(file, Generation::Third)
    }

    fn tensor_name(stored: &str) -> String {
        towers::tensor_name(stored)
    }

    fn conventions(conventions: Conventions) -> Conventions {
        third::with_earlier_names(towers::with_all_prefixes(conventions))
    }
}

/// The dense models of Gemma 4, which read text and images but no audio.
#[derive(Debug)]
#[non_exhaustive]
pub struct Gemma4;

#[architecture(id = "gemma4")]
impl Architecture for Gemma4 {
    fn detect(checkpoint: &Checkpoint) -> bool {
        ["gemma4", "gemma4_unified"].iter().any(|model_type| towers::has_text_of(checkpoint, model_type))
    }

    fn load(loader: &mut Loader) -> Result<Model> {
        build(loader, Generation::Fourth)
    }

    /// llama.cpp applies no adapter to `per_layer_model_projection`.
    fn default_targets() -> &'static [&'static str] {
        &["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    }

    fn from_gguf(file: &Checkpoint) -> Result<Option<(Value, GgufLayout)>> {
        gguf::read(file, Generation::Fourth)
    }

    fn tensor_name(stored: &str) -> String {
        towers::tensor_name(stored)
    }

    fn conventions(conventions: Conventions) -> Conventions {
        fourth::with_earlier_names(towers::with_all_prefixes(conventions))
    }
}

fn build(loader: &mut Loader, generation: Generation) -> Result<Model> {
    towers::declare(loader);
    let gemma = GemmaConfig::read(loader, generation)?;
    if loader.wants_text()? {
        loader.gguf(gguf::layout(&gemma));
    }
    let (width, decoder) = (gemma.config.hidden_size, |score, vb| Decoder::new(&gemma, score, vb));
    match generation {
        Generation::Third => finish_seeing(loader, width, decoder, |loader| third::Eyes::load(loader, &gemma)),
        Generation::Fourth => finish_seeing(loader, width, decoder, |loader| fourth::Eyes::load(loader, &gemma)),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Generation {
    Third,
    Fourth,
}

pub(super) struct GemmaConfig {
    pub(super) config: Config,
    pub(super) generation: Generation,
    pub(super) blocks: Vec<BlockConfig>,
    pub(super) window: usize,
    /// For the blocks that see everything, and for the sliding ones.
    pub(super) ropes: [RopeConfig; 2],
    pub(super) attention_bias: bool,
    pub(super) attention_scale: f64,
    pub(super) logit_cap: Option<f64>,
    /// The size of the input that each block gets straight from the token, or 0.
    pub(super) per_layer_size: usize,
    pub(super) per_layer_vocab_size: usize,
    /// Whether it takes images with no tower.
    pub(super) is_unified: bool,
    pub(super) is_bidirectional: bool,
    has_bidirectional_images: bool,
    pub(super) placeholders: Placeholders,
}

pub(super) struct BlockConfig {
    pub(super) is_sliding: bool,
    pub(super) head_dim: usize,
    pub(super) kv_heads: usize,
    pub(super) width: usize,
    /// Whether the values are the keys before their norm.
    pub(super) keys_are_values: bool,
    /// The earlier block whose keys and values this one uses.
    pub(super) source: Option<usize>,
}

impl GemmaConfig {
    fn read(loader: &Loader, generation: Generation) -> Result<Self> {
        let (settings, is_fourth) = (Settings(loader.checkpoint()), generation == Generation::Fourth);
        let activation = ("hidden_activation", Activation::NewGelu);
        let config = Config::read(
            loader,
            Usual { tie_word_embeddings: true, activation, heads: Some([8, 4, 256]), ..Usual::with_context(131_072) },
        )?;
        settings.only("attn_logit_softcapping", Value::Null)?;
        settings.only("enable_moe_block", false)?;
        // Text is causal where only images are not. EmbeddingGemma sees all of a text.
        const BOTH_WAYS: &str = "use_bidirectional_attention";
        let is_bidirectional = !is_fourth && loader.wants_embeddings() && settings.flag(BOTH_WAYS, false)?;
        settings.only(BOTH_WAYS, if is_fourth { Value::from("vision") } else { is_bidirectional.into() })?;

        let period = if is_fourth { 6 } else { settings.size_or("sliding_window_pattern", 6)? };
        let mut sliding =
            config.blocks_of_type(settings, "sliding_attention", |block| !(block + 1).is_multiple_of(period))?;
        sliding[config.depth - 1] &= !is_fourth;
        let plain = |is_sliding| {
            let Config { head_dim, kv_heads, intermediate_size: width, .. } = config;
            BlockConfig { is_sliding, head_dim, kv_heads, width, keys_are_values: false, source: None }
        };
        let blocks = if is_fourth {
            varied_blocks(settings, &config, &sliding)?
        } else {
            sliding.into_iter().map(plain).collect()
        };

        let head_dim =
            |is_sliding| blocks.iter().find(|it| it.is_sliding == is_sliding).map_or(config.head_dim, |it| it.head_dim);
        let mut full = RopeKeys {
            sections: &["rope_scaling", "rope_parameters.full_attention"],
            theta: ("rope_theta", 1e6),
            share: None,
            kind: "default",
            is_phi: false,
        };
        let near =
            RopeKeys { sections: &["rope_parameters.sliding_attention"], theta: ("rope_local_base_freq", 1e4), ..full };
        if is_fourth && settings.0.setting::<Value>("rope_parameters")?.is_none() {
            (full.kind, full.share) = ("proportional", Some(0.25));
        }
        let rope = |keys, is_sliding| RopeConfig::read_fixed(settings, keys, head_dim(is_sliding), config.context_len);
        // transformers caps the logits of Gemma 3 only where it has no tower.
        let has_cap = settings.0.setting::<Value>("final_logit_softcapping")?.is_some()
            && (is_fourth || settings.0.model_type() != Some("gemma3"));
        const PER_LAYER: &str = "hidden_size_per_layer_input";
        let is_unified = settings.0.model_type().is_some_and(|stated| stated.contains("unified"));
        let has_inputs = is_fourth && !is_unified && settings.0.setting::<usize>(PER_LAYER)? != Some(0);
        let per_layer_table = format!("{}.embed_tokens_per_layer.weight", config.prefix);
        Ok(Self {
            generation,
            window: settings.size_or(
                "sliding_window",
                if is_unified {
                    1024
                } else if is_fourth {
                    512
                } else {
                    4096
                },
            )?,
            ropes: [rope(full, false)?, rope(near, true)?],
            attention_bias: settings.flag("attention_bias", false)?,
            attention_scale: if is_fourth {
                1.0
            } else {
                settings.positive("query_pre_attn_scalar", 256.0)?.sqrt().recip()
            },
            logit_cap: has_cap.then(|| settings.positive("final_logit_softcapping", None)).transpose()?,
            per_layer_size: if has_inputs { settings.size_or(PER_LAYER, 256)? } else { 0 },
            per_layer_vocab_size: if has_inputs {
                settings.size_from("vocab_size_per_layer_input", &per_layer_table, 0)?
            } else {
                0
            },
            is_unified,
            is_bidirectional,
            has_bidirectional_images: !is_fourth
                || settings.0.setting::<Value>(BOTH_WAYS)?.is_some()
                || (is_unified && !settings.is_stated(BOTH_WAYS)),
            placeholders: Placeholders::read(settings, config.vocab_size)?,
            blocks,
            config,
        })
    }

    /// Whether in this block an image's tokens also see its later ones.
    pub(super) fn sees_whole_images(&self, block: &BlockConfig) -> bool {
        self.has_bidirectional_images && (block.is_sliding || self.generation == Generation::Third || self.is_unified)
    }
}

/// Gemma 4's configs have spelt the sizes of each block in several ways, and its weights tell them in one.
fn varied_blocks(settings: Settings, config: &Config, sliding: &[bool]) -> Result<Vec<BlockConfig>> {
    let by_block: BTreeMap<String, BTreeMap<String, Value>> =
        settings.0.setting("per_layer_config")?.unwrap_or_default();
    let sizes = ["head_dim", "num_key_value_heads", "intermediate_size"];
    if let Some(key) = by_block.values().flat_map(BTreeMap::keys).find(|key| !sizes.contains(&key.as_str())) {
        return Err(settings.unsupported("per_layer_config", key.as_str(), "only sizes are"));
    }
    let owners = config.depth.saturating_sub(settings.0.setting("num_kv_shared_layers")?.unwrap_or(0));
    let keys_are_values = settings.flag("attention_k_eq_v", false)?;
    let block = |(index, &is_sliding): (usize, &bool)| {
        let source = (index >= owners).then(|| sliding[..owners].iter().rposition(|&other| other == is_sliding));
        let orphan =
            || settings.0.setting_error("num_kv_shared_layers", "leaves a type of layer with no keys to share");
        let source = source.map(|source| source.ok_or_else(orphan)).transpose()?;
        let head_dim = config.rows(settings, index, "self_attn.q_norm").max(1);
        let kv_heads = (config.rows(settings, source.unwrap_or(index), "self_attn.k_proj") / head_dim).max(1);
        let width = config.rows(settings, index, "mlp.up_proj");
        Ok(BlockConfig {
            is_sliding,
            head_dim,
            kv_heads,
            width,
            keys_are_values: keys_are_values && !is_sliding,
            source,
        })
    };
    sliding.iter().enumerate().map(block).collect()
}
