//! Runs a large batch through the model in parts, and each part once more for its gradient (Gao et al., 2021). The loss
//! sees all outputs at once, and the memory is that of one part.

use std::ops::Range;

use candle_core::Tensor;

use super::example::Sequence;
use crate::error::Result;
use crate::model::checkpointed;
use crate::network::{Model, Pass};
use crate::ops::Packing;

/// A batch with no more tokens and examples than these is not worth a second forward pass.
const LARGEST_WHOLE: [usize; 2] = [4096, 64];
/// A part has the tokens of at most this many examples, but so many tokens at the least and at the most.
const EXAMPLES_IN_PART: usize = 16;
const TOKENS_IN_PART: [usize; 2] = [256, 2048];

/// The most tokens of a part, in a batch of `examples` of which the user allows `at_once`.
pub(super) fn tokens_in_part(tokens: usize, examples: usize, at_once: usize) -> usize {
    if tokens <= LARGEST_WHOLE[0] && examples <= LARGEST_WHOLE[1].min(at_once) {
        return tokens;
    }
    (tokens * at_once.min(EXAMPLES_IN_PART) / examples).clamp(TOKENS_IN_PART[0], TOKENS_IN_PART[1]).min(tokens)
}

/// The rows that `forward` gives for all `sequences`, in parts of up to `most` tokens. It gets the packed ids of a part,
/// and that part's place among the sequences.
pub(super) fn in_parts(
    model: &Model,
    (sequences, most): (&[&Sequence], usize),
    pass: &Pass,
    forward: impl Fn(&Model, &Tensor, &Pass, Range<usize>) -> candle_core::Result<Tensor> + Clone + Send + Sync + 'static,
) -> Result<Tensor> {
    let (mut parts, mut start) = (Vec::new(), 0);
    while start < sequences.len() {
        let mut tokens = 0;
        let fitting = sequences[start..].iter().take_while(|sequence| {
            tokens += sequence.ids.len();
            tokens <= most
        });
        let range = start..start + fitting.count().max(1);
        let (key, (ids, pass), forward) =
            (pass.next_key(), pack(model, &sequences[range.clone()], pass)?, forward.clone());
        let is_whole = range.len() == sequences.len();
        start = range.end;
        let forward =
            move |model: &Model, ids: &Tensor| forward(model, ids, &pass.clone().dropping(key), range.clone());
        parts.push(if is_whole { forward(model, &ids) } else { checkpointed(model, &ids, forward) }?);
    }
    Ok(Tensor::cat(&parts, 0)?)
}

/// Lays sequences end to end.
pub(super) fn pack(model: &Model, sequences: &[&Sequence], pass: &Pass) -> Result<(Tensor, Pass)> {
    let ids = Tensor::from_iter(sequences.iter().flat_map(|it| it.ids.iter().copied()), model.device())?;
    let types = sequences.iter().flat_map(|it| (0..it.ids.len()).map(|at| it.types.get(at).copied().unwrap_or(0)));
    let types = types.clone().any(|it| it != 0).then(|| Tensor::from_iter(types, model.device())).transpose()?;
    Ok((ids, pass.packed(Packing::new(sequences.iter().map(|it| it.ids.len()))).with_token_types(types)))
}
