//! Room for candle's recursion: it walks a graph, and drops it, one stack frame an op.

/// Address space only: pages are touched as deep as the graph goes.
const STACK_BYTES: usize = if cfg!(target_pointer_width = "64") { 1 << 30 } else { 1 << 27 };

/// Runs `work` on this thread, with a stack that holds a chain of a million ops.
pub(super) fn deep<T>(work: impl FnOnce() -> T) -> T {
    stacker::grow(STACK_BYTES, work)
}
