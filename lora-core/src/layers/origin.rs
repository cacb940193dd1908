//! Where a layer's weight was read from.

use std::sync::{Arc, OnceLock};

use candle_core::TensorId;

#[derive(Debug, Clone)]
pub(crate) struct Provenance {
    /// The ids of the weight and the bias as the layer was given them, before they were detached.
    pub(crate) weight: TensorId,
    pub(crate) bias: Option<TensorId>,
    /// Whether the weight was a variable, as those that a `VarMap` makes up are.
    pub(crate) is_variable: bool,
    /// For a weight that is several tensors joined: its own name, and their ids.
    pub(crate) joined: Option<(String, Arc<[TensorId]>)>,
    pub(crate) origin: OnceLock<Origin>,
}

/// What `with_checkpoint_names` found out about one layer.
#[derive(Debug, Clone)]
pub(crate) struct Origin {
    pub(crate) name: CheckpointName,
    /// The weights that the constructor read and that no layer holds. A model has no other place to keep them.
    pub(crate) unheld: Arc<[String]>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum CheckpointName {
    Own(String),
    /// Its weight is that of the layer of this name, so the checkpoint does not tell its own.
    TiedTo(String),
    Unknown,
}
