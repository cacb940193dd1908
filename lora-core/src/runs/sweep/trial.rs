//! One rate and rank of a sweep, and the rounds in which such trials compete.

use serde::{Deserialize, Serialize};

/// How far a sweep has taken one rate and rank.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Trial {
    /// The peak learning rate.
    pub lr: f64,
    /// The adapter's rank.
    pub rank: usize,
    /// Each step at which it was compared, with its held-out loss.
    pub scores: Vec<(usize, f64)>,
    /// Whether it ran to its end.
    pub is_finished: bool,
    /// Whether its loss became infinite or NaN.
    pub has_diverged: bool,
}

impl Trial {
    pub(super) fn new(lr: f64, rank: usize) -> Self {
        Self { lr, rank, scores: Vec::new(), is_finished: false, has_diverged: false }
    }

    /// Its latest held-out loss, unless it has diverged.
    pub fn eval_loss(&self) -> Option<f64> {
        self.scores.last().filter(|_| !self.has_diverged).map(|&(_, loss)| loss)
    }

    /// The step of its latest score.
    pub fn steps(&self) -> usize {
        self.scores.last().map_or(0, |&(step, _)| step)
    }

    pub(crate) fn outcome(&self) -> &'static str {
        match self {
            Self { has_diverged: true, .. } => "diverged",
            Self { is_finished: true, .. } => "finished",
            _ => "dropped",
        }
    }

    fn has_ended(&self) -> bool {
        self.is_finished || self.has_diverged
    }

    /// What it is ranked by in the round that ends at `step`, whatever became of it later. `None` until it has come so far.
    fn loss_at(&self, step: usize) -> Option<f64> {
        let scored = self.scores.iter().find(|(at, _)| *at >= step).map(|&(_, loss)| loss);
        scored.or(self.has_ended().then(|| self.eval_loss().unwrap_or(f64::INFINITY)))
    }
}

/// The finished trial with the lowest loss.
pub(super) fn best(trials: &[Trial]) -> Option<usize> {
    lowest(trials, |trial| trial.is_finished)
}

fn lowest(trials: &[Trial], is_meant: fn(&Trial) -> bool) -> Option<usize> {
    let scored =
        trials.iter().enumerate().filter(|(_, it)| is_meant(it)).filter_map(|(at, it)| Some((at, it.eval_loss()?)));
    scored.min_by(|left, right| left.1.total_cmp(&right.1)).map(|(at, _)| at)
}

/// The trial to take further, and the step to pause at. It follows from the scores alone, so a sweep can stop anywhere.
///
/// This is successive halving. Every trial has the schedule of a whole run of `total` steps, so none is wasted.
pub(super) fn next(trials: &[Trial], total: usize) -> Option<(usize, Option<usize>)> {
    let rounds =
        [(total.div_ceil(5), trials.len().div_ceil(2).max(2)), ((9 * total).div_ceil(20), trials.len().div_ceil(8))];
    let mut running = Vec::from_iter(0..trials.len());
    for (pause, kept) in rounds.into_iter().filter(|&(pause, kept)| pause < total && kept < trials.len()) {
        if let Some(&behind) = running.iter().find(|&&at| trials[at].loss_at(pause).is_none()) {
            return Some((behind, Some(pause)));
        }
        let loss = |at: usize| trials[at].loss_at(pause).unwrap_or(f64::INFINITY);
        running.sort_by(|&left, &right| loss(left).total_cmp(&loss(right)));
        running.truncate(kept);
    }
    // An early leader may overfit or diverge, and end worse than a dropped trial already stood.
    let to_beat = best(trials).and_then(|best| trials[best].eval_loss());
    let revived =
        lowest(trials, |trial| !trial.has_ended()).filter(|&at| to_beat.is_none() || trials[at].eval_loss() < to_beat);
    running.into_iter().find(|&at| !trials[at].has_ended()).or(revived).map(|at| (at, None))
}

#[cfg(test)]
#[test]
fn losers_are_dropped_early_and_come_back_if_the_leader_fails() {
    let sweep = |loss: fn(usize, usize) -> f64| {
        let mut trials = Vec::from_iter((0..6).map(|rank| Trial::new(1.0, rank)));
        while let Some((at, pause)) = next(&trials, 100) {
            trials[at].scores.push((pause.unwrap_or(100), loss(at, pause.unwrap_or(100))));
            trials[at].is_finished = pause.is_none();
        }
        (Vec::from_iter(trials.iter().map(Trial::steps)), best(&trials))
    };
    let falling = sweep(|at, step| (at as f64 - 3.1).abs() + 100.0 / step as f64);
    assert_eq!(falling, (vec![20, 20, 45, 100, 45, 20], Some(3)));
    let overfit = sweep(|at, step| if (at, step) == (0, 100) { 9.0 } else { at as f64 + 100.0 / step as f64 });
    assert_eq!(overfit, (vec![100, 100, 45, 20, 20, 20], Some(1)));
}
