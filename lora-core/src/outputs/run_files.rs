//! The names in a training run's folder, beside those of its adapter.

pub(crate) const STATE: &str = "resume.state";
/// Stands from a run's first file until its first state, so that a run that is killed between them can be resumed.
pub(crate) const PENDING: &str = "resume.pending";
/// A folder with the adapter that a run started from, if the run replaces that one.
pub(crate) const START: &str = "resume.start";
/// The adapter that preferences were measured against, unless that was the base.
pub(crate) const REFERENCE: &str = "reference.safetensors";
/// A hash of each record that the adapter was trained on.
pub(crate) const TRAINED: &str = "trained.hashes";
pub(crate) const SETTINGS: &str = "run.toml";
pub(crate) const METRICS: &str = "metrics.jsonl";
pub(crate) const PLOT: &str = "loss.svg";
pub(crate) const REPORT: &str = "report.html";
/// TensorBoard reads every file with `tfevents` in its name. With one name, a resumed run shows each step once.
pub(crate) const EVENTS: &str = "events.out.tfevents.0.lora";

pub(crate) const ALL: [&str; 10] = [TRAINED, REFERENCE, STATE, PENDING, START, SETTINGS, METRICS, PLOT, REPORT, EVENTS];
