//! The Vision Transformer, as an image classifier.
//!
//! Layers have their paths of transformers 5, which is what PEFT expects in an adapter. Tensors have their names of
//! transformers 4, which checkpoints still use.

mod architecture;

use candle_core::{Module, Result, Tensor};
use candle_nn::{
    Activation, Conv2d, Conv2dConfig, LayerNorm, Linear, VarBuilder, conv2d, layer_norm, linear, linear_b,
};
use lora_core::ops::{self, Attention, Packing};
use lora_core::prelude::*;

pub use self::architecture::Vit;

struct Config {
    channels: usize,
    height: usize,
    width: usize,
    patch_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    depth: usize,
    heads: usize,
    qkv_bias: bool,
    eps: f64,
    activation: Activation,
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Classifier {
    #[lora(rename = "vit.embeddings")]
    embeddings: Embeddings,
    #[lora(rename = "vit.layers")]
    blocks: Vec<Block>,
    #[lora(rename = "vit.layernorm")]
    norm: LayerNorm,
    classifier: Linear,
}

#[replace_layer_fields]
impl Classifier {
    fn new(config: &Config, classifier: Linear, vb: VarBuilder) -> Result<Self> {
        let block = |index| Block::new(index, config, vb.pp("encoder.layer").pp(index));
        Ok(Self {
            embeddings: Embeddings::new(config, vb.pp("embeddings"))?,
            blocks: (0..config.depth).map(block).collect::<Result<_>>()?,
            norm: layer_norm(config.hidden_size, config.eps, vb.pp("layernorm"))?,
            classifier,
        })
    }
}

impl ImageClassifier for Classifier {
    fn logits(&self, pixels: &Tensor, pass: &Pass) -> Result<Tensor> {
        let x = self.embeddings.forward(pixels)?;
        let (images, tokens, _) = x.dims3()?;
        let pass = pass.packed(Packing::new(vec![tokens; images]));
        let mut x = x.flatten_to(1)?;
        for block in &self.blocks {
            x = pass.block(block, &x, Block::forward)?;
        }
        self.classifier.forward(&self.norm.forward(&x)?)
    }
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Embeddings {
    #[lora(rename = "patch_embeddings.projection")]
    projection: Conv2d,
    cls_token: Tensor,
    positions: Tensor,
    channels: usize,
    height: usize,
    width: usize,
}

#[replace_layer_fields]
impl Embeddings {
    fn new(config: &Config, vb: VarBuilder) -> Result<Self> {
        let &Config { channels, height, width, patch_size, hidden_size, .. } = config;
        let patches = (height / patch_size) * (width / patch_size);
        let strided = Conv2dConfig { stride: patch_size, ..Conv2dConfig::default() };
        Ok(Self {
            projection: conv2d(channels, hidden_size, patch_size, strided, vb.pp("patch_embeddings.projection"))?,
            cls_token: vb.get((1, 1, hidden_size), "cls_token")?,
            positions: vb.get((1, patches + 1, hidden_size), "position_embeddings")?,
            channels,
            height,
            width,
        })
    }

    /// `[batch, 1 + patches, hidden]`, with the class token first.
    #[shapes(pixels = [batch, self.channels, self.height, self.width])]
    fn forward(&self, pixels: &Tensor) -> Result<Tensor> {
        let patches = self.projection.forward(&pixels.to_dtype(self.positions.dtype())?)?;
        let patches = patches.flatten_from(2)?.transpose(1, 2)?.contiguous()?;
        let (batch, _, hidden_size) = patches.dims3()?;
        let cls_tokens = self.cls_token.expand((batch, 1, hidden_size))?.contiguous()?;
        Tensor::cat(&[cls_tokens, patches], 1)?.broadcast_add(&self.positions)
    }
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Block {
    layernorm_before: LayerNorm,
    #[lora(rename = "attention.q_proj")]
    query: Linear,
    #[lora(rename = "attention.k_proj")]
    key: Linear,
    #[lora(rename = "attention.v_proj")]
    value: Linear,
    #[lora(rename = "attention.o_proj")]
    attention_output: Linear,
    layernorm_after: LayerNorm,
    #[lora(rename = "mlp.fc1")]
    up: Linear,
    #[lora(rename = "mlp.fc2")]
    down: Linear,
    attention: Attention,
    activation: Activation,
    index: usize,
    is_last: bool,
}

#[replace_layer_fields]
impl Block {
    fn new(index: usize, config: &Config, vb: VarBuilder) -> Result<Self> {
        let &Config { hidden_size, intermediate_size, heads, eps, .. } = config;
        let project = |name| linear_b(hidden_size, hidden_size, config.qkv_bias, vb.pp("attention.attention").pp(name));
        Ok(Self {
            layernorm_before: layer_norm(hidden_size, eps, vb.pp("layernorm_before"))?,
            query: project("query")?,
            key: project("key")?,
            value: project("value")?,
            attention_output: linear(hidden_size, hidden_size, vb.pp("attention.output.dense"))?,
            layernorm_after: layer_norm(hidden_size, eps, vb.pp("layernorm_after"))?,
            up: linear(hidden_size, intermediate_size, vb.pp("intermediate.dense"))?,
            down: linear(intermediate_size, hidden_size, vb.pp("output.dense"))?,
            attention: Attention::new(heads, heads, hidden_size / heads),
            activation: config.activation,
            index,
            is_last: index + 1 == config.depth,
        })
    }

    fn forward(&self, x: &Tensor, pass: &Pass) -> Result<Tensor> {
        // The head reads only the class token, so in the last block the others are just keys and values.
        let needed = |x: &Tensor| if self.is_last { pass.first_tokens(x) } else { Ok(x.clone()) };
        let normed = self.layernorm_before.forward(x)?;
        let q = self.query.forward(&needed(&normed)?)?;
        let (k, v) = (self.key.forward(&normed)?, self.value.forward(&normed)?);
        let attended = match self.is_last {
            true => pass.attend_first(&self.attention, &q, &k, &v)?,
            false => pass.attend(&self.attention, self.index, &q, &k, &v)?,
        };
        let x = ops::add(&needed(x)?, &self.attention_output.forward(&attended)?)?;
        let inner = ops::activate(&self.up.forward(&self.layernorm_after.forward(&x)?)?, self.activation)?;
        ops::add(&x, &self.down.forward(&inner)?)
    }
}
