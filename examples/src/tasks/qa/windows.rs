//! A long context in overlapping windows, and the best span among them.

use std::ops::Range;

use lora_core::Result;
use lora_core::declare::{Encoder, Sequence};

/// What models of this task are trained on.
pub(super) const USUAL_LENGTH: usize = 384;

/// The part of a context that the model reads at once, after the question.
#[derive(Debug)]
pub(super) struct Window {
    /// Where it starts in its sequence.
    first: usize,
    /// Where each of its tokens stands in the context.
    bytes: Vec<Range<u32>>,
}

/// There is at least one.
pub(super) fn of(
    question: &str,
    context: &str,
    stride: usize,
    encoder: &Encoder<'_>,
) -> Result<Vec<(Sequence, Window)>> {
    let (tokenizer, room) = (encoder.tokenizer()?, encoder.room_of_pair(encoder.max_len_or(USUAL_LENGTH))?);
    let (whole, tokens) = (tokenizer.encode(question.trim_start(), false)?, tokenizer.encode_with_offsets(context)?);
    let asked = &whole[..whole.len().min((room / 2).max(room.saturating_sub(tokens.len())))];
    let room = room - asked.len();
    // Windows that are nearly all overlap would be very many.
    let step = if stride.saturating_mul(4) > 3 * room { room.div_ceil(2) } else { room - stride };
    let starts = (0..).step_by(step.max(1)).take_while(|&start| start == 0 || start - step + room < tokens.len());
    let window = |start: usize| {
        let own = &tokens[start..tokens.len().min(start + room)];
        let (sequence, first) = encoder.joined(asked, &Vec::from_iter(own.iter().map(|(id, _)| *id)))?;
        let trimmed = |(_, bytes): &(u32, Range<usize>)| {
            let text = context.get(bytes.clone()).unwrap_or_default();
            (bytes.end - text.trim_start().len()) as u32..bytes.end as u32
        };
        let lost = if start == 0 { whole.len() - asked.len() } else { 0 };
        Ok((sequence.having_lost(lost), Window { first, bytes: own.iter().map(trimmed).collect() }))
    };
    starts.map(window).collect()
}

impl Window {
    /// The first and the last token of its sequence that hold these `bytes` of the context, if it has them all.
    pub(super) fn tokens_of(&self, bytes: Range<usize>) -> Option<[usize; 2]> {
        let (start, end) = (bytes.start as u32, bytes.end as u32);
        let is_within = self.bytes.first()?.start <= start && end <= self.bytes.last()?.end;
        let (first, last) =
            (self.bytes.iter().position(|it| it.end > start)?, self.bytes.iter().rposition(|it| it.start < end)?);
        (is_within && first <= last).then_some([self.first + first, self.first + last])
    }

    /// Its best span of up to `longest` tokens. `logits` has those of a start and an end for each token of its sequence.
    pub(super) fn guess(&self, logits: &[Vec<f32>], longest: usize) -> Guess {
        let own = &logits[self.first..][..self.bytes.len()];
        let (mut logit, mut span) = (f32::NEG_INFINITY, [0, 0]);
        for (first, start) in own.iter().enumerate() {
            for (last, end) in own.iter().enumerate().skip(first).take(longest) {
                if start[0] + end[1] > logit {
                    (logit, span) = (start[0] + end[1], [first, last]);
                }
            }
        }
        // The first token stands for no answer, and the question can hold none.
        let log_sum = |side: usize| {
            let all = || own.iter().chain(&logits[..1]).map(|row| row[side]);
            let most = all().fold(f32::NEG_INFINITY, f32::max);
            most + all().map(|logit| (logit - most).exp()).sum::<f32>().ln()
        };
        Guess { span, logit, null_logit: logits[0][0] + logits[0][1], log_sum: log_sum(0) + log_sum(1) }
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Guess {
    span: [usize; 2],
    logit: f32,
    null_logit: f32,
    /// What turns a logit into a log-probability.
    log_sum: f32,
}

impl Guess {
    pub(super) fn to_vec(self) -> Vec<f32> {
        vec![self.span[0] as f32, self.span[1] as f32, self.logit, self.null_logit, self.log_sum]
    }

    pub(super) fn from_slice(values: &[f32]) -> Self {
        Self {
            span: [values[0] as usize, values[1] as usize],
            logit: values[2],
            null_logit: values[3],
            log_sum: values[4],
        }
    }
}

/// The bytes of the best span in all windows of a question, which are none for no answer, and its probability.
pub(super) fn answer<'a>(
    guesses: impl Iterator<Item = (&'a Window, Guess)> + Clone,
    null_threshold: f32,
) -> (Range<usize>, f32) {
    let best = guesses.clone().reduce(|best, other| if other.1.logit > best.1.logit { other } else { best });
    // There is no answer only if every window says so.
    let null = guesses.map(|(_, guess)| guess).min_by(|left, right| left.null_logit.total_cmp(&right.null_logit));
    let Some(((window, best), null)) = best.zip(null) else { return (0..0, 0.0) };
    match best.span.map(|token| window.bytes.get(token)) {
        [Some(first), Some(last)] if null.null_logit - best.logit <= null_threshold => {
            (first.start as usize..last.end as usize, (best.logit - best.log_sum).exp())
        }
        _ => (0..0, (null.null_logit - null.log_sum).exp()),
    }
}
