//! From a tag for each word to entities, as CoNLL's scorer and seqeval read them.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use crate::network::{ClassScore, F1, Scores};

/// Where a word stands in its entity.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Position {
    Outside,
    Begin,
    Inside,
    End,
    Single,
}

fn position(letter: &str) -> Option<Position> {
    Some(match letter {
        "O" | "o" => Position::Outside,
        "B" | "b" => Position::Begin,
        "I" | "i" | "M" | "m" => Position::Inside,
        "E" | "e" | "L" | "l" => Position::End,
        "S" | "s" | "U" | "u" | "W" | "w" => Position::Single,
        _ => return None,
    })
}

/// What each of a model's tags says: its word's position, and the entity's type.
#[derive(Debug)]
pub(super) struct Scheme(Vec<(Position, String)>);

impl Scheme {
    /// Reads IO, IOB, IOE, IOBES, BILOU, BMES and BMEWO, with the letter before the type, after it or alone.
    ///
    /// All the tags together decide, since `M` or `S` may also be a part of speech. Tags of no scheme cover one word each.
    pub(super) fn of(tags: &[String]) -> Self {
        type Reading = for<'t> fn(&'t str) -> Option<(&'t str, &'t str)>;
        let readings: [Reading; 2] =
            [|tag| tag.split_once(['-', '_']), |tag| tag.rsplit_once(['-', '_']).map(|(kind, letter)| (letter, kind))];
        let by = |reading: Reading, tag: &str| {
            reading(tag).and_then(|(letter, kind)| Some((position(letter)?, kind.to_owned())))
        };
        let fitting = |reading: &Reading| tags.iter().filter(|tag| by(*reading, tag).is_some()).count();
        let reading = readings.into_iter().rev().max_by_key(fitting).unwrap_or(readings[0]);
        let is_outside = |tag: &String| position(tag) == Some(Position::Outside);
        let are_letters = tags.iter().all(|tag| position(tag).is_some());
        // In IO, a run of words with one tag is one entity.
        let is_io = fitting(&reading) == 0 && tags.iter().any(is_outside);
        let read = |tag: &String| match position(tag).filter(|_| are_letters || is_outside(tag)) {
            Some(position) => (position, "_".to_owned()),
            None => by(reading, tag).unwrap_or((if is_io { Position::Inside } else { Position::Single }, tag.clone())),
        };
        Self(tags.iter().map(read).collect())
    }

    pub(super) fn is_outside(&self, tag: u32) -> bool {
        self.0.get(tag as usize).is_none_or(|(position, _)| *position == Position::Outside)
    }

    /// The words of each entity, and its type. An id that is no tag's is outside of any.
    pub(super) fn entities(&self, tags: impl IntoIterator<Item = u32>) -> Vec<(Range<usize>, &str)> {
        let (mut found, mut is_open) = (Vec::<(Range<usize>, &str)>::new(), false);
        for (at, tag) in tags.into_iter().enumerate() {
            let (position, kind) = self.0.get(tag as usize).map_or((Position::Outside, ""), |it| (it.0, &it.1));
            let goes_on = is_open && matches!(position, Position::Inside | Position::End);
            match found.last_mut().filter(|(_, last)| goes_on && *last == kind) {
                Some((words, _)) => words.end += 1,
                None => found.extend((position != Position::Outside).then_some((at..at + 1, kind))),
            }
            is_open = matches!(position, Position::Begin | Position::Inside);
        }
        found
    }

    /// An entity counts as found only with its whole span and its type. Each sentence has its true tags, and then the given.
    pub(super) fn score(&self, sentences: impl IntoIterator<Item = [Vec<u32>; 2]>, scores: &mut Scores) {
        let mut counts = BTreeMap::<&str, [usize; 3]>::new();
        for sentence in sentences {
            let [wanted, given] = sentence.map(|tags| HashSet::<_>::from_iter(self.entities(tags)));
            for (column, entities) in [&wanted & &given, given, wanted].iter().enumerate() {
                entities.iter().for_each(|(_, kind)| counts.entry(kind).or_default()[column] += 1);
            }
        }
        let score = |[right, given, count]: [usize; 3]| ClassScore::new(right, given, count);
        let all = score([0, 1, 2].map(|column| counts.values().map(|counts| counts[column]).sum()));
        let metrics = [(F1, all.f1), ("precision", all.precision), ("recall", all.recall)];
        scores.metrics.extend(metrics.map(|(name, value)| (name.to_owned(), value)));
        scores.classes = counts.into_iter().map(|(kind, counts)| (kind.to_owned(), score(counts))).collect();
    }
}

#[cfg(test)]
#[test]
fn every_usual_scheme_is_read() {
    let cases: [(&str, &[_]); 9] = [
        ("B-a I-a B-a O I-a I-b", &[(0..2, "a"), (2..3, "a"), (4..5, "a"), (5..6, "b")]),
        ("B-a E-a I-a S-a U-a B-x-y L-x-y", &[(0..2, "a"), (2..3, "a"), (3..4, "a"), (4..5, "a"), (5..7, "x-y")]),
        ("B-a M-a M-a E-a W-a O", &[(0..4, "a"), (4..5, "a")]),
        ("b_a i_a o b_a", &[(0..2, "a"), (3..4, "a")]),
        ("PER-B PER-I O LOC-B", &[(0..2, "PER"), (3..4, "LOC")]),
        ("PER PER O PER art-film art-film", &[(0..2, "PER"), (3..4, "PER"), (4..6, "art-film")]),
        ("NOUN NOUN M M", &[(0..1, "NOUN"), (1..2, "NOUN"), (2..3, "M"), (3..4, "M")]),
        ("B I O I", &[(0..2, "_"), (3..4, "_")]),
        ("B M E S", &[(0..3, "_"), (3..4, "_")]),
    ];
    for (tags, expected) in cases {
        let tags = Vec::from_iter(tags.split(' ').map(str::to_owned));
        assert_eq!(Scheme::of(&tags).entities(0..tags.len() as u32), expected, "{tags:?}");
    }
}
