//! What the server counts, in Prometheus' form.

use prometheus::{
    HistogramOpts, HistogramVec, IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder, exponential_buckets,
};

pub(super) struct Metrics {
    registry: Registry,
    /// By route and status.
    pub(super) requests: IntCounterVec,
    /// By model and kind.
    pub(super) tokens: IntCounterVec,
    /// By state.
    pub(super) sequences: IntGaugeVec,
    /// By model.
    pub(super) first_token: HistogramVec,
    pub(super) duration: HistogramVec,
}

impl Metrics {
    pub(super) fn new() -> prometheus::Result<Self> {
        let seconds = |name, help| {
            HistogramVec::new(HistogramOpts::new(name, help).buckets(exponential_buckets(0.01, 2.0, 15)?), &["model"])
        };
        let metrics = Self {
            registry: Registry::new(),
            requests: IntCounterVec::new(
                Opts::new("lora_requests_total", "Requests that got a status"),
                &["route", "status"],
            )?,
            tokens: IntCounterVec::new(
                Opts::new("lora_tokens_total", "Tokens of finished requests"),
                &["model", "kind"],
            )?,
            sequences: IntGaugeVec::new(Opts::new("lora_sequences", "Answers that run or wait"), &["state"])?,
            first_token: seconds("lora_time_to_first_token_seconds", "From a request's arrival to its first text")?,
            duration: seconds("lora_request_duration_seconds", "From a request's arrival to its end")?,
        };
        metrics.registry.register(Box::new(metrics.requests.clone()))?;
        metrics.registry.register(Box::new(metrics.tokens.clone()))?;
        metrics.registry.register(Box::new(metrics.sequences.clone()))?;
        metrics.registry.register(Box::new(metrics.first_token.clone()))?;
        metrics.registry.register(Box::new(metrics.duration.clone()))?;
        Ok(metrics)
    }

    pub(super) fn count_tokens(&self, model: &str, kind: &str, count: usize) {
        self.tokens.with_label_values(&[model, kind]).inc_by(count as u64);
    }

    pub(super) fn text(&self) -> prometheus::Result<String> {
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}
