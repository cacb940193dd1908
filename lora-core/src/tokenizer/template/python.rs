//! Values as Python's `str` shows them, which is what Jinja prints.

use minijinja::Value;
use minijinja::value::ValueKind;

/// The value itself where minijinja prints it the same.
pub(super) fn printed(value: &Value) -> Value {
    match value.kind() {
        ValueKind::None | ValueKind::Bool | ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => repr(value).into(),
        _ => value.clone(),
    }
}

fn repr(value: &Value) -> String {
    let each =
        |show: &dyn Fn(Value) -> String| Vec::from_iter(value.try_iter().into_iter().flatten().map(show)).join(", ");
    match value.kind() {
        ValueKind::None => "None".to_owned(),
        ValueKind::Bool => if value.is_true() { "True" } else { "False" }.to_owned(),
        ValueKind::String => string_repr(value.as_str().unwrap_or_default()),
        ValueKind::Seq | ValueKind::Iterable => format!("[{}]", each(&|item| repr(&item))),
        ValueKind::Map => format!(
            "{{{}}}",
            each(&|key| format!("{}: {}", repr(&key), repr(&value.get_item(&key).unwrap_or_default())))
        ),
        _ => value.to_string(),
    }
}

fn string_repr(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escaped = text.chars().map(|c| match c {
        '\n' | '\r' | '\t' | '\\' => c.escape_default().to_string(),
        _ if c == quote => format!("\\{c}"),
        _ if c.is_control() || c == '\u{a0}' => format!("\\x{:02x}", u32::from(c)),
        _ => c.to_string(),
    });
    format!("{quote}{}{quote}", escaped.collect::<String>())
}
