//! Rate limits, as hosts and an operator see them.
//!
//! A busy machine only makes commands later. So these show that nothing comes too soon, and what comes before what.
//! The rates that hosts get are tested on simulated time, in `dataplane/block/src/throttle`, and by `tools/bench limits`.

mod costs;
mod statistics;
mod waiting;

use std::time::Instant;

use rocewell_wire::nvme::Command;
use rocewell_wire::nvme::opcode::nvm;
use support::direct::*;

/// NSIDs of the export `both`.
const LIMITED: u32 = 1;
const FREE: u32 = 2;
/// In seconds of the limit, as `docs/reference/rate-limits.md` states it.
const BURST: f64 = 0.1;

/// The export `both` has a volume with these limits, and one with none.
fn serve_limited(site: &Site, limits: Value) -> Appliance<'_> {
    let appliance = serve(site);
    let volume = json!({ "name": "limited", "backend": "file", "path": "limited.img", "size": "256MiB", "write_cache": true });
    done(site, "POST volumes", merged(&volume, limits));
    done(site, "POST volumes", json!({ "name": "free", "backend": "ram", "size": "4MiB" }));
    done(site, "POST exports", json!({ "name": "both", "volumes": ["limited", "free"], "hosts": "any" }));
    appliance
}

fn lowest_bandwidth() -> Value {
    json!({ "max_bandwidth": "10MiB" })
}

fn host(site: &Site, transport: Transport, name: &str) -> Host {
    Host { nqn: format!("nqn.2026-12.com.example:{name}"), ..Host::new(site, transport) }
}

/// At the lowest bandwidth, this and the host's later commands wait for as long as any can.
fn block_host(queue: &mut Queue) -> u16 {
    queue.submit(Command::io(nvm::WRITE_ZEROES, LIMITED, 4096, 60_000), Data::None)
}

/// Shows that the target has taken all earlier commands, that it has answered none, and that they hold up no other.
#[track_caller]
fn pass_those_that_wait(queue: &mut Queue) {
    let data = pattern(7, 8 * BLOCK);
    queue.write(FREE, 0, &data).ok();
    assert!(queue.read(FREE, 0, 8) == data);
    assert_eq!(queue.unclaimed(), 0, "{queue:?}");
}

/// `seconds` is what `work` costs at the limit, less its last command or part, which starts before it is paid for.
#[track_caller]
fn expect_no_sooner(what: &str, seconds: f64, work: impl FnOnce()) {
    let start = Instant::now();
    work();
    let taken = start.elapsed().as_secs_f64();
    assert!(taken >= seconds - BURST, "{what} took {taken} s, and is worth {seconds} s");
}
