//! Rows of an embedding or a head that an adapter trains in the place of the base's, or beyond them.

use std::collections::HashMap;
use std::ops::Range;

use candle_core::{D, DType, Result, Tensor};

use super::Kind;
use super::param::Param;
use crate::ops::{self, LowRank};

/// The head's kernel takes up to this many rows as a low-rank update, whose `B` has a column for each.
const MOST_FUSED: usize = 64;
/// A mean is taken over this many rows at a time, so that no widened copy of the table is made.
const ROWS_AT_ONCE: usize = 2048;

#[derive(Debug, Clone)]
pub(crate) struct Tokens {
    /// `[ids, width]`.
    pub(super) rows: Param,
    ids: Tensor,
    places: HashMap<u32, u32>,
    /// How many rows the layer has with these.
    pub(super) vocabulary: usize,
    /// A head's weight with zeros for the rows that it lacks.
    pub(super) grown: Option<Tensor>,
}

impl Tokens {
    /// Without `rows`, each starts as the one that it replaces, or as the mean of all.
    pub(super) fn new(kind: Kind, weight: &Tensor, ids: &[u32], rows: Option<Tensor>) -> Result<Self> {
        let known = weight.dim(0)?;
        let vocabulary = ids.iter().map(|&id| id as usize + 1).fold(known, usize::max);
        let first_rows = || {
            let mean = (vocabulary > known).then(|| mean_row(weight)).transpose()?;
            let row = |&id: &u32| match &mean {
                Some(mean) if id as usize >= known => Ok(mean.clone()),
                _ => ops::dense(&weight.narrow(0, id as usize, 1)?, DType::F32),
            };
            Tensor::cat(&ids.iter().map(row).collect::<Result<Vec<_>>>()?, 0)
        };
        let grows = kind == Kind::Linear && vocabulary > known;
        Ok(Self {
            rows: Param::trainable(&rows.map_or_else(first_rows, Ok)?)?,
            ids: Tensor::new(ids, weight.device())?,
            places: ids.iter().copied().zip(0..).collect(),
            vocabulary,
            grown: grows.then(|| weight.pad_with_zeros(0, 0, vocabulary - known)).transpose()?,
        })
    }

    /// For each of `tokens`, its own place, or that of its trained row after all of them.
    fn picks(&self, tokens: impl ExactSizeIterator<Item = u32>) -> Result<Tensor> {
        let count = tokens.len() as u32;
        let pick = |(token, place)| self.places.get(&token).map_or(place, |row| count + row);
        Tensor::from_iter(tokens.zip(0..).map(pick), self.ids.device())
    }

    /// Some `rows` of the layer with these among them. `weight` is dense and f32, and has those that the base has.
    pub(super) fn written_into(&self, weight: &Tensor, rows: Range<usize>) -> Result<Tensor> {
        let all = [&weight.pad_with_zeros(0, 0, rows.len() - weight.dim(0)?)?, &self.rows.frozen];
        Tensor::cat(&all, 0)?.index_select(&self.picks(rows.start as u32..rows.end as u32)?, 0)
    }

    /// Runs `work` with the update that turns `weight`'s rows into these, if there are few.
    pub(super) fn as_update<T>(
        &self,
        weight: &Tensor,
        work: impl FnOnce(&LowRank<'_>) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if self.places.len() > MOST_FUSED {
            return Ok(None);
        }
        let change = (self.rows.tensor() - ops::dense(&weight.detach().index_select(&self.ids, 0)?, DType::F32)?)?;
        let all = Tensor::arange(0, self.vocabulary as u32, weight.device())?.unsqueeze(1)?;
        work(&LowRank::new(&change, &all.broadcast_eq(&self.ids)?.to_dtype(DType::F32)?, 1.0))
    }
}

fn mean_row(weight: &Tensor) -> Result<Tensor> {
    let rows = weight.dim(0)?;
    let sum = |start| ops::dense(&weight.narrow(0, start, ROWS_AT_ONCE.min(rows - start))?, DType::F32)?.sum_keepdim(0);
    Tensor::cat(&(0..rows).step_by(ROWS_AT_ONCE).map(sum).collect::<Result<Vec<_>>>()?, 0)?.sum_keepdim(0)?
        / rows as f64
}

impl Tokens {
    /// `others` computes the layer for all tokens, of which these are then replaced.
    pub(super) fn forward(
        &self,
        kind: Kind,
        x: &Tensor,
        bias: Option<Tensor>,
        others: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        if kind == Kind::Linear {
            let bias = bias.map(|bias| bias.index_select(&self.ids, 0)).transpose()?;
            let own = ops::linear(x, &self.rows.tensor().to_dtype(x.dtype())?, bias.as_ref())?;
            let all = Tensor::cat(&[others(x)?, own], D::Minus1)?.contiguous()?;
            return ops::with_dense_gradient(&all.index_select(&self.picks(0..self.vocabulary as u32)?, D::Minus1)?);
        }
        let ids = x.flatten_all()?.to_dtype(DType::U32)?.to_vec1::<u32>()?;
        let known = ids.iter().map(|id| if self.places.contains_key(id) { 0 } else { *id });
        let y = others(&Tensor::from_iter(known, x.device())?.reshape(x.shape())?)?;
        let all = Tensor::cat(&[y.reshape((ids.len(), ()))?, self.rows.tensor().to_dtype(y.dtype())?], 0)?;
        ops::with_dense_gradient(&all.index_select(&self.picks(ids.into_iter())?, 0)?)?.reshape(y.shape())
    }
}
