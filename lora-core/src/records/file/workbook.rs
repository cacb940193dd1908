//! Excel's `.xlsx`. Each sheet is written as CSV, so that its header is found as any table's is.

use std::collections::{BTreeSet, HashMap};
use std::io::{Cursor, Read};
use std::path::Path;
use std::rc::Rc;

use calamine::{DataRef, Reader, SheetType, Xlsx};

use super::header::Header;
use super::{Columns, FORMATS, MAX_RECORD_BYTES, Place, Visit, unpacks_too_large};
use crate::error::{Error, Result};
use crate::records::Warnings;
use crate::records::locations::MAX_FILE_BYTES;
use crate::terminal::{listed, printable, quoted};
use crate::untrusted::contain_panic;

/// Excel's own limits.
const MAX_ROWS: u32 = 1 << 20;
const MAX_COLUMNS: u32 = 1 << 14;

pub(super) struct Sheet {
    name: String,
    csv: String,
    /// The line of `csv` on which each row that is not empty starts, and that row's number.
    rows: Vec<(usize, usize)>,
}

struct Cell {
    row: u32,
    column: u32,
    /// In CSV's quotes. The cells that show one shared string share this too.
    quoted: Rc<str>,
}

/// Why a workbook is not read.
enum Fault {
    TooLarge,
    TextTooLong,
    Damaged(String),
}

impl<E: std::error::Error> From<E> for Fault {
    fn from(cause: E) -> Self {
        Self::Damaged(cause.to_string())
    }
}

/// The sheets that hold anything.
pub(super) fn read(path: &Path, bytes: &[u8]) -> Result<Vec<Sheet>> {
    let sheets = contain_panic(|| measure_parts(bytes).and_then(|()| sheets(bytes)));
    sheets.map_err(Fault::Damaged).flatten().map_err(|fault| match fault {
        Fault::TooLarge => unpacks_too_large(path),
        Fault::TextTooLong => {
            let limit = MAX_RECORD_BYTES >> 20;
            Error::file(path, format!("unpacks to more than the limit of {limit} MiB in one cell; shorten it"))
        }
        Fault::Damaged(cause) => {
            let cause: String = cause.chars().take(200).collect();
            let why = format!("is a zip archive, but no sound .xlsx spreadsheet ({}); {FORMATS}", printable(&cause));
            Error::file(path, why)
        }
    })
}

/// Unpacks every part and keeps none, since the stated sizes may lie and calamine keeps all that it unpacks.
fn measure_parts(bytes: &[u8]) -> Result<(), Fault> {
    let mut archive = zip::ZipArchive::new(Cursor::new(bytes))?;
    if archive.decompressed_size().is_some_and(|size| size > MAX_FILE_BYTES.into()) {
        return Err(Fault::TooLarge);
    }
    let (mut room, mut buffer) = (MAX_FILE_BYTES, vec![0; 1 << 16]);
    for index in 0..archive.len() {
        // Damage matters only in a part that calamine reads, and it will say so.
        let Ok(packed) = archive.by_index_raw(index) else { continue };
        let mut part: Box<dyn Read> = match packed.compression() {
            zip::CompressionMethod::Stored => Box::new(packed),
            _ => Box::new(flate2::read::DeflateDecoder::new(packed)),
        };
        let (mut is_xml, mut since_tag) = (None, 0);
        while let Ok(length @ 1..) = part.read(&mut buffer) {
            let piece = &buffer[..length];
            room = room.checked_sub(length as u64).ok_or(Fault::TooLarge)?;
            since_tag = if piece.contains(&b'<') { 0 } else { since_tag + length };
            if *is_xml.get_or_insert_with(|| piece[..length.min(4)].contains(&b'<')) && since_tag > MAX_RECORD_BYTES {
                return Err(Fault::TextTooLong);
            }
        }
    }
    Ok(())
}

/// Reads the first sheet that has the wanted columns.
pub(super) fn for_each(
    path: &Path,
    sheets: &[Sheet],
    columns: &dyn Columns,
    warnings: &mut Warnings,
    visit: Visit<'_>,
) -> Result<()> {
    let fits = |sheet: &&Sheet| {
        Header::find(path, &sheet.csv, columns).is_ok_and(|it| it.is_some_and(|it| columns.make_a_record(&it.names)))
    };
    let Some(sheet) = sheets.iter().find(fits).or(sheets.iter().max_by_key(|sheet| sheet.rows.len())) else {
        return Ok(());
    };
    if sheets.len() > 1 {
        let all = listed(sheets.iter().map(|sheet| &sheet.name));
        warnings.add(path.display(), format!("has the sheets {all}, of which only {} is read", quoted(&sheet.name)));
    }
    let Some(header) = Header::find(path, &sheet.csv, columns)? else { return Ok(()) };
    header.read(path, warnings, &mut |place, fields| {
        let Place::Line(line) = place else { return visit(place, fields) };
        visit(Place::Row(sheet.rows[sheet.rows.partition_point(|row| row.0 <= line).saturating_sub(1)].1), fields)
    })
}

