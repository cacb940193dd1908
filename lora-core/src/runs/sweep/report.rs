//! A sweep's table and plot.

use std::collections::BTreeMap;

use super::trial::Trial;
use crate::train::svg::{Axis, BOTTOM, LEFT, Point, RIGHT, TOP, frame, line, marker, ring, text};

const COLOURS: [&str; 6] = ["#2563eb", "#ea580c", "#7c3aed", "#0891b2", "#be123c", "#4d7c0f"];
/// Room on the right for the name of each line.
const LABELS_WIDTH: f64 = 150.0;
const LINE_HEIGHT: f64 = 15.0;

pub(super) fn table(trials: &[Trial], best: usize) -> String {
    let row = |(index, trial): (usize, &Trial)| {
        let loss = trial.eval_loss().map(|loss| loss.to_string()).unwrap_or_default();
        format!(
            "{},{},{},{loss},{}\n",
            trial.lr,
            trial.rank,
            trial.steps(),
            if index == best { "best" } else { trial.outcome() }
        )
    };
    format!("lr,rank,steps,eval_loss,outcome\n{}", String::from_iter(trials.iter().enumerate().map(row)))
}

/// The held-out loss by the rate, with a line for each rank and round.
pub(super) fn plot(trials: &[Trial], best: usize) -> String {
    let mut lines = BTreeMap::<_, Vec<Point>>::new();
    for trial in trials {
        trial
            .scores
            .iter()
            .for_each(|&(step, loss)| lines.entry((trial.rank, step)).or_default().push((trial.lr, loss)));
    }
    let extent =
        |values: Vec<f64>| values.iter().fold((f64::MAX, f64::MIN), |(low, high), &it| (low.min(it), high.max(it)));
    let (least, most) = extent(trials.iter().map(|trial| trial.lr.log2()).collect());
    let (low, high) = extent(lines.values().flatten().map(|point| point.1).collect());
    let x = |lr: f64| LEFT + (lr.log2() - least + 0.25) / (most - least + 0.5) * (RIGHT - LABELS_WIDTH - LEFT);
    let y = Axis::around(low, high);
    let place = |&(lr, loss): &Point| (x(lr), y.place(loss, BOTTOM, TOP));

    let ticks = trials
        .iter()
        .filter(|trial| trial.rank == trials[0].rank)
        .map(|trial| (x(trial.lr), format!("{:e}", trial.lr)));
    let mut parts = frame("Held-out loss", "learning rate", &y, ticks);
    for (index, ((rank, step), points)) in lines.iter().enumerate() {
        let (colour, height) = (COLOURS[index % COLOURS.len()], TOP + LINE_HEIGHT * (index + 1) as f64);
        parts.push(line(&Vec::from_iter(points.iter().map(place)), colour, 2.2));
        parts.extend(points.iter().map(|point| marker(place(point), colour)));
        parts.push(marker((RIGHT - LABELS_WIDTH + 16.0, height - 4.5), colour));
        parts.push(text(RIGHT - LABELS_WIDTH + 26.0, height, "start", &format!("rank {rank}, step {step}")));
    }
    parts.extend(trials[best].eval_loss().map(|loss| ring(place(&(trials[best].lr, loss)))));
    parts.join("\n") + "\n</svg>\n"
}
