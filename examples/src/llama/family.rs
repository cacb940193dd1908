//! How Llama and its close relatives are told apart and configured.

use lora_core::checkpoint::Checkpoint;
use lora_core::export::GgufLayout;
use lora_core::{Architecture, Loader, Model, Result, architecture};
use serde_json::Value;

use super::gguf::{self, Design};
use super::{Decoder, Variant};
use crate::decoder::{MixtureConfig, RopeKeys, Usual};
use crate::head::finish_decoder;
use crate::settings::Settings;
use crate::tensors::{has_all, may_be, shape, with_prefix};

const PREFIX: &str = "model.";
const DEFAULT_WINDOW: usize = 4096;
const THETA: f64 = 10_000.0;
/// An update for each of a hundred experts would be as large as a small model.
const ATTENTION: &[&str] = &["q_proj", "k_proj", "v_proj", "o_proj"];

/// Llama 1 to 3, and models in its layout such as SmolLM2 and TinyLlama.
#[derive(Debug)]
#[non_exhaustive]
pub struct Llama;

#[architecture(id = "llama")]
impl Architecture for Llama {
    fn detect(checkpoint: &Checkpoint) -> bool {
        may_be(checkpoint, "llama") && has_llama_layout(checkpoint)
    }

    fn load(loader: &mut Loader) -> Result<Model> {
        let variant = plain(loader)?;
        build(loader, Design::Llama, variant)
    }

    fn from_gguf(file: &Checkpoint) -> Result<Option<(Value, GgufLayout)>> {
        gguf::read(file, Design::Llama)
    }

    fn unknown_settings(checkpoint: &Checkpoint) -> Vec<String> {
        unknown_settings(checkpoint)
    }

    fn tensor_name(stored: &str) -> String {
        tensor_name(stored)
    }
}

/// Mistral: Llama with a sliding window. Its weights look like Llama's, so only `config.json` reveals it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Mistral;

#[architecture(id = "mistral")]
impl Architecture for Mistral {
    fn detect(checkpoint: &Checkpoint) -> bool {
        checkpoint.model_type() == Some("mistral") && has_llama_layout(checkpoint)
    }

    fn load(loader: &mut Loader) -> Result<Model> {
        let settings = Settings(loader.checkpoint());
        settings.only("layer_types", Value::Null)?;
        let variant = Variant::read(loader, Usual::with_context(131_072), THETA)?.with_window(window(settings)?);
        build(loader, Design::Llama, variant)
    }

    fn unknown_settings(checkpoint: &Checkpoint) -> Vec<String> {
        unknown_settings(checkpoint)
    }

    fn tensor_name(stored: &str) -> String {
        tensor_name(stored)
    }
}

/// Qwen2 and Qwen2.5: Llama with biases on the query, key and value.
#[derive(Debug)]
#[non_exhaustive]
pub struct Qwen2;

#[architecture(id = "qwen2", before = ["llama"])]
impl Architecture for Qwen2 {
    fn detect(checkpoint: &Checkpoint) -> bool {
        let has = |name| attention_has(checkpoint, name);
        let has_its_biases = || has("q_proj.bias") && !has("o_proj.bias");
        may_be(checkpoint, "qwen2") && has_llama_layout(checkpoint) && has_its_biases()
    }

    fn load(loader: &mut Loader) -> Result<Model> {
        build(loader, Design::Qwen2, Variant { qkv_bias: true, ..qwen(loader)? })
    }

    fn from_gguf(file: &Checkpoint) -> Result<Option<(Value, GgufLayout)>> {
        gguf::read(file, Design::Qwen2)
    }

    fn unknown_settings(checkpoint: &Checkpoint) -> Vec<String> {
        unknown_settings(checkpoint)
    }

    fn tensor_name(stored: &str) -> String {
        tensor_name(stored)
    }
}

/// Qwen3: Llama with a norm on each head's query and key.
#[derive(Debug)]
#[non_exhaustive]
pub struct Qwen3;

#[architecture(id = "qwen3", before = ["llama", "qwen2"])]
impl Architecture for Qwen3 {
    fn detect(checkpoint: &Checkpoint) -> bool {
        may_be(checkpoint, "qwen3") && has_llama_layout(checkpoint) && attention_has(checkpoint, "q_norm.weight")
    }

    fn load(loader: &mut Loader) -> Result<Model> {
        let variant = qwen(loader)?.with_attention_bias(Settings(loader.checkpoint()))?;
        build(loader, Design::Qwen3, Variant { qk_norm: true, ..variant })
    }

    fn from_gguf(file: &Checkpoint) -> Result<Option<(Value, GgufLayout)>> {
        gguf::read(file, Design::Qwen3)
    }

    fn unknown_settings(checkpoint: &Checkpoint) -> Vec<String> {
        unknown_settings(checkpoint)
    }

    fn tensor_name(stored: &str) -> String {
        tensor_name(stored)
    }
}

