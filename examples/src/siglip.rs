//! SigLIP's vision transformer without its pooling head, which is the tower of several language models.

use candle_core::{Module, Result, Tensor};
use candle_nn::{
    Activation, Conv2d, Conv2dConfig, Embedding, LayerNorm, Linear, VarBuilder, conv2d, embedding, layer_norm, linear,
};
use lora_core::export::{GgufLayer, GgufLayout};
use lora_core::ops::{self, Attention, Packing};
use lora_core::prelude::*;
use lora_core::vision::Preprocessor;

use crate::decoder::TowerSizes;
use crate::settings::Settings;

/// With llama.cpp's names.
const BLOCK_LAYERS: [(&str, &str); 8] = [
    ("layer_norm1", "ln1"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.out_proj", "attn_out"),
    ("layer_norm2", "ln2"),
    ("mlp.fc1", "ffn_up"),
    ("mlp.fc2", "ffn_down"),
];

#[derive(Debug, Clone)]
pub(crate) struct Config {
    /// The module that holds it.
    pub(crate) prefix: &'static str,
    pub(crate) sizes: TowerSizes,
}

impl Config {
    /// From `vision_config`, where the family has `usual_heads` if that is silent.
    pub(crate) fn read(settings: Settings, prefix: &'static str, usual_heads: usize) -> lora_core::Result<Self> {
        const HEADS: &str = "vision_config.num_attention_heads";
        let (patches, blocks) =
            (format!("{prefix}.embeddings.patch_embedding.weight"), format!("{prefix}.encoder.layers"));
        let hidden_size = settings.size_from("vision_config.hidden_size", &patches, 0)?;
        let heads = settings.size_or(HEADS, usual_heads)?;
        if !hidden_size.is_multiple_of(heads) {
            return Err(settings.0.setting_error(HEADS, format!("is {heads}, which does not divide {hidden_size}")));
        }
        settings.only("vision_config.num_channels", 3)?;
        let sizes = TowerSizes {
            image_size: settings.size_or("vision_config.image_size", 224)?,
            patch_size: settings.size_from("vision_config.patch_size", &patches, 2)?,
            hidden_size,
            intermediate_size: settings.size_from(
                "vision_config.intermediate_size",
                &format!("{blocks}.0.mlp.fc1.weight"),
                0,
            )?,
            depth: settings.depth("vision_config.num_hidden_layers", &blocks, "layer_norm1.weight")?,
            heads,
            eps: settings.positive("vision_config.layer_norm_eps", 1e-6)?,
            activation: settings.activation("vision_config.hidden_act", Activation::NewGelu)?,
        };
        Ok(Self { prefix, sizes })
    }

    /// Adds its settings and layers to the `projector` of a decoder that is `width` wide.
    pub(crate) fn for_llama_cpp(
        &self,
        projector: GgufLayout,
        preprocessor: &Preprocessor,
        width: usize,
    ) -> lora_core::Result<GgufLayout> {
        let layout = self.sizes.added_to(projector, preprocessor, width)?;
        let outer = [
            ("embeddings.patch_embedding", "v.patch_embd"),
            ("embeddings.position_embedding", "v.position_embd"),
            ("post_layernorm", "v.post_ln"),
        ];
        let outer = outer.map(|(path, name)| (path.to_owned(), GgufLayer::new(name).read_directly()));
        let inner = BLOCK_LAYERS
            .map(|(path, name)| (format!("encoder.layers.*.{path}"), GgufLayer::new(&format!("v.blk.*.{name}"))));
        let layers = outer.into_iter().chain(inner);
        Ok(layers.fold(layout, |layout, (path, layer)| {
            layout.layer(&format!("{}.{path}", self.prefix), layer.takes_bias(true))
        }))
    }

    pub(crate) fn patches_across(&self) -> usize {
        self.sizes.image_size / self.sizes.patch_size
    }
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
pub(crate) struct Tower {
    patch_embedding: Conv2d,
    position_embedding: Embedding,
    layers: Vec<Block>,
    post_layernorm: LayerNorm,
}

#[replace_layer_fields]
impl Tower {
    pub(crate) fn new(config: &Config, vb: &VarBuilder) -> Result<Self> {
        let (TowerSizes { patch_size, hidden_size, depth, eps, .. }, vb) = (config.sizes, vb.pp(config.prefix));
        let strided = Conv2dConfig { stride: patch_size, ..Conv2dConfig::default() };
        let block = |index| Block::new(&config.sizes, vb.pp("encoder.layers").pp(index));
        Ok(Self {
            patch_embedding: conv2d(3, hidden_size, patch_size, strided, vb.pp("embeddings.patch_embedding"))?,
            position_embedding: embedding(
                config.patches_across().pow(2),
                hidden_size,
                vb.pp("embeddings.position_embedding"),
            )?,
            layers: (0..depth).map(block).collect::<Result<_>>()?,
            post_layernorm: layer_norm(hidden_size, eps, vb.pp("post_layernorm"))?,
        })
    }

    /// `[patches, hidden]`, row by row, for `pixels` of `[3, height, width]`.
    pub(crate) fn forward(&self, pixels: &Tensor, pass: &Pass) -> Result<Tensor> {
        let weight = self.patch_embedding.weight();
        let pixels = pixels.to_device(weight.device())?.to_dtype(weight.dtype())?.unsqueeze(0)?;
        let patches = self.patch_embedding.forward(&pixels)?.squeeze(0)?.flatten_from(1)?.t()?.contiguous()?;
        let count = patches.dim(0)?;
        let positions = self.position_embedding.forward(&Tensor::arange(0, count as u32, patches.device())?)?;
        let (pass, x) = (pass.packed(Packing::new([count])), ops::add(&patches, &positions)?);
        self.post_layernorm.forward(&self.layers.iter().try_fold(x, |x, block| pass.block(block, &x, Block::forward))?)
    }
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Block {
    layer_norm1: LayerNorm,
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    out_proj: Linear,
    layer_norm2: LayerNorm,
    fc1: Linear,
    fc2: Linear,
    attention: Attention,
    activation: Activation,
}

#[replace_layer_fields]
impl Block {
    fn new(sizes: &TowerSizes, vb: VarBuilder) -> Result<Self> {
        let &TowerSizes { hidden_size, intermediate_size, heads, eps, activation, .. } = sizes;
        let project = |name| linear(hidden_size, hidden_size, vb.pp("self_attn").pp(name));
        Ok(Self {
            layer_norm1: layer_norm(hidden_size, eps, vb.pp("layer_norm1"))?,
            q_proj: project("q_proj")?,
            k_proj: project("k_proj")?,
            v_proj: project("v_proj")?,
            out_proj: project("out_proj")?,
            layer_norm2: layer_norm(hidden_size, eps, vb.pp("layer_norm2"))?,
            fc1: linear(hidden_size, intermediate_size, vb.pp("mlp.fc1"))?,
            fc2: linear(intermediate_size, hidden_size, vb.pp("mlp.fc2"))?,
            attention: Attention::new(heads, heads, hidden_size / heads),
            activation,
        })
    }

    fn forward(&self, x: &Tensor, pass: &Pass) -> Result<Tensor> {
        let normed = self.layer_norm1.forward(x)?;
        let [q, k, v] = [&self.q_proj, &self.k_proj, &self.v_proj].map(|layer| layer.forward(&normed));
        let x = ops::add(x, &self.out_proj.forward(&pass.attend(&self.attention, 0, &q?, &k?, &v?)?)?)?;
        let inner = ops::activate(&self.fc1.forward(&self.layer_norm2.forward(&x)?)?, self.activation)?;
        ops::add(&x, &self.fc2.forward(&inner)?)
    }
}
