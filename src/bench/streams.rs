//! One Arrow table, streamed again and again. An operation is one of its messages.

use std::time::Duration;

use rocewell::arrow::Stream;
use rocewell_engine::Time;

use super::report::{Counts, Progress, Report, Setup};
use super::{Arguments, Result};

pub fn run(arguments: &Arguments, url: &str) -> Result<()> {
    let (memory, options) = (arguments.arrow.memory()?, arguments.connection.object_options()?);
    let open = || Stream::open(url, &memory, &options, arguments.arrow.bodies());
    // The time of connecting counts.
    let run = |phase, limit: Duration, counts: &mut Counts| {
        let start = Time::now();
        let (mut progress, mut now) = (Progress::new(phase, start), start);
        while now < start + limit {
            let mut stream = open()?;
            while now < start + limit
                && let Some(message) = stream.next_message()?
            {
                let began = std::mem::replace(&mut now, Time::now());
                counts.record(0, message.header.len() + message.body.len(), now.nanos_since(began));
                counts.elapsed = now - start;
                progress.update(now, counts);
            }
            if arguments.once {
                break;
            }
        }
        Ok(())
    };
    let began = Time::now();
    let transport = open()?.transport();
    let setup = Setup { time: Time::now() - began, controllers: 0 };
    super::report::note(format_args!("connected by {transport}"));
    let mut counts = Counts::new(1);
    let outcome = run("warming up", arguments.warmup, &mut Counts::new(1));
    let outcome = outcome.and_then(|()| run("running", arguments.time_limit(), &mut counts));
    Report::new(arguments, &counts, setup, None).finish(0, outcome, arguments.json)
}