/// SmolLM3: Llama with no rotation in every fourth block.
#[derive(Debug)]
#[non_exhaustive]
pub struct SmolLm3;

#[architecture(id = "smollm3")]
impl Architecture for SmolLm3 {
    fn detect(checkpoint: &Checkpoint) -> bool {
        checkpoint.model_type() == Some("smollm3") && has_llama_layout(checkpoint)
    }

    fn load(loader: &mut Loader) -> Result<Model> {
        let (settings, usual) =
            (Settings(loader.checkpoint()), Usual { tie_word_embeddings: true, ..Usual::with_context(32_768) });
        let variant = Variant::read(loader, usual, 2e6)?.with_attention_bias(settings)?;
        let (blocks, interval) = (0..variant.config.depth, settings.size_or("no_rope_layer_interval", 4)?);
        let unrotated = match settings.0.setting::<Vec<u8>>("no_rope_layers")? {
            Some(list) if list.len() < blocks.len() => {
                return Err(settings.0.setting_error("no_rope_layers", "must have an entry for each layer"));
            }
            Some(rotates) => Vec::from_iter(blocks.filter(|&block| rotates[block] == 0)),
            None => Vec::from_iter(blocks.filter(|block| (block + 1).is_multiple_of(interval))),
        };
        let window =
            if settings.flag("use_sliding_window", false)? { settings.optional_size("sliding_window")? } else { None };
        let variant = variant.with_some_windows(settings, window, |block| unrotated.contains(&block))?;
        build(loader, Design::SmolLm3, Variant { mlp_bias: settings.flag("mlp_bias", false)?, unrotated, ..variant })
    }

    fn from_gguf(file: &Checkpoint) -> Result<Option<(Value, GgufLayout)>> {
        gguf::read(file, Design::SmolLm3)
    }

    fn tensor_name(stored: &str) -> String {
        tensor_name(stored)
    }
}

/// Phi-3 and Phi-4: Llama with fused projections, which may rotate only a part of each head.
#[derive(Debug)]
#[non_exhaustive]
pub struct Phi3;

#[architecture(id = "phi3")]
impl Architecture for Phi3 {
    fn detect(checkpoint: &Checkpoint) -> bool {
        checkpoint.model_type() == Some("phi3") && attention_has(checkpoint, "qkv_proj.weight")
    }

    fn load(loader: &mut Loader) -> Result<Model> {
        let settings = Settings(loader.checkpoint());
        Settings::no_dropout(loader, &["resid_pdrop"])?;
        let (heads, hidden_size) =
            (settings.size_or("num_attention_heads", 32)?, settings.size_from("hidden_size", "model.norm.weight", 0)?);
        let usual =
            Usual { rms_norm_eps: 1e-5, heads: Some([heads, heads, hidden_size / heads]), ..Usual::with_context(4096) };
        let keys = RopeKeys { share: Some(1.0), is_phi: true, ..RopeKeys::shared(settings, THETA)? };
        let variant = Variant::rotated_by(loader, usual, keys)?.with_window(settings.optional_size("sliding_window")?);
        build(loader, Design::Phi3, Variant { is_fused: true, ..variant })
    }

    fn from_gguf(file: &Checkpoint) -> Result<Option<(Value, GgufLayout)>> {
        gguf::read(file, Design::Phi3)
    }

    fn tensor_name(stored: &str) -> String {
        tensor_name(stored)
    }
}

/// Qwen3 with a mixture of experts.
#[derive(Debug)]
#[non_exhaustive]
pub struct Qwen3Moe;

#[architecture(id = "qwen3_moe")]
impl Architecture for Qwen3Moe {
    fn detect(checkpoint: &Checkpoint) -> bool {
        checkpoint.model_type() == Some("qwen3_moe") && attention_has(checkpoint, "q_norm.weight")
    }

    fn load(loader: &mut Loader) -> Result<Model> {
        let settings = Settings(loader.checkpoint());
        settings.only("dual_chunk_attention_config", Value::Null)?;
        let (sizes, is_normalized) =
            ([128, 8, settings.size_or("moe_intermediate_size", 768)?], settings.flag("norm_topk_prob", false)?);
        let mixture = Some(MixtureConfig::read(loader, sizes, is_normalized, &["gate_proj", "up_proj", "down_proj"])?);
        let variant = Variant::read(loader, Usual::with_context(32_768), THETA)?.with_attention_bias(settings)?;
        let (step, listed) = (
            settings.size_or("decoder_sparse_step", 1)?,
            settings.0.setting::<Vec<usize>>("mlp_only_layers")?.unwrap_or_default(),
        );
        let dense = (0..variant.config.depth)
            .filter(|block| listed.contains(block) || !(block + 1).is_multiple_of(step))
            .collect();
        build(
            loader,
            Design::Qwen3Moe,
            Variant { qk_norm: true, mixture, dense, ..variant.with_window(qwen_window(settings)?) },
        )
    }

