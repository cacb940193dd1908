//! GPT-2.

use candle_core::{D, Module, Result, Tensor};
use candle_nn::{Activation, Embedding, LayerNorm, Linear, VarBuilder, embedding, layer_norm, linear};
use lora_core::checkpoint::Checkpoint;
use lora_core::export::{GgufLayer, GgufLayout};
use lora_core::ops::{self, Attention};
use lora_core::prelude::*;
use lora_core::{Adapted, Loader, Model};

use crate::head::{finish_decoder, lm_head};
use crate::settings::Settings;
use crate::tensors::{has_all, may_be, with_prefix};

const PREFIX: &str = "transformer.";

/// GPT-2 and DistilGPT2.
#[derive(Debug)]
#[non_exhaustive]
pub struct Gpt2;

#[architecture(id = "gpt2")]
impl Architecture for Gpt2 {
    fn detect(checkpoint: &Checkpoint) -> bool {
        let tensors: [(&str, &[&str]); 4] = [
            ("wte.weight", &["vocab", "hidden"]),
            ("wpe.weight", &["positions", "hidden"]),
            ("h.0.attn.c_attn.weight", &["hidden", "qkv"]),
            ("h.0.mlp.c_fc.weight", &["hidden", "inner"]),
        ];
        may_be(checkpoint, "gpt2") && has_all(checkpoint, PREFIX, &tensors)
    }

    fn load(loader: &mut Loader) -> lora_core::Result<Model> {
        let config = Config::read(loader)?;
        loader.transposing_var_builder(|name| name.starts_with("transformer.h."));
        if loader.wants_text()? {
            loader.gguf(config.gguf_layout());
        }
        finish_decoder(loader, ("transformer", config.hidden_size), |score, vb| Decoder::new(&config, score, vb))
    }

    fn from_gguf(file: &Checkpoint) -> lora_core::Result<Option<(serde_json::Value, GgufLayout)>> {
        if file.gguf_architecture() != Some("gpt2") {
            return Ok(None);
        }
        let settings = Settings(file);
        let config = serde_json::json!({
            "model_type": "gpt2",
            "n_layer": settings.size("block_count")?,
            "n_head": settings.size("attention.head_count")?,
            "n_inner": settings.size("feed_forward_length")?,
            "layer_norm_epsilon": settings.positive("attention.layer_norm_epsilon", None)?,
        });
        Ok(Some((config, gguf_layers())))
    }

    fn unknown_settings(checkpoint: &Checkpoint) -> Vec<String> {
        Settings(checkpoint).unknown(&["model_type", "n_head"], &["activation_function", "layer_norm_epsilon"])
    }

    fn tensor_name(stored: &str) -> String {
        with_prefix(stored, PREFIX, &["wte", "wpe", "h", "ln_f"])
    }
}

struct Config {
    vocab_size: usize,
    context_len: usize,
    hidden_size: usize,
    inner_size: usize,
    depth: usize,
    heads: usize,
    eps: f64,
    activation: Activation,
    scale_by_head_dim: bool,
    scale_by_layer: bool,
    tie_word_embeddings: bool,
    embedding_dropout: f64,
    attention_dropout: f64,
    residual_dropout: f64,
}

impl Config {
    fn read(loader: &Loader) -> lora_core::Result<Self> {
        let settings = Settings(loader.checkpoint());
        settings.only_decoder_heads()?;
        settings.only("is_causal", true)?;
        settings.only("add_cross_attention", false)?;
        settings.only("pruned_heads", serde_json::Map::new())?;
        let hidden_size = settings.size_from("n_embd", "transformer.wte.weight", 1)?;
        Ok(Self {
            vocab_size: settings.size_from("vocab_size", "transformer.wte.weight", 0)?,
            context_len: settings.size_from("n_positions", "transformer.wpe.weight", 0)?,
            hidden_size,
            inner_size: settings.size_from("n_inner", "transformer.h.0.mlp.c_fc.weight", 1)?,
            depth: settings.depth("n_layer", "transformer.h", "mlp.c_fc.weight")?,
            heads: settings.divisor("n_head", hidden_size)?,
            eps: settings.positive("layer_norm_epsilon", 1e-5)?,
            activation: settings.activation("activation_function", Activation::NewGelu)?,
            scale_by_head_dim: settings.flag("scale_attn_weights", true)?,
            scale_by_layer: settings.flag("scale_attn_by_inverse_layer_idx", false)?,
            tie_word_embeddings: settings.flag("tie_word_embeddings", true)?,
            embedding_dropout: loader.dropout("embd_pdrop", 0.1)?,
            attention_dropout: loader.dropout("attn_pdrop", 0.1)?,
            residual_dropout: loader.dropout("resid_pdrop", 0.1)?,
        })
    }

    fn gguf_layout(&self) -> GgufLayout {
        gguf_layers()
            .require(
                self.activation == Activation::NewGelu,
                "activation_function is not \"gelu_new\", which llama.cpp always uses",
            )
            .require(self.scale_by_head_dim, "scale_attn_weights is false, but llama.cpp always uses true")
            .require(!self.scale_by_layer, "scale_attn_by_inverse_layer_idx is true, but llama.cpp always uses false")
            .size("embedding_length", self.hidden_size)
            .size("context_length", self.context_len)
            .size("block_count", self.depth)
            .size("feed_forward_length", self.inner_size)
            .size("attention.head_count", self.heads)
            .size("attention.head_count_kv", self.heads)
            .number("attention.layer_norm_epsilon", self.eps)
    }
}

