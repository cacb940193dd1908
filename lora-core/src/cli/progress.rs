//! A progress bar in a terminal, and a plain line now and then anywhere else.

use std::io::Write;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use super::output::{Output, duration};
use crate::network::{Metrics, Model, Task};
use crate::tasks::Dataset;
use crate::terminal::counted;
use crate::train::{Evaluation, Observer, Step};

/// A log gets a line this often, and one for each step that is first, last or scored.
const LINE_INTERVAL: Duration = Duration::from_secs(10);
/// The loss that is shown is a mean of about the last ten steps.
const SMOOTHING: f64 = 0.9;
const PATIENCE_FOR_TIES: usize = 20;

/// A bar that is drawn only in a terminal, and is wiped when dropped.
pub(super) struct Bar(ProgressBar);

impl Bar {
    pub(super) fn new(heading: &'static str, total: usize, output: &Output) -> Self {
        if !output.can_draw() {
            return Self(ProgressBar::hidden());
        }
        let (template, characters) = match output.can_colour() {
            true => ("{prefix:9.bold} {bar:10.cyan/black.bright} {pos}/{len}  {wide_msg}", "━╸━"),
            false => ("{prefix:9} {bar:10} {pos}/{len}  {wide_msg}", "━╸·"),
        };
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(total as u64).with_style(style.progress_chars(characters)).with_prefix(heading);
        bar.tick();
        Self(bar)
    }

