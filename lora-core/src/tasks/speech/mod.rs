//! Writing down what is said in a clip.

#[cfg(feature = "audio")]
mod common_voice;
#[cfg(feature = "audio")]
mod examples;
#[cfg(feature = "audio")]
mod languages;
#[cfg(feature = "audio")]
mod listening;
#[cfg(feature = "audio")]
mod preamble;
#[cfg(feature = "audio")]
mod records;

use super::kind::{TaskKind, Wording};
use crate::error::Result;
use crate::network::{CausalLm, EncoderDecoder, Model, Network, Task};
use crate::registry::Loader;

impl Loader {
    /// Finishes the load of a model that transcribes speech, from the features and special tokens that Whisper has.
    pub fn speech_to_text(&self, model: impl EncoderDecoder + Clone + 'static) -> Result<Model> {
        // With a task type, PEFT would pass token ids to the encoder.
        let conventions = self.decoder_conventions(&model)?;
        self.finish(Network::new(model, |model| Task::SpeechToText(model)), conventions, None)
    }
}

fn network(model: &Model) -> Option<&dyn EncoderDecoder> {
    if let Task::SpeechToText(network) = model.task() { Some(network) } else { None }
}

pub(super) struct Speech;

impl TaskKind for Speech {
    fn is_run_by(&self, model: &Model) -> bool {
        network(model).is_some()
    }

    fn wording(&self) -> Wording {
        Wording {
            tokens: "clips",
            target: "supervised token",
            usage: ["generate", "--data CLIP.wav"],
            feature: "audio",
        }
    }

    #[cfg(feature = "audio")]
    fn examples(
        &self,
        files: &super::DataFiles,
        reading: super::Reading<'_>,
        warnings: &mut super::Warnings,
    ) -> Result<Box<dyn super::kind::Examples>> {
        Ok(Box::new(examples::Clips::read(files, reading, warnings)?))
    }

    #[cfg(feature = "audio")]
    fn questions(
        &self,
        files: &super::DataFiles,
        options: &super::DataOptions,
    ) -> Result<super::Inputs<super::Question>> {
        records::questions(files, options)
    }

    #[cfg(feature = "audio")]
    fn opening(&self, asking: super::Asking<'_>) -> Result<Option<super::Opening>> {
        listening::opening(asking).map(Some)
    }

    fn decoder<'a>(&self, model: &'a Model) -> Option<&'a dyn CausalLm> {
        Some(network(model)?)
    }

    fn has_encoder(&self) -> bool {
        true
    }

    fn transcribes(&self) -> bool {
        true
    }

    /// The examples count a clip as one token. Its encoder has half as many positions as frames, and half of the blocks.
    #[cfg(feature = "audio")]
    fn positions_per_token(&self, checkpoint: &crate::checkpoint::Checkpoint) -> f64 {
        crate::audio::Features::from_checkpoint(checkpoint).map_or(1.0, |features| features.frames() as f64 / 4.0)
    }
}
