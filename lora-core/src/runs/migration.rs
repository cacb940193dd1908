//! Brings a `run.toml` that commit e1165f4 wrote to the present layout. It does not say what was derived, its prompts
//! were taken as they were written, and its held-out records might overlap with the rest.

use serde_json::{Map, Value};

use crate::setting::{ALLOW_OVERLAP, EVAL_DATA, EVAL_SPLIT};

pub(super) fn migrate(entries: &mut Map<String, Value>) {
    if !entries.contains_key("data-hash") || entries.contains_key("derived") {
        return;
    }
    entries.insert("prompt-format".to_owned(), "as-written".into());
    let mut derived = Map::new();
    if [EVAL_DATA, EVAL_SPLIT].iter().any(|setting| entries.contains_key(setting.name())) {
        derived.insert(ALLOW_OVERLAP.name().to_owned(), true.into());
    }
    // That release had an alpha of twice the rank follow another rank.
    let number = |key| entries.get(key).and_then(Value::as_f64);
    if let Some(alpha) = entries.get("alpha").filter(|_| number("alpha") == number("rank").map(|rank| 2.0 * rank)) {
        derived.insert("alpha".to_owned(), alpha.clone());
    }
    entries.extend(derived.clone());
    entries.insert("derived".to_owned(), derived.into());
}
