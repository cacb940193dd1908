//! The learning rate's course over a run.

use std::f64::consts::PI;

use crate::setting::Choice;

/// How the learning rate changes after the warm-up. Each gives the rates of transformers' schedule of that name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Schedule {
    /// Stays at the peak.
    Constant,
    /// Falls to zero in a straight line.
    Linear,
    /// Falls to zero along half a cosine wave.
    Cosine,
}

impl Schedule {
    /// The share of the peak rate for the update that follows `done` others.
    pub(super) fn factor(self, done: usize, warmup: usize, total: usize) -> f64 {
        if done < warmup {
            return done as f64 / warmup as f64;
        }
        let progress = (done - warmup) as f64 / total.saturating_sub(warmup).max(1) as f64;
        match self {
            Self::Constant => 1.0,
            Self::Linear => 1.0 - progress,
            Self::Cosine => 0.5 * (1.0 + (PI * progress).cos()),
        }
    }
}

impl Choice for Schedule {
    fn all() -> Vec<(&'static str, Self)> {
        vec![("constant", Self::Constant), ("linear", Self::Linear), ("cosine", Self::Cosine)]
    }
}
