//! Llama, and the decoders that differ from it only in their [`Variant`].

mod answers;
mod config;
mod family;
mod gguf;

use candle_core::{Module, Result, Tensor};
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder, embedding, linear_b, rms_norm};
use lora_core::Adapted;
use lora_core::ops::{self, Attention};
use lora_core::prelude::*;

use self::config::Variant;
pub(crate) use self::family::declare_plain;
pub use self::family::{Llama, Mistral, Mixtral, Phi3, Qwen2, Qwen3, Qwen3Moe, SmolLm3};
use crate::decoder::{Config, Mixture, Mlp, RopeConfig, norm_heads};
use crate::head::lm_head;

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
pub(crate) struct Decoder {
    model: Body,
    lm_head: Linear,
    #[lora(skip)]
    rope: RopeConfig,
    context_len: usize,
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Body {
    embed_tokens: Embedding,
    layers: Vec<Block>,
    norm: RmsNorm,
}

#[replace_layer_fields]
impl Decoder {
    pub(crate) fn new(variant: &Variant, score: Option<candle_nn::Linear>, vb: VarBuilder) -> Result<Self> {
        let Variant { config, rope, .. } = variant;
        let text = vb.pp(config.prefix);
        let embed_tokens = embedding(config.vocab_size, config.hidden_size, text.pp("embed_tokens"))?;
        let lm_head = score.map_or_else(|| lm_head(&embed_tokens, config.tie_word_embeddings, vb.pp("lm_head")), Ok)?;
        let block = |index| Block::new(index, variant, text.pp("layers").pp(index));
        Ok(Self {
            model: Body {
                embed_tokens: embed_tokens.into(),
                layers: (0..config.depth).map(block).collect::<Result<_>>()?,
                norm: rms_norm(config.hidden_size, config.rms_norm_eps, text.pp("norm"))?.into(),
            },
            lm_head,
            rope: rope.clone(),
            context_len: rope.context_len(config.context_len),
        })
    }
}

impl CausalLm for Decoder {
    #[shapes(ids = [tokens])]
    fn hidden_states(&self, ids: &Tensor, pass: &Pass) -> Result<Tensor> {
        let stretched = self.rope.at(pass.longest(ids.elem_count())?).map(|rope| pass.with_rope(rope));
        let (pass, mut x) =
            (stretched.as_ref().unwrap_or(pass), pass.with_images(&self.model.embed_tokens.forward(ids)?)?);
        for block in &self.model.layers {
            x = pass.block(block, &x, Block::forward)?;
        }
        self.model.norm.forward(&x)
    }

    fn head(&self) -> &Adapted<Linear> {
        &self.lm_head
    }

    fn context_len(&self) -> usize {
        self.context_len
    }

    fn shares_starts(&self) -> bool {
        true
    }

    fn rotation_stage(&self, length: usize) -> usize {
        self.rope.stage(length)
    }
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Block {
    input_layernorm: RmsNorm,
    self_attn: SelfAttention,
    post_attention_layernorm: RmsNorm,
    mlp: FeedForward,
}

#[replace_layer_fields]
impl Block {
    fn new(index: usize, variant: &Variant, vb: VarBuilder) -> Result<Self> {
        let config = &variant.config;
        let norm = |name| rms_norm(config.hidden_size, config.rms_norm_eps, vb.pp(name));
        Ok(Self {
            input_layernorm: norm("input_layernorm")?,
            self_attn: SelfAttention::new(index, variant, vb.pp("self_attn"))?,
            post_attention_layernorm: norm("post_attention_layernorm")?,
            mlp: match variant.mixture.as_ref().filter(|_| !variant.dense.contains(&index)) {
                Some(mixture) => FeedForward::Mixture(Mixture::new(config, mixture, vb.pp("mlp"))?),
                None if variant.is_fused => FeedForward::Dense(Mlp::fused(config, vb.pp("mlp"))?),
                None => FeedForward::Dense(Mlp::new(config, config.intermediate_size, variant.mlp_bias, vb.pp("mlp"))?),
            },
        })
    }

