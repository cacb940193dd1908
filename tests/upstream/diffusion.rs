//! The Rust half of `check_diffusion.py`: runs one model of a pipeline, untouched, with LoRA files merged into it.

use std::path::Path;

use candle_core::{DType, Device::Cpu, Module, Result, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::clip::text_model;
use candle_transformers::models::flux::{WithForward, model as flux};
use candle_transformers::models::stable_diffusion::{clip, unet_2d};

fn unet(vb: VarBuilder, is_xl: bool) -> Result<unet_2d::UNet2DConditionModel> {
    let block =
        |out_channels, use_cross_attn| unet_2d::BlockConfig { out_channels, use_cross_attn, attention_head_dim: 2 };
    let config = unet_2d::UNet2DConditionModelConfig {
        blocks: if is_xl {
            vec![block(32, None), block(64, Some(2))]
        } else {
            vec![block(32, Some(1)), block(64, None)]
        },
        layers_per_block: if is_xl { 2 } else { 1 },
        cross_attention_dim: if is_xl { 32 } else { 768 },
        use_linear_projection: is_xl,
        ..Default::default()
    };
    unet_2d::UNet2DConditionModel::new(vb, 4, 4, false, config)
}

/// Stable Diffusion's own CLIP has only its real sizes.
fn tiny_clip(vb: VarBuilder, ids: &Tensor) -> Result<Tensor> {
    let mut config = text_model::ClipTextConfig::vit_base_patch32();
    (config.vocab_size, config.embed_dim, config.intermediate_size) = (48, 16, 24);
    (config.num_hidden_layers, config.num_attention_heads) = (2, 2);
    text_model::ClipTextTransformer::new(vb.pp("text_model"), &config)?.forward_with_mask(ids, usize::MAX)
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [name, folder, files @ ..] = &arguments[..] else {
        panic!("give a model, its folder, and files with strengths")
    };
    let (folder, files) =
        (Path::new(folder), Vec::from_iter(files.chunks(2).map(|it| (&it[0], it[1].parse().unwrap()))));
    let load = |file: &str| candle_core::safetensors::load(folder.join(format!("{file}.safetensors")), &Cpu);
    let (vb, inputs) = (VarBuilder::from_tensors(load(name)?, DType::F32, &Cpu), load("inputs")?);
    let ids = || inputs["ids"].to_dtype(DType::U32);
    let output = lora_core::with_merged_adapters(vb, &files, |vb| match name.as_str() {
        "unet" | "unet_xl" => unet(vb, name == "unet_xl")?.forward(&inputs["latents"], 3.0, &inputs["text"]),
        "clip" => clip::ClipTextTransformer::new(vb, &clip::Config::v1_5())?.forward(&ids()?),
        "clip_1" | "clip_2" => tiny_clip(vb, &ids()?),
        _ => {
            let config = flux::Config { depth: 1, depth_single_blocks: 1, ..flux::Config::dev() };
            let [image, image_ids, text, text_ids, time, pooled, guidance] =
                ["image", "image_ids", "text", "text_ids", "time", "pooled", "guidance"].map(|key| &inputs[key]);
            flux::Flux::new(&config, vb)?.forward(image, image_ids, text, text_ids, time, pooled, Some(guidance))
        }
    })?;
    output.save_safetensors("output", folder.join("output.safetensors"))
}
