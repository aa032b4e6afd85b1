//! The dataplane process: pinned cores, and a main thread that does for them all that can block.

mod background;
mod context;
mod cores;
mod endpoint;
mod endpoints;
mod error;
mod main_thread;
pub mod memory;
pub mod rdma_options;
mod registry;
mod retransmissions;
mod supervisor;
mod volumes;

use std::os::unix::net::UnixStream;

pub use crate::error::DataplaneError;
use crate::main_thread::MainThread;
use crate::supervisor::Supervisor;

/// Runs until the supervisor says to stop, what was in flight has drained, and files are flushed.
pub fn run(supervisor: UnixStream) -> Result<(), DataplaneError> {
    // Without one of its threads the process would serve some hosts and hang others. A restart serves all.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::abort();
    }));
    let Some((supervisor, settings)) = Supervisor::await_start(supervisor)? else { return Ok(()) };
    MainThread::start(supervisor, settings)?.run()
}
