//! One key head of one sequence, forward and backward, on one thread.

use std::ops::Range;

use super::{EPSILON, GatedDelta};
use crate::ops::cpu::math::{dot, exp};
use crate::ops::cpu::{Fma, vectorized};

/// A fading gradient is cut off below this, since denormal numbers are slow.
const NEGLIGIBLE: f32 = 1e-30;

pub(super) struct Lane<'a> {
    layer: &'a GatedDelta,
    rows: Range<usize>,
    /// The value heads that share this key head.
    heads: Range<usize>,
    /// Of a token's query, key and values.
    width: usize,
    taps: Vec<f32>,
    /// For each token: the convolution's output, the same activated and normalised, and one over the two lengths.
    mixed: Vec<f32>,
    ready: Vec<f32>,
    shrinks: Vec<[f32; 2]>,
    /// For each token and value head.
    gates: Vec<Gate>,
}

#[derive(Clone, Copy)]
struct Gate {
    decay: f32,
    /// The derivative of the decay's logarithm.
    decay_derivative: f32,
    strength: f32,
}

impl<'a> Lane<'a> {
    /// `tail` has the inputs before `rows`, which are otherwise zeros.
    pub(super) fn new(
        layer: &'a GatedDelta,
        [qkv, steps, strengths, taps, fading]: [&[f32]; 5],
        tail: Option<&[f32]>,
        rows: Range<usize>,
        head: usize,
    ) -> Self {
        let (columns, channels, group) =
            (layer.channels(head), layer.taps.dims()[1], layer.value_heads / layer.key_heads);
        let own = |all: &[f32]| {
            Vec::from_iter(all.chunks(channels).flat_map(|row| columns.iter().map(move |it| &row[it.clone()]))).concat()
        };
        let (width, taps, heads) = (columns.iter().map(Range::len).sum(), own(taps), head * group..(head + 1) * group);
        let mut seen = tail.map_or_else(|| vec![0.0; taps.len() - width], own);
        seen.extend(own(&qkv[rows.start * channels..rows.end * channels]));

        let (mut mixed, mut ready) = (vec![0.0; rows.len() * width], vec![0.0; rows.len() * width]);
        let mut shrinks = vec![[0.0; 2]; rows.len()];
        vectorized(
            #[inline(always)]
            || {
                for (token, (mixed, ready)) in mixed.chunks_mut(width).zip(ready.chunks_mut(width)).enumerate() {
                    for (taps, seen) in taps.chunks(width).zip(seen[token * width..].chunks(width)) {
                        add_products(mixed, taps, seen);
                    }
                    for (ready, &x) in ready.iter_mut().zip(&*mixed) {
                        *ready = x * sigmoid(x);
                    }
                    for (shrink, vector) in shrinks[token].iter_mut().zip(ready.chunks_mut(layer.key_dim)) {
                        *shrink = (dot(vector, vector) + EPSILON).sqrt().recip();
                        vector.iter_mut().for_each(|value| *value *= *shrink);
                    }
                }
            },
        );
        let gate = |(row, head): (usize, usize)| {
            let (at, rate) = (row * layer.value_heads + head, fading[head]);
            let step = steps[at] + fading[layer.value_heads + head];
            let softplus = step.max(0.0) + (-step.abs()).exp().ln_1p();
            Gate {
                decay: (-rate * softplus).exp(),
                decay_derivative: -rate * sigmoid(step),
                strength: sigmoid(strengths[at]),
            }
        };
        let gates = rows.clone().flat_map(|row| heads.clone().map(move |head| (row, head))).map(gate).collect();
        Self { layer, rows, heads, width, taps, mixed, ready, shrinks, gates }
    }

    /// A token's query, key and value, and its gate, for the `own`th value head.
    #[inline(always)]
    fn token(&self, token: usize, own: usize) -> ([&[f32]; 3], Gate) {
        let (&GatedDelta { key_dim, value_dim, .. }, row) = (self.layer, &self.ready[token * self.width..]);
        let vectors = [&row[..key_dim], &row[key_dim..2 * key_dim], &row[2 * key_dim + own * value_dim..][..value_dim]];
        (vectors, self.gates[token * self.heads.len() + own])
    }

    /// Writes a token to `memory`. `error` gets what the faded memory lacked of its value.
    #[inline(always)]
    fn write(&self, token: usize, own: usize, memory: &mut [f32], error: &mut [f32]) {
        let ([_, key, value], gate) = self.token(token, own);
        error.copy_from_slice(value);
        for (row, key) in memory.chunks_exact(value.len()).zip(key) {
            add_multiple(error, -gate.decay * key, row);
        }
        for (row, key) in memory.chunks_exact_mut(value.len()).zip(key) {
            for (cell, error) in row.iter_mut().zip(&*error) {
                *cell = gate.decay * *cell + gate.strength * key * error;
            }
        }
    }

    /// The outputs of this lane's heads, and their memories at the end. `start` has those of all heads.
    pub(super) fn forward(&self, start: Option<&[f32]>) -> (Vec<f32>, Vec<f32>) {
        let (&GatedDelta { key_dim, value_dim, .. }, group) = (self.layer, self.heads.len());
        let (size, scale) = (key_dim * value_dim, (key_dim as f32).sqrt().recip());
        let mut memories = start
            .map_or_else(|| vec![0.0; group * size], |all| all[self.heads.start * size..][..group * size].to_vec());
        let (mut output, mut error) = (vec![0.0; self.rows.len() * group * value_dim], vec![0.0; value_dim]);
        vectorized(
            #[inline(always)]
            || {
                for (own, memory) in memories.chunks_mut(size).enumerate() {
                    for token in 0..self.rows.len() {
                        self.write(token, own, memory, &mut error);
                        let output = &mut output[(token * group + own) * value_dim..][..value_dim];
                        for (row, query) in memory.chunks_exact(value_dim).zip(self.token(token, own).0[0]) {
                            add_multiple(output, scale * query, row);
                        }
                    }
                }
            },
        );
        (output, memories)
    }

