//! JSON as Python's `json.dumps` writes it, which unlike Jinja's filter does not escape HTML and puts a space after
//! `,` and `:`.

use std::io;

use minijinja::Value as Jinja;
use minijinja::value::Kwargs;
use serde::Serialize;
use serde_json::Value;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

pub(super) fn failure(message: impl Into<String>) -> minijinja::Error {
    minijinja::Error::new(minijinja::ErrorKind::InvalidOperation, message.into())
}

pub(crate) fn python_json(value: &Value) -> String {
    let mut json = Vec::new();
    // Writing a JSON value to memory cannot fail.
    let _ = value.serialize(&mut Serializer::with_formatter(&mut json, Separators([", ".into(), ": ".into()])));
    String::from_utf8_lossy(&json).into_owned()
}

pub(super) fn filter(value: &Jinja, options: Kwargs) -> Result<String, minijinja::Error> {
    let mut value = serde_json::to_value(value).map_err(|error| failure(error.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let separators = separators.and_then(|pair| pair.try_into().ok()).unwrap_or([", ".into(), ": ".into()]);
    let mut json = Vec::new();
    let written = match options.get::<Option<u8>>("indent")? {
        Some(indent) => {
            let indent = vec![b' '; indent.into()];
            value.serialize(&mut Serializer::with_formatter(&mut json, PrettyFormatter::with_indent(&indent)))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut json, Separators(separators))),
    };
    written.map_err(|error| failure(error.to_string()))?;
    let json = String::from_utf8_lossy(&json).into_owned();
    if options.get::<Option<bool>>("ensure_ascii")? != Some(true) {
        return Ok(json);
    }
    let escape = |unit: u16| if unit < 0x80 { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
    Ok(json.encode_utf16().map(escape).collect())
}

/// What goes between items, and between a key and its value.
struct Separators([String; 2]);

impl Formatter for Separators {
    fn begin_array_value<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        if first { Ok(()) } else { writer.write_all(self.0[0].as_bytes()) }
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(self.0[1].as_bytes())
    }
}
