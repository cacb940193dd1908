//! Finds a table's delimiter and its header row from the content.

use std::cmp::Reverse;
use std::ops::Range;
use std::path::Path;

use super::Columns;
use super::rows::{Row, Rows};
use crate::error::{Error, Result};

const DELIMITERS: [u8; 4] = *b",\t;|";
/// Splits nothing, since text holds no zero byte. A table of one column needs no quotes around its commas.
pub(super) const NO_DELIMITER: u8 = 0;
/// How many lines of title and notes may stand above the header.
const MAX_TITLE_LINES: usize = 50;
const MAX_HEADER_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct Header<'a> {
    pub(super) text: &'a str,
    /// Counted from 1.
    pub(super) line: usize,
    /// Where the rows below the header start.
    pub(super) body: usize,
    pub(super) delimiter: u8,
    pub(super) names: Vec<String>,
    /// The columns that the caller can use.
    pub(super) wanted: Vec<usize>,
}

impl<'a> Header<'a> {
    /// The first line whose columns make a whole record, or else the early line that names most of the wanted fields.
    /// If none names any, it is the first as wide as the rows below it, so that the error can list the table's columns.
    /// It is never a line below data.
    pub(super) fn find(path: &Path, text: &'a str, columns: &dyn Columns) -> Result<Option<Self>> {
        let all = Self::each_reading(text, columns);
        let candidates: Vec<&Self> = all.iter().filter(|header| !header.is_below_rows(&all)).collect();
        let mut whole = candidates.iter().copied().filter(|header| columns.make_a_record(&header.names));
        if let Some(first) = whole.next() {
            // One wanted word, such as "Text", may be a title, or a line split by the wrong delimiter.
            let Some(wider) = whole.find(|header| first.named() == 1 && header.named() > 1 && header.fits_its_rows())
            else {
                return Ok(Some(first.clone()));
            };
            return match text.get(first.body..wider.body).map_or(0, |between| between.trim().lines().count()) {
                0 | 1 if wider.wanted.len() > 1 || wider.rows().next().is_some() => Ok(Some(wider.clone())),
                2.. if wider.wanted.len() > 1 => {
                    let why =
                        format!("this line and line {} both look like the header; remove or quote one", first.line);
                    Err(Error::at_line(path, wider.line, why))
                }
                _ => Ok(Some(first.clone())),
            };
        }
        let rank = |header: &&Self| {
            let named = header.named();
            let same_shape = |other: &&Self| (other.delimiter, other.names.len()) == (header.delimiter, named);
            let alike = if named > 1 && !header.has_wanted() { all.iter().filter(same_shape).count() } else { 0 };
            (header.wanted.len(), alike, named > 1, Reverse(header.body))
        };
        Ok(candidates.into_iter().rev().max_by_key(rank).cloned())
    }

    /// Each early line that is not inside quotes, under each delimiter that splits it.
    fn each_reading(text: &'a str, columns: &dyn Columns) -> Vec<Self> {
        let (mut readings, rows, mut body) = (Vec::new(), early_rows(text), 0);
        for (content, line) in text.split_inclusive('\n').take(MAX_TITLE_LINES).zip(1..) {
            let is_in_quotes = rows.iter().any(|row| row.start < body && body < row.end);
            body += content.len();
            if is_in_quotes || content.trim().is_empty() || content.len() > MAX_HEADER_BYTES {
                continue;
            }
            for delimiter in DELIMITERS.into_iter().chain([NO_DELIMITER]) {
                let Some(row) = Rows::new(content, 0, delimiter).next() else { continue };
                let names: Vec<String> = row.cells.iter().map(|name| name.trim().trim_matches('"').into()).collect();
                let wanted = (0..names.len()).filter(|&column| columns.is_wanted(&names[column])).collect();
                if names.len() > 1 || delimiter == NO_DELIMITER {
                    readings.push(Self { text, line, body, delimiter, names, wanted });
                }
            }
        }
        readings
    }

    /// Whether the two lines right above are as full as this one, as a header and a row of data would be.
    fn is_below_rows(&self, all: &[Self]) -> bool {
        let is_row = |other: &Self| {
            (other.delimiter, other.names.len()) == (self.delimiter, self.names.len())
                && other.named() >= self.named()
                && !other.names[0].starts_with('#')
        };
        [1, 2].into_iter().all(|above| all.iter().any(|other| other.line + above == self.line && is_row(other)))
    }

    fn named(&self) -> usize {
        self.names.iter().filter(|name| !name.is_empty()).count()
    }

    fn rows(&self) -> impl Iterator<Item = Row<'a>> {
        Rows::new(self.text, self.body, self.delimiter).filter(|row| !row.is_blank())
    }

    fn fits_its_rows(&self) -> bool {
        self.rows().take(3).all(|row| row.cells.len() == self.names.len())
    }

    pub(super) fn has_wanted(&self) -> bool {
        !self.wanted.is_empty()
    }

    /// Whether this is the header of records, even in a file that is named as prose.
    pub(super) fn is_plainly_a_table(&self, columns: &dyn Columns) -> bool {
        let is_markdown = self.delimiter == b'|' && self.names[0].is_empty();
        let is_first = self.text[..self.body].trim().lines().count() == 1;
        match self.names.len() {
            _ if is_markdown => false,
            1 => is_first && self.has_wanted(),
            _ if columns.make_a_record(&self.names) => {
                (is_first && self.wanted.len() > 1) || (self.fits_its_rows() && self.rows().next().is_some())
            }
            // Excel's "Text" formats.
            _ => is_first && self.delimiter == b'\t' && self.named() > 1 && self.fits_its_rows(),
        }
    }
}

/// The bytes of each sound row near the top, under any delimiter. One of several lines has a break inside quotes.
fn early_rows(text: &str) -> Vec<Range<usize>> {
    let rows = DELIMITERS.into_iter().flat_map(|delimiter| Rows::new(text, 0, delimiter).take(MAX_TITLE_LINES));
    rows.filter(Row::is_well_quoted).map(|row| row.offset..row.offset + row.raw.len()).collect()
}
