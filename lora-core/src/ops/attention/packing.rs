//! The layout of a batch without padding.

use std::ops::Range;
use std::sync::Arc;

/// Where each sequence of a batch lies, when their tokens are laid end to end. Clones are cheap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packing {
    /// Zero, then the end of each sequence.
    edges: Arc<[usize]>,
}

impl Packing {
    /// A batch of sequences with these lengths.
    pub fn new(lengths: impl IntoIterator<Item = usize>) -> Self {
        let edges = std::iter::once(0).chain(lengths).scan(0usize, |end, length| {
            *end = end.saturating_add(length);
            Some(*end)
        });
        Self { edges: edges.collect() }
    }

    /// The number of tokens in the batch.
    pub fn tokens(&self) -> usize {
        self.edges[self.edges.len() - 1]
    }

    /// The rows of each sequence.
    pub fn ranges(&self) -> impl ExactSizeIterator<Item = Range<usize>> + Clone + '_ {
        self.edges.windows(2).map(|pair| pair[0]..pair[1])
    }

    /// Each token's position in its own sequence.
    pub fn positions(&self) -> Vec<u32> {
        self.ranges().flat_map(|range| 0..range.len() as u32).collect()
    }
}
