//! Turns Ctrl-C and a polite kill into a request to save and stop.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::sync::{Mutex, PoisonError};

use libc::c_int;

const SIGNALS: [c_int; 2] = [libc::SIGINT, libc::SIGTERM];

/// When the first signal came, in seconds since 1970; 0 before that.
static SIGNALLED_AT: AtomicI64 = AtomicI64::new(0);

static IS_IN_TERMINAL: AtomicBool = AtomicBool::new(false);

/// How many runs are watching, and the handlers to put back after the last.
static WATCHERS: Mutex<(usize, Vec<platform::Handler>)> = Mutex::new((0, Vec::new()));

/// Catches the signals for as long as it lives.
#[derive(Debug)]
pub(super) struct Interrupt(());

impl Interrupt {
    pub(super) fn watch() -> Self {
        let mut watchers = WATCHERS.lock().unwrap_or_else(PoisonError::into_inner);
        if watchers.0 == 0 {
            SIGNALLED_AT.store(0, Ordering::SeqCst);
            IS_IN_TERMINAL.store(std::io::stderr().is_terminal(), Ordering::SeqCst);
            watchers.1 = SIGNALS.map(|signal| platform::replace(signal, &platform::calling(on_signal))).to_vec();
        }
        watchers.0 += 1;
        Self(())
    }

    pub(super) fn happened(&self) -> bool {
        SIGNALLED_AT.load(Ordering::SeqCst) != 0
    }
}

impl Drop for Interrupt {
    fn drop(&mut self) {
        let mut watchers = WATCHERS.lock().unwrap_or_else(PoisonError::into_inner);
        watchers.0 -= 1;
        if watchers.0 == 0 {
            for (signal, earlier) in SIGNALS.into_iter().zip(&watchers.1) {
                platform::replace(signal, earlier);
            }
        }
    }
}

extern "C" fn on_signal(signal: c_int) {
    // SAFETY: `time` accepts a null pointer, and may be called in a signal handler.
    #[allow(clippy::unnecessary_cast, reason = "`time_t` is narrower on some platforms")]
    let now = (unsafe { libc::time(std::ptr::null_mut()) } as i64).max(1);
    match SIGNALLED_AT.compare_exchange(0, now, Ordering::SeqCst, Ordering::SeqCst) {
        // A batch can take minutes. Without a word, people press again and lose the run.
        Ok(_) if signal == libc::SIGINT && IS_IN_TERMINAL.load(Ordering::SeqCst) => {
            const NOTICE: &str = "\nSaving after this batch. Ctrl-C again quits without saving.\n";
            // SAFETY: the pointer and the length are those of one string, and `write` may be called in a handler.
            unsafe { libc::write(2, NOTICE.as_ptr().cast(), NOTICE.len() as _) };
        }
        // `timeout` and launchers deliver one request twice, so only a later Ctrl-C means "now".
        Err(first) if signal == libc::SIGINT && now > first + 1 => {
            // SAFETY: both may be called in a signal handler; the default action ends the process.
            unsafe {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
        }
        _ => {}
    }
}

#[cfg(unix)]
mod platform {
    use libc::c_int;

    pub(super) type Handler = libc::sigaction;

    pub(super) fn calling(function: extern "C" fn(c_int)) -> Handler {
        // SAFETY: all zeros is a valid `sigaction`: the default action, no flags and an empty mask.
        let mut handler: Handler = unsafe { std::mem::zeroed() };
        handler.sa_sigaction = function as libc::sighandler_t;
        handler.sa_flags = libc::SA_RESTART;
        handler
    }

    pub(super) fn replace(signal: c_int, handler: &Handler) -> Handler {
        let mut earlier = *handler;
        // SAFETY: both pointers are valid, and the handler is `on_signal` or one that was installed before.
        unsafe { libc::sigaction(signal, handler, &mut earlier) };
        earlier
    }
}

#[cfg(not(unix))]
mod platform {
    use libc::c_int;

    pub(super) type Handler = libc::sighandler_t;

    pub(super) fn calling(function: extern "C" fn(c_int)) -> Handler {
        function as Handler
    }

    pub(super) fn replace(signal: c_int, handler: &Handler) -> Handler {
        // SAFETY: the handler is `on_signal` or one that was installed before.
        unsafe { libc::signal(signal, *handler) }
    }
}
