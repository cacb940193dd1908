//! The fields that change what a record means, told by the names and values that data sets give them.

use serde_json::Value;

use super::numbers;
use super::values::{number, same_name};

/// What a field says about its record. A task uses such a field, or refuses the record.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Meaning {
    /// "images", "audio" or "video".
    Media(&'static str),
    /// An answer that must not be learnt.
    Rejected,
    /// A label that does not call the record good.
    Label,
    /// A class under another name than `label`.
    Class,
    /// A number that rates it.
    Score,
    /// One other than 1.
    Weight,
}

/// The last words of names under which data sets describe a record. Such a field holds nothing to learn.
const BOOKKEEPING: &str = "id ids idx index uid uuid guid key hash source origin dataset subset split \
                                      category type task topic domain tag tags lang language date time timestamp at \
                                      url license model version file filename path meta metadata";
/// Each kind with its names, and the endings of its files.
const MEDIA: [(&str, &str, &str); 3] = [
    (
        "images",
        "image images img imgs photo photos picture pictures screenshot pixel",
        "avif bmp gif heic jfif jpeg jpg png tif tiff webp",
    ),
    ("audio", "audio audios", "flac m4a mp3 oga ogg opus wav"),
    ("video", "video videos", "avi mkv mov mp4 webm"),
];
/// What may follow such a name in a field that still holds the thing itself.
const CONTAINERS: &str = "path paths url urls file files bytes base64 data values";
const LOSERS: &str = "rejected reject dispreferred loser worse bad wrong incorrect negative";
const CLASSES: &str = "class sentiment intent emotion mood polarity stance target";
const SCORES: &str = "score scores rating ratings reward rewards relevance similarity stars grade quality votes \
                      upvotes helpfulness correctness";
/// Names under which false is a verdict against the record.
const PRAISE: &str = "correct good helpful accepted approved valid safe pass passed success ok thumbs thumb up liked \
                      preferred feedback verdict judgement judgment vote desirable chosen relevant match duplicate";
/// Names under which true is one.
const BLAME: &str = "bad wrong incorrect toxic harmful unsafe flagged rejected hallucinated hallucination";
/// Verdicts for and against that can mean nothing else.
const PLAIN_VERDICTS: [&str; 2] = [
    "good correct desirable accepted chosen helpful approved thumbsup 👍",
    "bad incorrect wrong undesirable rejected unhelpful thumbsdown 👎",
];
/// Those that may also be classes or answers.
const LOOSE_VERDICTS: [&str; 2] = [
    "yes y positive pos up pass passed like liked ok right",
    "no n negative neg down fail failed dislike disliked poor",
];
/// Fields that matter even as a number.
const SIGNIFICANT: &str = "label labels answer target completion score";
const LONGEST_PATH: usize = 2048;

/// Whether `word` is one of a list with spaces between its entries.
pub(crate) fn is_among(word: &str, list: &str) -> bool {
    list.split(' ').any(|entry| same_name(word, entry))
}

/// The words of `image_url`, `Image URL` or `imageUrl`, without numbers.
pub(crate) fn words(name: &str) -> Vec<String> {
    let (mut words, mut previous) = (Vec::<String>::new(), ' ');
    for letter in name.chars() {
        match words.last_mut() {
            _ if !letter.is_alphabetic() => {}
            Some(word) if previous.is_alphabetic() && !(previous.is_lowercase() && letter.is_uppercase()) => {
                word.extend(letter.to_lowercase());
            }
            _ => words.push(letter.to_lowercase().collect()),
        }
        previous = letter;
    }
    words
}

fn verdict_among(value: &Value, [good, bad]: [&str; 2]) -> Option<bool> {
    let word = value.as_str().filter(|text| text.len() < 20)?;
    [(good, true), (bad, false)].into_iter().find(|(list, _)| is_among(word, list)).map(|(_, is_good)| is_good)
}

/// Whether a label calls its answer good or bad, where it can mean nothing else.
pub(crate) fn plain_verdict(value: &Value) -> Option<bool> {
    let of_number = number(value).filter(|&it| it == 0.0 || it == 1.0).map(|it| it == 1.0);
    of_number.or_else(|| verdict_among(value, PLAIN_VERDICTS))
}

/// The same for a label that is known to be a verdict.
pub(crate) fn verdict(value: &Value) -> Option<bool> {
    let of_number = (number(value) == Some(-1.0)).then_some(false);
    plain_verdict(value).or(of_number).or_else(|| verdict_among(value, LOOSE_VERDICTS))
}

pub(crate) fn names_a_score(name: &str) -> bool {
    let words = words(name);
    words.first().into_iter().chain(words.last()).any(|word| is_among(word, SCORES))
}

/// Whether a number or a truth value under this name may have a meaning.
pub(super) fn may_judge(name: &str) -> bool {
    let lists = ["label labels weight tag", CLASSES, PRAISE, BLAME];
    names_a_score(name) || words(name).last().is_some_and(|last| lists.iter().any(|list| is_among(last, list)))
}

fn media_named_by(words: &[String]) -> Option<&'static str> {
    let subject = words.iter().rfind(|word| !is_among(word, CONTAINERS))?;
    let is_flag = words.first().is_some_and(|first| is_among(first, "has is num n"));
    MEDIA.into_iter().find(|(_, names, _)| !is_flag && is_among(subject, names)).map(|(kind, ..)| kind)
}

