//! A message's content as a list of parts, which is how templates take images.

use std::borrow::Cow;

use serde_json::{Value, json};

/// Stands for an image in a message's text until that is rendered. Unicode sets it aside for a program's own use.
pub(in crate::tokenizer) const IMAGE: &str = "\u{fdd6}";

/// A text with no image stays a string, unless the template `takes_only_parts`.
pub(super) fn in_parts(message: &Value, takes_only_parts: bool) -> Cow<'_, Value> {
    let Some(text) = message["content"].as_str().filter(|text| takes_only_parts || text.contains(IMAGE)) else {
        return Cow::Borrowed(message);
    };
    let parts = text.split(IMAGE).flat_map(|piece| [json!({"type": "image"}), json!({"type": "text", "text": piece})]);
    let mut message = message.clone();
    message["content"] = parts.skip(1).filter(|part| text.is_empty() || part["text"] != "").collect();
    Cow::Owned(message)
}
