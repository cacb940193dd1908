//! The matrix product of decoding: dot products straight from the weight, with nothing packed.
//!
//! Each output is summed in one order, however many rows there are.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::marker::PhantomData;
use std::ops::Range;

use super::block::Block;
use super::matrix::{Elements, Left, Right, widen_bf16};
use super::simd::{ISA, Isa, LANES, Lanes, Line, prefetch_line};
#[cfg(target_arch = "x86_64")]
use super::square::totals;
use super::tile::Start;
use crate::ops::formats::WithDecoder;

/// How far each column is fetched ahead of its use.
const BYTES_AHEAD: usize = 1024;
/// Up to this depth, an adapter's, adding up the lanes would take longer than the products.
#[cfg(target_arch = "x86_64")]
const MOST_SHALLOW: usize = 64;

/// Sets `out` to `start + left · right`, for some `columns` of a transposed `right`.
pub(super) fn multiply(
    out: &mut Block<'_>,
    start: Start<'_>,
    left: &Left<'_>,
    right: &Right<'_>,
    columns: &Range<usize>,
) {
    let job = Job { out: out.reborrow(), start, left, columns };
    // SAFETY: `ISA` names only instructions that the processor has.
    unsafe {
        match *ISA {
            Isa::Portable => Kernel::<Line, 2, 2>::new(job).run(right),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => run_avx2(job, right),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => run_avx512(job, right),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => Kernel::<super::simd::Neon, 2, 2>::new(job).run(right),
        }
    }
}

struct Job<'a> {
    out: Block<'a>,
    start: Start<'a>,
    left: &'a Left<'a>,
    columns: &'a Range<usize>,
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,f16c")]
fn run_avx2(job: Job<'_>, right: &Right<'_>) {
    // SAFETY: this function has the instructions.
    unsafe { Kernel::<[__m256; 2], 2, 2>::new(job) }.run(right);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
fn run_avx512(job: Job<'_>, right: &Right<'_>) {
    if let Elements::F32(data) = right.elements
        && job.left.depth <= MOST_SHALLOW
        && job.left.depth.is_multiple_of(LANES)
        && job.columns.len().is_multiple_of(LANES)
    {
        return run_shallow(job, data);
    }
    // SAFETY: this function has the instructions.
    unsafe { Kernel::<[__m512; 1], 4, 4>::new(job) }.run(right);
}

/// A line of the output at a time, with the bits that [`Kernel`] gives. The depth and the columns are whole lines.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
fn run_shallow(Job { mut out, start, left, columns }: Job<'_>, data: &[f32]) {
    let (load, lines) = (|line: &Line| <[__m512; 1]>::load(*line)[0], left.depth / LANES);
    let weights = data[columns.start * left.depth..columns.end * left.depth].as_chunks().0;
    for (weights, column) in weights.chunks_exact(LANES * lines).zip((0..).step_by(LANES)) {
        for row in 0..left.rows {
            let mut sums = [_mm512_setzero_ps(); LANES];
            for (line, input) in left.data[row * left.row_stride..][..left.depth].as_chunks().0.iter().enumerate() {
                for (index, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: each of the sixteen columns has as many lines as the input.
                    let weights = unsafe { weights.get_unchecked(index * lines + line) };
                    prefetch_line::<_, true>(weights.as_ptr().wrapping_byte_add(4 * BYTES_AHEAD));
                    *sum = _mm512_fmadd_ps(load(input), load(weights), *sum);
                }
            }
            let sums = [_mm512_add_ps(load(&start.line(&mut out, row, column)), totals(sums))].store();
            out.write_line(row, column, sums);
        }
    }
}

/// A job in tiles of so many rows and columns. One exists only if the processor has the instructions of `V`.
struct Kernel<'a, V, const ROWS: usize, const COLUMNS: usize>(Job<'a>, PhantomData<V>);

