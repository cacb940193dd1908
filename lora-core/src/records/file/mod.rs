//! Turns a file of any supported format into records: named fields with JSON values.

mod charset;
#[cfg(feature = "compressed")]
mod compressed;
mod conll;
mod header;
mod json;
mod json_layouts;
#[cfg(feature = "parquet")]
mod parquet;
mod rows;
mod table;
#[cfg(feature = "xlsx")]
mod workbook;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use serde_json::{Map, Value};

use self::header::Header;
pub(crate) use self::json::JsonRecords;
use super::Warnings;
use super::locations::{self, CONLL_ENDINGS, DataFiles, Entry, MAX_FILE_BYTES, PROSE_ENDINGS};
use super::values::Fields;
use crate::error::{Error, Result};
use crate::setting::ENCODING;

const MAX_RECORD_BYTES: usize = 16 << 20;
const FORMATS: &str = "save it as JSON Lines, JSON, CSV, TSV, .xlsx or Parquet";

/// Takes each record in turn, and says whether to go on.
type Visit<'a> = &'a mut dyn FnMut(Place, Fields) -> Result<bool>;

/// Takes each row's fields and the file of its image.
type VisitImage<'a> = &'a mut dyn FnMut(Place, Fields, &[u8]) -> Result<()>;

/// The fields that the caller can use, which is how a table's header is found below a title.
pub trait Columns {
    /// Whether the field of this name can be used.
    fn is_wanted(&self, name: &str) -> bool;

    /// Whether a record needs no fields but these.
    fn make_a_record(&self, names: &[String]) -> bool {
        names.iter().any(|name| self.is_wanted(name))
    }

    /// Fields that may hold lists of records, from the outermost. Each of those records gains the fields around it.
    fn nested(&self) -> &[&str] {
        &[]
    }

    /// Whether a format that can skip a column must read this one.
    fn is_kept(&self, name: &str) -> bool {
        self.is_wanted(name) || super::meaning::may_judge(name)
    }

    /// Changes a record's fields before it is read, as the user has asked.
    fn prepare(&self, _record: &mut Fields) -> Result<(), super::values::Refusal> {
        Ok(())
    }

    /// The number or the heading of the column that the user has chosen for a CoNLL file's tags.
    fn tag_column(&self) -> Option<&str> {
        None
    }
}

/// Keeps the other fields too, for a record that is to be written out again.
pub(crate) struct EveryColumn<'a>(pub(crate) &'a dyn Columns);

impl Columns for EveryColumn<'_> {
    fn is_wanted(&self, name: &str) -> bool {
        self.0.is_wanted(name)
    }

    fn make_a_record(&self, names: &[String]) -> bool {
        self.0.make_a_record(names)
    }

    fn is_kept(&self, _: &str) -> bool {
        true
    }

    fn nested(&self) -> &[&str] {
        self.0.nested()
    }

    fn tag_column(&self) -> Option<&str> {
        self.0.tag_column()
    }
}

/// Any one of these fields makes a record.
#[derive(Debug)]
pub struct AnyOf<'a>(pub &'a [&'a str]);

impl Columns for AnyOf<'_> {
    fn is_wanted(&self, name: &str) -> bool {
        self.0.iter().any(|wanted| super::values::same_name(name, wanted))
    }
}

/// Where a record starts, counted from 1.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Place {
    Line(usize),
    Row(usize),
    /// The record is a whole file of prose, in its field `text`.
    Document,
}

impl Place {
    pub(crate) fn error(self, path: &Path, message: impl Display) -> Error {
        match self {
            Self::Line(line) => Error::at_line(path, line, message),
            Self::Row(row) => Error::file(path, format!("row {row}: {message}")),
            Self::Document => Error::file(path, message),
        }
    }

    pub(crate) fn name(self, path: &Path) -> String {
        match self {
            Self::Line(line) => format!("{}:{line}", path.display()),
            Self::Row(row) => format!("{}: row {row}", path.display()),
            Self::Document => path.display().to_string(),
        }
    }
}

pub(crate) struct DataFile {
    pub(crate) path: PathBuf,
    /// The name of the encoding, unless it is UTF-8.
    pub(crate) encoding: Option<String>,
    content: Content,
    /// Known once the records of a CSV or TSV file are being read.
    delimiter: OnceLock<u8>,
}

enum Content {
    Text(String),
    #[cfg(feature = "parquet")]
    Parquet(parquet::Table),
    #[cfg(feature = "xlsx")]
    Workbook(Vec<workbook::Sheet>),
}

