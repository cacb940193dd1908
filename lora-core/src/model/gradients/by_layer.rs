//! Checks each layer's gradient by itself.
//!
//! One entry of a deep model's adapter moves an f32 loss by less than its rounding error. So a whole layer's tensors move
//! at once, by a step that is sized from the loss's measured noise, and the change is compared with what the gradient
//! predicts. Along the gradient that shows a wrong size; along random signs it shows a missing part.

use candle_core::Tensor;

use super::probe::{Probe, either_side, norm, number};
use super::{GradientReport, KNOWN_FAULTS, Loss};
use crate::config::names_module;
use crate::error::{Error, Result};
use crate::layers::{Draws, Part, Slot, salt};
use crate::model::NamedLayer;
use crate::model::inject::without_indices;
use crate::ops;

/// The share of a gradient's size by which it may be off.
const TOLERANCE: f64 = 0.02;
/// A step aims to move the loss by this many times its noise.
const SIGNAL_TO_NOISE: f64 = 400.0;
/// Below this many, a step says too little.
const FAINT: f64 = 20.0;
/// A direction fails only if it does at all these multiples of its step. Large ones beat noise, small ones curvature.
const STEP_MULTIPLES: [f64; 7] = [1.0, 4.0, 0.25, 0.05, 0.5, 0.1, 16.0];
/// No entry moves by more than this share of its tensor's typical size.
const LONGEST_STEP: f64 = 0.5;
const RANDOM_DIRECTIONS: u64 = 2;
const LISTED_LAYERS: usize = 24;

/// Gives a factor that is still zero small values, and holds DoRA's norms, which are constants to the gradient.
fn wake(named: &NamedLayer) -> Result<()> {
    let wake_part = |part: &Part| -> Result<()> {
        let Some((update, (rank, _))) = part.update.as_ref().zip(part.role.low_rank) else { return Ok(()) };
        for var in [Slot::A, Slot::B].into_iter().filter_map(|slot| part.param(slot)?.var.as_ref()) {
            if norm(var)? == 0.0 {
                let deviation = 0.1 / ((rank as f64).sqrt() * update.scale.abs().max(1.0));
                var.set(&Draws::new(salt(1, &named.path)).normal(deviation as f32, var.dims(), var.device())?)?;
            }
        }
        part.pin_norms(&named.layer, true)
    };
    named.layer.active_parts().try_for_each(wake_part)
}

struct Checker<'a> {
    loss: Loss<'a>,
    centre: f64,
    noise: f64,
}

/// A step for one layer's variables, with the change in the loss that the gradient predicts and its typical size.
struct Direction {
    steps: Vec<Tensor>,
    predicted: f64,
    typical: f64,
}

enum Verdict {
    Agrees(f64),
    Faint,
    /// The difference is past the tolerance, but noise or a kink could explain it.
    Unclear,
    Differs(String),
}

