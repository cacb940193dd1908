//! The threads that help with a parallel loop.
//!
//! candle's pool spins until each of its threads has had a turn, and rayon's waits for each job to be picked up, which on
//! a busy machine takes a time slice. Here the caller does the work, and waits only for those that have joined in.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Condvar, LazyLock, Mutex};
use std::time::{Duration, Instant};

use crate::ops::mutex::lock;

/// The state holds the number of workers inside a job in its low half, then this bit, then the count of jobs.
const OPEN: u64 = 1 << 32;
const NEXT_JOB: u64 = OPEN << 1;
/// A waiting thread looks this often, then offers its core to others for so long, and then sleeps.
const SPINS: usize = 200;
const PATIENCE: Duration = Duration::from_micros(300);

type Job<'a> = &'a (dyn Fn() + Sync);

static WORKERS: Workers = Workers {
    is_taken: AtomicBool::new(false),
    state: AtomicU64::new(0),
    job: AtomicPtr::new(std::ptr::null_mut()),
    panic: Mutex::new(None),
    opened: Signal::new(),
    emptied: Signal::new(),
};

/// How many threads share a loop, the caller included. It is candle's number.
pub(super) fn threads() -> usize {
    static THREADS: LazyLock<usize> = LazyLock::new(|| {
        let start = |index| std::thread::Builder::new().name(format!("lora-{index}")).spawn(|| WORKERS.serve());
        1 + (0..candle_core::utils::barrier_pool().n_workers()).map_while(|index| start(index).ok()).count()
    });
    *THREADS
}

/// Runs `job` on this thread, and on each worker that is free before that call returns.
pub(super) fn share(job: Job<'_>) {
    if threads() == 1 || WORKERS.is_taken.swap(true, SeqCst) {
        return job();
    }
    WORKERS.job.store(std::ptr::from_ref(&job).cast_mut().cast(), SeqCst);
    WORKERS.state.fetch_add(NEXT_JOB | OPEN, SeqCst);
    WORKERS.opened.notify();
    let own_panic = catch_unwind(AssertUnwindSafe(job)).err();
    WORKERS.state.fetch_sub(OPEN, SeqCst);
    WORKERS.emptied.wait_until(|| WORKERS.state.load(SeqCst).is_multiple_of(OPEN));
    let panic = own_panic.or(lock(&WORKERS.panic).take());
    WORKERS.is_taken.store(false, SeqCst);
    if let Some(panic) = panic {
        resume_unwind(panic);
    }
}

struct Workers {
    is_taken: AtomicBool,
    state: AtomicU64,
    /// Points to a [`Job`].
    job: AtomicPtr<()>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    opened: Signal,
    emptied: Signal,
}

impl Workers {
    fn serve(&self) {
        let mut seen = 0;
        loop {
            self.opened.wait_until(|| self.state.load(SeqCst) / NEXT_JOB != seen);
            let entered = self.state.fetch_update(SeqCst, SeqCst, |state| (state & OPEN != 0).then_some(state + 1));
            seen = entered.unwrap_or_else(|state| state) / NEXT_JOB;
            if entered.is_ok() {
                // SAFETY: the job was open, so `share` has stored it, and does not return while a worker is inside.
                let job = unsafe { *self.job.load(SeqCst).cast::<Job<'_>>() };
                if let Err(panic) = catch_unwind(AssertUnwindSafe(job)) {
                    *lock(&self.panic) = Some(panic);
                }
                self.state.fetch_sub(1, SeqCst);
                self.emptied.notify();
            }
        }
    }
}

/// A condition variable that costs no system call while its waits are short.
struct Signal {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    condition: Condvar,
}

impl Signal {
    const fn new() -> Self {
        Self { sleepers: AtomicUsize::new(0), lock: Mutex::new(()), condition: Condvar::new() }
    }

    fn wait_until(&self, is_ready: impl Fn() -> bool) {
        for _ in 0..SPINS {
            if is_ready() {
                return;
            }
            std::hint::spin_loop();
        }
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            if is_ready() {
                return;
            }
            std::thread::yield_now();
        }
        let guard = lock(&self.lock);
        self.sleepers.fetch_add(1, SeqCst);
        let _guard = self.condition.wait_while(guard, |()| !is_ready());
        self.sleepers.fetch_sub(1, SeqCst);
    }

    fn notify(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            // A sleeper holds the lock from its last look until it waits.
            drop(self.lock.lock());
            self.condition.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum_up_to(count: u64) -> u64 {
        let (next, sum) = (AtomicU64::new(0), AtomicU64::new(0));
        share(&|| {
            while let taken = next.fetch_add(1, SeqCst)
                && taken < count
            {
                sum.fetch_add(taken, SeqCst);
            }
        });
        sum.into_inner()
    }

    #[test]
    fn callers_may_run_at_once_and_inside_each_other() {
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| (1..2000).for_each(|count| assert_eq!(sum_up_to(count), count * (count - 1) / 2)));
            }
            share(&|| assert_eq!(sum_up_to(100), 4950));
        });
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spoils_nothing() {
        let panic = catch_unwind(|| share(&|| panic!("in a job"))).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"in a job"));
        assert_eq!(sum_up_to(100), 4950);
    }
}
