//! What the decoders that descend from Llama share.

mod config;
pub(crate) mod gguf;
mod mixture;
mod mlp;
mod projector;
mod rope;
mod seeing;
pub(crate) mod towers;

use candle_core::{Module, Result, Tensor};

pub(crate) use self::config::{Config, Usual};
pub(crate) use self::mixture::{Mixture, MixtureConfig};
pub(crate) use self::mlp::Mlp;
pub(crate) use self::projector::TowerSizes;
pub(crate) use self::rope::{RopeConfig, RopeKeys};
pub(crate) use self::seeing::finish_seeing;

/// Normalises each head of `x`, `[tokens, heads · head_dim]`, by itself.
pub(crate) fn norm_heads(x: &Tensor, head_dim: usize, norm: &impl Module) -> Result<Tensor> {
    norm.forward(&x.reshape(((), head_dim))?)?.reshape(x.shape())
}
