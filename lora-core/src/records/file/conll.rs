//! CoNLL files: a word and its tag on each line, and a blank line after each sentence.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;

use super::{Columns, Fields, Place, Visit, check_record_size};
use crate::error::{Error, Result};
use crate::records::Warnings;
use crate::setting::LABEL_FIELD;
use crate::terminal::quoted;

/// How much of a file shows what its lines are like.
const SAMPLED_LINES: usize = 500;
/// CoNLL-U has this many columns, of which the fourth is the part of speech.
const UNIVERSAL_COLUMNS: usize = 10;
const TAGS: &str = "tags";
const WORD_HEADINGS: [&str; 5] = ["word", "words", "token", "tokens", "form"];
const TAG_HEADINGS: [&str; 7] = ["tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags"];

/// The columns that most lines have.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    has_tabs: bool,
    columns: usize,
    /// Whether each line starts with the word's number.
    is_numbered: bool,
}

fn cells(line: &str, has_tabs: bool) -> Vec<&str> {
    // A word may be a space of some other kind.
    let cells = line.split(if has_tabs { '\t' } else { ' ' }).map(|cell| cell.trim_matches(' '));
    cells.filter(|cell| !cell.is_empty()).collect()
}

fn is_among(cell: &str, names: &[&str]) -> bool {
    names.iter().any(|name| cell.eq_ignore_ascii_case(name))
}

fn is_break(line: &str) -> bool {
    line.trim_ascii().is_empty() || line.starts_with("-DOCSTART-")
}

impl Layout {
    /// A file that is not `named` as CoNLL must have nothing but such lines at its start, and several sentences.
    pub(super) fn of(text: &str, is_named: bool, fields: &dyn Columns) -> Option<Self> {
        let lines = Vec::from_iter(text.trim().lines().take(SAMPLED_LINES));
        let words = Vec::from_iter(lines.iter().filter(|line| !is_break(line) && !line.starts_with('#')));
        let has_tabs = 2 * words.iter().filter(|line| line.contains('\t')).count() > words.len();
        let rows = Vec::from_iter(words.iter().map(|line| cells(line, has_tabs)));
        let alike = |columns: usize| rows.iter().filter(move |row| row.len() == columns);
        let columns = rows.iter().map(Vec::len).max_by_key(|&columns| (alike(columns).count(), columns))?;
        let is_plain = rows.iter().all(|row| row.len() == columns && !row[0].contains(' '));
        let is_table = rows[0].iter().any(|cell| fields.is_wanted(cell)) && !is_among(rows[0].first()?, &WORD_HEADINGS);
        let is_conll = is_named || (columns > 1 && is_plain && !is_table && lines.iter().any(|line| is_break(line)));
        let is_numbered = columns > 2 && alike(columns).all(|row| row[0].starts_with(|c: char| c.is_ascii_digit()));
        is_conll.then_some(Self { has_tabs, columns, is_numbered })
    }

    fn is_universal(self) -> bool {
        self.is_numbered && self.columns == UNIVERSAL_COLUMNS
    }

    /// The column that the user has chosen, or else the usual one, unless another may be meant just as well.
    fn tag_column(self, path: &Path, text: &str, fields: &dyn Columns, warnings: &mut Warnings) -> Result<usize> {
        let rows = text.lines().filter(|line| !is_break(line) && !line.starts_with('#'));
        let rows = rows.map(|line| cells(line, self.has_tabs)).filter(|row| row.len() == self.columns);
        let candidates = usize::from(self.is_numbered) + 1..self.columns;
        let usual = if self.is_universal() { 3 } else { self.columns - 1 };
        // Any column will do to tell what the file is for.
        if !fields.is_wanted(TAGS) {
            return Ok(usual);
        }
        if let Some(name) = fields.tag_column().filter(|name| *name != TAGS) {
            let by_heading = || rows.clone().next()?.iter().position(|heading| heading.eq_ignore_ascii_case(name));
            let column = name.parse::<usize>().ok().and_then(|number| number.checked_sub(1)).or_else(by_heading);
            let (name, first) = (quoted(name), candidates.start + 1);
            let why =
                format!("has no column {name} of tags; give {LABEL_FIELD} a number from {first} to {}", self.columns);
            return column.filter(|column| candidates.contains(column)).ok_or_else(|| Error::file(path, why));
        }
        if candidates.len() < 2 {
            return Ok(usual);
        }
        let mut tags = vec![BTreeSet::new(); self.columns];
        for (column, tag) in rows.flat_map(|row| row.into_iter().enumerate()) {
            tags[column].extend((tag.starts_with("B-") || tag.starts_with("I-")).then(|| &tag[2..]));
        }
        // Chunks stand beside entities in many files, but the two share no type.
        let is_rival = |&other: &usize| {
            other != usual
                && !tags[other].is_empty()
                && (tags[usual].is_empty() || !tags[other].is_disjoint(&tags[usual]))
        };
        if let Some(rival) = candidates.into_iter().find(is_rival).filter(|_| !self.is_universal()) {
            let (rival, usual) = (rival + 1, usual + 1);
            let fix = format!("pass {LABEL_FIELD} {rival} or {LABEL_FIELD} {usual}");
            return Err(Error::file(path, format!("has tags in the columns {rival} and {usual}; {fix}")));
        }
        let warning = format!("has {} columns, of which the tags are read from column {}", self.columns, usual + 1);
        warnings.add(path.display(), warning);
        Ok(usual)
    }

    /// Gives each sentence as a record of `tokens` and, unless there is only one column, its tags.
    pub(super) fn read(
        self,
        path: &Path,
        text: &str,
        fields: &dyn Columns,
        warnings: &mut Warnings,
        visit: Visit<'_>,
    ) -> Result<()> {
        let (word, tag) = (usize::from(self.is_numbered), self.tag_column(path, text, fields, warnings)?);
        let (is_universal, tag_field) = (self.is_universal(), fields.tag_column().unwrap_or(TAGS));
        let (mut words, mut tags, mut start, mut bytes) = (Vec::<Value>::new(), Vec::<Value>::new(), 0, 0);
        for (line, number) in text.lines().chain([""]).zip(1..) {
            if is_break(line) {
                let sentence = [("tokens", std::mem::take(&mut words)), (tag_field, std::mem::take(&mut tags))];
                let filled = sentence.into_iter().filter(|(_, list)| !list.is_empty());
                if !visit(Place::Line(start), Fields::from_iter(filled.map(|(name, it)| (name.into(), it.into()))))? {
                    break;
                }
                continue;
            }
            let row = cells(line, self.has_tabs);
            let is_whole = row.len() == self.columns;
            let is_comment = line.starts_with('#') && (!is_whole || self.is_numbered || line.contains(" = "));
            if is_comment || (is_universal && is_whole && row[0].contains(['-', '.'])) {
                continue;
            } else if !is_whole {
                let why = format!("has {} columns, but most lines have {}", row.len(), self.columns);
                return Err(Error::at_line(path, number, format!("{why}; each line needs a word and its tag")));
            }
            if start == 0
                && is_among(row[word], &WORD_HEADINGS)
                && row.iter().any(|cell| is_among(cell, &TAG_HEADINGS) || *cell == tag_field)
            {
                continue;
            }
            if words.is_empty() {
                (start, bytes) = (number, 0);
            }
            bytes += line.len();
            check_record_size(path, Place::Line(start), bytes)?;
            words.push(row[word].into());
            tags.extend((self.columns > 1).then(|| row[tag].into()));
        }
        Ok(())
    }
}
