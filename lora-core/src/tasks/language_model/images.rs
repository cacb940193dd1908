//! The images of a record, in the forms that data sets and requests give them.

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use serde_json::Value;

use crate::images::ImageFile;
use crate::records::meaning::{self, Meaning, is_empty};
use crate::records::values::{self, Refusal, describe, same_name};
use crate::records::{Fields, ImagesFrom, Record};
use crate::terminal::{counted, quoted};
use crate::tokenizer::{Message, Part};

/// As the `datasets` library names the files of a folder.
const FILE_NAMES: [&str; 2] = ["file_name", "file_names"];
/// Where an object has an image: in `datasets`, transformers, OpenAI's API and Anthropic's.
const SOURCES: [&str; 8] = ["bytes", "image", "image_url", "url", "base64", "source", "data", "path"];
/// How base64 starts for JPEG, PNG, GIF and WebP. Ollama's messages have it with no `data:` before it.
const BASE64_STARTS: [&str; 4] = ["/9j/", "iVBORw0K", "R0lGOD", "UklGR"];
/// Where LLaVA's and LLaMA-Factory's texts have an image.
const IN_TEXT: &str = "<image>";
const MOST_IMAGES: usize = 64;
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

pub(super) fn is_image_field(name: &str) -> bool {
    meaning::names_images(name) || FILE_NAMES.iter().any(|other| same_name(name, other))
}

/// The fields that hold a record's images, if its model sees.
fn image_fields<'a>(record: &Record<'a>) -> Vec<&'a str> {
    let fields = record.fields.iter().filter(|(_, value)| record.images != ImagesFrom::Nowhere && !is_empty(value));
    let all = Vec::from_iter(fields.map(|(name, _)| name.as_str()).filter(|name| is_image_field(name)));
    let named = Vec::from_iter(all.iter().copied().filter(|name| meaning::names_images(name)));
    if named.is_empty() { all } else { named }
}

pub(super) fn has_images(record: &Record<'_>) -> bool {
    !image_fields(record).is_empty()
}

pub(super) fn is_image_part(part: &Value) -> bool {
    matches!(part["type"].as_str(), Some("image" | "image_url" | "input_image"))
}

/// A part with no source of its own stands for the record's next image.
pub(super) fn image_part(record: &Record<'_>, part: &Value) -> Result<Part, Refusal> {
    let own = source(part).map(|source| image(source, record.images)).transpose()?;
    Ok(Part::Image(own.unwrap_or_else(vacancy)))
}

fn vacancy() -> ImageFile {
    ImageFile::at("")
}

fn source(object: &Value) -> Option<&Value> {
    SOURCES.iter().map(|key| &object[key]).find(|value| !is_empty(value))
}

/// One image or a list of them.
pub(super) fn images_in(name: &str, value: &Value, from: ImagesFrom<'_>) -> Result<Vec<ImageFile>, Refusal> {
    let listed = values::list(name, value).unwrap_or(std::slice::from_ref(value).into());
    let images = listed.iter().filter(|value| !is_empty(value)).map(|value| image(value, from));
    images.collect::<Result<_, _>>().map_err(|why| format!("{} {why}", quoted(name)))
}

fn image(value: &Value, from: ImagesFrom<'_>) -> Result<ImageFile, Refusal> {
    let text = match (value, source(value)) {
        (Value::String(text), _) => text.trim(),
        (_, Some(inner)) => return image(inner, from),
        _ => return Err(format!("has {} for an image; give its path, or a data: URL", describe(value))),
    };
    let is_bare = BASE64_STARTS.iter().any(|start| text.starts_with(start)) && !text.contains('.');
    let encoded = text.strip_prefix("data:").map(|url| url.split_once(";base64,").map_or("!", |(_, data)| data));
    if let Some(encoded) = encoded.or(is_bare.then_some(text)) {
        let bytes = BASE64.decode(String::from_iter(encoded.split_ascii_whitespace()));
        let bytes = bytes.map_err(|_| "has an image that is not base64; write data:image/png;base64,.. or the like")?;
        return Ok(ImageFile::in_memory("the image".to_owned(), &bytes));
    }
    match (from, text.strip_prefix("file://").unwrap_or(text)) {
        (ImagesFrom::Beside(_), url) if url.contains("://") => {
            Err(format!("has the URL {}, and no image is fetched; download it, and give its path", quoted(url)))
        }
        (ImagesFrom::Beside(folder), path) => {
            // A table that was made on Windows may be read elsewhere.
            let is_whole = folder.join(path).exists();
            Ok(ImageFile::at(folder.join(if is_whole { path.to_owned() } else { path.replace('\\', "/") })))
        }
        _ => Err("has an image that is no data: URL; nothing is fetched or opened, so send it as base64".to_owned()),
    }
}

