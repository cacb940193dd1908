//! The vision transformer in plain candle. Without the lines that start with `#[replace_layer_fields` and the derive of
//! `LoraModel`, it is a model for inference alone. It loads as the [Llama](super::llama) beside it does.

use std::collections::BTreeMap;

use candle_core::{IndexOp, Module, Result, Tensor};
use candle_nn::{Conv2d, Conv2dConfig, LayerNorm, Linear, VarBuilder, conv2d, layer_norm, linear};
use lora_core::prelude::*;
use serde::Deserialize;

/// The settings of `config.json`.
#[derive(Debug, Clone, Deserialize)]
pub struct Config {
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    layer_norm_eps: f64,
    image_size: usize,
    patch_size: usize,
    num_channels: usize,
    id2label: BTreeMap<String, String>,
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Block {
    layernorm_before: LayerNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    projection: Linear,
    layernorm_after: LayerNorm,
    intermediate: Linear,
    output: Linear,
    heads: usize,
}

#[replace_layer_fields]
impl Block {
    fn load(config: &Config, vb: VarBuilder) -> Result<Self> {
        let (hidden, wide, eps) = (config.hidden_size, config.intermediate_size, config.layer_norm_eps);
        Ok(Self {
            layernorm_before: layer_norm(hidden, eps, vb.pp("layernorm_before"))?,
            query: linear(hidden, hidden, vb.pp("attention.attention.query"))?,
            key: linear(hidden, hidden, vb.pp("attention.attention.key"))?,
            value: linear(hidden, hidden, vb.pp("attention.attention.value"))?,
            projection: linear(hidden, hidden, vb.pp("attention.output.dense"))?,
            layernorm_after: layer_norm(hidden, eps, vb.pp("layernorm_after"))?,
            intermediate: linear(hidden, wide, vb.pp("intermediate.dense"))?,
            output: linear(wide, hidden, vb.pp("output.dense"))?,
            heads: config.num_attention_heads,
        })
    }

    fn attend(&self, x: &Tensor) -> Result<Tensor> {
        let (batch, patches, _) = x.dims3()?;
        let heads = |x: Tensor| x.reshape((batch, patches, self.heads, ()))?.transpose(1, 2)?.contiguous();
        let (q, k, v) = (heads(self.query.forward(x)?)?, heads(self.key.forward(x)?)?, heads(self.value.forward(x)?)?);
        let scores = (q.matmul(&k.t()?)? / (q.dim(3)? as f64).sqrt())?;
        let mixed = candle_nn::ops::softmax_last_dim(&scores)?.matmul(&v)?;
        self.projection.forward(&mixed.transpose(1, 2)?.flatten_from(2)?)
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = (x + self.attend(&self.layernorm_before.forward(x)?)?)?;
        &x + self.output.forward(&self.intermediate.forward(&self.layernorm_after.forward(&x)?)?.gelu_erf()?)?
    }
}

/// A classifier of images, such as `google/vit-base-patch16-224`.
#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
pub struct Vit {
    patches: Conv2d,
    cls_token: Tensor,
    positions: Tensor,
    layers: Vec<Block>,
    layernorm: LayerNorm,
    classifier: Linear,
}

#[replace_layer_fields]
impl Vit {
    /// Reads a checkpoint of transformers' `ViTForImageClassification`.
    pub fn load(config: &Config, vb: VarBuilder) -> Result<Self> {
        let (hidden, size, embeddings) = (config.hidden_size, config.patch_size, vb.pp("vit.embeddings"));
        let apart = Conv2dConfig { stride: size, ..Conv2dConfig::default() };
        let block = |index| Block::load(config, vb.pp("vit.encoder.layer").pp(index));
        Ok(Self {
            patches: conv2d(config.num_channels, hidden, size, apart, embeddings.pp("patch_embeddings.projection"))?,
            cls_token: embeddings.get((1, 1, hidden), "cls_token")?,
            positions: embeddings
                .get((1, 1 + (config.image_size / size.max(1)).pow(2), hidden), "position_embeddings")?,
            layers: (0..config.num_hidden_layers).map(block).collect::<Result<_>>()?,
            layernorm: layer_norm(hidden, config.layer_norm_eps, vb.pp("vit.layernorm"))?,
            classifier: linear(hidden, config.id2label.len(), vb.pp("classifier"))?,
        })
    }

    /// The logits, `[batch, classes]`, for `pixels`, `[batch, channels, height, width]`.
    pub fn forward(&self, pixels: &Tensor) -> Result<Tensor> {
        let patches = self.patches.forward(pixels)?.flatten_from(2)?.transpose(1, 2)?;
        let tokens = Tensor::cat(&[self.cls_token.repeat((pixels.dim(0)?, 1, 1))?, patches], 1)?;
        let x = self.layers.iter().try_fold(tokens.broadcast_add(&self.positions)?, |x, block| block.forward(&x))?;
        self.classifier.forward(&self.layernorm.forward(&x.i((.., 0))?.contiguous()?)?)
    }
}
