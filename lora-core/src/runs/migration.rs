//! Brings a `run.toml` that commit e1165f4 wrote to the present layout. It does not say what was derived, and
//! its prompts were taken as they were written.

use serde_json::{Map, Value, json};

pub(super) fn migrate(entries: &mut Map<String, Value>) {
    if !entries.contains_key("data-hash") || entries.contains_key("derived") {
        return;
    }
    entries.insert("prompt-format".to_owned(), "as-written".into());
    // That release had an alpha of twice the rank follow another rank.
    let number = |key| entries.get(key).and_then(Value::as_f64);
    if let Some(alpha) = entries.get("alpha").filter(|_| number("alpha") == number("rank").map(|rank| 2.0 * rank)) {
        entries.insert("derived".to_owned(), json!({ "alpha": alpha }));
    }
}
