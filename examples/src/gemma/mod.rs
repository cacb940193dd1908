//! Gemma 3 and Gemma 4: a norm before and after each step, and mostly sliding attention.

mod answers;
mod config;
mod gguf;
mod placeholders;
mod vision;

use candle_core::{DType, Module, Result, Tensor};
use candle_nn::{Activation, Embedding, Linear, RmsNorm, VarBuilder, embedding, linear_b, linear_no_bias};
use lora_core::Adapted;
use lora_core::ops::{self, Attention};
use lora_core::prelude::*;

use self::config::{BlockConfig, GemmaConfig, Generation};
pub use self::config::{Gemma3, Gemma4};
use self::placeholders::Placeholders;
use crate::decoder::{Config, Mlp, norm_heads};
use crate::head::lm_head;

fn norm(size: usize, gemma: &GemmaConfig, vb: VarBuilder) -> Result<lora_core::RmsNorm> {
    let norm = lora_core::RmsNorm::from(candle_nn::rms_norm(size, gemma.config.rms_norm_eps, vb)?);
    Ok(if gemma.generation == Generation::Third { norm.with_unit_offset() } else { norm })
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Decoder {
    embed_tokens: Embedding,
    per_layer: Option<PerLayerInputs>,
    layers: Vec<Block>,
    norm: RmsNorm,
    lm_head: Linear,
    context_len: usize,
    #[lora(skip)]
    placeholders: Placeholders,
}

#[replace_layer_fields]
impl Decoder {
    fn new(gemma: &GemmaConfig, score: Option<candle_nn::Linear>, vb: VarBuilder) -> Result<Self> {
        let (config, text, cap) =
            (&gemma.config, vb.pp(gemma.config.prefix), gemma.logit_cap.filter(|_| score.is_none()));
        let embed_tokens = embedding(config.vocab_size, config.hidden_size, text.pp("embed_tokens"))?;
        let lm_head = score.map_or_else(|| lm_head(&embed_tokens, config.tie_word_embeddings, vb.pp("lm_head")), Ok)?;
        Ok(Self {
            embed_tokens,
            per_layer: (gemma.per_layer_size > 0).then(|| PerLayerInputs::new(gemma, &text)).transpose()?,
            layers: (0..config.depth)
                .map(|index| Block::new(index, gemma, text.pp("layers").pp(index)))
                .collect::<Result<_>>()?,
            norm: norm(config.hidden_size, gemma, text.pp("norm"))?,
            lm_head: Adapted::from(lm_head).with_logit_cap(cap),
            context_len: gemma.ropes[0].context_len(config.context_len),
            placeholders: gemma.placeholders.clone(),
        })
    }
}

impl CausalLm for Decoder {
    #[shapes(ids = [tokens])]
    fn hidden_states(&self, ids: &Tensor, pass: &Pass) -> Result<Tensor> {
        let ids = &self.placeholders.replaced(ids)?;
        let mut x =
            pass.with_images(&(self.embed_tokens.forward(ids)? * (self.embed_tokens.hidden_size() as f64).sqrt())?)?;
        let per_layer = self.per_layer.as_ref().map(|inputs| inputs.forward(ids, &x)).transpose()?;
        // For each block, the keys and values that later ones use.
        let mut shared: Vec<Vec<Tensor>> = Vec::new();
        for (index, block) in self.layers.iter().enumerate() {
            let mut inputs = vec![x];
            inputs.extend(per_layer.as_ref().map(|all| all.get_on_dim(1, index)?.contiguous()).transpose()?);
            inputs.extend(block.self_attn.source.iter().flat_map(|&source| shared[source].clone()));
            let mut outputs = pass.block_with(block, &inputs, Block::forward)?;
            x = outputs.remove(0);
            shared.push(outputs);
        }
        self.norm.forward(&x)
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
}

/// What each block of Gemma 4 gets straight from the token.
#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct PerLayerInputs {
    table: Embedding,
    projection: Linear,
    norm: RmsNorm,
    size: usize,
}

#[replace_layer_fields]
impl PerLayerInputs {
    fn new(gemma: &GemmaConfig, vb: &VarBuilder) -> Result<Self> {
        let (size, all) = (gemma.per_layer_size, gemma.config.depth * gemma.per_layer_size);
        Ok(Self {
            table: embedding(gemma.per_layer_vocab_size, all, vb.pp("embed_tokens_per_layer"))?,
            projection: linear_no_bias(gemma.config.hidden_size, all, vb.pp("per_layer_model_projection"))?,
            norm: norm(size, gemma, vb.pp("per_layer_projection_norm"))?,
            size,
        })
    }

    /// `[tokens, blocks, size]`.
    fn forward(&self, ids: &Tensor, x: &Tensor) -> Result<Tensor> {
        let (tokens, hidden_size) = x.dims2()?;
        let projected =
            norm_heads(&(self.projection.forward(x)? / (hidden_size as f64).sqrt())?, self.size, &self.norm)?;
        ((projected + (self.table.forward(ids)? * (self.size as f64).sqrt())?)? / 2f64.sqrt())?.reshape((
            tokens,
            (),
            self.size,
        ))
    }
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Block {
    input_layernorm: RmsNorm,
    self_attn: SelfAttention,
    post_attention_layernorm: RmsNorm,
    pre_feedforward_layernorm: RmsNorm,
    mlp: Mlp,
    post_feedforward_layernorm: RmsNorm,
    own_input: Option<InputGate>,
    scalar: f64,
    is_shared: bool,
}

#[replace_layer_fields]
impl Block {
    fn new(index: usize, gemma: &GemmaConfig, vb: VarBuilder) -> Result<Self> {
        let norm = |name| norm(gemma.config.hidden_size, gemma, vb.pp(name));
        Ok(Self {
            input_layernorm: norm("input_layernorm")?,
            self_attn: SelfAttention::new(index, gemma, vb.pp("self_attn"))?,
            post_attention_layernorm: norm("post_attention_layernorm")?,
            pre_feedforward_layernorm: norm("pre_feedforward_layernorm")?,
            mlp: Mlp::new(&gemma.config, gemma.blocks[index].width, false, vb.pp("mlp"))?,
            post_feedforward_layernorm: norm("post_feedforward_layernorm")?,
            own_input: (gemma.per_layer_size > 0).then(|| InputGate::new(gemma, &vb)).transpose()?,
            scalar: match gemma.generation {
                Generation::Third => 1.0,
                Generation::Fourth => {
                    vb.get(1, "layer_scalar")?.to_dtype(DType::F32)?.get(0)?.to_scalar::<f32>()?.into()
                }
            },
            is_shared: gemma.blocks.iter().any(|block| block.source == Some(index)),
        })
    }

    /// From the state, its own input if it has one and any keys and values of another block, to the state and any of its own.
    fn forward(&self, inputs: &[Tensor], pass: &Pass) -> Result<Vec<Tensor>> {
        let (x, given) = (&inputs[0], &inputs[1 + usize::from(self.own_input.is_some())..]);
        let normed = self.input_layernorm.forward(x)?;
        let keys_and_values = match &self.self_attn.own {
            Some(own) => own.forward(&normed, self.self_attn.head_dim)?,
            None => given.to_vec(),
        };
        let x = ops::add(
            x,
            &self.post_attention_layernorm.forward(&self.self_attn.forward(&normed, &keys_and_values, pass)?)?,
        )?;
        let fed = self.mlp.forward(&self.pre_feedforward_layernorm.forward(&x)?)?;
        let mut x = ops::add(&x, &self.post_feedforward_layernorm.forward(&fed)?)?;
        if let Some(gate) = &self.own_input {
            x = ops::add(&x, &gate.forward(&x, &inputs[1])?)?;
        }
        if self.scalar != 1.0 {
            x = (x * self.scalar)?;
        }
        Ok([x].into_iter().chain(keys_and_values.into_iter().filter(|_| self.is_shared)).collect())
    }
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct InputGate {
    gate: Linear,
    projection: Linear,
    norm: RmsNorm,
    activation: Activation,
}

#[replace_layer_fields]
impl InputGate {
    fn new(gemma: &GemmaConfig, vb: &VarBuilder) -> Result<Self> {
        let Config { hidden_size, activation, .. } = gemma.config;
        Ok(Self {
            gate: linear_no_bias(hidden_size, gemma.per_layer_size, vb.pp("per_layer_input_gate"))?,
            projection: linear_no_bias(gemma.per_layer_size, hidden_size, vb.pp("per_layer_projection"))?,
            norm: norm(hidden_size, gemma, vb.pp("post_per_layer_input_norm"))?,
            activation,
        })
    }

    fn forward(&self, x: &Tensor, input: &Tensor) -> Result<Tensor> {
        self.norm.forward(&self.projection.forward(&ops::gated(&self.gate.forward(x)?, input, self.activation)?)?)
    }
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct SelfAttention {
    q_proj: Linear,
    q_norm: RmsNorm,
    own: Option<KeysAndValues>,
    o_proj: Linear,
    /// It has no mask if it sees whole images.
    attention: Attention,
    window: Option<usize>,
    sees_whole_images: bool,
    source: Option<usize>,
    head_dim: usize,
    index: usize,
}

#[replace_layer_fields]
impl SelfAttention {
    fn new(index: usize, gemma: &GemmaConfig, vb: VarBuilder) -> Result<Self> {
        let (Config { hidden_size, heads, attention_dropout, .. }, block) = (&gemma.config, &gemma.blocks[index]);
        let &BlockConfig { is_sliding, head_dim, kv_heads, source, .. } = block;
        let attention =
            Attention::new(*heads, kv_heads, head_dim).scale(gemma.attention_scale).dropout(*attention_dropout);
        let attention = attention.rope(gemma.ropes[usize::from(is_sliding)].build());
        let (window, sees_whole_images) = (is_sliding.then_some(gemma.window), gemma.sees_whole_images(block));
        let attention = match (gemma.is_bidirectional, sees_whole_images) {
            // Half of the window lies on each side.
            (true, _) => attention.window(window.map_or(usize::MAX, |window| window / 2 + 1)),
            (_, true) => attention,
            _ => attention.causal().window(window.unwrap_or(usize::MAX)),
        };
        Ok(Self {
            q_proj: linear_b(*hidden_size, heads * head_dim, gemma.attention_bias, vb.pp("q_proj"))?,
            q_norm: norm(head_dim, gemma, vb.pp("q_norm"))?,
            own: source.is_none().then(|| KeysAndValues::new(gemma, block, &vb)).transpose()?,
            o_proj: linear_b(heads * head_dim, *hidden_size, gemma.attention_bias, vb.pp("o_proj"))?,
            attention,
            window,
            sees_whole_images: sees_whole_images && !gemma.is_bidirectional,
            source,
            head_dim,
            index,
        })
    }

    fn forward(&self, x: &Tensor, keys_and_values: &[Tensor], pass: &Pass) -> Result<Tensor> {
        let q = norm_heads(&self.q_proj.forward(x)?, self.head_dim, &self.q_norm)?;
        let (k, v) = (&keys_and_values[0], &keys_and_values[1]);
        self.o_proj.forward(&if self.sees_whole_images {
            pass.attend_with_images(&self.attention, self.window, self.index, [&q, k, v])?
        } else {
            pass.attend(&self.attention, self.index, &q, k, v)?
        })
    }
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct KeysAndValues {
    k_proj: Linear,
    k_norm: RmsNorm,
    v_proj: Option<Linear>,
    /// Gemma 4 normalises the values too, with no gain of their own.
    ones: Option<Tensor>,
}

#[replace_layer_fields]
impl KeysAndValues {
    fn new(gemma: &GemmaConfig, block: &BlockConfig, vb: &VarBuilder) -> Result<Self> {
        let project = |name| {
            linear_b(gemma.config.hidden_size, block.kv_heads * block.head_dim, gemma.attention_bias, vb.pp(name))
        };
        Ok(Self {
            k_proj: project("k_proj")?,
            k_norm: norm(block.head_dim, gemma, vb.pp("k_norm"))?,
            v_proj: (!block.keys_are_values).then(|| project("v_proj")).transpose()?,
            ones: (gemma.generation == Generation::Fourth)
                .then(|| Tensor::ones(block.head_dim, vb.dtype(), vb.device()))
                .transpose()?,
        })
    }

    fn forward(&self, x: &Tensor, head_dim: usize) -> Result<Vec<Tensor>> {
        let k = self.k_proj.forward(x)?;
        let mut v = self.v_proj.as_ref().map_or_else(|| Ok(k.clone()), |v_proj| v_proj.forward(x))?;
        if let Some(ones) = &self.ones {
            v = norm_heads(&v, head_dim, &|v: &Tensor| ops::rms_norm(v, ones, self.k_norm.eps() as f32))?;
        }
        Ok(vec![norm_heads(&k, head_dim, &self.k_norm)?, v])
    }
}
