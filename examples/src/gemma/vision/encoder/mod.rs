//! Gemma 4's vision transformer, whose blocks are much like those of its text.

mod gguf;

use candle_core::{DType, Module, Result, Tensor};
use candle_nn::{Activation, Linear, RmsNorm, VarBuilder, linear_no_bias, rms_norm};
use lora_core::Loader;
use lora_core::ops::{self, Attention, Packing};
use lora_core::prelude::*;

use super::positions::Positions;
use crate::decoder::norm_heads;
use crate::patches::{axial_angles, axial_theta, patches, places, squares};
use crate::settings::Settings;

const PREFIX: &str = "model.vision_tower";
const POSITIONS: &str = "model.vision_tower.patch_embedder.position_embedding_table";

#[derive(Debug, Clone, Copy)]
pub(super) struct Config {
    pub(super) hidden_size: usize,
    intermediate_size: usize,
    depth: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    patch_size: usize,
    /// A square of patches with this side becomes one token.
    pooling: usize,
    positions: usize,
    eps: f64,
    theta: f64,
    activation: Activation,
    is_clipped: bool,
    is_standardized: bool,
}

impl Config {
    pub(super) fn read(settings: Settings, patch_size: usize, pooling: usize, eps: f64) -> lora_core::Result<Self> {
        let blocks = format!("{PREFIX}.encoder.layers");
        let (heads, head_dim) = (settings.size_or("vision_config.num_attention_heads", 12)?, "vision_config.head_dim");
        let kv_heads = settings.size_or("vision_config.num_key_value_heads", 12)?;
        if !heads.is_multiple_of(kv_heads) {
            let message = format!("is {kv_heads}, which does not divide the {heads} attention heads");
            return Err(settings.0.setting_error("vision_config.num_key_value_heads", message));
        }
        Ok(Self {
            hidden_size: settings.size_from("vision_config.hidden_size", POSITIONS, 2)?,
            intermediate_size: settings.size_or("vision_config.intermediate_size", 3072)?,
            depth: settings.depth("vision_config.num_hidden_layers", &blocks, "input_layernorm.weight")?,
            heads,
            kv_heads,
            head_dim: match settings.size_or(head_dim, 64)? {
                size if size.is_multiple_of(4) => size,
                size => return Err(settings.0.setting_error(head_dim, format!("is {size}, not a multiple of 4"))),
            },
            patch_size,
            pooling,
            positions: settings.size_from("vision_config.position_embedding_size", POSITIONS, 1)?,
            eps,
            theta: axial_theta(settings, 100.0)?,
            activation: settings.activation("vision_config.hidden_activation", Activation::NewGelu)?,
            is_clipped: settings.flag("vision_config.use_clipped_linears", false)?,
            is_standardized: settings.flag("vision_config.standardize", false)?,
        })
    }
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
pub(super) struct Encoder {
    input_proj: Linear,
    #[lora(skip)]
    positions: Positions,
    layers: Vec<Block>,
    /// What is taken from the output, and what that is then multiplied by.
    #[lora(skip)]
    standard: Option<[Tensor; 2]>,
    #[lora(skip)]
    config: Config,
}

#[replace_layer_fields]
impl Encoder {
    pub(super) fn load(loader: &Loader, config: &Config) -> lora_core::Result<Self> {
        let (&Config { hidden_size, patch_size, .. }, vb) = (config, loader.var_builder().pp(PREFIX));
        let frozen = |name| loader.frozen_var_builder().pp(PREFIX).to_dtype(DType::F32).get(hidden_size, name);
        let standard = || Result::Ok([frozen("std_bias")?, frozen("std_scale")?]);
        let block = |index| Block::load(loader, config, &vb.pp("encoder.layers").pp(index));
        Ok(Self {
            input_proj: linear_no_bias(3 * patch_size * patch_size, hidden_size, vb.pp("patch_embedder.input_proj"))?,
            positions: Positions::load(loader, POSITIONS, [2, config.positions, hidden_size], 0)?,
            layers: (0..config.depth).map(block).collect::<Result<_>>()?,
            standard: config.is_standardized.then(standard).transpose()?,
            config: *config,
        })
    }

    pub(super) fn dtype(&self) -> DType {
        self.positions.dtype
    }

    pub(super) fn most_tokens_across(&self) -> usize {
        self.positions.count / self.config.pooling
    }