    fn forward(&self, x: &Tensor, pass: &Pass) -> Result<Tensor> {
        let attended = self.self_attn.forward(&self.input_layernorm.forward(x)?, pass)?;
        let x = ops::add(&self.self_attn.needed(x, pass)?, &attended)?;
        let normed = self.post_attention_layernorm.forward(&x)?;
        match &self.mlp {
            FeedForward::Dense(mlp) => ops::add(&x, &mlp.forward(&normed)?),
            FeedForward::Mixture(mixture) => ops::add(&x, &mixture.forward(&normed)?),
        }
    }
}

#[derive(Debug, Clone, LoraModel)]
enum FeedForward {
    Dense(Mlp),
    Mixture(Mixture),
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct SelfAttention {
    /// Without the next two, it gives the keys and the values too.
    q_proj: Linear,
    k_proj: Option<Linear>,
    v_proj: Option<Linear>,
    o_proj: Linear,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    attention: Attention,
    head_dim: usize,
    keys: usize,
    index: usize,
    is_last: bool,
}

#[replace_layer_fields]
impl SelfAttention {
    fn new(index: usize, variant: &Variant, vb: VarBuilder) -> Result<Self> {
        let config @ &Config { hidden_size, heads, kv_heads, head_dim, .. } = &variant.config;
        let project = |heads, name| linear_b(hidden_size, heads * head_dim, variant.qkv_bias, vb.pp(name));
        let apart = |name| (!variant.is_fused).then(|| project(kv_heads, name)).transpose();
        let norm = |name| variant.qk_norm.then(|| rms_norm(head_dim, config.rms_norm_eps, vb.pp(name))).transpose();
        let mut attention = Attention::new(heads, kv_heads, head_dim).causal().dropout(config.attention_dropout);
        if !variant.unrotated.contains(&index) {
            attention = attention.rope(variant.rope.build());
        }
        if let Some(&Some(window)) = variant.windows.get(index) {
            attention = attention.window(window);
        }
        Ok(Self {
            q_proj: if variant.is_fused {
                project(heads + 2 * kv_heads, "qkv_proj")?
            } else {
                project(heads, "q_proj")?
            },
            k_proj: apart("k_proj")?,
            v_proj: apart("v_proj")?,
            o_proj: linear_b(heads * head_dim, hidden_size, variant.output_bias, vb.pp("o_proj"))?,
            q_norm: norm("q_norm")?,
            k_norm: norm("k_norm")?,
            attention,
            head_dim,
            keys: kv_heads * head_dim,
            index,
            is_last: index + 1 == config.depth,
        })
    }

    fn forward(&self, x: &Tensor, pass: &Pass) -> Result<Tensor> {
        let (first, keys) = (self.q_proj.forward(x)?, self.keys);
        let [mut q, mut k, v] = match (&self.k_proj, &self.v_proj) {
            (Some(k_proj), Some(v_proj)) => [first, k_proj.forward(x)?, v_proj.forward(x)?],
            _ => {
                let queries = first.dim(1)? - 2 * keys;
                [first.narrow(1, 0, queries)?, first.narrow(1, queries, keys)?, first.narrow(1, queries + keys, keys)?]
            }
        };
        if let (Some(q_norm), Some(k_norm)) = (&self.q_norm, &self.k_norm) {
            (q, k) = (norm_heads(&q, self.head_dim, q_norm)?, norm_heads(&k, self.head_dim, k_norm)?);
        }
        self.o_proj.forward(&self.needed(&pass.attend(&self.attention, self.index, &q, &k, &v)?, pass)?)
    }

    /// Past the last attention, only the tokens that the head reads matter.
    fn needed(&self, x: &Tensor, pass: &Pass) -> Result<Tensor> {
        if self.is_last { pass.scored_tokens(x) } else { Ok(x.clone()) }
    }
}
