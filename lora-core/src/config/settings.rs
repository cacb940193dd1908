//! The settings of an adapter, and their builder.

use crate::error::{Error, Result};

/// The alpha of new adapters. It does not follow the rank, so that one rate serves all ranks.
pub(crate) const USUAL_ALPHA: f64 = 32.0;
/// Far above any rank in use, and low enough that a mistyped one is not allocated.
const MAX_RANK: usize = 8192;
/// Each name or pattern is tried on each layer, so their number is bounded.
const MAX_NAMES: usize = 65_536;
const MAX_PATTERNS: usize = 8192;

/// Which of the base model's biases an adapter trains: PEFT's `bias`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum BiasMode {
    /// None of them.
    #[default]
    None,
    /// Those of the adapted layers.
    LoraOnly,
    /// Those of every layer and norm.
    All,
}

/// How a new adapter's `A` is drawn. `B` starts at zero, so the model's output does not change.
///
/// On an embedding the roles are swapped, as in PEFT: `A` is zero and `B` is standard normal.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoraInit {
    /// Uniform within ±1/√(inputs).
    #[default]
    KaimingUniform,
    /// Normal, with a standard deviation of 1/rank.
    Gaussian,
}

/// A set of layers, in either of PEFT's two notations.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Names {
    /// Whole paths, or their ends after a dot.
    List(Vec<String>),
    /// A regex for the whole path.
    Regex(String),
}

impl Names {
    pub(crate) const ALL_LINEAR: &str = "all-linear";

    pub(crate) fn is_all_linear(entry: &str) -> bool {
        entry.eq_ignore_ascii_case(Self::ALL_LINEAR)
    }
}

/// The layers in which some tokens' rows are trained.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum TokenPlace {
    /// All that have a row for each token. Injecting turns it into the others, which PEFT knows.
    Everywhere,
    /// The embedding of the input, and what is tied to it.
    Input,
    Layer(String),
}

/// The settings of an adapter. An adapted layer computes `W x + b + (alpha / rank) · B A dropout(x)`.
///
/// The methods follow PEFT's `LoraConfig`. Values are checked when the config is used.
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct LoraConfig {
    pub(crate) rank: usize,
    pub(crate) alpha: f64,
    pub(crate) dropout: Option<f32>,
    pub(crate) targets: Option<Names>,
    pub(crate) target_parameters: Vec<String>,
    pub(crate) exclude: Option<Names>,
    pub(crate) layers_to_transform: Vec<usize>,
    pub(crate) layers_pattern: Vec<String>,
    pub(crate) rank_pattern: Vec<(String, usize)>,
    pub(crate) alpha_pattern: Vec<(String, f64)>,
    pub(crate) rslora: bool,
    pub(crate) dora: bool,
    pub(crate) bias: BiasMode,
    pub(crate) lora_bias: bool,
    pub(crate) modules_to_save: Vec<String>,
    pub(crate) trainable_tokens: Vec<(TokenPlace, Vec<u32>)>,
    pub(crate) ensure_weight_tying: bool,
    pub(crate) init: LoraInit,
    pub(crate) fan_in_fan_out: bool,
    pub(crate) seed: u64,
    pub(crate) base_model: Option<String>,
    pub(crate) task_type: Option<String>,
    pub(crate) labels: Vec<String>,
}

impl LoraConfig {
    pub(crate) fn has_all_linear(&self) -> bool {
        matches!(&self.targets, Some(Names::List(names)) if names.iter().any(|name| Names::is_all_linear(name)))
    }

    /// A config for the model's default targets, which unless it says otherwise are all its linear layers but the head.
    pub const fn new(rank: usize, alpha: f64, dropout: Option<f32>) -> Self {
        Self {
            rank,
            alpha,
            dropout,
            targets: None,
            target_parameters: Vec::new(),
            exclude: None,
            layers_to_transform: Vec::new(),
            layers_pattern: Vec::new(),
            rank_pattern: Vec::new(),
            alpha_pattern: Vec::new(),
            rslora: false,
            dora: false,
            bias: BiasMode::None,
            lora_bias: false,
            modules_to_save: Vec::new(),
            trainable_tokens: Vec::new(),
            ensure_weight_tying: false,
            init: LoraInit::KaimingUniform,
            fan_in_fan_out: false,
            seed: 0,
            base_model: None,
            task_type: None,
            labels: Vec::new(),
        }
    }

