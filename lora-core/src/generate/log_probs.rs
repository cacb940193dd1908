//! How likely the model found a token, before any penalty, bias or constraint.

#[derive(Debug, Clone)]
#[cfg_attr(not(feature = "serve"), expect(dead_code, reason = "only the server reports them"))]
pub(crate) struct TokenLogProbs {
    pub(crate) chosen: (u32, f32),
    /// The likeliest first.
    pub(crate) top: Vec<(u32, f32)>,
}

impl TokenLogProbs {
    pub(super) fn of(logits: &[f32], chosen: u32, top: usize) -> Self {
        let highest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let total = highest + logits.iter().map(|logit| f64::from((logit - highest).exp())).sum::<f64>().ln() as f32;
        let mut best: Vec<(u32, f32)> = Vec::with_capacity(top + 1);
        for (token, &logit) in (0..).zip(logits) {
            if best.len() < top || best.last().is_some_and(|&(_, least)| logit - total > least) {
                best.insert(best.partition_point(|&(_, other)| other >= logit - total), (token, logit - total));
                best.truncate(top);
            }
        }
        Self { chosen: (chosen, logits[chosen as usize] - total), top: best }
    }
}
