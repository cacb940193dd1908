//! A layer's state: frozen weights, the adapters' parts, and which of them are on.

use std::sync::{Arc, OnceLock};

use candle_core::{DType, Tensor};

use super::custom::Custom;
use super::origin::Provenance;
use super::random::Masks;
use super::{Kind, Origin, Part, Slot, Weights};
use crate::error::{Error, Result};
use crate::ops::{Packing, Precision, Weight};

/// An active low-rank update, `scale · (b a x + bias)`.
pub(crate) struct Factors {
    pub(crate) a: Tensor,
    pub(crate) b: Tensor,
    pub(crate) bias: Option<Tensor>,
    pub(crate) scale: f64,
}

/// Which adapter each sequence takes. `None` is the base.
#[derive(Debug)]
pub(crate) struct RowAdapters {
    pub(crate) names: Vec<Option<String>>,
    /// Where the sequences lie in an input that has a row for each token.
    pub(crate) packing: Option<Packing>,
}

/// A linear, convolution, embedding or norm layer with its adapters.
///
/// Cloning copies handles only, and nothing here writes into a tensor, so a change to one clone never reaches another.
#[derive(Debug, Clone)]
pub struct Layer {
    pub(super) kind: Kind,
    pub(super) base: Weights,
    /// Boxed, since users keep layers in enums.
    pub(crate) provenance: Box<Provenance>,
    /// The user's own forward, which stands for `base`.
    pub(super) custom: Option<Custom>,
    /// What an embedding returns. The other kinds follow their input.
    pub(super) output_dtype: DType,
    /// What a head squashes its logits to stay within, or infinity. An `Option` would make users' enums too large for clippy.
    pub(super) cap: f32,
    pub(crate) precision: Precision,
    parts: Vec<Arc<Part>>,
    /// In the order in which they apply, each with its weight.
    pub(super) active: Vec<(Arc<Part>, f64)>,
    /// While these are set, nothing is active.
    pub(super) rows: Option<Arc<RowAdapters>>,
    /// The base is kept beside these, which is why unmerging is exact.
    pub(super) merged: Option<Weights>,
    pub(crate) masks: Masks,
}

impl Layer {
    pub(crate) fn new(kind: Kind, weight: &Tensor, bias: Option<&Tensor>) -> Self {
        Self {
            kind,
            // Detached, so that even a variable of a `VarMap` gets no gradient.
            base: Weights { weight: weight.detach(), bias: bias.map(Tensor::detach) },
            provenance: Box::new(Provenance {
                weight: weight.id(),
                bias: bias.map(Tensor::id),
                is_variable: weight.is_variable(),
                joined: None,
                origin: OnceLock::new(),
            }),
            custom: None,
            output_dtype: if weight.dtype().is_float() { weight.dtype() } else { DType::F32 },
            cap: f32::INFINITY,
            precision: Precision::Exact,
            parts: Vec::new(),
            active: Vec::new(),
            rows: None,
            merged: None,
            masks: Masks::default(),
        }
    }

    pub(crate) fn kind(&self) -> Kind {
        self.kind
    }

    pub(super) fn cap(&self) -> Option<f64> {
        self.cap.is_finite().then_some(self.cap.into())
    }

    pub(crate) fn origin(&self) -> Option<&Origin> {
        self.provenance.origin.get()
    }

    pub(crate) fn base(&self) -> &Weights {
        &self.base
    }

    pub(crate) fn set_output_dtype(&mut self, dtype: DType) {
        self.output_dtype = dtype;
    }

    /// What an active adapter has put in the place of the base's weight or bias.
    pub(super) fn replacement(&self, slot: Slot) -> Option<&Tensor> {
        self.active.iter().find_map(|(part, _)| part.param(slot)).map(|param| param.tensor())
    }

    /// The weight in effect. A low-rank update is in it only once merged.
    pub(crate) fn weight(&self) -> &Tensor {
        match &self.merged {
            Some(merged) => &merged.weight,
            None => self.weight_before_merge(),
        }
    }

    pub(super) fn weight_before_merge(&self) -> &Tensor {
        self.replacement(Slot::Weight).or_else(|| self.tokens()?.grown.as_ref()).unwrap_or(&self.base.weight)
    }

    pub(crate) fn bias(&self) -> Option<&Tensor> {
        match &self.merged {
            Some(merged) => merged.bias.as_ref(),
            None => self.bias_before_merge(),
        }
    }

    pub(super) fn bias_before_merge(&self) -> Option<&Tensor> {
        self.replacement(Slot::Bias).or(self.base.bias.as_ref())
    }

    /// The base weight, which an opaque layer has to work out.
    pub(crate) fn base_weight(&self) -> candle_core::Result<Tensor> {
        match &self.custom {
            Some(Custom::Opaque(opaque)) => Ok(opaque.dense_weight()?.detach()),
            _ => Ok(self.base.weight.clone()),
        }
    }

