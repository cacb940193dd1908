//! A decoder as a classifier.

use candle_core::{Module, Tensor};

use crate::error::Result;
use crate::model::{LoraModel, Visitor, VisitorMut, token_rows};
use crate::network::{CausalLm, Model, Pass, TextClassifier};
use crate::registry::Loader;

impl Loader {
    /// Finishes the load of a decoder whose head is [`score`](Self::score), which reads each text's last token.
    pub fn decoder_classifier(&self, decoder: impl CausalLm + Clone + 'static) -> Result<Model> {
        self.text_classifier(LastToken { decoder, padding: self.checkpoint().setting("pad_token_id").unwrap_or(None) })
    }
}

#[derive(Clone)]
struct LastToken<D> {
    decoder: D,
    /// transformers passes over this token at the end of a text, even where it is the text's own.
    padding: Option<u32>,
}

impl<D: CausalLm + Clone + 'static> TextClassifier for LastToken<D> {
    fn logits(&self, ids: &Tensor, pass: &Pass) -> candle_core::Result<Tensor> {
        let tokens = ids.to_vec1::<u32>()?;
        let last = |rows: std::ops::Range<usize>| {
            rows.clone().rfind(|&row| Some(tokens[row]) != self.padding).unwrap_or(rows.start)
        };
        let rows = Vec::from_iter(pass.packing(tokens.len())?.ranges().map(|rows| last(rows) as u32));
        let pass = pass.clone().scoring(Some(Tensor::new(&rows[..], ids.device())?));
        let hidden = self.decoder.hidden_states(ids, &pass)?;
        self.decoder.head().forward(&if hidden.dim(0)? > rows.len() { pass.scored_tokens(&hidden)? } else { hidden })
    }

    fn context_len(&self) -> usize {
        self.decoder.context_len()
    }

    fn vocab_size(&self) -> usize {
        token_rows(&self.decoder).unwrap_or(usize::MAX)
    }

    fn takes_pairs(&self) -> bool {
        true
    }
}

impl<D: CausalLm + Clone + 'static> LoraModel for LastToken<D> {
    fn visit(&self, visitor: &mut Visitor<'_>) -> Result<()> {
        self.decoder.visit(visitor)
    }

    fn visit_mut(&mut self, visitor: &mut VisitorMut<'_>) -> Result<()> {
        self.decoder.visit_mut(visitor)
    }
}
