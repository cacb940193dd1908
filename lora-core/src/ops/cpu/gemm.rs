//! The threaded matrix product. candle's own, and the `gemm` crate's, cannot take 16-bit or quantised weights beside
//! f32 inputs, nor add the adapter's term in the same pass.
//!
//! The right operand is widened and packed one cache-sized block at a time, by the thread that is about to
//! use it. That costs a few percent, and spares a packed copy of each weight for each direction of the pass.
//! The order of every sum depends on the shapes alone, so the number of threads never changes a result.

use std::cell::RefCell;
use std::ops::Range;

use super::allocator::buffer;
use super::block::Block;
use super::matrix::Term;
use super::method::Method;
use super::pack::Packed;
use super::parts::{in_parts, split, strips, upcoming};
use super::simd::LANES;
use super::tile::{Start, TILE_ROWS, sweep};
use super::{dots, integer, workers};

/// A packed block is at most this deep, which keeps it in the second-level cache.
const BLOCK_DEPTH: usize = 768;
/// Blocks of the depth start at multiples of this, so that few quantised blocks are decoded twice.
const DEPTH_STEP: usize = 32;
/// A second term no deeper than this joins the first one's last block, and so needs no pass over the output.
const MOST_FUSED_DEPTH: usize = 64;
/// Up to this many rows, dot products straight from the weight beat packing it.
const FEW_ROWS: usize = 3;
/// Dot products of several rows are cut finer than one strip a thread, so that no thread waits long for another.
const STRIPS_EACH: usize = 4;
/// Fewer rows have too little arithmetic to hide a fetch behind. With more, packing is too small a share to matter.
const FETCHING_ROWS: Range<usize> = 96..1024;
/// Multiply-adds below which a second thread costs more than it saves.
const PARALLEL_WORK: usize = 48 * 1024;
/// Reading an element from memory takes as long as this many multiply-adds.
const READ_COST: usize = 6;

/// `bias + Σ left · right`, row-major.
pub(in crate::ops) fn product(terms: &[Term<'_>], bias: Option<&[f32]>) -> Vec<f32> {
    let (rows, columns) = (terms[0].0.rows, terms[0].1.columns());
    let mut out = buffer(rows * columns);
    // SAFETY: unless it starts from the output, `multiply` writes every element before it reads it.
    unsafe {
        multiply(Block::uninitialized(&mut out, rows, columns), bias.map_or(Start::Zero, Start::Bias), terms);
        out.set_len(rows * columns);
    }
    out
}

/// Sets `out` to `start + Σ left · right`.
pub(in crate::ops) fn multiply(out: Block<'_>, start: Start<'_>, terms: &[Term<'_>]) {
    let work = out.rows().max(READ_COST) * out.columns() * terms.iter().map(|(left, _)| left.depth).sum::<usize>();
    multiply_on(if work < PARALLEL_WORK { 1 } else { workers::threads() }, out, start, terms);
}

/// As [`multiply`], for a caller that is itself a task of the pool.
pub(in crate::ops) fn multiply_on_this_thread(out: Block<'_>, start: Start<'_>, terms: &[Term<'_>]) {
    multiply_on(1, out, start, terms);
}

fn multiply_on(threads: usize, mut out: Block<'_>, mut start: Start<'_>, mut terms: &[Term<'_>]) {
    let (rows, columns) = (out.rows(), out.columns());
    assert!(!terms.is_empty());
    for (left, right) in terms {
        assert!(left.rows == rows && left.depth > 0 && left.depth == right.depth() && right.columns() == columns);
    }
    let method = Method::current();
    let prefers_dots = method == Method::Dots || (method == Method::ByShape && rows <= FEW_ROWS);
    if prefers_dots && terms.iter().all(|(left, right)| right.transposed && left.depth_stride == 1) {
        let strips: Vec<_> =
            split(columns, if threads == 1 { 1 } else { threads * rows.min(STRIPS_EACH) }, LANES).collect();
        return in_parts(threads, &mut out, start, &strips, |out, mut start, rows, columns| {
            for (left, right) in terms {
                dots::multiply(out, start, &left.part(rows, &(0..left.depth)), right, columns);
                start = Start::Output;
            }
        });
    }
    // Every strip takes one block of the depth before any takes the next, so that much of the left stays in the cache.
    let strips = strips(columns, threads);
    while let Some(term) = terms.split_off_first() {
        let (whole, in_integers) = (term.0.depth, term.1.in_integers && !prefers_dots);
        let blocks = whole.div_ceil(if in_integers { integer::BLOCK_DEPTH } else { BLOCK_DEPTH });
        for depth in split(whole, blocks, DEPTH_STEP) {
            let can_fuse = depth.end == whole && terms.first().is_some_and(|(next, _)| next.depth <= MOST_FUSED_DEPTH);
            let fused = if can_fuse && method == Method::ByShape { terms.split_off_first() } else { None };
            if in_integers {
                integer::multiply(threads, &mut out, start, (term, &depth), fused);
            } else {
                in_parts(threads, &mut out, start, &strips, |out, start, rows, columns| {
                    let upcoming = upcoming(&strips, columns, threads);
                    multiply_by_tiles(out, start, (term, &depth), fused, rows, columns, upcoming);
                });
            }
            start = Start::Output;
        }
    }
}

/// One block of a term's depth, and the whole of a shallow second term, in one pass over the output.
///
/// Meanwhile it fetches the `upcoming` columns, so that packing them need not wait for memory.
fn multiply_by_tiles(
    out: &mut Block<'_>,
    start: Start<'_>,
    ((left, right), depth): (&Term<'_>, &Range<usize>),
    fused: Option<&Term<'_>>,
    rows: &Range<usize>,
    columns: &Range<usize>,
    upcoming: Option<&Range<usize>>,
) {
    thread_local!(static PACKED: RefCell<Packed> = RefCell::default());
    PACKED.with_borrow_mut(|packed| {
        let fused_depth = 0..fused.map_or(0, |(next, _)| next.depth);
        packed.reshape(depth.len() + fused_depth.len(), columns.len());
        packed.fill(0, right, depth, columns);
        if let Some((_, next)) = fused {
            packed.fill(depth.len(), next, &fused_depth, columns);
        }
        let (mut runs, part) = match upcoming.filter(|_| FETCHING_ROWS.contains(&rows.len())) {
            Some(columns) if right.transposed => (columns.clone(), depth),
            Some(columns) => (depth.clone(), columns),
            None => (0..0, depth),
        };
        let height = if columns.len() <= LANES { 2 * TILE_ROWS } else { TILE_ROWS };
        let runs_each = runs.len().div_ceil(rows.len().div_ceil(height));
        for first in rows.clone().step_by(height) {
            runs.by_ref().take(runs_each).for_each(|run| right.prefetch(run, part));
            let rows = first..rows.end.min(first + height);
            let (mut out, left, panels) = (out.take_rows(height), left.part(&rows, depth), packed.from(0, 0));
            match fused {
                Some((next, _)) => sweep(&mut out, start, &[left, next.part(&rows, &fused_depth)], panels),
                None => sweep(&mut out, start, &[left], panels),
            }
        }
    });
}