impl<V: Lanes, const ROWS: usize, const COLUMNS: usize> WithDecoder for Kernel<'_, V, ROWS, COLUMNS> {
    #[inline(always)]
    fn decode_with<const WEIGHTS: usize, const BYTES: usize>(
        self,
        blocks: &[u8],
        decode: impl Fn(&[u8; BYTES], usize) -> ([i8; LANES], f32, Option<f32>),
    ) {
        self.over::<u8, WEIGHTS, BYTES>(
            blocks,
            #[inline(always)]
            |block, line| {
                // SAFETY: the kernel exists.
                unsafe {
                    match decode(block, line) {
                        (levels, scale, None) => V::scaled(levels, scale),
                        (levels, scale, Some(offset)) => {
                            V::splat(offset).add_product(V::scaled(levels, 1.0), V::splat(scale))
                        }
                    }
                }
            },
            |_| unreachable!("a quantised row is whole blocks"),
        );
    }
}

#[expect(clippy::needless_range_loop, reason = "constant ranges unroll, which keeps the sums in registers")]
impl<'a, V: Lanes, const ROWS: usize, const COLUMNS: usize> Kernel<'a, V, ROWS, COLUMNS> {
    /// # Safety
    ///
    /// The processor must have the instructions of `V`.
    #[inline(always)]
    unsafe fn new(job: Job<'a>) -> Self {
        Self(job, PhantomData)
    }

    #[inline(always)]
    fn run(self, right: &Right<'_>) {
        match right.elements {
            Elements::F32(data) => self.over::<_, LANES, LANES>(
                data,
                #[inline(always)]
                |line, _| V::load(*line),
                |value| value,
            ),
            // A block is a cache line, and takes one fetch.
            Elements::BF16(data) => self.over::<_, { 2 * LANES }, { 2 * LANES }>(
                data,
                #[inline(always)]
                |block, line| V::load(std::array::from_fn(|lane| widen_bf16(block[line * LANES + lane]))),
                widen_bf16,
            ),
            Elements::F16(data) => self.over::<_, { 2 * LANES }, { 2 * LANES }>(
                data,
                #[inline(always)]
                // SAFETY: the kernel exists.
                |block, line| unsafe { V::widened(&block.as_chunks().0[line]) },
                f32::from,
            ),
            Elements::Quantized(data, format) => format.with_decoder(data, self),
        }
    }

    /// For weights stored in blocks of `SIZE` elements. `widen` gives one line of a block, and `widen_one` an element
    /// past the last whole block.
    #[inline(always)]
    fn over<T: Copy, const WEIGHTS: usize, const SIZE: usize>(
        mut self,
        data: &[T],
        widen: impl Fn(&[T; SIZE], usize) -> V,
        widen_one: impl Fn(T) -> f32,
    ) {
        let (left, columns) = (self.0.left, self.0.columns);
        let run = left.depth / WEIGHTS * SIZE + left.depth % WEIGHTS;
        // A tile's columns lie far apart, since memory is read fastest as a few long streams.
        let (apart, tiles) = (columns.len().div_ceil(COLUMNS), (left.rows / ROWS + left.rows % ROWS).max(1));
        for first in 0..apart {
            let mut runs: [&[T]; COLUMNS] = [&[]; COLUMNS];
            for c in 0..COLUMNS {
                runs[c] = &data[(columns.start + first + c * apart).min(columns.end - 1) * run..][..run];
            }
            let (places, grouped) = ((first..columns.len()).step_by(apart), left.rows - left.rows % ROWS);
            // Each tile fetches its share of what comes next, so that memory is busy during all of them.
            let mut ahead = (size_of_val(runs[0]).max(BYTES_AHEAD), size_of::<[T; SIZE]>().div_ceil(tiles));
            for row in (0..grouped).step_by(ROWS) {
                self.tile::<T, WEIGHTS, SIZE, ROWS>(row, (runs, places.clone()), &mut ahead, &widen, &widen_one);
            }
            for row in grouped..left.rows {
                self.tile::<T, WEIGHTS, SIZE, 1>(row, (runs, places.clone()), &mut ahead, &widen, &widen_one);
            }
        }
    }

