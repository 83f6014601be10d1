//! The background thread that connects to instances and watches them. It never touches Lua or
//! Tarantool: what it learns goes to a mailbox, and a descriptor tells the host to look.

pub mod client;
pub mod cluster;
mod introduction;
pub mod link;
mod mailbox;
mod monitor;
mod replicaset;
pub mod socket;
pub mod survey;

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::sys::signal::{SigSet, SigmaskHow};
use tokio::runtime::{Builder, Handle};

pub use mailbox::{News, Opened};

/// Locks a mutex whose data stays valid even if a holder panicked.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The process's one runtime, started on first need. Threads do not survive the fork of
/// `box.cfg{background = true}`, so a new process id gets a new one.
fn handle() -> io::Result<Handle> {
    static RUNNING: Mutex<Option<(u32, Handle)>> = Mutex::new(None);
    let mut running = lock(&RUNNING);
    if let Some((pid, handle)) = &*running
        && *pid == std::process::id()
    {
        return Ok(handle.clone());
    }
    // The blocking threads only resolve host names.
    let runtime = Builder::new_current_thread().enable_all().max_blocking_threads(4).build()?;
    let handle = runtime.handle().clone();

    // A thread inherits its creator's mask. Signals are for the host's threads to handle.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread = std::thread::Builder::new()
        .name("vshard".to_owned())
        .spawn(move || runtime.block_on(std::future::pending::<()>()));
    mask.thread_set_mask()?;
    thread?;

    std::mem::forget(running.replace((std::process::id(), handle.clone())));
    Ok(handle)
}