/// No sheet is written before all are known to fit, since a few bytes of cells can repeat a long string.
fn sheets(bytes: &[u8]) -> Result<Vec<Sheet>, Fault> {
    let mut workbook = Xlsx::new(Cursor::new(bytes))?;
    let worksheets = workbook.sheets_metadata().iter().filter(|sheet| sheet.typ == SheetType::WorkSheet);
    let (mut found, mut shared, mut room) = (Vec::new(), HashMap::new(), MAX_FILE_BYTES);
    let mut take = |bytes: u64| room.checked_sub(bytes).map(|left| room = left).ok_or(Fault::TooLarge);
    for name in worksheets.map(|sheet| sheet.name.clone()).collect::<Vec<_>>() {
        // Cell by cell, since one stray value far away would make a dense range huge.
        let (mut reader, mut cells) = (workbook.worksheet_cells_reader(&name)?, Vec::new());
        while let Some(cell) = reader.next_cell()? {
            let ((row, column), value) = (cell.get_position(), cell.get_value());
            if row >= MAX_ROWS || column >= MAX_COLUMNS {
                return Err(Fault::Damaged("a cell lies outside its sheet".to_owned()));
            }
            let quoted = match value {
                DataRef::SharedString(text) if text.len() > MAX_RECORD_BYTES => return Err(Fault::TextTooLong),
                DataRef::SharedString(text) => shared.entry(text.as_ptr()).or_insert_with(|| in_quotes(value)).clone(),
                _ => in_quotes(value),
            };
            let Some(quoted) = quoted else { continue };
            take(quoted.len() as u64)?;
            cells.push(Cell { row, column, quoted });
        }
        cells.sort_by_key(|cell| (cell.row, cell.column));
        let columns = Vec::from_iter(BTreeSet::from_iter(cells.iter().map(|cell| cell.column)));
        take(rows(&cells).count() as u64 * columns.len() as u64)?;
        found.extend((!cells.is_empty()).then_some((name, cells, columns)));
    }
    Ok(found.into_iter().map(|(name, cells, columns)| sheet(name, &cells, &columns)).collect())
}

fn rows(cells: &[Cell]) -> impl Iterator<Item = &[Cell]> {
    cells.chunk_by(|left, right| left.row == right.row)
}

/// `columns` are those that hold anything.
fn sheet(name: String, cells: &[Cell], columns: &[u32]) -> Sheet {
    let (mut sheet, mut line) = (Sheet { name, csv: String::new(), rows: Vec::new() }, 1);
    for row in rows(cells) {
        // A gap stays, since it tells a title from the table below it.
        if sheet.rows.last().is_some_and(|&(_, last)| last < row[0].row as usize) {
            (sheet.csv, line) = (sheet.csv + "\n", line + 1);
        }
        let mut quoted = vec![""; columns.len()];
        for cell in row {
            quoted[columns.partition_point(|&other| other < cell.column)] = &cell.quoted;
        }
        let text = quoted.join(",") + "\n";
        sheet.rows.push((line, row[0].row as usize + 1));
        (line, sheet.csv) = (line + text.matches('\n').count(), sheet.csv + &text);
    }
    sheet
}

fn in_quotes(value: &DataRef<'_>) -> Option<Rc<str>> {
    Some(text(value)).filter(|text| !text.is_empty()).map(|text| format!("\"{}\"", text.replace('"', "\"\"")).into())
}

fn text(value: &DataRef<'_>) -> String {
    let plain = |text: &str| text.replace("\r\n", "\n").replace('\r', "\n").replace('\0', "");
    match value {
        DataRef::Int(number) => number.to_string(),
        DataRef::Float(number) => number.to_string(),
        DataRef::Bool(truth) => truth.to_string(),
        DataRef::SharedString(text) => plain(text),
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => plain(text),
        DataRef::DateTime(moment) => {
            let (year, month, day, hour, minute, second, _) = moment.to_ymd_hms_milli();
            let (date, time) = (format!("{year}-{month:02}-{day:02}"), format!("{minute:02}:{second:02}"));
            match moment.as_f64() {
                days if moment.is_duration() || days < 1.0 => {
                    format!("{:02}:{time}", days as u64 * 24 + u64::from(hour))
                }
                days if days.fract() == 0.0 => date,
                _ => format!("{date} {hour:02}:{time}"),
            }
        }
        DataRef::Error(error) => error.to_string(),
        DataRef::Empty => String::new(),
    }
}
