//! Checks that a language model obeys its `Pass`. One that does not still runs, and learns and writes nonsense.

use candle_core::{DType, Tensor};

use super::{CausalLm, Model, Pass};
use crate::error::{Error, Result};
use crate::layers::mix;
use crate::ops::{self, Packing};

/// Of each of the two sequences.
const LENGTH: usize = 3;
/// A router's near tie can make one pair of texts differ in a sound model.
const TRIES: u64 = 3;

/// Ids that the model has, the same for one `seed`.
pub(crate) fn any_tokens(model: &Model, seed: u64, count: usize) -> Result<Tensor> {
    let vocabulary = model.vocab_size().unwrap_or(1).max(1) as u64;
    Ok(Tensor::from_iter((0..count as u64).map(|place| (mix(seed, place) % vocabulary) as u32), model.device())?)
}

pub(crate) fn check_obeys_pass(model: &Model) -> Result<()> {
    let Some(decoder) = model.task().decoder().filter(|it| it.context_len() >= LENGTH) else { return Ok(()) };
    let mut faults = (0..TRIES).map(|seed| ops::no_grad(|| ops::exactly(|| fault(model, decoder, seed))));
    // A model that cannot run says so when it is used.
    let Some(Ok(Some(fault))) = faults.next() else { return Ok(()) };
    if faults.any(|again| !matches!(again, Ok(Some(_)))) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the architecture {:?} does not obey its `Pass`: {fault}. Let tokens reach each other only through \
         `pass.attend`, with a causal `Attention` and each layer's own number, and take positions from `pass.positions` \
         or that attention's `Rope`",
        model.architecture()
    )))
}

/// A sequence that is packed behind another must get the states that it gets when it is decoded in two calls.
fn fault(model: &Model, decoder: &dyn CausalLm, seed: u64) -> Result<Option<&'static str>> {
    let ids = any_tokens(model, seed, 2 * LENGTH)?;
    let own = ids.narrow(0, LENGTH, LENGTH)?.force_contiguous()?;
    let packed = decoder.hidden_states(&ids, &Pass::new(Packing::new([LENGTH; 2])))?.narrow(0, LENGTH, LENGTH)?;
    let (pass, split) = (Pass::decoding(), LENGTH - 1);
    let start = decoder.hidden_states(&own.narrow(0, 0, split)?, &pass)?;
    let end = decoder.hidden_states(&own.narrow(0, split, 1)?.force_contiguous()?, &pass)?;
    let differ = |left: &Tensor, right: &Tensor| -> Result<bool> {
        let size = |tensor: Tensor| tensor.to_dtype(DType::F32)?.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
        let tolerance = if model.dtype().size_in_bytes() < 4 { 0.15 } else { 1e-3 };
        Ok(size((left - right)?)? > tolerance * size(left.clone())?)
    };
    if !differ(&packed, &Tensor::cat(&[&start, &end], 0)?)? {
        return Ok(None);
    }
    let alone = decoder.hidden_states(&own, &Pass::default())?;
    Ok(Some(if differ(&alone, &packed)? {
        "a sequence gets other states when it is packed behind another"
    } else if differ(&alone.narrow(0, 0, split)?, &start)? {
        "a token's state depends on later tokens"
    } else {
        "a token gets another state when the earlier ones come from the cache"
    }))
}
