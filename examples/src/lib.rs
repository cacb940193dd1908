//! The models that the `lora` command runs: plain candle code with `lora-core`'s attributes.
//!
//! | Task | Architectures |
//! |---|---|
//! | Text generation, and classification and embeddings from the last token | [`Llama`], [`Mistral`], [`Qwen2`], [`Qwen3`], [`Qwen3_5`], [`Gemma3`], [`Gemma4`], [`Phi3`], [`SmolLm3`], [`Qwen3Moe`], [`Mixtral`], [`Gpt2`] |
//! | Text about images | [`Idefics3`], [`Gemma3`], [`Gemma4`], [`Qwen3_5`] |
//! | Classification, regression, NER, reranking and embeddings | [`Bert`], [`Roberta`], [`XlmRoberta`], [`DistilBert`], [`MpNet`], [`ModernBert`] |
//! | Text to text | [`T5`] |
//! | Speech to text | [`Whisper`] |
//! | Image classification | [`Vit`], [`Dinov2`], [`ResNet`] |
//!
//! It also declares the tasks `qa` and `reward`, and the objectives `simpo`, `orpo` and `ipo`. To learn how a model is
//! converted, read [`plain`].
//!
//! Each registers itself when this crate is linked. A program that names nothing else of it needs
//! `use lora_models as _;`.

mod bert;
mod decoder;
mod gemma;
mod gpt2;
mod head;
mod idefics3;
mod llama;
mod modernbert;
mod objectives;
mod patches;
pub mod plain;
mod position_bias;
mod projections;
mod qwen3_5;
mod resnet;
mod settings;
mod siglip;
mod t5;
mod tasks;
mod tensors;
mod vit;
mod whisper;

use std::path::Path;

use lora_core::checkpoint::{Checkpoint, LoadOptions};
use lora_core::{ArchRegistry, Model, Result, capture};

pub use crate::bert::{Bert, DistilBert, MpNet, Roberta, XlmRoberta};
pub use crate::gemma::{Gemma3, Gemma4};
pub use crate::gpt2::Gpt2;
pub use crate::idefics3::Idefics3;
pub use crate::llama::{Llama, Mistral, Mixtral, Phi3, Qwen2, Qwen3, Qwen3Moe, SmolLm3};
pub use crate::modernbert::ModernBert;
pub use crate::qwen3_5::Qwen3_5;
pub use crate::resnet::ResNet;
pub use crate::t5::T5;
pub use crate::vit::{Dinov2, Vit};
pub use crate::whisper::Whisper;

/// Loads a hub id, a folder or a weights file, with whichever linked architecture recognises it.
///
/// The result remembers its arguments. So after training on a quantised base, the full one is a line away:
///
/// ```no_run
/// use lora_core::checkpoint::LoadOptions;
/// use lora_core::ops::Quantization;
///
/// let quantized = LoadOptions::default().quantization(Quantization::Q4_0);
/// let small = lora_models::load("HuggingFaceTB/SmolLM2-135M", quantized)?;
/// let full = small.reinit_with(|args| args.options = LoadOptions::default())?;
/// # Ok::<(), lora_core::Error>(())
/// ```
#[capture]
pub fn load(location: impl AsRef<Path>, options: LoadOptions) -> Result<Model> {
    ArchRegistry::linked()?.load(&Checkpoint::open(location)?, &options)
}
