//! The file from which a run resumes. One file holds all of it, so one rename makes a save atomic.
//!
//! | Bytes | Content, numbers little-endian |
//! |---|---|
//! | 8 | `LORA-RUN` |
//! | 8 | the format's version |
//! | 8 | the header's length |
//! | | the [`Header`], as JSON |
//! | | for each tensor, as f32: its values, both moments, and its best values if it has any |
//! | 8 | the 64-bit FNV-1a hash of all that comes before |

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::identity::RunIdentity;
use super::parameter::Parameter;
use crate::atomic;
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::network::Metrics;
use crate::setting::{ADAPTER, OUT, OVERWRITE, RESUME};

const MAGIC: [u8; 8] = *b"LORA-RUN";
const VERSION: u64 = 1;
/// Of the header within that version.
pub(super) const REVISION: u32 = 2;
const PREAMBLE_BYTES: u64 = 24;
const CHECKSUM_BYTES: u64 = 8;
const LONGEST_HEADER: u64 = 64 << 20;

/// How far a run has come.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Progress {
    pub(super) step: usize,
    pub(super) loss: Option<f64>,
    pub(super) initial_eval_loss: Option<f64>,
    #[serde(default, skip_serializing_if = "Metrics::is_empty")]
    pub(super) initial_metrics: Metrics,
    pub(super) eval_loss: Option<f64>,
    /// The step with the lowest held-out loss, and that loss.
    pub(super) best: Option<(usize, f64)>,
    pub(super) evals_since_best: usize,
    /// A step and its held-out loss, which is not logged and chooses nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) side_score: Option<(usize, f64)>,
    /// The size of the parts of a batch. Another would round otherwise, so a resumed run keeps it if it can.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) micro_batch: Option<usize>,
    /// The last step, if scoring it failed. A resumed run does that first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) unscored: Option<super::metrics::StepRecord>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Header {
    #[serde(default)]
    pub(super) revision: u32,
    pub(super) settings: RunIdentity,
    /// Only in revision 1.
    #[serde(default, skip_serializing)]
    pub(super) further: Option<RunIdentity>,
    progress: Progress,
    pub(super) tensors: Vec<Entry>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) name: String,
    shape: Vec<usize>,
    updates: usize,
    has_best: bool,
}

/// Writes the state one tensor at a time.
pub(super) fn write(path: &Path, identity: &RunIdentity, progress: &Progress, parameters: &[Parameter]) -> Result<()> {
    let failed = |cause| Error::io(path, cause);
    let entry = |parameter: &Parameter| Entry {
        name: parameter.name.clone(),
        shape: parameter.var.dims().to_vec(),
        updates: parameter.updates,
        has_best: !parameter.best.is_empty(),
    };
    let tensors = parameters.iter().map(entry).collect();
    let header =
        Header { revision: REVISION, settings: identity.clone(), further: None, progress: progress.clone(), tensors };
    let header = serde_json::to_vec(&header).map_err(|cause| failed(cause.into()))?;
    atomic::write_with(path, |file| {
        let mut writer = Hashing::new(file);
        let preamble = [MAGIC, VERSION.to_le_bytes(), (header.len() as u64).to_le_bytes()];
        writer.write_all(preamble.as_flattened()).and_then(|()| writer.write_all(&header)).map_err(failed)?;
        for parameter in parameters {
            let [first, second] = &parameter.moments;
            for values in [&parameter.values()?[..], &first.values()?, &second.values()?, &parameter.best] {
                let bytes: Vec<[u8; 4]> = values.iter().map(|value| value.to_le_bytes()).collect();
                writer.write_all(bytes.as_flattened()).map_err(failed)?;
            }
        }
        writer.write_all(&writer.hash.0.to_le_bytes()).map_err(failed)
    })
}

/// A state file whose checksum is right.
#[derive(Debug)]
pub(super) struct SavedState {
    path: PathBuf,
    pub(super) header: Header,
    /// Stands at the first tensor.
    reader: BufReader<File>,
    tensor_bytes: u64,
}