    /// Refuses a custom layer that does more than apply its weights, before those are used in its stead.
    pub(super) fn check_plain_forward(&self) -> Result<()> {
        if !self.custom.as_ref().is_some_and(Custom::may_do_more) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "this custom layer's forward is not a plain {} of its weight and bias on a test input, which merging, DoRA \
             and training its own tensors rely on; use an unmerged low-rank adapter on it",
            self.kind
        )))
    }

    pub(crate) fn is_quantized(&self) -> bool {
        Weight::of(&self.base.weight).format().is_some() || matches!(self.custom, Some(Custom::Opaque(_)))
    }

    /// The dimensions of the base weight when dense.
    pub(crate) fn base_dims(&self) -> Vec<usize> {
        let weight = &self.base.weight;
        let sizes = match &self.custom {
            Some(Custom::Opaque(opaque)) => Some(opaque.sizes()),
            _ if self.is_quantized() => Weight::of(weight).dims().ok(),
            _ => None,
        };
        sizes.map_or_else(|| weight.dims().to_vec(), |(outputs, inputs)| vec![outputs, inputs])
    }

    /// The dimensions of the weight in effect, which an adapter with its own vocabulary or classes changes.
    pub(crate) fn dims(&self) -> Vec<usize> {
        let mut dims = self.replacement(Slot::Weight).map_or_else(|| self.base_dims(), |weight| weight.dims().to_vec());
        if let Some(tokens) = self.tokens() {
            dims[0] = tokens.vocabulary;
        }
        dims
    }

    /// Whether both base weights are one tensor, as a tied head's and embedding's are.
    pub(crate) fn is_tied_to(&self, other: &Self) -> bool {
        self.storage_id() == other.storage_id() && self.base.weight.layout() == other.base.weight.layout()
    }

    /// Tells apart base weights that do not start at the same place in memory.
    pub(crate) fn storage_id(&self) -> (usize, usize) {
        let (storage, layout) = self.base.weight.storage_and_layout();
        (std::ptr::from_ref(&*storage).addr(), layout.start_offset())
    }

    pub(crate) fn parts(&self) -> impl Iterator<Item = &Part> {
        self.parts.iter().map(|part| &**part)
    }

    pub(crate) fn part(&self, adapter: &str) -> Option<&Part> {
        self.shared_part(adapter).map(|part| &**part)
    }

    pub(super) fn shared_part(&self, adapter: &str) -> Option<&Arc<Part>> {
        self.parts.iter().find(|part| part.adapter.name == adapter)
    }

    pub(crate) fn active_parts(&self) -> impl Iterator<Item = &Part> {
        self.active.iter().map(|(part, _)| &**part)
    }

    pub(super) fn tokens(&self) -> Option<&super::tokens::Tokens> {
        self.active_parts().find_map(|part| part.tokens.as_ref())
    }

    /// Whether an active adapter has anything in this layer.
    pub(crate) fn is_changed(&self) -> bool {
        !self.active.is_empty()
    }

    /// Whether the active adapters keep this layer's weight equal to that of `leader`, which shares it.
    pub(crate) fn stays_tied_to(&self, leader: &Self) -> bool {
        self.active.len() == leader.active.len() && self.active_parts().all(|part| part.role.follows.is_some())
    }

    /// Whether [`factors`](Self::factors) is all that the active adapters do here.
    pub(crate) fn is_only_low_rank(&self) -> bool {
        self.active_parts().flat_map(Part::params).all(|(slot, _)| matches!(slot, Slot::A | Slot::B))
    }

    pub(crate) fn factors(&self) -> Vec<Factors> {
        let factors = |(part, weight): &(Arc<Part>, f64)| {
            let update = part.update.as_ref()?;
            let bias = update.bias.as_ref().map(|bias| bias.frozen.clone());
            Some(Factors { a: update.a.frozen.clone(), b: update.b.frozen.clone(), bias, scale: weight * update.scale })
        };
        self.active.iter().filter_map(factors).collect()
    }

    /// Adds a part, switched off.
    pub(crate) fn add(&mut self, part: Part) {
        self.parts.push(Arc::new(part));
    }

    pub(crate) fn remove(&mut self, adapter: &str) {
        self.parts.retain(|part| part.adapter.name != adapter);
        self.active.retain(|(part, _)| part.adapter.name != adapter);
    }

    /// Switches on just these adapters, unmerged.
    pub(crate) fn activate(&mut self, adapters: &[(&str, f64)]) -> Result<()> {
        let find = |&(name, weight): &(&str, f64)| {
            self.parts.iter().find(|part| part.adapter.name == name).map(|part| (Arc::clone(part), weight))
        };
        let active: Vec<_> = adapters.iter().filter_map(find).collect();
        for slot in [Slot::Weight, Slot::Bias, Slot::Tokens] {
            let mut owners = active.iter().filter(|(part, _)| part.param(slot).is_some());
            if let (Some((first, _)), Some((second, _))) = (owners.next(), owners.next()) {
                return Err(Error::invalid(format!(
                    "the adapters {:?} and {:?} each bring their own {}; use one of them at a time",
                    first.adapter.name,
                    second.adapter.name,
                    slot.suffix(self.kind)
                )));
            }
        }
        if let Some(pair) = active.windows(2).find(|pair| pair[0].0.rows != pair[1].0.rows) {
            let (first, second) = (&pair[0].0, &pair[1].0);
            return Err(Error::invalid(format!(
                "the adapter {:?} is for {} rows and {:?} for {}; use one of them at a time",
                first.adapter.name, first.rows, second.adapter.name, second.rows
            )));
        }
        (self.active, self.rows, self.merged) = (active, None, None);
        Ok(())
    }

    /// Gives each row its own adapter, unmerged.
    pub(crate) fn activate_by_row(&mut self, rows: &Arc<RowAdapters>) -> Result<()> {
        let parts = || rows.names.iter().map(|name| self.part(name.as_deref()?));
        let mut outputs = parts().map(|part| part.map_or_else(|| self.base_dims()[0], |part| part.rows));
        let first = outputs.next();
        if let Some((first, other)) = first.zip(outputs.find(|&other| Some(other) != first))
            && self.kind == Kind::Linear
        {
            return Err(Error::invalid(format!(
                "these adapters give {first} and {other} outputs, so they cannot share a batch; run them apart"
            )));
        }
        let is_used = parts().any(|part| part.is_some());
        (self.active, self.rows, self.merged) = (Vec::new(), is_used.then(|| Arc::clone(rows)), None);
        Ok(())
    }
}
