//! What the unified models of Gemma 4 have in the place of a tower: each square of pixels becomes a token by itself.

use candle_core::{DType, Module, Result, Tensor};
use candle_nn::{LayerNorm, Linear, layer_norm, linear};
use lora_core::prelude::*;
use lora_core::{Loader, ops};

use super::positions::Positions;
use crate::decoder::towers::Moved;
use crate::patches::patches;
use crate::settings::Settings;

pub(super) const MODULE: Moved = Moved { path: "model.embed_vision", earlier: &["model.vision_embedder"] };
const EPS: f64 = 1e-5;

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
pub(super) struct Embedder {
    patch_ln1: LayerNorm,
    patch_dense: Linear,
    patch_ln2: LayerNorm,
    #[lora(skip)]
    positions: Positions,
    pos_norm: LayerNorm,
    side: usize,
}

#[replace_layer_fields]
impl Embedder {
    pub(super) fn load(loader: &Loader, side: usize) -> lora_core::Result<Self> {
        let settings = Settings(loader.checkpoint());
        let stored = MODULE.stored(settings.0, "pos_embedding").unwrap_or(MODULE.path);
        let (table, vb) = (format!("{stored}.pos_embedding"), loader.var_builder_moved(stored, MODULE.path));
        let width = settings.size_from("vision_config.mm_embed_dim", &table, 2)?;
        let (count, pixels) = (settings.size_from("vision_config.mm_posemb_size", &table, 0)?, 3 * side * side);
        Ok(Self {
            patch_ln1: layer_norm(pixels, EPS, vb.pp("patch_ln1"))?,
            patch_dense: linear(pixels, width, vb.pp("patch_dense"))?,
            patch_ln2: layer_norm(width, EPS, vb.pp("patch_ln2"))?,
            positions: Positions::load(loader, &table, [count, 2, width], 1)?,
            pos_norm: layer_norm(width, EPS, vb.pp("pos_norm"))?,
            side,
        })
    }

    pub(super) fn width(&self) -> usize {
        self.pos_norm.weight().elem_count()
    }

    pub(super) fn dtype(&self) -> DType {
        self.positions.dtype
    }

    pub(super) fn most_tokens_across(&self) -> usize {
        self.positions.count
    }

    /// `[tokens, width]`, for `pixels` of `[3, height, width]`.
    pub(super) fn forward(&self, pixels: &Tensor) -> Result<Tensor> {
        let (patches, grid) = patches(pixels, self.side)?;
        let positions = self.positions.of(grid)?;
        let patches = patches.permute((0, 2, 3, 1))?.flatten_from(1)?.to_device(positions.device())?;
        let x = self.patch_dense.forward(&self.patch_ln1.forward(&patches.to_dtype(self.dtype())?)?)?;
        self.pos_norm.forward(&ops::add(&self.patch_ln2.forward(&x)?, &positions)?)
    }
}
