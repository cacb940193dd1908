//! Differentiable tensor operations.
//!
//! Several of candle's own operations drop their gradient, or get it wrong, without an error. These do not.
//! On f32 CPU tensors each is one fused, threaded and vectorised kernel. On other devices and types each is
//! made of candle operations, with a backward pass of its own. [`check_ops`] compares both with those in [`plain`].
//!
//! # Weights
//!
//! The weight of a linear operation is `[out, in]`, in any float type whatever the input's, or the result of
//! [`quantize`]. The kernels widen it a tile at a time, so it is never copied whole. These functions multiply in
//! f32, and an adapted layer in its [`Precision`].
//!
//! # Environment
//!
//! `CANDLE_NUM_THREADS`, or else `RAYON_NUM_THREADS`, sets the number of threads, as it does for candle.
//! `LORA_KERNELS=avx2` uses nothing newer than that, `portable` no particular instructions, and `plain` the path of
//! other devices.

mod activation;
mod adamw;
mod add;
mod attention;
mod backend;
mod blocks;
mod buffer;
mod cache;
mod check;
mod clamp;
mod conv;
mod cpu;
mod delta;
mod divergence;
mod dora;
mod dropout;
mod ending;
mod experts;
mod flash;
mod formats;
mod graph;
mod head;
mod inbox;
mod lean;
mod linear;
mod loss;
mod mutex;
mod norm;
mod operand;
pub mod plain;
mod pooling;
mod precision;
mod recompute;
mod rope;
mod row_updates;
mod softmax;
mod stack;
mod tape;
mod transpose;
mod weight;

pub use activation::{activate, gated, log_sigmoid};
pub(crate) use adamw::{AdamWStep, adamw_update};
pub use add::add;
pub(crate) use attention::PositionBias;
pub(crate) use attention::QUERIES_AT_ONCE;
pub use attention::{Attention, KvCache, Packing, Rope};
pub(crate) use backend::Backend;
pub(crate) use buffer::{Buffer, copy_of};
pub(crate) use cache::Append;
pub use cache::keep_cache_gradients;
pub(crate) use check::require_sound;
pub use check::{OpCheck, check_ops, instructions};
pub use clamp::clamp;
pub(crate) use conv::{conv_transpose1d, conv_transpose2d};
pub use conv::{conv1d, conv2d};
pub(crate) use conv::{conv1d_in, conv2d_in};
pub(crate) use cpu::{Method, keep_freed_memory};
pub(crate) use delta::DeltaState;
pub use delta::GatedDelta;
pub(crate) use divergence::mean_in_chunks;
pub use divergence::{Divergence, kl_divergence};
pub(crate) use dora::dora_linear;
pub use dropout::{Dropout, dropout};
pub(crate) use experts::expert_linear;
#[doc(hidden)]
pub use flash::{flash_attn, run_flash_attn_cpu};
pub use formats::Quantization;
pub use graph::no_grad;
pub(crate) use graph::{attach, grad_enabled, is_frozen, with_dense_gradient};
pub use linear::{LowRank, linear, lora_linear};
pub(crate) use linear::{linear_in, lora_linear_in};
pub(crate) use loss::{Scoring, capped, chunk_rows, score_head};
pub use loss::{cross_entropy, linear_cross_entropy, linear_log_probs};
pub(crate) use norm::normalize;
pub use norm::{layer_norm, rms_norm};
pub(crate) use pooling::weighted_sums;
pub use precision::Precision;
pub(crate) use precision::{at_own_precision, exactly};
pub(crate) use recompute::recompute;
pub use rope::{rope, rope_i, rope_thd};
pub(crate) use row_updates::linear_with_row_updates;
pub use softmax::{sdpa, softmax_last_dim};
pub(crate) use stack::{stack_bytes, with_deep_stack};
pub(crate) use weight::{Weight, row_slices};
pub use weight::{dense, quantize};
