//! Qwen3.5's rotation, in which an image's tokens have a time, a row and a column.

use candle_core::{Device, Result};
use lora_core::Pass;
use lora_core::vision::ImageSpan;

/// For each pair of a head that turns, the axis that it goes by and its frequency.
#[derive(Debug, Clone)]
pub(super) struct Rotation(Vec<(usize, f32)>);

impl Rotation {
    /// The pairs take turns among the axes, until the row and the column each have their number of `sections`.
    pub(super) fn new(frequencies: Vec<f32>, sections: &[usize]) -> Self {
        let axis =
            |pair: usize| if sections.get(pair % 3).is_some_and(|&count| pair / 3 < count) { pair % 3 } else { 0 };
        Self(frequencies.into_iter().enumerate().map(|(pair, frequency)| (axis(pair), frequency)).collect())
    }

    /// `pass`, with the angles that take each token from its place in the sequence, by which attention turns it, to
    /// its position. Before an image they are 0, so such tokens keep their bits and all caches are of one kind.
    pub(super) fn applied_to(&self, pass: &Pass, tokens: usize, device: &Device) -> Result<Pass> {
        if pass.image_spans().is_empty() {
            return Ok(pass.clone());
        }
        let mut angles = Vec::with_capacity(tokens * self.0.len());
        for (places, spans) in pass.position_ranges(tokens)?.into_iter().zip(pass.image_spans()) {
            for place in places {
                // Each product is rounded to f32, as in transformers and in attention.
                let (position, angle) =
                    (position(place, spans), |at: usize, frequency| f64::from(at as f32 * frequency));
                angles.extend(self.0.iter().map(|&(axis, it)| angle(position[axis], it) - angle(place, it)));
            }
        }
        pass.with_angles(&angles, [1, self.0.len()], device)
    }
}

/// An image takes as many positions as its longer side has tokens.
fn position(place: usize, spans: &[ImageSpan]) -> [usize; 3] {
    let mut spared = 0;
    for ImageSpan { positions, grid: (columns, rows), .. } in spans.iter().filter(|span| span.positions.start <= place)
    {
        if positions.contains(&place) {
            let (start, index) = (positions.start - spared, place - positions.start);
            return [start, start + index / columns, start + index % columns];
        }
        spared += positions.len().saturating_sub(*columns.max(rows));
    }
    [place - spared; 3]
}
