//! The angles of the rotary embedding that attention applies.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use candle_core::{Device, Result, Tensor};

use crate::ops::mutex::lock;
use crate::ops::rope::rotate_halves;

/// A rotary embedding that pairs element `i` of a head with element `i + dim / 2`, as transformers does.
///
/// Clones share one table of angles, which grows with the longest sequence seen.
#[derive(Clone)]
pub struct Rope {
    pub(super) frequencies: Arc<[f32]>,
    dim: usize,
    magnitude: f32,
    table: Arc<Mutex<Arc<Angles>>>,
}

impl Rope {
    /// An embedding that turns each pair by its own number of radians a position.
    pub fn new(inverse_frequencies: Vec<f32>) -> Self {
        let dim = 2 * inverse_frequencies.len();
        Self { frequencies: inverse_frequencies.into(), dim, magnitude: 1.0, table: Arc::default() }
    }

    /// Turns only the start of heads of `head_dim`, as far as the frequencies reach, and pairs within that part.
    #[must_use]
    pub fn within(self, head_dim: usize) -> Self {
        Self { dim: self.dim.max(head_dim), ..self }
    }

    /// Also multiplies what it turns by `magnitude`, as YaRN and LongRoPE do.
    #[must_use]
    pub fn magnified(self, magnitude: f64) -> Self {
        Self { magnitude: magnitude as f32, table: Arc::default(), ..self }
    }

    pub(super) fn dim(&self) -> usize {
        self.dim
    }

    /// A table of at least `positions` rows.
    pub(super) fn angles(&self, positions: usize) -> Arc<Angles> {
        let mut table = lock(&self.table);
        let pairs = self.frequencies.len();
        if table.cos.len() < positions * pairs {
            // The product is rounded to f32, as it was when the models were trained.
            let row = |position: usize| self.frequencies.iter().map(move |frequency| position as f32 * frequency);
            let turns = (0..positions.next_power_of_two()).flat_map(row).map(f32::sin_cos);
            let (sin, cos) = turns.map(|(sin, cos)| (sin * self.magnitude, cos * self.magnitude)).unzip();
            *table = Arc::new(Angles { pairs, cos, sin, on_device: Mutex::default() });
        }
        table.clone()
    }
}

impl fmt::Debug for Rope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rope").field("dim", &self.dim()).finish_non_exhaustive()
    }
}

/// Cosines and sines by position. The default turns nothing.
#[derive(Default)]
pub(super) struct Angles {
    pairs: usize,
    cos: Vec<f32>,
    sin: Vec<f32>,
    on_device: Mutex<Option<[Tensor; 2]>>,
}

impl Angles {
    /// Turns one head to `position`, or its gradient back from it if `direction` is -1.
    #[inline(always)]
    pub(super) fn rotate(&self, head: &mut [f32], position: usize, direction: f32) {
        let row = position * self.pairs..(position + 1) * self.pairs;
        rotate_halves(&mut head[..2 * self.pairs], &self.cos[row.clone()], &self.sin[row], direction);
    }

    pub(super) fn tensors(&self, positions: Range<usize>, device: &Device) -> Result<(Tensor, Tensor)> {
        let mut kept = lock(&self.on_device);
        let sent = |table: &[f32]| Tensor::from_slice(table, (table.len() / self.pairs.max(1), self.pairs), device);
        let tables = match kept.take().filter(|[cos, _]| cos.device().same_device(device)) {
            Some(tables) => tables,
            None => [sent(&self.cos)?, sent(&self.sin)?],
        };
        let [cos, sin] = kept.insert(tables).each_ref().map(|table| table.narrow(0, positions.start, positions.len()));
        Ok((cos?, sin?))
    }
}
