//! The traits that a network implements.

use candle_core::{Result, Tensor};
use candle_nn::Linear;

use super::{Pass, Vision};
use crate::layers::Adapted;
use crate::model::LoraModel;

/// A model that predicts the next token.
pub trait CausalLm: LoraModel + Send + Sync {
    /// The input of the head, `[tokens, hidden]`, for the packed `u32` token `ids`, `[tokens]`.
    ///
    /// To save time, it may be only the rows of [`Pass::scored_tokens`].
    fn hidden_states(&self, ids: &Tensor, pass: &Pass) -> Result<Tensor>;

    /// The layer that turns hidden states into logits. It is apart so that logits are made only where they count.
    fn head(&self) -> &Adapted<Linear>;

    /// The most tokens that one sequence may have.
    fn context_len(&self) -> usize;

    /// Whether a start that several sequences of a batch share may be run once for all of them.
    ///
    /// Return true if tokens reach each other only through [`Pass::attend`], with causal attention.
    fn shares_starts(&self) -> bool {
        false
    }

    /// For a model whose rotation depends on [`Pass::longest`]: a number that is the same for lengths that rotate alike,
    /// and 0 for the shortest. Generation reads a sequence again when it changes.
    fn rotation_stage(&self, length: usize) -> usize {
        let _ = length;
        0
    }

    /// For a model that sees. Its `hidden_states` then passes the tokens' embeddings through [`Pass::with_images`].
    fn vision(&self) -> Option<&dyn Vision> {
        None
    }
}

/// A model for classification, multi-label classification or regression on texts.
pub trait TextClassifier: LoraModel + Send + Sync {
    /// The logits, `[sequences, classes]`, for the packed `u32` token `ids`, `[tokens]`.
    fn logits(&self, ids: &Tensor, pass: &Pass) -> Result<Tensor>;

    /// The most tokens that one sequence may have.
    fn context_len(&self) -> usize;

    /// The number of rows in the table of token embeddings.
    fn vocab_size(&self) -> usize;

    /// Whether it takes a pair of texts as one sequence. Return true if it uses [`Pass::token_types`], or has none.
    fn takes_pairs(&self) -> bool {
        false
    }
}

/// A model that gives each token a vector: a token classifier's logits, or the states that are pooled into an embedding.
pub trait TokenEncoder: LoraModel + Send + Sync {
    /// `[tokens, labels]` or `[tokens, hidden]`, for the packed `u32` token `ids`, `[tokens]`.
    fn encode(&self, ids: &Tensor, pass: &Pass) -> Result<Tensor>;

    /// The most tokens that one sequence may have.
    fn context_len(&self) -> usize;

    /// The number of rows in the table of token embeddings.
    fn vocab_size(&self) -> usize;
}

/// A model that writes text about a source. Its decoder reads that through [`Pass::attend_source`].
pub trait EncoderDecoder: CausalLm {
    /// The states of all sources end to end, `[positions, hidden]`.
    ///
    /// For text, `source` is the packed `u32` token ids, each of which has one position. For speech it is features,
    /// `[batch, mel bins, frames]`, and each audio file has as many positions as any other.
    fn encode(&self, source: &Tensor, pass: &Pass) -> Result<Tensor>;
}

/// A model that gives each image a class.
pub trait ImageClassifier: LoraModel + Send + Sync {
    /// The logits, `[batch, classes]`, for preprocessed `pixels`, `[batch, channels, height, width]`.
    fn logits(&self, pixels: &Tensor, pass: &Pass) -> Result<Tensor>;

    /// Whether images may have another size than the `image_size` of the model's config.
    fn takes_any_size(&self) -> bool {
        false
    }
}

/// A [`Model`](super::Model) seen through the trait of its task.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Task<'a> {
    /// Text generation.
    CausalLm(&'a dyn CausalLm),
    /// Text classification, with one label or several, and regression.
    TextClassifier(&'a dyn TextClassifier),
    /// Image classification.
    ImageClassifier(&'a dyn ImageClassifier),
    /// Token classification.
    Tagger(&'a dyn TokenEncoder),
    /// Embedding texts.
    Embedder(&'a dyn TokenEncoder),
    /// Text to text.
    TextToText(&'a dyn EncoderDecoder),
    /// Speech to text.
    SpeechToText(&'a dyn EncoderDecoder),
}

impl<'a> Task<'a> {
    /// The network as one that writes text, if it does.
    pub(crate) fn decoder(self) -> Option<&'a dyn CausalLm> {
        match self {
            Self::CausalLm(decoder) => Some(decoder),
            Self::TextToText(both) | Self::SpeechToText(both) => Some(both),
            _ => None,
        }
    }

    /// Whether its decoder reads an encoder's output.
    pub(crate) fn has_encoder(self) -> bool {
        matches!(self, Self::TextToText(_) | Self::SpeechToText(_))
    }

    pub(crate) fn transcribes(self) -> bool {
        matches!(self, Self::SpeechToText(_))
    }

    /// The size of the vocabulary and the longest sequence, for a network that reads tokens.
    pub(super) fn token_limits(self) -> Option<(usize, usize)> {
        let of_decoder = |model: &dyn CausalLm| Some((*model.head().weight().dims().first()?, model.context_len()));
        match self {
            Self::CausalLm(model) => of_decoder(model),
            Self::TextToText(model) | Self::SpeechToText(model) => of_decoder(model),
            Self::Tagger(model) | Self::Embedder(model) => Some((model.vocab_size(), model.context_len())),
            Self::TextClassifier(model) => Some((model.vocab_size(), model.context_len())),
            Self::ImageClassifier(_) => None,
        }
    }
}

/// Names the task in words, such as `text generation`.
impl std::fmt::Display for Task<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::CausalLm(_) => "text generation",
            Self::TextClassifier(_) => "text classification",
            Self::ImageClassifier(_) => "image classification",
            Self::Tagger(_) => "token classification",
            Self::Embedder(_) => "embedding",
            Self::TextToText(_) => "text to text",
            Self::SpeechToText(_) => "speech to text",
        })
    }
}

impl std::fmt::Debug for Task<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Task({self})")
    }
}
