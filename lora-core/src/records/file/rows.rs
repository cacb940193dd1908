//! A table's rows, each with the text that it was read from.

use csv::{ReaderBuilder, StringRecord};

pub(super) struct Row<'a> {
    pub(super) offset: usize,
    pub(super) raw: &'a str,
    pub(super) cells: StringRecord,
    /// Whether it is one line, in which a quote is text unless it wraps a whole cell.
    pub(super) is_bare: bool,
}

impl Row<'_> {
    pub(super) fn is_blank(&self) -> bool {
        self.cells.iter().all(|cell| cell.trim().is_empty())
    }

    pub(super) fn has_breaks(&self) -> bool {
        self.raw.trim_end_matches('\n').contains('\n')
    }

    /// Whether each of its lines, with quotes taken for text, is a row of a table of this `width`.
    pub(super) fn has_whole_lines(&self, delimiter: char, width: usize) -> bool {
        width > 1 && self.raw.lines().all(|line| line.is_empty() || line.split(delimiter).count() == width)
    }

    /// The csv crate accepts any quoting, and lets one stray quote swallow the rows below it. A row is sound if
    /// writing its cells back gives the text that they were read from.
    pub(super) fn is_well_quoted(&self) -> bool {
        let mut rest = self.raw;
        for cell in &self.cells {
            let after = match rest.strip_prefix('"') {
                Some(inside) => inside.strip_prefix(&cell.replace('"', "\"\"")).and_then(|end| end.strip_prefix('"')),
                None => rest.strip_prefix(cell),
            };
            let Some(after) = after else { return false };
            rest = after.get(1..).unwrap_or_default();
        }
        true
    }
}

pub(super) struct Rows<'a> {
    text: &'a str,
    start: usize,
    delimiter: u8,
    reader: csv::Reader<&'a [u8]>,
}

impl<'a> Rows<'a> {
    pub(super) fn new(text: &'a str, start: usize, delimiter: u8) -> Self {
        let mut builder = ReaderBuilder::new();
        builder.has_headers(false).flexible(true).delimiter(delimiter);
        Self { text, start, delimiter, reader: builder.from_reader(&text.as_bytes()[start..]) }
    }

    /// For files that may have been written with no quoting: a row whose quotes make no sense, or would swallow the
    /// cells of a table of this `width`, is its first line alone. No other row is read differently for it.
    pub(super) fn with_stray_quotes(mut self, width: usize) -> impl Iterator<Item = Row<'a>> {
        std::iter::from_fn(move || {
            let (row, delimiter) = (self.next()?, char::from(self.delimiter));
            let swallows_cells =
                row.has_whole_lines(delimiter, width) && (row.has_breaks() || row.cells.len() != width);
            if row.is_well_quoted() && !swallows_cells {
                return Some(row);
            }
            let raw = row.raw.split_inclusive('\n').next()?;
            self = Self::new(self.text, row.offset + raw.len(), self.delimiter);
            let cells = raw.trim_end_matches('\n').split(delimiter).map(unquoted).collect();
            Some(Row { offset: row.offset, raw, cells, is_bare: true })
        })
    }
}

/// The text inside a cell's quotes if they are sound, and else the cell as it stands.
fn unquoted(cell: &str) -> String {
    let inside = cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    let sound = inside.filter(|inside| !inside.replace("\"\"", "").contains('"'));
    sound.map_or_else(|| cell.to_owned(), |inside| inside.replace("\"\"", "\""))
}

impl<'a> Iterator for Rows<'a> {
    type Item = Row<'a>;

    fn next(&mut self) -> Option<Row<'a>> {
        let begin = self.start + self.reader.position().byte() as usize;
        let mut cells = StringRecord::new();
        // Valid text in memory, with rows of any width, leaves the reader nothing to fail on.
        self.reader.read_record(&mut cells).ok().filter(|&found| found)?;
        let end = self.start + self.reader.position().byte() as usize;
        let raw = self.text.get(begin..end)?.trim_start_matches('\n');
        Some(Row { offset: end - raw.len(), raw, cells, is_bare: false })
    }
}