    /// `[tokens, hidden]` in f32, for `pixels` of `[3, height, width]` that lie from 0 to 1.
    pub(super) fn forward(&self, pixels: &Tensor, pass: &Pass) -> Result<Tensor> {
        let Config { hidden_size, head_dim, patch_size, pooling, theta, .. } = self.config;
        let (patches, grid) = patches(&pixels.affine(2.0, -1.0)?, patch_size)?;
        let positions = self.positions.of(grid)?;
        let patches = patches.permute((0, 2, 3, 1))?.flatten_from(1)?.to_device(positions.device())?;
        let x = ops::add(&self.input_proj.forward(&patches.to_dtype(self.dtype())?)?, &positions)?;
        let angles = axial_angles(places(grid), head_dim, theta);
        let pass = pass.packed(Packing::new([x.dim(0)?])).with_angles(&angles, [2, head_dim / 4], x.device())?;
        let x = self.layers.iter().try_fold(x, |x, block| pass.block(block, &x, Block::forward))?;
        let pooled = (squares(&x.to_dtype(DType::F32)?, grid, pooling)?.mean(1)? * (hidden_size as f64).sqrt())?;
        match &self.standard {
            Some([bias, scale]) => pooled.broadcast_sub(bias)?.broadcast_mul(scale),
            None => Ok(pooled),
        }
    }
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Block {
    input_layernorm: RmsNorm,
    q_proj: Clipped,
    k_proj: Clipped,
    v_proj: Clipped,
    o_proj: Clipped,
    q_norm: RmsNorm,
    k_norm: RmsNorm,
    /// The values are normalised too, with no gain of their own.
    ones: Tensor,
    post_attention_layernorm: RmsNorm,
    pre_feedforward_layernorm: RmsNorm,
    gate_proj: Clipped,
    up_proj: Clipped,
    down_proj: Clipped,
    post_feedforward_layernorm: RmsNorm,
    attention: Attention,
    activation: Activation,
}

#[replace_layer_fields]
impl Block {
    fn load(loader: &Loader, config: &Config, vb: &VarBuilder) -> Result<Self> {
        let &Config { hidden_size, intermediate_size, heads, kv_heads, head_dim, eps, activation, .. } = config;
        let linear = |inputs, outputs, name| Clipped::load(loader, config, [inputs, outputs], &vb.pp(name));
        let norm = |size, name| rms_norm(size, eps, vb.pp(name));
        Ok(Self {
            input_layernorm: norm(hidden_size, "input_layernorm")?,
            q_proj: linear(hidden_size, heads * head_dim, "self_attn.q_proj")?,
            k_proj: linear(hidden_size, kv_heads * head_dim, "self_attn.k_proj")?,
            v_proj: linear(hidden_size, kv_heads * head_dim, "self_attn.v_proj")?,
            o_proj: linear(heads * head_dim, hidden_size, "self_attn.o_proj")?,
            q_norm: norm(head_dim, "self_attn.q_norm")?,
            k_norm: norm(head_dim, "self_attn.k_norm")?,
            ones: Tensor::ones(head_dim, vb.dtype(), vb.device())?,
            post_attention_layernorm: norm(hidden_size, "post_attention_layernorm")?,
            pre_feedforward_layernorm: norm(hidden_size, "pre_feedforward_layernorm")?,
            gate_proj: linear(hidden_size, intermediate_size, "mlp.gate_proj")?,
            up_proj: linear(hidden_size, intermediate_size, "mlp.up_proj")?,
            down_proj: linear(intermediate_size, hidden_size, "mlp.down_proj")?,
            post_feedforward_layernorm: norm(hidden_size, "post_feedforward_layernorm")?,
            attention: Attention::new(heads, kv_heads, head_dim).scale(1.0),
            activation,
        })
    }

    fn forward(&self, x: &Tensor, pass: &Pass) -> Result<Tensor> {
        let (normed, head_dim) = (self.input_layernorm.forward(x)?, self.ones.elem_count());
        let [q, k] = [(&self.q_proj, &self.q_norm), (&self.k_proj, &self.k_norm)]
            .map(|(layer, norm)| pass.rotated(&norm_heads(&layer.forward(&normed)?, head_dim, norm)?, head_dim));
        let v_norm = |v: &Tensor| ops::rms_norm(v, &self.ones, self.k_norm.eps() as f32);
        let v = norm_heads(&self.v_proj.forward(&normed)?, head_dim, &v_norm)?;
        let attended = self.o_proj.forward(&pass.attend(&self.attention, 0, &q?, &k?, &v)?)?;
        let x = ops::add(x, &self.post_attention_layernorm.forward(&attended)?)?;
        let normed = self.pre_feedforward_layernorm.forward(&x)?;
        let inner = ops::gated(&self.gate_proj.forward(&normed)?, &self.up_proj.forward(&normed)?, self.activation)?;
        ops::add(&x, &self.post_feedforward_layernorm.forward(&self.down_proj.forward(&inner)?)?)
    }
}

/// A linear layer whose input and output may each be held within bounds.
#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Clipped {
    linear: Linear,
    #[lora(skip)]
    bounds: Option<[[f32; 2]; 2]>,
}

#[replace_layer_fields]
impl Clipped {
    fn load(loader: &Loader, config: &Config, [inputs, outputs]: [usize; 2], vb: &VarBuilder) -> Result<Self> {
        let bound = |name| {
            let name = format!("{}.{name}", vb.prefix());
            // A builder refuses infinite values, which is how transformers saves a bound that was never set.
            let read = loader.frozen_var_builder().to_dtype(DType::F32).get_unchecked(&name);
            read.or_else(|_| loader.checkpoint().tensor(&name))?.to_dtype(DType::F32)?.reshape(())?.to_scalar::<f32>()
        };
        let bounds =
            || Result::Ok([[bound("input_min")?, bound("input_max")?], [bound("output_min")?, bound("output_max")?]]);
        Ok(Self {
            linear: linear_no_bias(inputs, outputs, vb.pp("linear"))?,
            bounds: config.is_clipped.then(bounds).transpose()?,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let Some([input, output]) = self.bounds else { return self.linear.forward(x) };
        ops::clamp(&self.linear.forward(&ops::clamp(x, input[0], input[1])?)?, output[0], output[1])
    }
}
