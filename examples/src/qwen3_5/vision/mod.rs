//! Qwen3.5 sees an image at its own size, with a token for each square of patches.

mod resizing;
mod tower;

use candle_core::{Device, Module, Tensor};
use candle_nn::{Activation, LayerNorm, Linear, VarBuilder, layer_norm, linear};
use lora_core::export::{GgufLayer, GgufLayout};
use lora_core::prelude::*;
use lora_core::vision::{Filter, ImageLayout, Pixels, Preprocessor, Vision};
use lora_core::{Loader, Result, ops};
use serde_json::Value;

use self::resizing::Resizing;
use self::tower::{Config, EPS, PATCHES, PREFIX, Tower};
use crate::settings::Settings;

const IMAGE: &str = "<|image_pad|>";

#[derive(Debug, Clone, LoraModel)]
pub(super) struct Eyes {
    tower: Tower,
    merger: Merger,
    #[lora(skip)]
    preprocessor: Preprocessor,
    #[lora(skip)]
    resizing: Resizing,
    #[lora(skip)]
    filter: Filter,
    token_id: u32,
    width: usize,
}

impl Eyes {
    /// For a decoder that is `width` wide.
    pub(super) fn load(loader: &mut Loader, width: usize) -> Result<Option<Self>> {
        let settings = Settings(loader.checkpoint());
        let read = || Preprocessor::read(settings.0, &Resizing::defaults());
        let Some(preprocessor) = settings.0.shape(PATCHES).and_then(|_| read().transpose()).transpose()? else {
            return Ok(None);
        };
        let (config, vb) = (Config::read(settings)?, loader.var_builder().pp(PREFIX));
        let eyes = Self {
            resizing: Resizing::read(&preprocessor, config.patch_size, config.merge_size)?,
            filter: preprocessor.filter()?,
            preprocessor,
            width,
            token_id: settings.0.setting("image_token_id")?.unwrap_or(248_056),
            tower: Tower::new(&config, &vb, &loader.frozen_var_builder())?,
            merger: Merger::new(&config, width, &vb.pp("merger"))?,
        };
        // A saved adapter must keep PEFT off its convolution, which is called `proj` like a layer of each block.
        loader.towers(["patch_embed"]);
        Ok(Some(eyes))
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
        let (grid @ (columns, rows), side) = (self.resizing.grid(size, longest_edge)?, self.resizing.side);
        Ok(ImageLayout::new(IMAGE.repeat(columns * rows), (columns * side, rows * side), grid))
    }

    fn tiles(&self, image: Pixels, longest_edge: Option<usize>) -> Result<Vec<Pixels>> {
        let (columns, rows) = self.resizing.grid(image.size(), longest_edge)?;
        Ok(vec![image.resized(columns * self.resizing.side, rows * self.resizing.side, self.filter)])
    }

    fn encode(&self, tile: &Pixels, pass: &Pass) -> candle_core::Result<Tensor> {
        self.tower.forward(&self.preprocessor.tensor(tile, &Device::Cpu)?, pass)
    }

    fn connect(&self, encoded: &Tensor) -> candle_core::Result<Tensor> {
        self.merger.forward(encoded)
    }

    fn tower(&self) -> &dyn LoraModel {
        &self.tower
    }

    fn connector(&self) -> &dyn LoraModel {
        &self.merger
    }

    fn processor_settings(&self, longest_edge: usize) -> Value {
        self.resizing.settings(longest_edge)
    }

    fn projector(&self, _: Option<usize>) -> Result<Option<GgufLayout>> {
        let merger = [("norm", "v.post_ln"), ("linear_fc1", "mm.0"), ("linear_fc2", "mm.2")];
        let projector = merger.into_iter().fold(GgufLayout::projector("qwen3vl_merger"), |layout, (path, name)| {
            layout.layer(&format!("{PREFIX}.merger.{path}"), GgufLayer::new(name).takes_bias(true))
        });
        self.tower.for_llama_cpp(projector, &self.preprocessor, self.width).map(Some)
    }
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Merger {
    norm: LayerNorm,
    linear_fc1: Linear,
    linear_fc2: Linear,
    joined_size: usize,
}

#[replace_layer_fields]
impl Merger {
    fn new(config: &Config, width: usize, vb: &VarBuilder) -> candle_core::Result<Self> {
        let joined_size = config.hidden_size * config.merge_size.pow(2);
        Ok(Self {
            norm: layer_norm(config.hidden_size, EPS, vb.pp("norm"))?,
            linear_fc1: linear(joined_size, joined_size, vb.pp("linear_fc1"))?,
            linear_fc2: linear(joined_size, width, vb.pp("linear_fc2"))?,
            joined_size,
        })
    }

    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let joined = self.norm.forward(x)?.reshape(((), self.joined_size))?;
        self.linear_fc2.forward(&ops::activate(&self.linear_fc1.forward(&joined)?, Activation::Gelu)?)
    }
}