fn gguf_layers() -> GgufLayout {
    let with_bias = |name| GgufLayer::new(name).takes_bias(true);
    GgufLayout::new("gpt2")
        .layer("transformer.wte", GgufLayer::new("token_embd"))
        .layer("transformer.wpe", GgufLayer::new("position_embd").read_directly())
        .layer("transformer.h.*.ln_1", with_bias("blk.*.attn_norm"))
        .layer("transformer.h.*.attn.c_attn", with_bias("blk.*.attn_qkv"))
        .layer("transformer.h.*.attn.c_proj", with_bias("blk.*.attn_output"))
        .layer("transformer.h.*.ln_2", with_bias("blk.*.ffn_norm"))
        .layer("transformer.h.*.mlp.c_fc", with_bias("blk.*.ffn_up"))
        .layer("transformer.h.*.mlp.c_proj", with_bias("blk.*.ffn_down"))
        .layer("transformer.ln_f", with_bias("output_norm"))
        .layer("lm_head", GgufLayer::new("output"))
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Decoder {
    #[lora(rename = "transformer.wte")]
    tokens: Embedding,
    #[lora(rename = "transformer.wpe")]
    positions: Embedding,
    #[lora(rename = "transformer.h")]
    blocks: Vec<Block>,
    #[lora(rename = "transformer.ln_f")]
    norm: LayerNorm,
    lm_head: Linear,
    context_len: usize,
    dropout: f64,
}

#[replace_layer_fields]
impl Decoder {
    fn new(config: &Config, score: Option<candle_nn::Linear>, vb: VarBuilder) -> Result<Self> {
        let body = vb.pp("transformer");
        let tokens = embedding(config.vocab_size, config.hidden_size, body.pp("wte"))?;
        let lm_head = score.map_or_else(|| lm_head(&tokens, config.tie_word_embeddings, vb.pp("lm_head")), Ok)?;
        let block = |index| Block::new(index, config, body.pp("h").pp(index));
        Ok(Self {
            tokens,
            positions: embedding(config.context_len, config.hidden_size, body.pp("wpe"))?,
            blocks: (0..config.depth).map(block).collect::<Result<_>>()?,
            norm: layer_norm(config.hidden_size, config.eps, body.pp("ln_f"))?,
            lm_head,
            context_len: config.context_len,
            dropout: config.embedding_dropout,
        })
    }
}

impl CausalLm for Decoder {
    #[shapes(ids = [tokens])]
    fn hidden_states(&self, ids: &Tensor, pass: &Pass) -> Result<Tensor> {
        let positions = pass.positions(ids.dim(0)?, ids.device())?;
        let mut x = pass.dropout(&(self.tokens.forward(ids)? + self.positions.forward(&positions)?)?, self.dropout)?;
        for block in &self.blocks {
            x = pass.block(block, &x, Block::forward)?;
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

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Block {
    ln_1: LayerNorm,
    #[lora(rename = "attn.c_attn")]
    qkv: Linear,
    #[lora(rename = "attn.c_proj")]
    attention_output: Linear,
    ln_2: LayerNorm,
    #[lora(rename = "mlp.c_fc")]
    up: Linear,
    #[lora(rename = "mlp.c_proj")]
    down: Linear,
    attention: Attention,
    activation: Activation,
    index: usize,
    is_last: bool,
    dropout: f64,
}

#[replace_layer_fields]
impl Block {
    fn new(index: usize, config: &Config, vb: VarBuilder) -> Result<Self> {
        let &Config { hidden_size, inner_size, heads, eps, .. } = config;
        let head_dim = hidden_size / heads;
        let by_head_dim = if config.scale_by_head_dim { (head_dim as f64).sqrt() } else { 1.0 };
        let by_layer = if config.scale_by_layer { (index + 1) as f64 } else { 1.0 };
        Ok(Self {
            ln_1: layer_norm(hidden_size, eps, vb.pp("ln_1"))?,
            qkv: linear(hidden_size, 3 * hidden_size, vb.pp("attn.c_attn"))?,
            attention_output: linear(hidden_size, hidden_size, vb.pp("attn.c_proj"))?,
            ln_2: layer_norm(hidden_size, eps, vb.pp("ln_2"))?,
            up: linear(hidden_size, inner_size, vb.pp("mlp.c_fc"))?,
            down: linear(inner_size, hidden_size, vb.pp("mlp.c_proj"))?,
            attention: Attention::new(heads, heads, head_dim)
                .causal()
                .scale(1.0 / (by_head_dim * by_layer))
                .dropout(config.attention_dropout),
            activation: config.activation,
            index,
            is_last: index + 1 == config.depth,
            dropout: config.residual_dropout,
        })
    }

    fn forward(&self, x: &Tensor, pass: &Pass) -> Result<Tensor> {
        let qkv = self.qkv.forward(&self.ln_1.forward(x)?)?.chunk(3, D::Minus1)?;
        let attended = pass.attend(&self.attention, self.index, &qkv[0], &qkv[1], &qkv[2])?;
        // Past the last attention, only the tokens that the head reads matter.
        let needed = |x: &Tensor| if self.is_last { pass.scored_tokens(x) } else { Ok(x.clone()) };
        let add = |x: &Tensor, change: Tensor| ops::add(x, &pass.dropout(&change, self.dropout)?);
        let x = add(&needed(x)?, self.attention_output.forward(&needed(&attended)?)?)?;
        let inner = ops::activate(&self.up.forward(&self.ln_2.forward(&x)?)?, self.activation)?;
        add(&x, self.down.forward(&inner)?)
    }
}
