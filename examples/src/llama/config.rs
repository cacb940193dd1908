//! The settings in which Llama's close relatives differ.

use lora_core::{Loader, Result};

use crate::decoder::{Config, MixtureConfig, RopeConfig, RopeKeys, Usual};
use crate::settings::Settings;

pub(crate) struct Variant {
    pub(crate) config: Config,
    pub(super) rope: RopeConfig,
    pub(super) qkv_bias: bool,
    pub(super) output_bias: bool,
    pub(super) mlp_bias: bool,
    /// Whether each head's query and key are normalised.
    pub(super) qk_norm: bool,
    /// Whether one layer gives the query, key and value, and one the gate and its values.
    pub(super) is_fused: bool,
    /// Each block's sliding window. Blocks past its end have none.
    pub(super) windows: Vec<Option<usize>>,
    /// The blocks that do not rotate.
    pub(super) unrotated: Vec<usize>,
    pub(super) mixture: Option<MixtureConfig>,
    /// The blocks that have no experts, although the model has.
    pub(super) dense: Vec<usize>,
}

impl Variant {
    /// Llama itself, with no biases.
    pub(super) fn read(loader: &Loader, usual: Usual, theta: f64) -> Result<Self> {
        Self::rotated_by(loader, usual, RopeKeys::shared(Settings(loader.checkpoint()), theta)?)
    }

    pub(super) fn rotated_by(loader: &Loader, usual: Usual, keys: RopeKeys) -> Result<Self> {
        let config = Config::read(loader, usual)?;
        let rope = RopeConfig::read(Settings(loader.checkpoint()), keys, config.head_dim, config.context_len)?;
        let (qkv_bias, output_bias, mlp_bias, qk_norm, is_fused, windows, unrotated, mixture, dense) =
            Default::default();
        Ok(Self {
            config,
            rope,
            qkv_bias,
            output_bias,
            mlp_bias,
            qk_norm,
            is_fused,
            windows,
            unrotated,
            mixture,
            dense,
        })
    }

    /// With the biases that `attention_bias` asks for.
    pub(super) fn with_attention_bias(self, settings: Settings) -> Result<Self> {
        let bias = settings.flag("attention_bias", false)?;
        Ok(Self { qkv_bias: bias, output_bias: bias, ..self })
    }

    pub(super) fn with_window(self, window: Option<usize>) -> Self {
        Self { windows: vec![window; self.config.depth], ..self }
    }

    /// With `window` in the blocks that `layer_types` names, or else in the `usual` ones.
    pub(super) fn with_some_windows(
        self,
        settings: Settings,
        window: Option<usize>,
        usual: impl Fn(usize) -> bool,
    ) -> Result<Self> {
        let sliding =
            self.config.blocks_of_type(settings, "sliding_attention", |block| window.is_some() && usual(block))?;
        if window.is_none() && sliding.contains(&true) {
            return Err(settings
                .0
                .setting_error("layer_types", "has sliding_attention, but the config gives no window"));
        }
        Ok(Self { windows: sliding.into_iter().map(|is_sliding| window.filter(|_| is_sliding)).collect(), ..self })
    }
}
