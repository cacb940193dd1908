//! How a metric is shown.

use crate::network::{self, Metrics};

/// The share of pairs whose chosen answer has the higher mean log-probability. It needs no reference.
pub(super) const RANKING_ACCURACY: &str = "ranking_accuracy";

/// A metric that progress and scores show in words.
#[derive(Debug, Clone, Copy)]
pub struct Metric {
    name: &'static str,
    /// `None` for a share, which is shown in percent.
    decimals: Option<usize>,
}

impl Metric {
    /// The share that is right.
    pub const ACCURACY: Self = Self::share(network::ACCURACY);
    /// Those of [`Loss::of_pairs`](crate::train::Loss::of_pairs).
    pub const OF_PAIRS: &'static [Self] =
        &[Self::ACCURACY, Self::number(network::MARGIN, 3), Self::share(RANKING_ACCURACY)];

    /// One from 0 to 1.
    pub const fn share(name: &'static str) -> Self {
        Self { name, decimals: None }
    }

    /// Any other.
    pub const fn number(name: &'static str, decimals: usize) -> Self {
        Self { name, decimals: Some(decimals) }
    }

    /// After a comma, if it is among `metrics`.
    pub(crate) fn in_words(&self, metrics: &Metrics) -> Option<String> {
        let (name, value) = (self.name, metrics.get(self.name)?);
        Some(match self.decimals {
            Some(decimals) => format!(", {name} {value:.decimals$}"),
            None => format!(", {name} {:.1}%", 100.0 * value),
        })
    }
}
