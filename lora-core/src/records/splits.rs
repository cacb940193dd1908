//! Which of a data set's files belong to which split, going by their names as the `datasets` library does.

use std::collections::BTreeSet;

use crate::setting::EVAL_SPLIT;
use crate::terminal::listed;

const TRAINING: &[&str] = &["train", "training"];
const VALIDATION: &[&str] = &["validation", "valid", "val", "dev"];
const TEST: &[&str] = &["test", "testing", "eval", "evaluation"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Wanted<'a> {
    Named(&'a str),
    Training,
    HeldOut,
    /// The same, but never a training split, not even where there is no other.
    Unseen,
}

fn words(name: &str) -> impl Iterator<Item = &str> {
    name.split(|c: char| !c.is_alphabetic())
}

fn has_word(name: &str, keywords: &[&str]) -> bool {
    words(name).any(|word| keywords.contains(&word))
}

/// A part of a path without its ending and its shard's number: `train_sft` of `train_sft-00000-of-00003.parquet`.
fn stem(part: &str) -> &str {
    part.split(['-', '.']).next().unwrap_or_default().trim_end_matches(|c: char| c.is_ascii_digit() || c == '_')
}

/// The split that a file's name tells, or else the name of one of its folders.
fn split_of(path: &str) -> Option<String> {
    let keywords = [TRAINING, VALIDATION, TEST].concat();
    path.to_lowercase().rsplit('/').find_map(|part| {
        let keyword = words(part).find(|word| keywords.contains(word))?;
        Some(if has_word(stem(part), &keywords) { stem(part) } else { keyword }.to_owned())
    })
}

/// The folder of a file, less any part that names its split.
pub(super) fn subset_of(path: &str) -> String {
    let folders = path.rsplit_once('/').unwrap_or_default().0.split('/');
    folders.take_while(|part| split_of(part).is_none()).collect::<Vec<_>>().join("/")
}

/// Keeps the paths of one split. Returns what the user should be told of the choice, or why none can be made.
pub(super) fn choose(paths: &mut Vec<String>, wanted: Wanted<'_>, location: &str) -> Result<Option<String>, String> {
    let splits: BTreeSet<String> = paths.iter().filter_map(|path| split_of(path)).collect();
    let of_kind = |keywords| Vec::from_iter(splits.iter().filter(|name| has_word(name, keywords)));
    let candidates = match wanted {
        Wanted::Named(name) => {
            let is_named = |path: &str| path.split('/').any(|part| stem(part).eq_ignore_ascii_case(name));
            paths
                .retain(|path| split_of(path).map_or_else(|| is_named(path), |split| split.eq_ignore_ascii_case(name)));
            let unknown = || format!("has no split {name:?} (it has {})", listed(&splits));
            return if paths.is_empty() { Err(unknown()) } else { Ok(None) };
        }
        Wanted::Unseen if !splits.is_empty() && of_kind(TRAINING).len() == splits.len() => {
            let (first, fix) =
                (of_kind(TRAINING)[0], format!("hold out a share of the training data with {EVAL_SPLIT}"));
            return Err(format!(
                "has only the split {first:?}, which is for training; {fix} or, if this run does not train on it, name it as {location}:{first}"
            ));
        }
        _ if splits.len() < 2 => return Ok(None),
        Wanted::Training => of_kind(TRAINING),
        Wanted::HeldOut | Wanted::Unseen => {
            [of_kind(VALIDATION), of_kind(TEST)].into_iter().find(|names| !names.is_empty()).unwrap_or_default()
        }
    };
    let has = format!("has the splits {}", listed(&splits));
    match candidates[..] {
        [only] => {
            paths.retain(|path| split_of(path).as_ref() == Some(only));
            Ok(Some(format!("{has}, of which only {only:?} is read; name one as in {location}:{only}")))
        }
        _ => Err(format!("{has}; name one as in {location}:SPLIT")),
    }
}
