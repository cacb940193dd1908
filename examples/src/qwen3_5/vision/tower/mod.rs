//! Qwen3.5's vision transformer.

mod gguf;

use candle_core::{Module, Result, Tensor};
use candle_nn::{Activation, Embedding, LayerNorm, Linear, VarBuilder, embedding, layer_norm, linear};
use lora_core::ops::{self, Attention, Packing};
use lora_core::prelude::*;

use crate::patches::{Grid, axial_angles, axial_theta, patches, places, squares};
use crate::settings::Settings;

pub(super) const PREFIX: &str = "model.visual";
pub(super) const PATCHES: &str = "model.visual.patch_embed.proj.weight";
const PATCH_BIAS: &str = "model.visual.patch_embed.proj.bias";
pub(super) const EPS: f64 = 1e-6;

#[derive(Debug, Clone, Copy)]
pub(super) struct Config {
    pub(super) hidden_size: usize,
    intermediate_size: usize,
    depth: usize,
    heads: usize,
    pub(super) patch_size: usize,
    /// Of a video, that a patch spans.
    frames: usize,
    /// A square of patches with this side becomes one token.
    pub(super) merge_size: usize,
    positions: usize,
    theta: f64,
    activation: Activation,
}

impl Config {
    pub(super) fn read(settings: Settings) -> lora_core::Result<Self> {
        const HEADS: &str = "vision_config.num_heads";
        const MERGE_SIZE: &str = "vision_config.spatial_merge_size";
        let (hidden_size, heads) =
            (settings.size_from("vision_config.hidden_size", PATCHES, 0)?, settings.size_or(HEADS, 16)?);
        if !hidden_size.is_multiple_of(4 * heads) {
            let message = format!("is {heads}, which does not cut {hidden_size} into heads of a multiple of 4");
            return Err(settings.0.setting_error(HEADS, message));
        }
        settings.only("vision_config.in_channels", 3)?;
        Ok(Self {
            hidden_size,
            intermediate_size: settings.size_or("vision_config.intermediate_size", 4304)?,
            depth: settings.depth("vision_config.depth", &format!("{PREFIX}.blocks"), "norm1.weight")?,
            heads,
            patch_size: settings.size_from("vision_config.patch_size", PATCHES, 3)?,
            frames: settings.size_from("vision_config.temporal_patch_size", PATCHES, 2)?,
            merge_size: match settings.size_or(MERGE_SIZE, 2)? {
                size @ ..=64 => size,
                size => return Err(settings.unsupported(MERGE_SIZE, size, "at most 64 is")),
            },
            positions: settings.size_or("vision_config.num_position_embeddings", 2304)?,
            theta: axial_theta(settings, 10_000.0)?,
            activation: settings.activation("vision_config.hidden_act", Activation::NewGelu)?,
        })
    }
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
pub(super) struct Tower {
    /// Of a convolution over frames, which takes no adapter.
    patch_weight: Tensor,
    patch_bias: Tensor,
    pos_embed: Embedding,
    blocks: Vec<Block>,
    #[lora(skip)]
    config: Config,
}

#[replace_layer_fields]
impl Tower {
    pub(super) fn new(config: &Config, vb: &VarBuilder, frozen: &VarBuilder) -> Result<Self> {
        let &Config { hidden_size, frames, patch_size, .. } = config;
        Ok(Self {
            patch_weight: frozen.get((hidden_size, 3, frames, patch_size, patch_size), PATCHES)?,
            patch_bias: frozen.get(hidden_size, PATCH_BIAS)?,
            pos_embed: embedding(config.positions, hidden_size, vb.pp("pos_embed"))?,
            blocks: (0..config.depth)
                .map(|index| Block::new(config, vb.pp("blocks").pp(index)))
                .collect::<Result<_>>()?,
            config: *config,
        })
    }