    pub(super) fn advance(&self, count: usize) {
        self.0.inc(count as u64);
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

/// A callback for [`Trainer::train`](crate::train::Trainer::train) that draws a bar with the loss and its metrics.
/// Outside a terminal it prints a line now and then.
pub fn progress_bar() -> impl FnMut(&Step) {
    let style = ProgressStyle::with_template("{bar:10} {wide_msg}").unwrap_or_else(|_| ProgressStyle::default_bar());
    let (bar, mut last_line) = (Bar(ProgressBar::no_length().with_style(style)), None::<Instant>);
    move |step| {
        let line = crate::terminal::printable(&step.to_string()).to_string();
        let is_notable = step.number() == step.total() || step.eval_loss().is_some();
        if is_notable || (bar.0.is_hidden() && last_line.is_none_or(|last| last.elapsed() >= LINE_INTERVAL)) {
            bar.0.suspend(|| _ = writeln!(std::io::stderr(), "{line}"));
            last_line = Some(Instant::now());
        }
        bar.0.set_length(step.total() as u64);
        bar.0.set_position(step.number() as u64);
        bar.0.set_message(line);
    }
}

pub(super) struct TrainingProgress {
    output: Output,
    dataset: Dataset,
    /// What its speed is counted in.
    unit: &'static str,
    bar: Option<Bar>,
    first_step: usize,
    start: Instant,
    last_line: Option<Instant>,
    tokens: usize,
    steps_per_epoch: usize,
    /// The sum of the losses and of their weights, both fading with each step.
    fading: [f64; 2],
    /// The same sums of the steps' own metrics.
    fading_metrics: Metrics,
    /// For how many steps in a row each prompt's answers had the same reward.
    tied_steps: usize,
    seconds: f64,
}

impl TrainingProgress {
    pub(super) fn new(model: &Model, dataset: &Dataset, output: &Output) -> Self {
        let (bar, first_step, last_line, tokens, steps_per_epoch, fading, seconds) = Default::default();
        Self {
            output: *output,
            dataset: dataset.clone(),
            unit: match model.task() {
                Task::ImageClassifier(_) => "images",
                Task::SpeechToText(_) => "files",
                _ => "tokens",
            },
            bar,
            first_step,
            start: Instant::now(),
            last_line,
            tokens,
            steps_per_epoch,
            fading,
            fading_metrics: Metrics::new(),
            tied_steps: 0,
            seconds,
        }
    }

    /// Wipes the bar, and says how long and how fast the steps were, if there were any.
    pub(super) fn finish(self) -> Option<String> {
        (self.tokens > 0).then(|| format!("{}, {}", duration(self.start.elapsed().as_secs_f64()), self.speed()))
    }

    fn speed(&self) -> String {
        let speed = self.tokens as f64 / self.seconds;
        format!("{speed:.*} {}/s", usize::from(speed < 10.0), self.unit)
    }

    fn note(&self, heading: &str, text: String) {
        match &self.bar {
            Some(bar) => bar.0.suspend(|| self.output.note(heading, text)),
            None => self.output.note(heading, text),
        }
    }

    fn show(&self, message: String) {
        self.bar.iter().for_each(|bar| bar.0.set_message(message.clone()));
    }
}

impl Observer for TrainingProgress {
    fn started(&mut self, done: usize, total: usize, steps_per_epoch: usize) {
        let epochs = match total.is_multiple_of(steps_per_epoch) {
            true => counted(total / steps_per_epoch, "epoch"),
            false => format!("{:.2} epochs", total as f64 / steps_per_epoch as f64),
        };
        let resumed = if done > 0 { format!("; resuming after step {done}") } else { String::new() };
        self.note("Plan", format!("{}, {epochs}{resumed}", counted(total, "step")));
        self.steps_per_epoch = steps_per_epoch;
        let bar = Bar::new("Training", total, &self.output);
        bar.advance(done);
        (self.bar, self.first_step, self.start) = (Some(bar), done, Instant::now());
    }

    fn scoring(&mut self, done: usize, total: usize) {
        self.show(format!("scoring held-out data {done}/{total}"));
    }

    fn scored_before_training(&mut self, score: &Evaluation) {
        self.show(String::new());
        self.note("Held out", format!("{} before training", self.dataset.in_words(score.loss, &score.scores.metrics)));
        self.start = Instant::now();
    }

    fn stepped(&mut self, step: &Step) {
        self.tokens += step.tokens();
        self.seconds += step.seconds();
        let per_step = self.start.elapsed().as_secs_f64() / (step.number() - self.first_step) as f64;
        let left = duration(per_step * (step.total() - step.number()) as f64);
        self.fading = [SMOOTHING * self.fading[0] + step.loss(), SMOOTHING * self.fading[1] + 1.0];
        let (loss, epoch) = (self.fading[0] / self.fading[1], step.number() as f64 / self.steps_per_epoch as f64);
        for (name, value) in step.metrics() {
            let sum = self.fading_metrics.entry(name).or_default();
            *sum = SMOOTHING * *sum + value;
        }
        let means = self.fading_metrics.iter().map(|(name, sum)| (name.clone(), sum / self.fading[1]));
        let score = self.dataset.in_words(loss, &means.collect());
        let status = format!("{score}  lr {:.1e}  epoch {epoch:.2}  {}  {left} left", step.lr(), self.speed());
        self.bar.iter().for_each(|bar| bar.advance(1));
        self.show(status.clone());

        self.tied_steps = if step.metric("tied") == Some(1.0) { self.tied_steps + 1 } else { 0 };
        if self.tied_steps == step.number() && step.number() == step.total().min(PATIENCE_FOR_TIES) {
            let warn = || {
                self.output.warning("each prompt's answers have had equal rewards so far, which teaches nothing; give credit for coming near")
            };
            self.bar.iter().for_each(|bar| bar.0.suspend(warn));
        }
        let is_notable = step.number() == step.total() || step.eval_loss().is_some();
        if !self.output.can_draw() && (is_notable || self.last_line.is_none_or(|last| last.elapsed() >= LINE_INTERVAL))
        {
            self.note("Step", format!("{}/{}  {status}", step.number(), step.total()));
            self.last_line = Some(Instant::now());
        }
        if let Some(loss) = step.eval_loss() {
            self.note(
                "Held out",
                format!("{} after step {}", self.dataset.in_words(loss, &step.eval_metrics()), step.number()),
            );
        }
    }
}
