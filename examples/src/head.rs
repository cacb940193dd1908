//! The output layer of a language model.

use candle_core::Result;
use candle_nn::{Embedding, Linear, VarBuilder, linear_no_bias};
use lora_core::{CausalLm, Loader, Model};

/// Builds a decoder from the weights that `build` is given, and with the head that it is given if it is not to write text.
/// All its tensors but the head's are below `prefix`.
pub(crate) fn finish_decoder<D: CausalLm + Clone + 'static>(
    loader: &mut Loader,
    (prefix, hidden_size): (&'static str, usize),
    build: impl FnOnce(Option<Linear>, VarBuilder<'static>) -> Result<D>,
) -> lora_core::Result<Model> {
    if loader.wants_text()? {
        return loader.causal_lm(build(None, loader.var_builder())?);
    }
    if loader.wants_embeddings() {
        return loader.decoder_embedder(prefix, |head, vb| build(Some(head), vb));
    }
    let score = loader.score(hidden_size, loader.var_builder().pp("score"))?;
    loader.decoder_classifier(build(Some(score), loader.var_builder())?)
}

/// The head over `table`'s vocabulary, which shares its weight if the config calls them `tied`.
///
/// As in transformers, a stored head that differs from the table overrules the config.
pub(crate) fn lm_head(table: &Embedding, tied: bool, vb: VarBuilder) -> Result<Linear> {
    let (hidden_size, table) = (table.hidden_size(), table.embeddings());
    let shared = Linear::new(table.clone(), None);
    if tied && !vb.contains_tensor("weight") {
        return Ok(shared);
    }
    let own = linear_no_bias(hidden_size, table.dim(0)?, vb)?;
    let is_copy = || -> Result<bool> {
        let weight = own.weight().to_dtype(table.dtype())?;
        Ok(weight.ne(table)?.flatten_all()?.max(0)?.to_scalar::<u8>()? == 0)
    };
    // While a checkpoint is only being inspected, its tensors are strided placeholders with nothing to compare.
    Ok(if tied && (!table.is_contiguous() || is_copy()?) { shared } else { own })
}
