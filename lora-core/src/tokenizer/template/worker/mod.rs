//! Renders in other processes, whose limits the system keeps.
//!
//! No hook in an interpreter sees all that one step allocates, and a failed allocation or a full stack ends a whole
//! process. A bare fork would inherit the locks that other threads hold. So a worker is this same program started
//! anew, which a constructor takes over before its `main`.

mod child;
mod frames;
mod system;

use std::io::{self, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use self::frames::Reply;
use super::engine::Setup;
use super::limits::{Failure, Limit};

/// The file to start, unless this code is in a shared library, whose host would run its own `main`.
pub(super) fn program() -> Option<PathBuf> {
    system::program_that_holds(child::entry()?)
}

/// The workers of one template: as many as have rendered at once.
pub(super) struct Pool {
    program: PathBuf,
    pub(super) setup: Setup,
    reads_clock: bool,
    idle: Mutex<Vec<Worker>>,
}

impl Pool {
    pub(super) fn new(program: PathBuf, setup: Setup) -> Result<Self, Failure> {
        let idle = Mutex::new(vec![Worker::start(&program, &setup)?]);
        Ok(Self { program, reads_clock: setup.now.is_none() && setup.source.contains("strftime_now"), setup, idle })
    }

    pub(super) fn render(&self, request: Vec<u8>) -> Reply {
        self.with_worker(|worker| match worker.ahead.iter().find(|(known, _)| *known == request) {
            Some((_, reply)) => Ok(reply.clone()),
            None => worker.ask_one(&request),
        })?
    }

    /// An exchange with a worker costs more than a short chat's rendering, so this makes one exchange of several.
    pub(super) fn render_ahead(&self, requests: Vec<Vec<u8>>) -> Result<(), Failure> {
        if self.reads_clock || requests.is_empty() {
            return Ok(());
        }
        self.with_worker(|worker| {
            let replies = worker.ask(&Vec::from_iter(requests.iter().map(Vec::as_slice)))?;
            worker.ahead = requests.iter().cloned().zip(replies).collect();
            Ok(())
        })
    }

    /// An error of `work` is what its worker died of.
    fn with_worker<T>(&self, work: impl Fn(&mut Worker) -> Result<T, Failure>) -> Result<T, Failure> {
        let mut used = self.take_idle();
        loop {
            let is_new = used.is_none();
            let mut worker = used.take().map_or_else(|| Worker::start(&self.program, &self.setup), Ok)?;
            match work(&mut worker) {
                Ok(done) => {
                    worker.thread = thread::current().id();
                    self.idle().push(worker);
                    return Ok(done);
                }
                // Someone may have killed an idle worker, and earlier chats may have used up its memory.
                Err(death) if is_new || death == Failure::Overrun(Limit::Time) => return Err(death),
                Err(_) => {}
            }
        }
    }

    /// The one that this thread used last, if that is free.
    fn take_idle(&self) -> Option<Worker> {
        let (mut idle, thread) = (self.idle(), thread::current().id());
        match idle.iter().rposition(|worker| worker.thread == thread) {
            Some(own) => Some(idle.remove(own)),
            None => idle.pop(),
        }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Worker>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// It ends by itself when its requests do, as when this process is killed.
struct Worker {
    process: Child,
    /// Unlike a pipe, a socket raises no SIGPIPE once the worker is gone.
    requests: UnixStream,
    replies: BufReader<ChildStdout>,
    thread: ThreadId,
    /// What it rendered ahead, by request.
    ahead: Vec<(Vec<u8>, Reply)>,
}

impl Worker {
    fn start(program: &Path, setup: &Setup) -> Result<Self, Failure> {
        let cannot = |cause: io::Error| Failure::Other(format!("no process could be started to run it ({cause})"));
        let mut worker = Self::spawn(program).map_err(cannot)?;
        let setup = serde_json::to_vec(setup).map_err(|cause| cannot(cause.into()))?;
        worker.ask_one(&setup).flatten().map(|_| worker)
    }

    fn spawn(program: &Path) -> io::Result<Self> {
        let (requests, theirs) = UnixStream::pair()?;
        let mut command = Command::new(program);
        // In a group of its own, it outlives the Ctrl-C that lets a step end.
        command.arg0("lora-chat-template").env(child::VARIABLE, "1").process_group(0);
        let mut process = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let replies = BufReader::new(process.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
        let mut worker = Self { process, requests, replies, thread: thread::current().id(), ahead: Vec::new() };
        frames::await_greeting(&mut worker.replies).map(|()| worker)
    }

    /// The worker's replies, or what it died of.
    fn ask(&mut self, requests: &[&[u8]]) -> Result<Vec<Reply>, Failure> {
        let sent = frames::write_requests(&mut self.requests, requests);
        let replies = sent.and_then(|()| requests.iter().map(|_| frames::read_reply(&mut self.replies)).collect());
        replies.map_err(|_| self.cause_of_death())
    }

    fn ask_one(&mut self, request: &[u8]) -> Result<Reply, Failure> {
        self.ask(&[request]).map(|mut replies| replies.swap_remove(0))
    }

    fn cause_of_death(&mut self) -> Failure {
        // This leaves the status of a process that is already ending as it is.
        let _ = self.process.kill();
        match self.process.wait().map(|status| (status.signal(), status)) {
            Ok((Some(libc::SIGPROF), _)) => Failure::Overrun(Limit::Time),
            Ok((Some(libc::SIGABRT), _)) => Failure::Overrun(Limit::Memory),
            Ok((Some(libc::SIGSEGV | libc::SIGBUS), _)) => Failure::Overrun(Limit::Stack),
            Ok((_, status)) => Failure::Other(format!("the process that ran it ended with {status}")),
            // A program that ignores SIGCHLD learns no status.
            Err(_) => Failure::Other("it ran past the limit of its time, memory or stack".to_owned()),
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // An error means that it was reaped elsewhere, and its id may be another's.
        if matches!(self.process.try_wait(), Ok(None)) {
            let _ = self.process.kill().and_then(|()| self.process.wait());
        }
    }
}
