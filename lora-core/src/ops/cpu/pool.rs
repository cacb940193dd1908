//! Parallel loops.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ops::{Range, RangeInclusive};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use half::f16;

use super::allocator::buffer;
use super::{Fma, LANES, halves, math, prefetch, vectorized, vectorized_with, workers};
use crate::ops::mutex::lock;

/// Elements in one piece of elementwise work: enough to hide the hand-over, few enough to stay in cache.
pub(in crate::ops) const CHUNK: usize = 8 * 1024;

/// Halves are widened so many at a time, so that the next ones come from memory while these are worked on.
const WIDENED: usize = 256;

/// Runs `work` on each task, in any order. A loop inside `work` stays on its thread.
pub(in crate::ops) fn for_each<T>(tasks: impl Iterator<Item = T> + Send, work: impl Fn(T) + Sync) {
    if tasks.size_hint().1.is_some_and(|count| count <= 1) {
        return tasks.for_each(work);
    }
    let tasks = Mutex::new(tasks.fuse());
    let next = || lock(&tasks).next();
    workers::share(&|| std::iter::from_fn(next).for_each(&work));
}

/// As [`for_each`], unless the work is meant for one thread.
pub(super) fn for_each_on<T>(threads: usize, tasks: impl Iterator<Item = T> + Send, work: impl Fn(T) + Sync) {
    if threads == 1 { tasks.for_each(work) } else { for_each(tasks, work) }
}

/// The results of `work` for `0..count`, in order.
pub(in crate::ops) fn map<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let mut results: Vec<Option<T>> = (0..count).map(|_| None).collect();
    for_each(results.iter_mut().enumerate(), |(index, result)| *result = Some(work(index)));
    results.into_iter().flatten().collect()
}

/// Lends `work` this thread's working space, in parts of the given lengths that hold whatever was left in them.
pub(in crate::ops) fn with_scratch<const N: usize, R>(lens: [usize; N], work: impl FnOnce([&mut [f32]; N]) -> R) -> R {
    thread_local!(static SCRATCH: Cell<Vec<f32>> = Cell::default());
    let mut scratch = SCRATCH.take();
    let lines: usize = lens.iter().map(|len| len.div_ceil(LANES)).sum();
    scratch.resize(scratch.len().max((1 + lines) * LANES), 0.0);
    // Each part starts a cache line, so that no vector straddles two.
    let start = scratch.as_ptr().align_offset(LANES * size_of::<f32>()).min(LANES);
    let mut rest = &mut scratch[start..];
    let result =
        work(lens.map(|len| &mut rest.split_off_mut(..len.next_multiple_of(LANES)).unwrap_or_default()[..len]));
    SCRATCH.set(scratch);
    result
}

/// Builds `N` vectors of `len` elements in parallel, a range of `chunk` elements at a time.
///
/// # Safety
///
/// `fill` must write every element that it is given.
unsafe fn build_uninitialized<const N: usize>(
    len: usize,
    chunk: usize,
    fill: impl Fn(Range<usize>, [&mut [MaybeUninit<f32>]; N]) + Sync,
) -> [Vec<f32>; N] {
    let mut outputs: [Vec<f32>; N] = std::array::from_fn(|_| buffer(len));
    let mut chunks = outputs.each_mut().map(|output| output.spare_capacity_mut()[..len].chunks_mut(chunk));
    let tasks =
        (0..len).step_by(chunk).map(|start| (start, chunks.each_mut().map(|rest| rest.next().unwrap_or_default())));
    for_each(tasks, |(start, parts)| fill(start..len.min(start + chunk), parts));
    for output in &mut outputs {
        // SAFETY: the chunks cover `0..len`, and `fill` has written each.
        unsafe { output.set_len(len) };
    }
    outputs
}

/// Builds `N` vectors of `len` elements. `fill` gets a range of whole rows of `width`, zeroed, in each of them.
pub(in crate::ops) fn build<const N: usize>(
    len: usize,
    width: usize,
    fill: impl Fn(Range<usize>, [&mut [f32]; N]) + Sync,
) -> [Vec<f32>; N] {
    // SAFETY: every element is zeroed before it is lent.
    unsafe {
        build_uninitialized(len, (CHUNK / width).max(1) * width, |range, parts| {
            let zeroed = parts.map(|part| {
                part.fill(MaybeUninit::new(0.0));
                part.assume_init_mut()
            });
            fill(range, zeroed);
        })
    }
}

/// `vec![0.0; len]`, written by all threads.
pub(in crate::ops) fn zeros(len: usize) -> Vec<f32> {
    let [zeros] = build(len, 1, |_, _| {});
    zeros
}

