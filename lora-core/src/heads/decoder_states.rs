//! A decoder as an embedder.

use candle_core::Tensor;
use candle_nn::{Linear, VarBuilder};

use crate::error::Result;
use crate::model::heads::OUTPUT_HEAD;
use crate::model::{LoraModel, Visitor, VisitorMut, token_rows};
use crate::network::{CausalLm, Model, Pass, TokenEncoder};
use crate::registry::Loader;

impl Loader {
    /// Loads a decoder whose hidden states are pooled into embeddings. `build` gets a stand-in for its head, and the
    /// weights under their usual names. The layers' paths lack `prefix`, such as `model`, as in transformers' `AutoModel`.
    pub fn decoder_embedder<D: CausalLm + Clone + 'static>(
        &mut self,
        prefix: &'static str,
        build: impl FnOnce(Linear, VarBuilder<'static>) -> candle_core::Result<D>,
    ) -> Result<Model> {
        let within =
            move |name: &str| name.strip_prefix(prefix).and_then(|it| it.strip_prefix('.')).unwrap_or(name).to_owned();
        let vb = self.var_builder_within(prefix).rename_f(within);
        let head = Tensor::zeros((1, 1), self.options.dtype, &self.options.device)?;
        self.reads.record(&format!("{OUTPUT_HEAD}.weight"), &head, None)?;
        self.head = self.head.clone().output_head(OUTPUT_HEAD);
        self.unused(OUTPUT_HEAD);
        self.embedder(States(build(Linear::new(head, None), vb)?))
    }
}

#[derive(Clone)]
struct States<D>(D);

impl<D: CausalLm + Clone + 'static> TokenEncoder for States<D> {
    fn encode(&self, ids: &Tensor, pass: &Pass) -> candle_core::Result<Tensor> {
        self.0.hidden_states(ids, pass)
    }

    fn context_len(&self) -> usize {
        self.0.context_len()
    }

    fn vocab_size(&self) -> usize {
        token_rows(&self.0).unwrap_or(usize::MAX)
    }
}

impl<D: CausalLm + Clone + 'static> LoraModel for States<D> {
    fn visit(&self, visitor: &mut Visitor<'_>) -> Result<()> {
        self.0.visit(visitor)
    }

    fn visit_mut(&mut self, visitor: &mut VisitorMut<'_>) -> Result<()> {
        self.0.visit_mut(visitor)
    }
}
