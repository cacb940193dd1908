//! Finds a record's fields, and reads their values.

use std::borrow::Cow;

use serde_json::{Map, Value};

use crate::terminal::quoted;

/// A record's fields by name.
pub type Fields = Map<String, Value>;

/// In a list of labels, a position that adds nothing to the loss. Files write it as -100.
pub(crate) const IGNORED: u32 = u32::MAX;

/// Why a record cannot be used. The caller adds the file and the place.
pub type Refusal = String;

/// A number or a truth value counts as its text, as it does once the file has been through a spreadsheet.
pub(crate) fn text(name: &str, value: &Value) -> Result<String, Refusal> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => Err(format!("{} must be text, not {}", quoted(name), describe(value))),
    }
}

/// The ids and labels of a token record, without the padding that `attention` marks. Each of `masks` has a name, and
/// a 0 wherever there is nothing to learn.
pub(crate) fn tokens(
    ids: &Value,
    labels: Option<&Value>,
    attention: Option<&Value>,
    masks: &[(&str, &Value)],
) -> Result<(Vec<u32>, Vec<u32>), Refusal> {
    let mut ids = numbers("input_ids", ids)?;
    let beside_ids = |name: &str, value: &Value| match numbers(name, value)? {
        values if values.len() == ids.len() => Ok(values),
        values => Err(format!("\"{name}\" has {} entries, but \"input_ids\" has {}", values.len(), ids.len())),
    };
    let mut labels = labels.map_or_else(|| Ok(ids.clone()), |labels| beside_ids("labels", labels))?;
    for (name, mask) in masks {
        labels
            .iter_mut()
            .zip(beside_ids(name, mask)?)
            .filter(|(_, on)| *on == 0)
            .for_each(|(label, _)| *label = IGNORED);
    }
    if let Some(mask) = attention.map(|mask| beside_ids("attention_mask", mask)).transpose()? {
        for values in [&mut ids, &mut labels] {
            let mut mask = mask.iter();
            values.retain(|_| mask.next() != Some(&0));
        }
    }
    Ok((ids, labels))
}

/// A list with an entry for each of `ids`, without those for the padding that `attention` marks.
pub(crate) fn beside(name: &str, list: &Value, ids: &Value, attention: Option<&Value>) -> Result<Vec<u32>, Refusal> {
    let (entries, count) = (numbers(name, list)?.len(), numbers("input_ids", ids)?.len());
    if entries != count {
        return Err(format!("\"{name}\" has {entries} entries, but \"input_ids\" has {count}"));
    }
    Ok(tokens(list, None, attention, &[])?.0)
}

/// A number, also as a cell's text. True and false are 1 and 0.
pub(crate) fn number(value: &Value) -> Option<f64> {
    let of_text = || value.as_str()?.trim().parse().ok();
    value.as_f64().or_else(|| truth(value).map(f64::from)).or_else(of_text)
}

/// True or false, also as a cell's text.
pub(crate) fn truth(value: &Value) -> Option<bool> {
    value.as_bool().or_else(|| value.as_str()?.trim().to_lowercase().parse().ok())
}

fn numbers(name: &str, value: &Value) -> Result<Vec<u32>, Refusal> {
    let read = |(index, entry): (usize, &Value)| match number(entry)
        .filter(|_| name.contains("mask") || truth(entry).is_none())
    {
        Some(-100.0) if name == "labels" => Ok(IGNORED),
        Some(id) if id.fract() == 0.0 && (0.0..f64::from(IGNORED)).contains(&id) => Ok(id as u32),
        _ => Err(format!("{name}[{index}] is {}, which is not a token id", describe(entry))),
    };
    list(name, value)?.iter().enumerate().map(read).collect()
}

/// A list, or the JSON text of one, which is how a table's cell holds it.
pub(crate) fn list<'a>(name: &str, value: &'a Value) -> Result<Cow<'a, [Value]>, Refusal> {
    let name = quoted(name);
    match value {
        Value::Array(entries) => Ok(Cow::Borrowed(entries)),
        Value::String(text) if text.trim_start().starts_with('[') => serde_json::from_str(text)
            .map(Cow::Owned)
            .map_err(|error| format!("{name} is not valid JSON ({error} of its text); write it with json.dumps")),
        _ => Err(format!("{name} must be a list, not {}", describe(value))),
    }
}

/// A list of texts or numbers. In a cell it may be JSON, or what pandas writes for Python's and NumPy's lists.
pub(crate) fn texts(name: &str, value: &Value) -> Result<Vec<String>, Refusal> {
    let of_python = || python_list(value.as_str()?);
    match list(name, value) {
        Ok(entries) => entries.iter().map(|entry| text(&format!("each of {name}"), entry)).collect(),
        Err(why) => of_python().ok_or(why),
    }
}

/// Reads `['a', "b's"]` and `['a' 'b']`. Any escape but of a quote or a backslash, and NumPy's `...`, give `None`.
fn python_list(cell: &str) -> Option<Vec<String>> {
    let is_gap = |c: char| c == ',' || c.is_whitespace();
    let (mut rest, mut entries) = (cell.trim().strip_prefix('[')?.strip_suffix(']')?.chars(), Vec::new());
    while let Some(first) = rest.find(|&c| !is_gap(c)) {
        let mut entry = String::new();
        if matches!(first, '\'' | '"') {
            loop {
                match rest.next()? {
                    '\\' => entry.push(rest.next().filter(|c| matches!(c, '\'' | '"' | '\\'))?),
                    last if last == first => break,
                    other => entry.push(other),
                }
            }
        } else {
            entry.extend([first].into_iter().chain(rest.by_ref().take_while(|&c| !is_gap(c))));
            entry.parse::<f64>().ok()?;
        }
        entries.push(entry);
    }
    Some(entries)
}

pub(crate) fn describe(value: &Value) -> String {
    match value {
        Value::Array(_) => "a list".to_owned(),
        Value::Object(_) => "an object".to_owned(),
        Value::String(text) => quoted(text),
        other => other.to_string(),
    }
}

/// The field called `name`, or else the one that differs from it only in spelling.
pub(crate) fn find<'a>(fields: &'a Fields, name: &str) -> Option<&'a Value> {
    fields.get(name).or_else(|| fields.iter().find(|(key, _)| same_name(key, name)).map(|(_, value)| value))
}

/// Whether two names are equal apart from case, spaces, hyphens and underscores.
pub(crate) fn same_name(left: &str, right: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|&c| !c.is_whitespace() && !matches!(c, '_' | '-')).flat_map(char::to_lowercase)
    }
    // Each record is searched for many names, and most differ at once.
    let initials = left.bytes().next().zip(right.bytes().next());
    let differ = |(left, right): (u8, u8)| {
        left.is_ascii_alphabetic() && right.is_ascii_alphabetic() && !left.eq_ignore_ascii_case(&right)
    };
    !initials.is_some_and(differ) && letters(left).eq(letters(right))
}

/// The field called `name`, unless it is null.
pub(crate) fn present<'a>(fields: &'a Fields, name: &str) -> Option<&'a Value> {
    find(fields, name).filter(|value| !value.is_null())
}

/// The same, unless it is blank too. A table has every column in every row, so an empty cell must count for nothing.
pub(crate) fn filled<'a>(fields: &'a Fields, name: &str) -> Option<&'a Value> {
    present(fields, name).filter(|value| value.as_str().is_none_or(|text| !text.trim().is_empty()))
}
