//! The reference implementation of each fused operation, in ordinary candle operations.
//!
//! Each takes the same arguments as its kernel and gives the same values and gradients, to rounding.

pub use super::activation::{plain_activate as activate, plain_gated as gated};
pub use super::attention::plain_attention as attention;
pub use super::clamp::plain_clamp as clamp;
pub use super::divergence::plain_kl_divergence as kl_divergence;
pub use super::dropout::plain_dropout as dropout;
pub use super::linear::{plain_linear as linear, plain_lora_linear as lora_linear};
pub use super::loss::{
    plain_cross_entropy as cross_entropy, plain_linear_cross_entropy as linear_cross_entropy,
    plain_linear_log_probs as linear_log_probs,
};
pub use super::norm::{plain_layer_norm as layer_norm, plain_rms_norm as rms_norm};
pub use super::rope::{plain_rope as rope, plain_rope_i as rope_i, plain_rope_thd as rope_thd};
pub use super::softmax::plain_softmax_last_dim as softmax_last_dim;
