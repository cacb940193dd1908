//! Idefics3 and SmolVLM: Llama, which sees an image as tiles through SigLIP.

mod tiling;

use candle_core::{Device, Module, Tensor};
use candle_nn::{Linear, linear_no_bias};
use lora_core::checkpoint::Checkpoint;
use lora_core::export::{GgufLayer, GgufLayout};
use lora_core::prelude::*;
use lora_core::vision::{ImageLayout, Pixels, Preprocessor, Vision};
use lora_core::{Architecture, Loader, Model, Result, architecture};
use serde_json::{Value, json};

use self::tiling::{IMAGE, Tiling};
use crate::decoder::{finish_seeing, towers};
use crate::llama::{self, Decoder};
use crate::patches::squares;
use crate::settings::Settings;
use crate::siglip;

const PROJECTION: &str = "model.connector.modality_projection.proj";

/// Idefics3, and SmolVLM, which has its layout.
#[derive(Debug)]
#[non_exhaustive]
pub struct Idefics3;

#[architecture(id = "idefics3")]
impl Architecture for Idefics3 {
    fn detect(checkpoint: &Checkpoint) -> bool {
        towers::has_text_of(checkpoint, "idefics3")
    }

    fn load(loader: &mut Loader) -> Result<Model> {
        towers::declare(loader);
        Settings(loader.checkpoint()).only("text_config.model_type", "llama")?;
        let variant = llama::declare_plain(loader)?;
        let width = variant.config.hidden_size;
        finish_seeing(loader, width, |score, vb| Decoder::new(&variant, score, vb), |loader| Eyes::load(loader, width))
    }
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Eyes {
    tower: siglip::Tower,
    projection: Linear,
    #[lora(skip)]
    preprocessor: Preprocessor,
    #[lora(skip)]
    config: siglip::Config,
    #[lora(skip)]
    tiling: Tiling,
    /// A square of patches with this side becomes one token.
    scale_factor: usize,
    tokens_across: usize,
    token_id: u32,
    width: usize,
}

#[replace_layer_fields]
impl Eyes {
    fn load(loader: &mut Loader, width: usize) -> Result<Option<Self>> {
        let (settings, vb) = (Settings(loader.checkpoint()), loader.var_builder());
        let Some(preprocessor) = Preprocessor::read(settings.0, &Tiling::defaults())? else { return Ok(None) };
        let config = siglip::Config::read(settings, "model.vision_model", 16)?;
        let (patches, scale_factor) = (config.patches_across(), settings.size_or("scale_factor", 2)?);
        if patches < scale_factor || !patches.is_multiple_of(scale_factor) {
            return Err(settings
                .0
                .setting_error("scale_factor", format!("must divide a tile's {patches} patches across")));
        }
        Ok(Some(Self {
            tower: siglip::Tower::new(&config, &vb)?,
            projection: linear_no_bias(config.sizes.hidden_size * scale_factor.pow(2), width, vb.pp(PROJECTION))?,
            tiling: Tiling::read(&preprocessor, config.sizes.image_size)?,
            preprocessor,
            config,
            width,
            scale_factor,
            tokens_across: patches / scale_factor,
            token_id: settings.0.setting("image_token_id")?.unwrap_or(128_257),
        }))
    }
}

impl Vision for Eyes {
    fn placeholder(&self) -> &str {
        IMAGE
    }

    fn token_id(&self) -> u32 {
        self.token_id
    }

    fn layout(&self, size: (usize, usize), longest_edge: Option<usize>) -> Result<ImageLayout> {
        Ok(self.tiling.layout(size, longest_edge, self.tokens_across))
    }

    fn tiles(&self, image: Pixels, longest_edge: Option<usize>) -> Result<Vec<Pixels>> {
        Ok(self.tiling.tiles(image, longest_edge))
    }

    fn encode(&self, tile: &Pixels, pass: &Pass) -> candle_core::Result<Tensor> {
        self.tower.forward(&self.preprocessor.tensor(tile, &Device::Cpu)?, pass)
    }

    fn connect(&self, encoded: &Tensor) -> candle_core::Result<Tensor> {
        let patches = self.config.patches_across();
        self.projection.forward(&squares(encoded, (patches, patches), self.scale_factor)?.flatten_from(1)?)
    }

    fn tower(&self) -> &dyn LoraModel {
        &self.tower
    }

    fn connector(&self) -> &dyn LoraModel {
        &self.projection
    }

    fn processor_settings(&self, longest_edge: usize) -> Value {
        json!({"do_resize": true, "size": {"longest_edge": longest_edge}})
    }

    fn projector(&self, longest_edge: Option<usize>) -> Result<Option<GgufLayout>> {
        let edge = longest_edge.or(self.tiling.longest_edge).filter(|_| self.tiling.splits).unwrap_or(0);
        let projector = GgufLayout::projector("idefics3")
            .size("vision.projector.scale_factor", self.scale_factor)
            .size("vision.preproc_image_size", edge.max(self.tiling.side))
            .layer(PROJECTION, GgufLayer::new("mm.model.fc"));
        self.config.for_llama_cpp(projector, &self.preprocessor, self.width).map(Some)
    }
}
