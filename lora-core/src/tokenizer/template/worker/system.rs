//! The system's limits on a process, and the file that it runs.

use std::io;
use std::path::PathBuf;

fn checked(status: libc::c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Lets this process map `bytes` more, and has each limit end it by a signal, with no core dump.
pub(super) fn confine(bytes: usize) -> io::Result<()> {
    let most = mapped_bytes()? + bytes as libc::rlim_t;
    // SAFETY: each pointer is to a live local of the type that the call takes, for which all zeros is a value. The
    // signals get their default action, which runs no code of ours.
    unsafe {
        let mut blocked: libc::sigset_t = std::mem::zeroed();
        libc::sigemptyset(&mut blocked);
        checked(libc::sigprocmask(libc::SIG_SETMASK, &blocked, std::ptr::null_mut()))?;
        for signal in [libc::SIGPROF, libc::SIGABRT, libc::SIGSEGV, libc::SIGBUS] {
            libc::signal(signal, libc::SIG_DFL);
        }
        // A crash reporter takes a dump whatever the limit on its size.
        #[cfg(target_os = "linux")]
        libc::prctl(libc::PR_SET_DUMPABLE, 0 as libc::c_ulong);
        for (resource, most) in [(libc::RLIMIT_CORE, 0), (libc::RLIMIT_AS, most)] {
            let mut limit: libc::rlimit = std::mem::zeroed();
            checked(libc::getrlimit(resource, &mut limit))?;
            limit.rlim_cur = limit.rlim_cur.min(most);
            // macOS before 12 has no limit on the address space, and the other limits are still worth having.
            checked(libc::setrlimit(resource, &limit))
                .or_else(|cause| if cfg!(target_os = "macos") { Ok(()) } else { Err(cause) })?;
        }
    }
    Ok(())
}

/// Has SIGPROF come after `seconds` more of processor time.
pub(super) fn end_after(seconds: u8) -> io::Result<()> {
    let time = |seconds: u8| libc::timeval { tv_sec: seconds.into(), tv_usec: 0 };
    let timer = libc::itimerval { it_interval: time(0), it_value: time(seconds) };
    // SAFETY: the call reads `timer`, and writes nothing for a null pointer.
    checked(unsafe { libc::setitimer(libc::ITIMER_PROF, &timer, std::ptr::null_mut()) })
}

/// Runs none of the program's destructors, since its `main` never began.
pub(super) fn exit() -> ! {
    // SAFETY: the call takes no pointer, and does not return.
    unsafe { libc::_exit(0) }
}

#[cfg(target_os = "linux")]
fn mapped_bytes() -> io::Result<libc::rlim_t> {
    let status = std::fs::read("/proc/self/status")?;
    let kilobytes = |line: &str| line.strip_prefix("VmSize:")?.split_whitespace().next()?.parse::<libc::rlim_t>().ok();
    Ok(String::from_utf8_lossy(&status).lines().find_map(kilobytes).ok_or(io::ErrorKind::NotFound)? << 10)
}

#[cfg(target_os = "macos")]
fn mapped_bytes() -> io::Result<libc::rlim_t> {
    let size = size_of::<libc::proc_taskinfo>() as libc::c_int;
    // SAFETY: all zeros is a `proc_taskinfo`, and the call writes at most `size` bytes to it.
    unsafe {
        let mut task: libc::proc_taskinfo = std::mem::zeroed();
        let written = libc::proc_pidinfo(libc::getpid(), libc::PROC_PIDTASKINFO, 0, (&raw mut task).cast(), size);
        checked(written - size).map(|()| task.pti_virtual_size)
    }
}

/// A path that starts this process's program, if the code at `address` is part of that.
#[cfg(target_os = "linux")]
pub(super) fn program_that_holds(address: usize) -> Option<PathBuf> {
    // It stays this very program, also once an upgrade has replaced the file.
    let link = PathBuf::from("/proc/self/exe");
    let holds = |line: &&str| {
        let bound = |hex| usize::from_str_radix(hex, 16).unwrap_or(0);
        let range = line.split(' ').next().and_then(|range| range.split_once('-'));
        range.is_some_and(|(start, end)| (bound(start)..bound(end)).contains(&address))
    };
    let (program, maps) = (link.read_link().ok()?, std::fs::read("/proc/self/maps").ok()?);
    String::from_utf8_lossy(&maps).lines().find(holds)?.ends_with(&*program.to_string_lossy()).then_some(link)
}

/// A path that starts this process's program, if the code at `address` is part of that.
#[cfg(target_os = "macos")]
pub(super) fn program_that_holds(address: usize) -> Option<PathBuf> {
    // SAFETY: all zeros is a `Dl_info`. The call only compares the address, and on success `dli_fname` is a C string
    // that lives as long as that code is loaded.
    let holder = unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        let is_found = libc::dladdr(address as *const libc::c_void, &mut found) != 0;
        is_found.then(|| std::ffi::CStr::from_ptr(found.dli_fname))?
    };
    let holder = std::fs::canonicalize(holder.to_str().ok()?).ok()?;
    (holder == std::env::current_exe().ok()?.canonicalize().ok()?).then_some(holder)
}
