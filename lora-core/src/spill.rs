//! Bytes that wait on the disk, in a temporary file that has no name and so ends with the process.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::{Arc, Mutex, PoisonError};

/// The file is made when it is first needed.
#[derive(Debug, Clone, Default)]
pub(crate) struct Spill(Arc<Mutex<Option<File>>>);

#[derive(Debug, Clone)]
pub(crate) struct Spilled {
    spill: Spill,
    start: u64,
    length: usize,
}

impl Spill {
    pub(crate) fn add(&self, bytes: &[u8]) -> io::Result<Spilled> {
        self.with_file(|file| {
            let start = file.seek(SeekFrom::End(0))?;
            file.write_all(bytes).map(|()| Spilled { spill: self.clone(), start, length: bytes.len() })
        })
    }

    fn with_file<T>(&self, work: impl FnOnce(&mut File) -> io::Result<T>) -> io::Result<T> {
        let mut held = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let file = held.take().map_or_else(tempfile::tempfile, Ok)?;
        work(held.insert(file))
    }
}

impl Spilled {
    pub(crate) fn read(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.length];
        self.spill
            .with_file(|file| file.seek(SeekFrom::Start(self.start)).and_then(|_| file.read_exact(&mut bytes)))?;
        Ok(bytes)
    }
}