impl SavedState {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let failed = |cause| Error::io(path, cause);
        let file = File::open(path).map_err(failed)?;
        let length = file.metadata().map_err(failed)?.len();
        let mut reader = BufReader::new(file);
        let Some(body_bytes) = length.checked_sub(PREAMBLE_BYTES + CHECKSUM_BYTES) else {
            return Err(damaged(path, "it is cut short"));
        };
        if read_word(&mut reader).map_err(failed)? != u64::from_le_bytes(MAGIC) {
            return Err(damaged(path, "it does not begin like a saved run"));
        }
        let version = read_word(&mut reader).map_err(failed)?;
        if version != VERSION {
            return Err(Error::file(
                path,
                format!("has format version {version}, and this release reads {VERSION}; resume with a newer release"),
            ));
        }
        let header_bytes = read_word(&mut reader).map_err(failed)?;
        if header_bytes > body_bytes.min(LONGEST_HEADER) || !checksum_holds(&mut reader, length).map_err(failed)? {
            return Err(damaged(path, "it is cut short or its checksum is wrong"));
        }
        reader.seek(SeekFrom::Start(PREAMBLE_BYTES)).map_err(failed)?;
        let header: Header =
            serde_json::from_reader(reader.by_ref().take(header_bytes)).map_err(|it| damaged(path, it))?;
        Ok(Self {
            path: path.to_owned(),
            header: header.with_present_keys(),
            reader,
            tensor_bytes: body_bytes - header_bytes,
        })
    }

    /// Checks that this is the same run, and only then loads it into `parameters`.
    pub(super) fn restore(
        mut self,
        identity: &RunIdentity,
        total: usize,
        parameters: &mut [Parameter],
    ) -> Result<Progress> {
        let Header { settings, progress, tensors, .. } = self.header;
        let too_far = || format!("it has taken {} steps and only {total} are asked for", progress.step);
        let change = identity.changes_from(&settings).or_else(|| tensor_change(&tensors, parameters));
        if let Some(change) = change.or_else(|| (progress.step > total).then(too_far)) {
            let advice = format!(
                "Go back to what it had, start again with {OVERWRITE} in place of {RESUME}, \
                or start from its adapter with {ADAPTER} and another {OUT}"
            );
            return Err(Error::file(&self.path, format!("the saved run is not this one: {change}. {advice}")));
        }
        let copies = |entry: &Entry| 3 + usize::from(entry.has_best);
        let values: usize = tensors.iter().zip(&*parameters).map(|(it, to)| copies(it) * to.var.elem_count()).sum();
        if self.tensor_bytes != 4 * values as u64 || tensors.iter().any(|entry| entry.updates > progress.step) {
            return Err(damaged(&self.path, "its header does not match its tensors"));
        }
        for (entry, parameter) in tensors.iter().zip(parameters) {
            let count = parameter.var.elem_count();
            let mut next = || read_floats(&mut self.reader, count).map_err(|cause| Error::io(&self.path, cause));
            parameter.set_values(next()?)?;
            parameter.set_moments([next()?, next()?])?;
            parameter.best = if entry.has_best { next()? } else { Vec::new() };
            parameter.updates = entry.updates;
        }
        Ok(progress)
    }
}

fn tensor_change(saved: &[Entry], parameters: &[Parameter]) -> Option<String> {
    if saved.len() != parameters.len() {
        return Some(format!("it trained {} tensors and the model now has {}", saved.len(), parameters.len()));
    }
    let differs = |(was, now): &(&Entry, &Parameter)| was.name != now.name || was.shape != now.var.dims();
    let (was, now) = saved.iter().zip(parameters).find(differs)?;
    Some(format!("it trained {} {:?} where the model now has {} {:?}", was.name, was.shape, now.name, now.var.dims()))
}

fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    let advice = format!("Put back a sound copy, or start from the saved adapter with {ADAPTER} and another {OUT}");
    Error::file(path, format!("is damaged: {cause}. {advice}"))
}

fn checksum_holds(reader: &mut BufReader<File>, length: u64) -> io::Result<bool> {
    reader.rewind()?;
    let mut hashing = Hashing::new(io::sink());
    io::copy(&mut reader.by_ref().take(length - CHECKSUM_BYTES), &mut hashing)?;
    Ok(read_word(reader)? == hashing.hash.0)
}

fn read_word(reader: &mut impl Read) -> io::Result<u64> {
    let mut bytes = [0; 8];
    reader.read_exact(&mut bytes)?;
    Ok(u64::from_le_bytes(bytes))
}

fn read_floats(reader: &mut impl Read, count: usize) -> io::Result<Vec<f32>> {
    let mut bytes = vec![[0; 4]; count];
    reader.read_exact(bytes.as_flattened_mut())?;
    Ok(bytes.into_iter().map(f32::from_le_bytes).collect())
}

/// Hashes what passes through it.
struct Hashing<W> {
    writer: W,
    hash: Fnv,
}

impl<W> Hashing<W> {
    fn new(writer: W) -> Self {
        Self { writer, hash: Fnv::new() }
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.writer.write(bytes)?;
        self.hash.add_bytes(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}