    /// `places` has the column of each run. A run past its end only fills the tile. Each block fetches what
    /// lies `ahead` of the runs' starts, which then moves on by a `step`.
    #[inline(always)]
    fn tile<T: Copy, const WEIGHTS: usize, const SIZE: usize, const HEIGHT: usize>(
        &mut self,
        row: usize,
        (runs, mut places): ([&[T]; COLUMNS], impl Iterator<Item = usize>),
        (ahead, step): &mut (usize, usize),
        widen: &impl Fn(&[T; SIZE], usize) -> V,
        widen_one: &impl Fn(T) -> f32,
    ) {
        let Job { out, start, left, .. } = &mut self.0;
        let (blocks, mut inputs) = (left.depth / WEIGHTS, [&left.data[..0]; HEIGHT]);
        for r in 0..HEIGHT {
            inputs[r] = &left.data[(row + r) * left.row_stride..][..left.depth];
        }
        // Otherwise the compiler works each address out again at every step.
        let (runs, inputs) = std::hint::black_box((runs, inputs));
        // SAFETY: the kernel exists, and each run and each input holds this many blocks.
        let mut totals = unsafe {
            let mut sums = [[V::splat(0.0); COLUMNS]; HEIGHT];
            for block in 0..blocks {
                for c in 0..COLUMNS {
                    let stored = runs[c].as_ptr().cast::<[T; SIZE]>().add(block);
                    prefetch_line::<_, true>(runs[c].as_ptr().wrapping_byte_add(*ahead + block * *step));
                    for line in 0..WEIGHTS / LANES {
                        let weights = widen(&*stored, line);
                        for r in 0..HEIGHT {
                            let input = *inputs[r].as_ptr().add(block * WEIGHTS + line * LANES).cast::<Line>();
                            sums[r][c] = sums[r][c].add_product(V::load(input), weights);
                        }
                    }
                }
            }
            totals_of(sums)
        };
        *ahead += blocks * *step;
        for at in 0..left.depth % WEIGHTS {
            for (totals, input) in totals.iter_mut().zip(inputs) {
                for (total, run) in totals.iter_mut().zip(runs) {
                    *total += input[blocks * WEIGHTS + at] * widen_one(run[blocks * SIZE + at]);
                }
            }
        }
        for c in 0..COLUMNS {
            let Some(column) = places.next() else { break };
            for r in 0..HEIGHT {
                let addend = start.at(out, row + r, column);
                out.write(row + r, column, addend + totals[r][c]);
            }
        }
    }
}

/// Needs the instructions of `V`.
#[inline(always)]
unsafe fn totals_of<V: Lanes, const HEIGHT: usize, const COLUMNS: usize>(
    sums: [[V; COLUMNS]; HEIGHT],
) -> [[f32; COLUMNS]; HEIGHT] {
    let mut found = [[0.0; COLUMNS]; HEIGHT];
    // Only AVX-512 has tiles of sixteen sums.
    #[cfg(target_arch = "x86_64")]
    if HEIGHT * COLUMNS == LANES {
        let mut lines = [<[__m512; 1]>::load([0.0; LANES])[0]; LANES];
        for index in 0..LANES {
            [lines[index]] = Lanes::load(sums[index / COLUMNS][index % COLUMNS].store());
        }
        // SAFETY: the caller has the instructions.
        found.as_flattened_mut().copy_from_slice(&[unsafe { totals(lines) }].store());
        return found;
    }
    for r in 0..HEIGHT {
        for c in 0..COLUMNS {
            // SAFETY: the caller has the instructions.
            found[r][c] = unsafe { sums[r][c].total() };
        }
    }
    found
}
