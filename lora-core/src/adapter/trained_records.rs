//! Which records an adapter has been trained on, so that no held-out score counts them.

use std::collections::BTreeSet;
use std::path::Path;

use crate::checkpoint::read_text;
use crate::error::{Error, Result};
use crate::outputs::run_files::TRAINED;

/// Their hashes. The file has each on a line, as 16 hexadecimal digits.
#[derive(Debug, Default)]
pub(crate) struct TrainedRecords(BTreeSet<u64>);

impl TrainedRecords {
    /// Those that are noted in the folder of `adapter`, if that is on this machine.
    pub(crate) fn of(adapter: &Path) -> Result<Self> {
        let is_own_file = adapter.is_file() && super::FILES.iter().any(|name| adapter.ends_with(name));
        let path = if is_own_file { adapter.with_file_name(TRAINED) } else { adapter.join(TRAINED) };
        let text = if path.is_file() { read_text(&path)? } else { String::new() };
        let hash = |(number, line)| {
            u64::from_str_radix(line, 16).map_err(|_| Error::at_line(&path, number, "is damaged; delete this file"))
        };
        (1..).zip(text.lines()).map(hash).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn has(&self, hash: u64) -> bool {
        self.0.contains(&hash)
    }

    pub(crate) fn add(&mut self, hashes: impl IntoIterator<Item = u64>) {
        self.0.extend(hashes);
    }

    pub(crate) fn joined(mut self, other: Self) -> Self {
        self.add(other.0);
        self
    }

    /// Its file's name and content, unless it is empty.
    pub(crate) fn file(&self) -> Option<(&'static str, Vec<u8>)> {
        let lines = String::from_iter(self.0.iter().map(|hash| format!("{hash:016x}\n")));
        (!lines.is_empty()).then(|| (TRAINED, lines.into()))
    }
}
