//! `rocewell bench`: load and verification, from one thread.

mod arguments;
mod connect;
mod load;
mod plan;
mod report;
mod stamp;
mod verify;

use std::time::Duration;

use rocewell_block::initiator::{self, Initiator};
use rocewell_config::Size;
use rocewell_engine::{MemoryError, cpu};
use rocewell_wire::nvme::{Command, Status, opcode};

pub use self::arguments::Arguments;
use self::load::Load;
use self::plan::{Layout, Plan};
use self::report::{Report, Tally};
use self::verify::Verifier;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Usage(String),
    #[error("cannot reach {target}: {source}")]
    NoRoute { target: std::net::IpAddr, source: std::io::Error },
    #[error(transparent)]
    Pin(#[from] cpu::PinError),
    #[error(transparent)]
    Memory(#[from] MemoryError),
    #[error(transparent)]
    Fabric(#[from] rocewell_fabric::FabricError),
    #[error(transparent)]
    Initiator(#[from] initiator::Error),
    #[error("a {operation} of block {lba} failed: {status}")]
    Io { operation: &'static str, lba: u64, status: Status },
    #[error("verification failed: {0}")]
    Mismatch(#[from] verify::Mismatch),
    #[error(
        "nothing to verify: no block that was read has a stamp; write some with --pattern write --verify"
    )]
    NoStamps,
    #[error("cannot print the report: {0}")]
    Print(#[from] std::io::Error),
}

/// Once it has connected it prints a report, whatever goes wrong afterwards.
pub fn run(arguments: &Arguments) -> Result<(), Error> {
    arguments.check()?;
    if let Some(cpu) = arguments.cpu {
        cpu::pin_this_thread(cpu)?;
    }
    let (mut initiator, transport) = connect::connect(arguments)?;
    let namespace = initiator.namespace();
    let layout = Layout::new(arguments, namespace)?;
    let verifier =
        arguments.verify.then(|| Verifier::new(layout, !arguments.pattern.writes())).transpose()?;
    let size = Size(namespace.blocks * u64::from(namespace.block_size));
    report::note(format_args!("connected by {transport}: namespace {} has {size}", namespace.nsid));

    let controllers = initiator.controllers();
    let mut load = Load::new(&mut initiator, arguments, layout, verifier);
    let mut tally = Tally::new(arguments.queues());
    let mut outcome = exercise(&mut load, arguments, layout, &mut tally);
    let (errors, verification) = (load.errors(), load.verifier().map(Verifier::summary));
    if outcome.is_ok() {
        outcome = prove_idle_queues(&mut initiator, arguments).and_then(|()| Ok(initiator.shut_down()?));
    }
    let errors = errors.max(outcome.is_err().into());
    let printed = Report::new(arguments, &tally, errors, controllers, verification).print(arguments.json);
    outcome.and(printed.map_err(Error::from))
}

fn exercise(
    load: &mut Load<'_>,
    arguments: &Arguments,
    layout: Layout,
    tally: &mut Tally,
) -> Result<(), Error> {
    let unreported = || Tally::new(arguments.queues());
    if !arguments.warmup.is_zero() {
        load.run("warming up", Plan::endless(arguments, layout), arguments.warmup, &mut unreported())?;
    }
    if arguments.once {
        load.run("running", Plan::once(arguments, layout), Duration::MAX, tally)?;
    } else {
        load.run("running", Plan::endless(arguments, layout), arguments.seconds, tally)?;
    }
    if arguments.pattern.writes() {
        load.flush()?;
        if arguments.verify {
            load.run("reading back", Plan::read_back(layout), Duration::MAX, &mut unreported())?;
        }
    }
    match load.verifier().map(Verifier::summary) {
        Some(summary) if summary.checked_blocks == 0 => Err(Error::NoStamps),
        _ => Ok(()),
    }
}

/// Reads a block on each idle queue: one that the target had dropped would not have been a load on it.
fn prove_idle_queues(initiator: &mut Initiator, arguments: &Arguments) -> Result<(), Error> {
    let namespace = initiator.namespace();
    let (read, data) = (Command::io(opcode::nvm::READ, namespace.nsid, 0, 1), initiator.buffer(0));
    for queue in (arguments.queues()..).take(arguments.idle_queues.into()) {
        initiator.execute(
            queue,
            "a read on an idle queue",
            read,
            data.first(namespace.block_size as usize),
        )?;
    }
    Ok(())
}
