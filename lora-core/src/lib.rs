//! Declarative LoRA fine-tuning for [candle](https://docs.rs/candle-core) models.
//!
//! Two attributes make a model's linear, convolution and embedding layers take adapters. The constructor and the
//! forward pass stay as they were, and the adapters are saved as Hugging Face PEFT's own files.
//!
//! ```
//! use candle_core::{DType, Device, Module, Result, Tensor};
//! use candle_nn::{Linear, RmsNorm, VarBuilder, VarMap};
//! use lora_core::prelude::*;
//!
//! #[replace_layer_fields]
//! #[derive(LoraModel)]
//! struct Block {
//!     up: Linear,
//!     norm: RmsNorm,
//! }
//!
//! #[replace_layer_fields]
//! impl Block {
//!     fn new(vb: VarBuilder) -> Result<Self> {
//!         Ok(Self { up: candle_nn::linear(4, 8, vb.pp("up"))?, norm: candle_nn::rms_norm(8, 1e-5, vb.pp("norm"))? })
//!     }
//!
//!     fn forward(&self, x: &Tensor) -> Result<Tensor> {
//!         self.norm.forward(&self.up.forward(x)?)
//!     }
//! }
//!
//! # fn main() -> Result<()> {
//! let vb = VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu);
//! let mut model = with_checkpoint_names(vb, Block::new)?;
//! let summary = model.inject(&LoraConfig::new(2, 4.0, None).targets(["up"]))?;
//! assert_eq!(summary.trainable_parameters(), 2 * (4 + 8));
//!
//! // candle's own `RmsNorm` would have dropped this gradient.
//! let loss = model.forward(&Tensor::ones((1, 4), DType::F32, &Device::Cpu)?)?.sum_all()?;
//! let gradients = loss.backward()?;
//! assert!(model.trainable_vars().iter().all(|var| gradients.get(var).is_some()));
//! # Ok(())
//! # }
//! ```
//!
//! | To | See |
//! |---|---|
//! | convert a model | [`replace_layer_fields`], [`LoraModel`](macro@LoraModel), [`with_checkpoint_names`], [`check_gradients`] |
//! | add, switch and merge adapters | [`LoraConfig`], [`LoraOps`] |
//! | save and load them | [`AdapterFiles`] |
//! | add LoRA files to any candle model, with no attributes | [`with_merged_adapters`] |
//! | do what `lora train` and `lora sweep` do | `RunSpec` |
//! | combine adapters, change a rank, or extract one from a tuned model | `arithmetic` |
//! | train a model and a loss of your own | [`train::Trainer`], or any of candle's optimisers |
//! | write a faster forward pass | [`ops`], [`checkpointed`] |
//! | load a checkpoint, or add an architecture | [`ModelFiles`], [`ArchRegistry`], [`architecture`] |
//! | give a language model a vision tower | [`vision`] |
//! | add a task or an objective | [`declare`] |
//! | remember a constructor's arguments, or check them | [`capture`], [`shapes`](macro@shapes) |
//! | convert layers without macros | [`Lora`] |
//!
//! With default features there is no HTTP client, image decoder or argument parser. The features `hub`, `text`,
//! `parquet`, `xlsx`, `compressed`, `image` and `audio` add downloads and data sets, `annotate` the writing of
//! attributes, `arithmetic` that of adapters, `serve` a server, `tensorboard` event files, and `cli` adds all of them and the command.

// Some internals serve only the optional modules. The `cli` build has them all, and finds what is really unused.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]
#![cfg_attr(not(feature = "text"), allow(unreachable_pub, reason = "`declare` exports more with `text`"))]

// The macros name this crate by its path, also when it uses them itself.
extern crate self as lora_core;

mod adapter;
#[cfg(feature = "annotate")]
pub mod annotate;
#[cfg(feature = "arithmetic")]
pub mod arithmetic;
mod atomic;
#[cfg(feature = "audio")]
mod audio;
mod capture;
pub mod checkpoint;
#[cfg(feature = "cli")]
pub mod cli;
mod config;
pub mod data;
pub mod declare;
mod error;
pub mod export;
mod format;
pub mod generate;
mod hash;
mod heads;
#[cfg(feature = "text")]
mod images;
mod layers;
mod manual;
mod model;
mod network;
mod open;
pub mod ops;
mod outputs;
mod parallel;
pub mod prelude;
#[cfg(feature = "text")]
mod records;
mod registry;
mod results;
#[cfg(feature = "text")]
mod runs;
#[cfg(feature = "serve")]
pub mod serve;
mod setting;
pub mod shapes;
mod spill;
#[cfg(feature = "text")]
mod tasks;
mod terminal;
#[cfg(feature = "text")]
mod tokenizer;
pub mod train;
mod untrusted;
pub mod vision;

#[doc(hidden)]
#[path = "private/mod.rs"]
pub mod __private;

pub use adapter::{AdapterFiles, AdapterInfo, with_merged_adapters};
pub use capture::{Captured, Reinit, reinit};
pub use config::{BiasMode, LoraConfig, LoraInit, TaskName};
pub use error::{Error, Result};
pub use layers::{
    Adapted, BaseLayer, Conv1dLayerLike, Conv2dLayerLike, EmbeddingLayerLike, Experts, LayerNorm, LinearLayerLike,
    OpaqueLinear, RmsNorm, Saveable,
};
pub use lora_derive::{LoraModel, architecture, capture, replace_layer_fields, shapes};
pub use manual::{
    Either, Lora, LoraConv1d, LoraConv1dConfig, LoraConv2d, LoraConv2dConfig, LoraEmbedding, LoraEmbeddingConfig,
    LoraLinear, LoraLinearConfig, Merge, MergeError, MergeErrorOrError, NewLayers, SelectedLayers,
    SelectedLayersBuilder,
};
pub use model::{
    Conventions, GradientReport, LoraModel, LoraOps, Summary, Visitor, VisitorMut, check_gradients,
    check_gradients_mut, checkpointed, with_checkpoint_names,
};
pub use network::{CausalLm, EncoderDecoder, ImageClassifier, Model, Pass, Task, TextClassifier, TokenEncoder};
pub use open::ModelFiles;
pub use ops::Precision;
pub use registry::{ArchEntry, ArchOrder, ArchRegistry, Architecture, Loader};
#[cfg(feature = "text")]
pub use runs::{RunSpec, Swept, Trained, Trial};
pub use setting::Setting;
