//! The settings that llama.cpp reads of every vision tower.

use candle_nn::Activation;
use lora_core::Result;
use lora_core::export::GgufLayout;
use lora_core::vision::Preprocessor;

#[derive(Debug, Clone, Copy)]
pub(crate) struct TowerSizes {
    pub(crate) image_size: usize,
    pub(crate) patch_size: usize,
    pub(crate) hidden_size: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) depth: usize,
    pub(crate) heads: usize,
    pub(crate) eps: f64,
    pub(crate) activation: Activation,
}

impl TowerSizes {
    /// Adds them to the `projector` of a decoder that is `width` wide.
    pub(crate) fn added_to(
        &self,
        projector: GgufLayout,
        preprocessor: &Preprocessor,
        width: usize,
    ) -> Result<GgufLayout> {
        let [means, deviations] = preprocessor.statistics()?;
        Ok(projector
            .require(self.activation == Activation::NewGelu, "llama.cpp lacks its tower's activation")
            .flag("use_gelu", true)
            .size("vision.image_size", self.image_size)
            .size("vision.patch_size", self.patch_size)
            .size("vision.embedding_length", self.hidden_size)
            .size("vision.feed_forward_length", self.intermediate_size)
            .size("vision.projection_dim", width)
            .size("vision.block_count", self.depth)
            .size("vision.attention.head_count", self.heads)
            .number("vision.attention.layer_norm_epsilon", self.eps)
            .numbers("vision.image_mean", means)
            .numbers("vision.image_std", deviations))
    }
}
