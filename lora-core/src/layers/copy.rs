//! A copy of a layer's adapters, which training leaves as it is.

use std::sync::Arc;

use candle_core::{DType, Result};

use super::param::Param;
use super::part::{Dora, Update};
use super::{Layer, Part, Slot};
use crate::hash::Fnv;
use crate::ops;

impl Param {
    fn frozen_copy(&self) -> Result<Self> {
        Ok(Self { var: None, transposed: None, frozen: ops::copy_of(&self.frozen)? })
    }

    fn values(&self) -> Result<Vec<f32>> {
        self.frozen.to_dtype(DType::F32)?.flatten_all()?.to_vec1()
    }
}

impl Update {
    fn frozen_copy(&self) -> Result<Self> {
        let dora = |Dora { magnitude, squares, .. }: &Dora| {
            magnitude.frozen_copy().map(|magnitude| Dora { magnitude, squares: squares.clone(), pinned: None.into() })
        };
        Ok(Self {
            a: self.a.frozen_copy()?,
            b: self.b.frozen_copy()?,
            bias: self.bias.as_ref().map(Param::frozen_copy).transpose()?,
            dora: self.dora.as_ref().map(dora).transpose()?,
            ..*self
        })
    }
}

impl Part {
    fn frozen_copy(&self) -> Result<Self> {
        let mut tokens = self.tokens.clone();
        if let Some(tokens) = &mut tokens {
            tokens.rows = tokens.rows.frozen_copy()?;
        }
        Ok(Self {
            adapter: self.adapter.clone(),
            update: self.update.as_ref().map(Update::frozen_copy).transpose()?,
            weight: self.weight.as_ref().map(Param::frozen_copy).transpose()?,
            bias: self.bias.as_ref().map(Param::frozen_copy).transpose()?,
            tokens,
            readers: Default::default(),
            ..*self
        })
    }
}

impl Layer {
    /// Goes on with copies of the active adapters' tensors.
    pub(crate) fn freeze_adapters(&mut self) -> Result<()> {
        self.active.iter_mut().try_for_each(|(part, _)| part.frozen_copy().map(|copy| *part = Arc::new(copy)))
    }

    /// Hashes the active adapters' values, less any two factors whose product is zero, as a new adapter's is.
    pub(crate) fn feed_changes(&self, hash: &mut Fnv) -> Result<()> {
        for part in self.active_parts() {
            let all = part.params().map(|(slot, param)| Ok((matches!(slot, Slot::A | Slot::B), param.values()?)));
            let all = all.collect::<Result<Vec<_>>>()?;
            let is_zero = all.iter().any(|(is_factor, values)| *is_factor && values.iter().all(|&it| it == 0.0));
            let changes = all.iter().filter(|(is_factor, _)| !(*is_factor && is_zero));
            changes.flat_map(|(_, values)| values).for_each(|value| hash.mix(value.to_bits().into()));
        }
        Ok(())
    }
}
