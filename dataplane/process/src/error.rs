//! Why the process cannot start, or has not stopped cleanly.

use std::io;

use rocewell_boundary::ChannelError;
use rocewell_engine::MemoryError;
use rocewell_engine::cpu::PinError;

#[derive(Debug, thiserror::Error)]
pub enum DataplaneError {
    #[error("cannot hear from the supervisor: {0}")]
    Supervisor(#[from] ChannelError),
    #[error(transparent)]
    Memory(#[from] MemoryError),
    #[error(transparent)]
    Pin(#[from] PinError),
    #[error("cannot start the dataplane: {0}")]
    System(#[from] io::Error),
    #[error("cannot read the reservations in state_dir: {0}")]
    Reservations(io::Error),
    #[error("cannot flush {0}")]
    Flush(String),
}
