//! Confidence intervals of any score, by the jackknife: the score is taken again with each block of records left out.

use crate::layers::mix;
use crate::network::Metrics;

/// Enough to know a standard error within a tenth.
const MOST_BLOCKS: usize = 100;
const SHARES: [f64; 2] = [0.0, 1.0];

/// Indices of records or examples, in blocks that are independent of each other.
#[derive(Debug, Clone)]
pub(crate) struct Blocks {
    pub(crate) each: Vec<Vec<usize>>,
    /// How many independent groups they hold.
    groups: usize,
}

impl Blocks {
    /// Deals out whole `groups`, in an order that owes nothing to the file's.
    pub(crate) fn of(groups: Vec<Vec<usize>>) -> Self {
        let mut order = Vec::from_iter(0..groups.len());
        order.sort_by_key(|&group| mix(0, group as u64));
        let mut each = vec![Vec::new(); groups.len().min(MOST_BLOCKS)];
        (0..each.len()).cycle().zip(order).for_each(|(block, group)| each[block].extend(&groups[group]));
        each.iter_mut().for_each(|block| block.sort_unstable());
        Self { each, groups: groups.len() }
    }

    /// The same blocks of other things.
    pub(crate) fn map(&self, of_block: impl Fn(&[usize]) -> Vec<usize>) -> Self {
        Self { each: self.each.iter().map(|block| of_block(block)).collect(), groups: self.groups }
    }

    /// The indices in all blocks but one, or in all, in order.
    pub(crate) fn without(&self, left_out: Option<usize>) -> Vec<usize> {
        let kept = self.each.iter().enumerate().filter(|(block, _)| Some(*block) != left_out);
        let mut indices = Vec::from_iter(kept.flat_map(|(_, own)| own).copied());
        indices.sort_unstable();
        indices
    }

    /// `whole` are the scores of all blocks, and `without` gives those of all but one.
    pub(crate) fn replicates(&self, whole: Metrics, without: impl FnMut(usize) -> Metrics) -> Replicates {
        let blocks = if self.each.len() > 1 { self.each.len() } else { 0 };
        Replicates { whole, without: (0..blocks).map(without).collect(), groups: self.groups }
    }
}

/// Scores, and the same with each block left out.
#[derive(Debug, Clone)]
pub(crate) struct Replicates {
    pub(crate) whole: Metrics,
    without: Vec<Metrics>,
    groups: usize,
}

impl Replicates {
    /// The 95% interval of a score that lies within `range`. There is none for a score that rests on one block.
    pub(crate) fn interval(&self, name: &str, range: [f64; 2]) -> Option<[f64; 2]> {
        let (value, values) = (*self.whole.get(name)?, self.values(name)?);
        let (variance, t) = (variance(&values), student_t(values.len() - 1));
        let (centre, reach) = if range == SHARES {
            // Wilson's, for the number of independent trials that vary as much. It is not empty at 0 and 1.
            let spread = value * (1.0 - value);
            let weight =
                t * t * if spread > 0.0 && variance > 0.0 { variance / spread } else { 1.0 / self.groups as f64 };
            ((value + weight / 2.0) / (1.0 + weight), (weight * (spread + weight / 4.0)).sqrt() / (1.0 + weight))
        } else {
            (value, t * variance.sqrt())
        };
        let ends = [(centre - reach).max(range[0]).min(value), (centre + reach).min(range[1]).max(value)];
        Some(ends).filter(|ends| ends.iter().all(|end| end.is_finite()))
    }

    /// A score less that of `other` on the same blocks, and the 95% interval of that difference.
    pub(crate) fn difference(&self, other: &Self, name: &str, range: [f64; 2]) -> Option<(f64, [f64; 2])> {
        let value = self.whole.get(name)? - other.whole.get(name)?;
        let values = Vec::from_iter(self.values(name)?.iter().zip(other.values(name)?).map(|(own, other)| own - other));
        let (variance, t) = (variance(&values), student_t(values.len() - 1));
        // A few records that all agree prove little.
        let reach = if range == SHARES && variance < 1e-24 { t * t / self.groups as f64 } else { t * variance.sqrt() };
        let widest = range[1] - range[0];
        reach.is_finite().then(|| (value, [(value - reach).max(-widest), (value + reach).min(widest)]))
    }

    fn values(&self, name: &str) -> Option<Vec<f64>> {
        let values: Vec<f64> = self.without.iter().map(|scores| scores.get(name).copied()).collect::<Option<_>>()?;
        (values.len() > 1 && values.iter().all(|value| value.is_finite())).then_some(values)
    }
}

fn variance(replicates: &[f64]) -> f64 {
    let count = replicates.len() as f64;
    let mean = replicates.iter().sum::<f64>() / count;
    replicates.iter().map(|value| (value - mean).powi(2)).sum::<f64>() * (count - 1.0) / count
}

/// The 97.5th percentile of Student's distribution, past its table by the Cornish-Fisher series.
fn student_t(degrees: usize) -> f64 {
    let series = [1.959_964, 2.372_272, 2.822_499, 2.555_850, 1.589_534];
    let of_series = || series.iter().rfold(0.0, |sum, term| term + sum / degrees as f64);
    [12.706, 4.303, 3.182].get(degrees - 1).copied().unwrap_or_else(of_series)
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    const ANY: [f64; 2] = [f64::NEG_INFINITY, f64::INFINITY];

    fn of_mean(values: &[f64], group_size: usize) -> Replicates {
        let blocks = Blocks::of(Vec::from_iter(0..values.len()).chunks(group_size).map(Vec::from).collect());
        let mean = |indices: Vec<usize>| {
            [("mean".to_owned(), indices.iter().map(|&at| values[at]).sum::<f64>() / indices.len() as f64)].into()
        };
        blocks.replicates(mean(blocks.without(None)), |block| mean(blocks.without(Some(block))))
    }

    #[track_caller]
    fn assert_ends(ends: Option<[f64; 2]>, expected: [f64; 2]) {
        assert!(ends.unwrap().iter().zip(expected).all(|(end, expected)| (end - expected).abs() < 2e-3), "{ends:?}");
    }

    #[test]
    fn a_mean_has_students_interval_and_a_perfect_share_an_open_one() {
        assert_ends(of_mean(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], 1).interval("mean", ANY), [1.5367, 5.4633]);
        assert_ends(of_mean(&[1.0; 24], 1).interval("mean", SHARES), [0.8487, 1.0]);
        assert_eq!(of_mean(&[1.0, 2.0], 2).interval("mean", ANY), None);
        let beats = |count| {
            of_mean(&vec![1.0; count], 1).difference(&of_mean(&vec![0.0; count], 1), "mean", SHARES).unwrap().1[0] > 0.0
        };
        assert_eq!([3, 24].map(beats), [false, true]);
    }

    #[test]
    fn it_covers_the_truth_19_times_in_20_also_for_repeated_records() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        let covers = |_: &usize| {
            let values = Vec::from_iter((0..40).flat_map(|_| [f64::from(rng.random_bool(0.8)); 3]));
            of_mean(&values, 3).interval("mean", SHARES).is_some_and(|[low, high]| (low..=high).contains(&0.8))
        };
        let covered = (0..500).filter(covers).count();
        assert!((465..=492).contains(&covered), "{covered}");
    }
}