/// A record that names the same images from any folder.
pub(in crate::tasks) fn with_whole_paths(mut fields: Fields, from: ImagesFrom<'_>) -> Fields {
    fn rewrite(value: &mut Value, is_image: bool, from: ImagesFrom<'_>) {
        let is_image = is_image || is_image_part(value);
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| rewrite(item, is_image, from)),
            Value::Object(fields) => {
                fields.iter_mut().for_each(|(name, it)| rewrite(it, is_image || is_image_field(name), from))
            }
            Value::String(_) if is_image => {
                let found = images_in("", value, from).unwrap_or_default();
                let whole = found.iter().map(|image| Some(image.path()?.canonicalize().ok()?.to_str()?.into()));
                match whole.collect::<Option<Vec<Value>>>().unwrap_or_default().as_slice() {
                    [] => {}
                    [only] => *value = only.clone(),
                    several => *value = several.into(),
                }
            }
            _ => {}
        }
    }
    fields.iter_mut().for_each(|(name, value)| rewrite(value, is_image_field(name), from));
    fields
}

pub(super) fn may_hold_image((name, value): (&String, &Value)) -> bool {
    match value {
        _ if is_image_field(name) || is_image_part(value) => !is_empty(value),
        _ if Meaning::of(name, value) == Some(Meaning::Media("images")) => true,
        Value::Array(items) => items.iter().any(|item| may_hold_image((name, item))),
        Value::Object(fields) => fields.iter().any(may_hold_image),
        // A table's cell may hold messages.
        Value::String(text) => text.trim_start().starts_with('[') && text.contains("image"),
        _ => false,
    }
}

/// Gives the record's own images to the parts that stand for them, or to each `<image>` of its texts, or else puts them before
/// the user's first message. There the questions about one image share its tokens.
pub(super) fn attach(record: &Record<'_>, messages: &mut [Message]) -> Result<(), Refusal> {
    let mut given = Vec::new();
    for (name, value) in image_fields(record).into_iter().filter_map(|name| Some((name, record.take(name)?))) {
        given.extend(images_in(name, value, record.images)?);
    }
    let is_vacant = |part: &Part| *part == Part::Image(vacancy());
    let vacancies = |messages: &[Message]| messages.iter().flat_map(Message::parts).filter(|it| is_vacant(it)).count();
    let questions = messages.iter().position(|message| message.role() == "user");
    if !given.is_empty() && vacancies(messages) == 0 {
        messages.iter_mut().filter(|message| message.role() != "assistant").for_each(open_vacancies);
        if vacancies(messages) == 0 && messages.iter().all(|message| message.images().next().is_none()) {
            let first = questions.ok_or("has images, but no message of the user to show them in")?;
            messages[first].parts.splice(..0, given.iter().map(|_| Part::Image(vacancy())));
        }
    }
    if vacancies(messages) != given.len() {
        let (places, count) = (counted(vacancies(messages), "place"), given.len());
        return Err(format!(
            "the messages have {places} for an image, but the record names {count}; list one for each in \"images\""
        ));
    }
    let vacant = messages.iter_mut().flat_map(|message| &mut message.parts).filter(|part| is_vacant(part));
    vacant.zip(given).for_each(|(part, image)| *part = Part::Image(image));
    if messages.iter().any(|message| message.role() == "assistant" && message.images().next().is_some()) {
        return Err("an answer has an image, but a model writes only text; move it to the user's message".to_owned());
    }
    match messages.iter().flat_map(Message::images).count() {
        0..=MOST_IMAGES => Ok(()),
        _ => Err(format!("the chat has more than the limit of {MOST_IMAGES} images; split it")),
    }
}

/// The line break after `<image>`, or before a last one, only parts it from the text.
fn open_vacancies(message: &mut Message) {
    let split = |part: Part| match part {
        Part::Text(text) if text.contains(IN_TEXT) => {
            let last = text.trim_end().strip_suffix(IN_TEXT).and_then(|start| start.strip_suffix('\n'));
            let text = last.map_or(text.clone(), |start| format!("{start}{IN_TEXT}"));
            let text = text.replace(&format!("{IN_TEXT}\n"), IN_TEXT);
            let parts = text.split(IN_TEXT).flat_map(|piece| [Part::Image(vacancy()), Part::Text(piece.to_owned())]);
            parts.skip(1).collect()
        }
        other => vec![other],
    };
    message.parts = std::mem::take(&mut message.parts).into_iter().flat_map(split).collect();
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(28), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_data_url_gives_its_bytes_however_it_is_wrapped(bytes: Vec<u8>, width in 1..80_usize, is_padded: bool) {
            let encoded = BASE64.encode(&bytes);
            let encoded = if is_padded { &encoded } else { encoded.trim_end_matches('=') };
            let lines = Vec::from_iter(encoded.as_bytes().chunks(width).map(String::from_utf8_lossy)).join("\r\n");
            let url = serde_json::json!({"image_url": {"url": format!("data:image/png;base64,{lines}")}});
            prop_assert_eq!(image(&url, ImagesFrom::Itself), Ok(ImageFile::in_memory(String::new(), &bytes)));
        }

        #[test]
        fn a_request_never_names_a_path(text in "(data:|file://|/9j/|http://|/|\\.\\./)?[ -~]{0,12}") {
            prop_assert!(image(&text.into(), ImagesFrom::Itself).map_or(true, |image| image.path().is_none()));
        }
    }
}
