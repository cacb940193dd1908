//! Writing text, which is learnt from right answers, from preferences or from rewards.

#[cfg(feature = "text")]
mod encode;
#[cfg(feature = "text")]
mod end_token;
#[cfg(feature = "text")]
mod examples;
#[cfg(feature = "text")]
pub(super) mod grpo;
#[cfg(feature = "text")]
mod judged;
#[cfg(feature = "text")]
mod marks;
#[cfg(feature = "text")]
pub(super) mod messages;
#[cfg(feature = "text")]
mod pairs;
#[cfg(feature = "text")]
mod preferences;
#[cfg(feature = "text")]
mod prompts;
#[cfg(feature = "text")]
pub(super) mod questions;
#[cfg(feature = "text")]
mod records;
#[cfg(feature = "text")]
mod shared;

#[cfg(feature = "text")]
pub(super) use self::records::is_for_writing;
use super::kind::{Reading, TaskKind, Wording};
use crate::error::Result;
use crate::layers::Kind;
use crate::model::{self, Conventions, NamedLayer, heads};
use crate::network::{CausalLm, Model, Network, Task};
use crate::registry::Loader;

impl Loader {
    /// Finishes the load of a model that generates text.
    pub fn causal_lm(&self, model: impl CausalLm + Clone + 'static) -> Result<Model> {
        let conventions = self.decoder_conventions(&model)?.task_type("CAUSAL_LM");
        self.finish(Network::new(model, |model| Task::CausalLm(model)), conventions, None)
    }

    pub(super) fn decoder_conventions(&self, model: &dyn CausalLm) -> Result<Conventions> {
        // A tied embedding has the same weight, so the kind is compared too.
        let is_head = |named: &NamedLayer| {
            named.layer.kind() == Kind::Linear && named.layer.weight().id() == model.head().weight().id()
        };
        let head = model::layers(model)?.into_iter().rfind(is_head).map(|named| named.path);
        Ok(Conventions::empty().output_head(head.as_deref().unwrap_or(heads::OUTPUT_HEAD)))
    }
}

pub(super) struct LanguageModel;

impl TaskKind for LanguageModel {
    fn is_run_by(&self, model: &Model) -> bool {
        self.decoder(model).is_some()
    }

    fn wording(&self) -> Wording {
        let usage = ["generate", "--prompt TEXT"];
        Wording { tokens: "tokens", target: "supervised token", usage, feature: "text" }
    }

    #[cfg(feature = "text")]
    fn examples(
        &self,
        files: &super::DataFiles,
        reading: Reading<'_>,
        warnings: &mut super::Warnings,
    ) -> Result<Box<dyn super::kind::Examples>> {
        Ok(match judged::objective_of(files, reading.options) {
            super::Objective::Sft => Box::new(examples::Continuations::read(files, reading, warnings)?),
            super::Objective::Grpo => Box::new(prompts::Prompts::read(files, reading, warnings)?),
            objective => Box::new(preferences::Preferences::read(files, reading, objective, warnings)?),
        })
    }

    #[cfg(feature = "text")]
    fn describe_metrics(&self, metrics: &crate::network::Metrics) -> String {
        let accuracy = metrics.get(crate::network::ACCURACY).map(|share| format!(", accuracy {:.1}%", 100.0 * share));
        let named = |name: &str| Some(format!(", {name} {:.3}", metrics.get(name)?));
        accuracy.into_iter().chain([preferences::MARGIN, grpo::REWARD].into_iter().filter_map(named)).collect()
    }

    fn decoder<'a>(&self, model: &'a Model) -> Option<&'a dyn CausalLm> {
        if let Task::CausalLm(decoder) = model.task() { Some(decoder) } else { None }
    }

    fn describe_loss(&self, loss: f64) -> String {
        describe_perplexity(loss)
    }
}

pub(super) fn describe_perplexity(loss: f64) -> String {
    format!(", perplexity {:.2}", loss.exp())
}
