//! How a checkpoint is turned into a model.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use candle_core::{DType, Device, Tensor};

use crate::config::TaskName;
use crate::ops::{Precision, Quantization};

/// Where and in what precision a model is loaded. The default is f32 arithmetic on the CPU.
#[derive(Debug, Clone)]
pub struct LoadOptions {
    pub(crate) device: Device,
    pub(crate) dtype: DType,
    pub(crate) quantization: Option<Quantization>,
    pub(crate) precision: Precision,
    pub(crate) labels: Option<Vec<String>>,
    pub(crate) class_names: Option<Vec<String>>,
    /// Whether labels from 0 up stand for the rows of a head that has names.
    pub(crate) numbers_are_rows: bool,
    pub(crate) task: Option<TaskName>,
    /// The task that the data is for, or why it does not tell.
    pub(crate) task_of_data: Result<Option<TaskName>, String>,
    /// Whether a decoder too goes by that.
    pub(crate) has_labelled_texts: bool,
    pub(crate) base_dropout: bool,
    /// Whether it is known that no image will come.
    pub(crate) is_text_only: bool,
    pub(crate) seed: u64,
    /// Hands out tensors that have a shape but take no memory, to list a model's layers.
    pub(crate) shapes_only: bool,
    /// Gives a classifier that has no head a stand-in for one.
    pub(crate) may_lack_head: bool,
    /// The weights that have been read, so that further models of the same checkpoint need no memory for theirs.
    pub(crate) shared: Option<Arc<Mutex<HashMap<String, Tensor>>>>,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self {
            device: Device::Cpu,
            dtype: DType::F32,
            quantization: None,
            precision: Precision::Exact,
            labels: None,
            class_names: None,
            numbers_are_rows: true,
            task: None,
            task_of_data: Ok(None),
            has_labelled_texts: false,
            base_dropout: false,
            is_text_only: false,
            seed: 0,
            shapes_only: false,
            may_lack_head: false,
            shared: None,
        }
    }
}

impl LoadOptions {
    /// The device that holds the weights.
    #[must_use]
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// The type of the base model's arithmetic. Under f32 on the CPU, 16-bit weights stay 16 bits wide in memory.
    #[must_use]
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// Quantises each linear layer as it is read, except the output head and those whose input size is not a multiple
    /// of 32.
    #[must_use]
    pub fn quantization(self, quantization: impl Into<Option<Quantization>>) -> Self {
        Self { quantization: quantization.into(), ..self }
    }

    /// How layers multiply by their frozen weights, as for [`set_precision`](crate::LoraOps::set_precision).
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// The classes that a classifier is to tell apart, in the order of its logits.
    ///
    /// The checkpoint's head is kept if it has these classes, or if they are its rows' numbers. Otherwise the model gets
    /// a new one.
    #[must_use]
    pub fn labels(self, labels: impl Into<Option<Vec<String>>>) -> Self {
        Self { labels: labels.into(), ..self }
    }

    /// Names the classes in the order of the head's rows, and so says what the numbers among a data set's labels stand
    /// for. A head that was saved with no names takes these.
    #[must_use]
    pub fn class_names(self, names: impl Into<Option<Vec<String>>>) -> Self {
        Self { class_names: names.into(), ..self }
    }

    /// What the model is for. Without it, that is classifying if there are [`labels`](Self::labels), and else what the
    /// checkpoint was made for. With it, a decoder gets a classification or regression head in place of its own.
    #[must_use]
    pub fn task(self, task: impl Into<Option<TaskName>>) -> Self {
        Self { task: task.into(), ..self }
    }

    /// Also applies, in training, the dropout that the checkpoint's config asks for, as transformers does.
    #[must_use]
    pub fn base_dropout(self, base_dropout: bool) -> Self {
        Self { base_dropout, ..self }
    }

    /// Fixes the first weights of a new head.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }
}
