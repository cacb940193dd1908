//! What llama.cpp calls these decoders' settings and layers.

use candle_nn::Activation;
use lora_core::Result;
use lora_core::checkpoint::Checkpoint;
use lora_core::export::GgufLayout;
use serde_json::{Value, json};

use super::Variant;
use crate::decoder::gguf::{self, BLOCK_LAYERS, Original};
use crate::settings::Settings;

/// The designs that llama.cpp tells apart.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Design {
    /// Mistral too.
    Llama,
    Mixtral,
    Phi3,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    SmolLm3,
}

impl Design {
    /// llama.cpp's, and transformers'.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Llama => ("llama", "llama"),
            Self::Mixtral => ("llama", "mixtral"),
            Self::Phi3 => ("phi3", "phi3"),
            Self::Qwen2 => ("qwen2", "qwen2"),
            Self::Qwen3 => ("qwen3", "qwen3"),
            Self::Qwen3Moe => ("qwen3moe", "qwen3_moe"),
            Self::SmolLm3 => ("smollm3", "smollm3"),
        }
    }
}

fn layers(design: Design, prefix: &str, heads: usize, kv_heads: usize) -> GgufLayout {
    let experts = |[gate, up, down]: [&'static str; 3]| {
        vec![("mlp.gate", "ffn_gate_inp"), (gate, "ffn_gate_exps"), (up, "ffn_up_exps"), (down, "ffn_down_exps")]
    };
    let own = match design {
        Design::Phi3 => vec![("self_attn.qkv_proj", "attn_qkv"), ("mlp.gate_up_proj", "ffn_up")],
        Design::Mixtral => experts(["mlp.experts.w1", "mlp.experts.w3", "mlp.experts.w2"]),
        Design::Qwen3Moe => experts(["mlp.experts.gate_proj", "mlp.experts.up_proj", "mlp.experts.down_proj"]),
        _ => Vec::new(),
    };
    let has_head_norms = matches!(design, Design::Qwen3 | Design::Qwen3Moe);
    let is_held = |(path, name): &(&str, &str)| {
        (has_head_norms || !path.ends_with("_norm")) && own.iter().all(|(_, other)| other != name)
    };
    let all =
        BLOCK_LAYERS.into_iter().filter(is_held).chain([("post_attention_layernorm", "ffn_norm")]).chain(own.clone());
    let pairs_neighbours = matches!(design, Design::Llama | Design::Mixtral | Design::SmolLm3);
    gguf::layers(design.names().0, prefix, all, |name, layer| {
        let layer = layer.takes_bias(match design {
            Design::Llama => !name.ends_with("norm"),
            Design::Qwen2 => matches!(name, "attn_q" | "attn_k" | "attn_v"),
            _ => false,
        });
        match name {
            "attn_q" if pairs_neighbours => layer.interleaved_heads(heads),
            "attn_k" if pairs_neighbours => layer.interleaved_heads(kv_heads),
            _ => layer,
        }
    })
}

pub(super) fn layout(design: Design, variant: &Variant) -> GgufLayout {
    let Variant { config, rope, .. } = variant;
    // llama.cpp has no sliding window for these, and agrees with one for as long as it holds all tokens.
    let context_len =
        variant.windows.iter().flatten().fold(rope.context_len(config.context_len), |least, &window| least.min(window));
    let takes_divisors =
        matches!(design, Design::Llama | Design::Mixtral) || (design == Design::Phi3 && rope.stage(usize::MAX) > 0);
    let layout =
        gguf::with_settings(layers(design, config.prefix, config.heads, config.kv_heads), config, rope, takes_divisors)
            .size("context_length", context_len)
            .require(config.activation == Activation::Silu, "hidden_act is not \"silu\", which llama.cpp always uses")
            .require(
                !matches!(design, Design::Qwen2 | Design::Phi3) || config.head_dim * config.heads == config.hidden_size,
                "llama.cpp needs its head_dim to be the hidden size over the number of heads",
            )
            .require(
                design != Design::SmolLm3 || variant.unrotated.iter().copied().eq((3..config.depth).step_by(4)),
                "llama.cpp leaves out the rotation in every fourth layer, and no_rope_layers says otherwise",
            );
    match &variant.mixture {
        Some(mixture) => layout
            .require(variant.dense.is_empty(), "some of its layers have no experts")
            .require(mixture.is_normalized, "norm_topk_prob is false, but llama.cpp always uses true")
            .size("expert_count", mixture.experts)
            .size("expert_used_count", mixture.per_token)
            .size("expert_feed_forward_length", mixture.width),
        None if design == Design::Phi3 => layout.size("attention.sliding_window", variant.windows[0].unwrap_or(0)),
        None => layout,
    }
}

pub(super) fn read(file: &Checkpoint, design: Design) -> Result<Option<(Value, GgufLayout)>> {
    let count = |key: &str| Ok::<_, lora_core::Error>(file.setting::<usize>(key)?.filter(|&count| count > 0));
    let (name, model_type) = design.names();
    if file.gguf_architecture() != Some(name)
        || count("expert_count")?.is_some() != matches!(design, Design::Mixtral | Design::Qwen3Moe)
    {
        return Ok(None);
    }
    let (original, has) = (Original::read(Settings(file), model_type)?, |name| file.shape(name).is_some());
    let further = json!({
        "attention_bias": has("blk.0.attn_q.bias") || has("blk.0.attn_output.bias"),
        "mlp_bias": has("blk.0.ffn_up.bias"),
        "sliding_window": count("attention.sliding_window")?,
        "num_experts": count("expert_count")?,
        "num_experts_per_tok": count("expert_used_count")?,
        "moe_intermediate_size": file.shape("blk.0.ffn_up_exps.weight").and_then(|shape| shape.get(1)),
        "norm_topk_prob": true,
    });
    let layers = layers(design, "model", original.heads, original.kv_heads);
    Ok(original.finish(further, layers))
}
