//! Gemma 3 sees an image as one square through SigLIP.

use candle_core::{Device, Module, Tensor};
use candle_nn::{RmsNorm, rms_norm};
use lora_core::export::{GgufLayer, GgufLayout};
use lora_core::prelude::*;
use lora_core::vision::{Filter, ImageLayout, Pixels, Preprocessor, Vision};
use lora_core::{Conventions, Error, Loader, Result, Setting, ops};
use serde_json::{Value, json};

use crate::decoder::towers::Moved;
use crate::gemma::config::GemmaConfig;
use crate::patches::squares;
use crate::settings::Settings;
use crate::siglip;

const TOWER: Moved = Moved {
    path: "model.vision_tower",
    earlier: &["vision_tower.vision_model", "model.vision_tower.vision_model", "vision_tower"],
};
const CONNECTOR: Moved = Moved { path: "model.multi_modal_projector", earlier: &["multi_modal_projector"] };
const PROJECTION: &str = "mm_input_projection_weight";
const NORM: &str = "mm_soft_emb_norm";
const START: &str = "<start_of_image>";

pub(in crate::gemma) fn with_earlier_names(conventions: Conventions) -> Conventions {
    CONNECTOR.aliased(TOWER.aliased(conventions))
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
pub(in crate::gemma) struct Eyes {
    tower: siglip::Tower,
    norm: RmsNorm,
    /// transformers holds it in no layer, so it takes no adapter.
    projection: Tensor,
    #[lora(skip)]
    config: siglip::Config,
    #[lora(skip)]
    preprocessor: Preprocessor,
    #[lora(skip)]
    filter: Filter,
    tokens_across: usize,
    token_id: u32,
}

impl Eyes {
    pub(in crate::gemma) fn load(loader: &Loader, gemma: &GemmaConfig) -> Result<Option<Self>> {
        let settings = Settings(loader.checkpoint());
        let Some(tower) = TOWER.stored(settings.0, "post_layernorm.weight") else { return Ok(None) };
        let defaults =
            json!({"resample": 2, "image_mean": 0.5, "image_std": 0.5, "size": {"height": 224, "width": 224}});
        let Some(preprocessor) = Preprocessor::read(settings.0, &defaults)? else { return Ok(None) };
        preprocessor.only("do_pan_and_scan", false)?;
        preprocessor.only("do_resize", true)?;
        let config = siglip::Config { prefix: TOWER.path, ..siglip::Config::read(settings, tower, 12)? };
        for edge in ["size.height", "size.width"] {
            if preprocessor.setting::<usize>(edge)? != config.sizes.image_size {
                let message = format!("must be {}, which is the tower's image_size", config.sizes.image_size);
                return Err(preprocessor.error(edge, message));
            }
        }
        const TOKENS: &str = "mm_tokens_per_image";
        let (tokens, patches) = (settings.size_or(TOKENS, 256)?, config.patches_across());
        let tokens_across = tokens.isqrt();
        if tokens_across.pow(2) != tokens || patches == 0 || !patches.is_multiple_of(tokens_across) {
            let message = format!("must be the square of a number that divides the {patches} patches across");
            return Err(settings.0.setting_error(TOKENS, message));
        }
        if gemma.blocks.iter().any(|block| block.is_sliding) && tokens > gemma.window {
            return Err(settings
                .0
                .setting_error(TOKENS, format!("must be within the sliding_window of {}", gemma.window)));
        }
        let connector = CONNECTOR.stored(settings.0, PROJECTION).unwrap_or(CONNECTOR.path);
        let of_norm = loader.var_builder_moved(connector, CONNECTOR.path).pp(NORM);
        let shape = (config.sizes.hidden_size, gemma.config.hidden_size);
        Ok(Some(Self {
            tower: siglip::Tower::new(&config, &loader.var_builder_moved(tower, TOWER.path).root())?,
            norm: lora_core::RmsNorm::from(rms_norm(config.sizes.hidden_size, config.sizes.eps, of_norm)?)
                .with_unit_offset(),
            projection: loader.frozen_var_builder().pp(connector).get(shape, PROJECTION)?.t()?.contiguous()?,
            config,
            filter: preprocessor.filter()?,
            preprocessor,
            tokens_across,
            token_id: gemma.placeholders.image,
        }))
    }
}

impl Vision for Eyes {
    fn placeholder(&self) -> &str {
        START
    }

    fn token_id(&self) -> u32 {
        self.token_id
    }

    fn layout(&self, _: (usize, usize), longest_edge: Option<usize>) -> Result<ImageLayout> {
        let (side, across) = (self.config.sizes.image_size, self.tokens_across);
        if let Some(edge) = longest_edge.filter(|&edge| edge != side) {
            let fault = format!("is {edge}, but Gemma 3 takes every image at {side} x {side}; leave it out");
            return Err(Error::setting(Setting::new("image-size"), fault));
        }
        let text = format!("\n\n{START}{}<end_of_image>\n\n", "<image_soft_token>".repeat(across * across));
        Ok(ImageLayout::new(text, (side, side), (across, across)))
    }

    fn tiles(&self, image: Pixels, _: Option<usize>) -> Result<Vec<Pixels>> {
        Ok(vec![image.resized(self.config.sizes.image_size, self.config.sizes.image_size, self.filter)])
    }

    /// The pooling has no weights, so it comes before the cache, which it spares most rows.
    fn encode(&self, tile: &Pixels, pass: &Pass) -> candle_core::Result<Tensor> {
        let (pixels, patches) = (self.preprocessor.tensor(tile, &Device::Cpu)?, self.config.patches_across());
        squares(&self.tower.forward(&pixels, pass)?, (patches, patches), patches / self.tokens_across)?.mean(1)
    }

    fn connect(&self, encoded: &Tensor) -> candle_core::Result<Tensor> {
        ops::linear(&self.norm.forward(encoded)?, &self.projection, None)
    }

    fn tower(&self) -> &dyn LoraModel {
        &self.tower
    }

    fn connector(&self) -> &dyn LoraModel {
        &self.norm
    }

    fn processor_settings(&self, _: usize) -> Value {
        json!({})
    }

    fn projector(&self, _: Option<usize>) -> Result<Option<GgufLayout>> {
        let projector = GgufLayout::projector("gemma3")
            .size("vision.projector.scale_factor", self.config.patches_across() / self.tokens_across)
            .layer(&format!("{}.{NORM}", CONNECTOR.path), GgufLayer::new("mm.soft_emb_norm").plus_one())
            .held("mm.input_projection.weight", self.projection.t()?);
        self.config.for_llama_cpp(projector, &self.preprocessor, self.projection.dim(0)?).map(Some)
    }
}