impl Checker<'_> {
    fn value(&mut self) -> Result<f64> {
        number(&ops::no_grad(|| (self.loss)())?)
    }

    /// Half the difference of the losses a step ahead and a step behind, and how far their mean is from the centre.
    fn measure(&mut self, probes: &[Probe<'_>], steps: &[Tensor], multiple: f64) -> Result<(f64, f64)> {
        let [ahead, behind] = either_side(self.loss, probes, steps, multiple)?;
        Ok(((ahead - behind) / 2.0, ((ahead + behind) / 2.0 - self.centre).abs()))
    }

    /// Steps so short that the loss is a straight line but for rounding.
    fn measure_noise(&mut self, probes: &[Probe<'_>]) -> Result<()> {
        for round in 0..4 {
            let step = |(index, probe): (usize, &Probe<'_>)| {
                Ok((probe.signs(4 * index as u64 + round)? * (1e-5 * probe.size))?)
            };
            let steps: Vec<_> = probes.iter().enumerate().map(step).collect::<Result<_>>()?;
            self.noise = self.noise.max(self.measure(probes, &steps, 1.0)?.1);
        }
        Ok(())
    }

    /// Along random signs, or without a seed along the gradient. Each variable gets an equal say where it can.
    fn direction(&self, probes: &[Probe<'_>], seed: Option<u64>) -> Result<Direction> {
        let mut direction = Direction { steps: Vec::new(), predicted: 0.0, typical: 0.0 };
        for (index, probe) in probes.iter().enumerate() {
            let gradient = probe.gradient.clone().map_or_else(|| probe.origin.zeros_like(), Ok)?;
            let (unit, slope) = match seed {
                Some(seed) => (probe.signs(seed.wrapping_add(index as u64))?, norm(&gradient)?),
                None => (gradient.sign()?, number(&gradient.abs()?.sum_all()?)?),
            };
            let length = (SIGNAL_TO_NOISE * self.noise / slope).min(LONGEST_STEP * probe.size);
            // The step that f32 can really take, which for a very short one is not quite the one asked for.
            let step = ((&probe.origin + (unit * length)?)? - &probe.origin)?;
            direction.predicted += number(&(&step * &gradient)?.sum_all()?)?;
            direction.typical = direction.typical.hypot(length * slope);
            direction.steps.push(step);
        }
        Ok(direction)
    }

    fn judge_direction(&mut self, probes: &[Probe<'_>], direction: &Direction) -> Result<Verdict> {
        let (mut smallest_error, mut is_explained) = (f64::INFINITY, false);
        for multiple in STEP_MULTIPLES {
            let (measured, bend) = self.measure(probes, &direction.steps, multiple)?;
            let (difference, typical) =
                ((measured - multiple * direction.predicted).abs(), multiple * direction.typical);
            // A short step that crosses a kink, such as a ReLU's, is off by no more than the bend that it shows.
            let slack = 2.0 * self.noise + if multiple < 1.0 { bend } else { 0.0 };
            let clear = typical >= FAINT * self.noise;
            let is_within_slack = difference <= TOLERANCE * typical + slack;
            if clear && difference <= TOLERANCE * typical {
                return Ok(Verdict::Agrees(difference / typical));
            } else if is_within_slack && !clear && multiple == 1.0 {
                return Ok(Verdict::Faint);
            }
            is_explained |= is_within_slack && clear;
            smallest_error = smallest_error.min(difference / typical);
        }
        if is_explained {
            return Ok(Verdict::Unclear);
        }
        Ok(Verdict::Differs(match smallest_error {
            error if error.is_finite() => format!("off by about {:.0}%", 100.0 * error),
            _ => "gradient is zero or not finite".to_owned(),
        }))
    }

    fn judge(&mut self, probes: &[Probe<'_>], path: &str) -> Result<Verdict> {
        if probes.iter().any(|probe| probe.gradient.is_none()) {
            let steps = self.direction(probes, Some(0))?.steps;
            let unused = self.measure(probes, &steps, 1.0)? == (0.0, 0.0);
            return Ok(if unused { Verdict::Faint } else { Verdict::Differs("gets no gradient".to_owned()) });
        }
        let mut verdict = Verdict::Faint;
        for seed in (0..RANDOM_DIRECTIONS).map(|round| Some(salt(round, path))).chain([None]) {
            verdict = match (self.judge_direction(probes, &self.direction(probes, seed)?)?, verdict) {
                (differs @ Verdict::Differs(_), _) => return Ok(differs),
                (Verdict::Agrees(error), Verdict::Agrees(earlier)) => Verdict::Agrees(error.max(earlier)),
                (Verdict::Faint, earlier) | (_, earlier @ Verdict::Unclear) => earlier,
                (later, _) => later,
            };
        }
        Ok(verdict)
    }
}

/// The modules that are known to be `unused` need no gradient.
pub(super) fn compare(layers: &[NamedLayer], unused: &[String], loss: Loss<'_>) -> Result<GradientReport> {
    layers.iter().try_for_each(wake)?;
    let was_read = |named: &NamedLayer| named.layer.active_parts().filter(|part| part.readers.take()).count() > 0;
    layers.iter().for_each(|named| _ = was_read(named));
    let tracked = loss()?;
    let (value, gradients) = (number(&tracked)?, tracked.backward()?);
    drop(tracked);
    let mut checker = Checker { loss, centre: value, noise: f64::from(f32::EPSILON) * value.abs().max(1e-30) };
    checker.centre = checker.value()?;
    if !value.is_finite() {
        return Err(Error::invalid(format!("the loss is {value}, so its gradients cannot be checked")));
    }
    let again = checker.value()?;
    if (again - checker.centre).abs() > 100.0 * checker.noise {
        return Err(Error::invalid(format!(
            "the loss changes from call to call ({} and then {again}), so its gradients cannot be checked; use a \
             fixed input, clear any cache, and turn off candle's own dropout",
            checker.centre
        )));
    }

    let probes = |layers| -> Result<Vec<Probe<'_>>> {
        let layers: &[NamedLayer] = layers;
        layers.iter().flat_map(|named| named.layer.vars()).map(|var| Probe::new(var, &gradients)).collect()
    };
    checker.measure_noise(&probes(layers)?)?;
    let mut report = GradientReport { checked: Vec::new(), unchecked: Vec::new(), largest_error: 0.0 };
    let mut faults = Vec::new();
    let is_reached = |named: &NamedLayer| named.layer.vars().any(|var| gradients.get(var).is_some());
    // One of several alike, such as an expert, may wait for another input.
    let may_idle = |named: &NamedLayer| {
        let is_alike = |other: &NamedLayer| without_indices(&other.path) == without_indices(&named.path);
        unused.iter().any(|module| names_module(module, &named.path))
            || (named.path.contains("expert") && layers.iter().any(|other| is_reached(other) && is_alike(other)))
    };
    for named in layers {
        match checker.judge(&probes(std::slice::from_ref(named))?, &named.path)? {
            Verdict::Agrees(error) => {
                report.checked.push(named.path.clone());
                report.largest_error = report.largest_error.max(error);
            }
            Verdict::Faint if was_read(named) && !is_reached(named) => {
                faults.push(format!("  {}: the forward pass reads its weight, and so skips its adapter\n", named.path));
            }
            Verdict::Faint if !is_reached(named) && !may_idle(named) && layers.iter().any(is_reached) => {
                faults.push(format!("  {}: the loss never uses it; leave it out of the targets\n", named.path));
            }
            Verdict::Faint | Verdict::Unclear => report.unchecked.push(named.path.clone()),
            Verdict::Differs(how) => faults.push(format!("  {}: {how}\n", named.path)),
        }
    }
    if !faults.is_empty() {
        let skipped = faults.len().saturating_sub(LISTED_LAYERS);
        let earlier = if skipped > 0 { format!("  ({skipped} earlier layers, and)\n") } else { String::new() };
        return Err(Error::invalid(format!(
            "the gradients of {} of {} layers disagree with finite differences:\n{earlier}{}\
             The fault lies between the last of these layers and the loss. {KNOWN_FAULTS}",
            faults.len(),
            layers.len(),
            faults[skipped..].concat()
        )));
    }
    if report.checked.is_empty() {
        return Err(Error::invalid(
            "no adapted layer moves the loss by more than its rounding error, and evenly enough to check; compute it in \
             f32, from the model that the closure is given",
        ));
    }
    Ok(report)
}
