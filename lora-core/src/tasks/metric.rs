//! How a metric is shown.

use crate::network::{self, Metrics};

/// The share of pairs whose chosen answer has the higher mean log-probability. It needs no reference.
pub(super) const RANKING_ACCURACY: &str = "ranking_accuracy";

/// A metric that progress and scores show in words.
#[derive(Debug, Clone, Copy)]
pub struct Metric {
    pub(crate) name: &'static str,
    /// `None` for a share, which is shown in percent.
    decimals: Option<usize>,
    /// The least and the most that it can be.
    pub(crate) range: [f64; 2],
}

impl Metric {
    /// The share that is right.
    pub const ACCURACY: Self = Self::share(network::ACCURACY);
    /// Those of [`Loss::of_pairs`](crate::train::Loss::of_pairs).
    pub const OF_PAIRS: &'static [Self] =
        &[Self::ACCURACY, Self::number(network::MARGIN, 3), Self::share(RANKING_ACCURACY)];

    /// One from 0 to 1, which is shown in percent.
    pub const fn share(name: &'static str) -> Self {
        Self { name, decimals: None, range: [0.0, 1.0] }
    }

    /// One from 0 to 1, which is shown as it is.
    pub const fn fraction(name: &'static str, decimals: usize) -> Self {
        Self { decimals: Some(decimals), ..Self::share(name) }
    }

    /// One from -1 to 1.
    pub const fn correlation(name: &'static str) -> Self {
        Self::number(name, 4).within([-1.0, 1.0])
    }

    /// Any other.
    pub const fn number(name: &'static str, decimals: usize) -> Self {
        Self { name, decimals: Some(decimals), range: [f64::NEG_INFINITY, f64::INFINITY] }
    }

    pub(crate) const fn within(self, range: [f64; 2]) -> Self {
        Self { range, ..self }
    }

    pub(crate) fn shown(&self, value: f64) -> String {
        self.decimals.map_or_else(|| format!("{:.1}%", 100.0 * value), |decimals| format!("{value:.decimals$}"))
    }

    /// After a comma, if it is among `metrics`.
    pub(crate) fn in_words(&self, metrics: &Metrics) -> Option<String> {
        Some(format!(", {} {}", self.name, self.shown(*metrics.get(self.name)?)))
    }
}
