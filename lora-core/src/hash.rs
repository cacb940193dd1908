//! FNV-1a in 64 bits. Saved runs hold its values, and the standard hasher may change between builds.

use std::io::BufRead;
use std::path::Path;

use crate::error::{Error, Result};

/// A hash that is the same in every build and on every machine.
#[derive(Debug)]
pub struct Fnv(pub(crate) u64);

impl Fnv {
    pub(crate) fn new() -> Self {
        Self(0xcbf2_9ce4_8422_2325)
    }

    pub(crate) fn of(bytes: &[u8]) -> u64 {
        let mut hash = Self::new();
        hash.add_bytes(bytes);
        hash.0
    }

    /// One round, which the standard form takes for each byte.
    pub(crate) fn mix(&mut self, value: u64) {
        self.0 = (self.0 ^ value).wrapping_mul(0x0100_0000_01b3);
    }

    pub(crate) fn add_bytes(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.mix(byte.into()));
    }

    /// Adds one number.
    pub fn add(&mut self, word: u64) {
        self.add_bytes(&word.to_le_bytes());
    }

    /// Only for what need not be the same in another release.
    pub(crate) fn add_debug(&mut self, value: &dyn std::fmt::Debug) {
        self.add_bytes(format!("{value:?}").as_bytes());
    }

    /// Adds the CRC-32 of a file's content.
    pub(crate) fn add_file(&mut self, path: &Path) -> Result<()> {
        let (failed, mut checksum) = (|cause| Error::io(path, cause), crc32fast::Hasher::new());
        let mut reader = std::io::BufReader::with_capacity(1 << 16, std::fs::File::open(path).map_err(failed)?);
        while let length @ 1.. = reader.fill_buf().map_err(failed)?.len() {
            checksum.update(reader.buffer());
            reader.consume(length);
        }
        self.add(checksum.finalize().into());
        Ok(())
    }
}
