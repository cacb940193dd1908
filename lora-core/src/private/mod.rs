//! What the macros' output calls. None of this is public API.
//!
//! A macro sees only syntax, so several types here leave a choice to the compiler. Each has a method that exists only
//! for some type parameters, and derefs to a fallback with a method of the same name. Method lookup takes the first
//! that applies.

mod capture;
mod fields;
mod ops;
mod receivers;
mod shapes;
mod walk;

pub use {candle_nn, inventory};

pub use self::capture::{Failure, Keep, OwnWay, Shown, captured};
pub use self::fields::{Field, Owner, boxed, each, norm, shared};
pub use self::ops::{Differentiable, Op};
pub use self::receivers::Probe;
pub use self::shapes::{Fallible, Indexed, check_shapes};
pub use self::walk::{walk, walk_layer};
pub use crate::layers::ForwardPass;
pub use crate::model::{ByClone, Duplicate, DuplicateProbe, NotClone};
pub use crate::shapes::rules::Size;
#[cfg(feature = "text")]
pub use crate::tasks::{ObjectiveEntry, TaskEntry};
