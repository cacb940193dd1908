//! The records below the header of a CSV or TSV file.

use std::collections::HashSet;
use std::path::Path;

use serde_json::Value;

use super::header::{Header, NO_DELIMITER};
use super::rows::{Row, Rows};
use super::{Fields, Lines, Place, Visit, check_record_size};
use crate::error::{Error, Result};
use crate::records::Warnings;
use crate::terminal::{counted, quoted};

impl Header<'_> {
    pub(super) fn read(&self, path: &Path, warnings: &mut Warnings, visit: Visit<'_>) -> Result<()> {
        let mut above = self.text[..self.body].lines();
        let line = above.next_back().unwrap_or_default();
        let titles = above.filter(|line| line.contains(char::is_alphanumeric) && !line.starts_with("sep=")).count();
        if titles > 0 {
            let warning =
                format!("this line is taken for the header, which leaves out {} above it", counted(titles, "line"));
            warnings.add(Place::Line(self.line).name(path), warning);
        }
        let mut names = line.split(char::from(self.delimiter));
        // A header typed as `a, b` shows that a space belongs to the delimiter. Elsewhere it belongs to the text.
        let is_spaced = names.next().is_some_and(|first| first.trim() == first)
            && names.all(|name| name.strip_prefix(' ') == Some(name.trim()));
        if is_spaced && matches!(self.delimiter, b',' | b';') {
            let (above, rows) = self.text.split_at(self.body);
            return self.read_rows(
                path,
                &(above.to_owned() + &without_spacing(rows, self.delimiter.into())),
                warnings,
                visit,
            );
        }
        self.read_rows(path, self.text, warnings, visit)
    }

    fn read_rows(&self, path: &Path, text: &str, warnings: &mut Warnings, visit: Visit<'_>) -> Result<()> {
        let mut lines = Lines::new(text.as_bytes());
        for name in self.wanted.iter().map(|&column| &self.names[column]) {
            if self.names.iter().filter(|other| other.eq_ignore_ascii_case(name)).count() > 1 {
                let message = format!("two columns are named {}; rename or remove one", quoted(name));
                return Err(Error::at_line(path, self.line, message));
            }
        }
        let has_row_names = self.has_row_names(self.rows_of(text));
        if has_row_names {
            let warning = "every row has a number more than the header has columns; it is taken for the row's name, as R writes it";
            warnings.add(Place::Line(self.line + 1).name(path), warning);
        }
        for row in self.rows_of(text) {
            let place = Place::Line(lines.at(row.offset));
            let cells: Vec<&str> = row.cells.iter().skip(usize::from(has_row_names)).collect();
            if !row.is_bare && !row.is_well_quoted() {
                let message = r#"a quoted cell is not closed, or has text after its quote; write "" for a quote in it"#;
                return Err(place.error(path, message));
            }
            if row.is_bare {
                warnings.add(place.name(path), "a quote here wraps no whole cell, and such quotes are read as text");
            } else if row.has_breaks() && row.has_whole_lines(self.delimiter.into(), self.names.len()) {
                let warning =
                    "a quote joins lines here that each look like a row; if it is text, quote the cell and double it";
                warnings.add(place.name(path), warning);
            }
            check_record_size(path, place, row.raw.len())?;
            let repeats_header = cells.iter().map(|cell| cell.trim()).eq(self.names.iter().map(String::as_str));
            if row.is_blank() || (repeats_header && self.names.len() > 1) {
                continue;
            }
            // Spreadsheets pad every row with empty cells, the header too.
            let columns = self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
            let spills = cells.iter().skip(self.names.len()).any(|cell| !cell.trim().is_empty());
            if self.has_wanted() && (spills || self.wanted.iter().any(|&column| column >= cells.len())) {
                let (found, delimiter) = (cells.len(), char::from(self.delimiter));
                let fix = format!("put quotes around a cell that holds {delimiter:?} or a line break");
                let message = format!("the header has {columns} columns, but this row has {found}; {fix}");
                return Err(place.error(path, message));
            }
            let mut fields = Fields::new();
            for (column, (name, cell)) in self.names.iter().zip(cells).enumerate() {
                let is_new = !name.is_empty() && !fields.contains_key(name);
                if is_new || (!cell.trim().is_empty() && cell.trim().parse::<f64>().is_err()) {
                    let name = if is_new { name.clone() } else { format!("column {}", column + 1) };
                    fields.insert(name, Value::from(cell));
                }
            }
            if !visit(place, fields)? {
                break;
            }
        }
        Ok(())
    }

    /// Many programs write TSV, and people write single columns, with no quoting: a quote there is just text.
    fn rows_of<'t>(&self, text: &'t str) -> Box<dyn Iterator<Item = Row<'t>> + 't> {
        let rows = || Rows::new(text, self.body, self.delimiter);
        let lenient = || rows().with_stray_quotes(self.names.len());
        // In one column, two stray quotes look just like a cell of several lines.
        let may_be_bare =
            self.delimiter == b'\t' || (self.delimiter == NO_DELIMITER && !lenient().any(|row| row.has_breaks()));
        if may_be_bare { Box::new(lenient()) } else { Box::new(rows()) }
    }

    /// R starts each row with its number, and gives that column no name.
    fn has_row_names<'t>(&self, rows: impl Iterator<Item = Row<'t>>) -> bool {
        let mut numbers = HashSet::new();
        let is_numbered = |row: Row<'_>| {
            row.cells.len() == self.names.len() + 1
                && row.cells[0].parse::<u64>().is_ok_and(|number| numbers.insert(number))
        };
        let mut rows = rows.filter(|row| !row.is_blank()).peekable();
        let ends_empty = rows.peek().is_some_and(|row| row.cells.iter().next_back().is_some_and(str::is_empty));
        !ends_empty && rows.all(is_numbered) && numbers.len() > 1
    }
}

/// `rows` without the one space that follows each delimiter outside quotes.
fn without_spacing(rows: &str, delimiter: char) -> String {
    let (mut tight, mut quoted_cell, mut in_quotes) = (String::with_capacity(rows.len()), false, false);
    let mut characters = rows.chars().peekable();
    while let Some(c) = characters.next() {
        if !in_quotes && (tight.is_empty() || tight.ends_with([delimiter, '\n'])) {
            quoted_cell = c == '"';
        }
        in_quotes ^= quoted_cell && c == '"';
        tight.push(c);
        if c == delimiter && !in_quotes {
            characters.next_if_eq(&' ');
        }
    }
    tight
}
