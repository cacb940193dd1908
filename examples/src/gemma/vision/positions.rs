//! Gemma 4's embeddings of a patch's column and row.

use candle_core::{DType, Result, Tensor};
use lora_core::Loader;

use crate::patches::Grid;

/// transformers holds them in no layer, so they take no adapter.
#[derive(Debug, Clone)]
pub(super) struct Positions {
    /// `[2, count, width]`, in the type that it is stored in, since few of its rows are ever read.
    pub(super) table: Tensor,
    pub(super) count: usize,
    /// Of the model's arithmetic.
    pub(super) dtype: DType,
}

impl Positions {
    /// From the tensor `name`, whose dimension `of_axes` tells the columns from the rows.
    pub(super) fn load(loader: &Loader, name: &str, shape: [usize; 3], of_axes: usize) -> Result<Self> {
        let (vb, stored) = (loader.frozen_var_builder(), loader.checkpoint().dtype(name));
        let narrow = stored.filter(|stored| stored.is_float() && stored.size_in_bytes() == 2).unwrap_or(vb.dtype());
        let table = vb.to_dtype(narrow).get(&shape, name)?.transpose(0, of_axes)?;
        Ok(Self { count: table.dim(1)?, table, dtype: vb.dtype() })
    }

    /// `[patches, width]`, row by row.
    pub(super) fn of(&self, (columns, rows): Grid) -> Result<Tensor> {
        let along = |axis, count| self.table.get(axis)?.narrow(0, 0, count)?.to_dtype(self.dtype);
        along(1, rows)?.unsqueeze(1)?.broadcast_add(&along(0, columns)?)?.flatten_to(1)
    }
}