    /// `[patches, hidden]`, with those of each token together, for `pixels` of `[3, height, width]`.
    pub(super) fn forward(&self, pixels: &Tensor, pass: &Pass) -> Result<Tensor> {
        // An image is each of the frames.
        let (config, weight) = (&self.config, &self.patch_weight.sum(2)?.flatten_from(1)?);
        let ((patches, grid), head_dim) = (patches(pixels, config.patch_size)?, config.hidden_size / config.heads);
        let patches = patches.flatten_from(1)?.to_device(weight.device())?.to_dtype(weight.dtype())?;
        let x = self.with_positions(ops::linear(&patches, weight, Some(&self.patch_bias))?, grid)?;
        let angles = axial_angles(places(grid).map(|[column, row]| [row, column]), head_dim, config.theta);
        let pass = pass.packed(Packing::new([x.dim(0)?])).with_angles(&angles, [1, head_dim / 2], x.device())?;
        let x = self.blocks.iter().try_fold(x, |x, block| pass.block(block, &x, Block::forward))?;
        squares(&x, grid, config.merge_size)?.flatten_to(1)
    }

    /// The embeddings are learnt for one square grid, and stretched bilinearly from corner to corner of this one.
    fn with_positions(&self, x: Tensor, grid: Grid) -> Result<Tensor> {
        let side = self.config.positions.isqrt();
        let tap = |at: usize, count: usize, further: usize| {
            let exact = at as f32 * (side - 1) as f32 / (count - 1).max(1) as f32;
            ((exact as usize + further).min(side - 1), 1.0 - (exact.fract() - further as f32).abs())
        };
        places((2, 2)).try_fold(x, |x, [right, down]| {
            let corner = |[column, row]: [usize; 2]| {
                let (across, along) = (tap(column, grid.0, right), tap(row, grid.1, down));
                ((along.0 * side + across.0) as u32, along.1 * across.1)
            };
            let (rows, weights): (Vec<u32>, Vec<f32>) = places(grid).map(corner).unzip();
            let weights = Tensor::new(weights, x.device())?.to_dtype(x.dtype())?.unsqueeze(1)?;
            ops::add(&x, &self.pos_embed.forward(&Tensor::new(rows, x.device())?)?.broadcast_mul(&weights)?)
        })
    }
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Block {
    norm1: LayerNorm,
    qkv: Linear,
    proj: Linear,
    norm2: LayerNorm,
    linear_fc1: Linear,
    linear_fc2: Linear,
    attention: Attention,
    activation: Activation,
    head_dim: usize,
}

#[replace_layer_fields]
impl Block {
    fn new(config: &Config, vb: VarBuilder) -> Result<Self> {
        let &Config { hidden_size, intermediate_size, heads, activation, .. } = config;
        Ok(Self {
            norm1: layer_norm(hidden_size, EPS, vb.pp("norm1"))?,
            qkv: linear(hidden_size, 3 * hidden_size, vb.pp("attn.qkv"))?,
            proj: linear(hidden_size, hidden_size, vb.pp("attn.proj"))?,
            norm2: layer_norm(hidden_size, EPS, vb.pp("norm2"))?,
            linear_fc1: linear(hidden_size, intermediate_size, vb.pp("mlp.linear_fc1"))?,
            linear_fc2: linear(intermediate_size, hidden_size, vb.pp("mlp.linear_fc2"))?,
            attention: Attention::new(heads, heads, hidden_size / heads),
            activation,
            head_dim: hidden_size / heads,
        })
    }

    fn forward(&self, x: &Tensor, pass: &Pass) -> Result<Tensor> {
        let (all, width) = (self.qkv.forward(&self.norm1.forward(x)?)?, x.dim(1)?);
        let [q, k, v] = [0, 1, 2].map(|part| all.narrow(1, part * width, width)?.contiguous());
        let (q, k) = (pass.rotated(&q?, self.head_dim)?, pass.rotated(&k?, self.head_dim)?);
        let x = ops::add(x, &self.proj.forward(&pass.attend(&self.attention, 0, &q, &k, &v?)?)?)?;
        let inner = ops::activate(&self.linear_fc1.forward(&self.norm2.forward(&x)?)?, self.activation)?;
        ops::add(&x, &self.linear_fc2.forward(&inner)?)
    }
}
