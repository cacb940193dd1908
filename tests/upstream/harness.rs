//! The Rust half of `check_models.py`, which builds it against candle-transformers untouched and annotated.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use candle_core::{DType, Device::Cpu, Result, Tensor};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap};
use lora_core::prelude::*;
use lora_core::train::{Examples, Trainer};

fn config<C: serde::de::DeserializeOwned>(folder: &Path) -> C {
    serde_json::from_slice(&std::fs::read(folder.join("config.json")).unwrap()).unwrap()
}

/// Values that look random and are the same in every call.
fn pattern(dims: &[usize]) -> Result<Tensor> {
    Tensor::arange(0f32, dims.iter().product::<usize>() as f32, &Cpu)?.affine(12.9898, 0.7)?.sin()?.reshape(dims)
}

fn largest(tensor: Result<Tensor>) -> Result<f32> {
    tensor?.abs()?.max_all()?.to_scalar()
}

/// Checks one family, which `$build` makes and `$run` runs alike in both crates.
macro_rules! check {
    ($name:expr, $folder:expr, $vb:expr, $known:expr, $models:ident, |$from:ident| $build:expr, |$model:ident| $run:expr) => {{
        let expected = {
            use candle_transformers::models as $models;
            let $from: VarBuilder = $vb.clone();
            let $model = &mut $build?;
            $run?
        };
        use annotated::models as $models;
        let mut model = with_checkpoint_names($vb.clone(), |$from| $build)?;
        check_annotated($name, &$folder, &mut model, |$model| $run, &expected, &$known)
    }};
}

fn check_annotated<M: LoraModel>(
    name: &str,
    folder: &Path,
    model: &mut M,
    run: impl Fn(&mut M) -> Result<Tensor>,
    expected: &Tensor,
    known: &HashSet<String>,
) -> Result<()> {
    let difference = largest(run(model)? - expected)? / largest(Ok(expected.clone()))?;
    assert!(difference < 1e-5, "{name}: the output differs by {difference}");
    let targets: &[&str] = if name == "unet" { &["all-linear", "conv1", "conv2"] } else { &["all-linear"] };
    let tokens = [4, 9].into_iter().filter(|_| name == "marian");
    let summary = model.inject(&LoraConfig::new(2, 4.0, None).targets(targets).trainable_tokens(tokens).seed(0))?;
    assert!(summary.unnamed_layers().iter().all(|it| !summary.layers().contains(&&**it)), "{name}: {summary}");
    let loss = |model: &mut M| (run(model)? * pattern(expected.dims())?)?.sum_all();
    let report = check_gradients_mut(model, loss)?;
    Trainer::new().steps(2).train(model, &Examples::new_mut(1, |model, _| loss(model)), |_| ())?;
    println!("{name}: the output differs by {difference:.0e}; of {} layers, {report}", summary.layers().len());

    model.trainable_vars().iter().try_for_each(|var| var.set(&(pattern(var.dims())? * 0.1)?))?;
    model.save_adapter(folder.join("adapter"))?;
    for key in candle_core::safetensors::load(folder.join("adapter/adapter_model.safetensors"), &Cpu)?.keys() {
        let module = key.trim_start_matches("base_model.model.").split(".lora_").next().unwrap();
        let is_renamed = ["segformer", "vit"].contains(&name) || key.ends_with("tokens_delta");
        assert!(
            is_renamed || known.contains(&format!("{module}.weight")),
            "{name}: {key} is no name of the checkpoint"
        );
    }
    let unmerged = run(model)?;
    let outputs = HashMap::from([("base", expected.clone()), ("adapted", unmerged.detach())]);
    candle_core::safetensors::save(&outputs, folder.join("outputs.safetensors"))?;
    model.merge()?;
    assert!(largest(run(model)? - &unmerged)? < 1e-4 * largest(Ok(unmerged))?, "{name}: merging changed the output");
    Ok(())
}

