//! The example of a user's own architecture trains, saves and merges like a built-in one.

#[allow(dead_code, reason = "its main is the command")]
#[path = "../../../examples/examples/own_architecture.rs"]
mod example;

use candle_core::{Device, Tensor};
use candle_nn::{AdamW, Conv2d, Conv2dConfig, Linear, Optimizer};
use lora_core::checkpoint::Checkpoint;
use lora_core::export::save_merged;
use lora_core::prelude::*;
use lora_core::{ArchEntry, Loader, Model, ops};
use lora_tests::assert_close;
use tempfile::TempDir;

use crate::support::*;

#[test]
fn the_example_learns_through_its_convolutions() {
    let mut model = try_load(model_folder("convnet"), with_labels(&["first", "second"])).unwrap();
    let summary = model.inject(&LoraConfig::new(2, 4.0, None).seed(0)).unwrap();
    assert_eq!(summary.trainable_parameters(), 2 * (27 + 8) + 2 * (72 + 16) + 2 * (16 + 1));

    let classes = Tensor::new(&[0u32, 1], &Device::Cpu).unwrap();
    let loss = |model: &Model| ops::cross_entropy(&logits(model), &classes).unwrap();
    let mut optimizer = AdamW::new_lr(model.trainable_vars(), 0.02).unwrap();
    assert!(loss(&model).to_scalar::<f32>().unwrap() > 0.6);
    for _ in 0..60 {
        optimizer.backward_step(&loss(&model)).unwrap();
    }
    assert!(loss(&model).to_scalar::<f32>().unwrap() < 0.1);

    let out = TempDir::new().unwrap();
    save_merged(&model, &checkpoint("convnet"), &out, None).unwrap();
    assert_close(&logits(&load(&out)), &logits(&model), 1e-3);
}

#[test]
fn the_loader_names_layers_after_the_checkpoint() -> lora_core::Result<()> {
    #[replace_layer_fields]
    #[derive(Clone, LoraModel)]
    struct Renamed {
        first: Conv2d,
        second: Conv2d,
        head: Linear,
    }

    impl ImageClassifier for Renamed {
        fn logits(&self, pixels: &Tensor, _: &Pass) -> candle_core::Result<Tensor> {
            pixels.apply(&self.first)?.relu()?.apply(&self.second)?.relu()?.flatten_from(2)?.mean(2)?.apply(&self.head)
        }
    }

    #[replace_layer_fields]
    impl Architecture for Renamed {
        fn detect(_: &Checkpoint) -> bool {
            true
        }

        fn load(loader: &mut Loader) -> lora_core::Result<Model> {
            let (vb, halving) = (loader.var_builder(), Conv2dConfig { stride: 2, padding: 1, ..Default::default() });
            let head = loader.classifier(16, vb.pp("classifier"))?;
            let first = candle_nn::conv2d(3, 8, 3, halving, vb.pp("stages.0"))?;
            loader.image_classifier(Self {
                first,
                second: candle_nn::conv2d(8, 16, 3, halving, vb.pp("stages.1"))?,
                head,
            })
        }

        fn default_targets() -> &'static [&'static str] {
            &["stages.0", "stages.1"]
        }
    }

    let (options, out) = (with_labels(&["a", "b", "c"]), TempDir::new().unwrap());
    let mut renamed = ArchEntry::new::<Renamed>("renamed").load(&checkpoint("convnet"), &options)?;
    let summary = renamed.inject(&LoraConfig::new(2, 4.0, None))?;
    assert_eq!((summary.layers(), summary.to_string().contains("note:")), (vec!["stages.0", "stages.1"], false));
    renamed.trainable_vars().iter().try_for_each(|var| var.set(&lora_tests::random(var.dims(), 1)))?;
    renamed.save_adapter(&out)?;

    let mut plain = try_load(model_folder("convnet"), options)?;
    plain.load_adapter(&out)?;
    assert_close(&logits(&plain), &logits(&renamed), 1e-5);
    Ok(())
}

/// A decoder of one attention layer, with the slip of that number.
#[replace_layer_fields]
#[derive(Clone, LoraModel)]
struct Slipping<const SLIP: u8> {
    embed: candle_nn::Embedding,
    lm_head: Linear,
}

impl<const SLIP: u8> CausalLm for Slipping<SLIP> {
    fn hidden_states(&self, ids: &Tensor, pass: &Pass) -> candle_core::Result<Tensor> {
        let (x, attention) = (ids.apply(&self.embed)?, ops::Attention::new(1, 1, 8));
        let attention = if SLIP == 2 { attention } else { attention.causal() };
        let pass = match SLIP {
            1 => &Pass::default(),
            3 => &pass.packed(ops::Packing::new(vec![3.min(x.dim(0)?); x.dim(0)?.div_ceil(3)])),
            _ => pass,
        };
        pass.attend(&attention, 0, &x, &x, &x)? + x
    }

    fn head(&self) -> &Adapted<Linear> {
        &self.lm_head
    }

    fn context_len(&self) -> usize {
        64
    }
}

impl<const SLIP: u8> Architecture for Slipping<SLIP> {
    fn detect(_: &Checkpoint) -> bool {
        true
    }

    fn load(loader: &mut Loader) -> lora_core::Result<Model> {
        let table = lora_tests::random(&[50, 8], 1);
        let lm_head = Linear::new(table.clone(), None).into();
        loader.causal_lm(Self { embed: candle_nn::Embedding::new(table, 8).into(), lm_head })
    }
}

#[test]
fn a_language_model_that_ignores_its_pass_is_refused_at_load() {
    let load = |entry: ArchEntry| entry.load(&checkpoint("llama"), &Default::default());
    assert_eq!(load(ArchEntry::new::<Slipping<0>>("sound")).unwrap().vocab_size(), Some(50));
    assert_refused(load(ArchEntry::new::<Slipping<1>>("one")), &["\"one\"", "packed behind another", "pass.attend"]);
    assert_refused(load(ArchEntry::new::<Slipping<2>>("two")), &["depends on later tokens"]);
    assert_refused(load(ArchEntry::new::<Slipping<3>>("three")), &["from the cache"]);
}
