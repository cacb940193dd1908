//! Confidence intervals in words and as JSON.

use serde_json::{Value, json};

use crate::tasks::Metric;
use crate::train::intervals::Replicates;

/// One model's scores of one kind, and those of them that are shown in words.
pub(super) struct Sampled {
    pub(super) replicates: Replicates,
    pub(super) shown: Vec<Metric>,
    /// The range of any other.
    pub(super) usual_range: [f64; 2],
}

impl Sampled {
    /// Adds them to `json`, and gives a line that starts with a line break, if there are any.
    pub(super) fn intervals(&self, json: &mut Value) -> String {
        let interval = |name: &str| self.replicates.interval(name, self.range(name));
        for (name, ends) in self.replicates.whole.keys().filter_map(|name| Some((name, interval(name)?))) {
            json["intervals"][name] = json!(ends);
        }
        let in_words = |metric: &Metric| Some(format!("{} {}", metric.name, span(metric, interval(metric.name)?)));
        let each = Vec::from_iter(self.shown.iter().filter_map(in_words));
        if each.is_empty() { String::new() } else { format!("\n95% confidence intervals: {}", each.join(", ")) }
    }

    /// Adds how they differ from those of the `base` to `json`, and gives a line for each.
    pub(super) fn differences(&self, base: &Self, json: &mut Value) -> String {
        let difference = |name: &str| self.replicates.difference(&base.replicates, name, self.range(name));
        let is_significant = |[low, high]: [f64; 2]| low > 0.0 || high < 0.0;
        for (name, (value, ends)) in self.replicates.whole.keys().filter_map(|name| Some((name, difference(name)?))) {
            json["difference"][name] = json!({ "value": value, "interval": ends, "significant": is_significant(ends) });
        }
        let line = |metric: &Metric| {
            let (value, ends) = difference(metric.name)?;
            let verdict =
                if is_significant(ends) { "significant: beyond chance" } else { "not significant: within chance" };
            let sign = if value > 0.0 { "+" } else { "" };
            Some(format!("\n{} {sign}{} ({}), {verdict}", metric.name, metric.shown(value), span(metric, ends)))
        };
        self.shown.iter().filter_map(line).collect()
    }

    fn range(&self, name: &str) -> [f64; 2] {
        self.shown.iter().find(|metric| metric.name == name).map_or(self.usual_range, |metric| metric.range)
    }
}

fn span(metric: &Metric, [low, high]: [f64; 2]) -> String {
    format!("{} to {}", metric.shown(low), metric.shown(high))
}
