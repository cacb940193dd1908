//! Buffer reuse. candle owns each tensor's `Vec`, so the allocator is the only place where buffers can be kept.

/// Asks the allocator to keep freed buffers for the next step.
///
/// By default glibc returns large ones to the system, and every step then pays a page fault for each 4 KiB
/// of its activations. The setting holds for the rest of the process. Other allocators are left as they are.
pub(crate) fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (parameter, value) in [(libc::M_MMAP_MAX, 0), (libc::M_TRIM_THRESHOLD, i32::MAX)] {
        // SAFETY: `mallopt` takes two integers and only changes the policy of later allocations.
        unsafe { libc::mallopt(parameter, value) };
    }
}
