//! What a model's paths do not tell.

use std::fmt;
use std::sync::Arc;

use super::heads::{CLASSIFIER_HEADS, OUTPUT_HEAD};

type Respell = dyn Fn(&str) -> Option<String> + Send + Sync;

/// Facts about a model that injecting, loading and saving need beside its layers' paths.
///
/// The default goes by transformers' names: a top-level `lm_head` is the output head, and a top-level `classifier` or
/// `score` is a head that is trained whole under `all-linear`, or if it may not be the checkpoint's. Under [`with_checkpoint_names`](crate::with_checkpoint_names), an
/// output head of another name is recognised by its tie to an embedding, or by having that table's shape.
#[derive(Clone)]
#[must_use]
pub struct Conventions {
    heads: Vec<(String, Head)>,
    /// Whether a layer that looks like an output head may be taken for one.
    pub(super) guesses_head: bool,
    aliases: Vec<Arc<Respell>>,
    pub(crate) fan_in_fan_out: bool,
    pub(crate) default_targets: Vec<String>,
    pub(crate) base_model: Option<String>,
    pub(crate) task_type: Option<String>,
    pub(crate) labels: Vec<String>,
    /// The modules that the forward pass never runs.
    pub(crate) unused: Vec<String>,
    /// The names of modules that the checkpoint has for other inputs. The model may hold them or not.
    pub(crate) towers: Vec<String>,
}

/// When a head is trained whole.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Head {
    Frozen,
    /// With `all-linear` too.
    TrainedIfNew,
    Trained,
}

impl Conventions {
    /// Conventions that assume nothing, not even a head.
    pub fn empty() -> Self {
        Self {
            heads: Vec::new(),
            guesses_head: false,
            aliases: Vec::new(),
            fan_in_fan_out: false,
            default_targets: Vec::new(),
            base_model: None,
            task_type: None,
            labels: Vec::new(),
            unused: Vec::new(),
            towers: Vec::new(),
        }
    }

    /// Names a language model's output layer, which `all-linear` leaves out.
    pub fn output_head(self, path: impl Into<String>) -> Self {
        Self { guesses_head: false, ..self.head(path, Head::Frozen) }
    }

    /// Names a layer, or a module of layers, that every new adapter trains and saves whole. There may be several.
    pub fn classifier_head(self, path: impl Into<String>) -> Self {
        self.head(path, Head::Trained)
    }

    fn head(mut self, path: impl Into<String>, head: Head) -> Self {
        self.heads.insert(0, (path.into(), head));
        self
    }

    /// Adds another spelling of paths, which targets and adapter files may use. Saved adapters use the model's own.
    pub fn alias(mut self, respell: impl Fn(&str) -> Option<String> + Send + Sync + 'static) -> Self {
        self.aliases.push(Arc::new(respell));
        self
    }

    /// Says that transformers stores the linear weights, other than a head's, as `[in, out]`.
    pub fn fan_in_fan_out(mut self, on: bool) -> Self {
        self.fan_in_fan_out = on;
        self
    }

    /// The targets of a config that names none. Without any, they are `all-linear`.
    pub fn default_targets(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.default_targets = names.into_iter().map(|name| name.as_ref().to_owned()).collect();
        self
    }

    /// The hub id or folder that saved adapters name as their base.
    pub fn base_model(mut self, id: impl Into<String>) -> Self {
        self.base_model = Some(id.into());
        self
    }

    /// PEFT's `task_type` for saved adapters, such as `CAUSAL_LM`.
    pub fn task_type(mut self, task: impl Into<String>) -> Self {
        self.task_type = Some(task.into());
        self
    }

    /// The names of a classifier's classes, which are saved with its adapters.
    pub fn labels(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.labels = names.into_iter().map(|name| name.as_ref().to_owned()).collect();
        self
    }

    /// The tower in which a tensor or a layer of this name lies.
    pub(crate) fn tower_of<'a>(&self, name: &'a str) -> Option<&'a str> {
        name.split('.').find(|part| self.towers.iter().any(|tower| tower == part))
    }

    /// Whether some head is trained whole by every adapter.
    pub(crate) fn has_classifier(&self) -> bool {
        self.heads.iter().any(|(_, head)| *head == Head::Trained)
    }

    /// The head that holds the layer at `path`.
    pub(super) fn head_of(&self, path: &str) -> Option<(&str, Head)> {
        let holds = |head: &str| path.strip_prefix(head).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        self.heads.iter().find(|(name, _)| holds(name)).map(|(name, head)| (name.as_str(), *head))
    }

    pub(super) fn spellings(&self, path: &str) -> impl Iterator<Item = String> {
        self.aliases.iter().filter_map(move |respell| respell(path)).filter(move |other| other != path)
    }
}

impl Default for Conventions {
    fn default() -> Self {
        let guessed = Self { guesses_head: true, ..Self::empty().output_head(OUTPUT_HEAD) };
        CLASSIFIER_HEADS.into_iter().fold(guessed, |guessed, head| guessed.head(head, Head::TrainedIfNew))
    }
}

impl fmt::Debug for Conventions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Conventions")
            .field("heads", &self.heads)
            .field("default_targets", &self.default_targets)
            .field("base_model", &self.base_model)
            .field("task_type", &self.task_type)
            .finish_non_exhaustive()
    }
}
