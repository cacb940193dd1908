//! What llama.cpp calls the settings and layers of Qwen3.5's tower.

use lora_core::Result;
use lora_core::export::{GgufLayer, GgufLayout};
use lora_core::vision::Preprocessor;

use super::{Config, EPS, PREFIX, Tower};
use crate::decoder::TowerSizes;

const BLOCK_LAYERS: [(&str, &str); 6] = [
    ("norm1", "ln1"),
    ("attn.qkv", "attn_qkv"),
    ("attn.proj", "attn_out"),
    ("norm2", "ln2"),
    ("mlp.linear_fc1", "ffn_up"),
    ("mlp.linear_fc2", "ffn_down"),
];

impl Tower {
    /// Adds them to the `projector` of a decoder that is `width` wide.
    pub(in crate::qwen3_5::vision) fn for_llama_cpp(
        &self,
        projector: GgufLayout,
        preprocessor: &Preprocessor,
        width: usize,
    ) -> Result<GgufLayout> {
        let config @ Config { hidden_size, intermediate_size, depth, heads, patch_size, activation, .. } = self.config;
        let (image_size, eps) = (config.positions.isqrt() * patch_size, EPS);
        let sizes =
            TowerSizes { image_size, patch_size, hidden_size, intermediate_size, depth, heads, eps, activation };
        let layout = sizes
            .added_to(projector, preprocessor, width)?
            .require(config.theta == 10_000.0, "llama.cpp assumes another rope_theta in its tower")
            .require(
                (config.frames, config.merge_size) == (2, 2),
                "llama.cpp needs temporal_patch_size and spatial_merge_size to be 2",
            )
            .size("vision.spatial_merge_size", config.merge_size)
            .held("v.patch_embd.weight", self.patch_weight.get_on_dim(2, 0)?)
            .held("v.patch_embd.weight.1", self.patch_weight.get_on_dim(2, config.frames - 1)?)
            .held("v.patch_embd.bias", self.patch_bias.clone())
            .layer(&format!("{PREFIX}.pos_embed"), GgufLayer::new("v.position_embd").read_directly());
        Ok(BLOCK_LAYERS.into_iter().fold(layout, |layout, (path, name)| {
            layout.layer(
                &format!("{PREFIX}.blocks.*.{path}"),
                GgufLayer::new(&format!("v.blk.*.{name}")).takes_bias(true),
            )
        }))
    }
}
