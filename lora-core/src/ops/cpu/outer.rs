//! Sums of outer products of narrow rows with wide ones, as an adapter's gradients are.
//!
//! The wide operand is read once and where it lies, since packing it would take as long as the arithmetic.

use std::ops::Range;

use super::allocator::buffer;
use super::block::Block;
use super::parts::split;
#[cfg(target_arch = "x86_64")]
use super::simd::Isa;
use super::simd::{LANES, Line, prefetch_line};
use super::vector::{Vector, with_vectors};
use super::{pool, workers};

/// The sums stay in registers over this many rows.
const BLOCK_ROWS: usize = 32;
/// A task has at most this many lines of each row, which keeps its sums in the first-level cache.
const MOST_LINES: usize = 24;

/// Row-major values, and their width.
type Matrix<'a> = (&'a [f32], usize);

/// `narrowᵀ · wide`, or its transpose, if both widths suit the kernel. Each sum takes the rows in order.
pub(in crate::ops) fn sum_outer_products(
    narrow: Matrix<'_>,
    wide: Matrix<'_>,
    is_transposed: bool,
) -> Option<Vec<f32>> {
    let ((_, rank), (_, width)) = (narrow, wide);
    if !rank.is_multiple_of(8) || rank > 2 * LANES || !width.is_multiple_of(LANES) {
        return None;
    }
    let (mut output, (rows, columns)) =
        (buffer(rank * width), if is_transposed { (width, rank) } else { (rank, width) });
    // SAFETY: the tasks only write.
    let mut rest = unsafe { Block::uninitialized(&mut output, rows, columns) };
    let parts = (width / LANES).div_ceil(MOST_LINES).next_multiple_of(workers::threads());
    let tasks = split(width, parts, LANES).map(|columns| {
        (if is_transposed { rest.take_rows(columns.len()) } else { rest.take_columns(columns.len()) }, columns)
    });
    pool::for_each(tasks, |(mut out, columns)| {
        pool::with_scratch([columns.len() * rank], |[sums]| {
            sums.fill(0.0);
            let sums = sums.as_chunks_mut().0;
            with_vectors!(|zeros| add_in_best_shape(zeros, narrow, (wide, &columns), sums));
            for (first, sums) in (0..).step_by(LANES).zip(sums.chunks_exact(rank)) {
                for (index, line) in sums.iter().enumerate() {
                    match is_transposed {
                        true => (0..LANES).for_each(|lane| out.write(first + lane, index, line[lane])),
                        false => out.write_line(index, first, *line),
                    }
                }
            }
        });
    });
    // SAFETY: the tasks cover the output, and each has written all of its part.
    unsafe { output.set_len(rank * width) };
    Some(output)
}

#[inline(always)]
fn add_in_best_shape<V: Vector>(zeros: V, narrow: Matrix<'_>, wide: (Matrix<'_>, &Range<usize>), sums: &mut [Line]) {
    match V::ISA {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 if narrow.1.is_multiple_of(16) => add::<V, 16>(zeros, narrow, wide, sums),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => add::<V, 8>(zeros, narrow, wide, sums),
        _ => add::<V, 4>(zeros, narrow, wide, sums),
    }
}

/// `sums` has a line for each of `narrow`'s columns, for each line of `columns`.
#[inline(always)]
fn add<V: Vector, const SUMS: usize>(
    zeros: V,
    (narrow, rank): Matrix<'_>,
    ((wide, width), columns): (Matrix<'_>, &Range<usize>),
    sums: &mut [Line],
) {
    for (narrow, wide) in narrow.chunks(BLOCK_ROWS * rank).zip(wide.chunks(BLOCK_ROWS * width)) {
        let rows = (narrow.len() / rank).min(wide.len() / width);
        for (column, sums) in columns.clone().step_by(LANES).zip(sums.chunks_exact_mut(rank)) {
            for (first, sums) in (0..).step_by(SUMS).zip(sums.as_chunks_mut::<SUMS>().0) {
                assert!(first + SUMS <= rank && column + LANES <= width);
                let mut held = [zeros; SUMS];
                for s in 0..SUMS {
                    held[s] = zeros.load(&sums[s]);
                }
                for row in 0..rows {
                    let (factors, line) = (
                        narrow.as_ptr().wrapping_add(row * rank + first),
                        wide.as_ptr().wrapping_add(row * width + column),
                    );
                    prefetch_line::<_, true>(line.wrapping_add(BLOCK_ROWS * width));
                    prefetch_line::<_, false>(line.wrapping_add(2 * LANES));
                    // SAFETY: both operands have the row, and the assertion keeps each read inside it.
                    let (factors, line) = unsafe { (&*factors.cast::<[f32; SUMS]>(), zeros.load(&*line.cast())) };
                    for s in 0..SUMS {
                        held[s] = zeros.splat(factors[s]).mul_add(line, held[s]);
                    }
                }
                for s in 0..SUMS {
                    sums[s] = held[s].line();
                }
            }
        }
    }
}

#[cfg(test)]
#[test]
fn both_layouts_hold_the_exact_sums() {
    for (rows, rank, width) in [(1, 8, 16), (70, 16, 48), (33, 24, 800), (64, 32, 32)] {
        let narrow = Vec::from_iter((0..rows * rank).map(|at| (at % 7) as f32 - 3.0));
        let wide = Vec::from_iter((0..rows * width).map(|at| (at % 11) as f32 - 5.0));
        let [plain, transposed] =
            [false, true].map(|it| sum_outer_products((&narrow, rank), (&wide, width), it).unwrap());
        for (r, column) in (0..rank).flat_map(|r| (0..width).map(move |column| (r, column))) {
            let sum: f32 = (0..rows).map(|row| narrow[row * rank + r] * wide[row * width + column]).sum();
            assert_eq!([plain[r * width + column], transposed[column * rank + r]], [sum; 2]);
        }
    }
}
