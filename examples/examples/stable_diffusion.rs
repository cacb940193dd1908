//! Makes an image with candle-transformers' Stable Diffusion 1.x and a LoRA file of kohya's, diffusers' or PEFT's.
//!
//! `cargo run --release --features diffusion --example stable_diffusion -- MODEL LORA STRENGTH PROMPT OUT.png [STEPS]`
//!
//! `MODEL` is a folder in diffusers' layout. Its `tokenizer` folder needs the `tokenizer.json` of any of OpenAI's CLIPs.

use std::error::Error;
use std::path::Path;

use candle_core::{DType, Device, IndexOp, Module, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::stable_diffusion::unet_2d::{
    BlockConfig, UNet2DConditionModel, UNet2DConditionModelConfig,
};
use candle_transformers::models::stable_diffusion::{StableDiffusionConfig, clip, vae};
use lora_core::with_merged_adapters;
use serde_json::Value;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const GUIDANCE: f64 = 7.5;
const LATENT_SCALE: f64 = 0.18215;

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [model, lora, strength, prompt, out, steps @ ..] = &arguments[..] else {
        return Err("usage: stable_diffusion MODEL LORA STRENGTH PROMPT OUT.png [STEPS]".into());
    };
    if Path::new(out).exists() {
        return Err(format!("{out} exists; name another file").into());
    }
    let (model, loras, device) = (Path::new(model), [(lora, strength.parse()?)], Device::cuda_if_available(0)?);
    let weights = |file: &str| -> Result<_> {
        Ok(VarBuilder::from_buffered_safetensors(read(&model.join(file))?, DType::F32, &device)?)
    };
    let config =
        |part: &str| -> Result<Value> { Ok(serde_json::from_slice(&read(&model.join(part).join("config.json"))?)?) };
    let (defaults, unet_config) = (StableDiffusionConfig::v1_5(None, None, None), config("unet")?);

    // Each model takes its own part of the file.
    let text_encoder = with_merged_adapters(weights("text_encoder/model.safetensors")?, &loras, |vb| {
        clip::ClipTextTransformer::new(vb, &defaults.clip)
    })?;
    let blocks = unet_blocks(&unet_config)?;
    let unet = with_merged_adapters(weights("unet/diffusion_pytorch_model.safetensors")?, &loras, |vb| {
        UNet2DConditionModel::new(vb, 4, 4, false, blocks)
    })?;
    let decoder = weights("vae/diffusion_pytorch_model.safetensors")?;
    let decoder = vae::AutoEncoderKL::new(decoder, 3, 3, vae_blocks(&config("vae")?)?)?;

    let tokenizer = tokenizers::Tokenizer::from_bytes(read(&model.join("tokenizer/tokenizer.json"))?)?;
    let encode = |text: &str| -> Result<Tensor> {
        let (mut ids, most) = (tokenizer.encode(text, true)?.get_ids().to_vec(), defaults.clip.max_position_embeddings);
        if ids.len() > most {
            return Err(format!("the prompt has {} tokens; shorten it to {most}", ids.len()).into());
        }
        ids.resize(most, tokenizer.token_to_id("<|endoftext|>").ok_or("the tokenizer is not CLIP's")?);
        Ok(text_encoder.forward(&Tensor::new(ids, &device)?.unsqueeze(0)?)?)
    };
    let texts = Tensor::cat(&[encode("")?, encode(prompt)?], 0)?;

    let mut scheduler = defaults.build_scheduler(steps.first().map_or(Ok(25), |steps| steps.parse())?)?;
    let side: usize = setting(&unet_config, "sample_size")?;
    let mut latents = (Tensor::randn(0f32, 1.0, (1, 4, side, side), &device)? * scheduler.init_noise_sigma())?;
    for time in scheduler.timesteps().to_vec() {
        let both = scheduler.scale_model_input(latents.repeat((2, 1, 1, 1))?, time)?;
        let noise = unet.forward(&both, time as f64, &texts)?.chunk(2, 0)?;
        latents = scheduler.step(&(&noise[0] + ((&noise[1] - &noise[0])? * GUIDANCE)?)?, time, &latents)?;
    }

    let pixels = decoder.decode(&(latents / LATENT_SCALE)?)?.i(0)?.affine(127.5, 127.5)?.clamp(0f32, 255f32)?;
    let (_, height, width) = pixels.dims3()?;
    let bytes = pixels.round()?.to_dtype(DType::U8)?.permute((1, 2, 0))?.flatten_all()?.to_vec1::<u8>()?;
    Ok(image::save_buffer(out, &bytes, width as u32, height as u32, image::ColorType::Rgb8)?)
}

fn read(path: &Path) -> Result<Vec<u8>> {
    Ok(std::fs::read(path).map_err(|cause| format!("{}: {cause}", path.display()))?)
}

fn setting<T: serde::de::DeserializeOwned>(config: &Value, key: &str) -> Result<T> {
    Ok(serde_json::from_value(config[key].clone()).map_err(|cause| format!("{key} in config.json: {cause}"))?)
}

fn unet_blocks(config: &Value) -> Result<UNet2DConditionModelConfig> {
    let (widths, kinds): (Vec<usize>, Vec<String>) =
        (setting(config, "block_out_channels")?, setting(config, "down_block_types")?);
    let attention_head_dim = setting(config, "attention_head_dim")?;
    let block = |(out_channels, kind): (usize, String)| BlockConfig {
        out_channels,
        use_cross_attn: kind.starts_with("CrossAttn").then_some(1),
        attention_head_dim,
    };
    Ok(UNet2DConditionModelConfig {
        blocks: widths.into_iter().zip(kinds).map(block).collect(),
        layers_per_block: setting(config, "layers_per_block")?,
        cross_attention_dim: setting(config, "cross_attention_dim")?,
        ..Default::default()
    })
}

fn vae_blocks(config: &Value) -> Result<vae::AutoEncoderKLConfig> {
    Ok(vae::AutoEncoderKLConfig {
        block_out_channels: setting(config, "block_out_channels")?,
        layers_per_block: setting(config, "layers_per_block")?,
        ..Default::default()
    })
}
