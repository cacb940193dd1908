//! A loaded model whose concrete type is known only to its architecture.

use std::sync::{Arc, Mutex};

use candle_core::{DType, Device, Tensor};

use super::{FeatureCache, GgufLayer, GgufLayout, Pass, Task, Vision};
use crate::config::{TaskName, Usage};
use crate::error::Result;
use crate::layers::{Kind, Slot};
use crate::model::{
    Conventions, LoraModel, Snapshot, Visitor, VisitorMut, inexact_precision, layers, next_training_key,
};

/// A model of any architecture, as [`ArchRegistry::load`](crate::ArchRegistry::load) gives it.
///
/// It takes adapters like any other [`LoraModel`]. A clone shares the base weights and has adapters of its own.
#[derive(Clone)]
pub struct Model {
    network: Network,
    facts: Arc<Facts>,
}

/// What loading found out, beside the network.
pub(crate) struct Facts {
    pub(crate) architecture: String,
    pub(crate) task: Option<TaskName>,
    /// That of the adapter which was merged into it.
    pub(crate) usage: Usage,
    /// Whether the base drops anything in training.
    pub(crate) has_dropout: bool,
    pub(crate) gguf: Option<GgufLayout>,
    /// The tensors that this layout has a place for, and that are no layer's.
    pub(crate) parameters: Vec<(GgufLayer, Tensor)>,
    pub(crate) experts_per_token: usize,
    pub(crate) device: Device,
    pub(crate) dtype: DType,
    pub(crate) default_targets: &'static [&'static str],
    pub(crate) conventions: Conventions,
    /// Gives a stored tensor the name that the model asked for it by.
    pub(crate) tensor_name: fn(&str) -> String,
    pub(crate) keeps_stored_names: bool,
    /// Whether the linear weight of this name is stored as `[in, out]`.
    pub(crate) transposed: fn(&str) -> bool,
    pub(crate) image_features: Mutex<FeatureCache>,
    /// What kept the checkpoint's vision tower from loading.
    pub(crate) why_no_vision: Option<String>,
}

impl Model {
    pub(crate) fn new(network: Network, facts: Facts) -> Self {
        Self { network, facts: Arc::new(facts) }
    }

    pub(crate) fn facts(&self) -> &Facts {
        &self.facts
    }

    /// What the model does, with the trait that runs it.
    pub fn task(&self) -> Task<'_> {
        self.network.0.task()
    }

    pub(crate) fn vision(&self) -> Option<&dyn Vision> {
        if let Task::CausalLm(decoder) = self.task() { decoder.vision() } else { None }
    }

    /// What it was loaded for, or `None` for a model that writes text.
    pub fn task_name(&self) -> Option<TaskName> {
        self.facts.task
    }

    /// How it was asked in training, with its active adapter or else before.
    pub(crate) fn usage(&self) -> Result<Usage> {
        Ok(self.usage_with(Snapshot::of(self)?.usage()))
    }

    pub(crate) fn usage_with(&self, of_adapter: Usage) -> Usage {
        if of_adapter == Usage::default() { self.facts.usage.clone() } else { of_adapter }
    }

    /// The pass for one batch of a data set. In training it has the base's dropout, if that was asked for.
    pub(crate) fn pass(&self, checkpointing: bool) -> Pass {
        let key = self.facts.has_dropout.then(|| next_training_key(self)).flatten();
        Pass::default()
            .checkpointing(checkpointing)
            .dropping(key)
            .at_precision(inexact_precision(self).unwrap_or_default())
    }

    /// The id of the architecture that loaded it.
    pub fn architecture(&self) -> &str {
        &self.facts.architecture
    }

    /// A classifier's classes, in the order of its logits: the active adapter's, if that brings its own head.
    /// Other models have none.
    pub fn labels(&self) -> Vec<String> {
        let of_base = &self.facts.conventions.labels;
        let layers = if of_base.is_empty() { Vec::new() } else { layers(self).unwrap_or_default() };
        let Some(head) = layers.iter().rfind(|named| named.head && named.layer.kind() == Kind::Linear) else {
            return of_base.clone();
        };
        let rows = head.layer.dims()[0];
        let own_heads = head.layer.active_parts().filter(|part| part.param(Slot::Weight).is_some());
        let mut known = own_heads.map(|part| &part.adapter.config.labels).chain([of_base]);
        let fitting = known.find(|labels| labels.len() == rows).cloned();
        fitting.unwrap_or_else(|| (0..rows).map(|row| format!("LABEL_{row}")).collect())
    }

    /// The number of token ids, with any that the adapter brought, or `None` for a model of images.
    pub fn vocab_size(&self) -> Option<usize> {
        self.task().token_limits().map(|(vocab_size, _)| vocab_size)
    }

    /// The most tokens that one sequence may have, or `None` for a model of images.
    pub fn context_len(&self) -> Option<usize> {
        self.task().token_limits().map(|(_, context_len)| context_len)
    }

    /// Where inputs must be.
    pub fn device(&self) -> &Device {
        &self.facts.device
    }

    /// The type of the base model's arithmetic.
    pub fn dtype(&self) -> DType {
        self.facts.dtype
    }

    /// The layers that are adapted when a config names none. Empty means all linear layers.
    pub fn default_targets(&self) -> &[&str] {
        self.facts.default_targets
    }
}

impl LoraModel for Model {
    fn visit(&self, visitor: &mut Visitor<'_>) -> Result<()> {
        self.network.layers().visit(visitor)
    }

    fn visit_mut(&mut self, visitor: &mut VisitorMut<'_>) -> Result<()> {
        self.network.layers_mut().visit_mut(visitor)
    }

    fn conventions(&self) -> Conventions {
        self.facts.conventions.clone()
    }

    crate::__duplicate_if_clone!();
}

impl std::fmt::Debug for Model {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        (formatter.debug_struct("Model"))
            .field("architecture", &self.architecture())
            .field("task", &self.task())
            .finish_non_exhaustive()
    }
}

/// A network of any task that can still be cloned, which a `dyn CausalLm` cannot.
pub(crate) struct Network(Box<dyn Erased>);

impl Network {
    /// `view` shows the model through the trait of its task.
    pub(crate) fn new<M: LoraModel + Clone + Send + Sync + 'static>(model: M, view: fn(&M) -> Task<'_>) -> Self {
        Self(Box::new(WithTask { model, view }))
    }

    pub(crate) fn task(&self) -> Task<'_> {
        self.0.task()
    }

    pub(crate) fn layers(&self) -> &dyn LoraModel {
        self.0.layers()
    }

    pub(crate) fn layers_mut(&mut self) -> &mut dyn LoraModel {
        self.0.layers_mut()
    }
}

impl Clone for Network {
    fn clone(&self) -> Self {
        self.0.duplicate()
    }
}

#[derive(Clone)]
struct WithTask<M> {
    model: M,
    view: fn(&M) -> Task<'_>,
}

trait Erased: Send + Sync {
    fn task(&self) -> Task<'_>;
    fn layers(&self) -> &dyn LoraModel;
    fn layers_mut(&mut self) -> &mut dyn LoraModel;
    fn duplicate(&self) -> Network;
}

impl<M: LoraModel + Clone + Send + Sync + 'static> Erased for WithTask<M> {
    fn task(&self) -> Task<'_> {
        (self.view)(&self.model)
    }

    fn layers(&self) -> &dyn LoraModel {
        &self.model
    }

    fn layers_mut(&mut self) -> &mut dyn LoraModel {
        &mut self.model
    }

    fn duplicate(&self) -> Network {
        Network(Box::new(self.clone()))
    }
}
