//! Files that are one JSON object which holds the records: under a key, or by column as pandas and `datasets` write.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;
use serde_json::value::RawValue;

use super::{Columns, Fields, Place, Visit, json};
use crate::error::{Error, Result};
use crate::records::Warnings;
use crate::records::meaning::has_content;
use crate::terminal::{listed, quoted};

pub(super) fn read(
    path: &Path,
    text: &str,
    columns: &dyn Columns,
    warnings: &mut Warnings,
    visit: Visit<'_>,
) -> Result<()> {
    // Where there are several objects, each is a record, whatever lists it holds.
    let Ok(whole) = serde_json::from_str::<BTreeMap<String, &RawValue>>(text) else {
        return json::read(path, text, text, visit);
    };
    let is_list_of_objects =
        |value: &RawValue| value.get().strip_prefix('[').is_some_and(|it| it.trim_start().starts_with('{'));
    let lists: Vec<&String> = whole.keys().filter(|name| is_list_of_objects(whole[*name])).collect();
    if !lists.is_empty() && !whole.keys().any(|name| columns.is_wanted(name) && !is_described_by(name, &whole)) {
        let [only] = lists[..] else {
            return Err(Error::file(
                path,
                format!("holds several lists of records ({}); save each as a file of its own", listed(lists)),
            ));
        };
        let mut system = None;
        for (name, value) in whole.iter().filter(|(name, _)| *name != only && *name != "schema") {
            match json::parse(value.get()).ok().filter(|value| has_content(name, value)) {
                Some(value) if name == "system" => system = Some(value),
                Some(_) => {
                    warnings
                        .add(path.display(), format!("{} stands outside the records, and is not used", quoted(name)));
                }
                None => {}
            }
        }
        return json::read(path, text, whole[only].get(), &mut |place, mut fields| {
            system.iter().for_each(|system| _ = fields.entry("system").or_insert_with(|| system.clone()));
            visit(place, fields)
        });
    }
    let is_container = |value: &&RawValue| value.get().starts_with(['[', '{']);
    let table = whole.values().all(is_container).then(|| json::parse(text).ok()).flatten();
    let Some(rows) = table.as_ref().and_then(Value::as_object).and_then(|table| rows_of(table, columns)) else {
        return json::read(path, text, text, visit);
    };
    for (row, fields) in rows.map_err(|why| Error::file(path, why))?.into_iter().enumerate() {
        if !visit(Place::Row(row + 1), fields)? {
            break;
        }
    }
    Ok(())
}

/// Whether a wanted name stands here for something that all the records share.
fn is_described_by(name: &str, whole: &BTreeMap<String, &RawValue>) -> bool {
    ["system", "labels", "tools"].contains(&name) && !whole[name].get().contains('{')
}

/// `None` if the object is one record.
fn rows_of(table: &Fields, columns: &dyn Columns) -> Option<Result<Vec<Fields>, String>> {
    // pandas' `split` and `index`.
    if let (Some(Value::Array(names)), Some(Value::Array(rows))) = (table.get("columns"), table.get("data")) {
        let names: Vec<String> =
            names.iter().map(|name| name.as_str().map_or_else(|| name.to_string(), str::to_owned)).collect();
        let row = |row: &Value| {
            Some(names.iter().cloned().zip(row.as_array().filter(|it| it.len() == names.len())?.clone()).collect())
        };
        return Some(
            rows.iter()
                .map(row)
                .collect::<Option<_>>()
                .ok_or("has a row with another length than \"columns\"".to_owned()),
        );
    }
    let is_wanted_row = |row: &Value| row.as_object().is_some_and(|row| row.keys().any(|name| columns.is_wanted(name)));
    if table.values().next().is_some_and(is_wanted_row) && !table.keys().any(|name| columns.is_wanted(name)) {
        return table.values().map(|row| row.as_object().cloned()).collect::<Option<_>>().map(Ok);
    }

    let is_word = |cell: &Value| cell.as_str().is_some_and(|word| !word.contains(' '));
    if table.get("tokens").and_then(Value::as_array).is_some_and(|words| words.iter().all(is_word)) {
        return None;
    }
    // Any other record's own lists hold numbers or messages. A column of records holds text or lists.
    let is_column = |column: &Value| match column {
        Value::Array(cells) => cells.iter().any(|cell| cell.is_string() || cell.is_array()),
        other => other
            .as_object()
            .is_some_and(|cells| cells.keys().next().is_some_and(|key| !["role", "from", "content"].contains(&&**key))),
    };
    let names = Vec::from_iter(table.iter().filter(|(_, column)| is_column(column)).map(|(name, _)| name.clone()));
    let (all, first_name) = (Vec::from_iter(table.keys().cloned()), names.first()?);
    let is_input = |name: &String| {
        columns.make_a_record(&all)
            && !columns.make_a_record(&Vec::from_iter(all.iter().filter(|other| *other != name).cloned()))
    };
    if columns.make_a_record(&all) && !columns.make_a_record(&names) && !names.iter().any(is_input) {
        return None;
    }
    let first = &table[first_name];
    let length = |column: &Value| column.as_array().map(Vec::len).or(column.as_object().map(Fields::len));
    if let Some((name, _)) = table.iter().find(|(_, column)| length(column) != length(first)) {
        return Some(Err(format!("holds columns of unequal length: {} and {}", quoted(first_name), quoted(name))));
    }
    let keys = first.as_object().map(|cells| Vec::from_iter(cells.keys())).unwrap_or_default();
    let cell = |column: &Value, row: usize| keys.get(row).map_or(&column[row], |key| &column[key]).clone();
    let row = |row| table.iter().map(|(name, column)| (name.clone(), cell(column, row))).collect();
    Some(Ok((0..length(first)?).map(row).collect()))
}
