//! Where a batch has images, and what they put there.

use std::ops::Range;

use candle_core::{Result, Tensor};

use crate::ops::Packing;

/// Image tokens that follow each other in a sequence.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ImageSpan {
    /// In the whole sequence, of which the input may be a later part. A pass has all of a span, or none of it.
    pub positions: Range<usize>,
    /// The columns and rows of a tile's tokens.
    pub grid: (usize, usize),
}

#[derive(Debug, Default)]
pub(crate) struct ImageTokens {
    /// For each sequence.
    pub(crate) spans: Vec<Vec<ImageSpan>>,
    /// Those of each image that the input has rows of.
    embeddings: Vec<Tensor>,
    /// Runs of the input's rows, each with the first row that it takes of all embeddings end to end.
    replaced: Vec<(Range<usize>, usize)>,
}

impl ImageTokens {
    pub(crate) fn new(packing: &Packing) -> Self {
        Self { spans: vec![Vec::new(); packing.ranges().len()], ..Self::default() }
    }

    /// Has `rows` of the input take those of `embeddings` from `first` on.
    pub(crate) fn replace(&mut self, rows: Range<usize>, embeddings: &Tensor, first: usize) {
        let known = self.embeddings.iter().position(|known| known.id() == embeddings.id());
        let earlier = &self.embeddings[..known.unwrap_or(self.embeddings.len())];
        self.replaced.push((rows, first + earlier.iter().map(|it| it.dims()[0]).sum::<usize>()));
        self.embeddings.extend(known.is_none().then(|| embeddings.clone()));
    }

    pub(crate) fn put_into(&self, of_text: &Tensor) -> Result<Tensor> {
        if self.replaced.is_empty() {
            return Ok(of_text.clone());
        }
        let tokens = of_text.dim(0)?;
        let mut sources = Vec::from_iter(0..tokens as u32);
        for (rows, first) in &self.replaced {
            sources[rows.clone()].iter_mut().zip(tokens + first..).for_each(|(source, row)| *source = row as u32);
        }
        let all = std::iter::once(of_text).chain(&self.embeddings).map(|part| part.to_dtype(of_text.dtype()));
        Tensor::cat(&all.collect::<Result<Vec<_>>>()?, 0)?.index_select(&Tensor::new(sources, of_text.device())?, 0)
    }
}
