//! What one adapter holds in one layer.

use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{Tensor, TensorId};

use super::Kind;
use super::param::Param;
use super::reading::Readers;
use super::tokens::Tokens;
use crate::config::{LoraConfig, Usage};

/// What the parts of one adapter have in common.
#[derive(Debug)]
pub(crate) struct Adapter {
    pub(crate) name: String,
    pub(crate) config: LoraConfig,
    /// Like the tensors, it is shared by clones, and training changes it.
    usage: Mutex<Usage>,
}

impl Adapter {
    pub(crate) fn new(name: &str, config: LoraConfig) -> Self {
        Self { name: name.to_owned(), config, usage: Mutex::default() }
    }

    pub(crate) fn usage(&self) -> Usage {
        self.usage.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(crate) fn set_usage(&self, usage: &Usage) {
        self.usage.lock().unwrap_or_else(PoisonError::into_inner).clone_from(usage);
    }
}

/// The tensors that a part can hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Slot {
    A,
    B,
    BiasOfB,
    Magnitude,
    /// In the place of the base's weight.
    Weight,
    /// In the place of the base's bias.
    Bias,
    /// In the place of some rows of the base's weight.
    Tokens,
}

impl Slot {
    pub(crate) const ALL: [Self; 7] =
        [Self::A, Self::B, Self::BiasOfB, Self::Magnitude, Self::Weight, Self::Bias, Self::Tokens];

    /// PEFT's name for it.
    pub(crate) fn suffix(self, kind: Kind) -> &'static str {
        match (self, kind) {
            (Self::A, Kind::Embedding) => "lora_embedding_A",
            (Self::B, Kind::Embedding) => "lora_embedding_B",
            (Self::A, _) => "lora_A.weight",
            (Self::B, _) => "lora_B.weight",
            (Self::BiasOfB, _) => "lora_B.bias",
            (Self::Magnitude, _) => "lora_magnitude_vector",
            (Self::Weight, _) => "weight",
            (Self::Bias, _) => "bias",
            (Self::Tokens, _) => "token_adapter.trainable_tokens_delta",
        }
    }

    /// PEFT's key for it, in a layer that may also have an update, or trained tokens.
    pub(crate) fn key(self, path: &str, kind: Kind, [has_update, has_tokens]: [bool; 2]) -> String {
        let wrapper = match self {
            Self::Weight | Self::Bias if has_update => "base_layer.",
            Self::Weight | Self::Bias if has_tokens => "token_adapter.base_layer.",
            _ => "",
        };
        let dot = if path.is_empty() { "" } else { "." };
        format!("{path}{dot}{wrapper}{}", self.suffix(kind))
    }

    /// Its shape in PEFT's layout, beside a weight of `dims`. `rank` is that of `A` and `B`, or the number of tokens.
    pub(crate) fn dims(self, kind: Kind, dims: &[usize], rank: usize) -> Vec<usize> {
        let kernel = dims.get(2..).unwrap_or_default();
        let (ones, rank) = (vec![1; kernel.len()], rank * kind.experts());
        match self {
            Self::Weight => dims.to_vec(),
            Self::Tokens => vec![rank, dims[1]],
            Self::Bias | Self::BiasOfB => vec![dims[0]],
            Self::A => [&[rank, kind.sizes(dims).1], kernel].concat(),
            Self::B => [&[kind.sizes(dims).0, rank / kind.groups()], &ones[..]].concat(),
            Self::Magnitude if kernel.is_empty() => vec![kind.sizes(dims).0],
            Self::Magnitude => [&[1, dims[0]], &ones[..]].concat(),
        }
    }
}

/// What a config asks of one layer.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Role {
    /// The rank and alpha of an update.
    pub(crate) low_rank: Option<(usize, f64)>,
    pub(crate) trains_weight: bool,
    pub(crate) trains_bias: bool,
    /// Which of the config's lists of tokens has the rows that are trained.
    pub(crate) tokens: Option<usize>,
    /// The position of a layer with the same base weight, whose tensors this one shares.
    pub(crate) follows: Option<usize>,
}

impl Role {
    /// The tensors that are trained in this role.
    pub(crate) fn slots(self, config: &LoraConfig) -> impl Iterator<Item = Slot> {
        Slot::ALL.into_iter().filter(move |slot| match slot {
            Slot::A | Slot::B => self.low_rank.is_some(),
            Slot::BiasOfB => self.low_rank.is_some() && config.lora_bias,
            Slot::Magnitude => self.low_rank.is_some() && config.dora,
            Slot::Weight => self.trains_weight,
            Slot::Bias => self.trains_bias,
            Slot::Tokens => self.tokens.is_some(),
        })
    }

    pub(crate) fn token_ids(self, config: &LoraConfig) -> &[u32] {
        self.tokens.map_or(&[], |list| &config.trainable_tokens[list].1)
    }
}

/// `scale · (B A x + bias)`, and DoRA's rescaling.
#[derive(Debug)]
pub(crate) struct Update {
    pub(super) a: Param,
    pub(super) b: Param,
    pub(super) bias: Option<Param>,
    pub(super) dora: Option<Dora>,
    pub(crate) scale: f64,
    /// Sets this update's dropout masks apart from those of other layers.
    pub(super) salt: u64,
}

#[derive(Debug)]
pub(super) struct Dora {
    pub(super) magnitude: Param,
    /// The squared row norms of the weight that the adapter was made for, and that weight's id.
    pub(super) squares: (TensorId, Tensor),
    /// Norms that are held still while finite differences are taken, since no gradient flows through them.
    pub(super) pinned: Mutex<Option<Tensor>>,
}

/// What one adapter holds in one layer.
#[derive(Debug)]
pub(crate) struct Part {
    pub(crate) adapter: Arc<Adapter>,
    pub(crate) role: Role,
    pub(crate) update: Option<Update>,
    pub(super) weight: Option<Param>,
    pub(super) bias: Option<Param>,
    pub(super) tokens: Option<Tokens>,
    /// The first dimension of the weight that it was made for.
    pub(super) rows: usize,
    /// Those who took the layer's weight, which lacks this part's update.
    pub(crate) readers: Readers,
}

impl Part {
    pub(crate) fn param(&self, slot: Slot) -> Option<&Param> {
        match slot {
            Slot::A => Some(&self.update.as_ref()?.a),
            Slot::B => Some(&self.update.as_ref()?.b),
            Slot::BiasOfB => self.update.as_ref()?.bias.as_ref(),
            Slot::Magnitude => Some(&self.update.as_ref()?.dora.as_ref()?.magnitude),
            Slot::Weight => self.weight.as_ref(),
            Slot::Bias => self.bias.as_ref(),
            Slot::Tokens => Some(&self.tokens.as_ref()?.rows),
        }
    }

    pub(crate) fn params(&self) -> impl Iterator<Item = (Slot, &Param)> {
        Slot::ALL.into_iter().filter_map(|slot| Some((slot, self.param(slot)?)))
    }

    /// PEFT's key for a tensor of this part, without the `base_model.model.` in front.
    pub(crate) fn key(&self, path: &str, kind: Kind, slot: Slot) -> String {
        slot.key(path, kind, [self.update.is_some(), self.tokens.is_some()])
    }
}
