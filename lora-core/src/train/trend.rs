//! Where the held-out loss is heading at the end of a run.

use super::metrics::StepRecord;
use super::state::Progress;

/// A smaller rise, as a share of the lowest loss, is noise.
const RISE: f64 = 0.005;
/// A fall by this share of the loss in a quarter of the run is fast.
const FALL_IN_A_QUARTER: f64 = 0.05;
/// So is one that keeps this share of the whole run's pace. That is measured against the sum of the rates, since a
/// schedule flattens every curve.
const PACE: f64 = 0.5;
/// A fall below this share of the whole run's is not worth more steps, however steep it is near zero.
const LEAST_GAIN: f64 = 0.005;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Trend {
    /// From its lowest, which was at this step.
    Rising(usize, f64),
    /// From that at this step.
    Falling(usize, f64),
}

impl Trend {
    pub(super) fn of(records: &[StepRecord], progress: &Progress) -> Option<Self> {
        let logged = records.iter().filter_map(|record| Some((record.step, record.eval_loss?)));
        let (end, last) = logged.clone().next_back()?;
        let earlier = logged.chain(progress.side_score).filter(|&(step, _)| step < end);
        let (step, lowest) = earlier.clone().min_by(|left, right| left.1.total_cmp(&right.1))?;
        if last > lowest + RISE * lowest.abs() {
            return Some(Self::Rising(step, lowest));
        }
        let (step, before) = earlier.min_by_key(|(step, _)| step.abs_diff(end - end / 4))?;
        let rates_after = |step| records.iter().filter(|it| it.step > step).map(|it| it.lr).sum::<f64>();
        let (fall, whole_fall) = (before - last, progress.initial_eval_loss? - last);
        let is_steep = fall > FALL_IN_A_QUARTER * before.abs() * (4 * (end - step)) as f64 / end as f64;
        let keeps_pace = fall > PACE * whole_fall * rates_after(step) / rates_after(0);
        let matters = whole_fall > 0.0 && fall > LEAST_GAIN * whole_fall;
        (matters && last <= lowest && (is_steep || keeps_pace)).then_some(Self::Falling(step, before))
    }
}

#[cfg(test)]
#[test]
fn a_rise_and_a_fast_fall_are_told_from_a_plateau() {
    let trend = |losses: [f64; 5]| {
        let record = |step: usize| {
            let (lr, eval_loss, metrics) =
                (1.0 - step as f64 / 40.0, step.is_multiple_of(10).then(|| losses[step / 10]), Default::default());
            StepRecord { step, loss: 0.0, lr, grad_norm: 0.0, tokens: 0, seconds: 0.0, eval_loss, metrics }
        };
        Trend::of(
            &Vec::from_iter((1..=40).map(record)),
            &Progress { initial_eval_loss: Some(losses[0]), ..Progress::default() },
        )
    };
    assert_eq!(trend([2.6, 1.6, 1.5, 1.55, 1.6]), Some(Trend::Rising(20, 1.5)));
    assert_eq!(trend([2.6, 1.6, 1.5, 1.41, 1.4]), None);
    assert_eq!(trend([2.6, 1.6, 1.5, 1.4, 1.401]), None);
    assert_eq!(trend([3.5, 0.1, 0.02, 0.008, 0.004]), None);
    assert_eq!(trend([9.0, 1.0, 0.5, 0.2, 0.1]), Some(Trend::Falling(30, 0.2)));
    assert_eq!(trend([5.0, 4.93, 4.88, 4.85, 4.84]), Some(Trend::Falling(30, 4.85)));
}
