//! Spreads tokenising and image decoding over the threads that the user allows.

use std::{panic, thread};

use crate::error::Result;

/// Maps `items` in order, giving each thread at least `grain` of them. An error is that of the first bad item.
pub(super) fn try_map<T: Sync, U: Send>(
    items: &[T],
    grain: usize,
    map: impl Fn(&T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let share = items.len().div_ceil(candle_core::utils::get_num_threads().max(1)).max(grain);
    let run = |part: &[T]| part.iter().map(&map).collect::<Result<Vec<U>>>();
    let mut parts = items.chunks(share);
    let first = parts.next().unwrap_or_default();
    thread::scope(|scope| {
        let workers: Vec<_> = parts.map(|part| scope.spawn(move || run(part))).collect();
        let mut mapped = run(first)?;
        for worker in workers {
            mapped.extend(worker.join().unwrap_or_else(|payload| panic::resume_unwind(payload))?);
        }
        Ok(mapped)
    })
}
