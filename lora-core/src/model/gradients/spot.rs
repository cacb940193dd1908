//! A check that is cheap enough for every run, and that never refuses a sound loss.
//!
//! All variables move at once along random signs, and the change in the loss is compared with what the gradient
//! predicts. Rounding, curvature, kinks and jumps all make the two differ too, but by an amount that depends on the
//! step's length. Only a wrong gradient leaves the same difference at short steps and long ones, and at point after point.

use std::collections::HashSet;
use std::ops::Range;

use candle_core::{Tensor, Var};

use super::probe::{Probe, either_side, norm, number, typical_size};
use super::{KNOWN_FAULTS, Loss};
use crate::error::Result;
use crate::layers::{Draws, mix};
use crate::model::NamedLayer;
use crate::ops;

/// The share of the gradient's size by which it may be off.
const TOLERANCE: f64 = 0.01;
/// A step aims to move the loss by this share of it, which is 2,000 times f32's rounding.
const SIGNAL: f64 = 2.5e-4;
/// No entry moves by more than this share of its tensor's typical size in one step.
const LONGEST_STEP: f64 = 0.1;
/// The lengths that are tried in turn, as powers of four of that step.
const LADDER: [i32; 7] = [0, 1, -1, 2, -2, 3, -3];
const DIRECTIONS: u64 = 3;
/// A suspicion must recur this often, in at most so many further points.
const CONFIRMATIONS: usize = 3;
const FURTHER_POINTS: usize = 7;
/// How far a point lies from the present values, as a share of their typical size. Zeros, as a new `B` has, hide a
/// fault in the other factor, and may be a kink of the loss.
const JITTER: f64 = 0.05;
const JITTER_OF_ZEROS: f64 = 0.4;

pub(crate) enum Finding {
    NoFault,
    /// The loss changes from call to call, so nothing can be told.
    Random,
    /// What is wrong, where, and the usual causes.
    Fault(String),
}

/// Values near the present ones, with the loss and the gradient there.
struct Point<'a> {
    probes: Vec<Probe<'a>>,
    loss: f64,
}

struct Checker<'a, 'l> {
    layers: &'a [NamedLayer],
    /// Each once, with its layer's path.
    vars: Vec<(&'a Var, &'a str)>,
    loss: Loss<'l>,
    draws: u64,
}

pub(super) fn compare(layers: &[NamedLayer], loss: Loss<'_>) -> Result<Finding> {
    let mut seen = HashSet::new();
    let vars = layers.iter().flat_map(|named| named.layer.vars().map(|var| (var, named.path.as_str())));
    let mut checker = Checker { layers, vars: vars.filter(|(var, _)| seen.insert(var.id())).collect(), loss, draws: 0 };
    let (all, mut point) = (0..checker.vars.len(), checker.next_point()?);
    let mut errors = Vec::new();
    for _ in 0..DIRECTIONS {
        match checker.try_direction(&point, all.clone())? {
            Trial::Agrees => {}
            _ if checker.is_random(&point)? => return Ok(Finding::Random),
            Trial::Unclear => {}
            Trial::Differs(error) => errors.push(error),
        }
    }
    if errors.is_empty() {
        return Ok(Finding::NoFault);
    }
    let needed = errors.len() + CONFIRMATIONS;
    for left in (1..=FURTHER_POINTS).rev() {
        if errors.len() == needed || errors.len() + left < needed {
            break;
        }
        drop(point);
        point = checker.next_point()?;
        if let Trial::Differs(error) = checker.try_direction(&point, all.clone())? {
            errors.push(error);
        }
    }
    if errors.len() < needed {
        return Ok(Finding::NoFault);
    }
    let percent = 100.0 * errors.iter().sum::<f64>() / needed as f64;
    let faulty = checker.last_faulty(&point, all)?;
    let (first, last) = (checker.vars[faulty.start].1, checker.vars[faulty.end - 1].1);
    let place = if first == last { first.to_owned() } else { format!("one of the layers from {first} to {last}") };
    Ok(Finding::Fault(format!(
        "the gradient disagrees with finite differences by about {percent:.0}%, so the adapter would learn from a part of \
         the loss. The fault lies after {place}, in the model or in the loss itself. {KNOWN_FAULTS}"
    )))
}

enum Trial {
    Agrees,
    Unclear,
    /// By this share of the gradient's size.
    Differs(f64),
}

