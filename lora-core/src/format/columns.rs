//! Several columns of a table as one text: a prompt, or an answer in JSON.

use serde_json::Value;

use crate::records::Fields;
use crate::records::values::{self, Refusal, same_name};
use crate::terminal::{listed, quoted};
use crate::tokenizer::python_json;

/// Makes one field of several.
#[derive(Debug)]
pub(crate) struct Composer<'a> {
    /// The field that it makes.
    pub(crate) name: &'a str,
    pub(crate) columns: Vec<String>,
    form: Form,
}

#[derive(Debug)]
enum Form {
    /// Each on a line after its name.
    Lines,
    /// The text before each column, and after the last.
    Template(Vec<String>),
    Json,
}

impl<'a> Composer<'a> {
    /// For a text, if `names` is a list such as `Subject,Body`.
    pub(crate) fn lines(names: &'a str) -> Option<Self> {
        let columns = names.split(',').map(str::trim).filter(|name| !name.is_empty()).map(str::to_owned).collect();
        names.contains(',').then_some(Self { name: names, columns, form: Form::Lines })
    }

    /// The same for an answer.
    pub(crate) fn json(names: &'a str) -> Option<Self> {
        Self::lines(names).map(|lines| Self { form: Form::Json, ..lines })
    }

    /// `template` has each column's name in braces, and a brace of its own twice.
    pub(crate) fn template(name: &'a str, template: &str) -> Result<Self, String> {
        let (mut texts, mut columns, mut text, mut rest) = (Vec::new(), Vec::new(), String::new(), template);
        while let Some(at) = rest.find(['{', '}']) {
            let (brace, after) = rest[at..].split_at(1);
            text += &rest[..at];
            rest = match (after.strip_prefix(brace), after.split_once('}')) {
                (Some(later), _) => {
                    text += brace;
                    later
                }
                (_, Some((column, later))) if brace == "{" && !column.trim().is_empty() && !column.contains('{') => {
                    columns.push(column.trim().to_owned());
                    texts.push(std::mem::take(&mut text));
                    later
                }
                _ => {
                    return Err(format!(
                        "has a lone {brace}; write a column as {{Name}}, and a brace of the text twice"
                    ));
                }
            };
        }
        texts.push(text + rest);
        if columns.is_empty() {
            return Err("names no column; write one as {Name}".to_owned());
        }
        Ok(Self { name, columns, form: Form::Template(texts) })
    }

    pub(crate) fn takes(&self, name: &str) -> bool {
        self.columns.iter().any(|column| same_name(column, name))
    }

    /// Its field for `record`. There is none where that has none of the columns, or one that is called as the whole list is.
    pub(crate) fn value(&self, record: &Fields) -> Result<Option<Value>, Refusal> {
        let cells = Vec::from_iter(self.columns.iter().map(|column| values::find(record, column)));
        let is_named_so = !matches!(self.form, Form::Template(_)) && values::find(record, self.name).is_some();
        // An answer may be absent from a record that is only asked.
        if is_named_so || (cells.iter().all(Option::is_none) && !matches!(self.form, Form::Template(_))) {
            return Ok(None);
        }
        if let Some((missing, _)) = self.columns.iter().zip(&cells).find(|(_, cell)| cell.is_none()) {
            let fix = "correct its name, or give the record that field, which may be empty";
            return Err(format!("no {} field (found {}); {fix}", quoted(missing), listed(record.keys())));
        }
        let named = Vec::from_iter(self.columns.iter().map(|column| (column, values::filled(record, column))));
        let text = |cell: Option<&Value>| {
            cell.map(|it| it.as_str().map_or_else(|| python_json(it), str::to_owned)).unwrap_or_default()
        };
        Ok(Some(Value::String(match &self.form {
            _ if named.iter().all(|(_, cell)| cell.is_none()) => String::new(),
            Form::Lines => {
                let lines = named.iter().map(|&(name, cell)| format!("{name}: {}", text(cell)));
                Vec::from_iter(lines).join("\n").trim_end().to_owned()
            }
            Form::Template(texts) => {
                let cells = named.iter().map(|&(_, cell)| text(cell)).chain([String::new()]);
                texts.iter().zip(cells).map(|(before, cell)| format!("{before}{cell}")).collect()
            }
            Form::Json => {
                python_json(&named.iter().map(|&(name, cell)| (name, cell.cloned().unwrap_or_default())).collect())
            }
        })))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::{Composer, Fields};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(25), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_template_gives_its_text_and_each_cell_as_they_are(
            parts in prop::collection::vec(("[{}é a\n]{0,5}", "[{}é0a]{1,5}"), 1..4), end in "[{}é ]{0,3}", junk in "[{}a é]{0,9}",
        ) {
            let doubled = |text: &str| text.replace('{', "{{").replace('}', "}}");
            let template = String::from_iter(parts.iter().enumerate().map(|(at, (text, _))| format!("{}{{c{at}}}", doubled(text))));
            let record = Fields::from_iter(parts.iter().enumerate().map(|(at, (_, cell))| (format!("C{at}"), cell.as_str().into())));
            let expected = String::from_iter(parts.iter().map(|(text, cell)| format!("{text}{cell}"))) + &end;
            let composer = Composer::template("prompt", &(template + &doubled(&end))).unwrap();
            prop_assert_eq!(composer.value(&record).unwrap(), Some(expected.into()));
            prop_assert!(Composer::template("prompt", &junk).is_err() || junk.contains('}'), "{junk}");
        }
    }
}
