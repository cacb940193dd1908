//! Room for candle's recursion: it walks a graph, and drops it, one stack frame an op.

/// Pages are touched only as deep as the graph goes. A small machine would refuse to promise much more.
const STACK_BYTES: usize = 256 << 20;

/// Runs `work` on this thread, with a stack that holds a chain of several hundred thousand ops.
pub(crate) fn with_deep_stack<T>(work: impl FnOnce() -> T) -> T {
    stacker::grow(stack_bytes(mapping_limit()), work)
}

/// A `limit` on what the process maps counts untouched pages too, so the stack takes only a share of it.
pub(crate) fn stack_bytes(limit: usize) -> usize {
    STACK_BYTES.min(limit / 32)
}

#[cfg(target_os = "linux")]
fn mapping_limit() -> usize {
    let of = |resource| {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: `getrlimit` only writes to the struct that it is given.
        unsafe { libc::getrlimit(resource, &mut limit) };
        usize::try_from(limit.rlim_cur).unwrap_or(usize::MAX)
    };
    of(libc::RLIMIT_AS).min(of(libc::RLIMIT_DATA))
}

#[cfg(not(target_os = "linux"))]
fn mapping_limit() -> usize {
    usize::MAX
}
