//! The process that turns a stored table, or a selection of it, into an Arrow IPC stream.
//! [`rocewell_boundary::decoding`] says why it is a process, and how it talks to control.

mod columns;
mod control;
mod error;
mod ipc;
mod object;
mod output;
mod parquet;
mod zones;

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rocewell_boundary::decoding::{Format, Job};
use rocewell_wire::arrow::Ticket;
use rustix::process::{Resource, Rlimit, Signal};

use crate::error::DecodeError;
use crate::object::Object;

/// Control's own work comes first.
const NICENESS: i32 = 10;

/// An error is one from before it could tell control.
pub fn run() -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.peer_addr().map_err(|_| io::Error::other("only `rocewell serve` can start a decoder"))?;
    // If control died before this, the socket is closed.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::thread::set_name(c"rocewell-decode")?;
    let job = control::connect(socket)?;
    rocewell_volume::avoid_polling_cpus(&job.polling_cpus);
    rustix::process::nice(NICENESS)?;
    // A client's damaged table must not fill the disk with core dumps.
    rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    std::panic::set_hook(Box::new(|panic| {
        control::fail(&DecodeError::Damaged(panic.payload_as_str().unwrap_or_default().to_owned()))
    }));
    rocewell_engine::allocations::set_meter(control::meter);
    decode(&job).or_else(|error| control::fail(&error))
}

fn decode(job: &Job) -> Result<(), DecodeError> {
    let (ticket, object) = (Ticket::parse(&job.ticket)?, Object::new(job.object_size));
    match job.format {
        Format::Parquet => parquet::decode(object, &ticket),
        Format::IpcFile => ipc::decode_file(object, &ticket),
        Format::IpcStream => ipc::decode_stream(object, &ticket),
    }
}
