//! Room for candle's recursion: it walks a graph, and drops it, one stack frame an op.

/// Pages are touched only as deep as the graph goes. A small machine would refuse to promise much more.
const STACK_BYTES: usize = 256 << 20;

/// Runs `work` on this thread, with a stack that holds a chain of several hundred thousand ops.
pub(crate) fn with_deep_stack<T>(work: impl FnOnce() -> T) -> T {
    stacker::grow(STACK_BYTES, work)
}
