//! A convolutional image classifier of one's own, which gets the whole `lora` command.
//!
//! ```sh
//! cargo run --release --example own_architecture -- inspect tests/fixtures/models/convnet
//! cargo run --release --example own_architecture -- train --model tests/fixtures/models/convnet \
//!     --data photos --out run --lr 0.01
//! ```

use candle_core::{D, Module, Result, Tensor};
use candle_nn::{Conv2d, Conv2dConfig, Linear, VarBuilder, conv2d};
use lora_core::checkpoint::Checkpoint;
use lora_core::prelude::*;
use lora_core::{Loader, Model};

fn main() -> std::process::ExitCode {
    lora_core::cli::main()
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct ConvNet {
    stages: Vec<Conv2d>,
    classifier: Linear,
}

#[replace_layer_fields]
impl ConvNet {
    fn new(channels: &[usize], classifier: Linear, vb: VarBuilder) -> Result<Self> {
        let halving = Conv2dConfig { stride: 2, padding: 1, ..Conv2dConfig::default() };
        let stage = |index: usize| conv2d(channels[index], channels[index + 1], 3, halving, vb.pp("stages").pp(index));
        Ok(Self { stages: (0..channels.len() - 1).map(stage).collect::<Result<_>>()?, classifier })
    }
}

impl ImageClassifier for ConvNet {
    #[shapes(pixels = [batch, 3, height, width])]
    fn logits(&self, pixels: &Tensor, _: &Pass) -> Result<Tensor> {
        let features = self.stages.iter().try_fold(pixels.clone(), |x, stage| stage.forward(&x)?.relu())?;
        self.classifier.forward(&features.flatten_from(2)?.mean(D::Minus1)?)
    }
}

#[architecture(id = "convnet")]
impl Architecture for ConvNet {
    fn detect(checkpoint: &Checkpoint) -> bool {
        checkpoint.model_type() == Some("convnet")
    }

    fn load(loader: &mut Loader) -> lora_core::Result<Model> {
        let channels: Vec<usize> = loader.checkpoint().setting("channels")?.unwrap_or_default();
        let [_, .., features] = channels[..] else {
            return Err(loader.checkpoint().setting_error("channels", "must list two sizes or more"));
        };
        let vb = loader.var_builder();
        let classifier = loader.classifier(features, vb.pp("classifier"))?;
        loader.image_classifier(Self::new(&channels, classifier, vb)?)
    }

    fn default_targets() -> &'static [&'static str] {
        &["stages.0", "stages.1"]
    }
}
