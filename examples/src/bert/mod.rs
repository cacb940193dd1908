//! The encoder that BERT and RoBERTa share, with a head for classifying text.

mod family;

use candle_core::{Module, Result, Tensor};
use candle_nn::{Activation, Embedding, LayerNorm, Linear, VarBuilder, embedding, layer_norm, linear};
use lora_core::ops::{self, Attention};
use lora_core::prelude::*;

pub use self::family::{Bert, Roberta};

struct Config {
    vocab_size: usize,
    positions: usize,
    token_types: usize,
    hidden_size: usize,
    intermediate_size: usize,
    depth: usize,
    heads: usize,
    eps: f64,
    activation: Activation,
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Encoder {
    #[lora(rename = "embeddings.word_embeddings")]
    words: Embedding,
    #[lora(rename = "embeddings.position_embeddings")]
    positions: Embedding,
    #[lora(rename = "embeddings.token_type_embeddings")]
    token_types: Embedding,
    #[lora(rename = "embeddings.LayerNorm")]
    norm: LayerNorm,
    #[lora(rename = "encoder.layer")]
    blocks: Vec<Block>,
}

#[replace_layer_fields]
impl Encoder {
    fn new(config: &Config, vb: VarBuilder) -> Result<Self> {
        let table = |rows, name| embedding(rows, config.hidden_size, vb.pp("embeddings").pp(name));
        let block = |index| Block::new(index, config, vb.pp("encoder.layer").pp(index));
        Ok(Self {
            words: table(config.vocab_size, "word_embeddings")?,
            positions: table(config.positions, "position_embeddings")?,
            token_types: table(config.token_types, "token_type_embeddings")?,
            norm: layer_norm(config.hidden_size, config.eps, vb.pp("embeddings.LayerNorm"))?,
            blocks: (0..config.depth).map(block).collect::<Result<_>>()?,
        })
    }

    /// The final state of each sequence's first token.
    #[shapes(ids = [tokens], positions = [tokens])]
    fn forward(&self, ids: &Tensor, positions: &Tensor, pass: &Pass) -> Result<Tensor> {
        let first_type = self.token_types.forward(&Tensor::new(&[0u32], ids.device())?)?;
        let x = (self.words.forward(ids)?.broadcast_add(&first_type)? + self.positions.forward(positions)?)?;
        let mut x = self.norm.forward(&x)?;
        for block in &self.blocks {
            x = pass.block(block, &x, Block::forward)?;
        }
        Ok(x)
    }

    fn vocab_size(&self) -> usize {
        self.words.embeddings().dims()[0]
    }
}

#[replace_layer_fields]
#[derive(Debug, Clone, LoraModel)]
struct Block {
    #[lora(rename = "attention.self.query")]
    query: Linear,
    #[lora(rename = "attention.self.key")]
    key: Linear,
    #[lora(rename = "attention.self.value")]
    value: Linear,
    #[lora(rename = "attention.output.dense")]
    attention_output: Linear,
    #[lora(rename = "attention.output.LayerNorm")]
    attention_norm: LayerNorm,
    #[lora(rename = "intermediate.dense")]
    up: Linear,
    #[lora(rename = "output.dense")]
    down: Linear,
    #[lora(rename = "output.LayerNorm")]
    output_norm: LayerNorm,
    attention: Attention,
    activation: Activation,
    index: usize,
    is_last: bool,
}

#[replace_layer_fields]
impl Block {
    fn new(index: usize, config: &Config, vb: VarBuilder) -> Result<Self> {
        let &Config { hidden_size, intermediate_size, heads, eps, .. } = config;
        let square = |name| linear(hidden_size, hidden_size, vb.pp(name));
        Ok(Self {
            query: square("attention.self.query")?,
            key: square("attention.self.key")?,
            value: square("attention.self.value")?,
            attention_output: square("attention.output.dense")?,
            attention_norm: layer_norm(hidden_size, eps, vb.pp("attention.output.LayerNorm"))?,
            up: linear(hidden_size, intermediate_size, vb.pp("intermediate.dense"))?,
            down: linear(intermediate_size, hidden_size, vb.pp("output.dense"))?,
            output_norm: layer_norm(hidden_size, eps, vb.pp("output.LayerNorm"))?,
            attention: Attention::new(heads, heads, hidden_size / heads),
            activation: config.activation,
            index,
            is_last: index + 1 == config.depth,
        })
    }

    fn forward(&self, x: &Tensor, pass: &Pass) -> Result<Tensor> {
        // The head reads only the first token, so in the last block the others are just keys and values.
        let needed = |x: &Tensor| if self.is_last { pass.first_tokens(x) } else { Ok(x.clone()) };
        let (q, k, v) = (self.query.forward(&needed(x)?)?, self.key.forward(x)?, self.value.forward(x)?);
        let attended = match self.is_last {
            true => pass.attend_first(&self.attention, &q, &k, &v)?,
            false => pass.attend(&self.attention, self.index, &q, &k, &v)?,
        };
        let x = ops::add(&needed(x)?, &self.attention_output.forward(&attended)?)?;
        let x = self.attention_norm.forward(&x)?;
        let inner = ops::activate(&self.up.forward(&x)?, self.activation)?;
        self.output_norm.forward(&ops::add(&x, &self.down.forward(&inner)?)?)
    }
}
