//! Numbers as the spreadsheets of different countries write them.

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether `mark` may part thousands here, as in `1,234`, and so need not be a decimal mark.
pub(crate) fn may_part_thousands(text: &str, mark: char) -> bool {
    text.trim().trim_start_matches(['+', '-']).split_once(mark).is_some_and(|(whole, rest)| {
        is_digits(whole) && whole.len() <= 3 && !whole.starts_with('0') && is_digits(rest) && rest.len() == 3
    })
}

/// A finite number with a decimal point or comma. `1,234` is one only in a file that `expects_commas`.
pub(crate) fn decimal(text: &str, expects_commas: bool) -> Option<f64> {
    let is_clear = expects_commas || !may_part_thousands(text, ',');
    let number: f64 = text.trim().replacen(',', ".", 1).replace('−', "-").parse().ok()?;
    (is_clear && number.is_finite()).then_some(number)
}

/// Whether a person would read this as a number, perhaps with a currency, a per cent sign or groups of thousands.
pub(crate) fn looks_like_one(text: &str) -> bool {
    let bare = text.replace(|c: char| c.is_whitespace() || "$€£¥₹%'’()".contains(c), "");
    let groups = Vec::from_iter(bare.trim_start_matches(['+', '-', '−']).split(['.', ',']));
    let inner = groups.get(1..groups.len() - 1).unwrap_or_default();
    decimal(text, true).is_some() || (groups.iter().all(|it| is_digits(it)) && inner.iter().all(|it| it.len() == 3))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn what_may_be_thousands_is_no_decimal() {
        assert_eq!([decimal("1,234", false), decimal("1,234", true)], [None, Some(1.234)]);
        assert_eq!([decimal("0,234", false), decimal("1,2,3", true)], [Some(0.234), None]);
        assert!(["1,234", "1.234,5", "$ 3.50", "50%"].into_iter().all(looks_like_one));
        assert!(!["1.2.3", "18-25", "$$", "nan", ""].into_iter().any(looks_like_one));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(23), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn either_mark_gives_the_number(number in -1e6..1e6_f64, noise in "[-0-9.,$e ]{0,8}") {
            for text in [number.to_string(), format!("{number:E}")] {
                prop_assert_eq!(decimal(&text, false), Some(number));
                prop_assert_eq!(decimal(&text.replace('.', ","), true), Some(number));
            }
            prop_assert!(looks_like_one(&noise) || decimal(&noise, true).is_none());
        }
    }
}