impl<'a> Checker<'a, '_> {
    fn draws(&mut self) -> Draws {
        self.draws += 1;
        Draws::new(mix(self.draws, 0))
    }

    fn next_point(&mut self) -> Result<Point<'a>> {
        let mut draws = self.draws();
        for (var, _) in &self.vars {
            let reach = typical_size(var)? * if norm(var)? == 0.0 { JITTER_OF_ZEROS } else { JITTER };
            var.set(&(var.as_detached_tensor() + draws.uniform(reach as f32, var.dims(), var.device())?)?)?;
        }
        // DoRA's norms are constants to the gradient.
        for (named, pin) in self.layers.iter().flat_map(|named| [(named, false), (named, true)]) {
            named.layer.active_parts().try_for_each(|part| part.pin_norms(&named.layer, pin))?;
        }
        let tracked = (self.loss)()?;
        let (loss, gradients) = (number(&tracked)?, tracked.backward()?);
        drop(tracked);
        Ok(Point { probes: self.vars.iter().map(|(var, _)| Probe::new(var, &gradients)).collect::<Result<_>>()?, loss })
    }

    fn is_random(&mut self, point: &Point<'_>) -> Result<bool> {
        let again = number(&ops::no_grad(&mut *self.loss)?)?;
        let has_moved = |from: f64, to: f64| (to - from).abs() > 0.02 * SIGNAL * from.abs();
        // With no graph, a loss may take other kernels.
        Ok(has_moved(point.loss, again) && has_moved(again, number(&ops::no_grad(&mut *self.loss)?)?))
    }

    /// Steps along random signs, the change that the gradient predicts, and the typical size of such a change.
    fn direction(&mut self, probes: &[Probe<'_>], loss: f64) -> Result<(Vec<Tensor>, f64, f64)> {
        let effect = |probe: &Probe<'_>| Ok(probe.gradient.as_ref().map_or(Ok(0.0), norm)? * probe.size);
        let effects = probes.iter().map(effect).collect::<Result<Vec<f64>>>()?;
        let mut sorted = Vec::from_iter(effects.iter().copied().filter(|&effect| effect > 0.0));
        sorted.sort_by(f64::total_cmp);
        // Each tensor gets an equal say, but one with hardly a gradient would have to move too far for that.
        let floor = sorted.get(sorted.len() / 2).map_or(1.0, |median| 0.3 * median);
        let length = |values: &mut dyn Iterator<Item = f64>| values.fold(0.0, f64::hypot);
        let says = length(&mut effects.iter().map(|effect| (effect / floor).min(1.0)));
        let wanted = SIGNAL * loss.abs().max(length(&mut effects.iter().copied()));
        let each = (wanted / says).min(LONGEST_STEP * floor);

        let (mut draws, mut steps, mut predicted) = (self.draws(), Vec::new(), 0.0);
        for (probe, effect) in probes.iter().zip(effects) {
            let signs = draws.uniform(1.0, probe.origin.dims(), probe.origin.device())?.sign()?;
            let step = (signs * (each * probe.size / effect.max(floor)))?;
            predicted += probe.gradient.as_ref().map_or(Ok(0.0), |gradient| number(&(&step * gradient)?.sum_all()?))?;
            steps.push(step);
        }
        Ok((steps, predicted, each * says))
    }

    fn try_direction(&mut self, point: &Point<'_>, vars: Range<usize>) -> Result<Trial> {
        let probes = &point.probes[vars];
        let (steps, predicted, typical) = self.direction(probes, point.loss)?;
        let mut gaps = Vec::new();
        for power in LADDER {
            let multiple = 4f64.powi(power);
            let [ahead, behind] = either_side(self.loss, probes, &steps, multiple)?;
            let gap = (ahead - behind) / (2.0 * multiple) - predicted;
            if gap.abs() <= TOLERANCE * typical {
                return Ok(Trial::Agrees);
            }
            // A step that 16-bit arithmetic rounds away says nothing.
            gaps.push((power, if ahead == behind { f64::NAN } else { gap }));
        }
        gaps.sort_by_key(|&(power, _)| power);
        let gaps = Vec::from_iter(gaps.into_iter().map(|(_, gap)| gap));
        let is_steady = |three: &&[f64]| three.iter().all(|gap| (gap - three[1]).abs() <= 0.15 * three[1].abs());
        let is_bettered = |steady: f64| gaps.iter().filter(|gap| gap.abs() < 0.5 * steady.abs()).count() > 1;
        let steady = gaps.windows(3).filter(is_steady).map(|three| three[1]).find(|&gap| !is_bettered(gap));
        Ok(steady.map_or(Trial::Unclear, |gap| Trial::Differs(gap.abs() / typical.max(gap.abs()))))
    }

    /// Halves the variables for as long as one half shows the fault, and prefers the later.
    fn last_faulty(&mut self, point: &Point<'_>, vars: Range<usize>) -> Result<Range<usize>> {
        let middle = vars.start + vars.len() / 2;
        if self.vars[vars.start].1 != self.vars[vars.end - 1].1 {
            for half in [middle..vars.end, vars.start..middle] {
                for _ in 0..DIRECTIONS {
                    if let Trial::Differs(_) = self.try_direction(point, half.clone())? {
                        return self.last_faulty(point, half);
                    }
                }
            }
        }
        Ok(vars)
    }
}
