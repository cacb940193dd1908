//! What llama.cpp calls the settings and layers of Gemma 4's tower.

use lora_core::Result;
use lora_core::export::{GgufLayer, GgufLayout};
use lora_core::vision::Preprocessor;

use super::{Config, Encoder, PREFIX};
use crate::decoder::TowerSizes;

const NORMS: [(&str, &str); 6] = [
    ("input_layernorm", "ln1"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "attn_post_norm"),
    ("pre_feedforward_layernorm", "ln2"),
    ("post_feedforward_layernorm", "ffn_post_norm"),
];
const LINEAR: [(&str, &str); 7] = [
    ("self_attn.q_proj.linear", "attn_q"),
    ("self_attn.k_proj.linear", "attn_k"),
    ("self_attn.v_proj.linear", "attn_v"),
    ("self_attn.o_proj.linear", "attn_out"),
    ("mlp.gate_proj.linear", "ffn_gate"),
    ("mlp.up_proj.linear", "ffn_up"),
    ("mlp.down_proj.linear", "ffn_down"),
];

impl Encoder {
    /// Adds them to the `projector` of a decoder that is `width` wide.
    pub(in crate::gemma::vision) fn for_llama_cpp(
        &self,
        projector: GgufLayout,
        preprocessor: &Preprocessor,
        width: usize,
    ) -> Result<GgufLayout> {
        let config @ Config { hidden_size, intermediate_size, depth, heads, patch_size, eps, activation, .. } =
            self.config;
        // llama.cpp wants an image size, and does not use it.
        let image_size = patch_size * config.pooling;
        let sizes =
            TowerSizes { image_size, patch_size, hidden_size, intermediate_size, depth, heads, eps, activation };
        let convolution = GgufLayer::new("v.patch_embd")
            .read_directly()
            .tiled_columns(patch_size * patch_size, 3, 1)
            .shaped([hidden_size, 3, patch_size, patch_size]);
        let mut layout = sizes
            .added_to(projector, preprocessor, width)?
            .require(config.theta == 100.0, "llama.cpp assumes another rope_theta in its tower")
            .require(
                config.kv_heads == heads && heads * config.head_dim == hidden_size,
                "llama.cpp needs the heads of its tower to be all alike, and to fill its hidden_size",
            )
            .size("vision.projector.scale_factor", config.pooling)
            .layer(&format!("{PREFIX}.patch_embedder.input_proj"), convolution)
            .held("v.position_embd.weight", self.positions.table.clone());
        for (name, tensor) in ["v.std_bias", "v.std_scale"].into_iter().zip(self.standard.iter().flatten()) {
            layout = layout.held(name, tensor.clone());
        }
        for (path, name) in NORMS.into_iter().chain(LINEAR) {
            layout =
                layout.layer(&format!("{PREFIX}.encoder.layers.*.{path}"), GgufLayer::new(&format!("v.blk.*.{name}")));
        }
        for (index, it) in self.layers.iter().enumerate() {
            let layers = [&it.q_proj, &it.k_proj, &it.v_proj, &it.o_proj, &it.gate_proj, &it.up_proj, &it.down_proj];
            for ((_, name), layer) in LINEAR.into_iter().zip(layers) {
                let kinds = ["input_min", "input_max", "output_min", "output_max"];
                let bounds = kinds.into_iter().zip(layer.bounds.into_iter().flatten().flatten());
                for (kind, bound) in bounds.filter(|(_, bound)| bound.is_finite()) {
                    layout = layout.tensor(&format!("v.blk.{index}.{name}.{kind}"), vec![bound]);
                }
            }
        }
        Ok(layout)
    }
}
