//! `metrics.jsonl`: one line a step.

use std::fs::{File, OpenOptions};
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::atomic;
use crate::error::{Error, Result};
use crate::network::Metrics;

/// Far above any line that is written, so that a damaged file is not read whole.
const LONGEST_LINE: u64 = 1 << 16;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct StepRecord {
    pub(super) step: usize,
    pub(super) loss: f64,
    pub(super) lr: f64,
    pub(super) grad_norm: f64,
    pub(super) tokens: usize,
    pub(super) seconds: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) eval_loss: Option<f64>,
    /// The step's own metrics, and those on the held-out examples, each under `eval_` and its name.
    #[serde(flatten)]
    pub(super) metrics: Metrics,
}

const HELD_OUT_PREFIX: &str = "eval_";
const OWN_KEYS: [&str; 6] = ["step", "loss", "lr", "grad_norm", "tokens", "seconds"];

pub(super) fn check_metric_name(name: &str) -> Result<()> {
    if OWN_KEYS.contains(&name) || name.starts_with(HELD_OUT_PREFIX) {
        return Err(Error::invalid(format!("{name:?} has its own meaning in metrics.jsonl; rename that metric")));
    }
    Ok(())
}

/// JSON has no number that is not finite.
pub(super) fn finite(mut metrics: Metrics) -> Metrics {
    metrics.retain(|_, value| value.is_finite());
    metrics
}

impl StepRecord {
    pub(super) fn set_eval(&mut self, loss: f64, metrics: &Metrics) {
        self.eval_loss = Some(loss);
        self.metrics.extend(
            finite(metrics.clone()).into_iter().map(|(name, value)| (format!("{HELD_OUT_PREFIX}{name}"), value)),
        );
    }

    pub(super) fn own_metrics(&self) -> Metrics {
        self.metrics.clone().into_iter().filter(|(name, _)| !name.starts_with(HELD_OUT_PREFIX)).collect()
    }

    pub(super) fn eval_metrics(&self) -> Metrics {
        let named = |(key, &value): (&String, _)| Some((key.strip_prefix(HELD_OUT_PREFIX)?.to_owned(), value));
        self.metrics.iter().filter_map(named).collect()
    }
}

#[derive(Debug)]
pub(super) struct MetricsFile {
    path: PathBuf,
    file: File,
    pub(super) records: Vec<StepRecord>,
}

impl MetricsFile {
    /// Opens the file to go on after step `done`. Later lines, which a killed run left, are dropped.
    pub(super) fn open(path: &Path, done: usize) -> Result<Self> {
        Self::create(path, read(path, done))
    }

    pub(super) fn create(path: &Path, records: Vec<StepRecord>) -> Result<Self> {
        let failed = |cause| Error::io(path, cause);
        atomic::write_with(path, |writer| records.iter().try_for_each(|it| write_line(writer, it)).map_err(failed))?;
        let file = OpenOptions::new().append(true).open(path).map_err(failed)?;
        Ok(Self { path: path.to_owned(), file, records })
    }

    pub(super) fn append(&mut self, record: &StepRecord) -> Result<()> {
        self.records.push(record.clone());
        write_line(&mut self.file, record).map_err(|cause| Error::io(&self.path, cause))
    }

    pub(super) fn sync(&self) -> Result<()> {
        self.file.sync_data().map_err(|cause| Error::io(&self.path, cause))
    }
}

/// One write for the whole line, so that whoever follows the file never sees half of one.
fn write_line(writer: &mut impl Write, record: &StepRecord) -> std::io::Result<()> {
    let mut line = serde_json::to_vec(record)?;
    line.push(b'\n');
    writer.write_all(&line)
}

/// The sound lines up to step `done`. The file is only a log, so losing some of it does not stop a run.
fn read(path: &Path, done: usize) -> Vec<StepRecord> {
    let mut records: Vec<StepRecord> = Vec::new();
    let Ok(mut reader) = File::open(path).map(BufReader::new) else { return records };
    let mut line = Vec::new();
    while records.len() < done && matches!(reader.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line), Ok(1..)) {
        let next = records.last().map_or(1, |last| last.step + 1);
        records.extend(serde_json::from_slice(&line).ok().filter(|it: &StepRecord| (next..=done).contains(&it.step)));
        line.clear();
    }
    records
}
