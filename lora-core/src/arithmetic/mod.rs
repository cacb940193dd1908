//! Makes adapters of other adapters, or of two checkpoints, one layer at a time. No model is held in memory.
//!
//! ```no_run
//! use lora_core::arithmetic::{Combination, Method};
//!
//! let mix = Combination::new([("legal", 0.7), ("polite", 0.3)]).method(Method::Ties).rank(16);
//! println!("{:.1}% of the update is kept", 100.0 * mix.save("mixed")?.kept);
//! # Ok::<(), lora_core::Error>(())
//! ```

mod changes;
mod combination;
mod difference;
mod extraction;
mod factors;
mod folder;
mod merging;
mod sources;
mod svd;

pub use self::combination::Combination;
pub use self::extraction::Extraction;
pub use self::merging::Method;

/// What was written.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Written {
    /// The share of the update that the adapter holds, by the sum of its squares over all layers.
    pub kept: f64,
    /// The adapter's rank.
    pub rank: usize,
}

/// Sums of squares.
#[derive(Debug, Clone, Copy, Default)]
struct Energy {
    whole: f64,
    kept: f64,
}

impl Energy {
    fn add(&mut self, whole: f64, kept: f64) {
        (self.whole, self.kept) = (self.whole + whole, self.kept + kept);
    }

    fn written(self, rank: usize) -> Written {
        Written { kept: if self.whole > 0.0 { (self.kept / self.whole).min(1.0) } else { 1.0 }, rank }
    }
}
