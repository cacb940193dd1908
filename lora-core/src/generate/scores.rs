//! Scores answers against references.

use std::collections::HashMap;

use super::words;

const BLEU_ORDER: usize = 4;

/// How close some answers are to their references.
///
/// Texts are compared in Unicode's composed form (NFC). In scripts that have no spaces between words, such as Chinese,
/// Japanese and Thai, each character counts as a word.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct TextScores {
    /// The share that equal their reference, but for white space at the ends.
    pub exact_match: f64,
    /// The mean F-measure of ROUGE-L from 0 to 1, as `rouge-score` gives it with no stemmer, but over the words of every
    /// script.
    pub rouge_l: f64,
    /// BLEU of the whole corpus from 0 to 100, as `sacrebleu` gives it by default, or with its `zh` tokenizer if a
    /// reference is in a script without spaces.
    pub bleu: f64,
}

impl TextScores {
    /// Scores pairs of an answer and its reference. With none, every score is 0.
    pub fn of<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let pairs =
            Vec::from_iter(pairs.into_iter().map(|(answer, reference)| [answer, reference].map(words::composed)));
        let mean = |score: fn(&str, &str) -> f64| {
            pairs.iter().fold(0.0, |sum, [answer, reference]| sum + score(answer, reference))
                / pairs.len().max(1) as f64
        };
        let exact_match = mean(|answer, reference| f64::from(answer.trim() == reference.trim()));
        Self { exact_match, rouge_l: mean(rouge_l), bleu: bleu(&pairs) }
    }
}

/// The words that must be changed, added or removed to make the answers their references, as a share of the references'
/// words. Case and punctuation do not count, apart from an apostrophe inside a word. In scripts without spaces, each
/// character is a word.
pub fn word_error_rate<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> f64 {
    let (mut errors, mut wanted) = (0, 0);
    for (answer, reference) in pairs {
        let [answer, reference] = [answer, reference].map(|text| words::spoken(&words::composed(text)));
        (errors, wanted) = (
            errors + strsim::generic_levenshtein::<Vec<_>, Vec<_>, _, _>(&answer, &reference),
            wanted + reference.len(),
        );
    }
    errors as f64 / wanted.max(1) as f64
}

fn rouge_l(answer: &str, reference: &str) -> f64 {
    // Emoji, say, are no words. For ASCII with no words, `rouge-score` gives 0.
    if answer.trim() == reference.trim() && !answer.trim().is_ascii() {
        return 1.0;
    }
    let [answer, reference] = [answer, reference].map(words::alphanumeric);
    // For each start of the reference, the longest subsequence that it shares with the answer so far.
    let mut longest = vec![0_usize; reference.len() + 1];
    for word in &answer {
        let mut diagonal = 0;
        for (at, other) in reference.iter().enumerate() {
            let length = if word == other { diagonal + 1 } else { longest[at].max(longest[at + 1]) };
            diagonal = std::mem::replace(&mut longest[at + 1], length);
        }
    }
    2.0 * longest[reference.len()] as f64 / (answer.len() + reference.len()).max(1) as f64
}

fn bleu(pairs: &[[String; 2]]) -> f64 {
    // By the references alone, so that every model's answers are split alike.
    let by_character = pairs.iter().any(|[_, reference]| words::lacks_spaces(reference));
    let split = if by_character { words::wmt_by_character } else { words::wmt };
    let (mut matched, mut written, mut wanted, mut longest) = ([0; BLEU_ORDER], [0; BLEU_ORDER], 0, 0);
    for [answer, reference] in pairs {
        let (answer, reference) = (split(answer), split(reference));
        (wanted, longest) = (wanted + reference.len(), reference.len().max(longest));
        for order in 0..BLEU_ORDER {
            let mut unused: HashMap<&[String], usize> = HashMap::new();
            reference.windows(order + 1).for_each(|gram| *unused.entry(gram).or_default() += 1);
            for gram in answer.windows(order + 1) {
                written[order] += 1;
                if let Some(left @ 1..) = unused.get_mut(gram) {
                    *left -= 1;
                    matched[order] += 1;
                }
            }
        }
    }
    // A whole answer may have two characters. Then the orders that none reaches do not count: the effective order.
    let orders = written.iter().take_while(|&&count| count > 0).count();
    if matched[0] == 0 || (orders < BLEU_ORDER && !(by_character && longest < BLEU_ORDER)) {
        return 0.0;
    }
    // An order with no match counts half a match, the next such a quarter, and so on.
    let mut stand_in = 1.0;
    let logs = matched.iter().zip(written).take(orders).map(|(&matched, written)| {
        stand_in /= if matched == 0 { 2.0 } else { 1.0 };
        (if matched == 0 { stand_in } else { f64::from(matched) } / f64::from(written)).ln()
    });
    let brevity = (1.0 - wanted as f64 / f64::from(written[0])).min(0.0);
    100.0 * (brevity + logs.sum::<f64>() / orders as f64).exp()
}
