//! How long a server asks its client to wait.

use std::time::{Duration, SystemTime};

/// The longer of what `Retry-After` and `RateLimit` say. `header` gives a header's values, joined by commas.
pub(super) fn asked_pause(status: u16, header: impl Fn(&str) -> String) -> Option<Duration> {
    // Every answer tells the state of the limit, also one that failed for another reason.
    let limit = (status == 429).then(|| limit_ends(&header("ratelimit"))).flatten();
    // The seconds are rounded down.
    retry_after(&header("retry-after")).max(limit.map(|seconds| Duration::from_secs(seconds.saturating_add(1))))
}

fn retry_after(text: &str) -> Option<Duration> {
    let until_date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}

/// Each policy is as in `"api";r=0;t=55`: its requests that remain, and its seconds to go. Of those with the fewest
/// requests, this gives the last to end.
fn limit_ends(header: &str) -> Option<u64> {
    let policy = |text: &str| {
        let parameters = || text.split(';').filter_map(|parameter| parameter.split_once('='));
        let number = |name: &str| parameters().find(|(key, _)| key.trim() == name)?.1.trim().parse::<u64>().ok();
        Some((std::cmp::Reverse(number("r").unwrap_or(0)), number("t")?))
    };
    header.split(',').filter_map(policy).max().map(|(_, seconds)| seconds)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::{Duration, asked_pause};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(23), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_pause_outlasts_each_limit_that_is_used_up(
            spent in prop::collection::vec(0..300_u64, 1..4), open in 0..9999, retry in 0..300_u64, gap in " ?", junk in "[\"a-t=;, é]{0,20}",
        ) {
            let policies = spent.iter().map(|seconds| format!("\"api\";{gap}r=0;{gap}t={seconds},{gap}"));
            let limit = format!("\"day\";t={open};r=7,{}{junk}", String::from_iter(policies));
            let header = |name: &str| if name == "ratelimit" { limit.clone() } else { retry.to_string() };
            prop_assert_eq!(asked_pause(429, header), Some(Duration::from_secs(retry.max(spent.iter().max().unwrap() + 1))));
            prop_assert_eq!(asked_pause(503, header), Some(Duration::from_secs(retry)));
            prop_assert_eq!(asked_pause(429, |_| junk.clone()), None);
        }
    }
}
