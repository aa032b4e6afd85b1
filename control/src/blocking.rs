//! Work that a stalled disk can hold up for ever.

use std::io;

use tokio::sync::oneshot;

/// Runs `job` on a thread of its own: the process would wait for tokio's pool when it stops.
pub fn spawn<T: Send + 'static>(
    job: impl FnOnce() -> T + Send + 'static,
) -> io::Result<oneshot::Receiver<T>> {
    let (reply, answer) = oneshot::channel();
    std::thread::Builder::new().spawn(move || drop(reply.send(job())))?;
    Ok(answer)
}
