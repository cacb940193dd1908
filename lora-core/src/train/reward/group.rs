//! A process group that does not outlive this process, however that ends.

use std::io;
use std::process::{Child, Command, Stdio};

/// It waits for the end of its input, which comes when this process dies, and then kills its own group.
const WATCH: &str = "trap '' HUP INT TERM; read -r line; kill -s KILL 0";

/// A program's group. There it outlives the Ctrl-C that lets a step end, and its children can be stopped with it.
///
/// No code of ours runs after SIGKILL, so the group is led by a watcher, wherever there is a shell to be one.
pub(super) struct ProcessGroup {
    watcher: Option<Child>,
}

impl ProcessGroup {
    pub(super) fn new() -> Self {
        let mut watcher = Command::new("/bin/sh");
        watcher.args(["-c", WATCH]).env_clear().stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Self { watcher: cfg!(unix).then(|| Self { watcher: None }.spawn(&mut watcher).ok()).flatten() }
    }

    pub(super) fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(command, self.watcher.as_ref().map_or(0, Child::id) as i32);
        command.spawn()
    }

    /// Ends `program`, which has not been waited for, with all that it started.
    pub(super) fn kill(&self, program: &mut Child) -> io::Result<()> {
        #[cfg(unix)]
        // SAFETY: the call takes no pointers, and the leader has not been waited for, so the group is still its own.
        unsafe {
            libc::killpg(self.watcher.as_ref().unwrap_or(program).id() as libc::pid_t, libc::SIGKILL);
        }
        program.kill().and_then(|()| program.wait()).map(drop)
    }
}

/// The watcher goes alone, since a program that has ended well may leave a server for its next call.
impl Drop for ProcessGroup {
    fn drop(&mut self) {
        let _ = self.watcher.as_mut().map(|watcher| watcher.kill().and_then(|()| watcher.wait()));
    }
}