    fn default_targets() -> &'static [&'static str] {
        ATTENTION
    }

    fn from_gguf(file: &Checkpoint) -> Result<Option<(Value, GgufLayout)>> {
        gguf::read(file, Design::Qwen3Moe)
    }

    fn tensor_name(stored: &str) -> String {
        tensor_name(stored)
    }
}

/// Mistral with a mixture of experts.
#[derive(Debug)]
#[non_exhaustive]
pub struct Mixtral;

#[architecture(id = "mixtral")]
impl Architecture for Mixtral {
    fn detect(checkpoint: &Checkpoint) -> bool {
        checkpoint.model_type() == Some("mixtral") && attention_has(checkpoint, "q_proj.weight")
    }

    fn load(loader: &mut Loader) -> Result<Model> {
        loader.keep_stored_names();
        let variant = Variant::read(loader, Usual { rms_norm_eps: 1e-5, ..Usual::with_context(131_072) }, 1e6)?;
        let mixture =
            Some(MixtureConfig::read(loader, [8, 2, variant.config.intermediate_size], true, &["w1", "w3", "w2"])?);
        let window = Settings(loader.checkpoint()).optional_size("sliding_window")?;
        build(loader, Design::Mixtral, Variant { mixture, ..variant.with_window(window) })
    }

    fn default_targets() -> &'static [&'static str] {
        ATTENTION
    }

    fn from_gguf(file: &Checkpoint) -> Result<Option<(Value, GgufLayout)>> {
        gguf::read(file, Design::Mixtral)
    }

    fn tensor_name(stored: &str) -> String {
        tensor_name(stored).replace(".block_sparse_moe.", ".mlp.")
    }
}

fn plain(loader: &Loader) -> Result<Variant> {
    let settings = Settings(loader.checkpoint());
    settings.only("sliding_window", Value::Null)?;
    let variant = Variant::read(loader, Usual::with_context(2048), THETA)?.with_attention_bias(settings)?;
    Ok(Variant { mlp_bias: settings.flag("mlp_bias", false)?, ..variant })
}

/// For a family whose language model is Llama.
pub(crate) fn declare_plain(loader: &mut Loader) -> Result<Variant> {
    let variant = plain(loader)?;
    declare(loader, Design::Llama, &variant).map(|()| variant)
}

fn declare(loader: &mut Loader, design: Design, variant: &Variant) -> Result<()> {
    if loader.wants_text()? {
        loader.gguf(gguf::layout(design, variant));
    }
    Ok(())
}

fn build(loader: &mut Loader, design: Design, variant: Variant) -> Result<Model> {
    declare(loader, design, &variant)?;
    finish_decoder(loader, ("model", variant.config.hidden_size), |score, vb| Decoder::new(&variant, score, vb))
}

fn has_llama_layout(checkpoint: &Checkpoint) -> bool {
    has_all(
        checkpoint,
        PREFIX,
        &[
            ("embed_tokens.weight", &["vocab", "hidden"]),
            ("layers.0.input_layernorm.weight", &["hidden"]),
            ("layers.0.self_attn.q_proj.weight", &["queries", "hidden"]),
            ("layers.0.self_attn.k_proj.weight", &["keys", "hidden"]),
            ("layers.0.self_attn.o_proj.weight", &["hidden", "queries"]),
            ("layers.0.mlp.gate_proj.weight", &["intermediate", "hidden"]),
            ("layers.0.mlp.down_proj.weight", &["hidden", "intermediate"]),
        ],
    )
}

fn attention_has(checkpoint: &Checkpoint, name: &str) -> bool {
    shape(checkpoint, PREFIX, &format!("layers.0.self_attn.{name}")).is_some()
}

fn unknown_settings(checkpoint: &Checkpoint) -> Vec<String> {
    Settings(checkpoint).unknown(
        &["model_type", "num_attention_heads"],
        &["hidden_act", "max_position_embeddings", "rms_norm_eps", "rope_theta"],
    )
}

fn tensor_name(stored: &str) -> String {
    with_prefix(stored, PREFIX, &["embed_tokens", "layers", "norm"])
}

/// Null turns the window off, while no mention leaves transformers' default.
fn window(settings: Settings) -> Result<Option<usize>> {
    if settings.is_stated("sliding_window") {
        settings.optional_size("sliding_window")
    } else {
        Ok(Some(DEFAULT_WINDOW))
    }
}

fn qwen_window(settings: Settings) -> Result<Option<usize>> {
    if settings.flag("use_sliding_window", false)? { window(settings) } else { Ok(None) }
}

/// Qwen gives a window to the layers that `layer_types` names, or else to those from `max_window_layers` on.
fn qwen(loader: &Loader) -> Result<Variant> {
    let settings = Settings(loader.checkpoint());
    settings.only("dual_chunk_attention_config", Value::Null)?;
    let first: usize = settings.0.setting("max_window_layers")?.unwrap_or(28);
    Variant::read(loader, Usual::with_context(32_768), THETA)?.with_some_windows(
        settings,
        qwen_window(settings)?,
        |block| block >= first,
    )
}
