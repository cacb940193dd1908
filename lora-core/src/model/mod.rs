//! Walking a model, and the operations on all its layers at once.

mod before;
mod caches;
mod checksum;
mod combine;
mod containers;
mod conventions;
mod duplicate;
mod gradients;
pub(crate) mod heads;
mod in_torch;
mod inject;
mod naming;
mod new_heads;
mod notes;
mod operations;
mod plain;
mod reads;
mod recompute;
mod renames;
mod sharing;
mod snapshot;
mod summary;
mod towers;
mod tying;
mod visit;

pub(crate) use caches::with_empty_caches;
pub(crate) use checksum::base_checksum;
pub use conventions::Conventions;
pub use duplicate::{ByClone, Duplicate, DuplicateProbe, NotClone};
pub(crate) use gradients::{Finding, spot_check};
pub use gradients::{GradientReport, check_gradients, check_gradients_mut};
pub(crate) use inject::{nearest, roles};
pub(crate) use naming::name_layers;
pub use naming::with_checkpoint_names;
pub use operations::LoraOps;
pub(crate) use operations::{
    DEFAULT_ADAPTER, freeze_adapters, has_dropout, inexact_precision, is_dropping, next_training_key,
    set_embedding_dtype, token_rows, var_names_by_field,
};
pub(crate) use reads::Reads;
pub use recompute::checkpointed;
pub(crate) use renames::renamed_by_transformers;
pub(crate) use snapshot::{NamedLayer, Snapshot, layers};
pub use summary::Summary;
pub(crate) use towers::frozen_identity;
pub(crate) use tying::link_tied;
pub use visit::{LoraModel, Visitor, VisitorMut};
