//! The plain Llama and ViT against the full ones.

use candle_core::{DType, Device, Module, Tensor};
use candle_nn::VarBuilder;
use lora_core::prelude::*;
use lora_core::{Model, Task};
use lora_models::plain::{llama, vit};
use lora_tests::{assert_close, random};

use crate::support::*;

fn weights(name: &str) -> VarBuilder<'static> {
    let files = std::fs::read_dir(model_folder(name)).unwrap().map(|entry| entry.unwrap().path());
    let shards = files.filter(|path| path.extension().is_some_and(|ending| ending == "safetensors"));
    VarBuilder::from_tensors(shards.flat_map(read_tensors).collect(), DType::F32, &Device::Cpu)
}

fn config(name: &str) -> serde_json::Value {
    read_json(model_folder(name).join("config.json"))
}

/// They agree before training. Then the plain one's gradients are right, and its adapter does the same in the full one.
fn assert_alike<M: LoraModel>(
    (mut plain, forward): (M, impl Fn(&M) -> candle_core::Result<Tensor>),
    (mut full, expected): (Model, impl Fn(&Model) -> Tensor),
    targets: &[&str],
) -> lora_core::Result<()> {
    let before = expected(&full);
    assert_close(&forward(&plain)?, &before, 1e-4);

    plain.inject(&LoraConfig::new(2, 4.0, None).targets(targets.iter().copied()).seed(0))?;
    for (seed, var) in (0..).zip(plain.trainable_vars()) {
        var.set(&(random(var.dims(), seed) * 0.1)?)?;
    }
    check_gradients(&plain, |plain| forward(plain)?.sin()?.mean_all())?;
    let out = tempfile::tempdir().unwrap();
    plain.save_adapter(&out)?;
    full.load_adapter(&out)?;
    assert_close(&forward(&plain)?, &expected(&full), 1e-4);
    assert!(lora_tests::max_difference(&expected(&full), &before) > 1e-2);
    Ok(())
}

#[test]
fn the_plain_llama_is_the_full_one() -> lora_core::Result<()> {
    let ids = Tensor::from_iter((0..40u32).map(|at| at * 7), &Device::Cpu)?;
    for name in ["llama", "llama3"] {
        let config = serde_json::from_value(config(name)).unwrap();
        let plain = with_checkpoint_names(weights(name), |vb| llama::Llama::load(&config, vb))?;
        let forward = |plain: &llama::Llama| plain.forward(&ids.unsqueeze(0)?)?.squeeze(0);
        let expected = |full: &Model| {
            decoder(full).head().forward(&decoder(full).hidden_states(&ids, &Pass::default()).unwrap()).unwrap()
        };
        assert_alike((plain, forward), (load(model_folder(name)), expected), &["q_proj", "k_proj", "down_proj"])?;
    }
    Ok(())
}

#[test]
fn the_plain_vit_is_the_full_one() -> lora_core::Result<()> {
    let (config, pixels) = (serde_json::from_value(config("vit")).unwrap(), random(&[2, 3, 16, 16], 1));
    let plain = with_checkpoint_names(weights("vit"), |vb| vit::Vit::load(&config, vb))?;
    let expected = |full: &Model| {
        let Task::ImageClassifier(full) = full.task() else { panic!("{full:?} takes no images") };
        full.logits(&pixels, &Pass::default()).unwrap()
    };
    let forward = |plain: &vit::Vit| plain.forward(&pixels);
    assert_alike((plain, forward), (load(model_folder("vit")), expected), &["query", "intermediate.dense"])
}
