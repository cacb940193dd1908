//! Keys and values, rounded once for all the queries that see them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::{TILE_KEYS, padded_dim, set_row};
use crate::ops::attention::{Angles, Attention, Packing};
use crate::ops::cpu::{
    LANES, Left, PATCH_ROWS, RoundedRows, Rounding, Vector, pool, prefetch, transpose_lines, with_vectors,
};

/// One key head of one sequence.
pub(super) struct Keys {
    pub(super) len: usize,
    pub(super) tiles: Vec<Arc<KeyTile>>,
    /// The most that a level of a key stands for.
    pub(super) largest_scale: f32,
}

/// Up to [`TILE_KEYS`] of them, with zeros up to a whole patch.
#[derive(Default)]
pub(super) struct KeyTile {
    pub(super) len: usize,
    /// `[keys, dim]`, rotated.
    pub(super) keys: RoundedRows,
    /// `[keys, dim]`, in the backward pass only.
    pub(super) values: RoundedRows,
    /// `[dim, keys]`: the values in the forward pass, the rotated keys in the backward one.
    pub(super) weighted: RoundedRows,
    largest_scale: f32,
}

impl Keys {
    /// For each key head of each sequence of a group, unless it is unfit.
    pub(super) fn of_batch(
        (attention, angles): (&Attention, &Angles),
        tensors: [&[f32]; 2],
        (packing, group): (&Packing, &Range<usize>),
        for_backward: bool,
    ) -> Vec<Option<Self>> {
        // Sequences that share a prefix share its whole tiles. A tile's last row tells which rows come before it.
        let (mut distinct, mut by_last_row, heads) = (Vec::new(), HashMap::new(), attention.kv_heads);
        let sequences = Vec::from_iter(group.clone().map(|sequence| {
            let rows = Vec::from_iter(packing.runs(sequence).flatten());
            let tiles = rows.chunks(TILE_KEYS).zip((0..).step_by(TILE_KEYS)).map(|(rows, position)| {
                *by_last_row.entry(rows[rows.len() - 1]).or_insert_with(|| {
                    distinct.push((rows.to_vec(), position));
                    distinct.len() - 1
                })
            });
            (rows.len(), Vec::from_iter(tiles))
        }));
        let rounded = pool::map(distinct.len() * heads, |index| {
            let (rows, position) = &distinct[index / heads];
            let starts = Vec::from_iter(rows.iter().map(|row| (row * heads + index % heads) * attention.dim));
            let tile = pool::with_scratch([TILE_KEYS * padded_dim(attention); 3], |scratch| {
                let (setting, place) = ((attention, angles), (&starts[..], *position));
                with_vectors!(|zeros| KeyTile::new(zeros, setting, tensors, place, for_backward, scratch))
            });
            tile.map(Arc::new)
        });
        let of_head = |(len, tiles): &(usize, Vec<usize>), head: usize| {
            let tiles = tiles.iter().map(|tile| rounded[tile * heads + head].clone()).collect::<Option<Vec<_>>>()?;
            let largest_scale = tiles.iter().map(|tile| tile.largest_scale).fold(0.0, f32::max);
            Some(Self { len: *len, tiles, largest_scale })
        };
        sequences.iter().flat_map(|sequence| (0..heads).map(move |head| of_head(sequence, head))).collect()
    }
}

impl KeyTile {
    /// `starts` has the place of each key in its tensor.
    #[inline(always)]
    fn new(
        zeros: impl Vector,
        (attention, angles): (&Attention, &Angles),
        tensors: [&[f32]; 2],
        (starts, position): (&[usize], usize),
        for_backward: bool,
        [keys, values, transposed]: [&mut [f32]; 3],
    ) -> Option<Self> {
        const ROWS_AHEAD: usize = 6;
        let (dim, wide) = (attention.dim, padded_dim(attention));
        let (len, height) = (starts.len().next_multiple_of(PATCH_ROWS), starts.len().next_multiple_of(LANES));
        for (staged, tensor) in [&mut *keys, &mut *values].into_iter().zip(tensors) {
            for (row, &start) in staged.chunks_exact_mut(wide).zip(starts) {
                prefetch(tensor.as_ptr().wrapping_add(start + ROWS_AHEAD * attention.kv_heads * dim), dim);
                set_row(zeros, row, &tensor[start..start + dim], 1.0);
            }
            staged[starts.len() * wide..height * wide].fill(0.0);
        }
        for (key, position) in keys.chunks_exact_mut(wide).zip(position..position + starts.len()) {
            angles.rotate(key, position, 1.0);
        }
        let weighted = if for_backward { &*keys } else { &*values };
        transpose_lines(zeros, weighted[..height * wide].as_chunks().0, wide / LANES, transposed.as_chunks_mut().0);

        let (mut tile, across) = (Self { len, ..Self::default() }, Rounding::EVEN.with_negligible_tail());
        let is_fit = tile.keys.round(across, &Left::new(&keys[..len * wide], wide))
            && tile.weighted.round(Rounding::BESIDE_WEIGHTS, &Left::strided(transposed, wide, len, height))
            && (!for_backward || tile.values.round(across, &Left::new(&values[..len * wide], wide)));
        is_fit.then(|| Self { largest_scale: tile.keys.largest_scale(), ..tile })
    }
}
