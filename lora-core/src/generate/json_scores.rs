//! Scores answers whose references are JSON.

use serde_json::{Map, Value};

#[derive(Debug, PartialEq)]
pub(crate) struct JsonScores {
    /// The share of answers that parse.
    pub(crate) valid: f64,
    /// For each key of the references, the share of those with it whose answer has the same value.
    pub(crate) fields: Vec<(String, f64)>,
}

impl JsonScores {
    /// `None` unless most references are objects or lists.
    pub(crate) fn of<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Option<Self> {
        let parsed = |text: &str| serde_json::from_str::<Value>(text).ok();
        let all = Vec::from_iter(pairs.into_iter().map(|(answer, reference)| (parsed(answer), parsed(reference))));
        let count = all.len();
        let pairs = Vec::from_iter(
            all.into_iter().filter_map(|(answer, it)| Some((answer, it.filter(|it| it.is_object() || it.is_array())?))),
        );
        let mut marks = Map::new();
        for (answer, reference) in &pairs {
            for (key, wanted) in reference.as_object().into_iter().flatten() {
                let is_right = answer.as_ref().and_then(|answer| answer.get(key)) == Some(wanted);
                marks.entry(key).or_insert(Value::Array(Vec::new())).as_array_mut()?.push(is_right.into());
            }
        }
        let share = |(key, marks): (String, Value)| {
            let marks = marks.as_array()?;
            Some((key, marks.iter().filter(|&mark| *mark == true).count() as f64 / marks.len() as f64))
        };
        let valid = pairs.iter().filter(|(answer, _)| answer.is_some()).count() as f64 / pairs.len() as f64;
        (2 * pairs.len() > count).then(|| Self { valid, fields: marks.into_iter().filter_map(share).collect() })
    }
}

#[cfg(test)]
#[test]
fn each_field_is_scored_by_itself() {
    let reference = r#"{"b": "x", "a": 1}"#;
    let answers = [" {\"a\": 1, \"b\": \"x\", \"c\": 0}\n", r#"{"a": 1, "b": "y"}"#, r#"{"a": 1, "#, "[]"];
    let expected = JsonScores { valid: 0.75, fields: vec![("b".to_owned(), 0.25), ("a".to_owned(), 0.5)] };
    assert_eq!(JsonScores::of(answers.map(|answer| (answer, reference))), Some(expected));
    assert_eq!(JsonScores::of([("{}", "12"), ("{}", "text"), ("{}", "{}")]), None);
}
