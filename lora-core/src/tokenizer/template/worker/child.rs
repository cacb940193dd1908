//! A worker's own side.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{frames, system};
use crate::tokenizer::template::engine::Engine;
use crate::tokenizer::template::limits::{MEMORY_BYTES, SECONDS, STACK_BYTES};

/// Set for a process that is to be a worker.
pub(super) const VARIABLE: &str = "LORA_CHAT_TEMPLATE_WORKER";

static HAS_ENTERED: AtomicBool = AtomicBool::new(false);

// SAFETY: the section is a list of functions that the loader calls before `main`, and `enter` is such a function. It
// uses nothing that Rust's runtime sets up.
#[cfg_attr(target_os = "linux", unsafe(link_section = ".init_array"))]
#[cfg_attr(target_os = "macos", unsafe(link_section = "__DATA,__mod_init_func"))]
#[used]
static CONSTRUCTOR: extern "C" fn() = enter;

extern "C" fn enter() {
    if std::env::var_os(VARIABLE).is_some() {
        // The stack ends at a guard page, whatever the user's `ulimit -s`.
        let _ = stacker::grow(STACK_BYTES, serve);
        system::exit();
    }
    HAS_ENTERED.store(true, Ordering::Relaxed);
}

/// The constructor's address, if it ran in this process, and so will in a worker.
pub(super) fn entry() -> Option<usize> {
    HAS_ENTERED.load(Ordering::Relaxed).then_some(CONSTRUCTOR as usize)
}

/// Compiles the first request, and renders each further one.
fn serve() -> io::Result<()> {
    let mut requests = BufReader::new(File::from(io::stdin().as_fd().try_clone_to_owned()?));
    let mut replies = BufWriter::new(File::from(io::stdout().as_fd().try_clone_to_owned()?));
    frames::greet(&mut replies)?;
    system::confine(MEMORY_BYTES)?;

    let setup = serde_json::from_slice(&frames::read_requests(&mut requests)?.concat())?;
    system::end_after(SECONDS)?;
    let compiled = Engine::compile(&setup, None);
    frames::write_reply(&mut replies, &compiled.as_ref().map(|_| String::new()).map_err(Clone::clone))?;
    replies.flush()?;
    let Ok(engine) = compiled else { return Ok(()) };
    loop {
        for request in frames::read_requests(&mut requests)? {
            system::end_after(SECONDS)?;
            frames::write_reply(&mut replies, &engine.render(&request))?;
        }
        replies.flush()?;
    }
}
