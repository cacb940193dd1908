//! The words of a text in any script, as each score counts them.

use std::sync::LazyLock;

use regex::Regex;
use unicode_normalization::UnicodeNormalization;

/// The scripts that put no spaces between words, and the marks of length and repetition that belong to none.
const UNSPACED: &str = concat!(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}",
    r"\p{Tai_Le}\p{New_Tai_Lue}\p{Tai_Tham}\p{Tai_Viet}\p{Javanese}\p{Balinese}ーｰﾞﾟ〆]"
);
/// The blocks that sacrebleu's `zh` sets apart: the signs from general punctuation on, and all that goes with CJK.
const ZH_SIGNS: &str = concat!(
    r"[\u{2001}-\u{2a6d}\u{2e80}-\u{2fdf}\u{2ff0}-\u{303f}\u{3100}-\u{312f}\u{31a0}-\u{31ef}\u{3200}-\u{33ff}",
    r"\u{fe10}-\u{fe1f}\u{fe30}-\u{fe4f}\u{ff00}-\u{ffef}]"
);

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("the patterns of this file are valid")
}

pub(super) fn composed(text: &str) -> String {
    text.nfc().collect()
}

pub(super) fn lacks_spaces(text: &str) -> bool {
    static ANY: LazyLock<Regex> = LazyLock::new(|| pattern(UNSPACED));
    ANY.is_match(text)
}

/// In small letters, and without the invisible characters that only shape a word, such as joiners and soft hyphens.
fn plain(text: &str) -> String {
    static INVISIBLE: LazyLock<Regex> = LazyLock::new(|| pattern(r"[\p{Cf}\p{Variation_Selector}]"));
    INVISIBLE.replace_all(&text.replace('\u{200b}', " "), "").to_lowercase()
}

/// Runs of the characters in `class`, apart from those of scripts without spaces, which stand alone.
fn word_of(class: &str) -> Regex {
    pattern(&format!("[{class}&&{UNSPACED}]|[{class}--{UNSPACED}]+"))
}

/// For ROUGE: letters and digits, with their combining marks.
pub(super) fn alphanumeric(text: &str) -> Vec<String> {
    static WORD: LazyLock<Regex> = LazyLock::new(|| word_of(r"[\p{L}\p{Nd}\p{Nl}\p{Mn}\p{Mc}]"));
    WORD.find_iter(&plain(text)).map(|word| word.as_str().to_owned()).collect()
}

/// For the word error rate: all but spaces and punctuation, with the apostrophes inside a word.
pub(super) fn spoken(text: &str) -> Vec<String> {
    static WORD: LazyLock<Regex> = LazyLock::new(|| word_of(r"['[^\s\p{P}[:punct:]]]"));
    // Ukrainian and Hebrew have their own.
    let text = plain(text).replace(['’', 'ʼ', '׳', '״'], "'");
    let words = WORD.find_iter(&text).map(|word| word.as_str().trim_matches('\''));
    words.filter(|word| !word.is_empty()).map(str::to_owned).collect()
}

fn is_python_space(c: char) -> bool {
    c.is_whitespace() || ('\u{1c}'..='\u{1f}').contains(&c)
}

/// For BLEU: WMT's tokenisation, version 13a.
pub(super) fn wmt(text: &str) -> Vec<String> {
    let replaced = [("<skipped>", ""), ("-\n", ""), ("&quot;", "\""), ("&amp;", "&"), ("&lt;", "<"), ("&gt;", ">")];
    let text = text.trim_end_matches(is_python_space).to_owned();
    split_at_signs(&format!(" {} ", replaced.iter().fold(text, |text, (from, to)| text.replace(from, to))))
}

/// sacrebleu's `zh`, which here does for every script without spaces what it does for Chinese.
pub(super) fn wmt_by_character(text: &str) -> Vec<String> {
    static ALONE: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("[{UNSPACED}{ZH_SIGNS}]")));
    split_at_signs(&ALONE.replace_all(text.trim_matches(is_python_space), " $0 "))
}

fn split_at_signs(text: &str) -> Vec<String> {
    let mut spaced = String::new();
    for c in text.chars() {
        let stands_alone = c.is_ascii_punctuation() && !"',-.".contains(c);
        if stands_alone { spaced.extend([' ', c, ' ']) } else { spaced.push(c) }
    }
    let (is_stop, is_digit) = (|c: char| matches!(c, '.' | ','), |c: char| c.is_ascii_digit());
    let spaced = rewrite_pairs(&spaced, |a, b| (!is_digit(a) && is_stop(b)).then_some([a, ' ', b, ' ']));
    let spaced = rewrite_pairs(&spaced, |a, b| (is_stop(a) && !is_digit(b)).then_some([' ', a, ' ', b]));
    let spaced = rewrite_pairs(&spaced, |a, b| (is_digit(a) && b == '-').then_some([a, ' ', b, ' ']));
    spaced.split(is_python_space).filter(|word| !word.is_empty()).map(str::to_owned).collect()
}

/// From left to right, and no character in two pairs.
fn rewrite_pairs(text: &str, rewrite: impl Fn(char, char) -> Option<[char; 4]>) -> String {
    let (mut rest, mut rewritten) = (text.chars().peekable(), String::new());
    while let Some(first) = rest.next() {
        match rest.peek().and_then(|&second| rewrite(first, second)) {
            Some(spaced) => rewritten.extend(rest.next().map(|_| spaced).into_iter().flatten()),
            None => rewritten.push(first),
        }
    }
    rewritten
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::{alphanumeric, spoken, wmt, wmt_by_character};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(23), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn words_of_any_script_come_back_from_between_any_punctuation(
            parts in prop::collection::vec(("[a-zé]{1,5}|[α-ρа-я]{1,5}|(क[ि्ं]){1,3}|[ب-غ]{1,5}|[가-힣]{1,3}|[一-龥ぁ-んก-ฮ]", "[ ,!«—。।،؟·]{1,2}"), 0..9),
        ) {
            let text = String::from_iter(parts.iter().map(|(word, gap)| format!("{}{gap}", word.to_uppercase())));
            let expected = Vec::from_iter(parts.into_iter().map(|(word, _)| word));
            prop_assert_eq!((&alphanumeric(&text), &spoken(&text)), (&expected, &expected));
            for words in [wmt(&text), wmt_by_character(&text)] {
                prop_assert_eq!(words.concat(), text.replace(' ', ""));
            }
        }
    }
}
