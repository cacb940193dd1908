//! The results of long work on records, kept as they come so that a rerun can go on from them.
//!
//! Each line is a record's index, the CRC-32 of its result and that result as JSON, with spaces between them.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};

const ENDING: &str = ".progress";
/// A kill loses nothing that was added, and a power cut what came within about this long.
const SYNC_INTERVAL: Duration = Duration::from_secs(5);

pub(super) fn name(work: u64) -> String {
    format!("{work:016x}{ENDING}")
}

pub(super) fn is_name(name: &str) -> bool {
    name.strip_suffix(ENDING).is_some_and(|work| work.len() == 16 && u64::from_str_radix(work, 16).is_ok())
}

#[derive(Debug)]
pub(crate) struct Journal {
    store: Store,
    /// The bytes of each record's result, which are none until it is done.
    spans: Vec<Range<u64>>,
    length: u64,
    last_sync: Instant,
}

#[derive(Debug)]
enum Store {
    Memory(Vec<u8>),
    /// The file is made with the first result.
    File(PathBuf, Option<File>),
}

impl Journal {
    /// For work that goes to no file.
    pub(crate) fn in_memory(count: usize) -> Self {
        Self { store: Store::Memory(Vec::new()), spans: vec![0..0; count], length: 0, last_sync: Instant::now() }
    }

    pub(super) fn open(path: PathBuf, count: usize) -> Result<Self> {
        let mut journal = Self::in_memory(count);
        let recovered = path.exists().then(|| open(&path).and_then(|file| journal.recover(&file).map(|()| file)));
        let file = recovered.transpose().map_err(|cause| Error::io(&path, cause))?;
        Ok(Self { store: Store::File(path, file), ..journal })
    }

    /// Takes the lines up to the first that is torn or damaged, and cuts the file there.
    fn recover(&mut self, file: &File) -> io::Result<()> {
        let (mut reader, mut line) = (BufReader::new(file), Vec::new());
        while reader.read_until(b'\n', &mut line)? > 0
            && let Some((index, result)) = parse(&line).filter(|&(index, _)| index < self.spans.len())
        {
            self.note(index, line.len(), result.len());
            line.clear();
        }
        file.set_len(self.length)
    }

    fn note(&mut self, index: usize, line_bytes: usize, result_bytes: usize) {
        self.length += line_bytes as u64;
        self.spans[index] = self.length - 1 - result_bytes as u64..self.length - 1;
    }

    pub(crate) fn has(&self, index: usize) -> bool {
        !self.spans[index].is_empty()
    }

    /// How many records have their result.
    pub(crate) fn done(&self) -> usize {
        self.spans.iter().filter(|span| !span.is_empty()).count()
    }

    pub(crate) fn add(&mut self, index: usize, result: &impl Serialize) -> Result<()> {
        let result = serde_json::to_string(result).map_err(Error::invalid)?;
        let line = format!("{index} {:08x} {result}\n", crc32fast::hash(result.as_bytes()));
        match &mut self.store {
            Store::Memory(bytes) => bytes.extend(line.as_bytes()),
            Store::File(path, file) => {
                let failed = |cause| Error::io(&*path, cause);
                let file = match file {
                    Some(file) => file,
                    None => file.insert(open(path).map_err(failed)?),
                };
                file.write_all(line.as_bytes()).map_err(failed)?;
                if self.last_sync.elapsed() >= SYNC_INTERVAL {
                    file.sync_data().map_err(failed)?;
                    self.last_sync = Instant::now();
                }
            }
        }
        self.note(index, line.len(), result.len());
        Ok(())
    }

    /// The result of a record that is done.
    pub(crate) fn get<T: DeserializeOwned>(&self, index: usize) -> Result<T> {
        let Range { start, end } = self.spans[index];
        let mut result = vec![0; (end - start) as usize];
        match &self.store {
            Store::Memory(bytes) => result.copy_from_slice(&bytes[start as usize..end as usize]),
            Store::File(path, file) => {
                let read =
                    |mut file: &File| file.seek(SeekFrom::Start(start)).and_then(|_| file.read_exact(&mut result));
                file.as_ref().map_or(Ok(()), read).map_err(|cause| Error::io(path, cause))?;
            }
        }
        serde_json::from_slice(&result).map_err(Error::invalid)
    }
}

fn open(path: &std::path::Path) -> io::Result<File> {
    File::options().read(true).append(true).create(true).open(path)
}

fn parse(line: &[u8]) -> Option<(usize, &str)> {
    let (index, rest) = str::from_utf8(line).ok()?.strip_suffix('\n')?.split_once(' ')?;
    let (checksum, result) = rest.split_once(' ')?;
    (u32::from_str_radix(checksum, 16) == Ok(crc32fast::hash(result.as_bytes())))
        .then_some((index.parse().ok()?, result))
}
