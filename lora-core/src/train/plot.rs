//! The plots of a run.

use super::metrics::StepRecord;
use super::svg::{Axis, BOTTOM, KEPT, LEFT, Point, RIGHT, TOP, frame, line, marker, number, ring, text};

const TRAINING: &str = "#2563eb";
const HELD_OUT: &str = "#ea580c";

/// Longer runs are averaged down to this many points, about one a pixel.
const MOST_POINTS: usize = 700;
const MOST_MARKERS: usize = 40;
/// Fewer steps than this are drawn without a smoothed line.
const SMOOTHED_FROM: usize = 20;

/// `kept` is the step and the held-out loss of the saved adapter, where that need not be the last.
pub(super) fn svg(records: &[StepRecord], initial_eval_loss: Option<f64>, kept: Option<(usize, f64)>) -> String {
    // GRPO's loss stays near zero, and its held-out loss is minus the reward.
    let reward = |record: &StepRecord| record.metrics.get("reward").copied();
    let (title, sign) = if records.first().and_then(reward).is_some() { ("Reward", -1.0) } else { ("Loss", 1.0) };
    let training =
        thinned(records.iter().map(|record| (record.step as f64, reward(record).unwrap_or(record.loss))).collect());
    let scored = records.iter().filter_map(|record| Some((record.step as f64, sign * record.eval_loss?)));
    let held_out = thinned(initial_eval_loss.map(|loss| (0.0, sign * loss)).into_iter().chain(scored).collect());
    let losses = || training.iter().chain(&held_out).map(|point| point.1);
    let x = Axis::steps(records.last().map_or(1, |record| record.step));
    let y = Axis::around(losses().reduce(f64::min).unwrap_or(0.0), losses().reduce(f64::max).unwrap_or(1.0));
    let place = |&(step, loss): &Point| (x.place(step, LEFT, RIGHT), y.place(loss, BOTTOM, TOP));
    let placed = |points: &[Point]| points.iter().map(place).collect::<Vec<_>>();

    let mut parts = frame(title, "step", &y, x.ticks().map(|(step, label)| (x.place(step, LEFT, RIGHT), label)));
    let mut legend = Vec::new();
    let trend = if training.len() < SMOOTHED_FROM {
        training
    } else {
        parts.push(line(&placed(&training), "#bfd3fa", 1.2));
        smoothed(&training)
    };
    for (name, colour, points) in [("training", TRAINING, &trend), ("held out", HELD_OUT, &held_out)] {
        let Some(&(_, last)) = points.last() else { continue };
        parts.push(line(&placed(points), colour, 2.2));
        if points.len() <= if colour == HELD_OUT { MOST_MARKERS } else { SMOOTHED_FROM - 1 } {
            parts.extend(points.iter().map(|point| marker(place(point), colour)));
        }
        legend.push((colour, format!("{name} {}", number(last, 3))));
    }
    if let Some((step, loss)) = kept {
        let (at, height) = place(&(step as f64, sign * loss));
        parts.push(line(&[(at, TOP), (at, BOTTOM)], KEPT, 1.0));
        parts.push(ring((at, height)));
        parts.push(text(at.clamp(LEFT + 50.0, RIGHT - 50.0), TOP - 6.0, "middle", &format!("kept: step {step}")));
    }
    for (from_right, (colour, label)) in legend.iter().rev().enumerate() {
        let at = RIGHT - 130.0 - 160.0 * from_right as f64;
        parts.push(line(&[(at, 27.5), (at + 20.0, 27.5)], colour, 2.2));
        parts.push(text(at + 27.0, 32.0, "start", label));
    }
    parts.push("</svg>\n".to_owned());
    parts.join("\n")
}

/// One number by step. `title` is markup.
pub(super) fn curve(title: &str, points: Vec<Point>) -> String {
    let (x, points) = (Axis::steps(points.last().map_or(1, |last| last.0 as usize)), thinned(points));
    let values = || points.iter().map(|point| point.1);
    let y = Axis::around(values().reduce(f64::min).unwrap_or(0.0), values().reduce(f64::max).unwrap_or(1.0));
    let mut parts = frame(title, "step", &y, x.ticks().map(|(step, label)| (x.place(step, LEFT, RIGHT), label)));
    let placed = points.iter().map(|&(step, value)| (x.place(step, LEFT, RIGHT), y.place(value, BOTTOM, TOP)));
    parts.extend([line(&Vec::from_iter(placed), TRAINING, 2.2), "</svg>\n".to_owned()]);
    parts.join("\n")
}

fn mean(points: &[Point]) -> Point {
    let count = points.len() as f64;
    points.iter().fold((0.0, 0.0), |sum, point| (sum.0 + point.0 / count, sum.1 + point.1 / count))
}

fn thinned(points: Vec<Point>) -> Vec<Point> {
    points.chunks(points.len().div_ceil(MOST_POINTS).max(1)).map(mean).collect()
}

/// A moving mean that is centred, so that it does not lag. At the start it narrows to follow the steep first fall.
fn smoothed(points: &[Point]) -> Vec<Point> {
    let reach = (points.len() / 25).max(2);
    let around = |index: usize| &points[index - reach.min(index)..points.len().min(index + reach.min(index) + 1)];
    (0..points.len()).map(|index| (points[index].0, mean(around(index)).1)).collect()
}
