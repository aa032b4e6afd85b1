//! `rocewell bench`: load and verification. All but objects take one thread.

mod arguments;
mod connect;
mod load;
mod objects;
mod plan;
mod report;
mod rpc;
mod stamp;
mod streams;
mod verify;

use std::time::Duration;

use rocewell::Memory;
use rocewell::block::{self, Request, Session};
use rocewell_config::Size;
use rocewell_engine::{MemoryError, Time, cpu};

pub use self::arguments::Arguments;
use self::arguments::Url;
use self::load::Load;
use self::plan::{Layout, Plan};
use self::report::{Counts, Report, Setup};
use self::verify::Verifier;
use crate::nettest::fault::Fault;

type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Usage(String),
    #[error(transparent)]
    Pin(#[from] cpu::PinError),
    #[error(transparent)]
    Memory(#[from] MemoryError),
    #[error(transparent)]
    Session(#[from] rocewell::Error),
    #[error("{0} failed: {1}")]
    Request(String, #[source] rocewell::Error),
    #[error("{0}; {cure}", cure = .0.cure())]
    Path(#[from] Fault),
    #[error("verification failed: {key} {fault}")]
    WrongObject { key: String, fault: String },
    #[error("verification failed: the response of peer {0} is not the echo of its request")]
    WrongResponse(usize),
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
pub fn run(arguments: &Arguments) -> Result<()> {
    arguments.check()?;
    if let Some(cpu) = arguments.cpu {
        cpu::pin_this_thread(cpu)?;
    }
    match &arguments.url {
        Url::Block(url) => run_on_blocks(arguments, url),
        Url::Bucket(url) => objects::run(arguments, url),
        Url::Rpc(url) => rpc::run(arguments, *url),
        Url::Arrow(url) => streams::run(arguments, url),
    }
}

fn run_on_blocks(arguments: &Arguments, url: &block::Url) -> Result<()> {
    let began = Time::now();
    let (mut session, memory) = connect::connect(arguments, url)?;
    let (volume, setup) =
        (session.volume(), Setup { time: Time::now() - began, controllers: session.controllers() });
    let layout = Layout::new(arguments, volume)?;
    let verifier =
        arguments.verify.then(|| Verifier::new(layout, !arguments.pattern.writes())).transpose()?;
    let (transport, size) = (session.transport(), Size(volume.size));
    report::note(format_args!("connected by {transport}: namespace {} has {size}", volume.nsid));

    let mut load = Load::new(&mut session, &memory, arguments, layout, verifier)?;
    let mut counts = Counts::new(arguments.queues());
    let mut outcome = exercise(&mut load, arguments, layout, &mut counts);
    let (errors, verification) = (load.errors, load.verifier.as_ref().map(Verifier::summary));
    drop(load);
    if outcome.is_ok() {
        outcome = prove_idle_queues(&mut session, &memory, arguments).and_then(|()| Ok(session.close()?));
    }
    Report::new(arguments, &counts, setup, verification).finish(errors, outcome, arguments.json)
}

fn exercise(load: &mut Load<'_>, arguments: &Arguments, layout: Layout, counts: &mut Counts) -> Result<()> {
    let unreported = || Counts::new(arguments.queues());
    if !arguments.warmup.is_zero() {
        load.run("warming up", Plan::endless(arguments, layout), arguments.warmup, &mut unreported())?;
    }
    load.run("running", Plan::measured(arguments, layout), arguments.time_limit(), counts)?;
    if arguments.pattern.writes() {
        load.flush()?;
        if arguments.verify {
            load.run("reading back", Plan::read_back(layout), Duration::MAX, &mut unreported())?;
        }
    }
    match load.verifier.as_ref().map(Verifier::summary) {
        Some(summary) if summary.checked_blocks == 0 => Err(Error::NoStamps),
        _ => Ok(()),
    }
}

/// Reads a block on each idle queue: one that the target had dropped would not have been a load on it.
fn prove_idle_queues(session: &mut Session, memory: &Memory, arguments: &Arguments) -> Result<()> {
    for queue in (arguments.queues()..).take(arguments.idle_queues.into()) {
        let read = Request::read(0, memory.buffer(session.volume().block_size)?).queue(queue);
        load::execute(session, "a read on an idle queue", read)?;
    }
    Ok(())
}
