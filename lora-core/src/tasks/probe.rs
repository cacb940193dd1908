//! A short, fixed input for a model of any task, by which two models are compared.

use candle_core::{DType, Module, Tensor};

use crate::checkpoint::Checkpoint;
use crate::config::TaskName;
use crate::error::Result;
use crate::network::{Model, Pass, Task};
use crate::ops::{self, Packing};
use crate::tokenizer::Tokenizer;

const QUESTION: &str = "Describe a good place to eat near the river.";
const ANSWER: &str = "The Old Mill is a quiet restaurant by the river. It serves fish, soup and bread for about 20 pounds, and people rate it highly.";
const MOST_TOKENS: usize = 96;

#[derive(Debug)]
pub(crate) struct Probe {
    ids: Tensor,
    /// An image's pixels or a sound's features.
    signal: Option<Tensor>,
    /// Whether each row of the outputs is the logits of one choice.
    pub(crate) gives_probabilities: bool,
}

impl Probe {
    pub(crate) fn new(model: &Model, checkpoint: &Checkpoint) -> Result<Self> {
        let size = |key, usual: usize| checkpoint.setting(key).ok().flatten().unwrap_or(usual).min(4096);
        let dims = match model.task() {
            Task::ImageClassifier(_) => {
                Some(vec![1, size("num_channels", 3), size("image_size", 224), size("image_size", 224)])
            }
            Task::SpeechToText(_) => Some(vec![1, size("num_mel_bins", 80), 2 * size("max_source_positions", 1500)]),
            _ => None,
        };
        let wave = |dims: Vec<usize>| {
            let values = (0..dims.iter().product()).map(|at: usize| (at as f32 * 0.037).sin());
            Tensor::from_iter(values, model.device())?.reshape(dims)?.to_dtype(model.dtype())
        };
        let (vocabulary, length) =
            (model.vocab_size().unwrap_or(1) as u32, MOST_TOKENS.min(model.context_len().unwrap_or(1)));
        // Any tokens will do where there are no words to be had.
        let words = words(model, checkpoint)
            .ok()
            .filter(|ids| !ids.is_empty())
            .unwrap_or_else(|| (1..32).map(|at| at * 7).collect());
        let ids = Tensor::from_iter(words.into_iter().take(length).map(|id| id % vocabulary), model.device())?;
        let gives_probabilities = !matches!(
            model.task_name().map(TaskName::like),
            Some(TaskName::Embed | TaskName::Regress | TaskName::MultiLabel)
        );
        Ok(Self { ids, signal: dims.map(wave).transpose()?, gives_probabilities })
    }

    /// `[rows, outputs]`, in f32.
    pub(crate) fn outputs(&self, model: &Model) -> Result<Tensor> {
        let (ids, input, pass) = (&self.ids, self.signal.as_ref().unwrap_or(&self.ids), Pass::default());
        let outputs = ops::no_grad(|| match model.task() {
            Task::CausalLm(decoder) => decoder.head().forward(&decoder.hidden_states(ids, &pass)?),
            Task::TextClassifier(classifier) => classifier.logits(ids, &pass),
            Task::ImageClassifier(classifier) => classifier.logits(input, &pass),
            Task::Tagger(encoder) | Task::Embedder(encoder) => encoder.encode(ids, &pass),
            Task::TextToText(both) | Task::SpeechToText(both) => {
                let encoded = both.encode(input, &pass)?;
                let pass = pass.with_source(encoded.clone(), Packing::new([encoded.dim(0)?]));
                both.head().forward(&both.hidden_states(ids, &pass)?)
            }
        });
        Ok(outputs?.to_dtype(DType::F32)?)
    }
}

/// A question and its answer, put the way that the adapter was trained.
fn words(model: &Model, checkpoint: &Checkpoint) -> Result<Vec<u32>> {
    let tokenizer = Tokenizer::required(checkpoint)?;
    let question =
        model.usage()?.ask_text(QUESTION, None, tokenizer.has_chat_template())?.tokens(&tokenizer, model, None)?.0;
    Ok([question, tokenizer.encode(ANSWER, false)?].concat())
}
