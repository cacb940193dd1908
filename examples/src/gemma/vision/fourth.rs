//! Gemma 4 sees an image in its own proportions, scaled to a budget of tokens.

use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Linear, linear_no_bias};
use lora_core::export::{GgufLayer, GgufLayout};
use lora_core::prelude::*;
use lora_core::vision::{Filter, ImageLayout, Pixels, Preprocessor, Vision};
use lora_core::{Conventions, Error, Loader, Result, Setting, ops};
use serde_json::{Value, json};

use super::budget::{self, Budget};
use super::embedder::{self, Embedder};
use super::encoder::{self, Encoder};
use crate::decoder::towers::Moved;
use crate::gemma::config::GemmaConfig;
use crate::settings::Settings;

const IMAGE: &str = "<|image|>";
const PROJECTION: &str = "model.embed_vision.embedding_projection";
const UNIFIED_PROJECTION: Moved =
    Moved { path: "model.embed_vision.multimodal_embedder.embedding_projection", earlier: &[PROJECTION] };

pub(in crate::gemma) fn with_earlier_names(conventions: Conventions) -> Conventions {
    UNIFIED_PROJECTION.aliased(embedder::MODULE.aliased(conventions))
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
pub(in crate::gemma) struct Eyes {
    tower: Tower,
    projection: Linear,
    #[lora(skip)]
    preprocessor: Preprocessor,
    #[lora(skip)]
    budget: Budget,
    #[lora(skip)]
    filter: Filter,
    eps: f64,
    width: usize,
    /// The window within which an image's tokens see each other, if they do.
    window: Option<usize>,
    token_id: u32,
}

#[derive(Debug, Clone, LoraModel)]
enum Tower {
    Encoder(Box<Encoder>),
    Embedder(Box<Embedder>),
}

#[replace_layer_fields]
impl Eyes {
    pub(in crate::gemma) fn load(loader: &Loader, gemma: &GemmaConfig) -> Result<Option<Self>> {
        let settings = Settings(loader.checkpoint());
        let Some(stored) = UNIFIED_PROJECTION.stored(settings.0, "weight") else { return Ok(None) };
        let Some(preprocessor) = Preprocessor::read(settings.0, &Budget::defaults())? else { return Ok(None) };
        let patch_size = settings.size_or("vision_config.patch_size", 16)?;
        let pooling = settings.size_or("vision_config.pooling_kernel_size", 3)?;
        let (budget, filter) = (Budget::read(&preprocessor, patch_size, pooling)?, preprocessor.filter()?);
        let eps = settings.positive("vision_config.rms_norm_eps", 1e-6)?;
        let (tower, width, path) = if gemma.is_unified {
            let embedder = Embedder::load(loader, budget.side)?;
            let width = embedder.width();
            (Tower::Embedder(Box::new(embedder)), width, UNIFIED_PROJECTION.path)
        } else {
            let config = encoder::Config::read(settings, patch_size, pooling, eps)?;
            (Tower::Encoder(Box::new(Encoder::load(loader, &config)?)), config.hidden_size, PROJECTION)
        };
        Ok(Some(Self {
            tower,
            projection: linear_no_bias(width, gemma.config.hidden_size, loader.var_builder_moved(stored, path))?,
            preprocessor,
            budget,
            filter,
            eps,
            width: gemma.config.hidden_size,
            window: gemma.blocks.iter().any(|it| it.is_sliding && gemma.sees_whole_images(it)).then_some(gemma.window),
            token_id: gemma.placeholders.image,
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
        let (grid @ (columns, rows), side) = (self.budget.grid(size, longest_edge), self.budget.side);
        let (tokens, fix) = (columns * rows, format!("pass a smaller {}", Setting::new("image-size")));
        let most_across = match &self.tower {
            Tower::Encoder(encoder) => encoder.most_tokens_across(),
            Tower::Embedder(embedder) => embedder.most_tokens_across(),
        };
        if columns.max(rows) > most_across {
            let why = format!("the tower has positions for only {most_across} across");
            return Err(Error::invalid(format!("takes {columns} x {rows} tokens, but {why}; {fix}")));
        } else if let Some(window) = self.window.filter(|&window| tokens > window) {
            return Err(Error::invalid(format!(
                "takes {tokens} tokens, more than the sliding window of {window}; {fix}"
            )));
        }
        Ok(ImageLayout::new(format!("<|image>{}<image|>", IMAGE.repeat(tokens)), (columns * side, rows * side), grid))
    }

    fn tiles(&self, image: Pixels, longest_edge: Option<usize>) -> Result<Vec<Pixels>> {
        let (columns, rows) = self.budget.grid(image.size(), longest_edge);
        Ok(vec![image.resized(columns * self.budget.side, rows * self.budget.side, self.filter)])
    }

    /// The connector's norm has no weights. It comes here, where the values are still in f32: they may pass f16's range.
    fn encode(&self, tile: &Pixels, pass: &Pass) -> candle_core::Result<Tensor> {
        let pixels = self.preprocessor.tensor(tile, &Device::Cpu)?;
        let (tokens, dtype) = match &self.tower {
            Tower::Encoder(encoder) => (encoder.forward(&pixels, pass)?, encoder.dtype()),
            Tower::Embedder(embedder) => (embedder.forward(&pixels)?.to_dtype(DType::F32)?, embedder.dtype()),
        };
        let ones = Tensor::ones(tokens.dim(1)?, DType::F32, tokens.device())?;
        ops::rms_norm(&tokens, &ones, self.eps as f32)?.to_dtype(dtype)
    }

    fn connect(&self, encoded: &Tensor) -> candle_core::Result<Tensor> {
        self.projection.forward(encoded)
    }

    fn tower(&self) -> &dyn LoraModel {
        &self.tower
    }

    fn connector(&self) -> &dyn LoraModel {
        &self.projection
    }

    fn processor_settings(&self, longest_edge: usize) -> Value {
        json!({budget::TOKENS: self.budget.tokens(Some(longest_edge))})
    }

    fn projector(&self, _: Option<usize>) -> Result<Option<GgufLayout>> {
        let Tower::Encoder(encoder) = &self.tower else { return Ok(None) };
        let projector = GgufLayout::projector("gemma4v").layer(PROJECTION, GgufLayer::new("mm.input_projection"));
        encoder.for_llama_cpp(projector, &self.preprocessor, self.width).map(Some)
    }
}
