//! Llama in plain candle. Without the lines that start with `#[replace_layer_fields` and the derive of `LoraModel`, it is
//! a model for inference alone.
//!
//! ```no_run
//! use candle_core::{DType, Device, Tensor};
//! use lora_core::prelude::*;
//! use lora_models::plain::llama::{Config, Llama};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let config: Config = serde_json::from_slice(&std::fs::read("SmolLM2-135M/config.json")?)?;
//! let weights = std::fs::read("SmolLM2-135M/model.safetensors")?;
//! let vb = candle_nn::VarBuilder::from_buffered_safetensors(weights, DType::F32, &Device::Cpu)?;
//! let mut llama = with_checkpoint_names(vb, |vb| Llama::load(&config, vb))?;
//! llama.inject(&LoraConfig::new(16, 32.0, None).targets(["q_proj", "v_proj"]))?;
//! let logits = llama.forward(&Tensor::new(&[[1u32, 504, 2644]], &Device::Cpu)?)?;
//! # Ok(())
//! # }
//! ```

use std::f32::consts::TAU;

use candle_core::{D, Module, Result, Tensor, bail};
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder, embedding, linear_b, linear_no_bias, rms_norm};
use lora_core::prelude::*;
use serde::Deserialize;

/// The settings of `config.json`.
#[derive(Debug, Clone, Deserialize)]
pub struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rms_norm_eps: f64,
    rope_theta: Option<f32>,
    #[serde(alias = "rope_scaling")]
    rope_parameters: Option<Rope>,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
    #[serde(default)]
    tie_word_embeddings: bool,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Rope {
    #[serde(alias = "type")]
    rope_type: Option<String>,
    rope_theta: Option<f32>,
    factor: f32,
    low_freq_factor: f32,
    high_freq_factor: f32,
    original_max_position_embeddings: f32,
}

impl Config {
    fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads.max(1))
    }

    /// How fast each pair of a head's features turns from one position to the next.
    fn frequencies(&self) -> Result<Vec<f32>> {
        let rope = self.rope_parameters.clone().unwrap_or_default();
        let (theta, size) = (rope.rope_theta.or(self.rope_theta).unwrap_or(10_000.0), self.head_dim());
        let usual = (0..size).step_by(2).map(|index| theta.powf(-(index as f32) / size as f32));
        // Llama 3 slows down those that turned only a few times within its first context.
        let slowed = |frequency: f32| {
            let turns = rope.original_max_position_embeddings * frequency / TAU;
            let kept =
                ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0.0, 1.0);
            frequency * (kept + (1.0 - kept) / rope.factor)
        };
        match rope.rope_type.as_deref() {
            None | Some("default") => Ok(usual.collect()),
            Some("llama3") => Ok(usual.map(slowed).collect()),
            Some(other) => bail!("the rope type {other:?} needs the full Llama, which `lora_models::load` gives"),
        }
    }
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    head_dim: usize,
}

#[replace_layer_fields]
impl Attention {
    fn load(config: &Config, vb: VarBuilder) -> Result<Self> {
        let (hidden, head_dim, bias) = (config.hidden_size, config.head_dim(), config.attention_bias);
        let queries = config.num_attention_heads * head_dim;
        let keys = config.num_key_value_heads.unwrap_or(config.num_attention_heads) * head_dim;
        Ok(Self {
            q_proj: linear_b(hidden, queries, bias, vb.pp("q_proj"))?,
            k_proj: linear_b(hidden, keys, bias, vb.pp("k_proj"))?,
            v_proj: linear_b(hidden, keys, bias, vb.pp("v_proj"))?,
            o_proj: linear_b(queries, hidden, bias, vb.pp("o_proj"))?,
            head_dim,
        })
    }

