//! A decoder beside a vision tower.

use candle_core::{Result, Tensor};
use candle_nn::Linear;
use lora_core::prelude::*;
use lora_core::vision::Vision;
use lora_core::{Adapted, Loader, Model};

use crate::head::finish_decoder;

#[derive(Debug, Clone, LoraModel)]
struct Seeing<D, V> {
    #[lora(flatten)]
    decoder: D,
    vision: V,
}

/// As [`finish_decoder`]. `vision` is called if the model may be shown images, and gives `None` for a checkpoint that takes none.
/// If it fails, the model still reads text, and its error is told when an image comes.
pub(crate) fn finish_seeing<D, V>(
    loader: &mut Loader,
    hidden_size: usize,
    build: impl FnOnce(Option<Linear>, candle_nn::VarBuilder<'static>) -> Result<D>,
    vision: impl FnOnce(&mut Loader) -> lora_core::Result<Option<V>>,
) -> lora_core::Result<Model>
where
    D: CausalLm + Clone + 'static,
    V: Vision + LoraModel + Clone + 'static,
{
    let is_wanted = loader.wants_text()? && loader.wants_vision();
    let loaded = is_wanted.then(|| vision(loader)).transpose();
    match loaded.map_err(|why| loader.without_vision(why)).ok().flatten().flatten() {
        Some(vision) => loader.causal_lm(Seeing { decoder: build(None, loader.var_builder())?, vision }),
        None => finish_decoder(loader, ("model", hidden_size), build),
    }
}

impl<D: CausalLm + Clone + 'static, V: Vision + LoraModel + Clone + 'static> CausalLm for Seeing<D, V> {
    fn hidden_states(&self, ids: &Tensor, pass: &Pass) -> Result<Tensor> {
        self.decoder.hidden_states(ids, pass)
    }

    fn head(&self) -> &Adapted<Linear> {
        self.decoder.head()
    }

    fn context_len(&self) -> usize {
        self.decoder.context_len()
    }

    fn shares_starts(&self) -> bool {
        self.decoder.shares_starts()
    }

    fn rotation_stage(&self, length: usize) -> usize {
        self.decoder.rotation_stage(length)
    }

    fn vision(&self) -> Option<&dyn Vision> {
        Some(&self.vision)
    }
}