impl DataFile {
    /// The format is told from the content, since names often mislead.
    pub(crate) fn open(entry: &Entry, encoding: Option<&str>, warnings: &mut Warnings) -> Result<Self> {
        let (path, bytes) = (&entry.path, entry.bytes()?);
        let bytes = match bytes[..] {
            #[cfg(feature = "compressed")]
            [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => compressed::unpack(path, &bytes)?,
            #[cfg(not(feature = "compressed"))]
            [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => return Err(super::needs_feature(path, "compressed")),
            _ => bytes,
        };
        let refused = |why: String| Err(Error::file(path, why));
        #[cfg_attr(not(any(feature = "parquet", feature = "xlsx")), expect(unused_assignments))]
        let mut name = None;
        let content = match bytes[..] {
            #[cfg(feature = "parquet")]
            [b'P', b'A', b'R', b'1', ..] => Content::Parquet(parquet::Table::open(path, bytes)?),
            #[cfg(not(feature = "parquet"))]
            [b'P', b'A', b'R', b'1', ..] => return Err(super::needs_feature(path, "parquet")),
            #[cfg(feature = "xlsx")]
            [b'P', b'K', 3, 4, ..] => Content::Workbook(workbook::read(path, &bytes)?),
            #[cfg(not(feature = "xlsx"))]
            [b'P', b'K', 3, 4, ..] => return Err(super::needs_feature(path, "xlsx")),
            [0xd0, 0xcf, 0x11, 0xe0, ..] => return refused(format!("is an old or locked spreadsheet; {FORMATS}")),
            [0xff, 0xff, 0xff, 0xff, ..] | [b'A', b'R', b'R', b'O', b'W', b'1', ..] => {
                return refused(format!("is in Arrow's format; {FORMATS}"));
            }
            [0xfd, b'7', b'z', ..] | [b'B', b'Z', b'h', _, 0x31, 0x41, ..] => {
                return refused("is compressed with xz or bzip2; unpack it, or use gzip or zstd".to_owned());
            }
            _ => {
                let text;
                (text, name) = charset::decode(path, bytes, encoding, warnings)?;
                Content::Text(json::without_nan(text))
            }
        };
        if encoding.is_some() && !matches!(content, Content::Text(_)) {
            warnings.add(path.display(), format!("{ENCODING} has no effect on this format"));
        }
        Ok(Self { path: path.clone(), encoding: name, content, delimiter: OnceLock::new() })
    }

    /// Passes each record that is not empty to `visit`, until that returns false.
    pub(crate) fn for_each(
        &self,
        columns: &dyn Columns,
        warnings: &mut Warnings,
        mut visit: impl FnMut(Place, Fields) -> Result<bool>,
    ) -> Result<()> {
        let (path, ending) = (&self.path, locations::ending(&self.path));
        let visit = &mut |place: Place, fields: Fields| {
            if fields.values().all(Value::is_null) {
                return Ok(true);
            }
            unnested(fields, columns.nested(), &mut |mut fields| {
                columns.prepare(&mut fields).map_err(|why| place.error(path, why))?;
                visit(place, fields)
            })
        };
        if let Content::Text(text) = &self.content
            && columns.is_wanted("tokens")
            && !json::starts_with_record(text)
            && let Some(layout) = conll::Layout::of(text, CONLL_ENDINGS.contains(&&*ending), columns)
        {
            return layout.read(path, text, columns, warnings, visit);
        }
        match &self.content {
            Content::Text(text) if PROSE_ENDINGS.contains(&&*ending) && !holds_records(text, columns) => {
                visit(Place::Document, Map::from_iter([("text".to_owned(), text.as_str().into())])).map(drop)
            }
            Content::Text(text) if json::starts(text) => json_layouts::read(path, text, columns, warnings, visit),
            Content::Text(text) => match Header::find(path, text, columns)? {
                Some(header) if header.has_wanted() || !ending.contains("json") => {
                    self.delimiter.get_or_init(|| header.delimiter);
                    header.read(path, warnings, visit)
                }
                _ => json::read(path, text, text, visit),
            },
            #[cfg(feature = "parquet")]
            Content::Parquet(table) => table.read(path, &|name| columns.is_kept(name), visit),
            #[cfg(feature = "xlsx")]
            Content::Workbook(sheets) => workbook::for_each(path, sheets, columns, warnings, visit),
        }
    }

    /// Spreadsheets part cells with semicolons where the comma is the decimal mark.
    pub(crate) fn expects_decimal_commas(&self) -> bool {
        self.delimiter.get() == Some(&b';')
    }

    /// The names of the classes that the numbers in `column` stand for, where the file has them.
    #[cfg_attr(not(feature = "parquet"), expect(unused_variables))]
    pub(crate) fn class_names(&self, column: &str) -> &[String] {
        #[cfg(feature = "parquet")]
        if let Content::Parquet(table) = &self.content {
            return table.class_names(column);
        }
        &[]
    }

    /// `fields` with those names in place of their numbers, for a record that is to leave this file.
    pub(crate) fn with_class_names(&self, mut fields: Fields) -> Fields {
        for (column, value) in &mut fields {
            let names = self.class_names(column);
            let numbers = if let Value::Array(list) = value { &mut list[..] } else { std::slice::from_mut(value) };
            for number in numbers {
                let name = number.as_u64().and_then(|number| names.get(number as usize));
                name.into_iter()
                    .filter(|name| name.parse::<f64>().is_err())
                    .for_each(|name| *number = name.clone().into());
            }
        }
        fields
    }

    /// Passes on the file of each row's image with the row's other wanted fields. `false` if it has no images.
    #[cfg(feature = "image")]
    #[cfg_attr(not(feature = "parquet"), expect(unused_variables))]
    pub(crate) fn for_each_image(&self, is_wanted: &dyn Fn(&str) -> bool, visit: VisitImage<'_>) -> Result<bool> {
        #[cfg(feature = "parquet")]
        if let Content::Parquet(table) = &self.content {
            return table.read_images(&self.path, is_wanted, visit);
        }
        Ok(false)
    }
}

impl DataFiles {
    /// What is wrong with the files is reported when they are read in earnest.
    pub(crate) fn find_record(
        &self,
        columns: &dyn Columns,
        encoding: Option<&str>,
        mut is_it: impl FnMut(&Fields) -> bool,
    ) -> Option<Fields> {
        let (mut found, unheard) = (None, &mut Warnings::default());
        for entry in self.entries(unheard).ok()?.iter() {
            let file = DataFile::open(entry, encoding, unheard).ok()?;
            file.for_each(columns, unheard, |_, fields| {
                found = Some(fields).filter(&mut is_it);
                Ok(found.is_none())
            })
            .ok()?;
            if found.is_some() {
                break;
            }
        }
        found
    }
}

/// Passes on the records in the lists that `nested` names, or else `outer` itself.
fn unnested(mut outer: Fields, nested: &[&str], visit: &mut dyn FnMut(Fields) -> Result<bool>) -> Result<bool> {
    let Some((name, deeper)) = nested.split_first() else { return visit(outer) };
    if !outer.get(*name).and_then(Value::as_array).is_some_and(|list| list.iter().all(Value::is_object)) {
        return unnested(outer, deeper, visit);
    }
    let Some(Value::Array(list)) = outer.shift_remove(*name) else { return Ok(true) };
    for inner in list {
        let Value::Object(inner) = inner else { continue };
        if !unnested(outer.clone().into_iter().chain(inner).collect(), deeper, visit)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Whether a file that is named as prose is JSON or a table all the same.
fn holds_records(text: &str, columns: &dyn Columns) -> bool {
    json::starts_with_record(text)
        || Header::find("".as_ref(), text, columns).is_ok_and(|it| it.is_some_and(|it| it.is_plainly_a_table(columns)))
}

#[cfg(any(feature = "parquet", feature = "xlsx", feature = "compressed"))]
fn unpacks_too_large(path: &Path) -> Error {
    Error::file(path, format!("unpacks to more than the limit of {} MiB", MAX_FILE_BYTES >> 20))
}

fn check_record_size(path: &Path, place: Place, bytes: usize) -> Result<()> {
    if bytes > MAX_RECORD_BYTES {
        let limit = MAX_RECORD_BYTES >> 20;
        return Err(place.error(path, format!("the record is larger than the limit of {limit} MiB; split it")));
    }
    Ok(())
}

/// Gives the line numbers of offsets that only grow, in linear time overall.
struct Lines<'a> {
    text: &'a [u8],
    offset: usize,
    line: usize,
}

impl<'a> Lines<'a> {
    fn new(text: &'a [u8]) -> Self {
        Self { text, offset: 0, line: 1 }
    }

    fn at(&mut self, offset: usize) -> usize {
        self.line += self.text[self.offset..offset].iter().filter(|&&byte| byte == b'\n').count();
        self.offset = offset;
        self.line
    }
}
