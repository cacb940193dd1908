//! The last call of an architecture's `load`, for each kind of network.

use crate::config::TaskName;
use crate::error::Result;
use crate::layers::Kind;
use crate::model::heads::OUTPUT_HEAD;
use crate::model::{self, Conventions, NamedLayer};
use crate::network::{
    CausalLm, EncoderDecoder, ImageClassifier, Model, Network, Task, TextClassifier, TokenEncoder, check_obeys_pass,
};
use crate::registry::Loader;

impl Loader {
    /// Finishes the load of a model that generates text. It runs on a few tokens, and is refused unless it obeys its
    /// [`Pass`](crate::Pass).
    pub fn causal_lm(&self, model: impl CausalLm + Clone + 'static) -> Result<Model> {
        let conventions = decoder_conventions(&model)?.task_type("CAUSAL_LM");
        let model = self.finish(Network::new(model, |model| Task::CausalLm(model)), conventions, None)?;
        if !self.options.shapes_only {
            check_obeys_pass(&model)?;
        }
        Ok(model)
    }

    /// Finishes the load of a model that reads a text and writes another. Its config has a `decoder_start_token_id`.
    pub fn text_to_text(&self, model: impl EncoderDecoder + Clone + 'static) -> Result<Model> {
        let conventions = decoder_conventions(&model)?.task_type("SEQ_2_SEQ_LM");
        self.finish(Network::new(model, |model| Task::TextToText(model)), conventions, None)
    }

    /// Finishes the load of a model that transcribes speech, from the features and special tokens that Whisper has.
    pub fn speech_to_text(&self, model: impl EncoderDecoder + Clone + 'static) -> Result<Model> {
        // With a task type, PEFT would pass token ids to the encoder.
        let conventions = decoder_conventions(&model)?;
        self.finish(Network::new(model, |model| Task::SpeechToText(model)), conventions, None)
    }

    /// Finishes the load of a model for classification, multi-label classification or regression.
    pub fn text_classifier(&self, model: impl TextClassifier + Clone + 'static) -> Result<Model> {
        let network = Network::new(model, |model| Task::TextClassifier(model));
        self.finish_for(TaskName::Classify, network, self.classifier_conventions()?)
    }

    /// Finishes the load of a model for token classification.
    pub fn tagger(&self, model: impl TokenEncoder + Clone + 'static) -> Result<Model> {
        self.finish_for(TaskName::Tag, Network::new(model, |model| Task::Tagger(model)), self.classifier_conventions()?)
    }

    /// Finishes the load of a model whose states are pooled into one vector for each text, as the checkpoint's files
    /// of sentence-transformers say. Build it from [`var_builder_within`](Self::var_builder_within).
    pub fn embedder(&self, model: impl TokenEncoder + Clone + 'static) -> Result<Model> {
        self.finish_for(TaskName::Embed, Network::new(model, |model| Task::Embedder(model)), self.head.clone())
    }

    /// Finishes the load of a model that classifies images.
    pub fn image_classifier(&self, model: impl ImageClassifier + Clone + 'static) -> Result<Model> {
        if self.head_task()? == TaskName::Regress {
            let why = "gives an image a score of one logit, but only classes of images are supported";
            return Err(self.checkpoint().error(why));
        }
        let network = Network::new(model, |model| Task::ImageClassifier(model));
        self.finish(network, self.classifier_conventions()?, Some(TaskName::Classify))
    }

    /// The model is for the task that is wanted if `network` can run that, and else for the `usual` one.
    fn finish_for(&self, usual: TaskName, network: Network, conventions: Conventions) -> Result<Model> {
        let task = Some(self.head_task()?).filter(|task| (task.head().is_run_by)(network.task())).unwrap_or(usual);
        self.finish(network, conventions.task_type(task.head().peft_task), Some(task))
    }
}

fn decoder_conventions(model: &dyn CausalLm) -> Result<Conventions> {
    // A tied embedding has the same weight, so the kind is compared too.
    let is_head = |named: &NamedLayer| {
        named.layer.kind() == Kind::Linear && named.layer.weight().id() == model.head().weight().id()
    };
    let head = model::layers(model)?.into_iter().rfind(is_head).map(|named| named.path);
    Ok(Conventions::empty().output_head(head.as_deref().unwrap_or(OUTPUT_HEAD)))
}
