//! Qwen3.5: most blocks have a gated delta rule, and the others gated attention.

mod answers;
mod config;
mod gguf;
mod rotation;
mod vision;

use candle_core::{DType, Module, Result, Tensor};
use candle_nn::{Activation, Embedding, Linear, RmsNorm, VarBuilder, embedding, linear_b, linear_no_bias, rms_norm};
use lora_core::Adapted;
use lora_core::ops::{self, Attention, GatedDelta};
use lora_core::prelude::*;

pub use self::config::Qwen3_5;
use self::config::{DeltaSizes, Hybrid};
use self::rotation::Rotation;
use crate::decoder::{Config, Mlp, norm_heads};
use crate::head::lm_head;

/// For the layers, and for the weights of the delta rule, which stay frozen.
type Builders<'a> = [VarBuilder<'a>; 2];

fn norm(size: usize, config: &Config, vb: VarBuilder) -> Result<lora_core::RmsNorm> {
    Ok(lora_core::RmsNorm::from(rms_norm(size, config.rms_norm_eps, vb)?).with_unit_offset())
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Decoder {
    embed_tokens: Embedding,
    layers: Vec<Block>,
    norm: RmsNorm,
    lm_head: Linear,
    context_len: usize,
    #[lora(skip)]
    rotation: Rotation,
}

#[replace_layer_fields]
impl Decoder {
    fn new(hybrid: &Hybrid, score: Option<candle_nn::Linear>, builders: Builders) -> Result<Self> {
        let (config, vb) = (&hybrid.config, &builders[0]);
        let embed_tokens = embedding(config.vocab_size, config.hidden_size, vb.pp(config.prefix).pp("embed_tokens"))?;
        let lm_head = score.map_or_else(|| lm_head(&embed_tokens, config.tie_word_embeddings, vb.pp("lm_head")), Ok)?;
        let block = |index| {
            Block::new(index, hybrid, builders.each_ref().map(|vb| vb.pp(config.prefix).pp("layers").pp(index)))
        };
        Ok(Self {
            embed_tokens,
            layers: (0..config.depth).map(block).collect::<Result<_>>()?,
            norm: norm(config.hidden_size, config, vb.pp(config.prefix).pp("norm"))?,
            lm_head,
            context_len: hybrid.rope.context_len(config.context_len),
            rotation: hybrid.rotation.clone(),
        })
    }
}

impl CausalLm for Decoder {
    #[shapes(ids = [tokens])]
    fn hidden_states(&self, ids: &Tensor, pass: &Pass) -> Result<Tensor> {
        let x = pass.with_images(&self.embed_tokens.forward(ids)?)?;
        let pass = self.rotation.applied_to(pass, ids.dim(0)?, ids.device())?;
        self.norm.forward(&self.layers.iter().try_fold(x, |x, block| pass.block(block, &x, Block::forward))?)
    }

    fn head(&self) -> &Adapted<Linear> {
        &self.lm_head
    }

    fn context_len(&self) -> usize {
        self.context_len
    }
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Block {
    input_layernorm: RmsNorm,
    mixer: Mixer,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
    index: usize,
}

#[derive(Debug, Clone, LoraModel)]
enum Mixer {
    Delta(Box<DeltaNet>),
    Attention(Box<GatedAttention>),
}

#[replace_layer_fields]
impl Block {
    fn new(index: usize, hybrid: &Hybrid, [vb, frozen]: Builders) -> Result<Self> {
        let config = &hybrid.config;
        Ok(Self {
            input_layernorm: norm(config.hidden_size, config, vb.pp("input_layernorm"))?,
            mixer: match hybrid.recurrent[index] {
                true => {
                    Mixer::Delta(Box::new(DeltaNet::new(hybrid, [vb.pp("linear_attn"), frozen.pp("linear_attn")])?))
                }
                false => Mixer::Attention(Box::new(GatedAttention::new(hybrid, vb.pp("self_attn"))?)),
            },
            post_attention_layernorm: norm(config.hidden_size, config, vb.pp("post_attention_layernorm"))?,
            mlp: Mlp::new(config, config.intermediate_size, false, vb.pp("mlp"))?,
            index,
        })
    }

    fn forward(&self, x: &Tensor, pass: &Pass) -> Result<Tensor> {
        let normed = self.input_layernorm.forward(x)?;
        let x = match &self.mixer {
            Mixer::Delta(delta) => ops::add(x, &delta.forward(&normed, self.index, pass)?)?,
            Mixer::Attention(attention) => ops::add(x, &attention.forward(&normed, self.index, pass)?)?,
        };
        ops::add(&x, &self.mlp.forward(&self.post_attention_layernorm.forward(&x)?)?)
    }
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct DeltaNet {
    in_proj_qkv: Linear,
    in_proj_z: Linear,
    in_proj_b: Linear,
    in_proj_a: Linear,
    rule: GatedDelta,
    norm: RmsNorm,
    out_proj: Linear,
    value_dim: usize,
}

#[replace_layer_fields]
impl DeltaNet {
    fn new(hybrid: &Hybrid, [vb, frozen]: Builders) -> Result<Self> {
        let (config, sizes @ DeltaSizes { key_heads, key_dim, value_heads, value_dim, .. }) =
            (&hybrid.config, hybrid.delta);
        let project = |outputs, name| linear_no_bias(config.hidden_size, outputs, vb.pp(name));
        let frozen = frozen.to_dtype(DType::F32);
        let (log_rates, step_bias) = (frozen.get(value_heads, "A_log")?, frozen.get(value_heads, "dt_bias")?);
        // GGUF has it without the dimension of 1.
        let convolution = frozen.get_unchecked("conv1d.weight")?.reshape((sizes.channels(), sizes.taps))?;
        Ok(Self {
            in_proj_qkv: project(sizes.channels(), "in_proj_qkv")?,
            in_proj_z: project(sizes.values(), "in_proj_z")?,
            in_proj_b: project(value_heads, "in_proj_b")?,
            in_proj_a: project(value_heads, "in_proj_a")?,
            rule: GatedDelta::new(
                (key_heads, key_dim),
                (value_heads, value_dim),
                &convolution,
                [&log_rates, &step_bias],
            )?,
            norm: rms_norm(value_dim, config.rms_norm_eps, vb.pp("norm"))?,
            out_proj: linear_no_bias(sizes.values(), config.hidden_size, vb.pp("out_proj"))?,
            value_dim,
        })
    }

    fn forward(&self, x: &Tensor, index: usize, pass: &Pass) -> Result<Tensor> {
        let read = pass.recur(
            &self.rule,
            index,
            &self.in_proj_qkv.forward(x)?,
            &self.in_proj_a.forward(x)?,
            &self.in_proj_b.forward(x)?,
        )?;
        self.out_proj.forward(&ops::gated(
            &self.in_proj_z.forward(x)?,
            &norm_heads(&read, self.value_dim, &self.norm)?,
            Activation::Silu,
        )?)
    }
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct GatedAttention {
    /// Each head's query is followed by its gate.
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    q_norm: RmsNorm,
    k_norm: RmsNorm,
    attention: Attention,
    head_dim: usize,
}

#[replace_layer_fields]
impl GatedAttention {
    fn new(hybrid: &Hybrid, vb: VarBuilder) -> Result<Self> {
        let config @ &Config { hidden_size, heads, kv_heads, head_dim, .. } = &hybrid.config;
        let project = |heads, name| linear_b(hidden_size, heads * head_dim, hybrid.attention_bias, vb.pp(name));
        Ok(Self {
            q_proj: project(2 * heads, "q_proj")?,
            k_proj: project(kv_heads, "k_proj")?,
            v_proj: project(kv_heads, "v_proj")?,
            o_proj: linear_b(heads * head_dim, hidden_size, hybrid.attention_bias, vb.pp("o_proj"))?,
            q_norm: norm(head_dim, config, vb.pp("q_norm"))?,
            k_norm: norm(head_dim, config, vb.pp("k_norm"))?,
            attention: Attention::new(heads, kv_heads, head_dim)
                .causal()
                .rope(hybrid.rope.build())
                .dropout(config.attention_dropout),
            head_dim,
        })
    }

    fn forward(&self, x: &Tensor, index: usize, pass: &Pass) -> Result<Tensor> {
        let both = self.q_proj.forward(x)?.reshape((x.dim(0)?, (), 2 * self.head_dim))?;
        let [q, gate] =
            [0, self.head_dim].map(|start| both.narrow(2, start, self.head_dim)?.contiguous()?.flatten_from(1));
        let (q, k) = (
            norm_heads(&q?, self.head_dim, &self.q_norm)?,
            norm_heads(&self.k_proj.forward(x)?, self.head_dim, &self.k_norm)?,
        );
        let (q, k) = (pass.rotated(&q, self.head_dim)?, pass.rotated(&k, self.head_dim)?);
        let attended = pass.attend(&self.attention, index, &q, &k, &self.v_proj.forward(x)?)?;
        self.o_proj.forward(&(attended * candle_nn::ops::sigmoid(&gate?)?)?)
    }
}
