//! Trains the adapter of any [`LoraModel`](crate::LoraModel) on your own examples and loss.
//!
//! ```
//! use candle_core::{Device, Module, Tensor};
//! use lora_core::prelude::*;
//! use lora_core::train::{Examples, Trainer};
//!
//! # fn main() -> lora_core::Result<()> {
//! let inputs = Tensor::new(&[[1f32, 0.], [0., 1.]], &Device::Cpu)?;
//! let targets = Tensor::new(&[[0f32, 1.], [1., 0.]], &Device::Cpu)?;
//! let mut model = vec![lora_core::Adapted::from(candle_nn::Linear::new(inputs.clone(), None))];
//! model.inject(&LoraConfig::new(2, 4.0, None))?;
//!
//! let batches = [(inputs, targets)];
//! let examples = Examples::batches(&batches, |model: &Vec<lora_core::Adapted<candle_nn::Linear>>, (x, y)| {
//!     candle_nn::loss::mse(&model[0].forward(x)?, y)
//! });
//! let report = Trainer::new().lr(0.05).steps(200).train(&mut model, &examples, |step| println!("{}", step.loss()))?;
//! assert!(report.loss().unwrap() < 1e-3);
//! # Ok(())
//! # }
//! ```

#[cfg(feature = "cli")]
pub(crate) mod blocks;
mod card;
mod cluster;
#[cfg(feature = "text")]
mod dataset;
#[cfg(feature = "text")]
mod defaults;
mod examples;
#[cfg(feature = "text")]
mod files;
mod folder;
mod gradients;
#[cfg(feature = "text")]
mod grpo;
pub(crate) mod identity;
mod interrupt;
#[cfg(feature = "cli")]
pub(crate) mod intervals;
mod launch;
#[cfg(feature = "text")]
pub(crate) mod memory;
mod metrics;
mod migration;
#[cfg(feature = "mpi")]
mod mpi;
mod optimizer;
pub(crate) mod page;
mod parameter;
mod plan;
mod plot;
mod report;
#[cfg(feature = "text")]
mod reward;
mod run;
mod schedule;
mod score;
mod state;
pub(crate) mod svg;
#[cfg(feature = "tensorboard")]
mod tensorboard;
mod trainer;
mod trend;

pub use cluster::Cluster;
pub use examples::Examples;
pub(crate) use launch::Launch;
pub(crate) use report::Observer;
pub use report::{Ending, Report, Step};
#[cfg(feature = "text")]
pub use reward::{Answer, Reward};
pub use schedule::Schedule;
pub(crate) use score::Evaluation;
pub use score::{Score, confusion, evaluate, evaluate_mut, metrics, metrics_mut};
pub(crate) use trainer::Settings;
pub use trainer::{Amount, Trainer};
pub(crate) use trend::Trend;

pub use crate::network::{ClassScore, Confusion, Loss, Metrics};
