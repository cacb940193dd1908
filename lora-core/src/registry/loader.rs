//! What an architecture builds its model from: weights and settings. Each task adds its head and its last call.

use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::Tensor;
use candle_nn::VarBuilder;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::checkpoint::{Checkpoint, LoadOptions};
use crate::config::TaskName;
use crate::error::Result;
use crate::model::{self, Conventions, LoraOps, Reads};
use crate::network::{Facts, GgufLayer, GgufLayout, Model, Network};
use crate::setting::TASK;

/// What an architecture declares about the models that it loads.
#[derive(Debug, Clone, Copy)]
pub(super) struct Declared {
    pub(super) default_targets: fn() -> &'static [&'static str],
    pub(super) tensor_name: fn(&str) -> String,
    pub(super) conventions: fn(Conventions) -> Conventions,
}

/// One load of one checkpoint, as [`Architecture::load`](super::Architecture::load) sees it.
#[derive(Debug)]
pub struct Loader {
    pub(crate) architecture: String,
    declared: Declared,
    checkpoint: Checkpoint,
    pub(crate) options: LoadOptions,
    transposed: Option<fn(&str) -> bool>,
    gguf: Option<GgufLayout>,
    /// The modules that train whole and the classes, as a task's head declares them.
    pub(crate) head: Conventions,
    /// For the first weights of a new head.
    pub(crate) rng: ChaCha8Rng,
    pub(crate) reads: Reads,
    has_dropout: AtomicBool,
    keeps_stored_names: bool,
    why_no_vision: Option<String>,
}

impl Loader {
    pub(super) fn new(architecture: &str, declared: Declared, checkpoint: Checkpoint, options: LoadOptions) -> Self {
        let (architecture, rng) = (architecture.to_owned(), ChaCha8Rng::seed_from_u64(options.seed));
        let (head, (transposed, gguf, reads, has_dropout, keeps_stored_names)) =
            (Conventions::empty(), Default::default());
        Self {
            architecture,
            declared,
            checkpoint,
            options,
            transposed,
            gguf,
            head,
            rng,
            reads,
            has_dropout,
            keeps_stored_names,
            why_no_vision: None,
        }
    }

