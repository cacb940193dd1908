//! Writes records to a file, one at a time.

use std::collections::HashSet;
use std::io::{self, Write};
use std::path::Path;

use serde::ser::{SerializeSeq, Serializer};
use serde_json::{Map, Value};

use super::row::Row;
use crate::atomic;
use crate::error::{Error, Result};
use crate::outputs::{FileClaim, Outputs};

/// Replaces `path` with `records`: a table if it ends in `.csv` or `.tsv`, a list if in `.json`, or else JSON Lines.
///
/// In a table, text that a spreadsheet would run as a formula gets a `'` before it. Returns how many cells did.
pub fn write_records(path: impl AsRef<Path>, records: &[Map<String, Value>]) -> Result<usize> {
    let (format, claim) = (RecordsFormat::of(path.as_ref())?, Outputs::default().file(path.as_ref(), true)?);
    format.save(&claim, records.len(), |index| Row::new(&records[index]))
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum RecordsFormat {
    Lines,
    List,
    /// With its delimiter.
    Table(u8),
}

impl RecordsFormat {
    pub(crate) fn of(path: &Path) -> Result<Self> {
        match &*path.extension().unwrap_or_default().to_string_lossy().to_lowercase() {
            "csv" => Ok(Self::Table(b',')),
            "tsv" => Ok(Self::Table(b'\t')),
            "json" => Ok(Self::List),
            "xlsx" | "xls" | "parquet" | "gz" | "zst" => {
                Err(Error::file(path, "cannot be written in that format; use .jsonl, .json, .csv or .tsv"))
            }
            _ => Ok(Self::Lines),
        }
    }

    /// Writes and commits the file. Returns how many cells were kept from being formulas.
    pub(crate) fn save(self, claim: &FileClaim, count: usize, row: impl Fn(usize) -> Result<Row>) -> Result<usize> {
        let mut guarded = 0;
        claim.stage(|staged| {
            atomic::write_with(staged, |file| self.write(file, claim.path(), count, row).map(|it| guarded = it))
        })?;
        claim.commit().map(|()| guarded)
    }

    /// Errors name `path`.
    pub(crate) fn write(
        self,
        mut file: impl Write,
        path: &Path,
        count: usize,
        row: impl Fn(usize) -> Result<Row>,
    ) -> Result<usize> {
        let mut rows = (0..count).map(|index| row(index).map_err(io::Error::other));
        let written = match self {
            Self::Table(delimiter) => table(file, delimiter, rows),
            Self::List => list(&mut file, rows).and_then(|()| writeln!(file)).map(|()| 0),
            Self::Lines => {
                let line = |row: io::Result<Row>| serde_json::to_writer(&mut file, &row?).map(|()| writeln!(file))?;
                rows.try_for_each(line).map(|()| 0)
            }
        };
        written.map_err(|cause| cause.downcast().unwrap_or_else(|cause| Error::io(path, cause)))
    }
}

fn list(file: impl Write, mut rows: impl Iterator<Item = io::Result<Row>>) -> io::Result<()> {
    let mut serializer = serde_json::Serializer::pretty(file);
    let mut list = serializer.serialize_seq(None)?;
    rows.try_for_each(|row| Ok::<_, io::Error>(list.serialize_element(&row?)?))?;
    Ok(list.end()?)
}

fn table(file: impl Write, delimiter: u8, rows: impl Iterator<Item = io::Result<Row>> + Clone) -> io::Result<usize> {
    let (mut seen, mut names, mut guarded) = (HashSet::new(), Vec::new(), 0);
    for row in rows.clone() {
        names.extend(row?.0.into_iter().map(|(name, _)| name).filter(|name| seen.insert(name.clone())));
    }
    let mut as_text = |text: String| {
        let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']) && text.trim().parse::<f64>().is_err();
        guarded += usize::from(is_formula);
        if is_formula { format!("'{text}") } else { text }
    };
    let mut writer = csv::WriterBuilder::new().delimiter(delimiter).from_writer(file);
    writer.write_record(names.iter().cloned().map(&mut as_text))?;
    for row in rows {
        let row = row?;
        let cells = names.iter().map(|name| match row.get(name).map(|value| value.get()) {
            None | Some("null") => String::new(),
            Some(json) => serde_json::from_str(json).unwrap_or_else(|_| json.to_owned()),
        });
        writer.write_record(cells.map(&mut as_text))?;
    }
    writer.flush().map(|()| guarded)
}
