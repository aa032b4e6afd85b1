//! Lets a copy remove its partial file or upload before a signal ends the process.
#![allow(unsafe_code)]

use std::sync::Once;
use std::sync::atomic::{AtomicI32, Ordering};

use libc::{SIG_DFL, SIG_IGN, SIGHUP, SIGINT, SIGTERM, c_int, sighandler_t};

static CAUGHT: AtomicI32 = AtomicI32::new(0);

/// The same signal again ends the process at once.
extern "C" fn note(signal: c_int) {
    CAUGHT.store(signal, Ordering::Relaxed);
    // SAFETY: a handler may call it.
    unsafe { libc::signal(signal, SIG_DFL) };
}

/// What is ignored, as under `nohup`, stays so.
pub fn catch_signals() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            // SAFETY: the handler does only what a handler may.
            unsafe {
                if libc::signal(signal, note as extern "C" fn(c_int) as sighandler_t) == SIG_IGN {
                    libc::signal(signal, SIG_IGN);
                }
            }
        }
    });
}

pub fn is_asked() -> bool {
    CAUGHT.load(Ordering::Relaxed) != 0
}

/// Ends the process by the signal that it caught, so that a shell's loop ends too.
pub fn obey() {
    // SAFETY: the signal has its default action by now.
    unsafe { libc::raise(CAUGHT.load(Ordering::Relaxed)) };
}
