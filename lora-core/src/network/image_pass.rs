//! What a pass does for the tokens of images: their rotation, and attention among them.

use std::ops::Range;

use candle_core::{Device, Result, Tensor, bail};

use super::cache::SequenceCache;
use super::pass::Pass;
use crate::ops::{self, Attention, Packing};

/// An image's tokens in the input.
struct Span {
    sequence: usize,
    positions: Range<usize>,
    rows: Range<usize>,
}

impl Pass {
    /// For each sequence, the positions in it of the input's `tokens`. Ask before any layer attends.
    pub fn position_ranges(&self, tokens: usize) -> Result<Vec<Range<usize>>> {
        let packing = self.packing(tokens)?;
        let of_sequence = |sequence| {
            let (own, seen) =
                (packing.own_positions(sequence), self.histories.get(sequence).map_or(0, SequenceCache::tokens));
            seen + own.start..seen + own.end
        };
        Ok((0..packing.ranges().len()).map(of_sequence).collect())
    }

    /// This pass with the radians that [`rotated`](Self::rotated) turns by, for positions of more than one axis.
    ///
    /// They are `[tokens, parts, pairs]`: a head starts with `parts` of `2 · pairs` elements, in each of which the first
    /// half is paired with the second.
    pub fn with_angles(&self, angles: &[f64], [parts, pairs]: [usize; 2], device: &Device) -> Result<Self> {
        let table = |curve: fn(f64) -> f64| {
            Tensor::from_iter(angles.iter().map(|&angle| curve(angle) as f32), device)?.reshape(((), parts, pairs))
        };
        let mut pass = self.clone();
        pass.cos_and_sin = Some([table(f64::cos)?, table(f64::sin)?]);
        Ok(pass)
    }

    /// Turns each head of `x`, `[tokens, heads · head_dim]`, by this pass's [angles](Self::with_angles), if it has any.
    pub fn rotated(&self, x: &Tensor, head_dim: usize) -> Result<Tensor> {
        let Some([cos, sin]) = &self.cos_and_sin else { return Ok(x.clone()) };
        let ((_, parts, pairs), tokens) = (cos.dims3()?, x.dim(0)?);
        let (heads, width) = (x.reshape((tokens, (), head_dim))?, 2 * parts * pairs);
        let turned = ops::rope(&heads.narrow(2, 0, width)?.reshape((tokens, (), parts, 2 * pairs))?, cos, sin)?;
        match head_dim - width {
            0 => turned.reshape(x.shape()),
            rest => Tensor::cat(&[turned.flatten_from(2)?, heads.narrow(2, width, rest)?], 2)?.reshape(x.shape()),
        }
    }

    /// Causal [attention](Self::attend) within `window`, in which an image's tokens also see its later ones.
    ///
    /// `attention` is neither causal nor has a window. No image may have more tokens than the window.
    pub fn attend_with_images(
        &self,
        attention: &Attention,
        window: Option<usize>,
        layer: usize,
        [q, k, v]: [&Tensor; 3],
    ) -> Result<Tensor> {
        let window = window.unwrap_or(usize::MAX);
        let both_ways = attention.clone().window(window);
        let causal = self.attend(&both_ways.clone().causal(), layer, q, k, v)?;
        if self.image_spans().is_empty() {
            return Ok(causal);
        }
        let (tokens, packing) = (q.dim(0)?, self.packing(q.dim(0)?)?);
        let rows = Vec::from_iter(packing.ranges());
        let spans = self.own_spans(&packing, |sequence| match self.histories.get(sequence) {
            Some(cache) => cache.layers()[layer].len() - rows[sequence].len(),
            None => packing.own_positions(sequence).start,
        })?;
        if spans.is_empty() {
            return Ok(causal);
        } else if let Some(span) = spans.iter().find(|span| span.rows.len() > window) {
            bail!("an image of {} tokens does not fit the attention's window of {window}", span.rows.len());
        }

        // Each span ends a sequence of its own, in which all tokens see each other.
        let both_ways = self.prepared(&both_ways, None);
        let select = |x: &Tensor, rows: &[u32]| x.contiguous()?.index_select(&Tensor::new(rows, x.device())?, 0);
        let (again, of_spans) = if self.histories.is_empty() {
            let seen = |span: &Span| (span.positions.start + 1).saturating_sub(window)..span.positions.end;
            let rows_of =
                |span: &Span| packing.runs(span.sequence).flatten().take(seen(span).end).skip(seen(span).start);
            let rows = Vec::from_iter(spans.iter().flat_map(rows_of).map(|row| row as u32));
            let of_spans = Packing::new(spans.iter().map(|span| seen(span).len()));
            (both_ways.forward(&select(q, &rows)?, &select(k, &rows)?, &select(v, &rows)?, &of_spans)?, of_spans)
        } else {
            let cache = |span: &Span| {
                let mut cache = self.histories[span.sequence].layers()[layer].clone();
                cache.truncate(span.positions.end).map(|()| cache)
            };
            let mut caches = spans.iter().map(cache).collect::<Result<Vec<_>>>()?;
            let q = select(q, &Vec::from_iter(spans.iter().flat_map(|span| span.rows.clone()).map(|row| row as u32)))?;
            let of_spans = Packing::new(spans.iter().map(|span| span.rows.len()));
            let starts = Vec::from_iter(spans.iter().map(|span| span.positions.start));
            (both_ways.attend_to_caches(&q, (&of_spans, &starts), &Vec::from_iter(&mut caches))?, of_spans)
        };
        let mut sources = Vec::from_iter(0..tokens as u32);
        for (span, own) in spans.iter().zip(of_spans.ranges()) {
            let first = tokens + own.end - span.rows.len();
            sources[span.rows.clone()].iter_mut().zip(first..).for_each(|(source, row)| *source = row as u32);
        }
        select(&Tensor::cat(&[causal, again], 0)?, &sources)
    }

    /// The spans that the input has rows of. `start` gives the position of a sequence's first row.
    fn own_spans(&self, packing: &Packing, start: impl Fn(usize) -> usize) -> Result<Vec<Span>> {
        let mut own = Vec::new();
        for (sequence, (spans, rows)) in self.image_spans().iter().zip(packing.ranges()).enumerate() {
            let start = start(sequence);
            for positions in spans.iter().map(|span| span.positions.clone()).filter(|span| span.end > start) {
                if positions.start < start || positions.end > start + rows.len() {
                    bail!("a pass must have all of an image's tokens, or none of them");
                }
                let first = rows.start + positions.start - start;
                own.push(Span { sequence, rows: first..first + positions.len(), positions });
            }
        }
        Ok(own)
    }
}
