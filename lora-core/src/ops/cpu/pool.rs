//! Parallel loops, on the pool that candle's own elementwise operations use, so that no two pools compete.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use candle_core::utils::barrier_pool;

/// Elements in one piece of elementwise work: enough to hide the hand-over, few enough to stay in cache.
pub(in crate::ops) const CHUNK: usize = 8 * 1024;

pub(super) fn threads() -> usize {
    barrier_pool().n_workers() + 1
}

/// Runs `work` on each task, in any order. `work` must not use the pool itself.
pub(in crate::ops) fn for_each<T>(tasks: impl Iterator<Item = T> + Send, work: impl Fn(T) + Sync) {
    if tasks.size_hint().1.is_some_and(|count| count <= 1) {
        return tasks.for_each(work);
    }
    let tasks = Mutex::new(tasks.fuse());
    let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
    barrier_pool().execute(|_| std::iter::from_fn(next).for_each(&work));
}

/// The results of `work` for `0..count`, in order.
pub(in crate::ops) fn map<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let mut results: Vec<Option<T>> = (0..count).map(|_| None).collect();
    for_each(results.iter_mut().enumerate(), |(index, result)| *result = Some(work(index)));
    results.into_iter().flatten().collect()
}

/// Builds `N` vectors of `len` elements. `fill` gets a range of whole rows of `width`, zeroed, in each of them.
pub(in crate::ops) fn build<const N: usize>(
    len: usize,
    width: usize,
    fill: impl Fn(Range<usize>, [&mut [f32]; N]) + Sync,
) -> [Vec<f32>; N] {
    let chunk = (CHUNK / width).max(1) * width;
    let mut outputs: [Vec<f32>; N] = std::array::from_fn(|_| Vec::with_capacity(len));
    let mut chunks = outputs.each_mut().map(|output| output.spare_capacity_mut()[..len].chunks_mut(chunk));
    let tasks =
        (0..len).step_by(chunk).map(|start| (start, chunks.each_mut().map(|rest| rest.next().unwrap_or_default())));
    for_each(tasks, |(start, parts)| {
        // Zeroing here rather than at allocation is nearly free: the same thread is about to write the same lines.
        let parts = parts.map(|part| {
            part.fill(std::mem::MaybeUninit::new(0.0));
            // SAFETY: every element has just been written.
            unsafe { part.assume_init_mut() }
        });
        fill(start..len.min(start + chunk), parts);
    });
    for output in &mut outputs {
        // SAFETY: the chunks cover `0..len`, and each was zeroed above.
        unsafe { output.set_len(len) };
    }
    outputs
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
