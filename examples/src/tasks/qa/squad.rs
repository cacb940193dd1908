//! The measures of SQuAD (Rajpurkar et al., 2016).

/// The exact match and the F1 of `given`, each against the reference that suits it best. No reference stands for no answer.
pub(super) fn scores(given: &str, references: &[String]) -> [f64; 2] {
    let (given, mut references) = (words(given), Vec::from_iter(references.iter().map(|it| words(it))));
    references.retain(|words| !words.is_empty());
    references.resize(references.len().max(1), Vec::new());
    [f64::from(references.contains(&given)), references.into_iter().map(|it| f1(&given, it)).fold(0.0, f64::max)]
}

/// In small letters, without punctuation and articles.
fn words(text: &str) -> Vec<String> {
    let bare = text.to_lowercase().replace(|it: char| it.is_ascii_punctuation(), "");
    let characters = Vec::from_iter(bare.chars());
    let runs =
        characters.chunk_by(|left, right| left.is_alphanumeric() == right.is_alphanumeric()).map(String::from_iter);
    let kept =
        String::from_iter(runs.map(|run| if ["a", "an", "the"].contains(&&*run) { " ".to_owned() } else { run }));
    kept.split_whitespace().map(str::to_owned).collect()
}

fn f1(given: &[String], mut unmatched: Vec<String>) -> f64 {
    let total = given.len() + unmatched.len();
    let shared = given
        .iter()
        .filter_map(|word| Some(unmatched.swap_remove(unmatched.iter().position(|it| it == word)?)))
        .count();
    if total == 0 { 1.0 } else { 2.0 * shared as f64 / total as f64 }
}