    /// The gradients of this lane's channels, steps and strengths. `grad` is that of the whole batch's output.
    pub(super) fn backward(&self, grad: &[f32]) -> [Vec<f32>; 3] {
        let mut gradients = [self.ready.len(), self.gates.len(), self.gates.len()].map(|len| vec![0.0; len]);
        vectorized(
            #[inline(always)]
            || {
                for own in 0..self.heads.len() {
                    self.through_memory(own, grad, &mut gradients);
                }
                gradients[0] = self.through_convolution(&mut gradients[0]);
            },
        );
        gradients
    }

    /// Goes back a stretch of tokens at a time, whose memories it makes again from the one at its start.
    #[inline(always)]
    fn through_memory(&self, own: usize, grad: &[f32], [of_ready, of_steps, of_strengths]: &mut [Vec<f32>; 3]) {
        let (&GatedDelta { key_dim, value_dim, value_heads, .. }, tokens) = (self.layer, self.rows.len());
        let (size, stretch, scale) = (key_dim * value_dim, tokens.isqrt() + 1, (key_dim as f32).sqrt().recip());
        let (mut memories, mut errors) = (vec![0.0; (stretch + 1) * size], vec![0.0; stretch * value_dim]);
        let mut starts = Vec::new();
        for token in 0..tokens {
            if token % stretch == 0 {
                starts.push(memories[..size].to_vec());
            }
            self.write(token, own, &mut memories[..size], &mut errors[..value_dim]);
        }

        let (mut of_memory, mut of_error) = (vec![0.0; size], vec![0.0; value_dim]);
        while let Some(start) = starts.pop() {
            let range = starts.len() * stretch..tokens.min((starts.len() + 1) * stretch);
            memories[..size].copy_from_slice(&start);
            for (at, (token, error)) in range.clone().zip(errors.chunks_mut(value_dim)).enumerate() {
                memories.copy_within(at * size..(at + 1) * size, (at + 1) * size);
                self.write(token, own, &mut memories[(at + 1) * size..][..size], error);
            }
            for (at, token) in range.enumerate().rev() {
                let (([query, key, _], gate), error) = (self.token(token, own), &errors[at * value_dim..][..value_dim]);
                let (before, after) = memories[at * size..][..2 * size].split_at(size);
                let grad = &grad[((self.rows.start + token) * value_heads + self.heads.start + own) * value_dim..]
                    [..value_dim];
                let of_token = &mut of_ready[token * self.width..][..self.width];
                of_error.fill(0.0);
                for (i, (of_row, after)) in
                    of_memory.chunks_exact_mut(value_dim).zip(after.chunks_exact(value_dim)).enumerate()
                {
                    add_multiple(of_row, scale * query[i], grad);
                    add_multiple(&mut of_error, gate.strength * key[i], of_row);
                    of_token[i] += scale * dot(after, grad);
                    of_token[key_dim + i] += gate.strength * dot(of_row, error);
                }
                let mut of_decay = 0.0;
                for (i, (of_row, before)) in
                    of_memory.chunks_exact_mut(value_dim).zip(before.chunks_exact(value_dim)).enumerate()
                {
                    for (cell, of_error) in of_row.iter_mut().zip(&of_error) {
                        let faded = gate.decay * (*cell - key[i] * of_error);
                        *cell = if faded.abs() < NEGLIGIBLE { 0.0 } else { faded };
                    }
                    of_token[key_dim + i] -= gate.decay * dot(before, &of_error);
                    of_decay += dot(of_row, before);
                }
                of_token[2 * key_dim + own * value_dim..][..value_dim].copy_from_slice(&of_error);
                of_steps[token * self.heads.len() + own] = of_decay * gate.decay_derivative;
                of_strengths[token * self.heads.len() + own] = dot(&of_error, error) * (1.0 - gate.strength);
            }
        }
    }

    #[inline(always)]
    fn through_convolution(&self, of_ready: &mut [f32]) -> Vec<f32> {
        let (width, key_dim, earlier) = (self.width, self.layer.key_dim, self.taps.len() - self.width);
        let mut of_seen = vec![0.0; earlier + of_ready.len()];
        for (token, grad) in of_ready.chunks_mut(width).enumerate() {
            let units = self.ready[token * width..].chunks(key_dim);
            for ((grad, unit), shrink) in grad.chunks_mut(key_dim).zip(units).zip(self.shrinks[token]) {
                let along = dot(grad, unit);
                grad.iter_mut().zip(unit).for_each(|(grad, unit)| *grad = shrink * (*grad - along * unit));
            }
            for (grad, &x) in grad.iter_mut().zip(&self.mixed[token * width..]) {
                let sigmoid = sigmoid(x);
                *grad *= sigmoid * (1.0 + x * (1.0 - sigmoid));
            }
            for (of_seen, taps) in of_seen[token * width..].chunks_mut(width).zip(self.taps.chunks(width)) {
                add_products(of_seen, taps, grad);
            }
        }
        of_seen.split_off(earlier)
    }
}

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(Fma::BASELINE, -x))
}

#[inline(always)]
fn add_multiple(sums: &mut [f32], factor: f32, values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += factor * value;
    }
}

#[inline(always)]
fn add_products(sums: &mut [f32], left: &[f32], right: &[f32]) {
    for ((sum, left), right) in sums.iter_mut().zip(left).zip(right) {
        *sum += left * right;
    }
}
