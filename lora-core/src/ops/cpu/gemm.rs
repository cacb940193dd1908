//! The threaded matrix product.
//!
//! The right operand is widened and packed one cache-sized block at a time, by the thread that is about to
//! use it. That costs a few percent, and spares a packed copy of each weight for each direction of the pass.
//! The order of every sum depends on the shapes alone, so the number of threads never changes a result.

use std::cell::RefCell;
use std::ops::Range;

use super::block::Block;
use super::matrix::{Left, Right};
use super::pack::Packed;
use super::simd::{LANES, vectorized};
use super::tile::{Start, TILE_ROWS, sweep};
use super::{math, pool};
use crate::ops::weight::BLOCK;

/// A packed block is at most this deep and this many panels wide, which keeps it in the second-level cache.
const BLOCK_DEPTH: usize = 384;
const BLOCK_PANELS: usize = 9;
/// A second term no deeper than this joins the first one's last block, and so needs no pass over the output.
const RIDING_DEPTH: usize = 64;
/// Up to this many rows, dot products straight from the weight beat packing it.
const FEW_ROWS: usize = 3;
/// Multiply-adds below which a second thread costs more than it saves.
const PARALLEL_WORK: usize = 48 * 1024;

/// One product of a sum of products.
pub(in crate::ops) type Term<'a> = (Left<'a>, Right<'a>);

/// `bias + Σ left · right`, row-major.
pub(in crate::ops) fn product(terms: &[Term<'_>], bias: Option<&[f32]>) -> Vec<f32> {
    let (rows, columns) = (terms[0].0.rows, terms[0].1.columns());
    let mut out = Vec::with_capacity(rows * columns);
    // SAFETY: unless it starts from the output, `multiply` writes every element before it reads it.
    unsafe {
        multiply(Block::uninitialized(&mut out, rows, columns), bias.map_or(Start::Zero, Start::Bias), terms);
        out.set_len(rows * columns);
    }
    out
}

/// Sets `out` to `start + Σ left · right`.
pub(in crate::ops) fn multiply(out: Block<'_>, start: Start<'_>, terms: &[Term<'_>]) {
    let work = out.rows() * out.columns() * terms.iter().map(|(left, _)| left.depth).sum::<usize>();
    multiply_on(if work < PARALLEL_WORK { 1 } else { pool::threads() }, out, start, terms);
}

/// As [`multiply`], for a caller that is itself a task of the pool.
pub(in crate::ops) fn multiply_on_this_thread(out: Block<'_>, start: Start<'_>, terms: &[Term<'_>]) {
    multiply_on(1, out, start, terms);
}

fn multiply_on(threads: usize, mut out: Block<'_>, start: Start<'_>, terms: &[Term<'_>]) {
    let (rows, columns) = (out.rows(), out.columns());
    assert!(!terms.is_empty());
    for (left, right) in terms {
        assert!(left.rows == rows && left.depth > 0 && left.depth == right.depth() && right.columns() == columns);
    }
    let by_dots = rows <= FEW_ROWS && terms.iter().all(|(left, right)| right.transposed && left.depth_stride == 1);

    let (row_parts, column_parts) = if by_dots { (1, threads) } else { grid(columns, threads) };
    let mut tasks = Vec::with_capacity(row_parts * column_parts);
    for columns in split(columns, column_parts, LANES) {
        let mut strip = out.take_columns(columns.len());
        tasks
            .extend(split(rows, row_parts, TILE_ROWS).map(|rows| (strip.take_rows(rows.len()), rows, columns.clone())));
    }
    let run = |(mut out, rows, columns): (Block<'_>, Range<usize>, Range<usize>)| {
        let start = if let Start::Bias(bias) = start { Start::Bias(&bias[columns.clone()]) } else { start };
        match by_dots {
            true => multiply_by_dots(&mut out, start, terms, &columns),
            false => multiply_by_tiles(&mut out, start, terms, &rows, &columns),
        }
    };
    if threads == 1 { tasks.into_iter().for_each(run) } else { pool::for_each(tasks.into_iter(), run) }
}

/// How many parts to cut the rows and the columns into. Cutting rows repeats the packing, so it comes last.
fn grid(columns: usize, threads: usize) -> (usize, usize) {
    let panels = columns.div_ceil(LANES);
    let fewest = panels.div_ceil(BLOCK_PANELS).max(1);
    let even = fewest.next_multiple_of(threads);
    if panels >= 4 * even { (1, even) } else { (threads.div_ceil(fewest), fewest) }
}

/// Cuts `0..len` at multiples of `unit` into at most `parts` ranges of nearly one size.
fn split(len: usize, parts: usize, unit: usize) -> impl Iterator<Item = Range<usize>> {
    let edge = move |part: usize| len.min(len.div_ceil(unit) * part / parts * unit);
    (0..parts).map(move |part| edge(part)..edge(part + 1)).filter(|range| !range.is_empty())
}

fn multiply_by_tiles(
    out: &mut Block<'_>,
    mut start: Start<'_>,
    mut terms: &[Term<'_>],
    rows: &Range<usize>,
    columns: &Range<usize>,
) {
    thread_local!(static PACKED: RefCell<Packed> = RefCell::default());
    PACKED.with_borrow_mut(|packed| {
        while let Some((left, right)) = terms.split_off_first() {
            for depth in split(left.depth, left.depth.div_ceil(BLOCK_DEPTH), BLOCK) {
                let rider = terms.first().filter(|(next, _)| depth.end == left.depth && next.depth <= RIDING_DEPTH);
                packed.reshape(depth.len() + rider.map_or(0, |(next, _)| next.depth), columns.len());
                packed.fill(0, right, &depth, columns);
                let left = left.part(rows, &depth);
                if let Some((next_left, next_right)) = rider {
                    let whole = 0..next_left.depth;
                    packed.fill(depth.len(), next_right, &whole, columns);
                    sweep(out, start, &[left, next_left.part(rows, &whole)], packed.from(0, 0));
                    terms = &terms[1..];
                } else {
                    sweep(out, start, &[left], packed.from(0, 0));
                }
                start = Start::Output;
            }
        }
    });
}

/// The matrix-vector path of decoding, which is bound by how fast the weight streams from memory.
fn multiply_by_dots(out: &mut Block<'_>, mut start: Start<'_>, terms: &[Term<'_>], columns: &Range<usize>) {
    const ELEMENTS_AHEAD: usize = 2048;
    for (left, right) in terms {
        let whole = 0..left.depth;
        let ahead = ELEMENTS_AHEAD.div_ceil(left.depth);
        let mut widened = vec![0.0; left.depth];
        vectorized(
            #[inline(always)]
            || {
                for (column, run) in columns.clone().enumerate() {
                    right.prefetch(run + ahead, &whole);
                    let weights = right.widen(run, &whole, &mut widened);
                    for row in 0..left.rows {
                        let addend = match start {
                            Start::Zero => 0.0,
                            Start::Bias(bias) => bias[column],
                            Start::Output => out.row(row)[column],
                        };
                        let inputs = &left.data[row * left.row_stride..][..left.depth];
                        out.write(row, column, addend + math::dot(inputs, weights));
                    }
                }
            },
        );
        start = Start::Output;
    }
}