    fn forward(&self, x: &Tensor, Positions { cos, sin, mask }: &Positions) -> Result<Tensor> {
        let (batch, length, _) = x.dims3()?;
        let heads = |x: Tensor| x.reshape((batch, length, (), self.head_dim))?.transpose(1, 2)?.contiguous();
        let q = candle_nn::rotary_emb::rope(&heads(self.q_proj.forward(x)?)?, cos, sin)?;
        let k = candle_nn::rotary_emb::rope(&heads(self.k_proj.forward(x)?)?, cos, sin)?;
        let v = heads(self.v_proj.forward(x)?)?;

        // Several heads of queries share one of keys and values.
        let sharing = q.dim(1)? / k.dim(1)?;
        let repeated = |x: &Tensor| Tensor::cat(&vec![x; sharing], 2)?.reshape(q.shape());
        let scores = (q.matmul(&repeated(&k)?.t()?)? / (self.head_dim as f64).sqrt())?.broadcast_add(mask)?;
        let mixed = candle_nn::ops::softmax_last_dim(&scores)?.matmul(&repeated(&v)?)?;
        self.o_proj.forward(&mixed.transpose(1, 2)?.flatten_from(2)?)
    }
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Block {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

#[replace_layer_fields]
impl Block {
    fn load(config: &Config, vb: VarBuilder) -> Result<Self> {
        let (hidden, wide, bias) = (config.hidden_size, config.intermediate_size, config.mlp_bias);
        Ok(Self {
            input_layernorm: rms_norm(hidden, config.rms_norm_eps, vb.pp("input_layernorm"))?,
            self_attn: Attention::load(config, vb.pp("self_attn"))?,
            post_attention_layernorm: rms_norm(hidden, config.rms_norm_eps, vb.pp("post_attention_layernorm"))?,
            gate_proj: linear_b(hidden, wide, bias, vb.pp("mlp.gate_proj"))?,
            up_proj: linear_b(hidden, wide, bias, vb.pp("mlp.up_proj"))?,
            down_proj: linear_b(wide, hidden, bias, vb.pp("mlp.down_proj"))?,
        })
    }

    fn forward(&self, x: &Tensor, positions: &Positions) -> Result<Tensor> {
        let x = (x + self.self_attn.forward(&self.input_layernorm.forward(x)?, positions)?)?;
        let normed = self.post_attention_layernorm.forward(&x)?;
        x + self.down_proj.forward(&(self.gate_proj.forward(&normed)?.silu()? * self.up_proj.forward(&normed)?)?)?
    }
}

/// What every block needs to know of the tokens' places.
struct Positions {
    cos: Tensor,
    sin: Tensor,
    /// Keeps each token from those after it.
    mask: Tensor,
}

/// A decoder of Llama's design, such as Llama 3 or SmolLM2.
#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
pub struct Llama {
    embed_tokens: Embedding,
    layers: Vec<Block>,
    norm: RmsNorm,
    lm_head: Linear,
    frequencies: Tensor,
}

#[replace_layer_fields]
impl Llama {
    /// Reads a checkpoint of transformers' `LlamaForCausalLM`.
    pub fn load(config: &Config, vb: VarBuilder) -> Result<Self> {
        let embed_tokens = embedding(config.vocab_size, config.hidden_size, vb.pp("model.embed_tokens"))?;
        let lm_head = match config.tie_word_embeddings {
            true => Linear::new(embed_tokens.embeddings().clone(), None),
            false => linear_no_bias(config.hidden_size, config.vocab_size, vb.pp("lm_head"))?,
        };
        let block = |index| Block::load(config, vb.pp("model.layers").pp(index));
        Ok(Self {
            embed_tokens,
            layers: (0..config.num_hidden_layers).map(block).collect::<Result<_>>()?,
            norm: rms_norm(config.hidden_size, config.rms_norm_eps, vb.pp("model.norm"))?,
            lm_head,
            frequencies: Tensor::new(config.frequencies()?, vb.device())?,
        })
    }

    /// The logits, `[batch, tokens, vocabulary]`, for `ids`, `[batch, tokens]`.
    pub fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let (x, length, device) = (self.embed_tokens.forward(ids)?, ids.dim(D::Minus1)?, ids.device());
        let angles = Tensor::arange(0f32, length as f32, device)?.unsqueeze(1)?.broadcast_mul(&self.frequencies)?;
        let [cos, sin] = [angles.cos()?, angles.sin()?].map(|table| table.to_dtype(x.dtype()));
        let positions = Positions { cos: cos?, sin: sin?, mask: Tensor::tril2(length, x.dtype(), device)?.log()? };
        let x = self.layers.iter().try_fold(x, |x, block| block.forward(&x, &positions))?;
        self.lm_head.forward(&self.norm.forward(&x)?)
    }
}