    /// The checkpoint, with its tensors named by [`Architecture::tensor_name`](super::Architecture::tensor_name).
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// The weights, for candle's layer constructors. Layers are named as by [`crate::with_checkpoint_names`].
    ///
    /// What `candle_nn::linear` and `candle_nn::embedding` get from it may be 16 bits wide, or quantised, whatever the
    /// type of the arithmetic. Such layers must be in fields that `#[replace_layer_fields]` converts.
    pub fn var_builder(&self) -> VarBuilder<'static> {
        self.reads.recording(&self.checkpoint.var_builder(&self.options, self.transposed.unwrap_or(|_| false)))
    }

    /// Like [`var_builder`](Self::var_builder), for checkpoints that store some linear weights as `[in, out]`.
    /// `is_transposed` picks those by tensor name; they are then loaded, adapted and merged as usual.
    pub fn transposing_var_builder(&mut self, is_transposed: fn(&str) -> bool) -> VarBuilder<'static> {
        self.transposed = Some(is_transposed);
        self.var_builder()
    }

    /// Like [`var_builder`](Self::var_builder), for the tensors below `prefix`, which the layers' paths then lack.
    ///
    /// transformers names a model that has no head so, and PEFT the layers of an embedder's adapter.
    pub fn var_builder_within(&mut self, prefix: &'static str) -> VarBuilder<'static> {
        self.head = self.head.clone().alias(move |path| Some(format!("{prefix}.{path}")));
        let whole = self.checkpoint.var_builder(&self.options, self.transposed.unwrap_or(|_| false));
        self.reads.recording(&whole.rename_f(move |name| format!("{prefix}.{name}")))
    }

    /// Like [`var_builder`](Self::var_builder), for a module that is stored as `stored` and that transformers now holds
    /// as `path`. The builder starts there. For merging, the stored names must be [aliases](Conventions::alias).
    pub fn var_builder_moved(&self, stored: &'static str, path: &'static str) -> VarBuilder<'static> {
        let whole = self.checkpoint.var_builder(&self.options, self.transposed.unwrap_or(|_| false));
        self.reads.recording(&whole.rename_f(move |name| name.replacen(path, stored, 1))).pp(path)
    }

    /// Like [`var_builder`](Self::var_builder), for weights that stay frozen outside any layer, and so get no warning.
    pub fn frozen_var_builder(&self) -> VarBuilder<'static> {
        self.checkpoint.var_builder(&self.options, |_| false)
    }

    /// Names the modules for images or audio that the checkpoint has, connectors included.
    ///
    /// They take an adapter only if a target names them or a layer that only they have. For one that the model does not
    /// hold, a loaded adapter's tensors are left out with a warning.
    pub fn towers(&mut self, names: impl IntoIterator<Item = impl Into<String>>) {
        self.head.towers.extend(names.into_iter().map(Into::into));
    }

    /// Whether the model may be shown images. If not, it need not hold its tower.
    pub fn wants_vision(&self) -> bool {
        !self.options.is_text_only
    }

    /// Says why the model holds no tower although the checkpoint has one. That becomes the error when an image comes.
    pub fn without_vision(&mut self, why: impl std::fmt::Display) {
        self.why_no_vision = Some(why.to_string());
    }

    /// Has a merged model keep the checkpoint's own names of tensors, and not take those of
    /// [`Architecture::tensor_name`](super::Architecture::tensor_name).
    pub fn keep_stored_names(&mut self) {
        self.keeps_stored_names = true;
    }

    /// Names a module that the model holds only because PEFT may adapt it, and that no forward pass runs.
    pub fn unused(&mut self, path: impl Into<String>) {
        self.head.unused.push(path.into());
    }

    /// The probability of dropout that the config has under `key`, for [`Pass::dropout`](crate::Pass::dropout).
    /// It is 0 without [`LoadOptions::base_dropout`].
    pub fn dropout(&self, key: &str, default: f64) -> Result<f64> {
        if !self.options.base_dropout {
            return Ok(0.0);
        }
        let probability = self.checkpoint.setting(key)?.unwrap_or(default);
        if !(0.0..1.0).contains(&probability) {
            return Err(self.checkpoint.setting_error(key, format!("is {probability}, but must be from 0 to below 1")));
        }
        self.has_dropout.fetch_or(probability > 0.0, Ordering::Relaxed);
        Ok(probability)
    }

    /// Says what llama.cpp calls this model's settings and layers, so that it can be exported as GGUF.
    pub fn gguf(&mut self, layout: GgufLayout) {
        self.gguf = Some(layout);
    }

    /// The small tensors that llama.cpp needs beside the layers.
    fn parameters(&self, layout: &GgufLayout) -> Result<Vec<(GgufLayer, Tensor)>> {
        let names = self.checkpoint.names().filter(|_| !self.options.shapes_only);
        let placed = names.filter_map(|name| Some((layout.place_of_parameter(name)?, name)));
        placed.map(|(place, name)| Ok((place, self.checkpoint.tensor(name)?))).collect()
    }

    pub(crate) fn finish(
        &self,
        mut network: Network,
        conventions: Conventions,
        task: Option<TaskName>,
    ) -> Result<Model> {
        if let Some(asked) = self.options.task.filter(|&asked| Some(asked) != task) {
            let (id, own) = (&self.architecture, network.task());
            return Err(self
                .checkpoint
                .error(format!("the architecture {id:?} does {own}, and has no {TASK} {asked}")));
        }
        let declared = self.declared;
        let default_targets = (declared.default_targets)();
        let mut conventions = conventions.base_model(self.checkpoint.name()).fan_in_fan_out(self.transposed.is_some());
        conventions.towers.clone_from(&self.head.towers);
        if !default_targets.is_empty() {
            conventions = conventions.default_targets(default_targets.iter().copied());
        }
        model::name_layers(network.layers(), &self.reads)?;
        model::set_embedding_dtype(network.layers_mut(), self.options.dtype)?;
        network.layers_mut().set_precision(self.options.precision)?;
        // The classes are those of the head, whatever else the architecture adds.
        let conventions = (declared.conventions)(conventions).labels(&self.head.labels);
        let facts = Facts {
            architecture: self.architecture.clone(),
            task,
            usage: self
                .checkpoint
                .usage()
                .filter(|usage| usage.task.as_deref() == task.filter(|&it| it != TaskName::Classify).map(|it| it.0))
                .unwrap_or_default(),
            has_dropout: self.has_dropout.load(Ordering::Relaxed),
            gguf: self.gguf.clone(),
            device: self.options.device.clone(),
            dtype: self.options.dtype,
            default_targets,
            conventions,
            tensor_name: declared.tensor_name,
            keeps_stored_names: self.keeps_stored_names,
            parameters: self.gguf.as_ref().map(|layout| self.parameters(layout)).transpose()?.unwrap_or_default(),
            experts_per_token: self.checkpoint.setting("num_experts_per_tok").ok().flatten().unwrap_or(1),
            transposed: self.transposed.unwrap_or(|_| false),
            image_features: Default::default(),
            why_no_vision: self.why_no_vision.clone(),
        };
        Ok(Model::new(network, facts))
    }
}