    /// Adapts the layers whose path is one of `names`, or ends in a dot and one of them.
    ///
    /// The name `all-linear` stands for every linear layer but the head.
    pub fn targets(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.targets = Some(Names::List(strings(names)));
        self
    }

    /// Adapts the layers whose whole path matches `regex`. Look-around works, as in Python.
    pub fn target_regex(mut self, regex: impl Into<String>) -> Self {
        self.targets = Some(Names::Regex(regex.into()));
        self
    }

    /// Adapts every linear layer but the head. A classifier's head is trained whole instead.
    pub fn all_linear(self) -> Self {
        self.targets([Names::ALL_LINEAR])
    }

    /// Leaves out the layers that `names` match, even if they are targets.
    pub fn exclude_modules(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.exclude = Some(Names::List(strings(names)));
        self
    }

    /// Leaves out the layers whose whole path matches `regex`, even if they are targets.
    pub fn exclude_regex(mut self, regex: impl Into<String>) -> Self {
        self.exclude = Some(Names::Regex(regex.into()));
        self
    }

    /// Adapts targets only in the blocks with these indices, such as the 3 of `model.layers.3.mlp.up_proj`.
    pub fn layers_to_transform(mut self, indices: impl IntoIterator<Item = usize>) -> Self {
        self.layers_to_transform = indices.into_iter().collect();
        self
    }

    /// Names the lists of blocks that [`layers_to_transform`](Self::layers_to_transform) counts in, such as `layers`.
    /// By default it reads the first index in a path.
    pub fn layers_pattern(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.layers_pattern = strings(names);
        self
    }

    /// Gives some layers another rank. Each pattern is a regex for the path or its end after a dot; the first match wins.
    pub fn rank_pattern(mut self, ranks: impl IntoIterator<Item = (impl AsRef<str>, usize)>) -> Self {
        self.rank_pattern = ranks.into_iter().map(|(pattern, rank)| (pattern.as_ref().to_owned(), rank)).collect();
        self
    }

    /// Gives some layers another alpha. It matches like [`rank_pattern`](Self::rank_pattern), and independently of it.
    pub fn alpha_pattern(mut self, alphas: impl IntoIterator<Item = (impl AsRef<str>, f64)>) -> Self {
        self.alpha_pattern = alphas.into_iter().map(|(pattern, alpha)| (pattern.as_ref().to_owned(), alpha)).collect();
        self
    }

    /// Scales the update by `alpha / √rank` instead of `alpha / rank` (rank-stabilised LoRA).
    pub fn rslora(mut self, on: bool) -> Self {
        self.rslora = on;
        self
    }

    /// Also learns the length of each output's row of weights (weight-decomposed LoRA).
    pub fn dora(mut self, on: bool) -> Self {
        self.dora = on;
        self
    }

    /// Trains copies of the base model's biases.
    pub fn bias(mut self, mode: BiasMode) -> Self {
        self.bias = mode;
        self
    }

    /// Gives `B` a bias of its own.
    pub fn lora_bias(mut self, on: bool) -> Self {
        self.lora_bias = on;
        self
    }

    /// Trains and saves whole copies of these layers or norms, or of all those inside these modules.
    pub fn modules_to_save(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.modules_to_save = strings(names);
        self
    }

    /// Trains the rows of these tokens in the embedding and the output head, tied or not: PEFT's
    /// `trainable_token_indices`. Ids that follow the last row add rows, which start as the mean of the others.
    pub fn trainable_tokens(mut self, ids: impl IntoIterator<Item = u32>) -> Self {
        let ids = Vec::from_iter(ids);
        self.trainable_tokens = Vec::from_iter((!ids.is_empty()).then_some((TokenPlace::Everywhere, ids)));
        self
    }

    /// Keeps a tied embedding and head equal: if either is a target or a saved module, both share its tensors.
    pub fn ensure_weight_tying(mut self, on: bool) -> Self {
        self.ensure_weight_tying = on;
        self
    }

    /// Chooses how `A` is drawn.
    pub fn init(mut self, init: LoraInit) -> Self {
        self.init = init;
        self
    }

    /// Records that transformers stores the linear weights as `[in, out]`, as in its `Conv1D`.
    ///
    /// Build such a layer from the transposed view, `Linear::new(weight.t()?, bias)`. `A` and `B` keep their shapes.
    pub fn fan_in_fan_out(mut self, on: bool) -> Self {
        self.fan_in_fan_out = on;
        self
    }