fn check_tiny(name: &str, folder: PathBuf) -> Result<()> {
    let tensors = candle_core::safetensors::load(folder.join("model.safetensors"), &Cpu)?;
    let known: HashSet<String> = tensors.keys().cloned().collect();
    let vb = VarBuilder::from_tensors(tensors, DType::F32, &Cpu);
    let ids = Tensor::new(&[[1u32, 7, 30, 4, 19, 47], [1, 9, 9, 41, 3, 47]], &Cpu)?;
    macro_rules! family {
        ($($rest:tt)*) => { check!(name, folder, vb, known, $($rest)*) };
    }
    match name {
        "whisper" => family!(m, |vb| m::whisper::model::Whisper::load(&vb, config(&folder)), |model| {
            let audio = model.encoder.forward(&pattern(&[2, 4, 12])?, true)?;
            let hidden = model.decoder.forward(&ids, &audio, true)?;
            model.decoder.final_linear(&hidden)
        }),
        "t5" => family!(m, |vb| m::t5::T5ForConditionalGeneration::load(vb, &config(&folder)), |model| {
            model.clear_kv_cache();
            model.forward(&ids, &ids)
        }),
        "gemma3" => family!(m, |vb| m::gemma3::Model::new(false, &config(&folder), vb), |model| {
            model.clear_kv_cache();
            model.forward(&ids, 0)
        }),
        "phi3" => family!(m, |vb| m::phi3::Model::new(&config(&folder), vb), |model| {
            model.clear_kv_cache();
            model.forward(&ids, 0)
        }),
        "qwen3" => family!(m, |vb| m::qwen3::ModelForCausalLM::new(&config(&folder), vb), |model| {
            model.clear_kv_cache();
            model.forward(&ids, 0)
        }),
        "bert" => family!(m, |vb| m::bert::BertForMaskedLM::load(vb, &config(&folder)), |model| {
            model.forward(&ids, &ids.zeros_like()?, None)
        }),
        "modernbert" => family!(m, |vb| m::modernbert::ModernBertForMaskedLM::load(vb, &config(&folder)), |model| {
            model.forward(&ids, &ids.ones_like()?)
        }),
        "siglip" => family!(m, |vb| m::siglip::Model::new(&config(&folder), vb), |model| {
            model.forward(&pattern(&[2, 3, 8, 8])?, &ids).map(|logits| logits.0)
        }),
        "segformer" => family!(m, |vb| m::segformer::ImageClassificationModel::new(&config(&folder), 2, vb), |model| {
            // Untouched, it gives a batch's second image other logits than transformers and the annotated model do.
            pattern(&[1, 3, 16, 16])?.apply(&*model)
        }),
        "vit" => family!(m, |vb| m::vit::Model::new(&config(&folder), 2, vb), |model| {
            model.forward(&pattern(&[2, 3, 8, 8])?)
        }),
        "marian" => {
            let mut model =
                with_checkpoint_names(vb.clone(), |vb| annotated::models::marian::MTModel::new(&config(&folder), vb))?;
            model.inject(&LoraConfig::new(2, 4.0, None).targets(["shared", "encoder.layers.0.fc1"]))?;
            let unused = check_gradients_mut(&mut model, |model| model.encoder().forward(&ids, 0)?.sin()?.sum_all());
            assert!(unused.unwrap_err().to_string().contains("model.shared: the loss never uses it"));
            family!(m, |vb| m::marian::MTModel::new(&config(&folder), vb), |model| {
                model.reset_kv_cache();
                let encoded = model.encoder().forward(&ids, 0)?;
                model.decode(&ids, &encoded, 0)
            })
        }
        "stablelm" => {
            use annotated::models::stable_lm::Model;
            let mut settings: serde_json::Value = config(&folder);
            let mut loss_after_training = |has_cache: bool| -> Result<f64> {
                settings["use_cache"] = has_cache.into();
                let config = serde_json::from_value(settings.clone()).unwrap();
                let mut model = with_checkpoint_names(vb.clone(), |vb| Model::new(&config, vb))?;
                model.inject(&LoraConfig::new(2, 4.0, None))?;
                let examples = Examples::new_mut(1, |model: &mut Model, _| {
                    candle_nn::loss::cross_entropy(
                        &model.forward(&ids, 0)?.squeeze(1)?,
                        &Tensor::new(&[5u32, 6], &Cpu)?,
                    )
                });
                Ok(Trainer::new().lr(0.02).steps(20).train(&mut model, &examples, |_| ())?.loss().unwrap())
            };
            // It has no way to empty its cache, so the trainer must.
            assert_eq!(loss_after_training(true)?, loss_after_training(false)?);
            family!(m, |vb| m::stable_lm::Model::new(&serde_json::from_value(settings.clone()).unwrap(), vb), |model| {
                model.forward(&ids, 0)
            })
        }
        _ => family!(
            m,
            |vb| {
                let mut config = m::clip::ClipConfig::vit_base_patch32();
                let (text, vision) = (&mut config.text_config, &mut config.vision_config);
                (text.vocab_size, text.max_position_embeddings, vision.image_size, vision.patch_size) = (48, 32, 8, 4);
                (text.embed_dim, text.intermediate_size, text.projection_dim) = (16, 24, 8);
                (vision.embed_dim, vision.intermediate_size, vision.projection_dim) = (16, 24, 8);
                (text.num_hidden_layers, text.num_attention_heads) = (2, 2);
                (vision.num_hidden_layers, vision.num_attention_heads) = (2, 2);
                m::clip::ClipModel::new(vb, &config)
            },
            |model| model.forward(&pattern(&[2, 3, 8, 8])?, &ids).map(|logits| logits.0)
        ),
    }
}