pub(crate) fn names_images(name: &str) -> bool {
    media_named_by(&words(name)) == Some(MEDIA[0].0)
}

pub(super) fn has_image_ending(path: &str) -> bool {
    path.rsplit_once('.').is_some_and(|(_, ending)| is_among(ending, MEDIA[0].2))
}

fn media_in(value: &Value) -> Option<&'static str> {
    match value {
        Value::String(text) if text.starts_with("data:image/") => Some(MEDIA[0].0),
        Value::String(text) if text.len() <= LONGEST_PATH && !text.contains('\n') => {
            let (_, ending) = text.split('?').next()?.trim_end_matches([' ', '"', '\'', ']']).rsplit_once('.')?;
            MEDIA.into_iter().find(|(.., endings)| is_among(ending, endings)).map(|(kind, ..)| kind)
        }
        Value::Array(items) => items.iter().find_map(media_in),
        Value::Object(fields) => ["path", "url", "src"].into_iter().find_map(|key| media_in(fields.get(key)?)),
        _ => None,
    }
}

pub(crate) fn is_empty(value: &Value) -> bool {
    match value {
        Value::String(text) => ["", "[]"].contains(&text.trim()),
        Value::Array(items) => items.is_empty(),
        other => other.is_null(),
    }
}

/// Whether a field holds something that could be learnt.
pub(super) fn has_content(name: &str, value: &Value) -> bool {
    fn has_text(value: &Value, words: usize) -> bool {
        match value {
            Value::String(text) => {
                text.split_whitespace().nth(words - 1).is_some() && text.trim().parse::<f64>().is_err()
            }
            Value::Array(items) => items.iter().any(|item| has_text(item, words)),
            Value::Object(fields) => fields.values().any(|field| has_text(field, words)),
            _ => false,
        }
    }
    let last_word = name.rsplit(|c: char| !c.is_alphanumeric()).next().unwrap_or_default();
    has_text(value, if is_among(last_word, BOOKKEEPING) { 5 } else { 1 })
        || (!is_empty(value) && is_among(name, SIGNIFICANT))
}

impl Meaning {
    pub(crate) fn of(name: &str, value: &Value) -> Option<Self> {
        if is_empty(value) {
            return None;
        }
        let words = words(name);
        let last = words.last().map_or("", String::as_str);
        if let Some(kind) = media_named_by(&words).or_else(|| media_in(value)) {
            return Some(Self::Media(kind));
        }
        let (said, is_bookkeeping) = (verdict(value), is_among(last, BOOKKEEPING));
        let is_loser = words.iter().any(|word| is_among(word, LOSERS)) || words.concat().contains("nonpreferred");
        let is_number = number(value).is_some() || value.as_str().is_some_and(numbers::looks_like_one);
        match last {
            "label" | "labels" => (plain_verdict(value) != Some(true)).then_some(Self::Label),
            "weight" if is_number => (number(value) != Some(1.0)).then_some(Self::Weight),
            _ if verdict_among(value, PLAIN_VERDICTS) == Some(false) => Some(Self::Label),
            // A list of scores is of other candidates.
            _ if names_a_score(name) && value.is_array() => None,
            _ if names_a_score(name) && !is_bookkeeping => (is_number || said != Some(true)).then_some(Self::Score),
            _ if is_among(last, PRAISE) && said == Some(false) => Some(Self::Label),
            _ if is_among(last, BLAME) && said.is_some() => (said == Some(true)).then_some(Self::Label),
            _ if is_loser && !is_bookkeeping && !is_number => Some(Self::Rejected),
            _ => is_among(last, CLASSES).then_some(Self::Class),
        }
    }
}

#[cfg(test)]
#[test]
fn a_field_means_what_its_name_and_value_say() {
    use Meaning::*;
    use serde_json::json;

    for (name, value, expected) in [
        ("file_name", json!("scans/a 1.JPG"), Some(Media("images"))),
        ("imageUrl", json!("https://example.org/7"), Some(Media("images"))),
        ("attachments", json!([{"path": "a.wav"}]), Some(Media("audio"))),
        ("file_name", json!("report.pdf"), None),
        ("image_id", json!(7), None),
        ("has_image", json!(false), None),
        ("images", json!([]), None),
        ("Bad Answer", json!("Oak."), Some(Rejected)),
        ("non_preferred_output", json!([{}]), Some(Rejected)),
        ("rejected_model", json!("llama"), None),
        ("is_correct", json!("FALSE"), Some(Label)),
        ("is_correct", json!(true), None),
        ("toxic", json!(true), Some(Label)),
        ("toxic", json!(false), None),
        ("truncated", json!(false), None),
        ("Urteil", json!("thumbs_down"), Some(Label)),
        ("label", json!("billing"), Some(Label)),
        ("label", json!(1), None),
        ("rating", json!(1), Some(Score)),
        ("quality", json!("low"), Some(Score)),
        ("reward_model", json!("rule"), None),
        ("sample_weight", json!(0), Some(Weight)),
        ("weight", json!(1.0), None),
        ("sentiment", json!("sad"), Some(Class)),
    ] {
        assert_eq!(Meaning::of(name, &value), expected, "{name}: {value}");
    }
}
