//! Reads a layer's weights from a base and from its fine-tuned copy, and takes their difference.

use std::collections::BTreeSet;

use candle_core::{DType, Device, Tensor};

use super::factors::squares;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::layers::Kind;
use crate::model::NamedLayer;
use crate::network::Model;
use crate::terminal::quoted;

/// Large tensors are widened to f32 this many rows at a time.
const ROWS_AT_ONCE: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Base,
    Tuned,
}

pub(super) struct Checkpoints {
    /// Under the names that the model asks for.
    base: Checkpoint,
    tuned: Checkpoint,
    transposed: fn(&str) -> bool,
    /// The tuned tensors that belong to a layer.
    read: BTreeSet<String>,
}

impl Checkpoints {
    pub(super) fn new(base: &Checkpoint, tuned: &Checkpoint, model: &Model) -> Result<Self> {
        let facts = model.facts();
        let (base, tuned) = (base.renamed(facts.tensor_name)?, tuned.renamed(facts.tensor_name)?);
        Ok(Self { base, tuned, transposed: facts.transposed, read: BTreeSet::new() })
    }

    /// The `weight` or the `bias` as the layer holds it, in its stored type, if that side has one under the layer's name.
    pub(super) fn tensor(&mut self, side: Side, named: &NamedLayer, ending: &str) -> Result<Option<Tensor>> {
        let Some(name) = self.name(side, named, ending) else { return Ok(None) };
        let tensor = self.read(side, &name)?;
        let is_transposed = named.layer.kind() == Kind::Linear && tensor.rank() == 2 && (self.transposed)(&name);
        Ok(Some(if is_transposed { tensor.t()?.contiguous()? } else { tensor }))
    }

    pub(super) fn has_weight(&self, side: Side, named: &NamedLayer) -> bool {
        self.name(side, named, "weight").is_some()
    }

    /// Counts the layer's weight as dealt with.
    pub(super) fn pass_over(&mut self, named: &NamedLayer) {
        self.read.extend(self.name(Side::Tuned, named, "weight"));
    }

    fn name(&self, side: Side, named: &NamedLayer, ending: &str) -> Option<String> {
        named
            .spellings()
            .into_iter()
            .map(|path| format!("{path}.{ending}"))
            .find(|name| self.of(side).shape(name).is_some())
    }

    fn of(&self, side: Side) -> &Checkpoint {
        if side == Side::Base { &self.base } else { &self.tuned }
    }

    /// The weight of each expert, whether the checkpoint has them in one tensor or in pieces.
    pub(super) fn experts(&mut self, side: Side, named: &NamedLayer) -> Result<Vec<Tensor>> {
        let (kind, is_stacked) = (named.layer.kind(), self.of(side).shape(&named.path).is_some());
        let stack = is_stacked.then(|| self.read(side, &named.path)).transpose()?;
        let expert = |index: usize| match &stack {
            Some(stack) => Ok(stack.get(index)?),
            None => {
                let piece = |piece| self.read(side, &format!("{}.{index}.{piece}.weight", named.parent()));
                Ok(Tensor::cat(&kind.pieces().iter().map(piece).collect::<Result<Vec<_>>>()?, 0)?)
            }
        };
        (0..kind.experts()).map(expert).collect()
    }

    fn read(&mut self, side: Side, name: &str) -> Result<Tensor> {
        self.read.extend((side == Side::Tuned).then(|| name.to_owned()));
        self.of(side).tensor(name)
    }

    /// `tuned` less `base` in f32, or `None` if `tuned` is only `base` in its own type.
    pub(super) fn difference(&self, path: &str, base: &Tensor, tuned: &Tensor) -> Result<Option<Tensor>> {
        if base.dims() != tuned.dims() {
            let sizes = format!("{:?}, and the base's is {:?}", tuned.dims(), base.dims());
            return Err(self
                .tuned
                .error(format!("is no fine-tuned copy of this base: its {} is {sizes}", quoted(path))));
        }
        let rows = base.dims().first().copied().unwrap_or(1);
        let (flat, mut values, mut differs) =
            ([base.reshape((rows, ()))?, tuned.reshape((rows, ()))?], Vec::<f32>::new(), false);
        values.reserve_exact(base.elem_count());
        for start in (0..rows).step_by(ROWS_AT_ONCE) {
            let [base, tuned] = flat.each_ref().map(|all| all.narrow(0, start, ROWS_AT_ONCE.min(rows - start)));
            let (base, tuned) = (base?, tuned?);
            let same = base.to_dtype(tuned.dtype())?.eq(&tuned)?.min_keepdim(1)?;
            differs |= same.min_all()?.to_scalar::<u8>()? == 0;
            let changed = (1.0 - same.to_dtype(DType::F32)?)?;
            values.extend(
                (tuned.to_dtype(DType::F32)? - base.to_dtype(DType::F32)?)?
                    .broadcast_mul(&changed)?
                    .flatten_all()?
                    .to_vec1::<f32>()?,
            );
        }
        if !values.iter().all(|value| value.is_finite()) {
            return Err(self
                .tuned
                .error(format!("{} has values that are not finite, here or in the base", quoted(path))));
        }
        Ok(differs.then(|| Tensor::from_vec(values, base.dims(), &Device::Cpu)).transpose()?)
    }

    /// The tensors of no layer that differ, each with the sum of the squares of its difference.
    pub(super) fn other_changes(&self) -> Result<Vec<(String, f64)>> {
        let mut changes = Vec::new();
        let is_comparable = |name: &&str| {
            self.tuned.dtype(name).is_some_and(|dtype| dtype.is_float())
                && self
                    .base
                    .shape(name)
                    .is_some_and(|shape| Some(shape) == self.tuned.shape(name) && !shape.contains(&0))
        };
        for name in self.tuned.names().filter(|name| !self.read.contains(*name)).filter(is_comparable) {
            if let Some(difference) = self.difference(name, &self.base.tensor(name)?, &self.tuned.tensor(name)?)? {
                changes.push((name.to_owned(), squares(&difference)?));
            }
        }
        Ok(changes)
    }
}
