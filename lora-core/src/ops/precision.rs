//! The arithmetic of matrix multiplications with frozen weights, and of attention.

use std::cell::Cell;
use std::fmt;

use super::cpu;

/// How a layer multiplies by its frozen weight, and how attention multiplies, forward and backward.
///
/// It applies to f32 arithmetic on the CPU, with weights of any type. Adapters and their gradients are always f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// In f32.
    #[default]
    Exact,
    /// In 16-bit integers, with a scale for each row and column. A gradient moves by well under 1% of its norm.
    ///
    /// Rows that 16 bits cannot hold, because of huge outliers or values that are not finite, are multiplied in f32. So
    /// are the few rows of a step of decoding.
    Fast,
}

thread_local!(static IS_HELD_EXACT: Cell<bool> = const { Cell::new(false) });

impl Precision {
    /// The faster of the two on this processor: `Fast` with VNNI, or with AVX2 on AMD's cores.
    pub fn fastest() -> Self {
        if cpu::beats_floats() && cpu::is_enabled() { Self::Fast } else { Self::Exact }
    }

    /// As flags and saved runs spell it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Exact => "exact",
            Self::Fast => "fast",
        }
    }

    pub(super) fn is_integer(self) -> bool {
        self == Self::Fast
    }

    /// This precision, unless the thread is inside [`exactly`].
    pub(crate) fn unless_held_exact(self) -> Self {
        if IS_HELD_EXACT.get() { Self::Exact } else { self }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// Runs `work` with every layer at [`Precision::Exact`].
pub(crate) fn exactly<R>(work: impl FnOnce() -> R) -> R {
    holding_exact(true, work)
}

/// Runs `work` with each layer at its own precision, even inside [`exactly`].
pub(crate) fn at_own_precision<R>(work: impl FnOnce() -> R) -> R {
    holding_exact(false, work)
}

fn holding_exact<R>(is_held: bool, work: impl FnOnce() -> R) -> R {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_HELD_EXACT.set(self.0);
        }
    }
    let _restore = Restore(IS_HELD_EXACT.replace(is_held));
    work()
}