    /// Fixes the initial values and the dropout masks. The default is 0.
    ///
    /// A layer's values depend on the seed and its own path, not on which other layers are adapted.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Records the hub id or folder of the base model, so that the saved adapter can find it.
    pub fn base_model(mut self, id: impl Into<String>) -> Self {
        self.base_model = Some(id.into());
        self
    }

    /// Records PEFT's `task_type`, such as `CAUSAL_LM`.
    pub fn task_type(mut self, task: impl Into<String>) -> Self {
        self.task_type = Some(task.into());
        self
    }

    /// Records the names of a classifier's classes, in the order of its outputs.
    pub fn labels(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.labels = strings(names);
        self
    }

    /// Leaves out the layer at `path` too.
    pub(crate) fn also_exclude(&mut self, path: &str) {
        match self.exclude.get_or_insert(Names::List(Vec::new())) {
            Names::List(names) => names.push(path.to_owned()),
            Names::Regex(regex) => *regex = format!("(?:{regex})|{}", fancy_regex::escape(path)),
        }
    }

    pub(crate) fn scale(&self, rank: usize, alpha: f64) -> f64 {
        alpha / if self.rslora { (rank as f64).sqrt() } else { rank as f64 }
    }

    fn check_lengths(&self) -> Result<()> {
        let names = |names: &Option<Names>| if let Some(Names::List(names)) = names { names.len() } else { 0 };
        let lengths = [
            ("target_modules", names(&self.targets), MAX_NAMES),
            ("target_parameters", self.target_parameters.len(), MAX_NAMES),
            ("trainable_token_indices", self.trainable_tokens.len(), MAX_PATTERNS),
            ("exclude_modules", names(&self.exclude), MAX_NAMES),
            ("modules_to_save", self.modules_to_save.len(), MAX_NAMES),
            ("layers_to_transform", self.layers_to_transform.len(), MAX_NAMES),
            ("layers_pattern", self.layers_pattern.len(), MAX_PATTERNS),
            ("rank_pattern", self.rank_pattern.len(), MAX_PATTERNS),
            ("alpha_pattern", self.alpha_pattern.len(), MAX_PATTERNS),
        ];
        match lengths.into_iter().find(|(_, length, limit)| length > limit) {
            Some((setting, length, limit)) => {
                Err(Error::invalid(format!("{setting} has {length} entries; the limit is {limit}")))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        self.check_lengths()?;
        let named = |pattern: &str| format!(" for {pattern:?}");
        let ranks = self.rank_pattern.iter().map(|(pattern, rank)| (named(pattern), *rank));
        for (place, rank) in [(String::new(), self.rank)].into_iter().chain(ranks) {
            if !(1..=MAX_RANK).contains(&rank) {
                return Err(Error::invalid(format!("rank {rank}{place} is not between 1 and {MAX_RANK}")));
            }
        }
        let alphas = self.alpha_pattern.iter().map(|(pattern, alpha)| (named(pattern), *alpha));
        for (place, alpha) in [(String::new(), self.alpha)].into_iter().chain(alphas) {
            if !(alpha as f32).is_finite() {
                return Err(Error::invalid(format!("alpha {alpha:e}{place} is not a finite f32")));
            }
        }
        if let Some(dropout) = self.dropout.filter(|dropout| !(0.0..1.0).contains(dropout)) {
            return Err(Error::invalid(format!("dropout {dropout} must be at least 0 and below 1")));
        }
        for (_, ids) in &self.trainable_tokens {
            let mut seen = std::collections::HashSet::new();
            if let Some(id) = ids.iter().find(|&id| !seen.insert(id)) {
                return Err(Error::invalid(format!("trainable_token_indices has {id} twice; list it once")));
            }
        }
        if self.dora && self.lora_bias {
            return Err(Error::invalid("DoRA and lora_bias cannot be used together; turn one off"));
        }
        if matches!(self.targets, Some(Names::Regex(_))) && !self.layers_to_transform.is_empty() {
            return Err(Error::invalid("layers_to_transform needs a list of targets; put the indices in the regex"));
        }
        if !self.layers_pattern.is_empty() && self.layers_to_transform.is_empty() {
            return Err(Error::invalid("layers_pattern does nothing without layers_to_transform; set both or neither"));
        }
        Ok(())
    }
}

fn strings(names: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    names.into_iter().map(|name| name.as_ref().to_owned()).collect()
}