fn check_unet(folder: PathBuf) -> Result<()> {
    let map = VarMap::new();
    let vb = VarBuilder::from_varmap(&map, DType::F32, &Cpu);
    // The untouched model is built first, which fills the map.
    check!(
        "unet",
        folder,
        vb,
        map.data().lock().unwrap().keys().cloned().collect(),
        m,
        |vb| {
            use m::stable_diffusion::unet_2d::{BlockConfig, UNet2DConditionModel, UNet2DConditionModelConfig};
            let block =
                |out_channels, use_cross_attn| BlockConfig { out_channels, use_cross_attn, attention_head_dim: 2 };
            let (blocks, sizes) = (vec![block(32, Some(1)), block(64, None)], UNet2DConditionModelConfig::default());
            let config = UNet2DConditionModelConfig {
                blocks,
                layers_per_block: 1,
                norm_num_groups: 8,
                cross_attention_dim: 6,
                ..sizes
            };
            UNet2DConditionModel::new(vb, 4, 4, false, config)
        },
        |model| model.forward(&pattern(&[1, 4, 4, 4])?, 3.0, &pattern(&[1, 3, 6])?)
    )
}

fn train_whisper(folder: PathBuf) -> Result<()> {
    use annotated::models::whisper::model::Whisper;

    let weights = candle_core::safetensors::load(folder.join("model.safetensors"), &Cpu)?;
    let vb = VarBuilder::from_tensors(weights, DType::F32, &Cpu);
    let mut model = with_checkpoint_names(vb, |vb| Whisper::load(&vb, config(&folder)))?;
    let clips = candle_core::safetensors::load(folder.join("clips.safetensors"), &Cpu)?;
    let run = |model: &mut Whisper, clip: usize| -> Result<(Tensor, Tensor)> {
        let ids = clips[&format!("ids.{clip}")].to_dtype(DType::U32)?;
        let length = ids.dim(1)? - 1;
        let audio = model.encoder.forward(&clips[&format!("features.{clip}")], true)?;
        let hidden = model.decoder.forward(&ids.narrow(1, 0, length)?, &audio, true)?;
        let logits = model.decoder.final_linear(&hidden)?;
        Ok((candle_nn::loss::cross_entropy(&logits.squeeze(0)?, &ids.narrow(1, 1, length)?.squeeze(0)?)?, logits))
    };

    let base = run(&mut model, 0)?.1;
    println!("{}", model.inject(&LoraConfig::new(8, 16.0, None).seed(0))?);
    let mut optimiser = AdamW::new_lr(model.trainable_vars(), 5e-4)?;
    for epoch in 1..=3 {
        let mut sum = 0.0;
        for clip in 0..clips.len() / 2 {
            let loss = run(&mut model, clip)?.0;
            optimiser.backward_step(&loss)?;
            sum += loss.to_scalar::<f32>()?;
        }
        println!("  epoch {epoch}: loss {:.3}", sum / (clips.len() / 2) as f32);
    }
    model.save_adapter(folder.join("adapter"))?;
    let logits = HashMap::from([("base", base), ("trained", run(&mut model, 0)?.1.detach())]);
    candle_core::safetensors::save(&logits, folder.join("logits.safetensors"))
}

fn main() -> Result<()> {
    let [_, name, folder] = <[String; 3]>::try_from(Vec::from_iter(std::env::args())).expect("a name and a folder");
    match name.as_str() {
        "unet" => check_unet(folder.into()),
        "train-whisper" => train_whisper(folder.into()),
        name => check_tiny(name, folder.into()),
    }
}