/// Builds a vector a row at a time. `fill` gets the row's range and its zeroed elements.
pub(in crate::ops) fn build_rows(len: usize, width: usize, fill: impl Fn(Range<usize>, &mut [f32]) + Sync) -> Vec<f32> {
    let [output] = build(len, width, |range, [rows]| {
        for (start, row) in range.step_by(width).zip(rows.chunks_exact_mut(width)) {
            fill(start..start + width, row);
        }
    });
    output
}

/// The elements of an input.
#[derive(Clone, Copy)]
pub(in crate::ops) enum Values<'a> {
    Singles(&'a [f32]),
    Halves(&'a [f16]),
}

impl<'a> From<&'a [f32]> for Values<'a> {
    fn from(values: &'a [f32]) -> Self {
        Self::Singles(values)
    }
}

/// `values` in f16, unless some are too large for it, or a whole stretch of them is too small.
pub(in crate::ops) fn halved(values: &[f32]) -> Option<Vec<f16>> {
    const PEAKS: RangeInclusive<f32> = 0.01..=f16::MAX.to_f32_const();
    let (mut halves, fits) = (buffer(values.len()), AtomicBool::new(true));
    let tasks = halves.spare_capacity_mut().chunks_mut(4 * CHUNK).zip(values.chunks(4 * CHUNK));
    for_each(tasks, |(halves, values)| {
        for (halves, values) in halves.chunks_mut(CHUNK).zip(values.chunks(CHUNK)) {
            let peak = vectorized(
                #[inline(always)]
                || math::peak(values),
            );
            if PEAKS.contains(&peak) {
                halves::narrow(values, &mut halves[..values.len()])
            } else {
                fits.store(false, Relaxed)
            }
        }
    });
    fits.into_inner().then(|| {
        // SAFETY: each stretch has fitted, and so has been written.
        unsafe { halves.set_len(values.len()) };
        halves
    })
}

/// Maps the elements of `N` inputs of one length to those of `M` outputs. Mark `map` `#[inline(always)]`.
pub(in crate::ops) fn map_elements<'a, const N: usize, const M: usize>(
    inputs: [impl Into<Values<'a>>; N],
    map: impl Fn(Fma, [f32; N]) -> [f32; M] + Sync,
) -> [Vec<f32>; M] {
    let inputs = inputs.map(Into::into);
    let len = match inputs[0] {
        Values::Singles(values) => values.len(),
        Values::Halves(values) => values.len(),
    };
    let step = if inputs.iter().any(|input| matches!(input, Values::Halves(_))) { WIDENED } else { len.min(4 * CHUNK) };
    // SAFETY: `map_into` writes the whole of each output.
    unsafe {
        build_uninitialized(len, 4 * CHUNK, |range, mut outputs| {
            with_scratch([step; N], |mut widened| {
                for start in range.clone().step_by(step) {
                    let range = start..range.end.min(start + step);
                    for (widened, input) in widened.iter_mut().zip(inputs) {
                        if let Values::Halves(halves) = input {
                            prefetch(halves.as_ptr().wrapping_add(start + 2 * WIDENED), WIDENED);
                            halves::widen(&halves[range.clone()], &mut widened[..range.len()]);
                        }
                    }
                    let inputs = std::array::from_fn(|index| match inputs[index] {
                        Values::Singles(values) => &values[range.clone()],
                        Values::Halves(_) => &widened[index][..range.len()],
                    });
                    let outputs = outputs.each_mut().map(|rest| rest.split_off_mut(..range.len()).unwrap_or_default());
                    vectorized_with(
                        #[inline(always)]
                        |fma| map_into(fma, inputs, outputs, &map),
                    );
                }
            });
        })
    }
}

#[inline(always)]
fn map_into<const N: usize, const M: usize>(
    fma: Fma,
    inputs: [&[f32]; N],
    mut outputs: [&mut [MaybeUninit<f32>]; M],
    map: &impl Fn(Fma, [f32; N]) -> [f32; M],
) {
    let len = inputs[0].len();
    // Also lets the compiler drop the bounds checks, and so vectorise the loop.
    assert!(inputs.iter().all(|input| input.len() == len) && outputs.iter().all(|output| output.len() == len));
    for index in 0..len {
        let mut elements = [0.0; N];
        for (element, input) in elements.iter_mut().zip(inputs) {
            *element = input[index];
        }
        for (output, result) in outputs.iter_mut().zip(map(fma, elements)) {
            output[index].write(result);
        }
    }
}
