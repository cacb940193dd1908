//! How Qwen3.5 is recognised and configured.

use lora_core::checkpoint::Checkpoint;
use lora_core::export::GgufLayout;
use lora_core::{Architecture, Conventions, Loader, Model, Result, architecture};
use serde_json::Value;

use super::rotation::Rotation;
use super::vision::Eyes;
use super::{Decoder, gguf};
use crate::decoder::{Config, RopeConfig, RopeKeys, Usual, finish_seeing, towers};
use crate::settings::Settings;

/// The dense models of Qwen3.5, which read text and images but no video.
#[derive(Debug)]
#[non_exhaustive]
pub struct Qwen3_5;

#[architecture(id = "qwen3_5")]
impl Architecture for Qwen3_5 {
    fn detect(checkpoint: &Checkpoint) -> bool {
        towers::has_text_of(checkpoint, "qwen3_5")
    }

    fn load(loader: &mut Loader) -> Result<Model> {
        towers::declare(loader);
        let (hybrid, frozen) = (Hybrid::read(loader)?, loader.frozen_var_builder());
        if loader.wants_text()? {
            loader.gguf(gguf::layout(&hybrid));
        }
        let width = hybrid.config.hidden_size;
        finish_seeing(
            loader,
            width,
            |score, vb| Decoder::new(&hybrid, score, [vb, frozen]),
            |loader| Eyes::load(loader, width),
        )
    }

    fn from_gguf(file: &Checkpoint) -> Result<Option<(Value, GgufLayout)>> {
        gguf::read(file)
    }

    fn tensor_name(stored: &str) -> String {
        towers::tensor_name(stored)
    }

    fn conventions(conventions: Conventions) -> Conventions {
        towers::with_all_prefixes(conventions)
    }
}

pub(super) struct Hybrid {
    pub(super) config: Config,
    pub(super) rope: RopeConfig,
    pub(super) rotation: Rotation,
    pub(super) attention_bias: bool,
    /// For each block, whether it has the delta rule in the place of attention.
    pub(super) recurrent: Vec<bool>,
    pub(super) delta: DeltaSizes,
}

#[derive(Clone, Copy)]
pub(super) struct DeltaSizes {
    pub(super) key_heads: usize,
    pub(super) key_dim: usize,
    pub(super) value_heads: usize,
    pub(super) value_dim: usize,
    pub(super) taps: usize,
}

impl DeltaSizes {
    pub(super) fn values(self) -> usize {
        self.value_heads * self.value_dim
    }

    /// The queries, keys and values together.
    pub(super) fn channels(self) -> usize {
        2 * self.key_heads * self.key_dim + self.values()
    }
}

impl Hybrid {
    fn read(loader: &Loader) -> Result<Self> {
        let settings = Settings(loader.checkpoint());
        settings.only("hidden_act", "silu")?;
        settings.only("attn_output_gate", true)?;
        let config = Config::read(loader, Usual { heads: Some([16, 4, 256]), ..Usual::with_context(32_768) })?;
        // Text has the same position on all three axes of this family's rotation, which makes that an ordinary one.
        let keys = RopeKeys { share: Some(0.25), ..RopeKeys::shared(settings, 10_000.0)? };
        let interval = settings.size_or("full_attention_interval", 4)?;
        let rope = RopeConfig::read_fixed(settings, keys, config.head_dim, config.context_len)?;
        let sections: Option<Vec<usize>> = settings.0.setting(&format!("{}.mrope_section", keys.sections[0]))?;
        Ok(Self {
            rotation: Rotation::new(rope.frequencies(), sections.as_deref().unwrap_or(&[11, 11, 10])),
            rope,
            attention_bias: settings.flag("attention_bias", false)?,
            recurrent: config
                .blocks_of_type(settings, "linear_attention", |block| !(block + 1).is_multiple_of(interval))?,
            delta: DeltaSizes {
                key_heads: settings.size_or("linear_num_key_heads", 16)?,
                key_dim: settings.size_or("linear_key_head_dim", 128)?,
                value_heads: settings.size_or("linear_num_value_heads", 32)?,
                value_dim: settings.size_or("linear_value_head_dim", 128)?,
                taps: settings.size_or("linear_conv_kernel_dim", 4)?,
            },
            config,
        })
    }
}
